"""Conversion of each binning mode to thresholds in the pixel dtype.

The backends then need one exact operation, a threshold search, for every mode and every dtype.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from gputex.backends.base import Array, ThresholdTable
from gputex.backends.protocols.quantization import get_dtype_limits


def create_uniform_thresholds(ranges: Any, level_count: int, dtype: np.dtype) -> ThresholdTable:
    """Return a threshold table on the host, with one row per (low, high) in `ranges`."""
    if dtype.kind == "f":
        low, high = np.array(ranges, np.float64).T[..., None]
        with np.errstate(over="ignore", invalid="ignore"):
            return _create_float_thresholds(low, high, level_count, dtype)
    dtype_min, dtype_max = map(int, get_dtype_limits(dtype))
    thresholds, min_levels = [], []
    for low, high in ranges:
        bin_width = (Fraction(high) - Fraction(low)) / level_count
        bin_starts = [
            math.ceil(Fraction(low) + i * bin_width) if bin_width else dtype_max + 1
            for i in range(1, level_count)
        ]
        thresholds.append([min(max(start - 1, dtype_min), dtype_max) for start in bin_starts])
        min_levels.append(sum(start <= dtype_min for start in bin_starts))
    return ThresholdTable(np.array(thresholds, dtype), np.array(min_levels, np.uint8))


def _quantize_floats(values: Array, low: Array, high: Array, level_count: int) -> Array:
    """Quantize `values` uniformly between `low` and `high`, in float64."""
    scaled = (
        (values.astype(np.float64) - low) * level_count / np.where(high > low, high - low, np.inf)
    )
    return np.clip(np.floor(scaled), 0, level_count - 1)


def _create_float_thresholds(
    low: np.ndarray, high: np.ndarray, level_count: int, dtype: np.dtype
) -> ThresholdTable:
    """Find the largest value below each level, including rounding, by bisecting bit patterns."""
    integer_dtype = np.dtype(f"i{dtype.itemsize}")

    def convert_rank_to_float(rank: np.ndarray) -> np.ndarray:
        return np.copysign(np.abs(rank).view(dtype), rank.astype(dtype))

    infinity = np.array(np.inf, dtype).view(integer_dtype)
    lower_ranks = np.full((len(low), level_count - 1), -infinity, integer_dtype)
    upper_ranks = -lower_ranks
    for _ in range(8 * dtype.itemsize):
        middle_ranks = (lower_ranks >> 1) + (upper_ranks >> 1) + (lower_ranks & upper_ranks & 1)
        middle_values = convert_rank_to_float(middle_ranks)
        middle_levels = _quantize_floats(middle_values, low, high, level_count)
        is_level_reached = middle_levels >= np.arange(1, level_count)
        lower_ranks = np.where(is_level_reached, lower_ranks, middle_ranks)
        upper_ranks = np.where(is_level_reached, middle_ranks, upper_ranks)
    return ThresholdTable(convert_rank_to_float(lower_ranks), np.zeros(len(low), np.uint8))
