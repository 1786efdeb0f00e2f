"""The launch configurations of the CUDA kernels for pyramids and quantiles."""

from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gputex
from gputex import Quantiles, RegionCovariance, StructureTensor

each_pyramid_family = pytest.mark.parametrize(
    "family", [RegionCovariance(4), StructureTensor(4)], ids=["covariance", "tensor"]
)


def create_masked_tiles(rng, shape, is_masked):
    tiles = (rng.integers(0, 9, shape).cumsum(axis=-1) % 256).astype(np.uint8)
    if not is_masked:
        return tiles, None
    mask = rng.random(shape) < 0.995
    mask[..., :35, :] = mask[..., :3] = mask[..., -6:] = False
    return tiles, mask


def compute_values(tiles, family, mask, **config):
    with gputex.config_context(**config):
        return gputex.tile_features(tiles, family, mask=mask, channel_axis=1).values


@each_pyramid_family
@pytest.mark.parametrize("is_masked", [False, True])
def test_separate_stages_equal_fused_stages(cupy, monkeypatch, rng, family, is_masked):
    launcher = import_module("gputex.backends.cuda.pyramid")
    tiles, mask = create_masked_tiles(rng, (2, 3, 251, 270), is_masked)
    launch_kernel, block_counts = launcher.launch_kernel, []

    def record_launch(kernel, block_count, *arguments, **options):
        block_counts.append(block_count)
        launch_kernel(kernel, block_count, *arguments, **options)

    monkeypatch.setattr(launcher, "launch_kernel", record_launch)
    actual = compute_values(tiles, family, mask)
    assert len(block_counts) >= 6
    assert set(block_counts) == {10}
    expected = compute_values(tiles, family, mask, backend="numpy")
    assert_allclose(actual, expected, rtol=1e-4, atol=2e-4)

    block_counts.clear()
    monkeypatch.setattr(launcher, "_MAX_FUSED_PARTITION_COUNT", 5)
    assert_array_equal(compute_values(tiles, family, mask), actual)
    assert block_counts == [2]


@each_pyramid_family
@pytest.mark.parametrize("is_masked", [False, True])
def test_device_workspace_equals_shared_workspace(limit_shared_memory, rng, family, is_masked):
    tiles, mask = create_masked_tiles(rng, (2, 4, 64, 64), is_masked)
    expected = compute_values(tiles, family, mask)
    limit_shared_memory()
    assert_allclose(compute_values(tiles, family, mask), expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("is_masked", [False, True])
def test_partitioned_quantiles_equal_cpu(cupy, rng, is_masked):
    tiles, mask = create_masked_tiles(rng, (1, 2, 451, 445), is_masked)
    family = Quantiles(np.linspace(0.01, 0.99, 40))
    expected = compute_values(tiles, family, mask, backend="numpy")
    assert_allclose(compute_values(tiles, family, mask), expected, rtol=1e-6, atol=1e-6)
