"""Kernel ridge regression on one-hot labels, through landmark samples (Nyström)."""

from typing import Any

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Backend
from gputex.backends.protocols.classifiers import (
    ROW_PADDING_BYTES,
    ClassifierKernels,
    FeatureScaling,
    TableFunction,
)
from gputex.classifiers.base import ANY_LENGTH, ArrayReader, TableClassifier
from gputex.classifiers.calibration import (
    assign_group_folds,
    assign_stratified_folds,
    compute_calibration_terms,
    compute_log_losses,
    fit_calibration,
)
from gputex.classifiers.nystrom import KernelRidgeSolver, NystromFeatureMap, interleave_classes
from gputex.classifiers.rbf_parameters import create_rbf_parameters
from gputex.classifiers.row_metadata import NO_METADATA, RowMetadata
from gputex.execution.context import open_execution_context
from gputex.validation import validate_choice, validate_float, validate_integer

MAX_LANDMARKS = 16384
_FOLD_COUNT, _MAX_AXIS_COUNT = 5, 192
_MAX_CROSS_VALIDATION_ROWS, _MAX_HELD_OUT_ROWS = 2000, 4000
_RIDGE_CANDIDATES = (0.01, 0.1, 0.5, 2.0, 8.0)  # the first applies without groups
_DEFAULT_TEMPERATURE = 0.15  # used if every class has only one row, so none can be held out


class BaseKernelClassifier(TableClassifier):
    """The implementation of :class:`gputex.KernelClassifier`, which documents the parameters."""

    def __init__(
        self,
        landmarks: int = 2048,
        gamma: float = 0.5,
        ridge: float | str = 0.01,
        metric: str = "learned",
        priors: str = "equal",
        random_state: int = 0,
    ) -> None:
        self.landmarks = landmarks
        self.gamma = gamma
        self.ridge = ridge
        self.metric = metric
        self.priors = priors
        self.random_state = random_state

    def check_parameters(self) -> None:
        validate_integer("landmarks", self.landmarks, 2, MAX_LANDMARKS)
        validate_float("gamma", self.gamma, 1e-9, 1e6)
        if self.ridge != "auto":
            validate_float("ridge", self.ridge, 1e-9)
        validate_choice("metric", self.metric, ("euclidean", "learned"))
        validate_choice("priors", self.priors, ("equal", "observed"))
        validate_integer("random_state", self.random_state, 0)

    def serialize_arrays(self) -> dict[str, Any]:
        return {
            "center_": self.center_,
            "gains_": self.gains_,
            "axes_": self.axes_,
            "landmarks_": self.landmarks_,
            "weights_": self.weights_,
            "intercepts_": self.intercepts_,
        }

    def deserialize_arrays(self, read_array: ArrayReader) -> None:
        class_count, feature_count = len(self.classes_), self.n_features_in_
        self.center_ = read_array("center_", (feature_count,))
        self.gains_ = read_array("gains_", (feature_count,))
        self.axes_ = read_array("axes_", (feature_count, self._axis_count))
        self.landmarks_ = read_array("landmarks_", (ANY_LENGTH, feature_count))
        self.weights_ = read_array("weights_", (len(self.landmarks_), class_count))
        self.intercepts_ = read_array("intercepts_", (class_count,))

    def estimate_workspace_bytes(self) -> int:
        value_count = len(self.landmarks_) + 5 * self.n_features_in_ + 3 * len(self.classes_)
        return 8 * value_count + ROW_PADDING_BYTES

    def create_scorer(self, backend: Backend, scaling: FeatureScaling) -> TableFunction:
        parameters = create_rbf_parameters(
            self.center_, self.gains_, self.axes_, self.landmarks_, self.weights_, self.intercepts_
        )
        return load_kernels(backend, ClassifierKernels).create_rbf_scorer(scaling, parameters)

    @property
    def _axis_count(self) -> int:
        return min(self.n_features_in_, _MAX_AXIS_COUNT) if self.metric == "learned" else 0

    def _fit_encoded(
        self, table: np.ndarray, class_indices: np.ndarray, metadata: RowMetadata = NO_METADATA
    ) -> None:
        rng, class_counts = np.random.default_rng(self.random_state), np.bincount(class_indices)
        has_equal_priors = self.priors == "equal"
        row_weights = _compute_row_weights(class_indices, has_equal_priors, metadata)
        interleaved_rows = interleave_classes(class_indices, rng)
        fold_indices, uses_single_holdout = _assign_folds(class_indices, metadata, rng)
        # Augmented copies are only trained on, so that the calibration is that of real tiles.
        original_rows = interleaved_rows[
            interleaved_rows < metadata.count_originals(len(class_indices))
        ]
        ridges = self._list_ridges(metadata)
        landmark_count = max(self.landmarks, len(class_counts))

        with open_execution_context() as context:

            def create_solver(row_indices: np.ndarray) -> KernelRidgeSolver:
                feature_map = NystromFeatureMap.fit(
                    table, class_indices, row_indices, landmark_count, self.gamma, self._axis_count
                )
                return KernelRidgeSolver(
                    context.backend, feature_map, table, class_indices, row_weights, ridges[0]
                ).add_rows(row_indices)

            def score_ridges(solver: KernelRidgeSolver, row_indices: np.ndarray) -> np.ndarray:
                return np.stack(
                    [solver.set_ridge(ridge).compute_scores(row_indices) for ridge in ridges]
                )

            if uses_single_holdout:
                # One fold suffices, and its rows are added to the normal equations afterward.
                solver = create_solver(interleaved_rows[fold_indices[interleaved_rows] != 0])
                held_out_rows = [np.sort(original_rows[fold_indices[original_rows] == 0])]
                scores = [score_ridges(solver, held_out_rows[0])]
                solver.add_rows(np.flatnonzero(fold_indices == 0))
            else:
                training_rows, test_rows = (
                    rows[:_MAX_CROSS_VALIDATION_ROWS] for rows in (interleaved_rows, original_rows)
                )
                folds = [fold for fold in np.unique(fold_indices[test_rows]) if fold >= 0]
                held_out_rows = [test_rows[fold_indices[test_rows] == fold] for fold in folds]
                scores = [
                    score_ridges(
                        create_solver(training_rows[fold_indices[training_rows] != fold]), rows
                    )
                    for fold, rows in zip(folds, held_out_rows, strict=True)
                ]
                solver = create_solver(interleaved_rows)

            # A nearly interpolating fit is insensitive to row weights, and underpredicts classes
            # with few rows. The correction is fitted together with the temperature.
            log_inverse_frequency = has_equal_priors * (
                np.log(class_counts).mean() - np.log(class_counts)
            )
            self.ridge_, calibration = ridges[0], (_DEFAULT_TEMPERATURE, 0.0, 0.0)
            if sum(map(len, held_out_rows)):
                rows, ridge_scores = np.concatenate(held_out_rows), np.concatenate(scores, axis=1)
                classes = class_indices[rows]
                # The held-out rows of each class get the total weight that it has in training.
                weights = row_weights[rows] * (
                    np.bincount(class_indices, row_weights)[classes]
                    / np.bincount(classes, row_weights[rows])[classes]
                )
                ridge_index = 0
                if metadata.groups is not None and len(ridges) > 1:
                    groups = metadata.groups[rows]
                    ridge_index = _select_ridge_index(ridge_scores, classes, weights, groups)
                self.ridge_ = ridges[ridge_index]
                calibration = fit_calibration(
                    ridge_scores[ridge_index], classes, weights, log_inverse_frequency
                )
            solution, intercepts = solver.set_ridge(self.ridge_).solve()

        gains, shifts = compute_calibration_terms(*calibration, log_inverse_frequency)
        self.center_, self.gains_, self.axes_, self.landmarks_ = solver.feature_map
        self.weights_, self.intercepts_ = solution * gains, intercepts * gains + shifts

    def _list_ridges(self, metadata: RowMetadata) -> tuple[float, ...]:
        if not isinstance(self.ridge, str):
            return (self.ridge,)
        return _RIDGE_CANDIDATES[: 1 if metadata.groups is None else None]


