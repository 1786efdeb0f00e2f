"""Reading and writing of image files, manifests and tables, without the command line."""

import os
import zlib
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from gputex import InputError
from gputex.io.blocks import Block
from gputex.io.entries import InputEntry
from gputex.io.formats import open_rasters
from gputex.io.formats.base import ReadOptions, wrap_read_errors
from gputex.io.rasters import UnreadableFileError
from gputex.io.sources import list_files, list_labeled_files
from gputex.io.writers.tables import create_table, write_table
from gputex.jobs.reading.scene_reader import open_scene


def read_image(path):
    with ExitStack() as exit_stack, wrap_read_errors(path):
        return open_scene(InputEntry(path), exit_stack).read_all()


@pytest.fixture
def rgb_image(rng):
    return rng.integers(1, 256, (6, 9, 3), np.uint8)


def test_color_images_decode_as_rgb_at_full_bit_depth(rgb_image):
    Image.fromarray(rgb_image).save("a.png")
    assert_array_equal(read_image("a.png").pixels, rgb_image, strict=True)
    uint16_image = rgb_image * np.uint16(251)
    cv2.imwrite("uint16.png", uint16_image[..., ::-1])
    tifffile.imwrite(
        "planar.TIF",
        np.moveaxis(uint16_image, 2, 0),
        photometric="rgb",
        planarconfig="separate",
        byteorder=">",
    )
    for name in ("uint16.png", "planar.TIF"):
        assert_array_equal(read_image(name).pixels, uint16_image, strict=True)


@pytest.mark.parametrize("mode", ["1", "P", "LA", "RGBA"])
def test_tiff_and_png_decode_identically(rgb_image, mode):
    image = Image.fromarray(rgb_image).convert(mode)
    image.save("a.png"), image.save("a.tif")
    assert_array_equal(read_image("a.tif").pixels, read_image("a.png").pixels, strict=True)


def test_alpha_and_nodata_mark_invalid_pixels(rgb_image):
    valid_mask = rgb_image[..., :1] > 100
    rgba_image = Image.fromarray(np.concatenate([rgb_image, valid_mask * np.uint8(255)], axis=2))
    rgba_image.save("alpha.png"), rgba_image.save("alpha.tif")
    float_image = np.where(valid_mask, rgb_image, np.finfo("f4").min).astype("f4")
    for name, pixels, nodata in [
        ("zero.tif", rgb_image * valid_mask, "0"),
        ("minimum.tif", float_image, "-3.40282347e+38"),
    ]:
        tifffile.imwrite(name, pixels, photometric="rgb", extratags=[(42113, "s", 0, nodata)])
    for name in ("alpha.png", "alpha.tif", "zero.tif", "minimum.tif"):
        assert_array_equal(read_image(name).valid, np.repeat(valid_mask, 3, axis=2))


def test_exif_orientation_is_applied(rgb_image):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(rgb_image).save("rotated.jpg", exif=exif)
    assert read_image("rotated.jpg").pixels.shape == (9, 6, 3)


def test_read_error_names_the_file(sample_images):
    jpeg = cv2.imencode(".jpg", sample_images[0])[1].tobytes()
    for name, content in [
        ("truncated.jpg", jpeg[:5000]),
        ("empty.png", b""),
        ("text.tif", b"hello"),
    ]:
        Path(name).write_bytes(content)
    tifffile.imwrite("pages.tif", sample_images[:2])
    for name in ("truncated.jpg", "empty.png", "text.tif", "pages.tif", "missing.png"):
        with pytest.raises(InputError, match=name):
            read_image(name)


def test_directory_listing_is_sorted_and_skips_hidden_files_and_symlink_cycles():
    Path("in/sub").mkdir(parents=True)
    for name in ("b.PNG", "a é.jpg", "sub/c.tif", "._a.png", ".DS_Store", "Thumbs.db"):
        Path("in", name).touch()
    os.symlink("..", "in/sub/up")
    assert list_files(["in"]) == ["in/a é.jpg", "in/b.PNG", "in/sub/c.tif"]


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na.png,001\nb.png,NA\n",
        "\ufeffPath;Label\r\na.png;001\r\n;\r\n\r\nb.png;NA\r\n",
        'My tiles\n\nlabel\tnote\t PATH \n001\t"x\ty"\ta.png\n NA \t\t"b.png"',
    ],
)
def test_manifest_accepts_spreadsheet_csv_dialects(text):
    Path("set").mkdir()
    Path("set/a.png").touch(), Path("set/b.png").touch()
    Path("set/list.csv").write_bytes(text.encode())
    labeled_files = list_labeled_files(Path("set/list.csv"))
    assert (labeled_files.paths, labeled_files.labels, labeled_files.groups) == (
        ["set/a.png", "set/b.png"],
        ["001", "NA"],
        None,
    )


