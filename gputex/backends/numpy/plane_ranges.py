"""The uniform bins between the valid minimum and maximum of each plane.

CUDA implementation: kernels/quantization/plane_ranges.cu.
"""

import numpy as np

from gputex.backends.base import Array, ThresholdTable
from gputex.backends.protocols.quantization import QuantizationParameters, compute_plane_extrema


def fit_uniform_bins(
    planes: Array, valid: Array | None, level_count: int
) -> QuantizationParameters:
    low, high = compute_plane_extrema(np, planes, valid)
    is_integer = planes.dtype.kind != "f"
    if is_integer and planes.itemsize > 4:  # the formula in float64 would be inexact
        return QuantizationParameters(level_count, _create_thresholds(low, high, level_count))
    ranges = np.stack([low.astype(np.float64), high.astype(np.float64) + is_integer], axis=1)
    return QuantizationParameters(level_count, ranges=ranges)


def _create_thresholds(low: Array, high: Array, level_count: int) -> ThresholdTable:
    """Return uniform thresholds from each plane's integer `low` to `high` + 1, without overflow."""
    span = (np.maximum(high, low) - low).view(np.uint64)[:, None]
    level_indices = np.arange(1, level_count, dtype=np.uint64)
    # ceil(level * (span + 1) / level_count) - 1, with the span split into quotient and remainder
    quotient, remainder = np.divmod(span, level_count)
    offsets = level_indices * quotient + (level_indices * (remainder + 1) - 1) // level_count
    return ThresholdTable(low[:, None] + offsets.astype(low.dtype), np.zeros(len(low), np.uint8))
