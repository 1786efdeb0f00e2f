"""Calibration of scores to probabilities, and the fold assignment that it uses."""

import numpy as np

_IMBALANCE_PENALTY = 0.5  # L2 penalty on the class imbalance terms, in effective samples


def assign_stratified_folds(
    class_indices: np.ndarray, group_ids: np.ndarray, fold_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, list[int]]:
    """Return each row's fold index, and the classes whose only group was split between folds.

    The groups of each class are distributed evenly over the folds.
    """
    fold_indices, split_classes, assigned_group_count = (
        np.empty(len(class_indices), np.int64),
        [],
        0,
    )
    rows_by_class = np.argsort(class_indices, kind="stable")
    for class_rows in (
        np.split(rows_by_class, np.flatnonzero(np.diff(class_indices[rows_by_class])) + 1)
        if len(class_indices)
        else ()
    ):
        class_groups, group_indices = np.unique(group_ids[class_rows], return_inverse=True)
        if len(class_groups) == 1:
            # Contiguous ranges keep most adjacent tiles in the same fold; a shuffle would not.
            fold_indices[class_rows] = np.arange(len(class_rows)) * fold_count // len(class_rows)
            split_classes.append(int(class_indices[class_rows[0]]))
        else:
            fold_indices[class_rows] = (
                rng.permutation(len(class_groups))[group_indices] + assigned_group_count
            ) % fold_count
            assigned_group_count += len(class_groups)
    return fold_indices, split_classes


def assign_group_folds(
    class_indices: np.ndarray, groups: np.ndarray, fold_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's fold index, and for each class whether it has only one group.

    The caller must reassign the rows of such classes. A group may contain several classes. Groups
    are assigned in order of decreasing size, each to the fold with the smallest fraction of its
    classes so far.

    scikit-learn's StratifiedGroupKFold balances classes no better, is much slower for many groups,
    and raises ValueError if there are fewer groups than folds.
    """
    class_count, group_indices = class_indices.max() + 1, np.unique(groups, return_inverse=True)[1]
    class_fractions = np.zeros((group_indices.max() + 1, class_count))
    np.add.at(class_fractions, (group_indices, class_indices), 1)
    has_single_group = (class_fractions > 0).sum(axis=0) == 1
    class_fractions *= ~has_single_group / class_fractions.sum(axis=0)
    fold_fractions = np.zeros((fold_count, class_count))
    group_fold_indices = np.zeros(len(class_fractions), np.int64)
    shuffled_indices = rng.permutation(len(class_fractions))
    for group_index in shuffled_indices[
        np.argsort(-class_fractions.max(axis=1)[shuffled_indices], kind="stable")
    ]:
        group_fold_indices[group_index] = fold_index = np.lexsort(
            [fold_fractions.sum(axis=1), fold_fractions @ class_fractions[group_index]]
        )[0]
        fold_fractions[fold_index] += class_fractions[group_index]
    return group_fold_indices[group_indices], has_single_group


def compute_log_losses(
    scores: np.ndarray, class_indices: np.ndarray, sample_weights: np.ndarray
) -> np.ndarray:
    """Return the log loss of each row of held-out `scores`, at their optimal temperature."""
    from scipy.special import log_softmax  # prediction must not load SciPy

    temperature = fit_calibration(scores, class_indices, sample_weights)[0]
    log_probabilities = log_softmax(scores / temperature, axis=1)
    return -log_probabilities[np.arange(len(scores)), class_indices]


def fit_calibration(
    scores: np.ndarray,
    class_indices: np.ndarray,
    sample_weights: np.ndarray,
    log_inverse_frequency: np.ndarray | None = None,
) -> tuple[float, float, float]:
    """Return the parameters of `compute_calibration_terms` that minimize the weighted log loss.

    `scores` must be those of held-out rows.
    """
    # Imported here because prediction imports this module and must not load SciPy.
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    row_count, class_count = scores.shape
    # Platt's label smoothing keeps the temperature above 0 if no row is misclassified.
    label_smoothing, effective_sample_size = (
        1 / (row_count + 2),
        sample_weights.sum() ** 2 / (sample_weights**2).sum(),
    )
    log_inverse_frequency = (
        np.zeros(class_count) if log_inverse_frequency is None else log_inverse_frequency
    )

    def compute_loss(parameters: np.ndarray) -> float:
        gains, shifts = compute_calibration_terms(
            np.exp(parameters[0]), parameters[1], parameters[2], log_inverse_frequency
        )
        log_probabilities = log_softmax(scores * gains + shifts, axis=1)
        log_likelihoods = (1 - label_smoothing) * log_probabilities[
            np.arange(row_count), class_indices
        ] + label_smoothing * log_probabilities.mean(axis=1)
        return _IMBALANCE_PENALTY * (
            parameters[1:] ** 2
        ).sum() / effective_sample_size - np.average(log_likelihoods, weights=sample_weights)

    mean_score_range = np.ptp(scores, axis=1).mean() or 1
    initial_parameters, bounds = (
        [np.log(mean_score_range / 4).clip(-20, 5), 0, 0],
        [(-20, 5), (0, 1), (0, 4)],
    )
    log_temperature, gain_exponent, shift_factor = minimize(
        compute_loss, initial_parameters, bounds=bounds
    ).x
    return float(np.exp(log_temperature)), gain_exponent, shift_factor


def compute_calibration_terms(
    temperature: float, gain_exponent: float, shift_factor: float, log_inverse_frequency: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gain and the shift of each class's score.

    `log_inverse_frequency` is the log of the geometric mean class size over each class's size.
    """
    return np.exp(
        gain_exponent * log_inverse_frequency
    ) / temperature, shift_factor * log_inverse_frequency
