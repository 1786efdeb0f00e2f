"""Label files and masks: their pairing with images, their encodings and their grid."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio import Affine

import gputex
from gputex.errors import GputexWarning
from gputex.io.cellpose import read_cellpose_labels
from gputex.io.image_metadata import Grid
from gputex.io.rasters import UnreadableFileError
from gputex.io.sources import FileListing
from gputex.io.sources.label_files import pair_with_labels
from gputex.jobs.reading.alignment import check_same_grid

LABELS = np.repeat(np.uint8([0, 1, 2, 3]), 64).reshape(16, 16)
IMAGE = np.random.default_rng(0).integers(0, 256, LABELS.shape, np.uint8)
TRANSFORM = Affine(10, 0, 5e5, 0, -10, 4e6)
OTHER_CRS = {"crs": "EPSG:32634"}
OTHER_ORIGIN = {"transform": TRANSFORM @ Affine.translation(0.5, 0)}


class DirectoryCreator:
    """Creates the directory "executed" if it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("executed",)


def write_geotiff(path, values, crs="EPSG:32633", transform=TRANSFORM):
    profile = {"count": 1, "height": 16, "width": 16, "crs": crs, "transform": transform}
    with rasterio.open(path, "w", driver="GTiff", dtype=values.dtype, **profile) as file:
        file.write(values, 1)


def list_pairs(names, labels_path="cells"):
    for name in names:
        Path("cells", name).parent.mkdir(exist_ok=True, parents=True)
        Path("cells", name).touch()
    entry_lists = pair_with_labels(FileListing(["cells"]).list_until(), Path(labels_path))
    pairs = zip(*(entries.names for entries in entry_lists), strict=True)
    return [tuple(Path(name).relative_to("cells").as_posix() for name in pair) for pair in pairs]


def assert_object_features(path, label_values=(1, 2, 3)):
    expected, actual = gputex.region_features(IMAGE, LABELS, gputex.Haralick()), pd.read_csv(path)
    assert actual["label"].tolist() == list(label_values)
    assert_allclose(actual[expected.names], expected.values, rtol=1e-6)


@pytest.mark.parametrize(
    "label_name, other_names",
    [
        ("a_cp_masks.png", ["a_flows.tif", "a_dP.tif", "a_outlines.png", "a_cp_output.png"]),
        ("a_cp_masks.png", ["a_flows_cp_masks.tif", "a_cp_output_cp_masks.png"]),
        ("a_masks.tif", ["a_masks_flows.tif"]),
        ("masks/a_cp_masks.png", ["flows/a_dP_cp_masks.tif", "outlines/a_outlines_cp_masks.png"]),
    ],
)
def test_cellpose_auxiliary_files_are_skipped_and_reported(label_name, other_names):
    os.mkdir("cells")
    np.save("cells/a_seg.npy", {"masks": LABELS})
    with pytest.warns(GputexWarning, match=f"Cellpose .* and {len(other_names)} more"):
        assert list_pairs(["a.tif", label_name, *other_names]) == [("a.tif", label_name)]


def test_image_with_a_cellpose_stem_and_its_own_labels_is_retained():
    pairs = [("a.tif", "a_mask.png"), ("a_flows.tif", "a_flows_mask.png")]
    assert list_pairs([name for pair in pairs for name in pair]) == pairs


def test_seg_array_and_mask_image_are_ambiguous():
    os.mkdir("cells")
    np.save("cells/a_seg.npy", LABELS)
    with pytest.raises(gputex.InputError, match="multiple label files"):
        list_pairs(["a.tif", "a_cp_masks.png"])


@pytest.mark.parametrize("labels", [LABELS.astype(">u2"), LABELS[:5].astype("u4").T, LABELS[None]])
def test_cellpose_segmentation_is_read_without_executing_it(labels):
    np.save("a_seg.npy", {"masks": labels, "flows": [DirectoryCreator()], "diameter": np.single(3)})
    assert_array_equal(read_cellpose_labels("a_seg.npy"), labels)
    assert os.listdir() == ["a_seg.npy"]


def test_features_reads_a_directory_with_only_seg_files(run_command):
    os.mkdir("cells")
    tifffile.imwrite("cells/a.tif", IMAGE)
    np.save("cells/a_seg.npy", {"masks": LABELS.astype(np.uint16), "filename": Path("a.tif")})
    run_command("features", "cells", "--labels", "cells", "-o", "output.csv")
    assert_object_features("output.csv")


def test_rgb_labels_have_one_object_or_class_per_color(run_command):
    Image.fromarray(IMAGE).save("image.png")
    colors = np.uint8([(0, 0, 0), (0, 0, 255), (0, 255, 0), (255, 0, 0)])
    Image.fromarray(colors[LABELS]).save("labels.png")
    run_command("features", "image.png", "--labels", "labels.png", "-o", "output.csv")
    assert_object_features("output.csv", [0x0000FF, 0x00FF00, 0xFF0000])
    options = ("--recipe", "fast", "--tile", 4, "--samples", 9, "--no-augment")
    run_command("train", "image.png", "--labels", "labels.png", *options)
    assert gputex.load_model("model.npz").classes_.tolist() == [0x0000FF, 0x00FF00, 0xFF0000]


@pytest.mark.parametrize(
    "arguments, grid",
    [
        (("features", "image.tif", "--labels"), OTHER_CRS),
        (("features", "image.tif", "--tile", 8, "--mask"), OTHER_ORIGIN),
        (("map", "image.tif", "--mask"), OTHER_CRS),
        (("train", "image.tif", "--tile", 4, "--labels"), OTHER_ORIGIN),
    ],
)
def test_raster_on_another_grid_is_rejected(run_command, arguments, grid):
    write_geotiff("image.tif", IMAGE)
    write_geotiff("other.tif", LABELS, **grid)
    assert "different grid" in run_command(*arguments, "other.tif", status=1)


@pytest.mark.parametrize("voxel_side", [4e-4, 1, 500])
def test_affine_tolerance_is_relative_to_the_voxel_size(voxel_side):
    affine = np.diag([voxel_side, voxel_side, 5 * voxel_side, 1.0])
    affine[:3, 3] = 100 * voxel_side
    grid = Grid((4, 32, 512), affine=affine)
    check_same_grid(grid, grid._replace(affine=affine.astype(np.float32)))
    for index, change in [((0, 3), 0.5), ((1, 1), -2), ((0, 0), 0.001), ((2, 3), np.nan)]:
        other_affine = affine.copy()
        other_affine[index] += change * voxel_side
        with pytest.raises(UnreadableFileError, match="affine transform differs"):
            check_same_grid(grid, grid._replace(affine=other_affine))


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize(
    "grid",
    [
        {"crs": None, "transform": Affine.identity()},
        {"crs": "+proj=utm +zone=33 +ellps=WGS84 +towgs84=0,0,0 +units=m"},
    ],
)
def test_empty_or_equivalent_georeference_is_accepted(run_command, grid):
    write_geotiff("image.tif", IMAGE)
    write_geotiff("labels.tif", LABELS, **grid)
    run_command("features", "image.tif", "--labels", "labels.tif", "-o", "output.csv")
    assert pd.read_csv("output.csv")["pixels"].tolist() == [64] * 3


@pytest.mark.parametrize("shape", [(1, 16, 16), (16, 16, 1)])
def test_npy_labels_may_have_a_channel_axis_of_length_one(run_command, shape):
    np.save("image.npy", IMAGE)
    np.save("labels.npy", LABELS.reshape(shape))
    run_command("features", "image.npy", "--labels", "labels.npy", "-o", "output.csv")
    assert_object_features("output.csv", [1, 2, 3])
