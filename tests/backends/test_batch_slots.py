"""Launches, synchronizations and cached memory of the CUDA backend, counted on the shim."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gputex
from gputex.backends import choose_backend
from gputex.io.parallel_copy import copy_in_parallel

pytestmark = pytest.mark.shim
MAX_LAUNCHES_PER_BATCH = 15  # transfers included


@pytest.fixture
def cuda_backend(shim):
    with gputex.config_context(backend="cuda"):
        yield choose_backend("cuda")


def count_operations(shim, function):
    """Return the launch and synchronization counts of a second call of `function`."""
    function()
    shim.operations.clear()
    function()
    synchronization_count = shim.operations.count("synchronize")
    return len(shim.operations) - synchronization_count, synchronization_count


def create_rgb_tiles(texture_tiles, dtype):
    gray_tiles = texture_tiles[0][::8, :16, :16]
    return np.stack([gray_tiles, gray_tiles[:, ::-1], gray_tiles // 2], axis=-1).astype(
        dtype
    ), texture_tiles[1][::8]


@pytest.mark.parametrize("method", ["predict", "predict_proba", "compute_novelty"])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_default_recipe_stays_within_launch_limit_per_batch(
    shim, cuda_backend, texture_tiles, dtype, is_masked, method
):
    tiles, labels = create_rgb_tiles(texture_tiles, dtype)
    with gputex.config_context(backend="numpy"):
        predict = getattr(gputex.TextureClassifier().fit(tiles, labels), method)
    mask = tiles[..., 0] > 20 if is_masked else None
    launch_count, synchronization_count = count_operations(shim, lambda: predict(tiles, mask=mask))
    assert 0 < launch_count <= MAX_LAUNCHES_PER_BATCH, shim.operations
    assert synchronization_count == 1, shim.operations


def test_each_batch_synchronizes_once(shim, cuda_backend, texture_tiles, monkeypatch):
    tiles, labels = create_rgb_tiles(texture_tiles, "uint8")
    with gputex.config_context(backend="numpy"):
        model = gputex.TextureClassifier().fit(tiles, labels)
    expected = model.predict_proba(tiles[:10])
    monkeypatch.setattr(type(cuda_backend), "chunk_bytes", tiles[:2].nbytes)
    launch_count, synchronization_count = count_operations(
        shim, lambda: assert_array_equal(model.predict_proba(tiles[:10]), expected)
    )
    batch_count = shim.operations.count("upload")
    assert synchronization_count == batch_count >= 5
    assert launch_count <= batch_count * MAX_LAUNCHES_PER_BATCH


def test_cached_memory_is_bounded_after_a_call(shim, cuda_backend):
    cuda_backend.trim_caches(0)
    shim.pinned_bytes = 0
    tile = np.zeros((1, 1024, 1024), np.uint8)
    gputex.tile_features(tile, gputex.Haralick(["contrast"], 9, offsets=[(1, -2)]))
    assert shim.pinned_bytes >= tile.nbytes
    shim.cached_bytes = 2 << 20
    with gputex.config_context(memory_mb=1):
        gputex.tile_features(tile[:, :9, :9], gputex.Haralick(["contrast"], 9, offsets=[(1, -2)]))
    assert shim.pinned_bytes <= 1 << 19
    assert shim.cached_bytes == 0


def test_pinned_input_is_uploaded_without_staging(shim, cuda_backend):
    cuda_backend.trim_caches(0)
    shim.pinned_bytes = 0
    host_buffer = np.arange(1 << 16, dtype=np.int32)
    with cuda_backend.pin_memory(host_buffer), cuda_backend.acquire_slot(1) as slot:
        device_array = slot.upload(host_buffer[100:])
        assert (shim.pinned_bytes, len(shim.registered_addresses)) == (0, 1)
        assert_array_equal(slot.run(lambda: device_array), host_buffer[100:])
    assert not shim.registered_addresses


def test_input_is_staged_if_host_registration_fails(cuda_backend, monkeypatch):
    runtime = sys.modules["cupy"].cuda.runtime

    def raise_runtime_error(*_):
        raise runtime.CUDARuntimeError("cudaErrorNotSupported")

    monkeypatch.setattr(runtime, "hostRegister", raise_runtime_error)
    host_buffer = np.arange(100)
    with cuda_backend.pin_memory(host_buffer), cuda_backend.acquire_slot(1) as slot:
        device_array = slot.upload(host_buffer)
        assert_array_equal(slot.run(lambda: device_array), host_buffer)


@pytest.mark.parametrize("shape", [(5, 1 << 22), (1, 3, 1 << 23), (1 << 24,)])
def test_parallel_copy_equals_source(rng, shape):
    source = np.frombuffer(rng.bytes(np.prod(shape)), np.uint8).reshape(shape)[..., ::-1]
    target = np.zeros(shape, np.uint8)
    copy_in_parallel(target, source, thread_count=4)
    assert np.array_equal(target, source)