@pytest.mark.parametrize(
    "content, message",
    [
        (b"a.png,x\n", "no header"),
        (b"path,label\n", "lists no files"),
        (b"path,label\na.png,Wood\na.png,wood\n", "'Wood' and 'wood'"),
        (b"path,label\na.png,\n", "line 2 has no label"),
        (b"path,label\na.png,x,y\n", "line 2 has more fields"),
        (b"path,label\na.png,x\nb.png,y\n", "line 3: the file .* does not exist"),
        ("path,label\na.png,é\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_manifest_error_names_file_and_cause(content, message):
    Path("a.png").touch()
    Path("list.csv").write_bytes(content)
    with pytest.raises(InputError, match=f"list.csv.*{message}"):
        list_labeled_files(Path("list.csv"))


def test_manifest_labels_are_unicode_normalized():
    Path("a.png").touch()
    Path("list.csv").write_text("path,label\na.png,for\u00eat\na.png,fore\u0302t", "utf-8")
    assert list_labeled_files(Path("list.csv")).labels == ["for\u00eat"] * 2


def test_csv_output_escapes_spreadsheet_formulas():
    schema = pa.schema([("label", pa.string()), ("value", pa.float64())])
    table = create_table(schema, {"label": ["=1+1", "a,b"], "value": np.array([-1.5, np.nan])})
    write_table(Path("out.csv"), table.schema, [table])
    assert Path("out.csv").read_text() == '"label","value"\n"\'=1+1",-1.5\n"a,b",\n'


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"byteorder": ">", "planarconfig": "separate"},
        {"rowsperstrip": 7, "compression": "lzw", "predictor": True},
        {"tile": (16, 32), "compression": "zstd", "planarconfig": "separate"},
    ],
)
def test_tiff_block_equals_slice_of_full_image(rng, layout):
    pixels = rng.integers(0, 9, (50, 70, 3), np.uint16)
    stored_pixels = np.moveaxis(pixels, 2, 0) if "planarconfig" in layout else pixels
    tifffile.imwrite(
        "a.tif", stored_pixels, photometric="rgb", extratags=[(42113, "s", 0, "0")], **layout
    )
    with ExitStack() as exit_stack:
        raster = open_scene(InputEntry("a.tif"), exit_stack)
        for block in Block(3, 5, 50, 70).split(20, 33):
            actual = raster.read(block)
            assert_array_equal(actual.pixels, pixels[block.get_slices()], strict=True)
            assert_array_equal(actual.valid, pixels[block.get_slices()] != 0)


def test_cmyk_tiff_is_converted_to_rgb(rgb_image):
    Image.fromarray(rgb_image).convert("CMYK").save("cmyk.tif")
    assert_array_equal(read_image("cmyk.tif").pixels, rgb_image)


def test_oversized_image_is_rejected_before_decoding():
    png = bytearray(cv2.imencode(".png", np.zeros((4, 4), np.uint8))[1])
    png[16:24] = (900_000).to_bytes(4) * 2
    png[29:33] = zlib.crc32(png[12:29]).to_bytes(4)
    Path("oversized.png").write_bytes(png)
    tifffile.imwrite("oversized.tif", np.zeros((4, 4), np.uint8), metadata=None)
    with tifffile.TiffFile("oversized.tif", mode="r+") as file:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages[0].tags[name].overwrite(900_000, dtype=4)
    for name in ("oversized.png", "oversized.tif"):
        with pytest.raises(InputError, match="exceeds .*limit"):
            read_image(name)


def read_page_shapes(path, level=0):
    with ExitStack() as exit_stack:
        return [
            page.read_all().pixels.shape[:2]
            for page in open_rasters(InputEntry(path), ReadOptions(level), exit_stack)
        ]


