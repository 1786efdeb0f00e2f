"""Format detection, declared metadata and incomplete data."""

import io
import os
import shutil
import zipfile
from contextlib import ExitStack
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from corruption import check_samples, read_images
from format_samples import SHAPE, create_noise, write_raster, write_samples
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from gputex import InputError
from gputex.io.blocks import Block
from gputex.io.entries import InputEntry
from gputex.io.formats import open_rasters, read_volume
from gputex.io.formats.base import ReadOptions, format_read_error, wrap_read_errors
from gputex.io.formats.tiff_segments import PageReader
from gputex.jobs.reading.page_cache import PageCache
from gputex.jobs.reading.scene_reader import SceneReader

RGB, GRAY = create_noise((*SHAPE, 3)), create_noise(SHAPE)


def read_scene(path, **options):
    """Return the image and metadata of `path`, after comparing its blocks with the image."""
    with ExitStack() as resources:
        scene = SceneReader(Path(path), resources, ReadOptions(**options))
        blocks = {block: scene.read(block) for block in Block.from_shape(scene.shape).split(9, 17)}
        image = scene.read(Block.from_shape(scene.shape))
    for block, actual in blocks.items():
        assert_array_equal(actual.pixels, image.pixels[block.get_slices()], strict=True)
        assert_array_equal(actual.get_valid_mask(), image.get_valid_mask()[block.get_slices()])
    return image, scene.metadata


def read_pixels(path, **options):
    return read_scene(path, **options)[0].pixels


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("samples"))


def test_samples_decode_to_their_source_with_any_suffix(samples):
    for path, expected in samples.items():
        actual = [pixels for pixels, *_ in read_images(path)]
        if expected is not None:
            assert_array_equal(actual, expected, path.name, strict=True)
        if path.suffix not in (".dat", ".nii", ".gz") and len(actual) == 1:
            for name in ("copy.tif", "copy.png", "copy.npy", "copy"):
                shutil.copy(path, name)
                assert_array_equal(read_pixels(name), actual[0], path.name)


def test_samples_decode_from_file_objects(samples):
    class MemoryReader:
        has_sidecars = False

        def get_local_path(self, name):
            return None

        def open_entry(self, name):
            return io.BytesIO(Path(name).read_bytes())

    for path, expected in samples.items():
        if expected is None or path.name in ("lerc.tif", "envi.dat", "array.npy"):
            continue
        entry = InputEntry(str(path), MemoryReader())
        with ExitStack() as resources:
            if ".nii" in path.name:
                actual = read_volume(entry, ReadOptions()).image.pixels
            else:
                actual = [
                    page.read_all().pixels for page in open_rasters(entry, ReadOptions(), resources)
                ]
        assert_array_equal(actual, expected, path.name)


@pytest.mark.filterwarnings("ignore")
def test_truncated_or_corrupted_samples_are_rejected_or_complete(samples):
    outcomes, failures = check_samples(samples, 12, seed=1)
    assert failures == []
    assert outcomes["truncated, rejected"] > 5 * len(samples)


@pytest.mark.parametrize("suffix", ["tif", "png", "jpg", "webp"])
def test_orientation_agrees_with_pillow(suffix):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        Image.fromarray(RGB).save(f"a.{suffix}", exif=exif, lossless=True)
        with Image.open(f"a.{suffix}") as image:
            assert_array_equal(read_pixels(f"a.{suffix}"), ImageOps.exif_transpose(image))


def test_georeference_takes_precedence_over_orientation():
    tifffile.imwrite("a.tif", GRAY, extratags=[(274, "H", 1, 3)])
    Path("a.tfw").write_text("10\n0\n0\n-10\n500\n900\n")
    assert_array_equal(read_pixels("a.tif")[..., 0], GRAY)


@pytest.mark.parametrize(
    "axes, options",
    [("ZCYX", {"ome": True}), ("CZYX", {"ome": True}), ("ZCYX", {"imagej": True}), ("CZYX", {})],
)
def test_declared_channel_axis_is_applied_to_images_and_volumes(axes, options):
    values = create_noise((2, 5, *SHAPE))
    tifffile.imwrite("a.tif", values, metadata={"axes": axes}, **options)
    expected = np.moveaxis(values, axes.index("C"), -1)
    assert_array_equal([pixels for pixels, *_ in read_images(Path("a.tif"))], expected)
    assert_array_equal(read_volume(InputEntry("a.tif"), ReadOptions()).image.pixels, expected)


@pytest.mark.filterwarnings("ignore:.*separate component planes")
def test_declared_axes_take_precedence_over_the_page_layout():
    values = create_noise((3, *SHAPE, 2))
    for axes, stored, expected in [
        ("ZYXC", values, values),
        ("ZYX", values[..., 0], values[..., :1]),
    ]:
        tifffile.imwrite("a.tif", stored, metadata={"axes": axes})
        assert_array_equal([pixels for pixels, *_ in read_images(Path("a.tif"))], expected)
        assert_array_equal(read_volume(InputEntry("a.tif"), ReadOptions()).image.pixels, expected)


