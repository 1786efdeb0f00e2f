"""Fitting of value ranges and quantile thresholds to an entire input, never to one chunk."""

import math
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np

from gputex.arithmetic import divide_up
from gputex.errors import InputError, emit_warning
from gputex.families.quantization_config import UINT8_OR_PER_TILE, QuantizationConfig, Range
from gputex.inputs.tile_sources import PixelFormat, TileSource
from gputex.quantization import sampling
from gputex.quantization.preprocessing import Preprocessing
from gputex.quantization.quantizer import BYTE_RANGE, Quantizer

_DTYPE_RANGES = {"uint8": BYTE_RANGE, "bool": (0, 2)}
_TRIM_DIVISOR = 1000  # "auto" excludes 1 / _TRIM_DIVISOR of the values from each tail
_MAX_RANGE_RATIO = 10  # of an estimated range with and without a repeated extreme value


def fit_quantizer(
    quantization: QuantizationConfig,
    pixel_format: PixelFormat,
    get_sample: Callable[[], list[np.ndarray]],
    is_training: bool,
) -> Quantizer:
    """Return the quantizer that `quantization` specifies for images of `pixel_format`.

    `get_sample` returns each channel's sorted values, and is called only if they are required.
    """
    level_count, binning = quantization.levels, quantization.binning
    requested_range = quantization.value_range
    if requested_range == UINT8_OR_PER_TILE:
        requested_range = BYTE_RANGE if pixel_format.dtype == "uint8" else "each"
    if binning == "equalize" or requested_range == "each":
        return Quantizer(level_count, is_equalized=binning == "equalize")
    if binning == "quantile":
        return Quantizer(
            level_count,
            thresholds=tuple(_compute_quantiles(values, level_count) for values in get_sample()),
        )
    requested_range = requested_range or _DTYPE_RANGES.get(pixel_format.dtype)
    if requested_range in (None, "auto"):
        estimated_ranges = tuple(map(_compute_trimmed_range, get_sample()))
        for channel, values in enumerate(get_sample()):
            _check_extreme_values(values, channel if pixel_format.channel_count > 1 else None)
        if requested_range is None and not is_training:
            raise InputError(_format_missing_range_error(pixel_format, estimated_ranges))
        return Quantizer(level_count, ranges=estimated_ranges)
    ranges: Any = (
        requested_range
        if isinstance(requested_range[0], tuple)
        else (requested_range,) * pixel_format.channel_count
    )
    if len(ranges) != pixel_format.channel_count:
        raise InputError(
            f"value_range has {len(ranges)} ranges for images of {pixel_format}. "
            "Pass one range, or one per channel."
        )
    return Quantizer(level_count, ranges=ranges)


def _compute_quantiles(values: np.ndarray, level_count: int) -> tuple[float, ...]:
    if not len(values):
        return (0,) * (level_count - 1)
    indices = [divide_up(level * len(values), level_count) - 1 for level in range(1, level_count)]
    return tuple(values[indices].tolist())


def _compute_trimmed_range(values: np.ndarray) -> Range:
    if not len(values):
        return 0, 0
    low, high = _get_trimmed_extrema(values).tolist()
    return low, high + (values.dtype.kind != "f")


def _get_trimmed_extrema(values: np.ndarray) -> np.ndarray:
    """Return the extrema of the sorted `values` without their tails, unless those are equal."""
    trim_count = len(values) // _TRIM_DIVISOR
    extrema = values[[trim_count, -1 - trim_count]]
    return extrema if extrema[0] != extrema[1] else values[[0, -1]]