@pytest.mark.parametrize("is_pyramid", [False, True])
def test_pyramid_levels_require_reduced_resolution_flag(is_pyramid):
    with tifffile.TiffWriter("a.tif") as file:
        for side in (64, 32, 16):
            subfile_type = int(is_pyramid and side < 64)
            file.write(
                np.ones((side, side), "u1"), tile=(16, 16), subfiletype=subfile_type, metadata=None
            )
    assert read_page_shapes("a.tif") == [(64, 64), (32, 32), (16, 16)][: 1 if is_pyramid else 3]
    assert not is_pyramid or read_page_shapes("a.tif", 2) == [(16, 16)]


def test_svs_pyramid_excludes_thumbnail_and_label_pages():
    header = "Aperio Image Library v12\n"
    with tifffile.TiffWriter("a.svs") as file:
        for side, tile_size, description in [
            (128, 16, ""),
            (20, 0, ""),
            (32, 16, ""),
            (24, 0, "label 24x24"),
        ]:
            layout = (
                {"tile": (tile_size, tile_size)}
                if tile_size
                else {"subfiletype": int(bool(description))}
            )
            file.write(
                np.ones((side, side, 3), "u1"),
                description=header + description,
                metadata=None,
                **layout,
            )
    assert [read_page_shapes("a.svs", level) for level in (0, 1)] == [[(128, 128)], [(32, 32)]]


def test_ome_images_are_read_regardless_of_name():
    with tifffile.TiffWriter("a.ome.tif") as file:
        for side, name in [(16, "map"), (24, "label")]:
            file.write(np.ones((side, side), "u1"), metadata={"Name": name})
    assert read_page_shapes("a.ome.tif") == [(16, 16), (24, 24)]


@pytest.mark.parametrize("is_imagej", [False, True])
def test_truncated_tiff_stack_raises_error(sample_images, is_imagej):
    tifffile.imwrite("a.tif", sample_images[:, :50, :50].repeat(2, 0), imagej=is_imagej)
    os.truncate("a.tif", 9000)
    with pytest.raises(UnreadableFileError, match="truncated"):
        read_page_shapes("a.tif")


def test_ycbcr_tiff_is_converted_to_rgb(rgb_image):
    Image.fromarray(rgb_image).convert("YCbCr").save("a.tif")
    assert np.abs(read_image("a.tif").pixels - rgb_image.astype(int)).max() <= 3


@pytest.mark.parametrize("dtype", ["i8", "u8"])
def test_nodata_can_be_the_maximum_64_bit_integer(dtype):
    maximum = np.iinfo(dtype).max
    tifffile.imwrite(
        "a.tif",
        np.array([[maximum, maximum - 1]], dtype),
        extratags=[(42113, "s", 0, str(maximum))],
    )
    assert read_image("a.tif").valid.ravel().tolist() == [False, True]


def test_masks_and_pyramid_levels_attach_to_preceding_page():
    valid_mask = np.tri(32, dtype=bool)
    with tifffile.TiffWriter("a.tif") as file:
        for mask in (valid_mask, ~valid_mask):
            file.write(np.ones((32, 32), "u1"), metadata=None)
            file.write(mask, subfiletype=4, photometric="mask", metadata=None)
            file.write(np.ones((16, 16), "u1"), subfiletype=1, metadata=None)
    with ExitStack() as exit_stack:
        actual = [
            page.read_all().valid[..., 0]
            for page in open_rasters(InputEntry("a.tif"), ReadOptions(), exit_stack)
        ]
    assert_array_equal(actual, [valid_mask, ~valid_mask])
    assert read_page_shapes("a.tif", 1) == [(16, 16)] * 2


def test_pyramid_levels_can_follow_all_pages_of_a_stack():
    with tifffile.TiffWriter("a.tif") as file:
        for side in (32, 16, 8):
            file.write(np.ones((2, side, side), "u1"), subfiletype=int(side < 32))
    assert read_page_shapes("a.tif", 2) == [(8, 8)] * 2


def test_rows_before_truncation_are_readable(sample_images):
    tifffile.imwrite("a.tif", sample_images[0])
    os.truncate("a.tif", 100_000)
    with ExitStack() as exit_stack:
        raster = open_scene(InputEntry("a.tif"), exit_stack)
        assert_array_equal(
            raster.read(Block(9, 9, 99, 99)).pixels[..., 0], sample_images[0, 9:99, 9:99]
        )
        with pytest.raises(EOFError):
            raster.read(Block(400, 0, 410, 10))
