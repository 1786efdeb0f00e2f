"""The number of launches per chunk of the edge families, counted on the shim."""

import numpy as np
import pytest

import gputex
from gputex import EdgeCooccurrence, EdgeOrientation, EdgeSeparation

pytestmark = pytest.mark.shim
MAX_LAUNCHES_PER_CHUNK = 20  # transfers included
ALL_STATISTICS = ("mean", "std", "skewness", "kurtosis")
CASES = {
    "orientation": (EdgeOrientation(), 16),
    "large orientation": (EdgeOrientation(), 70),
    "separation": (EdgeSeparation(), 16),
    "invariant": (
        EdgeSeparation(ALL_STATISTICS, rotation_invariant=True, scale_invariant=True),
        16,
    ),
    "diagonal": (EdgeSeparation(neighbors="diagonal"), 16),
    "normal": (EdgeSeparation(neighbors="normal"), 16),
    "euclidean": (EdgeSeparation(neighbors="euclidean"), 16),
    "cooccurrence": (EdgeCooccurrence(), 16),
}


@pytest.mark.parametrize(
    "dtype, is_masked", [("uint8", False), ("uint8", True), ("uint16", True), ("float32", False)]
)
@pytest.mark.parametrize("family, side", CASES.values(), ids=CASES)
def test_edge_family_stays_within_launch_limit(shim, sample_images, family, side, dtype, is_masked):
    tiles = sample_images[:, :side, :side].astype(dtype)
    mask = np.ones(tiles.shape, bool) if is_masked else None
    with gputex.config_context(backend="cuda"):
        gputex.tile_features(tiles, family, mask=mask)  # uploads the constants
        shim.operations.clear()
        gputex.tile_features(tiles, family, mask=mask)
    assert shim.operations.count("synchronize") == 1, shim.operations
    assert 0 < len(shim.operations) - 1 <= MAX_LAUNCHES_PER_CHUNK, shim.operations
