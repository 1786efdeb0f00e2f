"""Fault tolerance and resumption of table jobs, locally and on a cluster, with real signals."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_allclose
from PIL import Image

import gputex
from gputex.io.sources import FileListing
from gputex.io.writers import journal
from gputex.jobs.reading import tiling
from gputex.jobs.reading.dataset_reader import DatasetReader
from gputex.jobs.reading.task_reader import TaskReader
from gputex.jobs.workers import dask_cluster

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and FIFOs")

LOOPBACK_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard": False},
}
# Runs a command, and signals its process before call number `call_count` of `owner.name`.
SIGNAL_INJECTION_SCRIPT = """
import os, pkgutil, sys
owner, name, call_count, signal_number, *sys.argv[1:] = sys.argv[1:]
owner, countdown = pkgutil.resolve_name(owner), iter(range(int(call_count) - 1, -10**9, -1))
original_function = getattr(owner, name)
def call_with_signal(*arguments, **options):
    if not next(countdown):
        os.kill(os.getpid(), int(signal_number))
    return original_function(*arguments, **options)
setattr(owner, name, call_with_signal)
from gputex.cli import main
main()
"""
# Kills a decode process that opens a path containing "fatal" (always) or "once" (the first time,
# which creates MARKER_PATH). Until MARKER_PATH exists, "locked" paths raise PermissionError.
FAULT_INJECTION_SCRIPT = """
import os
from gputex.io.entries import LocalFileReader
open_entry = LocalFileReader.open_entry
def open_entry_with_faults(reader, path):
    if "once" in path and not os.path.exists(MARKER_PATH):
        os.mkdir(MARKER_PATH), os.kill(os.getpid(), 9)
    if "fatal" in path:
        os.kill(os.getpid(), 9)
    if "locked" in path and not os.path.exists(MARKER_PATH):
        raise PermissionError(13, "Permission denied")
    return open_entry(reader, path)
LocalFileReader.open_entry = open_entry_with_faults
"""


@pytest.fixture
def input_paths(class_directories):
    shutil.copytree(class_directories, "in")
    Path("in/grass/invalid.png").write_text("no image")
    return sorted(map(str, Path("in").rglob("*.png")))


@pytest.fixture
def expected_csv(run_command, input_paths):
    run_command("features", "in", "-o", "expected.csv", status=3)
    return Path("expected.csv").read_text()


@pytest.fixture
def worker_faults(monkeypatch, tmp_path):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        f"MARKER_PATH = {str(tmp_path / 'crashed')!r}\n{FAULT_INJECTION_SCRIPT}"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


@pytest.fixture
def small_partitions(monkeypatch):
    """Reduce `PARTITION_BYTES` in this process and, through sitecustomize, in spawned workers."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import gputex.jobs.reading.tiling as tiling; tiling.PARTITION_BYTES = 30_000"
    )
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    monkeypatch.setattr(tiling, "PARTITION_BYTES", 30_000)


