"""The metadata that an image file declares, independent of its format."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

MICROMETERS, DEGREES = "um", "deg"
UNIT_LENGTHS = {MICROMETERS: 1e-6, "mm": 1e-3, "m": 1.0, "ft": 0.3048, DEGREES: 1.0}
"""The length of each `pixel_unit` in the unit of `pixel_size`."""
_UNSPECIFIED_COLORS = ("gray", "grey", "undefined", "palette", "alpha")


class ImageMetadata(NamedTuple):
    """The meaning of the decoded bands. It is hashable and cheap to read, unlike a `Grid`.

    Each tuple has one item per decoded band, which excludes an alpha mask, or is empty if the file
    declares nothing for any band.
    """

    band_names: tuple[str | None, ...] = ()
    """GDAL band descriptions, or OME channel names."""
    band_colors: tuple[str | None, ...] = ()
    """GDAL color interpretations such as "red" or "nir". None replaces "gray" and "undefined".

    An RGB TIFF, and a color PNG, JPEG or similar file, declare red, green and blue.
    """
    scales: tuple[float, ...] = ()
    """The physical value is ``pixel * scale + offset``. The reader does not apply this."""
    offsets: tuple[float, ...] = ()
    """Empty if and only if `scales` is empty."""
    pixel_size: tuple[float, float] | None = None
    """The height and width of a pixel, in meters, or in degrees if that is `pixel_unit`."""
    pixel_unit: str = MICROMETERS
    """The unit in which users state the pixel size: that of the CRS, if there is one."""


NO_METADATA = ImageMetadata()


class Grid(NamedTuple):
    """The size and position of an image or volume."""

    shape: tuple[int, ...]  # (row_count, column_count), preceded by slice_count for a volume
    georeference: Any = None  # a gdal.Georeference
    affine: Any = None  # of a NIfTI file: maps (column, row, slice, 1) to world coordinates


def create_metadata(
    band_names: Sequence[str | None] = (),
    band_colors: Sequence[str | None] = (),
    scales: Sequence[float] = (),
    offsets: Sequence[float] = (),
    pixel_size: Sequence[float] = (),
    pixel_unit: str = MICROMETERS,
) -> ImageMetadata:
    """Create the record from the values of a file, omitting those that are only defaults."""
    colors = [color.lower() if color else None for color in band_colors]
    colors = [None if color in _UNSPECIFIED_COLORS else color for color in colors]
    is_scaled = any(scale != 1 for scale in scales) or any(offsets)
    has_pixel_size = len(pixel_size) == 2 and all(0 < side < math.inf for side in pixel_size)
    return ImageMetadata(
        tuple(name or None for name in band_names) if any(band_names) else (),
        tuple(colors) if any(colors) else (),
        tuple(scales) if is_scaled else (),
        tuple(offsets) if is_scaled else (),
        (float(pixel_size[0]), float(pixel_size[1])) if has_pixel_size else None,
        pixel_unit if has_pixel_size else MICROMETERS,
    )
