"""Fixtures for the benchmarks (input tiles and timing), and the terminal summary."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from gputex.backends import get_cuda_error
from gputex.jobs.sample_images import create_labeled_tiles, load_sample_images

_results = defaultdict(dict)


def pytest_addoption(parser):
    parser.addoption("--figures", type=Path, help="write the summary as JSON, for chart.py")


@pytest.fixture(scope="session")
def labeled_tiles():
    """Return 675 tiles of 64 x 64 from the sample images, and the image index of each."""
    return create_labeled_tiles(load_sample_images(), 64, stride=32)


@pytest.fixture(scope="session")
def create_tiles(labeled_tiles):
    return lambda tile_count: np.resize(labeled_tiles[0], (tile_count, 64, 64))


@pytest.fixture
def cupy():
    if error := get_cuda_error():
        pytest.skip(error)
    import cupy

    return cupy


@pytest.fixture
def record_result():
    def add_result(workload, tool, result):
        _results[workload][tool] = result

    return add_result


@pytest.fixture
def measure_rate(benchmark, record_result):
    """Return a function that records the median rate of `run_workload` after one warmup call."""

    def run_benchmark(workload, tool, item_count, run_workload, round_count=15, unit="tiles"):
        benchmark.group = workload
        benchmark.pedantic(run_workload, rounds=round_count, warmup_rounds=1)
        record_result(
            f"{workload} ({unit} per second)", tool, item_count / benchmark.stats["median"]
        )

    return run_benchmark


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--figures"):
        path.write_text(json.dumps(_results, indent=1))
    terminalreporter.section("summary")
    for workload, results in _results.items():
        terminalreporter.line(workload)
        baselines = [result for tool, result in results.items() if not tool.startswith("gputex")]
        for tool, result in results.items():
            ratio = f"{result / max(baselines):9.2f}x" if baselines else ""
            terminalreporter.line(f"    {tool:44}{result:16,.0f}{ratio}")
    terminalreporter.line("Ratios are relative to the fastest library other than gputex.")
