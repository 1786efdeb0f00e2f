"""Checks that the tile size and value scale of an input match those of the training images."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gputex.domains.extractor import Extractor
from gputex.errors import InputError, emit_warning
from gputex.inputs.tile_sources import TileSource
from gputex.quantization.sampling import get_valid_values

Size = tuple[int, int]

SCALE_CHECK_PIXEL_COUNT = 1_000_000
_MAX_MEDIAN_RANGE_WIDTHS = 2
_MAX_AREA_RATIO = 4
_MAX_SCALE_RATIO = 100
_MAX_UNIT_SCALE_VALUE = 16


class TileSizes(NamedTuple):
    most_common: Size
    min_area: int
    max_area: int
    is_tiled: bool
    """Whether larger images were split into tiles. If so, `gputex classify` also splits them."""
    has_area_limit: bool = True
    """False in model format 1, where a tile over `max_input_area` only causes a warning."""

    @property
    def max_input_area(self) -> int:
        return _MAX_AREA_RATIO * self.max_area

    @classmethod
    def from_counts(cls, sizes: Counter[Size], is_tiled: bool = False) -> "TileSizes":
        areas = [row_count * column_count for row_count, column_count in sizes]
        return cls(sizes.most_common(1)[0][0], min(areas), max(areas), is_tiled)

    def warn_if_different(self, sizes: Iterable[Size]) -> None:
        for row_count, column_count in sizes:
            if not (
                self.min_area / _MAX_AREA_RATIO <= row_count * column_count <= self.max_input_area
            ):
                emit_warning(
                    f"The model was trained on {self.most_common[0]} x {self.most_common[1]} "
                    f"tiles, but the input has {row_count} x {column_count} tiles. Features depend "
                    "on tile size; split the input into tiles of the training size (--tile)."
                )
                return


def get_training_range(extractor: Extractor) -> tuple[float, float] | None:
    """Return the range of the training pixels, or None if the quantizers do not record it."""
    if extractor.pixel_format.dtype == "uint8":
        return 0, 255
    bounds = [
        bound
        for quantizer in extractor.quantizers
        if not quantizer.is_per_tile
        for channel_bounds in quantizer.ranges or quantizer.thresholds or ()
        for bound in channel_bounds
    ]
    return (min(bounds), max(bounds)) if bounds and not extractor.preprocessing.normalize else None


def check_scale(extractor: Extractor, sample: Iterable[TileSource]) -> None:
    """Raise InputError if `sample` is scaled unlike the training data, such as 0-1 for 0-255.

    This compares value ranges. It is the fallback where the input shift test is inconclusive.
    """
    if extractor.pixel_format.dtype in ("uint8", "bool"):
        return
    if not (training_range := get_training_range(extractor)):
        return
    training_min, training_max = training_range
    subsamples = (subsample for tiles in sample for subsample in tiles.iter_subsamples())
    value_arrays = [
        array
        for subsample in subsamples
        for array in get_valid_values(subsample, extractor.preprocessing)
    ]
    values = np.concatenate(value_arrays).astype(np.float64)
    # The scale of a constant image is undetermined: it may be blank or saturated.
    if not len(values) or values.min() == values.max() or training_min == training_max:
        return
    input_min, input_max, margin = (
        values.min(),
        values.max(),
        _MAX_MEDIAN_RANGE_WIDTHS * (training_max - training_min),
    )
    is_median_out_of_range = not training_min - margin <= np.median(values) <= training_max + margin
    is_unit_scaled = (
        input_min >= 0
        and input_max <= 1
        and (values % 1).any()
        and training_max > _MAX_UNIT_SCALE_VALUE
    )
    range_message = f"The input values range from approximately {input_min:g} to {input_max:g}, "
    range_message += f"but the training range is {training_min:g} to {training_max:g}."
    if (
        is_median_out_of_range
        or is_unit_scaled
        or (input_min >= 0 and input_max < min(training_min, training_max / _MAX_SCALE_RATIO))
    ):
        raise InputError(f"{range_message} Scale the input like the training images.")
    if input_max - input_min < (training_max - training_min) / max(
        quantizer.level_count for quantizer in extractor.quantizers if not quantizer.is_per_tile
    ):
        emit_warning(
            f"{range_message} The input spans less than one gray level of value_range; "
            "check its scale."
        )
