"""Throughput of maps and segmentation on the CPU, on the GPU and in xarray-spatial."""

from functools import partial

import numpy as np
import pytest

import gputex
from gputex import Haralick
from gputex.jobs.sample_images import load_sample_images

MEAN_FEATURES = [*Haralick().features[:6], "cluster_shade", "cluster_prominence"]
WORKLOADS = {
    **{f"Map, default eight, window {side}": (Haralick(), side) for side in (7, 15, 31)},
    **{f"Map, eight means, window {side}": (Haralick(MEAN_FEATURES), side) for side in (7, 31)},
    "Map, Laws 3 x 3, window 15": (gputex.Laws(), 15),
}
UNIT = "thousand pixels"


def create_scene(side):
    return np.ascontiguousarray(np.tile(np.hstack(load_sample_images()), (22, 8))[:side, :side])


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_cpu(measure_rate, workload, thread_count):
    image, tool = (
        create_scene(1536),
        f"gputex, {thread_count} CPU core{'s' if thread_count > 1 else ''}",
    )
    with gputex.config_context(backend="numpy", threads=thread_count):
        measure_rate(
            workload,
            tool,
            image.size / 1e3,
            partial(gputex.texture_map, image, *WORKLOADS[workload]),
            3,
            UNIT,
        )


@pytest.mark.parametrize("workload", WORKLOADS)
def test_gpu(measure_rate, cupy, workload):
    run_workload = partial(
        gputex.texture_map, cupy.asarray(create_scene(8192)), *WORKLOADS[workload]
    )
    with gputex.config_context(backend="cuda"):
        measure_rate(workload, "gputex, GPU, on the device", 8192**2 / 1e3, run_workload, 9, UNIT)


def test_gpu_from_host_to_host(measure_rate, cupy):
    run_workload = partial(gputex.texture_map, create_scene(10980))
    with gputex.config_context(backend="cuda"):
        measure_rate(
            next(iter(WORKLOADS)),
            "gputex, GPU, from the host",
            10980**2 / 1e3,
            run_workload,
            3,
            UNIT,
        )


@pytest.mark.parametrize("window", [7, 31])
def test_xarray_spatial(measure_rate, window):
    """xarray-spatial computes six of the eight features."""
    glcm, xarray = pytest.importorskip("xrspatial.glcm"), pytest.importorskip("xarray")
    image = xarray.DataArray(create_scene(1536)[:100, 412:1124].astype(float))
    run_workload = partial(glcm.glcm_texture, image, list(glcm.VALID_METRICS), window, 32)
    workload = f"Map, default eight, window {window}"
    measure_rate(workload, "xarray-spatial, 1 core", image.size / 1e3, run_workload, 2, UNIT)


@pytest.mark.parametrize("backend", ["numpy", "cuda"])
@pytest.mark.parametrize("model_type", [gputex.HistogramClassifier, gputex.TextureClassifier])
def test_segment(measure_rate, request, labeled_tiles, model_type, backend):
    if backend == "cuda":
        request.getfixturevalue("cupy")
    model, image = (
        model_type().fit(*labeled_tiles),
        create_scene(1536 if backend == "numpy" else 8192),
    )
    with gputex.config_context(backend=backend):
        tool, run_workload = (
            f"gputex, {backend}, {model_type.__name__}",
            partial(model.segment, image),
        )
        measure_rate(
            "Segmenting with 64 x 64 windows on all cores",
            tool,
            image.size / 1e3,
            run_workload,
            3,
            UNIT,
        )