def _compute_row_weights(
    class_indices: np.ndarray, has_equal_priors: bool, metadata: RowMetadata
) -> np.ndarray:
    """Return weights with a mean of 1, so that `ridge` is independent of their scale."""
    weights = np.ones(len(class_indices))
    if has_equal_priors:
        weights /= np.bincount(class_indices)[class_indices]
    if metadata.sample_weights is not None:
        weights *= metadata.sample_weights / metadata.sample_weights.max()
    return weights / weights.mean()


def _assign_folds(
    class_indices: np.ndarray, metadata: RowMetadata, rng: np.random.Generator
) -> tuple[np.ndarray, bool]:
    """Return each row's fold index, or -1 if it cannot be held out, and whether one fold suffices.

    An augmented copy is in the fold of its source row.
    """
    row_count = metadata.count_originals(len(class_indices))
    class_indices = class_indices[:row_count]
    image_ids = (
        np.arange(row_count) if metadata.image_ids is None else metadata.image_ids[:row_count]
    )
    groups = None if metadata.groups is None else metadata.groups[:row_count]
    unit_count = len(np.unique(image_ids if groups is None else groups))
    uses_single_holdout = unit_count > _MAX_CROSS_VALIDATION_ROWS
    fold_count = max(8, row_count // _MAX_HELD_OUT_ROWS) if uses_single_holdout else _FOLD_COUNT
    fold_indices = assign_stratified_folds(class_indices, image_ids, fold_count, rng)[0]
    if groups is not None:
        group_folds, has_single_group = assign_group_folds(class_indices, groups, fold_count, rng)
        fold_indices = np.where(has_single_group[class_indices], fold_indices, group_folds)
    fold_indices[np.bincount(class_indices)[class_indices] == 1] = -1
    if metadata.source_rows is not None:
        fold_indices = fold_indices[metadata.source_rows]
    return fold_indices, uses_single_holdout


def _select_ridge_index(
    ridge_scores: np.ndarray, class_indices: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> int:
    """Return the last index whose held-out log loss is within one standard error of the lowest.

    The standard error is over `groups`. With few groups, the lowest loss alone is too noisy.
    """
    losses = np.array(
        [compute_log_losses(scores, class_indices, weights) for scores in ridge_scores]
    )
    weights = weights / weights.sum()
    mean_losses = losses @ weights
    deviations = weights * (losses[mean_losses.argmin()] - mean_losses.min())
    group_deviations = np.bincount(np.unique(groups, return_inverse=True)[1], deviations)
    max_loss = mean_losses.min() + np.linalg.norm(group_deviations)
    return int(np.flatnonzero(mean_losses <= max_loss)[-1])
