import os
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gputex
from gputex.inputs.tile_sources import PixelFormat
from gputex.io.sources import FileListing, list_labeled_files
from gputex.jobs import benchmark
from gputex.jobs.plotting import report
from gputex.jobs.reading.task_reader import TaskReader
from gputex.jobs.reading.tile_lookup import read_tiles
from gputex.jobs.reading.tiling import TilingOptions
from gputex.jobs.training import evaluation
from gputex.jobs.training.folds import assign_folds_by_group, assign_folds_by_image
from gputex.models.recipe import Recipe
from gputex.quantization import sampling


@pytest.fixture(autouse=True)
def _use_one_decode_process(monkeypatch):
    """Limit process startup, which dominates a small command. tests/jobs/ covers larger pools."""
    monkeypatch.setenv("GPUTEX_THREADS", "1")


@pytest.fixture
def plate_directory(sample_images):
    for name, image in zip(("brick", "grass", "gravel"), sample_images, strict=True):
        Path("plates", name).mkdir(parents=True)
        cv2.imwrite(f"plates/{name}/plate.png", image[:200, :300])
    return "plates"


def test_demo_runs_in_subprocess():
    process = subprocess.run(
        [sys.executable, "-m", "gputex", "demo"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert float(re.search(r"Accuracy: ([\d.]+)%", process.stdout)[1]) > 97
    assert "tiles per second" in process.stdout
    assert cv2.imread("gputex-demo.png").std() > 20


def test_train_and_classify_agree_with_the_estimator(
    backend, run_command, class_directories, texture_tiles
):
    assert "Backend: " + ("numpy" if backend == "numpy" else "cuda") in run_command(
        "train", class_directories
    )
    run_command("classify", "model.npz", class_directories, "--probabilities")
    table = pd.read_csv("labels.csv")
    assert list(table)[:4] == ["path", "label", "confidence", "novelty"]
    assert list(table)[4:] == ["p_brick", "p_grass", "p_gravel"]
    assert table.path.tolist() == sorted(map(str, class_directories.glob("*/*.png")))
    expected_model = gputex.TextureClassifier().fit(*texture_tiles[:2])
    assert_array_equal(table.label, expected_model.predict(texture_tiles[0]))
    assert_allclose(table.iloc[:, 4:], expected_model.predict_proba(texture_tiles[0]), atol=1e-6)


def test_classify_preserves_order_of_stacks_and_mixed_size_files(
    run_command, saved_model, texture_tiles
):
    tiles = texture_tiles[2]
    np.save("stack.npy", tiles[:30])
    images = [tiles[40, :20], tiles[70], tiles[50, :, :19]]
    for name, image in zip("abc", images, strict=True):
        cv2.imwrite(f"{name}.png", image)
    run_command(
        "classify", "model.npz", "a.png", "stack.npy", "b.png", "c.png", "-o", "out.parquet"
    )
    table = pd.read_parquet("out.parquet")
    assert table.path.tolist() == ["a.png", *["stack.npy"] * 30, "b.png", "c.png"]
    assert table["index"].tolist() == [0, *range(30), 0, 0]
    saved_model.set_params(reject_threshold=1)
    assert_array_equal(table.label, saved_model.predict([images[0], *tiles[:30], *images[1:]]))


def test_classify_defaults_to_training_tile_size(run_command, plate_directory):
    Path("recipe.toml").write_text(
        '[[families]]\nkind = "pair_counts"\n[classifier]\nkind = "histogram"'
    )
    run_command("train", plate_directory, "--tile", 64, "--stride", 32, "--config", "recipe.toml")
    assert isinstance(gputex.load_model("model.npz"), gputex.HistogramClassifier)
    run_command("classify", "model.npz", "plates/brick/plate.png")
    table = pd.read_csv("labels.csv")
    assert table[["row", "col"]].to_numpy().tolist() == [
        [row, column] for row in (0, 64, 128) for column in (0, 64, 128, 192)
    ]
    assert set(table.label) == {"brick"}


def test_transparent_tiles_are_unlabeled(run_command, sample_images):
    rgb_images = np.repeat(sample_images[:, :64, :96, None], 3, axis=3)
    gputex.HistogramClassifier().fit(rgb_images, [4, 5, 6]).save("model.npz")
    alpha = np.where(np.arange(96) < 40, 0, 255).astype(np.uint8)
    cv2.imwrite("scene.png", np.dstack([rgb_images[0], np.tile(alpha, (64, 1))]))
    assert "2 tiles had too few valid pixels" in run_command(
        "classify", "model.npz", "scene.png", "--tile", 32
    )
    table = pd.read_csv("labels.csv")
    assert table.label.tolist() == [-1, 4, 4] * 2
    assert table.confidence.isna().tolist() == [True, False, False] * 2


def test_features_uses_one_value_range_for_all_files(run_command, sample_images):
    images = [sample_images[1, :50, :70] * np.uint16(gain) for gain in (3, 20, 9)]
    for name, image in zip("abc", images, strict=True):
        cv2.imwrite(f"{name}.png", image)
    assert "--range" in run_command("features", ".", status=1)
    run_command(
        "features", ".", "--range", "auto", "--features", "contrast,entropy", "--distances", "1,2"
    )
    family = gputex.Haralick(["contrast", "entropy"], distances=(1, 2), value_range="auto")
    expected = gputex.tile_features(images, family)
    assert_allclose(pd.read_csv("features.csv")[expected.names], expected.values, rtol=1e-6)


@pytest.mark.parametrize("suffix, options", [("npy", []), ("tif", ["--tile", 16])])
def test_value_range_is_sampled_from_all_large_files(
    run_command, rng, monkeypatch, suffix, options
):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_SIZE", 100_000)
    for name, low in [("a", 0), ("b", 20_000), ("c", 50_000)]:
        values = rng.integers(low, low + 1000, (4096, 16, 16), np.uint16)
        if suffix == "npy":
            np.save(name, values)
        else:
            cv2.imwrite(f"{name}.tif", values.reshape(1024, -1))
    output = run_command("features", ".", "--range", "auto", *options)
    low, high = map(int, re.search(r"range (\d+),(\d+)", output).groups())
    assert low < 50 and high > 50_950


def test_value_range_of_small_job_uses_all_pixels_despite_large_first_file(run_command, rng):
    images = [
        rng.integers(1000, 2000, shape, np.uint16) for shape in [(600, 600), *[(16, 16)] * 400]
    ]
    for image in images[200:203]:
        image *= 20
    for index, image in enumerate(images):
        cv2.imwrite(f"{index:03}.png", image)
    expected = gputex.tile_features(images, gputex.Haralick(value_range="auto"))
    ((low, high),) = expected.value_ranges[0]
    assert high > 20_000 and f"range {low},{high}" in run_command(
        "features", ".", "--range", "auto"
    )


def test_options_override_recipe_unless_family_lacks_the_parameter(run_command, class_directories):
    Path("r.toml").write_text('[[families]]\nkind = "pair_counts"\noffsets = [[0, 1]]\nlevels = 2')
    assert "24 features" in run_command(
        "features", class_directories, "--config", "r.toml", "--distances", 2
    )
    assert "'features' is not a parameter" in run_command(
        "features", class_directories, "--config", "r.toml", "--features", "asm", status=1
    )


def test_tile_features_match_windows_at_reported_positions(run_command, sample_images):
    np.save("scenes.npy", sample_images[:2, None, :50, :70])
    run_command("features", "scenes.npy", "--channel-axis", 1, "--tile", 20, "--stride", 15)
    table = pd.read_csv("features.csv")
    assert len(table) == 2 * 3 * 4
    windows = [
        sample_images[i, row : row + 20, column : column + 20]
        for i, row, column in table[["index", "row", "col"]].to_numpy()
    ]
    assert_allclose(table.iloc[:, 4:], gputex.tile_features(windows).values, rtol=1e-6)


def test_train_and_classify_accept_recipe_with_edge_families(backend, run_command, plate_directory):
    Path("r.toml").write_text(
        '[[families]]\nkind = "edge_separation"\n[[families]]\nkind = "edge_orientation"\n'
        '[scale]\nlog = ["separation"]\n[classifier]\nkind = "neighbors"'
    )
    assert "68 features" in run_command(
        "train", plate_directory, "--tile", 64, "--config", "r.toml"
    )
    run_command("classify", "model.npz", "plates/brick/plate.png", "--stride", 100)
    assert set(pd.read_csv("labels.csv").label) == {"brick"}


def test_family_option_selects_edge_orientation(backend, run_command, plate_directory):
    run_command("features", "plates/grass/plate.png", "--family", "edge_orientation")
    expected = gputex.tile_features(
        cv2.imread("plates/grass/plate.png", 0), gputex.EdgeOrientation()
    )
    assert_allclose(pd.read_csv("features.csv")[expected.names], expected.values, rtol=1e-6)


@pytest.mark.parametrize("method", ["standard", "alternate"])
def test_edges_writes_figure_and_reports_segment_count(run_command, sample_images, method):
    cv2.imwrite("color.png", np.moveaxis(sample_images[:, :50, :300], 0, 2))
    cv2.imwrite("constant.png", np.zeros((9, 9), np.uint8))
    assert re.search(
        r"Found [1-9][\d,]+ segments in 50 x 300",
        run_command("edges", "color.png", "--method", method),
    )
    assert cv2.imread("edges.png").std() > 20
    assert "Found 0 segments" in run_command(
        "edges", "constant.png", "--overwrite", "--method", method
    )


def test_evaluate_reports_accuracy_and_classes_split_within_an_image(
    run_command, class_directories, plate_directory
):
    output = run_command("evaluate", class_directories, "--recipe", "haralick-laws")
    assert float(re.search(r"Accuracy: ([\d.]+)%", output)[1]) > 90
    assert "optimistic" not in output
    cv2.imwrite("plates/brick/second.png", cv2.imread("plates/brick/plate.png", 0)[1:])
    assert re.search(
        "optimistic: grass, gravel.$", run_command("evaluate", plate_directory, "--tile", 32), re.M
    )


def test_evaluate_prints_no_precision_for_class_that_is_never_predicted(run_command):
    """With constant features, every tile is predicted as the first class."""
    for label in "ab":
        Path("constant", label).mkdir(parents=True)
        for index in range(3):
            cv2.imwrite(f"constant/{label}/{index}.png", np.zeros((16, 16), np.uint8))
    Path("fisher.toml").write_text('[classifier]\nkind = "fisher"')
    output = run_command("evaluate", "constant", "--tile", 16, "--recipe", "fisher.toml")
    assert re.search(r"1 a +3 +0 +50.0% +100.0%", output)
    assert re.search(r"2 b +3 +0 +- +0.0%", output)
    assert "Accuracy: 50.0% (mean recall 50.0%)" in output


def test_fewer_groups_than_folds_use_one_fold_per_group():
    labels, groups = np.tile(["a", "b"], 6), np.repeat(np.arange(3), 4)
    fold_indices, split_classes = assign_folds_by_group(labels, np.arange(12), groups, 5, seed=0)
    assert split_classes == []
    assert len(set(fold_indices)) == len(set(zip(groups, fold_indices, strict=True))) == 3


def test_evaluate_excludes_training_tiles_from_test_folds(run_command, rng):
    for label in "ab":
        Path("noise", label).mkdir(parents=True)
        np.save(f"noise/{label}/tiles.npy", rng.integers(0, 256, (25, 16, 16, 3), np.uint8))
    output = run_command("evaluate", "noise", "--search", "neighbors", "--recipe", "fast")
    assert float(re.search(r"Accuracy: ([\d.]+)%", output)[1]) < 75
    # On the training set, the best feature triple would have an accuracy near 100%.
    assert max(map(float, re.findall(r"^([\d.]+)% ", output, re.M))) < 90


def test_tiles_of_an_image_are_assigned_to_the_same_fold():
    image_ids = np.repeat(np.arange(13), 6)
    labels = np.where(image_ids < 10, "many", np.where(image_ids < 12, "two", "one"))
    fold_indices, split_classes = assign_folds_by_image(labels, image_ids, 5, seed=0)
    assert split_classes == ["one"]
    assert [len(set(fold_indices[image_ids == image_id])) for image_id in range(13)] == [1] * 12 + [
        5
    ]
    assert np.bincount(fold_indices[labels == "many"]).tolist() == [12] * 5
    assert len(set(fold_indices[labels == "two"])) == 2


def test_tiles_of_a_group_are_assigned_to_the_same_fold(rng):
    groups = rng.integers(0, 10, 600)
    labels = np.where(
        groups == 3, "confined", np.where(groups > 7, "rare", rng.choice(["a", "b"], 600))
    )
    fold_indices, split_classes = assign_folds_by_group(labels, np.arange(600), groups, 5, seed=0)
    assert split_classes == ["confined"]
    assert [len(set(fold_indices[groups == group])) for group in range(10)] == [1, 1, 1, 5] + [
        1
    ] * 6
    assert (
        len(set(fold_indices[labels == "rare"])) == 2 and len(set(fold_indices[labels == "a"])) == 5
    )


def test_evaluate_groups_prevent_leakage_between_tiles_of_a_slide(run_command, rng):
    """Each slide has a distinct mean intensity that is independent of its class."""
    manifest_rows = ["path,label,Slide"]
    for slide_index in range(20):
        label, slide_directory = (
            "ab"[slide_index % 2],
            Path("data", "ab"[slide_index % 2], f"slide{slide_index}"),
        )
        slide_directory.mkdir(parents=True)
        for tile_index in range(6):
            pixels = rng.integers(0, 8, (16, 16), np.uint8) + np.uint8(12 * slide_index)
            cv2.imwrite(str(slide_directory / f"s{slide_index}_{tile_index}.png"), pixels)
            manifest_rows.append(
                f"{slide_directory}/s{slide_index}_{tile_index}.png,{label},{slide_index}"
            )
    Path("list.csv").write_text("\n".join(manifest_rows))
    Path("r.toml").write_text(
        '[[families]]\nkind = "haralick"\nfeatures = "mean"\nlevels = 256\n'
        '[classifier]\nkind = "neighbors"'
    )

    def measure_accuracy(*arguments, expected_text):
        output = run_command("evaluate", *arguments, "--recipe", "r.toml")
        assert expected_text in output
        return float(re.search(r"Accuracy: ([\d.]+)%", output)[1])

    assert measure_accuracy("data", "--no-groups", expected_text="120 distinct images") > 95
    assert measure_accuracy("data", expected_text="20 groups from the subdirectories") < 50
    assert measure_accuracy("list.csv", expected_text="20 groups from the manifest") < 50
    assert (
        measure_accuracy(
            "data", "--group-pattern", r"s(\d+)_", expected_text="20 groups from the pattern"
        )
        < 50
    )
    shutil.copytree("data", "duplicated")
    for path in Path("data").rglob("*.png"):
        shutil.copy(path, Path("duplicated", path.parts[1], path.name))
    assert "is not in a group directory" in run_command("evaluate", "duplicated", status=1)
    assert "240 tiles of 120 distinct" in run_command(
        "evaluate", "duplicated", "--no-groups", "--recipe", "fast"
    )


def test_evaluate_writes_report_and_prints_feature_search(run_command, plate_directory):
    os.rename("plates/brick", "plates/$^brick$")
    output = run_command(
        "evaluate",
        plate_directory,
        "--tile",
        8,
        "--stride",
        24,
        "-o",
        "report",
        "--search",
        "fisher",
        "--recipe",
        "fast",
    )
    table = pd.read_csv("report/predictions.csv")
    assert list(table) == [
        "path",
        "label",
        "predicted",
        "confidence",
        "fold",
        "novelty",
        "row",
        "col",
    ]
    recall = (table.predicted[table.label == "grass"] == "grass").mean()
    precision = (table.label[table.predicted == "grass"] == "grass").mean()
    assert re.search(f"2 grass .* {precision:.1%} +{recall:.1%}", output)
    assert 0.5 < np.mean(table.label == table.predicted) < 1
    assert re.search(r"% +\w+ \+ \w+ \+ \w+", output)
    assert all(cv2.imread(f"report/{name}.png").std() > 20 for name in ("confusion", "mistakes"))
    assert "exists" in run_command("evaluate", plate_directory, "-o", "report", status=1)


def test_misclassification_figure_starts_with_most_confident_error(plate_directory):
    tiling, ignore_progress = TilingOptions(8, 24), lambda *_: None
    result, _ = evaluation.cross_validate_files(
        list_labeled_files(Path(plate_directory)),
        Recipe.load("fast"),
        tiling,
        evaluation.CrossValidationOptions(),
        ignore_progress,
        ignore_progress,
    )
    tiles, predictions = result.tiles, result.predictions
    error_indices = np.flatnonzero(predictions.labels != tiles.labels)
    tile_index = error_indices[predictions.confidence[error_indices].argmax()]
    row, column = (tiles.positions[name][tile_index] for name in ("row", "col"))
    expected = cv2.imread(tiles.entries.names[tiles.file_indices[tile_index]], 0)[
        row : row + 8, column : column + 8
    ]
    assert_allclose(
        report._draw_misclassified_tiles(result).axes[0].images[0].get_array() * 255,
        expected,
    )


def test_read_tiles_returns_tiles_at_requested_indices(sample_images):
    np.save("stack.npy", sample_images[:, :8, :8])
    cv2.imwrite("scene.png", sample_images[1, :16, :24])
    tiles = read_tiles(
        FileListing(["scene.png", "stack.npy", "scene.png"]).list_until(),
        np.array([4, 2, 0]),
        TaskReader(TilingOptions(8), pixel_format=PixelFormat("uint8", 1)),
    )
    assert_array_equal(
        np.squeeze(tiles),
        [sample_images[1, 8:16, 8:16], sample_images[2, :8, :8], sample_images[1, :8, :8]],
    )


@pytest.mark.parametrize("order", ["abc", "cba"])
def test_grayscale_files_in_rgb_job_are_expanded_to_three_channels(
    run_command, sample_images, order
):
    gray_image, rgb_image = (
        sample_images[0, :24, :24],
        np.moveaxis(sample_images[:, :24, :24], 0, 2),
    )
    for name, image in zip(
        order, [gray_image, np.dstack([gray_image] * 3), rgb_image[..., ::-1]], strict=True
    ):
        cv2.imwrite(f"{name}.png", image)
    run_command("features", ".")
    expected = gputex.tile_features([gray_image, gray_image, rgb_image])
    actual = pd.read_csv("features.csv").set_index("path").loc[[f"./{name}.png" for name in order]]
    assert_allclose(actual[expected.names], expected.values, rtol=1e-6)
    assert_array_equal(expected.values[0], np.tile(gputex.tile_features(gray_image).values[0], 3))

    gputex.HistogramClassifier().fit([gray_image, rgb_image], ["gray", "color"]).save("model.npz")
    with warnings.catch_warnings(action="default"):
        run_command("classify", "model.npz", *(f"{name}.png" for name in order))
    assert pd.read_csv("labels.csv").label.tolist() == ["gray", "gray", "color"]
    assert "All images are gray" in run_command(
        "classify", "model.npz", f"{order[0]}.png", "-o", "x.csv", status=1
    )


def test_bench_reports_prediction_rates(backend, run_command, monkeypatch, sample_images):
    monkeypatch.setattr(benchmark, "_MIN_DURATION_SECONDS", 0)
    monkeypatch.setattr(benchmark, "load_sample_images", lambda: sample_images[:, :40, :40])
    output = run_command("bench", "--tile", 16)
    assert re.search(r"HistogramClassifier.predict +[\d,]+", output)
    assert ("on the device" in output) == (backend != "numpy")


def test_info_reports_value_and_origin_of_setting(backend, run_command):
    assert re.search(r"threads +3 +code or option", run_command("info", "--threads", 3))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("features data --features contrst", "Unknown feature 'contrst'"),
        ("features data --backend gpu", "Unknown backend 'gpu'"),
        ("features data -o out.xlsx", "out.xlsx"),
        ("features data -o nowhere/out.csv", "directory nowhere does not exist"),
        ("features data --tile 64", "smaller than --tile 64"),
        ("features data --stride 8", "--stride 8 requires --tile"),
        ("features empty", "empty contains no images"),
        ("features line.npy", r"line.npy: .*got \(5,\)"),
        ("train data -o new.npz --recipe fats", "Did you mean 'fast'"),
        ("evaluate data --group-pattern slide", "does not match the name of data/brick/000.png"),
        ("evaluate data --group-pattern (", "not a valid regular expression"),
        ("evaluate data --search kernel", "Unknown --search classifier"),
        ("evaluate data -o model.npz", "model.npz exists"),
        ("train empty -o new.npz", "empty contains no images"),
        ("train single -o new.npz", "one class, 'brick'"),
        ("train data", "model.npz exists"),
        ("train data -o new.npz --config absent.toml", "absent.toml"),
        ("train data -o new.npz --config color.png", "color.png"),
        ("train data -o color.png --overwrite", "must end in .npz, got color.png"),
        ("train list.npz -o list.npz --overwrite", "also an input"),
        ("train loose -o new.npz", "color.png is not in a class subdirectory"),
        ("classify model.npz corrupt.png", "Cannot read corrupt.png"),
        ("classify model.npz data --level 1", "no supported pyramid"),
        ("classify model.npz color.png", "color.png: its pixel format is uint8 with 3 channels"),
        ("classify model.npz deep.png", "deep.png: .*uint16"),
        ("classify color.png data", "not a gputex model"),
        ("classify absent.npz data", "absent.npz"),
        ("edges color.png -o color.png --overwrite", "also an input"),
        ("edges color.png --orientation 30", "multiple of 45"),
        ("edges corrupt.png", "Cannot read corrupt.png"),
        ("features data --family edges", "Unknown family 'edges'"),
        ("evaluate data --folds 1", "--folds"),
    ],
)
def test_invalid_input_prints_one_line_error_and_writes_no_file(
    run_command, saved_model, class_directories, arguments, message
):
    shutil.copytree(class_directories, "data")
    shutil.copytree(class_directories / "brick", "single/brick")
    shutil.copytree(class_directories, "loose")
    Path("loose/color.png").touch()
    np.savez("list.npz", images=np.zeros((4, 24, 24), np.uint8), labels=[0, 0, 1, 1])
    os.mkdir("empty")
    np.save("line.npy", np.zeros(5))
    cv2.imwrite("color.png", np.full((24, 24, 3), [0, 0, 9], np.uint8))
    cv2.imwrite("deep.png", np.zeros((24, 24), np.uint16))
    Path("corrupt.png").write_bytes(Path("color.png").read_bytes()[:50])
    initial_files = sorted(os.listdir())
    error = run_command(*arguments.split(), status=1)
    assert re.fullmatch(f"Error: .*{message}.*\n", error)
    assert sorted(os.listdir()) == initial_files


def test_unknown_option_prints_one_line_error(run_command):
    assert re.fullmatch(
        "Error: .*--tiles.*\n", run_command("train", "data", "--tiles", 3, status=2)
    )


def test_markup_and_control_characters_in_labels_are_escaped(run_command, class_directories):
    shutil.copytree(class_directories, "data")
    os.rename("data/brick", "data/[bold]\x1b[2J")
    assert r"[bold]\x1b[2J" in run_command("evaluate", "data")
