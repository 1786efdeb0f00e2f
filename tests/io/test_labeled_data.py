"""Directory layouts and manifests, without decoding."""

import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from gputex import open_dataset
from gputex.errors import GputexWarning, InputError
from gputex.io.entries import escape_file_name
from gputex.io.pixel_sizes import parse_pixel_size
from gputex.io.sources import list_files, list_labeled_files
from gputex.io.sources.conventions import find_splits
from gputex.io.writers.tables import write_table
from gputex.jobs.reading.tiling import TilingOptions
from gputex.jobs.training.labeled_data import DataOptions, load_labeled_files
from gputex.jobs.training.one_class import list_normal_files
from gputex.jobs.training.tile_selection import TileSelection


def create_files(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def read_manifest(text, **options):
    create_files("a.png", "b.png")
    Path("list.csv").write_text(text)
    return load_labeled_files(Path("list.csv"), DataOptions(**options))


def test_skipped_files_are_reported_except_sidecars():
    create_files(*(f"in/{name}" for name in ("a.tif", "a.tfw", "a.tif.aux.xml", "1.tar", "2.tar")))
    with pytest.warns(GputexWarning, match=r"Skipped 2 files .*: in/1\.tar, \.\.\."):
        assert list_files(["in"]) == ["in/a.tif"]
    os.remove("in/a.tif")
    assert list_files(["in"]) == ["in/1.tar", "in/2.tar"]
    create_files("other/a.docx")
    with pytest.raises(InputError, match=r"no images.*other/a\.docx"):
        list_files(["other"])


@pytest.mark.parametrize("directory", ["data", "data/report", "data/a", "data/a/report"])
def test_report_files_are_not_listed(directory):
    names = ("confusion.png", "mistakes.png", "predictions.csv")
    create_files("data/a/1.png", "data/b/mistakes.png", *(f"{directory}/{name}" for name in names))
    expected_paths = ["data/a/1.png", "data/b/mistakes.png"]
    assert list_labeled_files(Path("data")).paths == list_files(["data"]) == expected_paths


@pytest.mark.parametrize(
    ("names", "expected_splits"),
    [
        (["Test", "train", "val"], ["test", "train", "valid"]),
        (["seg_test", "seg_train"], ["test", "train"]),
        (["train"], ["train"]),
        (["car", "train"], None),
        (["invalid", "valid"], None),
        (["car", "test_tube", "toy_train"], None),
    ],
)
def test_split_directories_are_not_classes(names, expected_splits):
    create_files(*(f"data/{name}/x/1.png" for name in names))
    files = list_labeled_files(Path("data"))
    assert files.splits == expected_splits
    assert files.labels == (["x"] * len(names) if expected_splits else names)


def test_unlabeled_test_split_is_skipped():
    create_files("data/train/x/1.png", "data/test/1.png")
    with pytest.warns(GputexWarning, match="data/test: it has no class subdirectories"):
        assert list_labeled_files(Path("data")).paths == ["data/train/x/1.png"]


def test_manifest_columns_define_groups_and_splits():
    text = "path,label,slide,Patient,site,split\na.png,x,1,p,s,Train\nb.png,y,2,q,t,val"
    files = read_manifest(text)
    assert (files.groups, files.splits) == (["p", "q"], ["train", "valid"])
    assert files.select_split("valid").metadata["site"] == ["t"]
    assert read_manifest(text, group_column="Site").groups == ["s", "t"]
    assert read_manifest(text, ignores_splits=True).splits is None
    with pytest.raises(InputError, match="Did you mean 'site'"):
        read_manifest(text, group_column="sites")
    with pytest.raises(InputError, match="line 3 has the split 'later'"):
        read_manifest(text.replace("val", "later"))


@pytest.mark.parametrize("name", ["out/labels.csv", "out/labels.parquet"])
def test_classify_output_is_read_back(name):
    paths = ["=a.png", os.fsdecode(b"\xe8.png") if sys.platform == "linux" else "b.png", "c.png"]
    create_files(*paths, name)
    table = pa.table(
        {
            "path": list(map(escape_file_name, paths)),
            "label": ["+x", "-1", ""],
            "confidence": [0.5, 0.5, None],
            "row": [0, 32, None],
            "col": [64.0, 0, None],
        }
    )
    write_table(Path(name), table.schema, [table])
    with pytest.warns(GputexWarning, match="have no label: 1"):
        files = list_labeled_files(Path(name))
    assert (files.paths, files.labels) == (paths[:2], ["+x", "-1"])
    assert files.positions == {"row": [0, 32], "col": [64, 0]}


def test_rejected_tile_of_numeric_classes_is_not_a_class():
    with pytest.warns(GputexWarning, match="have no label: 1"):
        assert read_manifest("path,label,confidence\na.png,-1,\nb.png,3,").labels == ["3"]


def test_row_and_col_of_a_plate_select_no_tiles():
    assert read_manifest("path,label,row,col\na.png,x,A,1\nb.png,y,B,2").positions == {}


@pytest.mark.parametrize(
    ("second_row", "tile", "message"),
    [
        ("y,0,32", None, "Pass the --tile"),
        ("y,0,0\na.png,y,0,32", 32, "row 0, col 0 has the labels 'x' and 'y'"),
        ("y,0,1.024", 32, "line 3: col must be a nonnegative integer"),
        ("y,0,33\na.png,y,0,32\na.png,y,0,64", 32, "--stride 1"),
    ],
)
def test_invalid_positions_are_rejected(second_row, tile, message):
    text = f"path,label,row,col\na.png,x,0,0\na.png,{second_row}"
    with pytest.raises(InputError, match=message):
        TileSelection(read_manifest(text), TilingOptions(tile))


def read_tile_manifest(*columns):
    return read_manifest("path,label,row,col" + "".join(f"\na.png,x,0,{col}" for col in columns))


@pytest.mark.parametrize("pixel_size", [None, parse_pixel_size("0.5")])
def test_edge_tiles_do_not_reduce_the_inferred_stride(pixel_size):
    tiling = TilingOptions(32, pixel_size=pixel_size)
    tiling = TileSelection(read_tile_manifest(0, 32, 64, 69), tiling).tiling
    assert (tiling.stride, tiling.cover_edges) == (32, True)


@pytest.mark.parametrize("spacing", [16, 64])
def test_resampled_positions_require_the_pixel_size(spacing):
    files = read_tile_manifest(0, spacing, 2 * spacing)
    tiling = TilingOptions(32, pixel_size=parse_pixel_size("0.5"))
    with pytest.raises(InputError, match=f"--pixel-size of its model; .* --stride {spacing}"):
        TileSelection(files, tiling, is_size_inferred=True)
    assert TileSelection(files, tiling).tiling.stride == min(spacing, 32)


def test_notes_and_outputs_are_neither_classes_nor_reported():
    report_names = ("confusion.png", "predictions.csv", "scores.json")
    create_files("data/a/1.png", "data/a/notes.txt", "data/b/2.png", "data/README", "data/out.csv")
    create_files(*(f"data/report/{name}" for name in report_names))
    with warnings.catch_warnings(action="error"):
        assert list_labeled_files(Path("data")).paths == list_files(["data"])


@pytest.mark.parametrize("data", ["data", "data/part", "."])
def test_one_class_training_excludes_the_test_split(data):
    names = ["ground_truth/crack/1.png", "test/crack/1.png", "train/good/1.png", "train/2.png"]
    create_files(*(f"data/part/{name}" for name in names))
    paths = list_normal_files(Path(data), DataOptions()).paths
    assert sorted(map(os.path.normpath, paths)) == sorted(f"data/part/{name}" for name in names[2:])
    assert len(list_normal_files(Path(data), DataOptions(ignores_splits=True)).paths) == 4
    assert len(list_normal_files(Path("data/part/train"), DataOptions()).paths) == 2
    assert len(list_normal_files(Path("data/part/train/2.png"), DataOptions()).paths) == 1


@pytest.mark.parametrize("data", ["shards", "column.parquet", "arrays.npz"])
def test_containers_without_labels_keep_their_splits_and_groups(data):
    table = pa.table({"image": [b"a", b"b", b"c"], "patient": ["p1", "p2", "p3"]})
    Path("shards").mkdir()
    for path, rows in [
        ("shards/train-0.parquet", table[:2]),
        ("shards/test-0.parquet", table[2:]),
        ("column.parquet", table.append_column("split", [["train", "train", "test"]])),
    ]:
        write_table(Path(path), rows.schema, [rows])
    tiles = np.zeros((3, 8, 8), np.uint8)
    np.savez("arrays.npz", x_train=tiles[:2], x_test=tiles[2:], patient_train=["p1", "p2"])
    files = list_normal_files(Path(data), DataOptions())
    assert (files.labels, files.groups) == (["normal"] * 2, ["p1", "p2"])
    all_images = DataOptions(ignores_groups=True, ignores_splits=True)
    assert len(list_normal_files(Path(data), all_images).paths) == 3
    dataset = open_dataset(data, split="train")
    assert (dataset.paths, dataset.labels) == (files.paths, None)


def test_splits_with_a_common_stem_are_not_classes():
    expected = {"seg_train": "train", "seg_test": "test"}
    assert find_splits(["seg_pred", "seg_test", "seg_train"]) == expected
    assert find_splits(["bus", "test_tube", "train_station"]) == {}
