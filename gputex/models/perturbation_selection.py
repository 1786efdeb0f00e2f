"""Finds the perturbations that make classes indistinguishable, such as rotation of stripes."""

from typing import NamedTuple

import numpy as np

from gputex.classifiers.calibration import assign_stratified_folds
from gputex.classifiers.nystrom import KernelRidgeSolver, NystromFeatureMap, interleave_classes
from gputex.execution.context import open_execution_context
from gputex.models.augmentation_config import PERTURBATION_NAMES

_MAX_TILES_PER_CLASS, _MAX_TILE_COUNT = 100, 1500
_FOLD_COUNT = 3
_LANDMARK_COUNT, _AXIS_COUNT, _GAMMA, _RIDGE = 384, 32, 0.25, 0.01
# By flag. Noise and JPEG need stronger evidence, because most real input has them.
_LOSS_INCREASE_LIMITS = {
    1 << index: 0.1 if name in ("noise", "jpeg") else 0.04
    for index, name in enumerate(PERTURBATION_NAMES)
}


class AugmentedCopies(NamedTuple):
    """The features of the copies of each row of a table."""

    table: np.ndarray  # (row_count, copy_count, feature_count)
    flags: np.ndarray  # (row_count, copy_count): a bit per perturbation; 0 for an unusable copy

    def select_rows(self, row_indices: np.ndarray | slice) -> "AugmentedCopies":
        return AugmentedCopies(self.table[row_indices], self.flags[row_indices])

    def get_usable_mask(self, excluded_flags: int) -> np.ndarray:
        """Return which copies are usable and have no perturbation of `excluded_flags`."""
        return (self.flags != 0) & (self.flags & excluded_flags == 0)


def sample_selection_rows(class_indices: np.ndarray) -> np.ndarray:
    """Return a class-balanced sample of rows for `select_excluded_flags`."""
    rows = interleave_classes(class_indices, np.random.default_rng(0))
    row_count = np.minimum(np.bincount(class_indices), _MAX_TILES_PER_CLASS).sum()
    rows = rows[: min(row_count, max(_MAX_TILE_COUNT, _FOLD_COUNT * (class_indices.max() + 1)))]
    return rows[np.bincount(class_indices[rows])[class_indices[rows]] >= _FOLD_COUNT]


def select_excluded_flags(
    table: np.ndarray, copies: AugmentedCopies, class_indices: np.ndarray
) -> int:
    """Return the flags of the perturbations whose copies must be excluded from training.

    `table` and `copies` are scaled. A small kernel classifier is cross-validated on the original
    tiles, with and without copies in its training folds. While the copies raise the held-out loss
    of any class by more than a limit, the perturbation whose removal helps most is
    excluded.
    """
    classes, class_indices = np.unique(class_indices, return_inverse=True)
    if len(classes) < 2:
        return 0
    row_count, copy_count, feature_count = copies.table.shape
    fold_indices = assign_stratified_folds(
        class_indices, np.arange(row_count), _FOLD_COUNT, np.random.default_rng(0)
    )[0]
    source_rows = np.r_[np.arange(row_count), np.arange(row_count).repeat(copy_count)]
    all_rows = np.concatenate([table, copies.table.reshape(-1, feature_count)])

    def compute_losses(excluded_flags: int) -> np.ndarray:
        is_used = np.r_[np.ones(row_count, bool), copies.get_usable_mask(excluded_flags).ravel()]
        return _cross_validate(
            all_rows[is_used],
            class_indices[source_rows[is_used]],
            fold_indices[source_rows[is_used]],
            row_count,
        )

    all_flags = int(np.bitwise_or.reduce(copies.flags, axis=None))
    baseline_losses = compute_losses(all_flags)

    def measure_loss_increases(excluded_flags: int) -> np.ndarray:
        """Return the mean increase of the loss in each class."""
        increases = compute_losses(excluded_flags) - baseline_losses
        return np.bincount(class_indices, increases) / np.bincount(class_indices)

    excluded_flags, loss_increases = 0, measure_loss_increases(0)
    while candidates := {
        excluded_flags | flag: measure_loss_increases(excluded_flags | flag)
        for flag, limit in _LOSS_INCREASE_LIMITS.items()
        if flag & all_flags & ~excluded_flags and loss_increases.max() > limit
    }:
        is_affected = loss_increases > min(_LOSS_INCREASE_LIMITS.values())
        excluded_flags = min(candidates, key=lambda flags: candidates[flags][is_affected].sum())
        loss_increases = candidates[excluded_flags]
    return excluded_flags


def _cross_validate(
    table: np.ndarray, class_indices: np.ndarray, fold_indices: np.ndarray, original_count: int
) -> np.ndarray:
    """Return the held-out loss of the first `original_count` rows, from 0 to 1.

    It is 0 if the true class leads by the full target difference, and 0.5 at a tie.
    """
    class_counts = np.bincount(class_indices)
    class_weights = class_counts.mean() / class_counts
    rows = interleave_classes(class_indices, np.random.default_rng(0))
    scores = np.empty((original_count, len(class_counts)))
    with open_execution_context() as context:
        for fold_index in range(_FOLD_COUNT):
            training_rows = rows[fold_indices[rows] != fold_index]
            feature_map = NystromFeatureMap.fit(
                table,
                class_indices,
                training_rows,
                max(_LANDMARK_COUNT, len(class_counts)),
                _GAMMA,
                min(_AXIS_COUNT, table.shape[1]),
            )
            solver = KernelRidgeSolver(
                context.backend,
                feature_map,
                table,
                class_indices,
                class_weights[class_indices],
                _RIDGE,
            )
            held_out_rows = np.flatnonzero(fold_indices[:original_count] == fold_index)
            scores[held_out_rows] = solver.add_rows(training_rows).compute_scores(held_out_rows)
    is_true_class = class_indices[:original_count, None] == np.arange(len(class_counts))
    margins = scores[is_true_class] - np.where(is_true_class, -np.inf, scores).max(axis=1)
    return ((1 - margins) / 2).clip(0, 1)
