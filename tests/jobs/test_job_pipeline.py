"""The pipeline stages between a job's file listing and its journal."""

import os
import signal
import subprocess
import sys
import time
import zipfile
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import gputex
from gputex.io.entries import EntryList, Fingerprint
from gputex.io.formats import decode_file
from gputex.io.rasters import UnreadableFileError
from gputex.io.shared_memory import (
    RegionWriter,
    RingAllocator,
    concatenate_adjacent,
    create_arena,
    deserialize_from_region,
    is_adjacent,
)
from gputex.jobs.reading import dataset_reader
from gputex.jobs.reading.sections import regroup_partitions
from gputex.jobs.reading.tasks import Task, TaskFingerprint, TaskResult
from gputex.jobs.reading.tiling import PageGroup, TilingOptions
from gputex.jobs.tables import classification
from gputex.jobs.workers.pipeline import group_task_results
from gputex.jobs.workers.process_pool import DecodeProcessPool

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def test_allocated_regions_never_overlap(rng):
    allocator, live_arrays, overflow_count = RingAllocator(create_arena(4096), 2048), {}, 0
    for value in range(1, 2000):
        _, memory = allocator.allocate(int(rng.integers(1, 600)))
        overflow_count += not len(memory)
        memory[:] = value % 256
        live_arrays[value] = memory[1:]  # a view keeps the region allocated
        if len(live_arrays) > 12:
            del live_arrays[rng.choice(list(live_arrays))]
        assert all((array == key % 256).all() for key, array in live_arrays.items())
    assert 0 < overflow_count < 500


def test_arrays_pass_through_adjacent_regions_without_a_copy(rng):
    allocator = RingAllocator(create_arena(4096), 4096)
    expected, stacks = rng.integers(0, 999, (4, 2, 8, 8), np.uint16), []
    for stack in expected:
        _, memory = allocator.allocate(stack.nbytes)
        writer = RegionWriter(memory.data)
        message = writer.serialize([writer.append(stack), writer.append(stack + 1)])
        shared, overflowed = deserialize_from_region(*message, memory)
        assert_array_equal(overflowed, stack + 1)
        stacks.append(shared)
    assert is_adjacent(stacks[0], stacks[1]) and not is_adjacent(stacks[0], stacks[2])
    merged = concatenate_adjacent(stacks)
    del stacks, shared, memory, writer
    allocator.allocate(3072)[1][:] = 0
    assert np.shares_memory(merged, allocator.ring)
    assert_array_equal(merged, expected.reshape(8, 8, 8))


def test_sections_cover_each_tile_of_their_partitions_once(rng):
    for _ in range(300):
        tile_size, stride = rng.integers(2, 30, 2).tolist()
        tiling = TilingOptions(tile_size, stride if rng.random() < 0.5 else None)
        shape = tuple(rng.integers(tile_size, 200, 2).tolist())
        segment_shape = (int(rng.integers(1, 50)), int(rng.choice([1, 16, 48, shape[1]])))
        page_groups = [PageGroup(range(2), shape, 1, segment_shape)]
        partitions = list(
            tiling.iter_partitions(page_groups, range, int(rng.choice([900, 5000, 50_000])))
        )
        partitions = partitions[rng.integers(len(partitions)) :]
        expected, actual = Counter(), Counter()
        for partition in partitions:
            expected.update(
                (partition.page_indices, block)
                for block in tiling.list_tile_blocks(partition.block)
            )
        next_index = partitions[0].start_index
        for section in regroup_partitions(
            tiling, page_groups, partitions, int(rng.integers(100, 3000))
        ):
            assert section.start_index == next_index and min(section.block.shape) >= tile_size
            next_index = next_index if section.is_partial else section.end_index
            actual.update(
                (section.page_indices, block) for block in tiling.list_tile_blocks(section.block)
            )
        assert (actual, next_index) == (expected, partitions[-1].total_count)


