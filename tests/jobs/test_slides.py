"""Commands on slides: resampling, masks of lower resolution, and edge tiles."""

import json
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from gputex.jobs.reading.edge_tiles import count_covered_pixels, extend_shape, split_edge_blocks
from gputex.jobs.reading.sections import regroup_partitions
from gputex.jobs.reading.tiling import PageGroup, TilingOptions
from gputex.models.model_file import read_model

TRAINING_OPTIONS = ("--recipe", "unser-histograms", "--tile", 32)
FEATURE_OPTIONS = ("--features", "contrast,mean", "--tile", 32, "--overwrite")
pytestmark = pytest.mark.filterwarnings("always::gputex.GputexWarning")


def write_slide(path, pixels, pixel_size, factor=1):
    """Write `pixels` of `pixel_size` micrometers, enlarged by `factor`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(
        path,
        pixels.repeat(factor, 0).repeat(factor, 1),
        tile=(64, 64),
        compression="zstd",
        resolution=(1e4 * factor / pixel_size,) * 2,
        resolutionunit="centimeter",
    )


@pytest.fixture
def mosaic(sample_images):
    return np.hstack([sample_images[0, :100, :96], sample_images[2, :100, :110]])


@pytest.fixture
def slides(run_command, sample_images, mosaic):
    """Train model.npz at 0.5 micrometers, and write one slide at two pixel sizes."""
    for name, image in zip(("brick", "gravel"), sample_images[::2], strict=True):
        write_slide(f"data/{name}/a.tif", image[128:256, :128], 0.5)
    run_command("train", "data", *TRAINING_OPTIONS)
    write_slide("20x.tif", mosaic, 0.5)
    write_slide("40x.tif", mosaic, 0.5, 2)


@pytest.fixture
def classify(run_command):
    def classify_slide(*arguments):
        run_command("classify", "model.npz", *arguments, "--overwrite", "--json", "summary.json")
        return pd.read_csv("labels.csv").drop(columns="path")

    return classify_slide


@pytest.mark.parametrize("partition_bytes", [1 << 26, 3000])
def test_finer_slide_has_the_same_labels_at_its_own_coordinates(
    slides, classify, monkeypatch, partition_bytes
):
    monkeypatch.setattr("gputex.jobs.reading.tiling.PARTITION_BYTES", partition_bytes)
    expected = classify("20x.tif", "--cover-edges")
    assert set(expected.label) == {"brick", "gravel"}
    expected[["row", "col"]] *= 2
    assert_frame_equal(classify("40x.tif", "--cover-edges"), expected)


def test_explicit_level_disables_resampling_with_a_warning(slides, run_command):
    messages = run_command("classify", "model.npz", "40x.tif", "--level", 0, stream="err")
    assert "pixel size of 0.25 um, but the model was trained at 0.5 um" in messages
    assert len(pd.read_csv("labels.csv")) == (200 // 32) * (412 // 32)
    arguments = ("classify", "model.npz", "40x.tif", "--level", 0, "--pixel-size", 1)
    assert "Pass only one" in run_command(*arguments, status=1)


def test_much_coarser_slide_is_rejected(slides, run_command, classify, mosaic):
    write_slide("5x.tif", mosaic, 2)
    error = run_command("classify", "model.npz", "5x.tif", status=1)
    assert "2 um, which is over twice the working size of 0.5 um" in error
    assert_frame_equal(classify("5x.tif", "--allow-shift"), classify("20x.tif"))


def test_training_resamples_to_the_median_size(slides, run_command, sample_images):
    write_slide("data/brick/b.tif", sample_images[0, :64, :64], 0.5)
    run_command("train", "data", "-o", "expected.npz", *TRAINING_OPTIONS)
    write_slide("data/brick/a.tif", sample_images[0, 128:256, :128], 0.5, 3)
    run_command("train", "data", "-o", "actual.npz", *TRAINING_OPTIONS)
    with np.load("actual.npz") as actual, np.load("expected.npz") as expected:
        for key in expected:
            assert_array_equal(actual[key], expected[key])


@pytest.mark.parametrize("value, expected", [("0.5", 0.5e-6), ("10m", 10)])
def test_pixel_size_option_describes_files_that_declare_none(
    run_command, sample_images, value, expected
):
    for index in (0, 1):
        Path(f"data/{index}").mkdir(parents=True)
        cv2.imwrite(f"data/{index}/a.png", sample_images[index, :64, :64])
    run_command("train", "data", "--pixel-size", value, *TRAINING_OPTIONS)
    assert read_model("model.npz")[0].file_metadata.pixel_size == pytest.approx((expected,) * 2)


def test_output_of_resampled_slide_is_a_manifest(slides, classify, run_command):
    classify("40x.tif")
    output = run_command("evaluate", "labels.csv", "--model", "model.npz")
    assert "on 18 tiles" in output and "Accuracy: 100.0%" in output


def test_rasters_keep_the_grid_and_pixel_size_of_the_input(slides, run_command):
    for name in ("20x", "40x"):
        run_command("segment", "model.npz", f"{name}.tif", "-o", f"{name}-classes.tif")
    expected = tifffile.imread("20x-classes.tif").repeat(2, 0).repeat(2, 1)
    assert_array_equal(tifffile.imread("40x-classes.tif"), expected)
    run_command("map", "20x.tif", "-o", "map.tif", "--step", 4, "--features", "contrast")
    for path, resolution in (("40x-classes.tif", 40000), ("map.tif", 5000)):
        with tifffile.TiffFile(path) as file:
            assert file.pages.first.get_resolution("centimeter") == (resolution, resolution)


@pytest.mark.parametrize("options", [(), ("--skip-blank",), ("--stride", 16)])
def test_mask_of_lower_resolution_equals_full_mask(slides, classify, options):
    mask = np.zeros((50, 103), np.uint8)
    mask[:16, 16:48] = mask[16:29, 64:80] = 1
    cv2.imwrite("small.png", mask)
    full_mask = mask.repeat(2, 0).repeat(2, 1)
    cv2.imwrite("full.png", full_mask)
    expected = classify("20x.tif", "--mask", "full.png", *options)
    if "--stride" not in options:
        corners = expected.dropna()[["row", "col"]].to_numpy().tolist()
        assert corners == [[0, 32], [0, 64], [32, 128]]
        assert len(expected) == (3 if options else 18)
    expected[["row", "col"]] *= 2
    assert_frame_equal(classify("40x.tif", "--mask", "small.png", *options), expected)


@pytest.mark.parametrize("shape", [(50, 90), (99, 205), (200, 412)])
def test_mask_with_another_extent_is_rejected(slides, run_command, shape):
    cv2.imwrite("mask.png", np.ones(shape, np.uint8))
    error = run_command("classify", "model.npz", "20x.tif", "--mask", "mask.png", status=1)
    assert "expected 100 x 206" in error


def test_summary_states_the_uncovered_fraction(slides, classify):
    for options, expected in (((), 1 - 96 * 192 / (100 * 206)), (("--cover-edges",), 0)):
        classify("20x.tif", "40x.tif", *options)
        summary = json.loads(Path("summary.json").read_text())
        assert summary["uncovered_fraction"] == pytest.approx(expected)


@pytest.mark.parametrize("path", ["image.png", "image.npy"])
def test_edge_tiles_have_the_pixels_at_their_coordinates(run_command, mosaic, path):
    cv2.imwrite("image.png", mosaic)
    np.save("image.npy", mosaic)
    run_command("features", path, "--cover-edges", *FEATURE_OPTIONS)
    actual = pd.read_csv("features.csv")
    corners = [(row, col) for row in (0, 32, 64, 68) for col in (*range(0, 161, 32), 174)]
    assert list(zip(actual.row, actual.col, strict=True)) == corners
    np.save("tiles.npy", [mosaic[row : row + 32, col : col + 32] for row, col in corners])
    run_command("features", "tiles.npy", *FEATURE_OPTIONS)
    assert_frame_equal(actual.iloc[:, -2:], pd.read_csv("features.csv").iloc[:, -2:])


def test_sections_contain_each_edge_tile_once(rng):
    for _ in range(200):
        tile, stride = rng.integers(2, 12, 2).tolist()
        shape = tuple(rng.integers(tile, 50, 2).tolist())
        tiling = TilingOptions(tile, stride, cover_edges=bool(rng.integers(2)))
        groups = [PageGroup(range(1), extend_shape(tiling, shape), 1, (8, 8))]
        partitions = tiling.iter_partitions(groups, range, int(rng.integers(50, 900)))
        tile_blocks = sorted(
            tile_block
            for section in regroup_partitions(tiling, groups, partitions, 200)
            for block in split_edge_blocks(tiling, section.block, shape)
            for tile_block in tiling.list_tile_blocks(block)
        )
        rows, columns = (
            sorted({*range(0, side - tile + 1, stride), (side - tile) * tiling.cover_edges})
            for side in shape
        )
        assert [block[:2] for block in tile_blocks] == [(r, c) for r in rows for c in columns]
        is_covered = np.zeros(shape, bool)
        for block in tile_blocks:
            is_covered[block.get_slices()] = True
        assert count_covered_pixels(tiling, shape) == is_covered.sum()
