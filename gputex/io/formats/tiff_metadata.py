"""The band metadata and pixel size of a TIFF, from its GDAL, GeoTIFF, OME and ImageJ tags."""

import math
import re
from collections.abc import Sequence
from html import unescape
from typing import Any
from xml.etree import ElementTree

from tifffile import PHOTOMETRIC, RESUNIT

from gputex.io.image_metadata import DEGREES, MICROMETERS, ImageMetadata, create_metadata

GDAL_METADATA_TAG, GDAL_NODATA_TAG = 42112, 42113
_PIXEL_SCALE_TAG, _TRANSFORMATION_TAG, _GEO_KEYS_TAG = 33550, 34264, 34735
_MODEL_TYPE_KEY, _LINEAR_UNIT_KEY, _PROJECTED_MODEL, _GEOGRAPHIC_MODEL = 1024, 3076, 1, 2
_METER_CODE = 9001
_UNITS_BY_EPSG_CODE = {_METER_CODE: (1.0, "m"), 9002: (0.3048, "ft"), 9003: (1200 / 3937, "ft")}
_METERS_PER_RESOLUTION_UNIT = {
    RESUNIT.INCH: 0.0254,
    RESUNIT.CENTIMETER: 1e-2,
    RESUNIT.MILLIMETER: 1e-3,
    RESUNIT.MICROMETER: 1e-6,
}
_MIN_PRINT_PIXEL_SIZE = 0.0254 / 401  # cameras and editors write defaults of 72 to 400 dpi
_METERS_PER_UNIT = {"m": 1.0, "cm": 1e-2, "mm": 1e-3, "nm": 1e-9} | dict.fromkeys(
    ("µm", "μm", "um", "micron", "microns", "\\u00B5m"), 1e-6
)
_RGB_PHOTOMETRICS = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
_APERIO_PIXEL_SIZE = re.compile(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)")


def read_page_metadata(page: Any, photometric: int, sample_indices: Sequence[int]) -> ImageMetadata:
    """Return the metadata of the samples `sample_indices` from the tags of `page`."""
    items: dict[str, dict[int, str]] = {}
    if text := page.tags.valueof(GDAL_METADATA_TAG):
        for item in ElementTree.fromstring(text).iterfind("Item[@role][@sample]"):
            value = unescape(item.text or "")  # GDAL escapes each value twice
            items.setdefault(item.attrib["role"], {})[int(item.attrib["sample"])] = value
    if photometric in _RGB_PHOTOMETRICS:
        items["colorinterp"] = {0: "red", 1: "green", 2: "blue"} | items.get("colorinterp", {})

    def list_values(role: str, default: Any) -> list[Any]:
        return [items.get(role, {}).get(index) or default for index in sample_indices]

    return create_metadata(
        list_values("description", None),
        list_values("colorinterp", None),
        list(map(float, list_values("scale", 1))),
        list(map(float, list_values("offset", 0))),
        *_read_pixel_size(page),
    )


def read_ome_metadata(file: Any) -> list[ImageMetadata]:
    """Return the channel names and pixel size of each image of the OME-TIFF `file`."""
    return [
        create_metadata(
            [channel.get("Name") for channel in pixels.iterfind("{*}Channel")],
            pixel_size=[
                float(pixels.get(f"PhysicalSize{axis}", 0))
                * _METERS_PER_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
                for axis in "YX"
            ],
        )
        for pixels in ElementTree.fromstring(file.ome_metadata).iterfind("{*}Image/{*}Pixels")
    ]


def _read_pixel_size(page: Any) -> tuple[Sequence[float], str]:
    """Return `pixel_size` and `pixel_unit`; see `ImageMetadata`."""
    if any(tag in page.tags for tag in (_PIXEL_SCALE_TAG, _TRANSFORMATION_TAG, _GEO_KEYS_TAG)):
        return _read_map_pixel_size(page)
    if match := _APERIO_PIXEL_SIZE.search(page.description):
        return [float(match[1].replace(",", ".")) * 1e-6] * 2, MICROMETERS
    sides = [1 / (resolution or math.inf) for resolution in page.resolution[::-1]]
    if (
        page.is_imagej
        and (unit := (page.parent.imagej_metadata or {}).get("unit")) in _METERS_PER_UNIT
    ):
        return [side * _METERS_PER_UNIT[unit] for side in sides], MICROMETERS
    sides = [side * _METERS_PER_RESOLUTION_UNIT.get(page.resolutionunit, 0) for side in sides]
    return sides if max(sides) < _MIN_PRINT_PIXEL_SIZE else (), MICROMETERS


def _read_map_pixel_size(page: Any) -> tuple[Sequence[float], str]:
    sides = page.tags.valueof(_PIXEL_SCALE_TAG, ())[1::-1]
    if matrix := page.tags.valueof(_TRANSFORMATION_TAG):
        sides = math.hypot(matrix[1], matrix[5]), math.hypot(matrix[0], matrix[4])
    directory = page.tags.valueof(_GEO_KEYS_TAG, ())
    keys = dict(zip(directory[4::4], directory[7::4], strict=False))
    length, unit = 0.0, DEGREES
    if keys.get(_MODEL_TYPE_KEY) == _GEOGRAPHIC_MODEL:
        length = 1.0
    elif keys.get(_MODEL_TYPE_KEY) == _PROJECTED_MODEL:
        length, unit = _UNITS_BY_EPSG_CODE.get(keys.get(_LINEAR_UNIT_KEY, _METER_CODE), (0.0, "m"))
    return [abs(side) * length for side in sides], unit