def _check_extreme_values(values: np.ndarray, channel: int | None) -> None:
    """Raise InputError if a repeated bound of the range of the sorted `values` dominates it.

    Such a value is usually an undeclared fill value, and leaves few gray levels for the texture.
    """
    if not len(values):
        return
    extrema, (low, high) = _get_trimmed_extrema(values), _compute_trimmed_range(values)
    starts, stops = values.searchsorted(extrema, "left"), values.searchsorted(extrema, "right")
    counts = stops - starts
    # The last candidate detects a fill value at each end, where one would conceal the other.
    for sides in ([0], [1], [0, 1]):
        # A rarer value is a bound only because other values, such as bright objects, exceed it.
        if counts[sides].min() <= max(1, len(values) // _TRIM_DIVISOR):
            continue
        other_values = values[~np.isin(values, extrema[sides])]
        if not len(other_values) or other_values[0] == other_values[-1]:
            continue
        other_low, other_high = _compute_trimmed_range(other_values)
        width = min((other_high - low, high - other_low)[side] for side in sides)
        if width > _MAX_RANGE_RATIO * (other_high - other_low):
            value, fraction = str(extrema[sides[0]]), counts[sides[0]] / len(values)
            raise InputError(
                f"The value {value} occurs in {100 * fraction:.3g}% of the pixels"
                f"{'' if channel is None else f' of channel {channel}'}, and widens the automatic "
                f"value range more than tenfold; most other values are from {other_low:g} to "
                f"{other_high:g}. If it is a fill value, pass --nodata {value} (in Python, a "
                "mask). Otherwise set value_range (--range, or in the recipe)."
            )


def _format_missing_range_error(
    pixel_format: PixelFormat, estimated_ranges: tuple[Range, ...]
) -> str:
    low, high = min(low for low, _ in estimated_ranges), max(high for _, high in estimated_ranges)
    if pixel_format.dtype.startswith("float"):  # precision is relative to high - low
        decimal_count = 3 - math.floor(math.log10(high - low)) if high > low else 6
        low, high = round(low, decimal_count), round(high, decimal_count)
    message = (
        f"{pixel_format.dtype} images need a value_range, so that features are comparable "
        f"between batches. The values span approximately {low} to {high}: "
        f"pass value_range=({low}, {high}) (--range {low},{high} on the command line), "
        "or 'auto' to estimate it from this input."
    )
    if "int" in pixel_format.dtype and low >= 0 and high <= BYTE_RANGE[1]:
        message += " To use the pixel values directly as 256 levels, as other tools do, pass 0,256."
    return message


def warn_if_single_level(
    quantizer: Quantizer, preprocessing: Preprocessing, batches: Iterable[TileSource]
) -> None:
    """Warn if `quantizer` maps all values of a non-constant channel to the same level.

    A small subsample almost always contains two levels, and `batches` is then not read in full.
    """
    extrema: list[Any] = []
    for tiles in batches:
        threshold_table = quantizer.get_threshold_table(
            preprocessing.get_output_format(tiles.pixel_format)
        )
        # Normalized values depend on neighboring pixels, which a subsample omits.
        subsamples = () if preprocessing.normalize else tiles.iter_subsamples()
        value_samples = chain(
            (sampling.get_valid_values(subsample, preprocessing) for subsample in subsamples),
            (sampling.compute_extrema(batch, preprocessing) for batch in [tiles]),
        )
        for values in value_samples:
            extrema = list(map(_update_extrema, extrema or [None] * len(values), values))
            single_level_channels = [
                channel
                for channel, (bounds, thresholds, min_level) in enumerate(
                    zip(extrema, *threshold_table, strict=True)
                )
                if bounds is None
                or len(set(np.maximum(thresholds.searchsorted(bounds), min_level))) == 1
            ]
            if not single_level_channels:
                return
    for channel in single_level_channels:
        if extrema[channel] is not None and extrema[channel][0] < extrema[channel][1]:
            low, high = extrema[channel]
            channel_suffix = f" of channel {channel}" if len(extrema) > 1 else ""
            emit_warning(
                f"All values{channel_suffix}, from {low:g} to {high:g}, fall into one of "
                f"{quantizer.level_count} gray levels, so no texture remains. "
                "Check their scale and value_range."
            )
            return


def _update_extrema(extrema: Any, values: np.ndarray) -> Any:
    if not len(values):
        return extrema
    low, high = values.min(), values.max()
    return (low, high) if extrema is None else (min(low, extrema[0]), max(high, extrema[1]))
