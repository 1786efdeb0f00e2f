"""Label images and volumes, as users save them."""

from contextlib import ExitStack
from pathlib import Path

import nibabel
import numpy as np
import pytest
import rasterio
from format_samples import SHAPE, create_noise, write_nifti, write_raster
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from gputex import InputError
from gputex.io.blocks import Block
from gputex.io.entries import InputEntry
from gputex.io.formats.base import ReadOptions, wrap_read_errors
from gputex.jobs.reading.scene_reader import SceneReader, read_objects

RGB, GRAY = create_noise((*SHAPE, 3)), create_noise(SHAPE)
LABELS = np.kron([[0, 1, 0, 2], [3, 0, 0, 2]], np.ones((12, 10))).astype(np.uint8)
COLORS = np.array([(0, 0, 0), (255, 255, 255), (0, 0, 255), (0, 128, 0)], np.uint8)


def read_labels(path, image_path="image.npy", is_volume=False):
    np.save("image.npy", GRAY)
    with wrap_read_errors(path):
        return read_objects(
            InputEntry(image_path), InputEntry(path), ReadOptions(), is_volume
        ).labels


@pytest.mark.parametrize("suffix", ["png", "gif", "bmp", "tif"])
@pytest.mark.parametrize("palette", [COLORS, COLORS[:, 1:2].repeat(3, 1)], ids=["color", "gray"])
def test_palette_labels_are_indices(suffix, palette):
    image = Image.fromarray(LABELS)
    image.putpalette(palette.tobytes())
    image.save(f"a.{suffix}", optimize=False)
    assert_array_equal(read_labels(f"a.{suffix}"), LABELS)


@pytest.mark.parametrize("max_value", [3, 100, 1000])
def test_ascii_pgm_labels_are_not_rescaled(max_value):
    np.savetxt("a.pgm", LABELS, "%d", header=f"P2\n# 7\n40 24\n{max_value}", comments="")
    assert_array_equal(read_labels("a.pgm"), LABELS)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_rgb_labels_have_one_value_per_color_in_every_block(suffix):
    for colors, values in [
        (COLORS, [0, 0xFFFFFF, 0x0000FF, 0x008000]),
        (COLORS[:, 1:2].repeat(3, 1), [0, 255, 0, 128]),
    ]:
        Image.fromarray(colors[LABELS]).save(f"a.{suffix}")
        expected = np.array(values)[LABELS]
        assert_array_equal(read_labels(f"a.{suffix}"), expected)
        with ExitStack() as resources:
            scene = SceneReader(Path("image.npy"), resources)
            actual = scene.open_aligned_raster(Path(f"a.{suffix}")).read(Block(0, 0, 12, 20))
            assert_array_equal(actual.pixels[..., 0], expected[:12, :20])
            scene.apply_mask(Path(f"a.{suffix}"))
            assert_array_equal(scene.read(Block(0, 0, *SHAPE)).valid[..., 0], expected > 0)


def test_ambiguous_labels_are_rejected():
    Image.fromarray(RGB).save("photo.png")
    Image.fromarray(COLORS[LABELS]).save("lossy.webp")
    first, second = (Image.fromarray(COLORS[labels]) for labels in (LABELS, LABELS[::-1]))
    first.save("frames.gif", save_all=True, append_images=[second])
    write_raster("overlap.tif", np.stack([LABELS > 0, LABELS > 1]).astype(np.uint8))
    for name, cause in {
        "photo.png": "one color per object",
        "lossy.webp": "lossy",
        "frames.gif": "2 frames",
        "overlap.tif": "overlap",
    }.items():
        with pytest.raises(InputError, match=cause):
            read_labels(name)


@pytest.mark.parametrize("layout", ["segments", "vector", "singletons", "scaled"])
def test_nifti_labels_with_extra_axes_or_scaling_are_integers(layout):
    labels = np.stack([LABELS] * 2).T
    segments = (labels[..., None] == [1, 2, 3]).astype(np.uint8)
    write_nifti("image.nii", labels)
    if layout == "scaled":
        write_nifti("a.nii", labels.astype(float), dtype=np.int16)
        assert nibabel.load("a.nii").dataobj.slope != 1
    else:
        layouts = {"segments": segments, "vector": segments[:, :, :, None]}
        write_nifti("a.nii", layouts.get(layout, labels[..., None, None]))
    assert_array_equal(read_labels("a.nii", "image.nii", is_volume=True), labels.T)


def test_cellpose_segmentation_is_read_as_labels():
    np.save("a_seg.npy", {"masks": LABELS})
    assert_array_equal(read_labels("a_seg.npy"), LABELS)


def test_labels_are_compared_with_the_grid_of_the_pyramid_level():
    write_raster("image.tif", create_noise((1, 48, 80)))
    with rasterio.open("image.tif", "r+") as dataset:
        dataset.build_overviews([2])
        transform = dataset.transform @ rasterio.Affine.scale(2)
    write_raster("aligned.tif", LABELS[None], transform=transform)
    write_raster("cropped.tif", LABELS[None])
    entry, options = InputEntry("image.tif"), ReadOptions(level=1)
    _, labels, metadata = read_objects(entry, InputEntry("aligned.tif"), options, False)
    assert_array_equal(labels, LABELS)
    assert metadata.pixel_size == (20, 20)
    with pytest.raises(InputError, match="different grid"), wrap_read_errors("image.tif"):
        read_objects(entry, InputEntry("cropped.tif"), options, False)


def test_volumes_of_one_job_may_differ_in_dtype(run_command):
    voxels = create_noise((8, 8, 3), np.int16, 100)
    Path("scans").mkdir(), Path("labels").mkdir()
    for name, scan in {"a": voxels, "b": voxels, "c": voxels + np.float32(0.5)}.items():
        write_nifti(f"scans/{name}.nii", scan)
        write_nifti(f"labels/{name}.nii", np.ones(voxels.shape, np.uint8))
    options = "--volume --features mean --range 0,100 --levels 200 --threads 1 -o out.csv"
    run_command("features", "scans", "--labels", "labels", *options.split())
    means = np.loadtxt("out.csv", delimiter=",", skiprows=1, usecols=3)
    assert_allclose(means - means[0], [0, 0, 1], atol=1e-4)  # a gray level is 0.5 wide


@pytest.mark.parametrize(
    "red_count, black_count, white_label", [(3, 0, 0), (3, 1, 0xFFFFFF), (4, 0, 0xFFFFFF)]
)
def test_white_is_background_if_it_dominates_without_black(red_count, black_count, white_label):
    colors = np.full((8, 8, 3), 255, np.uint8)
    colors[:red_count, :, 1:], colors[0, :black_count] = 0, 0
    Image.fromarray(colors).save("labels.png")
    with ExitStack() as resources:
        scene = SceneReader(Path("labels.png"), resources)
        labels = scene.open_aligned_raster(Path("labels.png"))
        assert labels.read(Block(7, 0, 8, 8)).pixels.max() == white_label
        actual = labels.read(Block(0, 0, 8, 8)).pixels[..., 0]
    assert actual[[1, 7], 0].tolist() == [0xFF0000, white_label]
    assert_array_equal(
        read_objects(*[InputEntry("labels.png")] * 2, ReadOptions(), None)[1], actual
    )
