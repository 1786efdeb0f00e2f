"""Duplicates, splits, saved models, tile manifests and JSON summaries."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

import gputex

RECIPE_OPTIONS = ("--recipe", "recipe.toml")


@pytest.fixture(autouse=True)
def _use_small_recipe(monkeypatch):
    monkeypatch.setenv("GPUTEX_THREADS", "1")
    Path("recipe.toml").write_text(
        '[[families]]\nkind = "haralick"\n[classifier]\nkind = "gaussian"'
    )


def write_image(name, pixels):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(name, pixels)


def read_json(name):
    return json.loads(Path(name).read_text())


@pytest.mark.parametrize("options", [[], ["--no-groups"]])
def test_duplicate_tiles_never_span_folds(run_command, rng, options):
    """Each image shares its right tile with the next image, which is in another group."""
    strip = rng.integers(0, 256, (16, 16 * 21), np.uint8)
    for index in range(20):
        name = f"data/{'ab'[index // 10]}/slide{index % 5}/{index}.png"
        write_image(name, strip[:, 16 * index : 16 * index + 32])
    run_command(
        "evaluate",
        "data",
        "--tile",
        16,
        *RECIPE_OPTIONS,
        *options,
        "-o",
        "data/report",
        "--json",
        "e.json",
    )
    table = pd.read_csv("data/report/predictions.csv")
    tile_ids = [
        int(Path(path).stem) + col // 16 for path, col in zip(table.path, table.col, strict=True)
    ]
    assert table.groupby(np.array(tile_ids)).fold.nunique().tolist() == [1] * 21
    assert table.groupby("path").fold.nunique().max() == 1
    assert read_json("e.json")["duplicate_count"] == 40 - len(table) > 0


def test_splits_and_saved_model_match_independent_metrics(run_command, texture_tiles):
    for split, tiles, labels in [("train", *texture_tiles[:2]), ("test", *texture_tiles[2:])]:
        for index, (tile, label) in enumerate(zip(tiles, labels, strict=True)):
            write_image(f"data/{split}/{label}/{split}{index % 2}/{index:03}.png", tile)
    write_image("data/test/brick/test0/black.png", np.zeros((24, 24), np.uint8))
    shutil.copytree("data/train/grass", "data/valid/grass")
    run_command("train", "data", *RECIPE_OPTIONS, "--json", "train.json")
    summary = read_json("train.json")
    assert (summary["tile_count"], summary["split"]) == (len(texture_tiles[0]), "train")

    arguments = ["--model", "model.npz", "--json", "model.json", "-o", "report", "--robustness"]
    assert "of the test split" in run_command("evaluate", "data", *arguments)
    run_command("classify", "model.npz", "data/test", "--json", "classify.json")
    table, summary = pd.read_csv("labels.csv").fillna({"label": ""}), read_json("model.json")
    true_labels = np.array([Path(path).parts[2] for path in table.path])
    is_correct, is_accepted = table.label == true_labels, table.label != ""
    classes = sorted(set(true_labels))
    recall = metrics.recall_score(true_labels, table.label, labels=classes, average=None)
    f1 = metrics.f1_score(true_labels, table.label, labels=classes, average=None)
    assert summary["rejected_count"] == (~is_accepted).sum() > 0
    assert summary["accuracy"] == is_correct.mean() == summary["robustness"][0]["accuracy"]
    assert summary["accepted_accuracy"] == is_correct[is_accepted].mean()
    assert_allclose(summary["balanced_accuracy"], recall.mean())
    assert_allclose([item["f1"] for item in summary["classes"]], f1)
    assert_array_equal(
        summary["confusion"], metrics.confusion_matrix(true_labels, table.label, labels=classes)
    )
    group_accuracy = is_correct.groupby(table.path.map(lambda path: Path(path).parts[3])).mean()
    assert {
        item["name"]: item["accuracy"] for item in summary["groups"]
    } == group_accuracy.to_dict()
    bins = pd.cut(table.confidence, np.linspace(0, 1, 16))
    gaps = (is_correct - table.confidence).groupby(bins, observed=True).sum()
    assert_allclose(summary["calibration_error"], gaps.abs().sum() / is_accepted.sum(), atol=1e-6)
    counts = read_json("classify.json")
    assert (counts["tile_count"], counts["rejected_count"]) == (
        len(table),
        summary["rejected_count"],
    )

    shutil.copy("data/train/brick/train0/000.png", "data/test/brick/test0/copy.png")
    run_command("evaluate", "data", *RECIPE_OPTIONS, "--json", "split.json")
    split_summary = read_json("split.json")
    assert (split_summary["method"], split_summary["duplicate_count"]) == ("split", 1)
    assert split_summary["confusion"] == summary["confusion"]


def test_one_class_model_is_scored(run_command, texture_tiles):
    tiles, labels = texture_tiles[:2]
    detector = gputex.TextureAnomalyDetector(recipe="recipe.toml").fit(tiles[labels == "brick"])
    detector.save("model.npz")
    Path("data/normal").mkdir(parents=True), Path("data/anomaly").mkdir()
    np.save("data/normal/tiles.npy", tiles[labels == "brick"])
    np.save("data/anomaly/tiles.npy", tiles[labels != "brick"])
    run_command("evaluate", "data", "--model", "model.npz", "--json", "model.json")
    summary = read_json("model.json")
    assert summary["accuracy"] == np.mean((detector.predict(tiles) == 1) == (labels == "brick"))
    assert summary["calibration_error"] is None


@pytest.mark.parametrize("layout", ["stack", "scene"])
def test_manifest_positions_select_training_tiles(run_command, texture_tiles, layout):
    tiles, labels = texture_tiles[:2]
    indices = np.flatnonzero(np.arange(len(tiles)) % 4)
    if layout == "stack":
        np.save("tiles.npy", tiles)
        columns, options = {"path": "tiles.npy", "index": indices}, []
    else:
        write_image("scene.png", np.hstack(tiles))
        columns, options = {"path": "scene.png", "row": 0, "col": 24 * indices}, ["--tile", 24]
    manifest = pd.DataFrame(columns | {"label": labels[indices]})
    manifest[::-1].to_csv("list.csv", index=False)
    run_command("train", "list.csv", *RECIPE_OPTIONS, *options)
    expected_model = gputex.TextureClassifier(recipe="recipe.toml").fit(
        tiles[indices], labels[indices]
    )
    assert_allclose(
        gputex.load_model("model.npz").predict_proba(tiles),
        expected_model.predict_proba(tiles),
        atol=1e-5,
    )
    manifest.iloc[0, -2] = 2400000
    manifest.to_csv("list.csv", index=False)
    error = run_command("evaluate", "list.csv", "--model", "model.npz", status=1)
    assert "2400000 is not a tile of that file" in error


def test_only_split_is_named_when_a_model_is_scored(run_command, texture_tiles, class_directories):
    gputex.HistogramClassifier().fit(*texture_tiles[:2]).save("model.npz")
    shutil.copytree(class_directories, "data/val")
    for options in [(), ("--split", "val", "--overwrite")]:
        run_command("evaluate", "data", "--model", "model.npz", "--json", "scores.json", *options)
        assert json.loads(Path("scores.json").read_text())["split"] == "valid"
