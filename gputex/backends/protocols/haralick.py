"""Counts of pixel pairs, and the features and classification costs computed from them."""

from collections.abc import Callable
from typing import Any, Protocol

from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.protocols.pair_config import FeaturePlan, PairConfig
from gputex.backends.protocols.sliding_window import WindowGrid


class HaralickKernels(Protocol):
    """The methods that accept `windows` require every offset to fit into a window."""

    def count_pairs(self, planes: QuantizedPlanes, pairs: PairConfig, is_matrix: bool) -> Array:
        """Return (planes, tables, 2, 2 * levels - 1) int32 counts of sums and of differences.

        If `is_matrix` is true, return (planes, tables, levels, levels) directed co-occurrences.
        """

    def compute_haralick_features(self, planes: QuantizedPlanes, plan: FeaturePlan) -> Array:
        """Return (planes, plan.column_count) float32 features."""

    def compute_haralick_maps(
        self, planes: QuantizedPlanes, plan: FeaturePlan, windows: WindowGrid
    ) -> Array:
        """Return (planes, plan.column_count, rows, columns) float32; NaN at invalid centers."""

    def compute_cost_maps(
        self,
        planes: QuantizedPlanes,
        pairs: PairConfig,
        is_matrix: bool,
        costs: Array,
        windows: WindowGrid,
    ) -> Array:
        """Return (classes, rows, columns) int64 sums of `costs` over the pairs of each window.

        `costs` is (classes, planes, offsets, bins) int32, with the bins of `count_pairs`.
        """

    def compute_maximal_correlation(self, counts: Array) -> Array:
        """Return the (planes, tables) float64 `mcc` of the matrices from `count_pairs`."""

    def apply_user_function(self, function: Callable[..., Any], histograms: Array) -> Array:
        """Return (planes, tables) values of `function` for (planes, tables, 2, bins) float64."""
