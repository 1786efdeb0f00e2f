"""Novelty: the Mahalanobis distance to the nearest class mean, divided by a fitted threshold."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Backend
from gputex.backends.protocols.classifiers import (
    MAX_NOVELTY_COLUMN_COUNT,
    ROW_PADDING_BYTES,
    ClassifierKernels,
    FeatureScaling,
    NoveltyParameters,
    TableFunction,
)
from gputex.classifiers.calibration import assign_group_folds, assign_stratified_folds
from gputex.classifiers.moments import compute_mean_and_std, iter_row_blocks

OUTLIER_NOVELTY = 100.0
MIN_HELD_OUT_COUNT = 4
_FOLD_COUNT = 5
_RIDGE, _COLOR_RIDGE = 0.05, 0.5  # added to the covariance of standardized features
_COLOR_WEIGHT = 1.25
_MIN_REJECTION_RATE = 0.0025
_MAX_REJECTION_RATE = 0.01
_TAIL_FRACTION = 0.25
_MIN_CLASS_MEDIAN = 0.1  # a class of identical tiles has a median of 0


@dataclass(frozen=True, eq=False)
class NoveltyStatistics:
    """The novelty of a row is ``min(norm(scaled_row[columns] @ whitening - means, axis=1))``.

    The threshold is folded into `whitening` and `means`, so that it is at novelty 1.
    """

    scaling: FeatureScaling
    """The recipe's logarithm, then standardization. Outliers are not compressed."""
    columns: np.ndarray  # (column_count,) int64
    whitening: np.ndarray  # (column_count, column_count)
    means: np.ndarray  # (class_count, column_count), whitened
    class_medians: np.ndarray
    """The median novelty of the held-out tiles of each class."""
    constant_limits: np.ndarray | None = None
    """(feature_count,) float32. A row with no unscaled feature above its limit is a constant tile,
    and has OUTLIER_NOVELTY. None disables this rule."""
    bounds: np.ndarray | None = None
    """(2, feature_count) float32. A row with an unscaled feature below its lower bound or above its
    upper bound has OUTLIER_NOVELTY."""

    def create_scorer(self, backend: Backend) -> TableFunction:
        """Return a function from an unscaled table to its (row_count,) float32 novelty."""
        parameters = NoveltyParameters(
            self.columns,
            self.whitening,
            self.means,
            self.constant_limits,
            OUTLIER_NOVELTY,
            self.bounds,
        )
        return load_kernels(backend, ClassifierKernels).create_novelty_scorer(
            self.scaling, parameters
        )

    def estimate_workspace_bytes(self) -> int:
        """Return the workspace size for scoring one row."""
        assert self.scaling.mean is not None
        value_count = len(self.scaling.mean) + len(self.columns) + len(self.means)
        return 24 * value_count + ROW_PADDING_BYTES


class ColumnRoles(NamedTuple):
    """Each field has one bool per column of the table."""

    is_excluded: np.ndarray
    is_color: np.ndarray
    """A second distance, over these columns only, is added. In the distance over all columns, the
    hundreds of texture features would mask an unknown color."""


def fit_novelty(
    table: np.ndarray,
    class_indices: np.ndarray,
    scaling: FeatureScaling,
    tile_indices: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    roles: ColumnRoles | None = None,
) -> NoveltyStatistics | None:
    """Fit the novelty to the unscaled `table`. Return None if too few tiles can be held out.

    Only the logarithm of `scaling` is used. The other arguments have one value per row. Rows with
    the same value in `tile_indices` are a tile, which comes first, and its augmented copies. The
    threshold is fitted to the distances of held-out tiles, or of held-out `groups` if given.
    """
    logarithm = FeatureScaling(scaling.is_logarithmic, scaling.log_offset)
    mean, std = compute_mean_and_std(table, logarithm.scale_table)
    scaling = logarithm._replace(mean=mean, std=std)
    is_excluded, is_color = roles or np.zeros((2, table.shape[1]), bool)
    candidates = np.random.default_rng(0).permutation(np.flatnonzero(~is_excluded))
    columns = np.sort(candidates[:MAX_NOVELTY_COLUMN_COUNT])  # the covariance has quadratic size
    color_columns = np.flatnonzero(is_color[columns])
    points = np.concatenate(
        [scaling.scale_table(table[rows])[:, columns] for rows in iter_row_blocks(*table.shape)]
    )

    _, original_rows, row_tiles = np.unique(
        np.arange(len(table)) if tile_indices is None else tile_indices,
        return_index=True,
        return_inverse=True,
    )
    tile_folds = _assign_folds(
        class_indices[original_rows], None if groups is None else groups[original_rows]
    )
    class_count = int(class_indices.max()) + 1
    fold_moments = [
        _Moments.from_rows(
            points, class_indices, class_count, np.flatnonzero(tile_folds[row_tiles] == fold_index)
        )
        for fold_index in range(_FOLD_COUNT)
    ]
    distances = np.full(len(table), np.nan)
    for fold_index in np.unique(tile_folds):
        moments = _Moments.merge(fold_moments[:fold_index] + fold_moments[fold_index + 1 :])
        rows = original_rows[tile_folds == fold_index]
        rows = rows[moments.counts[class_indices[rows]] > 0]
        if len(rows):
            distances[rows] = _compute_distances(
                points[rows], *moments.fit_whitening(color_columns)
            )
    is_held_out = ~np.isnan(distances)
    distances, held_out_classes = distances[is_held_out], class_indices[is_held_out]
    if len(distances) < MIN_HELD_OUT_COUNT:
        return None
    threshold = estimate_threshold(distances)
    whitening, means = _Moments.merge(fold_moments).fit_whitening(color_columns)
    class_medians = np.full(class_count, np.median(distances))
    for class_index in np.unique(held_out_classes):
        class_medians[class_index] = np.median(distances[held_out_classes == class_index])
    class_medians = np.maximum(class_medians / threshold, _MIN_CLASS_MEDIAN)
    return NoveltyStatistics(
        scaling, columns, whitening / threshold, means / threshold, class_medians
    )


