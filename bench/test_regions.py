"""Throughput of labeled-object features on the CPU, on the GPU and in cp_measure."""

from functools import partial

import numpy as np
import pytest

import gputex
from gputex.jobs.sample_images import load_sample_images

HARALICK_WORKLOAD = "Haralick's thirteen of objects in each direction, {} levels"
parametrize_level_counts = pytest.mark.parametrize("level_count", [32, 256])


def create_disk_image(disks_per_side):
    """Return an image and a label image with `disks_per_side` ** 2 disks of 432 pixels each."""
    rows, columns = np.ogrid[: 32 * disks_per_side, : 32 * disks_per_side]
    is_inside = np.hypot(rows % 32 - 15.5, columns % 32 - 15.5) < 11.7
    labels = (is_inside * (rows // 32 * disks_per_side + columns // 32 + 1)).astype(np.int32)
    return np.hstack(load_sample_images())[rows % 512, columns % 1536], labels


@parametrize_level_counts
@pytest.mark.parametrize("thread_count, convention", [(1, None), (2, None), (1, "mahotas")])
def test_cpu(measure_rate, level_count, thread_count, convention):
    family = gputex.Haralick("thirteen", level_count, directions="each", convention=convention)
    run_workload = partial(gputex.region_features, *create_disk_image(32), family)
    with gputex.config_context(backend="numpy", threads=thread_count):
        tool = f"gputex, {thread_count} CPU core{'s' if thread_count > 1 else ''}"
        if convention:
            tool += ", as mahotas"
        measure_rate(
            HARALICK_WORKLOAD.format(level_count), tool, 1024, run_workload, unit="objects"
        )


@parametrize_level_counts
def test_gpu(measure_rate, cupy, level_count):
    family = gputex.Haralick("thirteen", level_count, directions="each")
    run_workload = partial(
        gputex.region_features, *map(cupy.asarray, create_disk_image(317)), family
    )
    with gputex.config_context(backend="cuda"):
        measure_rate(
            HARALICK_WORKLOAD.format(level_count),
            "gputex, GPU, on the device",
            317**2,
            run_workload,
            5,
            "objects",
        )


@parametrize_level_counts
def test_cp_measure(measure_rate, level_count):
    cp_measure = pytest.importorskip("cp_measure.core.numba.measuretexture")
    run_workload = partial(cp_measure.get_texture, *create_disk_image(32)[::-1], 1, level_count)
    measure_rate(
        HARALICK_WORKLOAD.format(level_count),
        "cp_measure (Numba), 1 core",
        1024,
        run_workload,
        unit="objects",
    )


@pytest.mark.parametrize("backend", ["numpy", "cuda"])
def test_many_objects(measure_rate, request, backend):
    convert_array = request.getfixturevalue("cupy").asarray if backend == "cuda" else np.asarray
    run_workload = partial(gputex.region_features, *map(convert_array, create_disk_image(317)))
    with gputex.config_context(backend=backend):
        measure_rate(
            "Default eight of 100,489 objects",
            f"gputex, {backend}",
            317**2,
            run_workload,
            5,
            "objects",
        )
