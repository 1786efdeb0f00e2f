"""Rejection, the input shift test, the area limit and one-class models, in the commands."""

from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import gputex


@pytest.fixture(autouse=True)
def _use_one_decode_process(monkeypatch):
    monkeypatch.setenv("GPUTEX_THREADS", "1")


@pytest.fixture(scope="module")
def model_path(tmp_path_factory, texture_tiles):
    path = tmp_path_factory.mktemp("model") / "model.npz"
    gputex.TextureClassifier().fit(*texture_tiles[:2]).save(path)
    return path


def create_checkerboard(side):
    return (np.indices((side, side)).sum(axis=0) % 2 * 255).astype(np.uint8)


def test_classify_rejects_and_counts_novel_tiles(run_command, model_path, texture_tiles):
    outliers = [create_checkerboard(24), np.zeros((24, 24), np.uint8)]
    tiles = np.concatenate([texture_tiles[0][::10], outliers])
    np.save("tiles.npy", tiles)
    assert f"Rejected 2 of {len(tiles)} tiles" in run_command("classify", model_path, "tiles.npy")
    table = pd.read_csv("labels.csv")
    assert_allclose(table.novelty, gputex.load_model(model_path).compute_novelty(tiles), 1e-4)
    assert_array_equal(table.label.isna(), table.novelty > 1)
    assert_array_equal(table.confidence.isna(), table.novelty > 1)
    arguments = ["--reject-threshold", "inf", "--overwrite"]
    assert "Rejected 0 tiles" in run_command("classify", model_path, "tiles.npy", *arguments)
    assert pd.read_csv("labels.csv").label.notna().all()


def test_rejected_tile_has_an_empty_label_if_minus_one_is_a_class(run_command, texture_tiles):
    labels = np.where(texture_tiles[1] == "brick", -1, 1)
    gputex.TextureClassifier(recipe="fast").fit(texture_tiles[0], labels).save("model.npz")
    np.save("tiles.npy", [*texture_tiles[0][[0, -1]], np.zeros((24, 24), np.uint8)])
    run_command("classify", "model.npz", "tiles.npy")
    assert_array_equal(pd.read_csv("labels.csv").label, [-1, 1, np.nan])


@pytest.mark.filterwarnings("always::gputex.GputexWarning")
def test_format_1_model_has_no_novelty_column_and_no_area_limit(run_command, sample_images):
    cv2.imwrite("large.png", sample_images[0, :100, :100] * np.uint16(11))
    stored_path = Path(__file__).parents[1] / "stored" / "format1-kernel.npz"
    output = run_command("classify", stored_path, "large.png", stream="err")
    assert "trained on 24 x 24" in output
    assert list(pd.read_csv("labels.csv").dropna(axis=1)) == ["path", "label", "confidence"]


@pytest.mark.parametrize("arguments", [["classify", "--tile", 24], ["segment", "--step", 24]])
def test_shifted_input_stops_the_job(run_command, texture_tiles, sample_images, arguments):
    gputex.TextureClassifier().fit(texture_tiles[0] * np.uint16(4), texture_tiles[1]).save("m.npz")
    cv2.imwrite("scene.png", sample_images[1, :120, :120] * np.uint16(64))
    command = [arguments[0], "m.npz", "scene.png", *arguments[1:]]
    assert "Divide the values by 16" in run_command(*command, status=1)
    assert sorted(path.name for path in Path().iterdir()) == ["m.npz", "scene.png"]
    assert "rejected" in run_command(*command, "--allow-shift").lower()


def test_oversized_image_gets_no_label(run_command, model_path, sample_images):
    cv2.imwrite("limit.png", sample_images[1, :48, :48])
    cv2.imwrite("large.png", sample_images[1, :48, :49])
    assert "--tile 24" in run_command("classify", model_path, "large.png", status=1)
    output = run_command("classify", model_path, "large.png", "--tile", 49, status=1)
    assert "--tile 24" in output
    run_command("classify", model_path, "limit.png", "large.png", status=3)
    table = pd.read_csv("labels.csv")
    assert table.label.notna().tolist() == [True, False]
    assert "48 x 49" in table.error[1]


def test_segment_writes_nodata_for_rejected_windows(run_command, model_path, texture_tiles):
    cv2.imwrite("scene.png", np.hstack([texture_tiles[0][0], create_checkerboard(24)]))
    output = run_command("segment", model_path, "scene.png", "--step", 24, "--preview", "p.png")
    assert "576 pixels were rejected" in output
    assert_array_equal(tifffile.imread("classes.tif"), np.tile(np.repeat([1, 255], 24), (24, 1)))


def test_one_class_model_labels_and_locates_a_blurred_defect(run_command, sample_images):
    Path("good").mkdir()
    for index in range(4):
        cv2.imwrite(f"good/{index}.png", sample_images[1, 96 * index :][:96])
    scene = sample_images[1, 384:480, :128].copy()
    scene[32:64, 64:96] = cv2.GaussianBlur(scene, (0, 0), 2)[32:64, 64:96]
    cv2.imwrite("scene.png", scene)
    assert "one class" in run_command("train", "good", "--one-class", "--tile", 32)
    assert "[augment]" not in str(np.load("model.npz")["recipe"])

    run_command("classify", "model.npz", "scene.png")
    table = pd.read_csv("labels.csv")
    assert list(table) == ["path", "label", "novelty", "row", "col"]
    assert table.label.tolist() == ["normal"] * 6 + ["anomaly"] + ["normal"] * 5

    output = run_command("segment", "model.npz", "scene.png", "--step", 32, "--preview", "p.png")
    assert "Anomaly map" in output
    assert_allclose(tifffile.imread("classes.tif")[::32, ::32].ravel(), table.novelty, 1e-4)


def test_train_no_augment_stores_a_recipe_without_augmentation(run_command, class_directories):
    run_command("train", class_directories, "--no-augment")
    assert "[augment]" not in str(np.load("model.npz")["recipe"])