def test_volume_with_time_axis_requires_channel_axis():
    values = create_noise((2, 5, *SHAPE))
    tifffile.imwrite("a.tif", values, ome=True, metadata={"axes": "TZYX"})
    with pytest.raises(InputError, match="TZYX"), wrap_read_errors("a.tif"):
        read_volume(InputEntry("a.tif"), ReadOptions())
    actual = read_volume(InputEntry("a.tif"), ReadOptions(channel_axis=0)).image.pixels
    assert_array_equal(actual, np.moveaxis(values, 0, -1))


def test_ome_channel_names_and_pixel_size_are_read():
    fields = {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}}
    fields |= {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25}
    tifffile.imwrite("a.ome.tif", create_noise((2, *SHAPE)), metadata=fields)
    assert read_scene("a.ome.tif")[1] == (("DAPI", "GFP"), (), (), (), (0.25e-6, 0.5e-6), "um")


@pytest.mark.parametrize("profile", [{}, {"compress": "lerc"}, {"profile": "GeoTIFF"}])
def test_gdal_band_metadata_is_read_from_tags_or_sidecar(profile):
    attributes = {"descriptions": ("nir", "a & b"), "scales": (2, 1), "offsets": (0, -5)}
    write_raster("a.tif", create_noise((2, *SHAPE)), attributes, **profile)
    assert read_scene("a.tif")[1] == (("nir", "a & b"), (), (2, 1), (0, -5), (10, 10), "m")


@pytest.mark.parametrize(
    "calibration, expected",
    [
        ("cf=0\nc0=-32768.0\nc1=1.0", GRAY.astype(np.int16) + np.int16(-32768)),
        ("cf=0\nc0=-10\nc1=0.5", GRAY * np.float32(0.5) - 10),
        ("cf=1\nc0=1\nc1=0\nc2=2", 2 * GRAY.astype(np.float32) ** 2 + 1),
    ],
)
def test_imagej_calibration_is_applied(calibration, expected):
    description = f"ImageJ=1.54f\n{calibration}\n"
    tifffile.imwrite("a.tif", GRAY.astype(np.uint16), description=description, metadata=None)
    assert_array_equal(read_pixels("a.tif")[..., 0], expected, strict=True)


@pytest.mark.parametrize(
    "pixels, options, cause",
    [
        (RGB, {"photometric": "cielab"}, "CIELAB"),
        (GRAY.astype("f4"), {"photometric": "miniswhite"}, "MinIsWhite"),
        (GRAY.astype("c8"), {}, "sample format"),
        (GRAY, {"description": "ImageJ=1.54f\ncf=7\n", "metadata": None}, "calibration"),
    ],
)
def test_inapplicable_metadata_is_named(pixels, options, cause):
    tifffile.imwrite("a.tif", pixels, **options)
    with pytest.raises(InputError, match=cause) as error:
        read_pixels("a.tif")
    assert "corrupt" not in str(error.value)


def test_min_is_white_is_inverted_in_images_and_volumes():
    tifffile.imwrite("a.tif", np.stack([GRAY] * 2), photometric="miniswhite")
    assert_array_equal(read_images(Path("a.tif"))[1][0][..., 0], 255 - GRAY)
    volume = read_volume(InputEntry("a.tif"), ReadOptions())
    assert_array_equal(volume.image.pixels[1, ..., 0], 255 - GRAY)


@pytest.mark.parametrize("has_transform", [False, True])
def test_aperio_jpeg_2000_is_converted_to_rgb_once(has_transform):
    rgb = create_noise((32, 32, 3))
    stored = rgb if has_transform else cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]
    tile = imagecodecs.jpeg2k_encode(stored, codecformat="j2k", reversible=True, mct=has_transform)
    layout = {"shape": rgb.shape, "dtype": "u1", "tile": (32, 32), "photometric": "rgb"}
    tifffile.imwrite("a.svs", iter([tile]), compression=33003, **layout)
    assert_allclose(read_pixels("a.svs"), rgb, atol=2)


@pytest.mark.parametrize("band_count", [2, 4, 5])
def test_jpeg_2000_keeps_every_band(band_count):
    bands = create_noise((band_count, *SHAPE), np.uint16, 4096)
    options = {"reversible": True, "quality": 100, "geojp2": False, "gmljp2": False}
    write_raster("a.jp2", bands, driver="JP2OpenJPEG", **options)
    assert_array_equal(read_pixels("a.jp2"), np.moveaxis(bands, 0, 2), strict=True)


@pytest.mark.parametrize("profile", [{}, {"compress": "lerc"}], ids=["tifffile", "gdal"])
def test_alpha_band_is_a_mask_only_if_nearly_binary(profile):
    bands = create_noise((4, *SHAPE))
    write_raster("nir.tif", bands, **profile)
    with pytest.raises(InputError, match="band 4 is tagged as alpha.*--alpha band"):
        read_pixels("nir.tif")
    image, _ = read_scene("nir.tif", alpha="band")
    assert_array_equal(image.pixels, np.moveaxis(bands, 0, 2))
    assert image.valid is None
    assert_array_equal(read_scene("nir.tif", alpha="mask")[0].valid[..., 2], bands[3] > 0)
    bands[3, 1:] = 0
    write_raster("nir_at_border.tif", bands, **profile)
    with pytest.raises(InputError, match="--alpha"):
        read_pixels("nir_at_border.tif")
    bands[3, 12:] = 255
    write_raster("feathered.tif", bands, **profile)
    image, _ = read_scene("feathered.tif")
    assert_array_equal(image.valid, np.dstack([bands[3] > 0] * 3))