def test_sections_of_wide_slide_are_aligned_to_segments():
    tiling, page_groups = TilingOptions(64), [PageGroup(range(1), (4096, 100_096), 3, (256, 256))]
    sections = list(
        regroup_partitions(tiling, page_groups, tiling.iter_partitions(page_groups, range), 6 << 20)
    )
    assert all(edge % 256 == 0 for section in sections for edge in section.block)
    assert max(section.estimate_bytes(page_groups) for section in sections) <= 6 << 20


def test_slide_read_in_sections_preserves_row_order(run_command, backend, sample_images):
    slide = np.tile(sample_images[0], (17, 17))
    slide[:, 4096:] = slide[::-1, 4096:] // 2
    tifffile.imwrite("slide.tif", slide, tile=(256, 256))
    options = ["--tile", 16, "--stride", 512, "--features", "mean,contrast"]
    with gputex.config_context(memory_mb=32):
        run_command("features", "slide.tif", *options)
    table = pd.read_csv("features.csv")
    corners = [[row, column] for row in range(0, 8704, 512) for column in range(0, 8704, 512)]
    assert table[["row", "col"]].to_numpy().tolist() == corners
    tiles = np.stack([slide[row : row + 16, column : column + 16] for row, column in corners])
    expected = gputex.tile_features(tiles, gputex.Haralick(["mean", "contrast"]))
    assert_allclose(table[expected.names], expected.values, rtol=1e-6)


def test_error_rows_of_slide_with_mismatched_dtype_are_independent_of_memory_limit(
    run_command, sample_images
):
    cv2.imwrite("a.png", sample_images[0]), cv2.imwrite("b.png", sample_images[1])
    tifffile.imwrite(
        "c.tif", np.zeros((6144, 6144), np.uint16), tile=(256, 256), compression="zstd"
    )
    for memory_mb in (32, 2048):
        with gputex.config_context(memory_mb=memory_mb):
            assert "2 of the inputs could not" in run_command(
                "features", ".", "--tile", 256, "--overwrite", status=3
            )


def test_batches_are_limited_by_their_decoded_size():
    empty_entries = EntryList()
    fingerprint = TaskFingerprint(Fingerprint(b""), Fingerprint(b""))
    task_results = [
        TaskResult(
            Task(range(index, index + 1), empty_entries, empty_entries, byte_count=1),
            fingerprint,
            byte_count=40,
        )
        for index in range(6)
    ]
    groups = group_task_results(task_results, 100, lambda: 10_000)
    assert [list(group.task.file_indices) for group in groups] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.skipif(sys.platform != "linux", reason="uses a memfd")
def test_job_runs_under_a_file_size_limit(class_directories):
    command = f"ulimit -f 4096 && {sys.executable} -m gputex features {class_directories}"
    subprocess.run(["bash", "-c", command], check=True)
    assert len(pd.read_csv("features.csv")) == len(list(class_directories.rglob("*.png")))


def test_files_much_larger_than_the_sampled_files_are_read(run_command, sample_images):
    images = [sample_images[index % 3, index : index + 20, :20] for index in range(400)]
    for index in range(101, 105):
        images[index] = np.resize(images[index], (4200, 4200))
    for index, image in enumerate(images):
        cv2.imwrite(f"{index:03}.png", image)
    with gputex.config_context(memory_mb=8):
        run_command("features", ".", "--features", "mean", "--threads", 1)
    expected = gputex.tile_features(images, gputex.Haralick(["mean"])).values
    assert_allclose(pd.read_csv("features.csv")[["mean"]], expected, rtol=1e-6)


