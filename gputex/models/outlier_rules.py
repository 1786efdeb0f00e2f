"""Rules that make constant, nearly black, nearly white and white-noise tiles novel.

The distance alone can accept such tiles, because few of the features distinguish them from the
smoothest or the roughest training tiles. Each rule is derived from synthetic tiles, and is omitted
if the training set has similar tiles.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gputex.classifiers.novelty import NoveltyStatistics
from gputex.domains.extractor import Extractor
from gputex.inputs.validation import open_tiles
from gputex.models.input_checks import Size, get_training_range

_MAX_TILE_SIDE = 128
_TOLERANCE = 1e-5  # for rounding differences between backends
# A synthetic tile has uniform noise in an interval, given as fractions of the value range.
_CONSTANT_INTERVALS = [(value, value) for value in (0, 0.99, 0.37, 0.62)]
_BLANK_WIDTHS = np.array([0.01, 1, 2, 3, 4, 6]) / 256
_OUTLIER_INTERVALS = (
    [(0, width) for width in _BLANK_WIDTHS],
    [(1 - width, 1) for width in _BLANK_WIDTHS],
    [(0, 1)] * 6,
    [(0.25, 0.75)] * 6,
)
_MIN_GAP = 0.5  # between the training and the synthetic values, in training standard deviations
_BOUND_POSITION = 0.75  # within that gap, measured from the training values


def add_outlier_rules(
    novelty: NoveltyStatistics | None,
    extractor: Extractor,
    table: np.ndarray,
    tile_size: Size,
    original_count: int | None = None,
) -> NoveltyStatistics | None:
    """Return `novelty` with the `constant_limits` and `bounds` that the unscaled `table` allows.

    Rows from `original_count` on are augmented copies, which compression may have made constant.
    """
    if novelty is None:
        return None
    constant_table, *outlier_tables = (
        _compute_synthetic_table(extractor, tile_size, intervals)
        for intervals in (_CONSTANT_INTERVALS, *_OUTLIER_INTERVALS)
    )
    # A column is NaN in every row if its pyramid level is too small.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return replace(
            novelty,
            constant_limits=_fit_constant_limits(table[:original_count], constant_table),
            bounds=_fit_bounds(table, outlier_tables),
        )


def _fit_constant_limits(table: np.ndarray, constant_table: np.ndarray) -> np.ndarray | None:
    """Return an upper limit for each feature that is equal in all constant tiles, else infinity.

    Return None if a row of `table` is within the limits.
    """
    tolerances = _TOLERANCE * (1 + np.abs(constant_table[0]))
    is_invariant = np.ptp(constant_table, axis=0) <= tolerances
    limits = np.where(is_invariant, constant_table.max(axis=0) + tolerances, np.float32(np.inf))
    return limits if (table[:, is_invariant] > limits[is_invariant]).any(axis=1).all() else None


def _fit_bounds(table: np.ndarray, outlier_tables: list[np.ndarray]) -> np.ndarray:
    """Return lower and upper bounds that include `table` and exclude each of `outlier_tables`.

    Only the feature that best separates an outlier table from `table` gets a finite bound.
    """
    signs = np.array([[-1], [1]], np.float32)  # a negated lower bound is an upper bound
    extremes = signs * [np.fmin.reduce(table), np.fmax.reduce(table)]
    deviations = np.nanstd(table[:: max(1, len(table) // 4096)], axis=0) + _TOLERANCE
    bounds = np.full(extremes.shape, np.inf, np.float32)
    for outlier_table in outlier_tables:
        gaps = signs * [outlier_table.max(axis=0), outlier_table.min(axis=0)] - extremes
        # The variation of the synthetic tiles must also be small relative to the gap.
        scores = np.nan_to_num(gaps / np.maximum(deviations, 8 * outlier_table.std(axis=0)))
        index = np.unravel_index(scores.argmax(), scores.shape)
        if scores[index] >= _MIN_GAP:
            bounds[index] = min(bounds[index], extremes[index] + _BOUND_POSITION * gaps[index])
    return signs * bounds


def _compute_synthetic_table(
    extractor: Extractor, tile_size: Size, intervals: Sequence[tuple[float, float]]
) -> np.ndarray:
    """Return the features of one synthetic tile per interval."""
    dtype, channel_count = extractor.pixel_format
    low, high = get_training_range(extractor) or (0, 1)
    starts, ends = low + (high - low) * np.transpose(intervals)[..., None, None, None]
    shape = (len(intervals), channel_count, *(min(side, _MAX_TILE_SIDE) for side in tile_size))
    rng = np.random.default_rng(0)
    # The channels of a constant tile differ, so that no feature of its color appears invariant.
    channel_gains = np.where(starts == ends, rng.uniform(0.9, 1, (*shape[:2], 1, 1)), 1)
    values = low + (rng.uniform(starts, ends, shape) - low) * channel_gains
    if np.dtype(dtype).kind in "iu":
        values = values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    pixels = values.astype(dtype)
    # A user-defined feature may divide by zero.
    with warnings.catch_warnings(action="ignore"), open_tiles(pixels, None, 1) as tiles:
        return extractor.compute_table(tiles)
