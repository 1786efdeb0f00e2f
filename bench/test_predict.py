"""Throughput of prediction from pixels to labels, with twelve classes."""

from functools import cache, partial

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import gputex
from gputex.jobs.sample_images import create_labeled_tiles, load_sample_images

RGB_WORKLOAD = "Recipe {} on 64 x 64 RGB, pixels to labels"
parametrize_recipes = pytest.mark.parametrize("recipe", ["standard", "fast"])
parametrize_model_types = pytest.mark.parametrize(
    "model_type", [gputex.HistogramClassifier, gputex.TextureClassifier]
)


@pytest.fixture
def model(model_type, labeled_tiles):
    tiles, image_indices = labeled_tiles
    with gputex.config_context(backend="numpy"):
        return model_type().fit(tiles, 4 * image_indices + np.arange(len(tiles)) % 4)


@parametrize_model_types
@pytest.mark.parametrize("thread_count", [1, 2])
def test_cpu(measure_rate, create_tiles, model, thread_count):
    batch = create_tiles(8192)
    with gputex.config_context(backend="numpy", threads=thread_count):
        tool = f"gputex, {thread_count} CPU core{'s' if thread_count > 1 else ''}"
        measure_rate(
            f"{type(model).__name__}.predict", tool, len(batch), lambda: model.predict(batch), 7
        )


@parametrize_model_types
@pytest.mark.parametrize("location", ["on the device", "from the host"])
def test_gpu(measure_rate, create_tiles, model, cupy, location):
    batch = (
        cupy.asarray(create_tiles(2**19)) if location == "on the device" else create_tiles(2**20)
    )
    with gputex.config_context(backend="cuda"):
        tool = f"gputex, GPU, {location}"
        measure_rate(
            f"{type(model).__name__}.predict", tool, len(batch), lambda: model.predict(batch), 7
        )


@cache
def fit_rgb_model(recipe, backend):
    """Return a model and its RGB training tiles, which are enough for all of its landmarks."""
    tiles, labels = create_labeled_tiles(load_sample_images(), 64, 16)
    tiles = np.stack([tiles, tiles[:, ::-1], tiles[:, :, ::-1]], axis=-1)
    with gputex.config_context(backend=backend):
        model = gputex.TextureClassifier(recipe=recipe)
        return model.fit(tiles, 4 * labels + np.arange(len(tiles)) % 4), tiles


@parametrize_recipes
def test_rgb_cpu(measure_rate, recipe):
    model, batch = fit_rgb_model(recipe, "numpy")
    with gputex.config_context(backend="numpy", threads=1), threadpool_limits(1):
        run_workload = partial(model.predict, batch)
        measure_rate(RGB_WORKLOAD.format(recipe), "gputex, 1 CPU core", len(batch), run_workload, 5)


@parametrize_recipes
@pytest.mark.parametrize("location", ["on the device", "from the host"])
def test_rgb_gpu(measure_rate, cupy, recipe, location):
    model, tiles = fit_rgb_model(recipe, "cuda")
    batch = np.resize(tiles, (2**17, 64, 64, 3))
    run_workload = partial(
        model.predict, cupy.asarray(batch) if location == "on the device" else batch
    )
    with gputex.config_context(backend="cuda"):
        measure_rate(
            RGB_WORKLOAD.format(recipe), f"gputex, GPU, {location}", len(batch), run_workload, 7
        )


@pytest.mark.parametrize("backend", ["numpy", "cuda"])
def test_rgb_latency(measure_rate, request, backend):
    """Predict one host tile per call. The latency is the reciprocal of the rate."""
    if backend == "cuda":
        request.getfixturevalue("cupy")
    model, tiles = fit_rgb_model("standard", backend)
    with gputex.config_context(backend=backend):
        workload = RGB_WORKLOAD.format("standard") + ", one tile per call"
        measure_rate(workload, f"gputex, {backend}", 1, partial(model.predict, tiles[:1]), 300)


@pytest.mark.parametrize("backend", ["numpy", "cuda"])
@pytest.mark.parametrize("classifier_type", [gputex.FisherClassifier, gputex.NeighborsClassifier])
def test_a_million_queries(measure_rate, request, labeled_tiles, classifier_type, backend):
    if backend == "cuda":
        request.getfixturevalue("cupy")
    with gputex.config_context(backend=backend):
        table = gputex.tile_features(labeled_tiles[0], gputex.EdgeSeparation()).values
        model, queries = (
            classifier_type().fit(table, labeled_tiles[1]),
            np.resize(table, (10**6, 64)),
        )
        workload = "A million rows of 64 features, 675 samples"
        tool = f"gputex, {backend}, {classifier_type.__name__}"
        measure_rate(workload, tool, len(queries), lambda: model.predict(queries), 1, "rows")
