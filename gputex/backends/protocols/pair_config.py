"""Pixel pair configurations, Haralick features, and the sums that each feature requires."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntFlag, auto
from functools import cached_property, reduce
from operator import or_

import numpy as np

MAX_PAIRS = 2**31 - 1  # counts are int32


class RequiredSums(IntFlag):
    """One flag for each entry of SUM_SPECS. The loops skip the sums that no feature requires."""

    FIRST = auto()
    SECOND = auto()
    THIRD = auto()
    FOURTH = auto()
    ABSOLUTE_DIFFERENCES = auto()
    SQUARED_DIFFERENCES = auto()
    INVERSE_SQUARES = auto()
    HOMOGENEOUS = auto()
    INVERSES = auto()
    NORMALIZED = auto()
    NORMALIZED_SQUARES = auto()
    EQUAL = auto()
    SUM_HISTOGRAM = auto()
    ABSOLUTE_DIFFERENCE_HISTOGRAM = auto()
    DIFFERENCE_HISTOGRAM = auto()
    MATRIX = auto()
    MARGINAL = auto()
    MAX_COUNT = auto()
    CROSS_PRODUCTS = auto()
    PRODUCTS = auto()
    SQUARED_DEVIATIONS = auto()
    SUM_ENTROPY = auto()
    SUM_ENERGY = auto()
    ABSOLUTE_DIFFERENCE_ENTROPY = auto()
    DIFFERENCE_ENTROPY = auto()
    DIFFERENCE_ENERGY = auto()
    MATRIX_ENTROPY = auto()
    MATRIX_ENERGY = auto()

    UP_TO_SECOND = FIRST | SECOND
    UP_TO_THIRD = UP_TO_SECOND | THIRD
    UP_TO_FOURTH = UP_TO_THIRD | FOURTH


@dataclass(frozen=True)
class SumSpec:
    """How to compute one sum over the pairs (a, b) of gray levels.

    A sum with a `weight_function` is linear: each pair adds `weight_function(x, level_count)`,
    where x is a + b if `is_indexed_by_sum` and |a - b| otherwise. Sliding windows accumulate it in
    fixed point if `is_fractional`. A sum with `dependencies` is derived from those sums. An entry
    with neither is a histogram.
    """

    weight_function: Callable[[np.ndarray, int], np.ndarray] | None = None
    is_indexed_by_sum: bool = False
    is_fractional: bool = False
    dependencies: tuple[RequiredSums, ...] = ()

    def compute_weights(self, level_count: int) -> np.ndarray:
        """Return the float64 weight of each value of a + b or of |a - b|."""
        assert self.weight_function is not None
        bin_count = 2 * level_count - 1 if self.is_indexed_by_sum else level_count
        return self.weight_function(np.arange(bin_count), level_count).astype(float)


SUM_SPECS: dict[RequiredSums, SumSpec] = {
    RequiredSums.FIRST: SumSpec(lambda s, _: s, is_indexed_by_sum=True),
    RequiredSums.SECOND: SumSpec(lambda s, _: s**2, is_indexed_by_sum=True),
    RequiredSums.THIRD: SumSpec(lambda s, _: s**3, is_indexed_by_sum=True),
    RequiredSums.FOURTH: SumSpec(lambda s, _: s**4, is_indexed_by_sum=True),
    RequiredSums.ABSOLUTE_DIFFERENCES: SumSpec(lambda d, _: d),
    RequiredSums.SQUARED_DIFFERENCES: SumSpec(lambda d, _: d**2),
    RequiredSums.INVERSE_SQUARES: SumSpec(
        lambda d, _: (d > 0) / d.clip(1) ** 2, is_fractional=True
    ),
    RequiredSums.HOMOGENEOUS: SumSpec(lambda d, _: 1 / (1 + d**2), is_fractional=True),
    RequiredSums.INVERSES: SumSpec(lambda d, _: 1 / (1 + d), is_fractional=True),
    RequiredSums.NORMALIZED: SumSpec(lambda d, n: 1 / (1 + d / n), is_fractional=True),
    RequiredSums.NORMALIZED_SQUARES: SumSpec(
        lambda d, n: 1 / (1 + (d / n) ** 2), is_fractional=True
    ),
    RequiredSums.EQUAL: SumSpec(lambda d, _: d == 0),
    # Histograms of a + b, |a - b|, a - b, the unordered pair, and the levels of both pixels.
    RequiredSums.SUM_HISTOGRAM: SumSpec(),
    RequiredSums.ABSOLUTE_DIFFERENCE_HISTOGRAM: SumSpec(),
    RequiredSums.DIFFERENCE_HISTOGRAM: SumSpec(),
    RequiredSums.MATRIX: SumSpec(),
    RequiredSums.MARGINAL: SumSpec(),
    # The CUDA tile kernel accumulates these three directly, to avoid cancellation in float32.
    RequiredSums.CROSS_PRODUCTS: SumSpec(
        dependencies=(RequiredSums.UP_TO_SECOND, RequiredSums.SQUARED_DIFFERENCES)
    ),
    RequiredSums.PRODUCTS: SumSpec(
        dependencies=(RequiredSums.UP_TO_SECOND, RequiredSums.SQUARED_DIFFERENCES)
    ),
    RequiredSums.SQUARED_DEVIATIONS: SumSpec(
        dependencies=(RequiredSums.ABSOLUTE_DIFFERENCES, RequiredSums.SQUARED_DIFFERENCES)
    ),
    # Reductions of a histogram.
    RequiredSums.SUM_ENTROPY: SumSpec(dependencies=(RequiredSums.SUM_HISTOGRAM,)),
    RequiredSums.SUM_ENERGY: SumSpec(dependencies=(RequiredSums.SUM_HISTOGRAM,)),
    RequiredSums.ABSOLUTE_DIFFERENCE_ENTROPY: SumSpec(
        dependencies=(RequiredSums.ABSOLUTE_DIFFERENCE_HISTOGRAM,)
    ),
    RequiredSums.DIFFERENCE_ENTROPY: SumSpec(dependencies=(RequiredSums.DIFFERENCE_HISTOGRAM,)),
    RequiredSums.DIFFERENCE_ENERGY: SumSpec(dependencies=(RequiredSums.DIFFERENCE_HISTOGRAM,)),
    RequiredSums.MATRIX_ENTROPY: SumSpec(dependencies=(RequiredSums.MATRIX, RequiredSums.EQUAL)),
    RequiredSums.MATRIX_ENERGY: SumSpec(dependencies=(RequiredSums.MATRIX,)),
    RequiredSums.MAX_COUNT: SumSpec(dependencies=(RequiredSums.MATRIX,)),
}

LINEAR_SUMS = {flag: spec for flag, spec in SUM_SPECS.items() if spec.weight_function}
"""The order of this mapping defines the term indices of both backends."""
DIFFERENCE_SUMS = {flag: spec for flag, spec in LINEAR_SUMS.items() if not spec.is_indexed_by_sum}

FRACTIONAL_SUMS = reduce(or_, (flag for flag, spec in LINEAR_SUMS.items() if spec.is_fractional))
SUM_HISTOGRAM_SUMS = reduce(
    or_, LINEAR_SUMS.keys() - DIFFERENCE_SUMS.keys(), RequiredSums.SUM_HISTOGRAM
)
"""The sums that the tile loops read from the histogram of a + b."""
DIFFERENCE_HISTOGRAM_SUMS = reduce(
    or_,
    DIFFERENCE_SUMS.keys() - {RequiredSums.EQUAL},
    RequiredSums.ABSOLUTE_DIFFERENCE_HISTOGRAM | RequiredSums.DIFFERENCE_HISTOGRAM,
)
"""The sums that the tile loops read from the histogram of a - b. EQUAL is the matrix trace."""


def add_dependencies(sums: RequiredSums) -> RequiredSums:
    """Return `sums` with their transitive dependencies."""
    dependencies = (dependency for flag in sums for dependency in SUM_SPECS[flag].dependencies)
    return reduce(or_, map(add_dependencies, dependencies), sums)


@dataclass(frozen=True)
class FeatureSpec:
    """The sums that a feature's formula reads, and whether its value is never negative."""

    required_sums: RequiredSums
    is_nonnegative: bool = True


