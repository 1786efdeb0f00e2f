"""Mean, standard deviation, skewness and kurtosis from sums of powers.

CUDA implementation: kernels/edges/edge_statistics.cu.
"""

from collections.abc import Sequence
from math import comb
from typing import Any

import numpy as np

from gputex.backends.base import Array
from gputex.backends.protocols.moments import compute_mean, compute_nanmean, get_power_count

_ORIENTATION_POWERS = np.c_[np.vander(np.arange(4.0), 5, increasing=True), np.zeros(4)]
_DEGREES_PER_UNIT = {"mean": 45, "std": 45}


def compute_orientation_statistics(counts: Array, statistics: Sequence[str]) -> Array:
    values = _compute_statistics(counts.astype(np.float64) @ _ORIENTATION_POWERS, statistics)
    columns = [values[name] * _DEGREES_PER_UNIT.get(name, 1) for name in statistics]
    return np.stack(columns, axis=1).astype(np.float32)


def compute_separation_statistics(
    power_sums: Array, statistics: Sequence[str], rotation_invariant: bool, scale_invariant: bool
) -> Array:
    tile_count, orientation_count = power_sums.shape[:2]
    values = _compute_statistics(power_sums, statistics)
    if scale_invariant:
        mean_separation = compute_nanmean(np, values["mean"].reshape(tile_count, -1))[:, None, None]
        values |= {name: values[name] / mean_separation for name in values.keys() & {"mean", "std"}}
    table = np.stack([values[name] for name in statistics], axis=1)
    if rotation_invariant:
        sources = np.arange(orientation_count)
        targets = (sources + sources[:, None]) % orientation_count
        table = compute_nanmean(np, table[..., sources, targets])
    return table.reshape(tile_count, -1).astype(np.float32)


def _compute_statistics(power_sums: Array, names: Sequence[str]) -> dict[str, Array]:
    """Return the statistics in `names`, and always the mean, by name.

    The last axis of the float64 `power_sums` contains the sums of ``(x - origin) ** k`` for k = 0,
    1, ..., followed by the origin. Kurtosis is not excess kurtosis. A count of 0 results in NaN.
    """
    statistics = {"mean": compute_mean(np, power_sums)}
    power_count = get_power_count(names)
    if power_count == 2:
        return statistics
    count = np.where(power_sums[..., 0] > 0, power_sums[..., 0], np.nan)
    # With an integer pivot, sums of integers remain integers and cancel exactly.
    mean_from_origin = power_sums[..., 1] / count
    pivot = np.floor(mean_from_origin + 0.5)
    pivot_sums = _shift_power_sums([power_sums[..., power] for power in range(power_count)], pivot)
    central_moments = _shift_power_sums(
        [power_sum / count for power_sum in pivot_sums], mean_from_origin - pivot
    )
    statistics["std"] = std = np.sqrt(np.maximum(central_moments[2], 0))
    for power, name in enumerate(("skewness", "kurtosis")[: power_count - 3], start=3):
        statistics[name] = central_moments[power] / np.where(std > 0, std, np.inf) ** power
    return statistics


def _shift_power_sums(power_sums: list[Array], origin: Array) -> list[Array]:
    """Convert `power_sums` of x to power sums of x - `origin`."""
    origin_powers: list[Any] = [1]
    for _ in power_sums[1:]:
        origin_powers.append(-origin * origin_powers[-1])
    return [
        sum(
            comb(power, lower_power) * origin_powers[power - lower_power] * power_sums[lower_power]
            for lower_power in range(power + 1)
        )
        for power in range(len(power_sums))
    ]
