"""Features computed with array operations on kernel results: mcc, conventions, user functions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Array, Backend, QuantizedPlanes
from gputex.backends.protocols.haralick import HaralickKernels
from gputex.backends.protocols.moments import compute_nanmean
from gputex.backends.protocols.pair_config import PairConfig


@dataclass(frozen=True)
class FeatureContext:
    """The inputs of a derived feature. Array shapes start with (plane_count, table_count)."""

    backend: Backend
    planes: QuantizedPlanes
    pair_config: PairConfig
    features: dict[str, Array]

    @property
    def kernels(self) -> HaralickKernels:
        return load_kernels(self.backend, HaralickKernels)

    @cached_property
    def counts(self) -> Array:
        """The unnormalized sum and difference histograms."""
        return self.kernels.count_pairs(self.planes, self.pair_config, False)

    @cached_property
    def histograms(self) -> Array:
        """`counts` normalized to float64 probabilities, or zeros if there are no pairs."""
        return self.counts / self.backend.xp.maximum(self.counts.sum(axis=-1, keepdims=True), 1)


class DerivedFeature(NamedTuple):
    """A feature with one value per table. The value for a table without pairs is ignored."""

    compute: Callable[[FeatureContext], Array]
    input_features: tuple[str, ...] = ()
    """The kernel features that `compute` reads. If empty, `compute` counts pairs itself."""


def wrap_user_function(function: Callable[..., Any]) -> DerivedFeature:
    """Return a feature that calls `function` on a copy of the histograms, which it may modify."""
    return DerivedFeature(
        lambda context: context.kernels.apply_user_function(function, context.histograms.copy())
    )


def combine_directions(xp: Any, values: Array, is_range: bool) -> Array:
    """Return the mean of `values` along axis 2, or the range if `is_range`, ignoring NaN."""
    if not is_range:
        return compute_nanmean(xp, values, axis=2)
    is_valid = ~xp.isnan(values)
    max_candidates, min_candidates = (
        xp.where(is_valid, values, fill_value) for fill_value in (-np.inf, np.inf)
    )
    return xp.where(
        is_valid.any(axis=2), max_candidates.max(axis=2) - min_candidates.min(axis=2), np.nan
    )


def _compute_maximal_correlation(context: FeatureContext) -> Array:
    counts = context.kernels.count_pairs(context.planes, context.pair_config, True)
    return context.kernels.compute_maximal_correlation(counts)


MCC = DerivedFeature(_compute_maximal_correlation)
