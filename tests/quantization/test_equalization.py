"""Equalized levels of tiles with many ties, and the two CUDA algorithms that compute them."""

from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gputex


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
@pytest.mark.parametrize("levels", [2, 37, 256])
def test_equalized_levels_are_midranks_with_ties_around_zero(backend, rng, dtype, levels):
    values = np.array([-3, -1, -0.0, 0, 1, 2, 100]).astype(int if dtype == "uint8" else dtype)
    tiles = np.stack([rng.choice(values, (9, 15), p=p) for p in rng.dirichlet([0.5] * 7, 12)])
    tiles = tiles.astype(dtype)
    mask = rng.random(tiles.shape) < np.linspace(0, 1, 12)[:, None, None]
    actual = gputex.quantize(tiles, levels, binning="equalize", mask=mask, channel_axis=0)
    for tile, is_valid, tile_levels in zip(tiles, mask, actual, strict=True):
        pixels = tile[is_valid]
        doubled_ranks = (pixels < pixels[:, None]).sum(1) + (pixels <= pixels[:, None]).sum(1)
        assert_array_equal(tile_levels[is_valid], levels * doubled_ranks // (2 * len(pixels)))


def test_sorting_and_radix_selection_give_equal_levels(cupy, monkeypatch, sample_images):
    tiles = sample_images[:, :40, :50]
    expected = gputex.quantize(tiles, binning="equalize")
    monkeypatch.setattr(
        import_module("gputex.backends.cuda.quantization"), "_SORT_AREA_PER_PLANE", 1
    )
    assert_array_equal(gputex.quantize(tiles, binning="equalize"), expected)