FEATURES: dict[str, FeatureSpec] = {
    "mean": FeatureSpec(RequiredSums.FIRST),
    "variance": FeatureSpec(RequiredSums.UP_TO_SECOND | RequiredSums.SQUARED_DIFFERENCES),
    "covariance": FeatureSpec(
        RequiredSums.FIRST | RequiredSums.CROSS_PRODUCTS, is_nonnegative=False
    ),
    "correlation": FeatureSpec(
        RequiredSums.UP_TO_SECOND | RequiredSums.SQUARED_DIFFERENCES | RequiredSums.CROSS_PRODUCTS,
        is_nonnegative=False,
    ),
    "contrast": FeatureSpec(RequiredSums.SQUARED_DIFFERENCES),
    "dissimilarity": FeatureSpec(RequiredSums.ABSOLUTE_DIFFERENCES),
    "homogeneity": FeatureSpec(RequiredSums.HOMOGENEOUS),
    "cluster_shade": FeatureSpec(RequiredSums.UP_TO_THIRD, is_nonnegative=False),
    "cluster_prominence": FeatureSpec(RequiredSums.UP_TO_FOURTH),
    "sum_skewness": FeatureSpec(RequiredSums.UP_TO_THIRD, is_nonnegative=False),
    "sum_kurtosis": FeatureSpec(RequiredSums.UP_TO_FOURTH),
    "sum_average": FeatureSpec(RequiredSums.FIRST),
    "sum_variance": FeatureSpec(RequiredSums.UP_TO_SECOND),
    "sum_entropy": FeatureSpec(RequiredSums.SUM_ENTROPY),
    "difference_variance": FeatureSpec(
        RequiredSums.ABSOLUTE_DIFFERENCES | RequiredSums.SQUARED_DEVIATIONS
    ),
    "difference_entropy": FeatureSpec(RequiredSums.ABSOLUTE_DIFFERENCE_ENTROPY),
    "autocorrelation": FeatureSpec(
        RequiredSums.FIRST | RequiredSums.CROSS_PRODUCTS | RequiredSums.PRODUCTS
    ),
    "inverse_difference": FeatureSpec(RequiredSums.INVERSES),
    "inverse_variance": FeatureSpec(RequiredSums.INVERSE_SQUARES),
    "idn": FeatureSpec(RequiredSums.NORMALIZED),
    "idmn": FeatureSpec(RequiredSums.NORMALIZED_SQUARES),
    "sdh_asm": FeatureSpec(RequiredSums.SUM_ENERGY | RequiredSums.DIFFERENCE_ENERGY),
    "sdh_entropy": FeatureSpec(RequiredSums.SUM_ENTROPY | RequiredSums.DIFFERENCE_ENTROPY),
    "asm": FeatureSpec(RequiredSums.MATRIX_ENERGY),
    "energy": FeatureSpec(RequiredSums.MATRIX_ENERGY),
    "entropy": FeatureSpec(RequiredSums.MATRIX_ENTROPY),
    "max_probability": FeatureSpec(RequiredSums.MAX_COUNT),
    "imc1": FeatureSpec(RequiredSums.MATRIX_ENTROPY | RequiredSums.MARGINAL, is_nonnegative=False),
    "imc2": FeatureSpec(RequiredSums.MATRIX_ENTROPY | RequiredSums.MARGINAL),
}
"""The features that the pixel loops compute."""


