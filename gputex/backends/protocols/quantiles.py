"""Quantiles of the gray levels of each plane."""

from typing import Protocol

from gputex.backends.base import Array, QuantizedPlanes

GAP_OFFSET = 0.1


class QuantileKernels(Protocol):
    def compute_quantile_features(
        self, planes: QuantizedPlanes, probabilities: tuple[float, ...]
    ) -> Array:
        """Return (planes, 2 * len(probabilities) - 1) float32: quantiles, then their log gaps.

        Planes have 256 levels (`scale` is 256). `probabilities` are strictly ascending, above 0
        and below 1. With ``rank = probability * valid_count`` in float64, `level` is the first
        whose cumulative count is at least `rank`, and the quantile is
        ``level + 0.5 - (cumulative[level] - rank) / counts[level]``. The log gap of two consecutive
        quantiles is ``log(upper - lower + GAP_OFFSET)``. A plane without valid pixels gives NaN.
        """
