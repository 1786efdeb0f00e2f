"""Measure the end-to-end throughput of the commands, each relative to its bottleneck.

    python bench/commands.py DATA_DIRECTORY SCRATCH_DIRECTORY --backends cuda numpy

F1  classify JPEG files         limit: decoding, in one process per core
F2  classify PNG files          limit: the same
F3  classify a .npy stack       limit: reading, in one process per core
F4  classify a JPEG slide       limit: decoding its segments, in one process per core
F5  map a scene                 limit: a sequential write of the uncompressed map, with fsync
F6  classify one file, warm     limit: importing OpenCV, PyArrow and Numba, and one compilation
F7  classify JPEG shards        limit: that of F1. Shards are tar, zip and Parquet files

A rate is computed from the difference between a large and a small input, which excludes start-up.
The default sizes need 32 GB in SCRATCH_DIRECTORY, where inputs and the model are kept for reuse.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import command_limits as limits
import joblib
import tifffile
from command_inputs import BLOCK_TILE_COUNT, SHARD_WRITERS, TILE_SIDE, InputGenerator

ROWS = ["F1", "F2", "F3", "F4", "F5", "F6", "F7"]
STATISTICS = {"median": statistics.median, "minimum": min}
# -P keeps the working directory out of sys.path, so that both commands import the same gputex.
GPUTEX_COMMAND = ["-P", "-m", "gputex"]
HOST_ONLY_COMMAND = ["-P", Path(__file__).with_name("host_only.py")]
IMPORT_COMMAND = ["-c", "import cv2, pyarrow, numba; numba.njit(lambda: 0)()"]
SMALL_SCENE_SIDE = 512


class Timing(NamedTuple):
    wall_seconds: float
    main_peak_mb: float | None = None  # only from HOST_ONLY_COMMAND
    main_cpu_seconds: float | None = None  # likewise


def run_python(arguments):
    start = time.perf_counter()
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    wall_seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"{' '.join(process.args)}: exit status {process.returncode}\n{process.stderr}")
    is_host_only = arguments[:2] == HOST_ONLY_COMMAND
    return Timing(wall_seconds, *map(float, process.stdout.split()[-2:] if is_host_only else ()))


def time_call(function, *arguments, clock=time.perf_counter):
    start = clock()
    function(*arguments)
    return clock() - start


class CommandBenchmark:
    def __init__(self, options, pool, process_count):
        self.options, self.pool, self.process_count = options, pool, process_count
        self.inputs = InputGenerator(options.data_directory, options.scratch_directory, pool)
        self.table_path = options.scratch_directory / "labels.parquet"
        self.summarize = STATISTICS[options.statistic]
        self.results = []

    @cached_property
    def model_path(self):
        path = self.options.scratch_directory / "model.npz"
        if not path.exists():
            run_python([*GPUTEX_COMMAND, "train", self.options.data_directory, "-o", path])
        return path

    @cached_property
    def small_png_directory(self):
        return self.inputs.create_files("png", BLOCK_TILE_COUNT)[0] / "0000"

    @cached_property
    def png_cpu_seconds(self):
        """CPU time, in seconds, to read and decode one PNG file."""
        arguments = (limits.decode_directory, self.small_png_directory)
        seconds = min(time_call(*arguments, clock=time.process_time) for _ in range(5))
        return seconds / BLOCK_TILE_COUNT

    def measure_row(self, row):
        {
            "F1": partial(self.measure_files, "F1", "JPEG files", "jpg"),
            "F2": partial(self.measure_files, "F2", "PNG files", "png"),
            "F3": self.measure_stack,
            "F4": self.measure_slide,
            "F5": self.measure_map,
            "F6": self.measure_startup,
            "F7": self.measure_shards,
        }[row]()

    def measure_files(self, row, name, suffix):
        small_input = self.inputs.create_files(suffix, BLOCK_TILE_COUNT)
        large_input = self.inputs.create_files(suffix, self.options.tile_count)
        limit_rate = self.measure_decoding(suffix)
        self.measure_classify(row, name, small_input, large_input, "decoding", limit_rate)

    def measure_decoding(self, suffix):
        path, file_count = self.inputs.create_files(suffix, self.options.tile_count)
        return file_count / self.time_in_pool(limits.decode_directory, sorted(path.iterdir()))

    def measure_shards(self):
        limit_rate = self.measure_decoding("jpg")
        for suffix in SHARD_WRITERS:
            small_input = self.inputs.create_shards(suffix, BLOCK_TILE_COUNT)
            large_input = self.inputs.create_shards(suffix, self.options.tile_count)
            self.measure_classify("F7", suffix, small_input, large_input, "decoding", limit_rate)

    def measure_stack(self):
        small_input = self.inputs.create_stack(BLOCK_TILE_COUNT)
        large_input = path, tile_count = self.inputs.create_stack(self.options.stack_tile_count)
        offsets = range(0, path.stat().st_size, limits.BLOCK_BYTES)
        tasks = [offsets[i :: self.process_count] for i in range(self.process_count)]
        seconds = self.time_in_pool(partial(limits.read_blocks, path), tasks)
        self.measure_classify(
            "F3", ".npy stack", small_input, large_input, "reading", tile_count / seconds
        )

    def measure_slide(self):
        small_input = self.inputs.create_slide(BLOCK_TILE_COUNT)
        large_input = path, tile_count = self.inputs.create_slide(self.options.tile_count)
        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            byte_ranges = list(zip(page.dataoffsets, page.databytecounts, strict=True))
        tasks = [byte_ranges[i : i + 64] for i in range(0, len(byte_ranges), 64)]
        limit_rate = tile_count / self.time_in_pool(partial(limits.decode_segments, path), tasks)
        self.measure_classify(
            "F4",
            "JPEG slide",
            small_input,
            large_input,
            "decoding",
            limit_rate,
            "--tile",
            TILE_SIDE,
        )

    def measure_map(self):
        if self.options.host_only:
            print("F5  skipped: --host-only replaces prediction, which `map` does not use")
            return
        small_input = self.inputs.create_scene(SMALL_SCENE_SIDE)
        large_input = _, pixel_count = self.inputs.create_scene(self.options.map_side)
        map_path = self.options.scratch_directory / "map.tif"
        limit_rate = None
        for backend in self.options.backends:
            results = self.measure_rate(
                [*GPUTEX_COMMAND, "map"], small_input, large_input, map_path, backend
            )
            with tifffile.TiffFile(map_path) as file:
                byte_count = file.series[0].nbytes
            map_path.unlink()
            limit_rate = limit_rate or pixel_count / self.summarize(
                limits.time_sequential_write(map_path, byte_count)
                for _ in range(self.options.repeats)
            )
            self.report_rate("F5", "map", backend, "pixels", "writing", limit_rate, results)

    def measure_startup(self):
        command = [*GPUTEX_COMMAND, "classify", self.model_path]
        command.append(self.small_png_directory / "000.png")
        for backend in self.options.backends:
            pairs = [
                (self.run_command(command, self.table_path, backend), run_python(IMPORT_COMMAND))
                for _ in range(1 + self.options.repeats)
            ]
            seconds, import_seconds = self.summarize_pairs(pairs[1:], "wall_seconds")
            ratio = seconds / import_seconds
            text = f"{seconds:11.2f} s, {ratio:.2f} times the imports ({import_seconds:.2f} s)"
            results = {"seconds": seconds, "import_seconds": import_seconds, "ratio": ratio}
            self.report_result("F6", "start-up", backend, text, results)

    def measure_classify(
        self, row, name, small_input, large_input, limit_name, limit_rate, *arguments
    ):
        launcher = HOST_ONLY_COMMAND if self.options.host_only else GPUTEX_COMMAND
        command = [*launcher, "classify", *arguments, self.model_path]
        for backend in self.options.backends:
            results = self.measure_rate(command, small_input, large_input, self.table_path, backend)
            self.report_rate(row, name, backend, "tiles", limit_name, limit_rate, results)

    def measure_rate(self, command, small_input, large_input, output_path, backend):
        """Time `command` on `small_input` and `large_input`, each a (path, item count) pair."""
        (small_path, small_count), (large_path, large_count) = small_input, large_input
        time_command = partial(self.run_command, output_path=output_path, backend=backend)
        time_command([*command, small_path])  # fills the compilation caches
        pairs = [
            (time_command([*command, small_path]), time_command([*command, large_path]))
            for _ in range(self.options.repeats)
        ]
        small_seconds, large_seconds = self.summarize_pairs(pairs, "wall_seconds")
        item_count, seconds = large_count - small_count, large_seconds - small_seconds
        results = {
            "rate": item_count / seconds if seconds > 0 else None,
            "item_count": item_count,
            "small_seconds": small_seconds,
            "large_seconds": large_seconds,
        }
        if self.options.host_only:
            small_cpu_seconds, large_cpu_seconds = self.summarize_pairs(pairs, "main_cpu_seconds")
            results["main_cpu_seconds"] = (large_cpu_seconds - small_cpu_seconds) / item_count
            results["main_peak_mb"] = self.summarize_pairs(pairs, "main_peak_mb")[1]
            results["png_cpu_seconds"] = self.png_cpu_seconds
        return results

    def run_command(self, command, output_path, backend):
        output_path.unlink(missing_ok=True)  # deleting a large map must not be timed
        return run_python([*command, "-o", output_path, "--overwrite", "--backend", backend])

    def summarize_pairs(self, pairs, field):
        return [
            self.summarize(getattr(timing, field) for timing in timings)
            for timings in zip(*pairs, strict=True)
        ]

    def time_in_pool(self, function, tasks):
        repeat_indices = range(self.options.repeats)
        return self.summarize(time_call(self.pool.map, function, tasks, 1) for _ in repeat_indices)

    def report_rate(self, row, name, backend, unit, limit_name, limit_rate, results):
        if rate := results["rate"]:
            text = f"{rate:11,.0f} {unit}/s, {rate / limit_rate:.0%} of"
        else:
            text = "no rate, because the large input took no longer than the small one;"
        text += f" {limit_name} ({limit_rate:,.0f});"
        text += " small {small_seconds:.2f} s, large {large_seconds:.2f} s".format_map(results)
        if (cpu_seconds := results.get("main_cpu_seconds")) is not None:
            text += (
                f"; main process {cpu_seconds * 1e6:.1f} us per tile, "
                f"{cpu_seconds / self.png_cpu_seconds:.1%} of decoding a PNG file "
                f"({self.png_cpu_seconds * 1e6:.0f} us), peak {results['main_peak_mb']:.0f} MB"
            )
        limit = {"unit": f"{unit}/s", "limit_name": limit_name, "limit_rate": limit_rate}
        self.report_result(row, name, backend, text, results | limit)

    def report_result(self, row, name, backend, text, results):
        print(f"{row}  {name:11}{backend:6}{text}")
        self.results.append({"row": row, "name": name, "backend": backend, **results})
        if self.options.json:
            self.options.json.write_text(json.dumps(self.results, indent=1))


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_argument = parser.add_argument
    add_argument("data_directory", type=Path, help="class directories of 64 x 64 RGB .jpg files")
    add_argument("scratch_directory", type=Path, help="for generated inputs, the model and outputs")
    add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="default: all")
    add_argument("--backends", nargs="+", choices=["cuda", "numpy"], default=["numpy"])
    add_argument(
        "--tile-count", type=int, default=400_000, help="F1, F2, F4, F7; default: %(default)s"
    )
    add_argument("--stack-tile-count", type=int, default=1_000_000, help="F3; default: %(default)s")
    add_argument("--map-side", type=int, default=10_980, help="F5, in pixels; default: %(default)s")
    add_argument(
        "--repeats", type=int, default=3, help="runs per measurement; default: %(default)s"
    )
    add_argument("--statistic", choices=STATISTICS, default="median", help="default: %(default)s")
    add_argument("--json", type=Path, help="also write the results to this file")
    add_argument(
        "--host-only",
        action="store_true",
        help="replace prediction by constants, and report the main process's CPU time and memory",
    )
    options = parser.parse_args()
    minimums = {
        "tile_count": 2 * BLOCK_TILE_COUNT,
        "stack_tile_count": 2 * BLOCK_TILE_COUNT,
        "map_side": 2 * SMALL_SCENE_SIDE,
        "repeats": 1,
    }
    for name, minimum in minimums.items():
        if (value := getattr(options, name)) < minimum:
            parser.error(f"--{name.replace('_', '-')} must be at least {minimum}, got {value}")
    if not find_spec("gputex"):
        parser.error("gputex cannot be imported; install it, or add its checkout to PYTHONPATH")
    return options


def main():
    options = parse_options()
    options.scratch_directory.mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    process_count = joblib.cpu_count()
    package_directory = Path(find_spec("gputex").origin).parent
    print(f"{package_directory}, {process_count} cores, {options.statistic} of {options.repeats}")
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(process_count + 1)
    with context.Pool(process_count, limits.initialize_worker, [barrier]) as pool:
        barrier.wait(timeout=120)  # the start of the workers must not be timed
        benchmark = CommandBenchmark(options, pool, process_count)
        for row in options.rows:
            benchmark.measure_row(row)


if __name__ == "__main__":
    main()
