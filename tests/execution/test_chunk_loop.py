import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gputex
from gputex import Haralick
from gputex.backends.numpy import haralick


@pytest.mark.parametrize(
    "family",
    [Haralick(value_range="auto"), Haralick(levels=256, binning="quantile")],
    ids=["auto", "quantile"],
)
def test_results_do_not_depend_on_chunks_or_threads(backend, rng, family):
    tiles = rng.normal(np.arange(90)[:, None, None], 5, (90, 40, 40)).astype(np.float32)
    mask = rng.random(tiles.shape) < 0.95
    with gputex.config_context(threads=1):
        expected = gputex.tile_features(tiles, family, mask=mask).values
    with gputex.config_context(threads=8, memory_mb=1):
        assert_array_equal(gputex.tile_features(tiles, family, mask=mask).values, expected)


def test_image_features_are_independent_of_other_images_in_list(backend, rng):
    images = [rng.integers(0, 256, (*rng.integers(20, 50, 2), 3), np.uint8) for _ in range(12)]
    family = Haralick(binning="equalize")
    expected = [gputex.tile_features(image, family, channel_axis=-1).values[0] for image in images]
    assert_array_equal(gputex.tile_features(images, family).values, expected)


def test_worker_threads_inherit_backend_of_caller(monkeypatch, sample_images):
    monkeypatch.setenv("GPUTEX_BACKEND", "cuda")
    thread_ids, barrier = set(), threading.Barrier(2, timeout=60)
    compute_features = haralick.compute_haralick_features

    def record_thread(*arguments):
        if threading.get_ident() not in thread_ids:
            thread_ids.add(threading.get_ident())
            barrier.wait()
        return compute_features(*arguments)

    monkeypatch.setattr(haralick, "compute_haralick_features", record_thread)
    with gputex.config_context(backend="numpy", threads=2):
        gputex.tile_features(sample_images)
    assert len(thread_ids) == 2


def test_exception_in_chunk_cancels_remaining_chunks(monkeypatch):
    calls = []

    def raise_error(*_):
        calls.append(1)
        raise ZeroDivisionError

    monkeypatch.setattr(haralick, "compute_haralick_features", raise_error)
    with gputex.config_context(threads=2), pytest.raises(ZeroDivisionError):
        gputex.tile_features(np.zeros((4000, 64, 64), np.uint8))
    assert len(calls) <= 2


def test_memory_mapped_input_is_not_copied_in_full(rng):
    tiles = rng.integers(0, 4000, (4000, 64, 64), np.uint16)
    np.save("tiles.npy", tiles)
    family = Haralick(["contrast"], value_range=(0, 4000))
    expected = gputex.tile_features(tiles, family).values
    tracemalloc.start()
    with gputex.config_context(memory_mb=4):
        actual = gputex.tile_features(np.load("tiles.npy", mmap_mode="r"), family).values
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(actual, expected)
    assert peak_bytes < tiles.nbytes / 4


@pytest.mark.skipif(sys.platform == "win32", reason="requires madvise")
def test_copy_on_write_mapping_keeps_modified_pages(sample_images):
    np.save("tiles.npy", sample_images)
    mapped_tiles = np.load("tiles.npy", mmap_mode="c")
    mapped_tiles[1] = 7
    gputex.tile_features(mapped_tiles)
    assert (mapped_tiles[1] == 7).all()


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
def test_forked_process_pool_computes_features():
    script = """
import multiprocessing, sys, numpy, gputex
def compute_contrast(level):
    image = numpy.array([[0, 8 * level]], "uint8")
    return gputex.tile_features(image, gputex.Haralick("contrast")).values.item()
gputex.tile_features, gputex.TextureClassifier
assert "cupy" not in sys.modules
gputex.set_config(threads=2)
def count_feature_rows(_):
    return len(gputex.tile_features(numpy.zeros((600, 64, 64), "uint8")).values)
count_feature_rows(0)  # starts worker threads, which a forked child does not inherit
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(compute_contrast, [1, 2, 3]) == [1, 4, 9]
    assert pool.map(count_feature_rows, [0, 1]) == [600, 600]
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