def estimate_threshold(distances: np.ndarray) -> float:
    """Return the distance that a new tile of a training class rarely exceeds.

    The target rate is one in ``len(distances)``, but at least _MIN_REJECTION_RATE. The largest
    values of a small sample are unreliable, so an exponential tail is fitted to its largest
    quarter, with a margin of one standard error.
    """
    rejection_rate = np.clip(1 / len(distances), _MIN_REJECTION_RATE, _MAX_REJECTION_RATE)
    tail_start = np.quantile(distances, 1 - _TAIL_FRACTION)
    excesses = distances[distances >= tail_start] - tail_start
    tail_scale = excesses.mean() * (1 + 1 / np.sqrt(len(excesses)))
    extrapolated = tail_start + tail_scale * np.log(_TAIL_FRACTION / rejection_rate)
    empirical = np.quantile(distances, 1 - 2 * rejection_rate)  # larger for a heavy tail
    lower_bound = 1.1 * np.median(distances) + 1e-3  # identical tiles have no tail
    return float(max(extrapolated, empirical, lower_bound))


@dataclass(frozen=True)
class _Moments:
    counts: np.ndarray  # (class_count,)
    sums: np.ndarray  # (class_count, column_count)
    products: np.ndarray  # (column_count, column_count), summed over all classes

    @classmethod
    def from_rows(
        cls, points: np.ndarray, class_indices: np.ndarray, class_count: int, rows: np.ndarray
    ) -> "_Moments":
        column_count = points.shape[1]
        sums, products = np.zeros((class_count, column_count)), np.zeros((column_count,) * 2)
        for row_slice in iter_row_blocks(len(rows), column_count):
            block = points[rows[row_slice]].astype(np.float64)
            np.add.at(sums, class_indices[rows[row_slice]], block)
            products += block.T @ block
        return cls(np.bincount(class_indices[rows], minlength=class_count), sums, products)

    @classmethod
    def merge(cls, parts: list["_Moments"]) -> "_Moments":
        return cls(
            np.sum([part.counts for part in parts], axis=0),
            np.sum([part.sums for part in parts], axis=0),
            np.sum([part.products for part in parts], axis=0),
        )

    def fit_whitening(self, color_columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the whitening matrix of the pooled covariance, and the whitened class means."""
        sums, counts = self.sums[self.counts > 0], self.counts[self.counts > 0]
        means = sums / counts[:, None]
        covariance = (self.products - sums.T @ means) / max(counts.sum() - len(counts), 1)
        precision = _compute_precision(covariance, _RIDGE)
        if len(color_columns):
            index = np.ix_(color_columns, color_columns)
            precision[index] += _COLOR_WEIGHT * _compute_precision(covariance[index], _COLOR_RIDGE)
        # Reversing the columns gives the upper triangular factor that the backends require.
        whitening = np.linalg.cholesky(precision[::-1, ::-1])[::-1, ::-1]
        return whitening, means @ whitening


def _compute_precision(covariance: np.ndarray, ridge: float) -> np.ndarray:
    """Return the regularized inverse, scaled so that the mean squared distance is about 1."""
    precision = np.linalg.inv(covariance + ridge * np.eye(len(covariance)))
    return precision / max(np.vdot(precision, covariance), 1)


def _assign_folds(class_indices: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return the fold of each tile. A group stays in one fold unless it is a class's only group."""
    rng = np.random.default_rng(0)
    group_indices = (
        np.arange(len(class_indices))
        if groups is None
        else np.unique(groups, return_inverse=True)[1]
    )
    folds, _ = assign_stratified_folds(class_indices, group_indices, _FOLD_COUNT, rng)
    if groups is None:
        return folds
    group_folds, has_single_group = assign_group_folds(class_indices, groups, _FOLD_COUNT, rng)
    return np.where(has_single_group[class_indices], folds, group_folds)


def _compute_distances(points: np.ndarray, whitening: np.ndarray, means: np.ndarray) -> np.ndarray:
    whitened = points @ whitening
    squared_distances = ((means**2).sum(axis=1) - 2 * whitened @ means.T).min(axis=1)
    return np.sqrt(np.maximum(squared_distances + (whitened**2).sum(axis=1), 0))
