"""Measure how `gputex classify` scales with the file count and the Dask worker count.

    python bench/job_scaling.py EMPTY_DIRECTORY

Creates a million hard links to small PNG files in EMPTY_DIRECTORY. Requires Linux, for /proc.
"""

import io
import os
import subprocess
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import cv2
from distributed import LocalCluster

import gputex
from gputex.cli import run_command
from gputex.jobs.sample_images import create_labeled_tiles, load_sample_images

MEASUREMENT_SCRIPT = """
import sys, time
start = time.perf_counter()
from gputex.cli import run_command as run
assert run(sys.argv[1:]) == 0
peak_kb = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(f"{time.perf_counter() - start:.1f} s, peak memory {int(peak_kb) >> 10} MB")
"""


def write_files(scratch_directory, tiles):
    for index, tile in enumerate(tiles):
        cv2.imwrite(str(scratch_directory / f"{index}.png"), tile)
    for index in range(1_000_000):
        subdirectory = scratch_directory / "all" / str(index // 100_000) / str(index // 1000)
        subdirectory.mkdir(parents=True, exist_ok=True)
        os.link(scratch_directory / f"{index % len(tiles)}.png", subdirectory / f"{index}.png")


def main(scratch_directory):
    tiles, labels = create_labeled_tiles(load_sample_images(), 64, stride=32)
    gputex.HistogramClassifier().fit(tiles, labels).save(scratch_directory / "histogram.npz")
    gputex.TextureClassifier().fit(tiles, labels).save(scratch_directory / "standard.npz")
    if not (scratch_directory / "all").exists():
        write_files(scratch_directory, tiles)
    for file_count, input_directory in [
        ("100,000", scratch_directory / "all/0"),
        ("1,000,000", scratch_directory / "all"),
    ]:
        arguments = [
            "classify",
            scratch_directory / "histogram.npz",
            input_directory,
            "-o",
            scratch_directory / "out.csv",
        ]
        output = subprocess.check_output(
            [sys.executable, "-c", MEASUREMENT_SCRIPT, *arguments, "--overwrite"], text=True
        )
        print(f"{file_count} files: {output.splitlines()[-1]}")
    for worker_count in (1, 2):
        options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
        with LocalCluster(n_workers=worker_count, **options) as cluster:
            for input_directory in (
                scratch_directory / "all/0/0",
                scratch_directory / "all/0",
            ):  # the first run is a warmup
                arguments = [
                    "classify",
                    scratch_directory / "standard.npz",
                    input_directory,
                    "-o",
                    scratch_directory / "out.csv",
                ]
                arguments += ["--overwrite", "--scheduler", cluster.scheduler_address]
                start = time.perf_counter()
                with redirect_stdout(io.StringIO()):
                    assert run_command(list(map(str, arguments))) == 0
            rate = 100_000 / (time.perf_counter() - start)
            print(f"{worker_count} single-threaded workers: {rate:,.0f} files per second")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