def test_alpha_band_of_large_scene_is_not_decided_by_the_first_block():
    pixels = np.full((1100, 1000, 4), 100, np.uint8)
    pixels[:50, :, 3] = 255
    tifffile.imwrite("a.tif", pixels, photometric="rgb")
    with ExitStack() as resources, pytest.raises(InputError, match="--alpha"):
        SceneReader(Path("a.tif"), resources).read(Block(0, 0, 8, 8))


@pytest.mark.parametrize("compression", ["none", "lzw", "packbits"])
@pytest.mark.parametrize("layout", [{}, {"rowsperstrip": 8}, {"tile": (16, 16)}])
def test_short_segment_is_rejected(compression, layout):
    tifffile.imwrite("a.tif", GRAY, compression=compression, **layout)
    with tifffile.TiffFile("a.tif", mode="r+") as file:
        tag = file.pages.first.tags["TileByteCounts" if "tile" in layout else "StripByteCounts"]
        tag.overwrite((tag.value[0] // 2, *tag.value[1:]))
    with pytest.raises(InputError, match="truncated"):
        read_pixels("a.tif")


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_corrupt_jpeg_scan_is_rejected(name):
    Image.fromarray(create_noise((64, 64))).save(name, quality=90, compression="jpeg")
    content = bytearray(Path(name).read_bytes())
    content[1500:1756] = np.random.default_rng(0).bytes(256)
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match="corrupt"):
        read_pixels(name)


def test_jpeg_with_harmless_irregularities_is_read():
    Image.fromarray(RGB).save("a.jpg")
    content, expected = Path("a.jpg").read_bytes(), read_pixels("a.jpg")
    for irregular_content in (
        content + b"trailing data",
        content[:-2] + bytes(40) + content[-2:],
        content[:20] + b"\0\0" + content[20:],
        content[:11] + b"\x02" + content[12:],  # an unknown JFIF revision
    ):
        Path("b.jpg").write_bytes(irregular_content)
        assert_array_equal(read_pixels("b.jpg"), expected)
        Path("b.jpg").write_bytes(irregular_content[:700] + irregular_content[1000:])
        with pytest.raises(InputError, match="corrupt"):
            read_pixels("b.jpg")


def test_npy_truncated_after_opening_raises_error():
    np.save("a.npy", np.zeros((500, 500)))
    with ExitStack() as resources, pytest.raises(InputError, match="a.npy.*truncated"):
        scene = SceneReader(Path("a.npy"), resources)
        os.truncate("a.npy", 4096)
        scene.read(Block(400, 0, 500, 100))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("channel_axis", [0, -1])
def test_npy_scene_is_read_in_any_layout(order, channel_axis):
    np.save("a.npy", np.moveaxis(RGB, 2, channel_axis).astype(">i2", order))
    assert_array_equal(
        read_pixels("a.npy", channel_axis=channel_axis), RGB.astype("i2"), strict=True
    )


def test_unsupported_file_and_memory_error_are_not_called_corrupt():
    with zipfile.ZipFile("a.png", "w") as archive:
        archive.writestr("member", "text")
    with pytest.raises(InputError, match="unsupported format ZIP"):
        read_pixels("a.png")
    tifffile.imwrite("a.tif", GRAY)
    with tifffile.TiffFile("a.tif", mode="r+") as file:
        file.pages.first.tags["Compression"].overwrite(32809)
    with pytest.raises(InputError, match="encoding is unsupported"):
        read_pixels("a.tif")
    assert format_read_error(MemoryError()).startswith("there is not enough memory")


def test_large_strips_are_decoded_once_for_all_partitions(monkeypatch):
    pixels = np.zeros((3, 1024, 1024), np.uint8)
    layout = {"photometric": "rgb", "planarconfig": "separate", "rowsperstrip": 1024}
    tifffile.imwrite("a.tif", pixels, compression="zstd", **layout)
    segment_indices, read_segment, page_cache = [], PageReader._read_segment, PageCache()
    monkeypatch.setattr("gputex.io.formats.tiff.SEGMENT_CACHE_BYTES", 1)
    monkeypatch.setattr(
        PageReader,
        "_read_segment",
        lambda reader, index: segment_indices.append(index) or read_segment(reader, index),
    )
    with ExitStack() as resources:
        (page,) = open_rasters(InputEntry("a.tif"), ReadOptions(), resources)
        for block in Block.from_shape(page.shape).split(256, 1024):
            page.read(block)
            page_cache.release_page(page)
    assert segment_indices == [0, 1, 2]
