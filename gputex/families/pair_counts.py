"""Pixel pair counts as features: the input of Unser's histogram classifier."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Array, Backend, QuantizedPlanes
from gputex.backends.protocols.haralick import HaralickKernels
from gputex.backends.protocols.pair_config import PairConfig
from gputex.families.base import Column, Family
from gputex.families.offsets import (
    create_offset_groups,
    flatten_offset_groups,
    get_direction_suffixes,
    get_max_offset,
    resolve_offsets,
    validate_offset_fields,
)
from gputex.families.quantization_config import QuantizationConfig, ValueRange
from gputex.validation import validate_choice

HISTOGRAM_TYPES = ("both", "sum", "difference", "cooccurrence")


@dataclass(frozen=True)
class PairCounts(Family):
    """Histograms of pixel pairs, with one column per bin and offset.

    Parameters
    ----------
    histograms : {"both", "sum", "difference", "cooccurrence"}, default "both"
        The sum and difference histograms, only one of them, or the directed co-occurrence matrix.
    levels : int, default 32
        Number of gray levels, 2 to 256.
    distances : sequence of int, default (1,)
        Pixel distances. Each defines four offsets, at 0, 45, 90 and 135 degrees.
    offsets : sequence of (int, int), optional
        Explicit (row, column) offsets. Mutually exclusive with `distances`.
    binning : {"uniform", "quantile", "equalize"}, default "uniform"
        Quantization method; see :class:`Haralick`.
    value_range : (low, high), sequence of (low, high), "auto" or "each", optional
        Range of the uniform bins; see :class:`Haralick`.
    opponents : bool, default False
        Also count pairs in the difference of each two consecutive channels.
    shrink : int, default 1
        Downsampling factor, 1 to 16.

    Examples
    --------
    >>> family = PairCounts("sum", levels=2, offsets=[(0, 1)])
    >>> [column.feature + column.suffix for column in family.columns]
    ['sum0_0_1', 'sum1_0_1', 'sum2_0_1']
    """

    histograms: str = "both"
    levels: int = 32
    distances: Sequence[int] = (1,)
    _: KW_ONLY
    offsets: Sequence[tuple[int, int]] | None = None
    binning: str = "uniform"
    value_range: ValueRange = None
    opponents: bool = False
    shrink: int = 1

    def __post_init__(self) -> None:
        validate_choice("histograms", self.histograms, HISTOGRAM_TYPES)
        self._set_validated_fields(
            **validate_offset_fields(self.distances, self.offsets),
            **self.quantization._asdict(),
        )

    @cached_property
    def quantization(self) -> QuantizationConfig:
        return QuantizationConfig.from_parameters(
            self.levels, self.binning, self.value_range, self.opponents, self.shrink
        )

    @cached_property
    def pair_config(self) -> PairConfig:
        offset_groups = create_offset_groups(self.distances, self.offsets)
        return PairConfig(self.levels, flatten_offset_groups(offset_groups))

    @property
    def bin_count(self) -> int:
        """The number of bins per histogram."""
        return self.levels**2 if self.histograms == "cooccurrence" else 2 * self.levels - 1

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        levels = range(self.levels)
        if self.histograms == "cooccurrence":
            names = [
                f"pair{level}_{neighbor_level}" for level in levels for neighbor_level in levels
            ]
        else:
            sum_names = [f"sum{index}" for index in range(self.bin_count)]
            difference_names = [
                f"difference{index - levels[-1]}" for index in range(self.bin_count)
            ]
            names = {"sum": sum_names, "difference": difference_names}.get(
                self.histograms, sum_names + difference_names
            )
        suffixes = get_direction_suffixes(create_offset_groups(self.distances, self.offsets))
        return tuple(
            Column(name, suffix, is_nonnegative=True) for suffix in suffixes for name in names
        )

    @property
    def max_offset(self) -> int:
        return get_max_offset(self.pair_config.offsets)

    def reshape_by_bin(self, weights: np.ndarray) -> np.ndarray:
        """Reshape `weights` to (row_count, channel_count, offset_count, counted_bin_count).

        Each row covers the columns of all channels. Bins that `histograms` omits have weight 0.
        """
        reshaped_weights = weights.reshape(
            len(weights),
            -1,
            self.pair_config.table_count,
            len(self.columns) // self.pair_config.table_count,
        )
        padding = {"sum": (0, self.bin_count), "difference": (self.bin_count, 0)}.get(
            self.histograms, (0, 0)
        )
        return np.pad(reshaped_weights, [(0, 0)] * 3 + [padding])

    def estimate_workspace_bytes(self) -> int:
        return 8 * self.pair_config.table_count * self.bin_count

    def compute_features(self, backend: Backend, planes: QuantizedPlanes) -> Array:
        counts = load_kernels(backend, HaralickKernels).count_pairs(
            planes, resolve_offsets(planes, self.pair_config), self.histograms == "cooccurrence"
        )
        if self.histograms in ("sum", "difference"):
            counts = backend.xp.ascontiguousarray(counts[:, :, int(self.histograms != "sum")])
        return counts.reshape(len(counts), -1)