@contextmanager
def simulate_full_disk(monkeypatch, max_part_count):
    add_part = journal.Journal.add_part

    def add_part_or_fail(self, rows, metadata):
        if len(self.parts) == max_part_count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        add_part(self, rows, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(journal.Journal, "add_part", add_part_or_fail)
        yield


@pytest.mark.parametrize(
    "injection_point, signal_number",
    [
        ("gputex.io.writers.journal:Journal add_part 4", signal.SIGINT),
        ("gputex.io.writers.journal:Journal add_part 9", signal.SIGKILL),
        ("pathlib:Path replace 6", signal.SIGKILL),  # a part is written but not yet renamed
        ("gputex.io.writers.tables _escape_formulas 1", signal.SIGKILL),  # merging the parts
        ("gputex.io.writers.journal:Journal discard 1", signal.SIGKILL),  # after the commit
    ],
)
def test_killed_job_resumes_with_identical_output(
    run_command, expected_csv, injection_point, signal_number
):
    arguments = [
        *injection_point.split(),
        str(int(signal_number)),
        "features",
        "in",
        "--threads",
        "2",
    ]
    process = subprocess.run(
        [sys.executable, "-c", SIGNAL_INJECTION_SCRIPT, *arguments], capture_output=True
    )
    assert process.returncode == (130 if signal_number == signal.SIGINT else -9)
    assert Path("features.csv").exists() == ("discard" in injection_point)
    assert "Resumed an earlier run" in run_command(
        "features", "in", "--threads", 1, status=3, stream="out"
    )
    assert Path("features.csv").read_text() == expected_csv
    assert sorted(os.listdir()) == ["expected.csv", "features.csv", "in"]


def test_job_resumes_after_full_disk_and_recomputes_corrupt_parts(
    run_command, saved_model, input_paths, monkeypatch
):
    run_command("classify", "model.npz", "in", "-o", "expected.csv", status=3)
    with simulate_full_disk(monkeypatch, 5):
        assert "No space left" in run_command("classify", "model.npz", "in", status=1)
    part_paths = sorted(Path(".labels.csv.gputex").glob("*.arrow"))
    os.truncate(part_paths[1], 700)
    part_paths[3].write_bytes(part_paths[3].read_bytes().replace(b"in/", b"\0\0\0"))
    output = run_command("classify", "model.npz", "in", status=3, stream="out")
    assert (
        "Resumed an earlier run" in output and f"Classified {len(input_paths) - 1} tiles" in output
    )
    assert Path("labels.csv").read_text() == Path("expected.csv").read_text()


def test_resume_never_reuses_results_of_changed_model_recipe_or_inputs(
    run_command, saved_model, input_paths, texture_tiles, monkeypatch
):
    with simulate_full_disk(monkeypatch, 5):
        (
            run_command("classify", "model.npz", "in", status=1),
            run_command("features", "in", status=1),
        )
    gputex.HistogramClassifier().fit(*texture_tiles[:2]).save("other.npz")
    assert "a different model" in run_command("classify", "other.npz", "in", status=1)
    assert "a different list of inputs" in run_command(
        "classify", "model.npz", *input_paths[1:], status=1
    )
    assert "a different recipe" in run_command("features", "in", "--levels", 8, status=1)
    assert "Resumed an earlier run" not in run_command(
        "classify", "other.npz", "in", "--overwrite", status=3, stream="out"
    )
    shutil.copy(input_paths[-1], input_paths[7])
    run_command("features", "in", status=3)
    table = pd.read_csv("features.csv").iloc[:, 1:-1]
    assert table.iloc[7].tolist() == table.iloc[-1].tolist()


def test_concurrent_job_on_same_output_is_rejected(run_command, input_paths):
    with journal.open_journal(Path("features.csv")):
        assert "Another job is writing" in run_command("features", "in", "--overwrite", status=1)


def test_each_unreadable_file_produces_an_error_row(run_command, saved_model, input_paths):
    cv2.imwrite("in/brick/000.png", np.zeros((24, 24), np.uint16))
    assert "2 of the inputs could not be read" in run_command(
        "classify", "model.npz", "in", status=3
    )
    table = pd.read_csv("labels.csv").set_index("path")
    assert table.index.tolist() == input_paths
    assert "uint16" in table.error.iloc[0] and "corrupt" in table.error["in/grass/invalid.png"]
    assert (table.label.isna() == table.error.notna()).all() and table.error.count() == 2
    assert "Cannot read in/brick/000.png" in run_command("train", "in", "-o", "new.npz", status=1)


def test_worker_crash_fails_only_the_file_that_causes_it(run_command, input_paths, worker_faults):
    (
        shutil.copy(input_paths[0], "in/brick/once.png"),
        shutil.copy(input_paths[0], "in/gravel/0fatal.png"),
    )
    run_command("features", "in", "--threads", 2, status=3)
    table = pd.read_csv("features.csv").set_index("path")
    assert Path("crashed").exists() and len(table) == len(input_paths) + 2
    assert table.error.dropna().str.contains("crashed").to_dict() == {
        "in/grass/invalid.png": False,
        "in/gravel/0fatal.png": True,
    }


def test_each_page_and_frame_produces_a_row(run_command, sample_images):
    first_frame, *other_frames = map(Image.fromarray, sample_images[:, :20, :20])
    for name in ("a.tif", "b.png", "c.gif"):
        first_frame.save(name, save_all=True, append_images=other_frames)
    run_command("features", ".")
    table = pd.read_csv("features.csv")
    assert table["index"].tolist() == [0, 1, 2] * 3
    expected = gputex.tile_features(sample_images[:, :20, :20]).values
    assert_allclose(table.iloc[:, 2:10], np.tile(expected, (3, 1)), rtol=1e-6)


def test_partitioned_slide_is_read_and_resumed_at_requested_level(
    run_command, sample_images, monkeypatch, small_partitions
):
    level_1_image = np.full((384, 640), 240, np.uint8)
    level_1_image[:256, 128:] = sample_images[1, :256]
    with tifffile.TiffWriter("slide.tif") as file:
        options = {"tile": (48, 48), "compression": "zstd"}
        file.write(level_1_image.repeat(2, 0).repeat(2, 1), subifds=1, **options)
        file.write(level_1_image, subfiletype=1, **options)
    arguments = ["features", "slide.tif", "--tile", 64, "--level", 1, "--skip-blank"]
    with simulate_full_disk(monkeypatch, 1):
        run_command(*arguments, status=1)
    assert "Resumed an earlier run" in run_command(*arguments)
    table = pd.read_csv("features.csv")
    positions = [[row, column] for row in range(0, 256, 64) for column in range(128, 640, 64)]
    assert table[["row", "col"]].to_numpy().tolist() == positions
    expected = gputex.tile_features(
        [level_1_image[top : top + 64, left : left + 64] for top, left in positions]
    )
    assert_allclose(table[expected.names], expected.values, rtol=1e-6)
    assert "no pyramid level 2" in run_command(
        "features", "slide.tif", "--level", 2, "-o", "x.csv", status=1
    )


def test_read_errors_are_limited_to_affected_tiles_and_pages(
    run_command, sample_images, small_partitions
):
    with tifffile.TiffWriter("slide.tif") as file:
        for page in (
            sample_images[0, :256, :256],
            sample_images[1, :20, :20],
            sample_images[2, :128, :128],
        ):
            file.write(page, tile=(64, 64), compression="zstd", metadata=None)
    with tifffile.TiffFile("slide.tif") as file, open("slide.tif", "r+b") as raw_file:
        raw_file.seek(file.pages[0].dataoffsets[6]), raw_file.write(bytes(20))
    run_command("features", "slide.tif", "--tile", 64, status=3)
    table = pd.read_csv("features.csv")
    assert table["index"].tolist() == [0] * 16 + [1] + [2] * 4
    assert table.dropna(subset="error").iloc[:, 1:4].values.tolist() == [[0, 64, 128], [1, 0, 0]]
    expected = gputex.tile_features(sample_images[0, 64:128, 192:256])
    assert_allclose(table.loc[7, expected.names].astype(float), expected.values.ravel(), rtol=1e-6)


def test_resume_recomputes_only_the_task_of_a_modified_file(
    run_command, input_paths, expected_csv, monkeypatch
):
    with simulate_full_disk(monkeypatch, 9):
        run_command("features", "in", "--threads", 2, status=1)
    os.utime(input_paths[0], (0, 0))
    resumed_count = 8 * (len(input_paths) // 16)
    assert f"had completed {resumed_count} rows." in run_command(
        "features", "in", status=3, stream="out"
    )
    assert Path("features.csv").read_text() == expected_csv


def test_resume_retries_files_that_failed_to_open(
    run_command, input_paths, monkeypatch, worker_faults
):
    shutil.copy(input_paths[0], "in/brick/0locked.png")
    with simulate_full_disk(monkeypatch, 7):
        run_command("features", "in", "--threads", 1, status=1)
    os.mkdir("crashed")
    assert "1 of the inputs could not be read" in run_command("features", "in", status=3)


def test_value_range_sample_is_independent_of_thread_count(rng):
    # Enough large files that the sample spans several tasks, and stops between two of them.
    for index in range(60):
        tifffile.imwrite(f"{index}.tif", rng.integers(0, 100 + index, (280, 280), np.uint16))
    paths, samples = sorted(map(str, Path().glob("*.tif"))), []
    listing = FileListing(paths)
    listing.list_until()
    for thread_count in (1, 2):
        with (
            gputex.config_context(threads=thread_count),
            DatasetReader(listing, TaskReader(tiling.TilingOptions())) as reader,
        ):
            samples.append(
                np.concatenate([tiles.pixels for tiles in reader.sample_tiles(3_840_000)])
            )
    assert 0 < len(samples[0]) < len(paths) and np.array_equal(*samples)


def test_task_raises_backend_error_if_cluster_has_no_workers(monkeypatch):
    from distributed import Client, LocalCluster

    monkeypatch.setattr(dask_cluster, "_WORKER_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(dask_cluster, "_POLL_INTERVAL_SECONDS", 0.1)
    with LocalCluster(n_workers=0, **LOOPBACK_OPTIONS) as cluster, Client(cluster) as client:
        wait_for_result = dask_cluster.DaskCluster(client, None, None).submit_task(None)
        with pytest.raises(gputex.BackendError, match="no workers"):
            wait_for_result()


def test_cluster_output_matches_local_output_despite_worker_crash(
    run_command, saved_model, input_paths, request
):
    from distributed import LocalCluster

    for index in range(40):  # exceeds the file count that the main process samples
        shutil.copy(input_paths[index], f"in/gravel/copy{index}.png")
    shutil.copy(input_paths[0], "in/grass/once.png")
    run_command("classify", "model.npz", "in", "-o", "expected.csv", status=3)
    with pytest.MonkeyPatch.context() as patch:
        request.getfixturevalue("worker_faults")
        with LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK_OPTIONS) as cluster:
            patch.delenv("PYTHONPATH")
            shutil.copy(input_paths[0], "locked.png")
            scheduler_options = ["--scheduler", cluster.scheduler_address]
            assert "A worker cannot open" in run_command(
                "features", "locked.png", *scheduler_options, status=1
            )
            run_command("classify", "model.npz", "in", *scheduler_options, status=3)
            run_command("features", "in", *scheduler_options, status=3)
    assert Path("crashed").exists()
    assert Path("labels.csv").read_text() == Path("expected.csv").read_text()
    run_command("features", "in", "-o", "local.csv", status=3)
    assert Path("features.csv").read_text() == Path("local.csv").read_text()
