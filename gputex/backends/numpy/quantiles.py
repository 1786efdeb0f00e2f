"""Quantiles of each plane, from its histogram."""

import math

import numpy as np

from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.numpy.compiler import compile_inline, compile_kernel
from gputex.backends.numpy.pair_counting import flatten_planes
from gputex.backends.protocols.quantiles import GAP_OFFSET

_LEVEL_COUNT = 256
_HISTOGRAM_COUNT = 4  # consecutive pixels use separate histograms, so equal levels do not stall
_HISTOGRAM_PITCH = _LEVEL_COUNT + 8


def compute_quantile_features(planes: QuantizedPlanes, probabilities: tuple[float, ...]) -> Array:
    out = np.full((len(planes.pixels), 2 * len(probabilities) - 1), np.nan, np.float32)
    _compute_planes(*flatten_planes(planes), np.array(probabilities), out)
    return out


@compile_kernel
def _compute_planes(pixels: Array, valid: Array, probabilities: Array, out: Array) -> None:
    counts = np.empty(_HISTOGRAM_COUNT * _HISTOGRAM_PITCH, np.int64)
    for plane in range(len(pixels)):
        counts[:] = 0
        valid_count = _count_levels(pixels[plane], valid[plane], counts)
        if valid_count:
            _interpolate_quantiles(counts, valid_count, probabilities, out[plane])


@compile_inline
def _count_levels(pixels: Array, valid: Array, counts: Array) -> int:
    """Store the histogram in the first elements of `counts`, and return its total."""
    unrolled_count = 0 if len(valid) else len(pixels) // _HISTOGRAM_COUNT
    for i in range(unrolled_count):
        for lane in range(_HISTOGRAM_COUNT):
            counts[lane * _HISTOGRAM_PITCH + pixels[_HISTOGRAM_COUNT * i + lane]] += 1
    for i in range(_HISTOGRAM_COUNT * unrolled_count, len(pixels)):
        index = np.uint64((i & _HISTOGRAM_COUNT - 1) * _HISTOGRAM_PITCH + pixels[np.uint64(i)])
        is_valid = not len(valid) or valid[np.uint64(i)]
        counts[index] += np.int64(is_valid)
    total = 0
    for level in range(_LEVEL_COUNT):
        for lane in range(1, _HISTOGRAM_COUNT):
            counts[level] += counts[lane * _HISTOGRAM_PITCH + level]
        total += counts[level]
    return total


@compile_inline
def _interpolate_quantiles(counts: Array, total: int, probabilities: Array, out: Array) -> None:
    level, cumulative_count, previous_quantile = 0, counts[0], 0.0
    for index in range(len(probabilities)):
        rank = probabilities[index] * total
        while cumulative_count < rank:
            level += 1
            cumulative_count += counts[level]
        out[index] = quantile = level + 0.5 - (cumulative_count - rank) / counts[level]
        if index:
            gap = quantile - previous_quantile
            out[len(probabilities) + index - 1] = math.log(gap + GAP_OFFSET)
        previous_quantile = quantile
