"""The position and size of a file's tiles, in level-0 pixels and in map coordinates."""

import math
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from gputex.io.entries import InputEntry
from gputex.io.formats import open_rasters, read_georeference
from gputex.io.formats.base import ReadOptions, WholeImageFormat
from gputex.io.formats.detection import detect_format
from gputex.io.formats.gdal import Georeference
from gputex.io.image_metadata import DEGREES
from gputex.io.masked_image import MaskedImage
from gputex.io.rasters import ArrayRaster, Raster
from gputex.jobs.reading.scene_reader import open_stack
from gputex.jobs.reading.tiling import TilingOptions

type Size = tuple[float, float]
"""A height and a width."""


class TileGeometry(NamedTuple):
    """Converts the `row` and `col` of one file. All outputs with coordinates or areas use it."""

    tile_size: Size  # in level-0 pixels; the image size if the job has no tiles
    stride: Size  # in level-0 pixels
    position_scale: Size = (1, 1)  # level-0 pixels per unit of `row` and `col`
    pixel_size: Size | None = None  # of level 0, in meters
    georeference: Georeference | None = None  # of level 0

    @property
    def cell_size(self) -> Size:
        """The size of the center of a tile, which does not overlap the centers of other tiles."""
        return min(self.tile_size[0], self.stride[0]), min(self.tile_size[1], self.stride[1])

    @property
    def crs(self) -> Any:
        """The rasterio CRS of `compute_coordinates`, or None if it is unknown."""
        if self.georeference is None:
            return None
        if _has_only_rpcs(self.georeference):
            from rasterio.crs import CRS

            return CRS.from_epsg(4326)
        return self.georeference.crs or None

    def get_pixel_area(self) -> tuple[float, str]:
        """Return the area of a level-0 pixel, and its unit: "m2", "um2" or "px"."""
        if self.pixel_size is None:
            return 1, "px"
        area = math.prod(self.pixel_size)
        return (area, "m2") if self.georeference else (area * 1e12, "um2")

    def compute_coordinates(
        self, rows: np.ndarray, columns: np.ndarray, offset: Size = (0, 0)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return x and y of the points at `offset` level-0 pixels from `rows` and `columns`.

        They are map coordinates if the file is georeferenced, and otherwise level-0 pixels.
        """
        y = rows * self.position_scale[0] + offset[0]
        x = columns * self.position_scale[1] + offset[1]
        if (georeference := self.georeference) is None:
            return x, y
        if not georeference.transform.is_identity:
            return georeference.transform @ (x, y)
        from rasterio import transform

        if _has_only_rpcs(georeference):
            heights = np.full(len(x), georeference.rpcs.height_off)
            return transform.xy(georeference.rpcs, y, x, zs=heights, offset="ul")
        return transform.xy(georeference.control_points, y, x, offset="ul")


def _has_only_rpcs(georeference: Georeference) -> bool:
    return georeference.transform.is_identity and not georeference.control_points


def create_unscaled_geometry(tiling: TilingOptions) -> TileGeometry:
    """Return the geometry of a file that has no pyramid, pixel size or georeference."""
    tile_size = tiling.tile or math.nan
    return TileGeometry((tile_size,) * 2, (tiling.stride or tile_size,) * 2)


def read_tile_geometry(
    entry: InputEntry, tiling: TilingOptions, needs_tile_size: bool = True
) -> TileGeometry:
    """Return the geometry of the first image of `entry`, as a job with `tiling` reads it.

    Without `needs_tile_size`, an untiled PNG or JPEG is not decoded, and its size is NaN.
    """
    georeference = read_georeference(entry)
    if georeference and _has_only_rpcs(georeference) and not georeference.rpcs:
        georeference = None  # GDAL reports the identity transform for a file that has none
    is_plain_image = georeference is None and isinstance(detect_format(entry), WholeImageFormat)
    if is_plain_image and (tiling.tile or not needs_tile_size):
        return create_unscaled_geometry(tiling)
    with ExitStack() as resources:
        options = tiling.read_options
        full_options = options._replace(level=0, pixel_size=None)
        full_raster = raster = open_first_image(entry, full_options, resources)[0]
        if options != full_options:
            raster = open_first_image(entry, options, resources)[0]
    scale = full_raster.shape[0] / raster.shape[0], full_raster.shape[1] / raster.shape[1]
    position_scale = scale
    if tiling.pixel_size:  # row and col are already level-0 pixels
        scale, position_scale = raster.scale, (1, 1)
    tile_size = stride = (float(full_raster.shape[0]), float(full_raster.shape[1]))
    if tiling.tile:
        tile_size, stride = (
            (side * scale[0], side * scale[1])
            for side in (tiling.tile, tiling.stride or tiling.tile)
        )
    metadata = full_raster.metadata
    pixel_size = None if metadata.pixel_unit == DEGREES else metadata.pixel_size
    if georeference and not georeference.transform.is_identity:
        pixel_size = _compute_pixel_size(georeference)
    return TileGeometry(tile_size, stride, position_scale, pixel_size, georeference)


def _compute_pixel_size(georeference: Georeference) -> Size | None:
    """Return a size with the width and area of a pixel, or None if the CRS is not projected."""
    crs, transform = georeference.crs, georeference.transform
    if not (crs and crs.is_projected) or transform.is_degenerate:
        return None
    width, unit = math.hypot(transform.a, transform.d), crs.linear_units_factor[1]
    return abs(transform.determinant) / width * unit, width * unit


def open_first_image(
    entry: InputEntry, options: ReadOptions, resources: ExitStack
) -> tuple[Raster, int]:
    """Return the first image of `entry`, and the number of its images."""
    if detect_format(entry).is_memory_mapped:
        stack = open_stack(entry, options, resources)
        return ArrayRaster(MaskedImage(stack[0], None)), len(stack)
    rasters = open_rasters(entry, options, resources)
    return rasters[0], len(rasters)
