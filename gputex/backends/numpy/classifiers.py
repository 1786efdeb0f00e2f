"""Prediction in float64, with BLAS for the products. CUDA implementation: cuda/classifiers.py.

The summation order of BLAS depends on the row count. In float32, that would change probabilities by
about 1e-5 between batch sizes.
"""

import numpy as np

from gputex.backends.base import Array
from gputex.backends.numpy.integer_matmul import (
    multiply_integer_matrices as multiply_integer_matrices,
)
from gputex.backends.numpy.neighbors import find_nearest_neighbors as find_nearest_neighbors
from gputex.backends.protocols.classifiers import (
    UNLABELED,
    FeatureScaling,
    InputTransform,
    NoveltyParameters,
    PredictionFormat,
    RbfParameters,
    TableFunction,
    TileValidity,
)

_WHITENING_BLOCK_WIDTH = 128


def upload_parameters(*arrays: np.ndarray) -> list[Array]:
    return list(arrays)


def create_transform(scaling: FeatureScaling, transform: InputTransform) -> TableFunction:
    def transform_table(table: Array) -> Array:
        values = np.subtract(scaling.scale_table(table), transform.center, dtype=np.float64)
        values *= transform.gains
        np.copyto(values, transform.fill_values, where=np.isnan(values))
        return values

    return transform_table


def create_projection(
    scaling: FeatureScaling, transform: InputTransform, matrix: np.ndarray
) -> TableFunction:
    transform_table = create_transform(scaling, transform)
    return lambda table: transform_table(table) @ matrix


def create_distance_scorer(means: np.ndarray, intercepts: np.ndarray) -> TableFunction:
    def compute_scores(projections: Array) -> Array:
        differences = projections.reshape(-1, *means.shape)
        differences -= means
        return intercepts - np.vecdot(differences, differences) / 2

    return compute_scores


def create_pairwise_voter(thresholds: np.ndarray, class_count: int) -> TableFunction:
    one_hot = np.eye(class_count, dtype=np.float32)
    first, second = np.triu_indices(class_count, 1)
    # Each pair initially votes for its second class; a win of the first class transfers the vote.
    transfers, initial_votes = one_hot[first] - one_hot[second], one_hot[second].sum(axis=0)
    return lambda values: _compute_log_votes(
        (values >= thresholds).astype(np.float32) @ transfers + initial_votes
    )


def create_neighbor_voter(
    sample_classes: np.ndarray, bonuses: np.ndarray, class_count: int
) -> TableFunction:
    def compute_scores(sample_indices: Array) -> Array:
        votes = sample_classes[sample_indices][..., None] == np.arange(class_count)
        return _compute_log_votes(votes.sum(axis=1) + (votes * bonuses[:, None]).max(axis=1))

    return compute_scores


def create_rbf_scorer(scaling: FeatureScaling, parameters: RbfParameters) -> TableFunction:
    transform_table = create_transform(scaling, parameters.transform)
    landmarks = parameters.landmarks + (parameters.directions @ parameters.coordinates).T
    # With two additional columns in each operand, one product yields the complete exponent.
    extended_landmarks = np.column_stack([landmarks, parameters.offsets, -np.ones(len(landmarks))])

    def compute_scores(table: Array) -> Array:
        values = transform_table(table)
        projections = values @ parameters.axes
        squared_norms = np.vecdot(values, values) - np.vecdot(projections, projections)
        extended_values = np.column_stack([values, np.ones(len(values)), squared_norms])
        exponents = extended_values @ extended_landmarks.T
        return np.exp(exponents, out=exponents) @ parameters.weights + parameters.intercepts

    return compute_scores


def create_novelty_scorer(scaling: FeatureScaling, parameters: NoveltyParameters) -> TableFunction:
    whitening, means = np.triu(parameters.whitening), parameters.means.astype(np.float64)
    squared_norms = np.vecdot(means, means)
    # Each block of columns omits the zero rows below it, which saves almost half of the product.
    blocks = [
        whitening[: start + _WHITENING_BLOCK_WIDTH, start : start + _WHITENING_BLOCK_WIDTH].astype(
            np.float64
        )
        for start in range(0, len(whitening), _WHITENING_BLOCK_WIDTH)
    ]

    @np.errstate(over="ignore", invalid="ignore")
    def compute_novelty(table: Array) -> Array:
        values = scaling.scale_table(table).take(parameters.columns, axis=1).astype(np.float64)
        np.copyto(values, 0, where=np.isnan(values))
        points = np.hstack([values[:, : len(block)] @ block for block in blocks])
        points -= means[(squared_norms - 2 * (points @ means.T)).argmin(axis=1)]
        novelty = np.sqrt(np.vecdot(points, points).astype(np.float32))
        novelty[np.isnan(novelty)] = np.inf
        if parameters.constant_limits is not None:
            novelty[~(table > parameters.constant_limits).any(axis=1)] = parameters.outlier_novelty
        if parameters.bounds is not None:
            is_outside = (table < parameters.bounds[0]) | (table > parameters.bounds[1])
            novelty[is_outside.any(axis=1)] = parameters.outlier_novelty
        return novelty

    return compute_novelty


def compute_mean_costs(sums: Array, divisor: float) -> Array:
    pair_counts = sums[:, -1:]
    return sums[:, :-1] / np.where(pair_counts > 0, pair_counts * divisor, np.nan)


def compute_predictions(
    scores: Array,
    output_format: PredictionFormat,
    validity: TileValidity | None,
    novelty: Array | None = None,
) -> Array:
    if validity is not None:
        scores = np.where(_find_valid_tiles(validity)[:, None], scores, np.nan)
    indices = np.where(np.isnan(scores[:, 0]), UNLABELED, scores.argmax(axis=1))
    if output_format is PredictionFormat.INDICES:
        return indices
    probabilities = np.exp(scores - scores.max(axis=1, keepdims=True))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    if output_format is PredictionFormat.FLOAT64_PROBABILITIES:
        return probabilities
    if output_format is PredictionFormat.PROBABILITIES:
        return probabilities.astype(np.float32)
    columns = [indices[:, None], probabilities]
    if novelty is not None:
        columns.append(np.where(indices == UNLABELED, np.nan, novelty)[:, None])
    return np.concatenate(columns, axis=1, dtype=np.float32)


def append_validity_column(validity: TileValidity) -> Array:
    return np.column_stack([validity.table, _find_valid_tiles(validity)])


def _compute_log_votes(vote_counts: Array) -> Array:
    with np.errstate(divide="ignore"):
        return np.log(vote_counts, dtype=np.float64)


def _find_valid_tiles(validity: TileValidity) -> Array:
    table, mask, areas, channels, min_valid = validity
    is_valid = np.ones(len(table), bool)
    if table.dtype.kind == "f":
        is_valid = ~np.isnan(table).all(axis=1)
    if mask is not None:
        valid_counts = sum(mask[:, channel].sum(axis=(1, 2)) for channel in channels)
        is_valid &= valid_counts >= areas * len(channels) * min_valid
    return is_valid
