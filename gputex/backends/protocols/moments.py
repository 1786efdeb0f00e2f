"""The names of the moment statistics, and the means that both backends compute with `xp`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gputex.backends.base import Array

STATISTICS = ("mean", "std", "skewness", "kurtosis")


def get_power_count(statistics: Sequence[str]) -> int:
    """Return the number of power sums, starting at power 0, that `statistics` require."""
    return 2 + max(map(STATISTICS.index, statistics))


def compute_mean(xp: Any, power_sums: Array) -> Array:
    """Return the mean from `power_sums`, whose last element is the origin. NaN for a count of 0."""
    count = xp.where(power_sums[..., 0] > 0, power_sums[..., 0], np.nan)
    return (power_sums[..., 1] + power_sums[..., -1] * count) / count


def compute_nanmean(xp: Any, values: Array, axis: int = -1) -> Array:
    """Return the mean of `values` along `axis`, ignoring NaN."""
    is_valid = ~xp.isnan(values)
    count = is_valid.sum(axis=axis)
    return xp.where(is_valid, values, 0).sum(axis=axis) / xp.where(count > 0, count, np.nan)
