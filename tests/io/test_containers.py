"""Containers give the images, labels and rows of the directory that they were written from."""

import gzip
import io
import json
import os
import shutil
import struct
import tarfile
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from object_server import ObjectServer
from optional_packages import import_or_skip
from pyarrow import parquet
from sklearn.model_selection import cross_val_score

import gputex
from gputex import GputexWarning, InputError
from gputex.io.containers import streams, tar
from gputex.io.containers.base import Container
from gputex.io.containers.zip import ZIP_FORMAT
from gputex.io.entries import EntryList, LocalFileReader
from gputex.io.sources import FileListing, list_labeled_files
from gputex.io.sources.spilled_entries import SpilledEntryList
from gputex.io.writers import journal
from gputex.jobs.reading.task_reader import TaskReader
from gputex.jobs.reading.tasks import Task
from gputex.jobs.reading.tiling import TilingOptions

LABELS = ["ramp"] * 12 + ["rough"] * 12


@pytest.fixture
def tiles(rng):
    noise = rng.integers(0, 256, (len(LABELS), 16, 16, 3), np.uint8)
    return np.r_[np.sort(noise[:12], axis=2), noise[12:]]


@pytest.fixture
def members(tiles):
    return {f"{LABELS[i]}/{i:02}.png": encode_png(tile) for i, tile in enumerate(tiles)}


def encode_png(tile):
    return cv2.imencode(".png", tile[..., ::-1])[1].tobytes()


