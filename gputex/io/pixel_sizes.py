"""Compare pixel sizes, and select the pyramid level and scale that yield a target size."""

import math
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from gputex.errors import InputError
from gputex.io.image_metadata import DEGREES, UNIT_LENGTHS, ImageMetadata
from gputex.io.rasters import UnreadableFileError

_MAX_EQUAL_RATIO = 1.1 + 1e-9
_MAX_UPSAMPLING = 2 * _MAX_EQUAL_RATIO
_MAX_DOWNSAMPLING = 1024
_INTEGER_SCALE_TOLERANCE = 0.03  # an integer scale is faster, and keeps TIFF tiles aligned
_MAX_SCALE_DENOMINATOR = 32
_MAX_ASPECT_ERROR = 0.02
_SIZE_PATTERN = re.compile(r"(.*?)\s*(um|mm|m|ft|deg)?")


class TargetSize(NamedTuple):
    """The pixel size to which files are resampled."""

    height: float
    width: float
    unit: str | None = None  # a key of UNIT_LENGTHS; None is the `pixel_unit` of each file
    allows_coarser: bool = False  # if true, a file that is too coarse is read without resampling

    @classmethod
    def from_metadata(cls, metadata: ImageMetadata | None) -> "TargetSize | None":
        if not (metadata and metadata.pixel_size):
            return None
        height, width = (side / UNIT_LENGTHS[metadata.pixel_unit] for side in metadata.pixel_size)
        return cls(height, width, metadata.pixel_unit)

    def apply_to(self, metadata: ImageMetadata) -> ImageMetadata:
        """Return `metadata` with this pixel size."""
        unit = self.unit or metadata.pixel_unit
        pixel_size = self.height * UNIT_LENGTHS[unit], self.width * UNIT_LENGTHS[unit]
        return metadata._replace(pixel_size=pixel_size, pixel_unit=unit)


def parse_pixel_size(value: str | float | None, name: str = "--pixel-size") -> TargetSize | None:
    """Parse a number with an optional unit, such as 0.5 or "10m"."""
    if value is None:
        return None
    match = _SIZE_PATTERN.fullmatch(re.sub("[µμ]", "u", str(value)).strip())
    try:
        size = float(match[1]) if match else math.nan
    except ValueError:
        size = math.nan
    if not (match and 1e-12 < size < 1e12):
        raise InputError(
            f"{name} must be a positive number with an optional unit ({', '.join(UNIT_LENGTHS)}), "
            f"such as 0.5 or 10m, got {value!r}."
        )
    return TargetSize(size, size, match[2])


def format_pixel_size(metadata: ImageMetadata) -> str:
    size = TargetSize.from_metadata(metadata)
    assert size
    sides = dict.fromkeys(f"{side:.4g}" for side in size[:2])
    return f"{' x '.join(sides)} {size.unit}"


def compute_size_ratios(actual: ImageMetadata, expected: ImageMetadata) -> list[float] | None:
    """Return `expected` / `actual` per axis, or None if the pixel sizes are not comparable."""
    if not (actual.pixel_size and expected.pixel_size):
        return None
    if (actual.pixel_unit == DEGREES) != (expected.pixel_unit == DEGREES):
        return None
    return [new / old for new, old in zip(expected.pixel_size, actual.pixel_size, strict=True)]


def are_ratios_near_one(ratios: Iterable[float]) -> bool:
    return all(1 / _MAX_EQUAL_RATIO <= ratio <= _MAX_EQUAL_RATIO for ratio in ratios)


def find_median_size(all_metadata: Iterable[ImageMetadata]) -> TargetSize | None:
    """Return the upper median by area. Sizes in degrees count only if they are the majority."""
    declared = [metadata for metadata in all_metadata if metadata.pixel_size]
    angular = [metadata for metadata in declared if metadata.pixel_unit == DEGREES]
    linear = [metadata for metadata in declared if metadata.pixel_unit != DEGREES]
    candidates = max(linear, angular, key=len)
    candidates.sort(key=lambda metadata: math.prod(metadata.pixel_size or ()))
    return TargetSize.from_metadata(candidates[len(candidates) // 2]) if candidates else None


def compute_level_scale(full_shape: Sequence[int], shape: Sequence[int]) -> tuple[float, float]:
    """Return the level-0 pixels per pixel of a pyramid level of `shape`, for rows and columns.

    Writers round the size of a level, so an integer factor is preferred if it explains `shape`.
    """
    ratios = full_shape[0] / shape[0], full_shape[1] / shape[1]
    factor = max(1, round(ratios[shape[1] > shape[0]]))
    is_integer = all(abs(full_shape[axis] / factor - shape[axis]) < 1 for axis in (0, 1))
    return (factor, factor) if is_integer else ratios


def select_level(
    level_shapes: Sequence[tuple[int, int]], metadata: ImageMetadata, target: TargetSize
) -> int:
    """Return the coarsest level that is not coarser than `target`. `metadata` is of level 0."""
    ratios = compute_size_ratios(metadata, target.apply_to(metadata))
    selected_level = 0
    for level, shape in enumerate(level_shapes if ratios else ()):
        row_scale, column_scale = compute_level_scale(level_shapes[0], shape)
        has_same_extent = abs(row_scale / column_scale - 1) <= _MAX_ASPECT_ERROR
        if has_same_extent and max(row_scale, column_scale) <= min(ratios or ()) * _MAX_EQUAL_RATIO:
            selected_level = level
    return selected_level


def select_scale(metadata: ImageMetadata, target: TargetSize) -> tuple[Fraction, Fraction]:
    """Return the source pixels per resampled pixel, for rows and columns."""
    expected = target.apply_to(metadata)
    ratios = compute_size_ratios(metadata, expected)
    if not ratios or are_ratios_near_one(ratios):
        return Fraction(1), Fraction(1)
    is_too_coarse = min(ratios) * _MAX_UPSAMPLING < 1
    if is_too_coarse or max(ratios) > _MAX_DOWNSAMPLING:
        if target.allows_coarser:
            return Fraction(1), Fraction(1)
        relation = "twice" if is_too_coarse else f"{_MAX_DOWNSAMPLING} times smaller than"
        raise UnreadableFileError(
            f"its pixel size is {format_pixel_size(metadata)}, which is over {relation} the "
            f"working size of {format_pixel_size(expected)}; train with --pixel-size "
            f"{format_pixel_size(metadata).split(' x ')[-1].replace(' ', '')}, or pass "
            "--allow-shift to apply a model to the file as it is"
        )
    return _round_scale(ratios[0]), _round_scale(ratios[1])


def _round_scale(ratio: float) -> Fraction:
    if abs(round(ratio) / ratio - 1) <= _INTEGER_SCALE_TOLERANCE:
        return Fraction(round(ratio))
    return Fraction(ratio).limit_denominator(_MAX_SCALE_DENOMINATOR)
