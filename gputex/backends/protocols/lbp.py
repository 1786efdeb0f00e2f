"""Local binary patterns of each plane: code images, histograms, and histograms of windows.

Interpolation weights are integers, so every comparison is exact and equal on both backends.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.protocols.sliding_window import WindowGrid

METHODS = ("default", "ror", "uniform", "nri_uniform")
COORDINATE_SCALE = 10**5
"""Coordinates are rounded to five decimals, as in scikit-image."""
WINDOW_COUNT_BITS = 16
"""The width of a count in the running sums of a window, which has under MAX_WINDOW ** 2 codes."""


@dataclass(frozen=True)
class LbpConfig:
    """The sampling circle, and the mapping from a pattern to a bin. Bit p belongs to point p."""

    point_count: int
    radius: float
    method: str

    @cached_property
    def taps(self) -> np.ndarray:
        """(point_count, 4, 3) int64: the (row offset, column offset, weight) of bilinear taps.

        The weights of a point sum to ``COORDINATE_SCALE ** 2``. A tap of weight 0 repeats the
        offset of another tap.
        """
        angles = 2 * np.pi * np.arange(self.point_count) / self.point_count
        coordinates = self.radius * np.stack([-np.sin(angles), np.cos(angles)], axis=1)
        scaled = np.rint(coordinates * COORDINATE_SCALE).astype(np.int64)[:, None]
        floors, fractions = np.divmod(scaled, COORDINATE_SCALE)
        is_ceiling = np.array([(0, 0), (0, 1), (1, 0), (1, 1)], bool)
        weights = np.where(is_ceiling, fractions, COORDINATE_SCALE - fractions).prod(axis=2)
        return np.dstack([floors + (is_ceiling & (fractions > 0)), weights])

    @cached_property
    def margins(self) -> tuple[int, int, int, int]:
        """The rows above and below a center, and the columns left and right, that the taps span."""
        offsets = self.taps[..., :2].reshape(-1, 2)
        (top, left), (bottom, right) = -offsets.min(0, initial=0), offsets.max(0, initial=0)
        return int(top), int(bottom), int(left), int(right)

    @cached_property
    def codes(self) -> np.ndarray:
        """The int32 code of each bin, ascending."""
        point_count = self.point_count
        if self.method == "ror":
            return np.unique(self._compute_minimum_rotations())
        bin_counts = {
            "default": 1 << point_count,
            "uniform": point_count + 2,
            "nri_uniform": point_count * (point_count - 1) + 3,
        }
        return np.arange(bin_counts[self.method], dtype=np.int32)

    @cached_property
    def rotation_bins(self) -> np.ndarray:
        """The int32 bin of each pattern for the method "ror"; empty for the other methods."""
        if self.method != "ror":
            return np.empty(0, np.int32)
        return self.codes.searchsorted(self._compute_minimum_rotations()).astype(np.int32)

    def _compute_minimum_rotations(self) -> np.ndarray:
        patterns = np.arange(1 << self.point_count, dtype=np.int64)
        repeated = patterns << self.point_count | patterns
        rotations = repeated >> np.arange(self.point_count)[:, None] & patterns[-1]
        return rotations.min(axis=0).astype(np.int32)


class LbpKernels(Protocol):
    """Planes have 256 levels (`scale` is 256).

    A pixel has a code if it and all of its taps are valid and inside the plane or window. A point's
    bit is set if ``sum(weight * (tap - center)) >= 0``.
    """

    def compute_lbp_bins(self, planes: QuantizedPlanes, config: LbpConfig) -> Array:
        """Return int32 indices into `config.codes`, per pixel; ``len(codes)`` if it has no code."""

    def compute_lbp_features(self, planes: QuantizedPlanes, config: LbpConfig) -> Array:
        """Return (planes, bins) float32 normalized histograms; NaN for a plane without codes."""

    def compute_lbp_maps(
        self, planes: QuantizedPlanes, config: LbpConfig, windows: WindowGrid
    ) -> Array:
        """Return (planes, bins, rows, columns) float32 histograms. The taps must fit a window."""