def write_archive(path, members, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith(".zip"):
        with zipfile.ZipFile(path, "w", options.get("method", zipfile.ZIP_DEFLATED)) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return
    with tarfile.open(path, "w:gz" if path.endswith("gz") else "w", **options) as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size, header.mtime = len(content), 0.5  # a fraction requires a PAX header
            archive.addfile(header, io.BytesIO(content))


def write_parquet(path, contents, labels, **options):
    features = {"label": {"_type": "ClassLabel", "names": ["ramp", "rough"]}}
    table = pa.table(
        {
            "image": [{"bytes": content, "path": "a.png"} for content in contents],
            "label": labels,
            "Patient": [index % 4 for index in range(len(labels))],
        },
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    parquet.write_table(table, path, **options)


@pytest.fixture
def container_paths(tiles, members):
    """Write the directory "tiles" and each container, and return the paths of the containers."""
    write_archive("a.zip", members)
    shutil.unpack_archive("a.zip", "tiles")
    write_archive("a.tar", {f"./data/{name}": content for name, content in members.items()})
    write_archive("a.tar.gz", members)
    for start in range(0, 24, 10):
        samples = list(zip(range(24), members.values(), LABELS, strict=True))[start : start + 10]
        shard = {
            f"{index}.{suffix}": value
            for index, content, label in samples
            for suffix, value in [("cls", label.encode()), ("png", content)]
        }
        write_archive(f"shards/{start:02}.tar", shard)
    write_parquet("a.parquet", members.values(), [0] * 12 + [1] * 12, row_group_size=10)
    np.savez("a.npz", images=tiles, masks=tiles[..., 0] > 0, labels=LABELS)
    np.savez_compressed("b.npz", x=tiles.transpose(0, 3, 1, 2), y=LABELS)
    group = zarr.open_group("a.zarr", mode="w")
    group.create_array("x", data=tiles, chunks=(5, 8, 16, 3))
    group.create_array("y", shape=24, dtype=str)[:] = LABELS
    return ["a.zip", "a.tar", "a.tar.gz", "shards", "a.parquet", "a.npz", "b.npz", "a.zarr"]


def list_failures(path):
    """Return the reason by entry index for each unreadable entry, and the number of entries."""
    entries = FileListing([path]).list_until().select(slice(None))
    task = Task(range(len(entries)), entries, EntryList())
    failures = TaskReader(TilingOptions()).read_task(task).failures
    return {failure.file_index: failure.reason for failure in failures}, len(entries)


def overwrite_bytes(path, offset, content):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(content)


def test_each_container_has_the_tiles_and_labels_of_its_directory(container_paths, tiles):
    for path in ["tiles", *container_paths]:
        dataset = gputex.open_dataset(path)
        assert_array_equal(list(dataset), tiles, path)
        assert dataset.labels.tolist() == LABELS and dataset.splits is None, path


def test_commands_give_the_rows_of_the_directory(run_command, container_paths, tiles, backend):
    model = gputex.HistogramClassifier(levels=8).fit(tiles, LABELS)
    model.save("model.npz")
    paths = ["tiles", *container_paths]
    run_command("classify", "model.npz", *paths, "--threads", 1)
    table = pd.read_csv("labels.csv")
    assert table.label.tolist() == model.predict(tiles).tolist() * len(paths)
    assert table[["path", "index"]][23::24].values.tolist() == [
        ["tiles/rough/23.png", 0],
        *(["a.zip/rough/23.png", 0], ["a.tar/data/rough/23.png", 0]),
        *(["a.tar.gz/rough/23.png", 0], ["shards/20.tar/23.png", 0]),
        *([path, 23] for path in container_paths[4:]),
    ]
    run_command("features", *paths, "--threads", 1)
    expected = np.tile(gputex.tile_features(tiles).values, (len(paths), 1))
    assert_allclose(pd.read_csv("features.csv").iloc[:, 2:], expected, rtol=1e-6)


def test_patchcamelyon_files_supply_labels_splits_and_groups(run_command, tiles):
    h5py = import_or_skip("h5py")
    os.mkdir("pcam")
    for split, rows in [("train", slice(0, 24, 2)), ("test", slice(1, 24, 2))]:
        class_indices = (np.array(LABELS)[rows] == "rough").reshape(-1, 1, 1, 1).astype(np.uint8)
        for name, values in [("x", tiles[rows]), ("y", class_indices), ("mask", tiles[rows] > 0)]:
            with h5py.File(f"pcam/split_{split}_{name}.h5", "w") as file:
                file.create_dataset(name, data=values, compression="gzip")
        slides = [f"{split}{index % 3}" for index in range(12)]
        pd.DataFrame({"wsi": slides}).to_csv(f"pcam/split_{split}_meta.csv")
    dataset = gputex.open_dataset("pcam", split="test")
    assert_array_equal(list(dataset), tiles[1::2])
    assert dataset.labels.tolist() == list("000000111111") and dataset.groups.tolist() == slides
    os.rename("pcam/split_train_y.h5", "classes.h5")
    options = ["--recipe", "unser-histograms", "--threads", 1]
    assert "--labels" in run_command("train", "pcam/split_train_x.h5", *options, status=1)
    run_command("train", "pcam/split_train_x.h5", "--labels", "classes.h5", *options)
    shutil.copy("classes.h5", "pcam/split_train_y.h5")
    output = run_command("evaluate", "pcam", "--model", "model.npz", "-o", "report", *options[2:])
    assert "12 tiles of the test split" in output and "Accuracy: 100.0%" in output
    predictions = pd.read_csv("report/predictions.csv")
    assert set(predictions.path) == {"pcam/split_test_x.h5"}
    assert predictions["index"].tolist() == list(range(12))


@pytest.mark.parametrize(
    "tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
)
@pytest.mark.parametrize("path", ["a.tar", "a.tar.gz"])
def test_tar_members_equal_those_written_by_tarfile(path, tar_format, rng, monkeypatch):
    monkeypatch.setattr(tar, "_BLOCK_BYTES", 1536)
    write_archive("inner.tar", {"nested.png": b"1"})
    members = {
        f"{'d' * rng.integers(1, 150)}/{rng.choice(['é', 'e', 'e'])} {index}.bin": rng.bytes(
            rng.choice([0, 1, 512, 513, 3000])
        )
        for index in range(40)
    } | {"inner.tar": Path("inner.tar").read_bytes(), "last": b"2"}
    write_archive(path, members, format=tar_format)
    container = Container.from_path(path)
    locations = dict(tar.TAR_FORMAT.list_members(container))
    assert list(locations) == list(members)
    for name in rng.permutation(list(members)):
        assert tar.TAR_FORMAT.read_member(container, locations[name]) == members[name]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
@pytest.mark.parametrize("zip64_limit", [600, zipfile.ZIP64_LIMIT])
def test_zip_members_equal_those_written_by_zipfile(method, zip64_limit, rng, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", zip64_limit)
    members = {f"é/{index}.bin": rng.bytes(rng.integers(300)) for index in range(20)}
    write_archive("a.zip", members, method=method)
    Path("a.zip").write_bytes(b"self-extractor" + Path("a.zip").read_bytes())
    container = Container.from_path("a.zip")
    locations = ZIP_FORMAT.list_members(container)
    assert {name: ZIP_FORMAT.read_member(container, item) for name, item in locations} == members


def test_deflate_stream_reads_any_range_of_concatenated_streams(rng, monkeypatch):
    for name, value in [
        ("INPUT_BYTES", 64),
        ("MAX_OUTPUT_BYTES", 100),
        ("MAX_CHECKPOINT_COUNT", 8),
    ]:
        monkeypatch.setattr(streams, f"_{name}", value)
    parts = [rng.bytes(3000), bytes(5000), b"", rng.bytes(10) * 300]
    content = b"".join(parts)
    stream = streams.DeflateStream(io.BytesIO(b"".join(map(gzip.compress, parts))), is_gzip=True)
    for offset, size in rng.integers(0, [12_000, 700], (300, 2)).tolist():
        assert stream.read_range(offset, size) == content[offset : offset + size]
    assert stream.error is None


def test_spilled_entries_equal_a_list(rng):
    expected, actual = EntryList(), SpilledEntryList()
    for run_index, length in enumerate([3, 1500, 0, 512, 1]):
        names = [f"{run_index}/{index}" for index in range(length)]
        for entries in expected, actual:
            entries.extend(EntryList.from_names(names, LocalFileReader(run_index % 2)))
    assert list(actual) == list(expected) and actual[-1] == expected[-1]
    for start, stop in rng.integers(0, 2100, (30, 2)).tolist():
        for indices in slice(start, stop), [start % 2016, stop % 2016]:
            assert actual.select(indices) == expected.select(indices)


def test_corrupt_member_costs_one_row(members):
    contents = list(members.values())
    write_archive("a.zip", members, method=zipfile.ZIP_STORED)
    overwrite_bytes("a.zip", Path("a.zip").read_bytes().index(contents[5]) + 100, b"xx")
    write_archive("a.tar", members, format=tarfile.GNU_FORMAT)
    overwrite_bytes("a.tar", Path("a.tar").read_bytes().index(contents[5]) - 500, b"xx")
    write_parquet("a.parquet", [*contents[:5], contents[5][:99], *contents[6:]], [0] * 24)
    for path, reason in [
        ("a.zip", "CRC-32"),
        ("a.tar", "no valid header"),
        ("a.parquet", "corrupt"),
    ]:
        failures, entry_count = list_failures(path)
        assert list(failures) == [5] and reason in failures[5] and entry_count == 24, path
    with pytest.raises(InputError, match="Cannot read a.tar: .*no valid header"):
        gputex.open_dataset("a.tar")


def test_corrupt_chunk_costs_only_its_rows(container_paths):
    Path("a.zarr/x/c/1/0/0/0").write_bytes(b"corrupt")
    assert list(list_failures("a.zarr")[0]) == [5, 6, 7, 8, 9]
    column = parquet.read_metadata("a.parquet").row_group(1).column(0)
    overwrite_bytes("a.parquet", column.dictionary_page_offset, bytes(20))
    assert list(list_failures("a.parquet")[0]) == list(range(10, 20))


def test_truncated_container_has_an_error_row(container_paths):
    for path in ["a.zip", "a.tar", "a.tar.gz", "a.parquet", "a.npz"]:
        os.truncate(path, os.path.getsize(path) // 2048 * 1024)
        failures, entry_count = list_failures(path)
        assert entry_count - 1 in failures and len(failures) <= 2, path
        assert entry_count > 8 if "tar" in path else entry_count == 1, path


def test_member_cannot_expand_past_its_declared_size_or_the_limit(members):
    write_archive(
        "a.zip", {"../a.png": bytes(1 << 20), "/b.png": b"", "c.png": members["ramp/00.png"]}
    )
    content = Path("a.zip").read_bytes()
    overwrite_bytes("a.zip", content.index(b"PK\1\2") + 24, struct.pack("<I", 100))
    overwrite_bytes("a.zip", content.rindex(b"/b.png") - 22, struct.pack("<I", 1 << 30))
    failures, _ = list_failures("a.zip")
    assert "wrong size" in failures.pop(0) and "limit of 256 MB" in failures.pop(1)
    assert not failures and os.listdir() == ["a.zip"]


@pytest.mark.parametrize(
    "shards, expected",
    [
        ({"a.zip": "top/x/cat top/x/dog"}, "-:cat -:dog"),
        ({"a.zip": "cat/s1 cat/s2 dog/s2"}, "-:cat:s1 -:cat:s2 -:dog:s2"),
        ({"0.tar": "cat/s1", "1.tar": "dog/s2"}, "-:cat:s1 -:dog:s2"),
        ({"a.zip": "d/train/cat d/train/dog d/val/cat"}, "train:cat train:dog valid:cat"),
        ({"a.zip": "boat train"}, "-:boat -:train"),
        ({"train.zip": "a/cat a/dog", "val/0.tar": "dog"}, "train:cat train:dog valid:dog"),
        ({"train.zip": "cat/1 dog/2", "val.zip": "cat/3"}, "train:cat:1 train:dog:2 valid:cat:3"),
    ],
)
def test_member_directories_and_shard_names_give_splits_classes_and_groups(shards, expected):
    for path, directories in shards.items():
        names = [f"{directory}/a.png" for directory in directories.split()]
        write_archive(f"in/{path}", dict.fromkeys([*names, "__MACOSX/cat/._a.png"], b""))
    dataset = gputex.open_dataset("in")
    splits = ["-"] * len(dataset) if dataset.splits is None else dataset.splits
    columns = [splits, dataset.labels, *([] if dataset.groups is None else [dataset.groups])]
    assert " ".join(map(":".join, zip(*columns, strict=True))) == expected


def test_webdataset_fields_are_labels_groups_and_metadata(members):
    content, samples = members["ramp/00.png"], {}
    for key, fields in [("a", {"Label": 1, "patient": "p"}), ("b", {"Label": 0, "patient": "q"})]:
        samples |= {f"{key}.rgb.png": content, f"{key}.mask.png": b""}
        samples[f"{key}.json"] = json.dumps(fields | {"site": key, "box": [1]}).encode()
    write_archive("a.tar", samples)
    with pytest.raises(InputError, match="two images for one sample.*--dataset mask.png"):
        gputex.open_dataset("a.tar")
    dataset = gputex.open_dataset("a.tar", dataset="rgb.png")
    assert (dataset.labels.tolist(), dataset.groups.tolist()) == (["1", "0"], ["p", "q"])
    dataset = gputex.open_dataset("a.tar", dataset="rgb.png", labels="patient", group_column="site")
    assert (dataset.labels.tolist(), dataset.groups.tolist()) == (["p", "q"], ["a", "b"])


def test_directory_of_parquet_shards_skips_tables_and_unlabeled_rows(members):
    os.mkdir("in")
    for split, labels in [("train", [0, 1]), ("validation", [1, 0]), ("test", [-1, -1])]:
        write_parquet(f"in/{split}-00000-of-00001.parquet", list(members.values())[:2], labels)
    pd.DataFrame({"path": ["a.png"], "label": ["a"]}).to_parquet("in/labels.parquet")
    with pytest.warns(GputexWarning) as records:
        dataset = gputex.open_dataset("in")
    assert "2 images that have no label" in str(records[0].message)
    assert "no images: in/labels.parquet" in str(records[1].message)
    assert dataset.labels.tolist() == ["ramp", "rough", "rough", "ramp"]
    assert dataset.splits.tolist() == ["train", "train", "valid", "valid"]
    assert dataset.groups.tolist() == ["0", "1", "0", "1"]
    with pytest.raises(InputError, match="several splits"):
        gputex.HistogramClassifier().fit(dataset)


def test_arrays_are_selected_by_name_or_split(tiles):
    one_hot = np.eye(3)[[2, 0]]
    np.savez("a.npz", x_train=tiles[:2], y_train=one_hot, x_test=tiles[2:3], y_test=[1.0])
    dataset = gputex.open_dataset("a.npz")
    assert dataset.paths == ["a.npz/x_test[0]", "a.npz/x_train[0]", "a.npz/x_train[1]"]
    assert dataset.labels.tolist() == ["1", "2", "0"]
    assert dataset.splits.tolist() == ["test", "train", "train"]
    np.savez("b.npz", day=tiles[:2], night=tiles[2:4], x=[0, 1], y=[0, 1], grade=[7, 8, 9])
    with pytest.raises(InputError, match="day, night. Select one with --dataset"):
        gputex.open_dataset("b.npz")
    dataset = gputex.open_dataset("b.npz", dataset="night")
    assert dataset.labels is None and np.array_equal(dataset[-1], tiles[3])
    with pytest.raises(InputError, match=r"grade .* shape \(3,\).* each of the 2 images"):
        gputex.open_dataset("b.npz", dataset="night", labels="grade")


def test_estimators_accept_a_dataset(members, tiles, backend):
    write_archive("a.zip", members)
    dataset, model = gputex.open_dataset("a.zip"), gputex.HistogramClassifier(levels=8)
    assert_array_equal(gputex.tile_features(dataset).values, gputex.tile_features(tiles).values)
    expected = model.fit(tiles, LABELS).predict_proba(tiles[::-2])
    assert_array_equal(model.fit(dataset).predict_proba(dataset[::-2]), expected)
    assert cross_val_score(model, dataset, dataset.labels, cv=2).tolist() == [1, 1]


def test_dataset_of_mixed_sizes_or_invalid_pixels_requires_a_list(tiles):
    transparent = np.dstack([tiles[1], 255 * (1 - np.eye(16, dtype=np.uint8))])
    for image, reason in [(tiles[1, :8], "has shape"), (transparent, "has invalid pixels")]:
        content = cv2.imencode(".png", image)[1].tobytes()
        write_archive("a.zip", {"0.png": encode_png(tiles[0]), "1.png": content})
        with pytest.raises(InputError, match=rf"a.zip/1.png {reason}.*list\(dataset\)"):
            gputex.tile_features(gputex.open_dataset("a.zip"))
    assert_array_equal(gputex.open_dataset("a.zip")[1].mask[..., 0], np.eye(16))


def test_job_resumes_within_a_shard_on_a_cluster(run_command, container_paths, monkeypatch):
    from distributed import LocalCluster

    arguments = ["features", *container_paths[:-1], "--threads", 1]
    run_command(*arguments, "-o", "expected.csv")
    add_part = journal.Journal.add_part

    def add_part_or_interrupt(self, rows, metadata):
        if metadata.start[0] > 48:  # within a.tar.gz
            raise KeyboardInterrupt
        add_part(self, rows, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(journal.Journal, "add_part", add_part_or_interrupt)
        run_command(*arguments, status=130)
    with LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False},
    ) as cluster:
        output = run_command(*arguments, "--scheduler", cluster.scheduler_address)
    assert "had completed 63 rows" in output
    assert Path("features.csv").read_text() == Path("expected.csv").read_text()


def test_manifest_selects_images_of_containers(container_paths, tiles):
    rows = [("a.zarr", 7), ("a.tar/data/rough/20.png", 0), ("a.parquet", 3.0), ("a.parquet", 23)]
    table = pd.DataFrame([*rows, ("tiles/ramp/01.png", 0)], columns=["path", "index"])
    table.assign(label=list("abcde"), confidence=1).to_csv("a.csv", index=False)
    files = list_labeled_files("a.csv")
    assert files.labels == list("abcde") and files.positions == {"index": [0] * 5}
    result = TaskReader(TilingOptions()).read_task(Task(range(5), files.entries, EntryList()))
    assert_array_equal(result.outputs[0].pixels, tiles[[7, 20, 3, 23, 1]])
    Path("b.csv").write_text("path,index,label\na.npz,5,a\na.npz,2,b")
    assert_array_equal(list(gputex.open_dataset("b.csv")), tiles[[5, 2]])
    Path("b.csv").write_text("path,index,label\na.npz,24,a")
    with pytest.raises(InputError, match=r"line 2: .*no image .*a.npz\[24\]"):
        gputex.open_dataset("b.csv")


def test_arrays_at_a_url_equal_local_arrays(container_paths, tiles):
    group = zarr.open_group("b.zarr", mode="w")
    group.create_array("x", data=tiles, chunks=(4, 16, 16, 3), shards=(12, 16, 16, 3))
    group.create_array("y", shape=24, dtype=str)[:] = LABELS
    with import_or_skip("h5py").File("a.h5", "w") as file:
        file["x"], file["y"] = tiles, LABELS
    with ObjectServer(".") as server:
        for path in ["a.h5", "b.npz", "b.zarr", "shards/"]:
            dataset = gputex.open_dataset(f"{server.url}/{path}")
            assert_array_equal(list(dataset), tiles, path)
            assert dataset.labels.tolist() == LABELS, path
        dataset = gputex.open_dataset(f"{server.url}/a.zarr")
        server.get_fault = lambda request: 403 if "/c/" in request.path else None
        with pytest.raises(gputex.RemoteError, match="403"):
            dataset[0]
        server.get_fault = lambda request: None
        assert_array_equal(dataset[0], tiles[0])


def test_output_never_replaces_a_shard(run_command, members):
    os.mkdir("in")
    write_parquet("in/a.parquet", members.values(), [0] * 24)
    arguments = ["features", "in", "-o", "in/a.parquet", "--overwrite", "--threads", 1]
    assert "is also an input" in run_command(*arguments, status=1)