def compute_difference_weights(level_count: int) -> np.ndarray:
    """Return the weights of DIFFERENCE_SUMS: one row for each sum, indexed by |a - b|."""
    return np.stack([spec.compute_weights(level_count) for spec in DIFFERENCE_SUMS.values()])


@dataclass(frozen=True)
class PairConfig:
    """The pairs to count. Each group of `offsets_per_table` consecutive offsets shares a table."""

    level_count: int
    offsets: tuple[tuple[int, ...], ...]
    offsets_per_table: int = 1
    is_3d: bool = False  # the offsets then depend on the height of a volume's slices

    @property
    def table_count(self) -> int:
        return len(self.offsets) // self.offsets_per_table

    def get_table_shape(self, is_matrix: bool) -> tuple[int, int]:
        return (self.level_count, self.level_count) if is_matrix else (2, 2 * self.level_count - 1)


@dataclass(frozen=True)
class FeaturePlan:
    """Each group of `tables_per_output` consecutive tables yields one value per `outputs` entry."""

    pairs: PairConfig
    outputs: tuple[tuple[str, bool], ...]
    """Pairs of a feature name and whether to compute its range over the tables, not its mean."""
    tables_per_output: int = 1

    @cached_property
    def features(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for name, _ in self.outputs))

    @cached_property
    def required_sums(self) -> RequiredSums:
        """The sums that the formulas of `features` read."""
        return reduce(or_, (FEATURES[name].required_sums for name in self.features))

    @cached_property
    def computed_sums(self) -> RequiredSums:
        """`required_sums` with their dependencies."""
        return add_dependencies(self.required_sums)

    @property
    def column_count(self) -> int:
        return self.pairs.table_count // self.tables_per_output * len(self.outputs)
