"""Prediction: from a feature table to class scores, and from scores to indices and probabilities.

A `create_*` method uploads its parameters and synchronizes. The function that it returns can
run on any stream, neither uploads nor synchronizes, and computes each row independently.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np

from gputex.backends.base import Array

type TableFunction = Callable[[Array], Array]

UNLABELED = -1
"""The class index of a row that has no prediction."""
DIRECTION_COUNT = 2
"""The rank of the term of RbfParameters that is summed in float64."""
MAX_NOVELTY_COLUMN_COUNT = 1024
"""The maximum size of the whitening matrix of NoveltyParameters."""
ROW_PADDING_BYTES = 1024
"""The maximum workspace per row that a backend adds by padding the operands of a product."""


class FeatureScaling(NamedTuple):
    """A recipe's scaling step, as host arrays with one value per feature. None skips a stage."""

    is_logarithmic: np.ndarray | None = None
    log_offset: float = 0.0
    mean: np.ndarray | None = None
    std: np.ndarray | None = None
    is_compressed: bool = False  # whether a standardized value z becomes tanh(z / 2)

    def scale_table(self, table: np.ndarray) -> np.ndarray:
        """Scale a host table. Standardized values are rounded to float32, and NaN becomes 0."""
        if self.is_logarithmic is not None:
            table = np.where(self.is_logarithmic, np.log(np.abs(table) + self.log_offset), table)
        if self.mean is None:
            return table
        values = (table - self.mean) / self.std
        values = np.where(np.isnan(values), 0, values).astype(np.float32)
        return np.tanh(values / 2) if self.is_compressed else values


NO_SCALING = FeatureScaling()


class InputTransform(NamedTuple):
    """A classifier's input: ``(value - center) * gains``, or `fill_values` where value is NaN."""

    center: np.ndarray
    gains: np.ndarray
    fill_values: np.ndarray


class RbfParameters(NamedTuple):
    """A Gaussian kernel expansion, as float64 host arrays. For a transformed row x:

    exponents = x @ landmarks.T + (x @ directions) @ coordinates + offsets - |x|^2 + |x @ axes|^2
    scores = exp(exponents) @ weights + intercepts
    """

    transform: InputTransform
    landmarks: np.ndarray  # (landmark_count, feature_count)
    directions: np.ndarray  # (feature_count, DIRECTION_COUNT)
    coordinates: np.ndarray  # (DIRECTION_COUNT, landmark_count)
    offsets: np.ndarray  # (landmark_count,)
    axes: np.ndarray  # (feature_count, axis_count)
    weights: np.ndarray  # (landmark_count, class_count)
    intercepts: np.ndarray  # (class_count,)
    allows_float32: bool  # whether the products with x are accurate enough in float32


class NoveltyParameters(NamedTuple):
    """Host arrays. For a scaled row x, with NaN replaced by 0:

    novelty = min(norm(x[columns] @ triu(whitening) - means, axis=1))

    A row in which no unscaled feature exceeds its `constant_limits`, or in which any is outside its
    `bounds`, has `outlier_novelty` instead.
    """

    columns: np.ndarray  # (column_count,) integers; at most MAX_NOVELTY_COLUMN_COUNT
    whitening: np.ndarray  # (column_count, column_count), upper triangular
    means: np.ndarray  # (class_count, column_count)
    constant_limits: np.ndarray | None = None  # (feature_count,) float32
    outlier_novelty: float = np.inf
    bounds: np.ndarray | None = None  # (2, feature_count) float32: lower and upper


class TileValidity(NamedTuple):
    """The inputs of the valid-tile rule: a tile is valid if its row of `table` is not all NaN, and
    `mask` has at least ``areas * len(channels) * min_valid`` valid pixels in `channels`."""

    table: Array  # (tile_count, feature_count) float32 or int32
    mask: Array | None  # (tile_count, channel_count, height, width) bool; None if all are valid
    areas: Any  # pixels per channel before padding: an integer, or (tile_count,) integers
    channels: tuple[int, ...]
    min_valid: float


class PredictionFormat(Enum):
    INDICES = auto()  # (row_count,) int64
    PROBABILITIES = auto()  # (row_count, class_count) float32
    FLOAT64_PROBABILITIES = auto()
    INDEX_AND_PROBABILITIES = auto()  # (row_count, 1 + class_count) float32


class ClassifierKernels(Protocol):
    def upload_parameters(self, *arrays: np.ndarray) -> list[Array]:
        """Copy host arrays to the backend, ready for use on any stream."""

    def create_transform(self, scaling: FeatureScaling, transform: InputTransform) -> TableFunction:
        """Return a function that applies `scaling` and then `transform`. Its output is float64."""

    def create_projection(
        self, scaling: FeatureScaling, transform: InputTransform, matrix: np.ndarray
    ) -> TableFunction:
        """Like `create_transform`, times a (feature_count, column_count) `matrix`.

        The output may have additional columns, which the next two methods' functions ignore.
        """

    def create_distance_scorer(self, means: np.ndarray, intercepts: np.ndarray) -> TableFunction:
        """Return a function from rows p to the scores ``intercepts - |p - means|^2 / 2``.

        `means` is (class_count, feature_count), and p is reshaped to match. p may be overwritten.
        """

    def create_pairwise_voter(self, thresholds: np.ndarray, class_count: int) -> TableFunction:
        """Return a function from one value per class pair to the logarithms of the vote counts.

        The pairs are ``np.triu_indices(class_count, 1)``. A pair votes for its first class if its
        value is at least its threshold, and for its second class otherwise.
        """

    def create_neighbor_voter(
        self, sample_classes: np.ndarray, bonuses: np.ndarray, class_count: int
    ) -> TableFunction:
        """Return a function from rows of int32 sample indices to the logarithms of the vote counts.

        `bonuses` has one descending value per column. A class receives the largest of its voters'.
        """

    def create_rbf_scorer(
        self, scaling: FeatureScaling, parameters: RbfParameters
    ) -> TableFunction:
        """Return a function from a table to (row_count, class_count) float64 scores."""

    def create_novelty_scorer(
        self, scaling: FeatureScaling, parameters: NoveltyParameters
    ) -> TableFunction:
        """Return a function from a table to (row_count,) float32 novelty, infinite on overflow."""

    def find_nearest_neighbors(self, queries: Array, samples: Array, neighbor_count: int) -> Array:
        """Return (sets, queries, neighbor_count) int32 sample indices, by distance, then by index.

        `queries` is (sets, queries, features) and `samples` (sets, features, samples), in float64.
        """

    def multiply_integer_matrices(self, counts: Array, weights: Array) -> Array:
        """Return the exact int64 product ``counts @ weights.T`` of contiguous int32 arrays."""

    def compute_mean_costs(self, sums: Array, divisor: float) -> Array:
        """Return ``sums[:, :-1] / (sums[:, -1:] * divisor)`` for int64 `sums`, as float64.

        The last column counts pixel pairs. A row without pairs is NaN.
        """

    def compute_predictions(
        self,
        scores: Array,
        output_format: PredictionFormat,
        validity: TileValidity | None,
        novelty: Array | None = None,
    ) -> Array:
        """Return the argmax (the first of equal maxima), the softmax, or both, of float64 `scores`.

        An invalid tile, or one whose first score is NaN, has the index UNLABELED and NaN
        probabilities. `novelty`, (row_count,) float32, requires INDEX_AND_PROBABILITIES. It becomes
        an additional last column, with NaN for such tiles.
        """

    def append_validity_column(self, validity: TileValidity) -> Array:
        """Return `validity.table` with an additional column, which is nonzero for valid tiles."""
