"""The quantization parameters of a family, before they are fitted to images."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, NamedTuple

from gputex.errors import InputError
from gputex.validation import as_tuple, validate_choice, validate_integer

BINNING_METHODS = ("uniform", "quantile", "equalize")
MAX_LEVELS = 256
MAX_SHRINK = 16
UINT8_OR_PER_TILE = "uint8_or_per_tile"
"""An internal `value_range`: uint8 values are unchanged, and other dtypes use each tile's range."""

type Range = tuple[float, float]
type ValueRange = str | Sequence[float] | Sequence[Sequence[float]] | None


class QuantizationConfig(NamedTuple):
    levels: int
    binning: str
    value_range: Any  # None, "auto", "each", a Range, or a Range for each channel
    opponents: bool = False
    shrink: int = 1

    @classmethod
    def from_parameters(
        cls,
        levels: int,
        binning: str,
        value_range: ValueRange,
        opponents: bool = False,
        shrink: int = 1,
    ) -> "QuantizationConfig":
        validate_choice("binning", binning, BINNING_METHODS)
        if binning != "uniform" and value_range is not None:
            raise InputError(
                f"value_range must be None when binning={binning!r}, got {value_range!r}."
            )
        return cls(
            validate_integer("levels", levels, 2, MAX_LEVELS),
            binning,
            _validate_value_range(value_range),
            validate_choice("opponents", opponents, (True, False)),
            validate_integer("shrink", shrink, 1, MAX_SHRINK),
        )

    def list_plane_channels(self, channels: Sequence[int]) -> list[tuple[int, ...]]:
        """Return the source channels of each plane: one, or two for an opponent plane."""
        planes: list[tuple[int, ...]] = [(channel,) for channel in channels]
        return [*planes, *pairwise(channels)] if self.opponents else planes


def _validate_value_range(value_range: Any) -> Any:
    if value_range is None:
        return None
    if isinstance(value_range, str):
        return validate_choice("value_range", value_range, ("auto", "each"))
    items = as_tuple(value_range)
    if items and not isinstance(items[0], Real | str):
        return tuple(_validate_range_bounds(as_tuple(bounds)) for bounds in items)
    return _validate_range_bounds(items)


def _validate_range_bounds(bounds: tuple[Any, ...]) -> Range:
    if len(bounds) == 2 and all(isinstance(bound, Real) for bound in bounds):
        with suppress(OverflowError):  # a bound beyond float64
            low, high = (
                int(bound) if isinstance(bound, Integral) else float(bound) for bound in bounds
            )
            if low <= high and math.isfinite((float(high) - float(low)) * MAX_LEVELS):
                return low, high
    raise InputError(
        "value_range must be a finite (low, high) pair with low <= high, one such pair per "
        f"channel, 'auto' or 'each', got {bounds}."
    )