def test_classify_decodes_before_listing_ends(
    run_command, saved_model, class_directories, texture_tiles, monkeypatch
):
    events, scandir, submit_task = [], os.scandir, DecodeProcessPool.submit_task

    def record_scan(directory):
        events.append(Path(str(directory)).name)
        return scandir(directory)

    def record_task(pool, task):
        events.append("sample" if task.is_sample else "task")
        return submit_task(pool, task)

    monkeypatch.setattr(classification, "_SAMPLED_FILE_COUNT", 8)
    monkeypatch.setattr(dataset_reader, "_FILES_LISTED_PER_TASK", 1)
    monkeypatch.setattr(os, "scandir", record_scan)
    monkeypatch.setattr(DecodeProcessPool, "submit_task", record_task)
    run_command("classify", "model.npz", class_directories)
    assert events.index("task") < events.index("gravel")
    assert [events.count(name) for name in ("brick", "grass", "gravel")] == [1, 1, 1]
    table = pd.read_csv("labels.csv")
    assert table.path.tolist() == sorted(map(str, class_directories.rglob("*.png")))
    tiles = [cv2.imread(path, cv2.IMREAD_UNCHANGED) for path in table.path]
    assert table.label.tolist() == saved_model.predict(tiles).tolist()


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_plain_decoder_agrees_with_opencv(rng, sample_images, suffix, channel_count):
    def decode_content(content):
        Path("image").write_bytes(content)
        return decode_file("image")

    for attempt in range(200):
        row_count, column_count = rng.integers(1, 40, 2)
        image = np.moveaxis(sample_images[:channel_count, :row_count, :column_count], 0, 2)
        options = [cv2.IMWRITE_JPEG_PROGRESSIVE, attempt % 2] if suffix == ".jpg" else []
        content = cv2.imencode(suffix, image, options)[1].tobytes()
        if attempt % 4 == 3:
            content = content[: rng.integers(len(content))]
            with pytest.raises((EOFError, UnreadableFileError)):
                decode_content(content)
            continue
        expected = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
        assert_array_equal(decode_content(content), np.atleast_3d(expected)[..., ::-1], strict=True)


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("features", "features deep --range auto --family haralick --family laws"),
        ("objects", "features gray --labels labels --convention mahotas"),
        ("slide", "features slide.tif --tile 256 --features mean"),
        ("classify", "classify model.npz deep"),
    ],
)
def test_unfinished_format_1_job_resumes(run_command, name, arguments):
    with zipfile.ZipFile(STORED_DIRECTORY / "format1-jobs.zip") as archive:
        archive.extractall()
        for path in archive.namelist():
            os.utime(path, (0, 0))
    Path("model.npz").write_bytes((STORED_DIRECTORY / "format1-kernel.npz").read_bytes())
    status = 3 if name == "objects" else 0
    output = run_command(*arguments.split(), "-o", f"{name}.csv", status=status, stream="out")
    resumed_count = {"features": "6", "objects": "10", "slide": "1,023", "classify": "6"}[name]
    assert f"had completed {resumed_count} rows." in output
    actual, expected = pd.read_csv(f"{name}.csv"), pd.read_csv(f"{name}-expected.csv")
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5, atol=1e-5)


def test_classify_imports_no_training_or_plotting_library(saved_model, class_directories):
    script = (
        "import sys; from gputex.cli import run_command as run; status = run(sys.argv[1:]); "
        "sys.exit(status or ' '.join({'sklearn', 'pandas', 'matplotlib'} & set(sys.modules)) or 0)"
    )
    for output in ("labels.csv", "labels.parquet"):
        arguments = ["classify", "model.npz", class_directories, "-o", output]
        subprocess.run([sys.executable, "-c", script, *arguments], check=True)


def list_session_processes(session_id):
    process_ids = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, session = path.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        if int(session) == session_id and state != "Z":
            process_ids.append(int(path.parent.name))
    return process_ids


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_process_or_shared_memory_outlives_a_killed_job(class_directories, tmp_path):
    script = (
        "import sys, time; from gputex.cli import run_command as run; "
        "from gputex.io.writers.journal import Journal; "
        "Journal.add_part = lambda *_: (print('writing', flush=True), time.sleep(600)); "
        "run(sys.argv[1:])"
    )
    Path("temporary").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", script, "features", class_directories, "--threads", "2"],
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path / "temporary")},
        start_new_session=True,
    ) as job:
        assert b"writing\n" in job.stdout
        assert len(list_session_processes(job.pid)) >= 3
        mappings = Path(f"/proc/{job.pid}/maps").read_text()
        job.send_signal(signal.SIGKILL)
    assert "/memfd:gputex" in mappings
    assert all("(deleted)" in line for line in mappings.splitlines() if "/dev/shm" in line)
    deadline = time.monotonic() + 60
    while list_session_processes(job.pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert list_session_processes(job.pid) == os.listdir("temporary") == []
