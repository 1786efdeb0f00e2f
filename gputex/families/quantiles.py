"""Quantiles of the gray levels."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import pairwise
from typing import ClassVar

from gputex.backends import load_kernels
from gputex.backends.base import Array, Backend, QuantizedPlanes
from gputex.backends.protocols.quantiles import QuantileKernels
from gputex.errors import InputError
from gputex.families.base import VOLUME_MODES, Column, Family, VolumeMode
from gputex.families.quantization_config import MAX_LEVELS, QuantizationConfig, ValueRange
from gputex.validation import as_tuple, validate_float, validate_unique


@dataclass(frozen=True)
class Quantiles(Family):
    """Quantiles of the gray levels, and the logarithms of the gaps between them.

    The image is quantized to 256 levels. The pixels of level v are treated as uniformly
    distributed between v - 0.5 and v + 0.5, so quantiles are not restricted to integers.

    Parameters
    ----------
    probabilities : sequence of float, default (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
        Distinct values above 0 and below 1. The columns are in ascending order.
    value_range : (low, high), sequence of (low, high), "auto" or "each", optional
        Range of the 256 uniform bins; see :class:`Haralick`.
    opponents : bool, default False
        Also compute features of the difference of each two consecutive channels.

    Examples
    --------
    >>> [column.feature + column.suffix for column in Quantiles([0.25, 0.75]).columns]
    ['quantile_p25', 'quantile_p75', 'quantile_log_gap_p25_p75']
    """

    probabilities: Sequence[float] = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
    _: KW_ONLY
    value_range: ValueRange = None
    opponents: bool = False

    volume_modes: ClassVar[tuple[VolumeMode, ...]] = VOLUME_MODES

    def __post_init__(self) -> None:
        probabilities = sorted(
            validate_float("probabilities", value, 0, 1) for value in as_tuple(self.probabilities)
        )
        if {0, 1} & set(probabilities):
            raise InputError(
                f"probabilities must be above 0 and below 1, got {self.probabilities!r}. "
                "Use, for example, 0.001 and 0.999 for the extremes."
            )
        self._set_validated_fields(
            probabilities=validate_unique("probabilities", probabilities),
            value_range=self.quantization.value_range,
            opponents=self.quantization.opponents,
        )

    @cached_property
    def quantization(self) -> QuantizationConfig:
        return QuantizationConfig.from_parameters(
            MAX_LEVELS, "uniform", self.value_range, self.opponents
        )

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        suffixes = [f"_p{100 * probability:.12g}" for probability in self.probabilities]
        return (
            *(Column("quantile", suffix) for suffix in suffixes),
            *(Column("quantile_log_gap", lower + upper) for lower, upper in pairwise(suffixes)),
        )

    @property
    def max_offset(self) -> int:
        return 0

    def estimate_workspace_bytes(self) -> int:
        return 4 * (MAX_LEVELS + len(self.columns))

    def compute_features(self, backend: Backend, planes: QuantizedPlanes) -> Array:
        kernels = load_kernels(backend, QuantileKernels)
        return kernels.compute_quantile_features(planes, tuple(self.probabilities))
