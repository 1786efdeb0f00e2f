"""A raster of polygons, which rasterizes only the block that is read."""

import math

import numpy as np
import shapely

from gputex.io.blocks import Block
from gputex.io.masked_image import MaskedImage
from gputex.io.rasters import Raster


class PolygonRaster(Raster):
    """A pixel has the value of the polygons that contain its center, or else 0.

    This is GDAL's default rule. OpenCV's `fillPoly` also fills the boundary pixels, and rasterio is
    optional. A pixel in polygons with different values is 0.
    """

    def __init__(
        self,
        geometries: np.ndarray,
        values: np.ndarray,
        shape: tuple[int, int],
        scale: tuple[float, float] = (1, 1),
    ) -> None:
        """`geometries` are in level-0 pixels, and `values` are positive. See `Raster.scale`."""
        self.shape, self._dtype = shape, np.min_scalar_type(values.max())
        self.nbytes = math.prod(shape) * self._dtype.itemsize
        distinct_values = np.unique(values)
        unions = [shapely.union_all(geometries[values == value]) for value in distinct_values]
        parts, value_indices = shapely.get_parts(unions, return_index=True)
        rings, part_indices = shapely.get_rings(shapely.orient_polygons(parts), return_index=True)
        points, ring_indices = shapely.get_coordinates(rings, return_index=True)
        points = points / scale[::-1] - 0.5  # pixel centers are now at integers
        point_rows = np.floor(points[:, 1]).astype(np.int64) + 1
        starts = np.flatnonzero((np.diff(ring_indices) == 0) & (np.diff(point_rows) != 0))
        # With oriented rings, a row enters a polygon at each edge whose y decreases.
        is_entry = point_rows[starts + 1] < point_rows[starts]
        upper, lower = starts + is_entry, starts + ~is_entry
        self._signs = np.where(is_entry, 1, -1)
        self._values = distinct_values[value_indices[part_indices[ring_indices[starts]]]]
        self._origins = points[upper]
        self._slopes = np.divide(*(points[lower] - points[upper]).T)
        self._row_ranges = point_rows[upper], point_rows[lower]

    def read(self, block: Block) -> MaskedImage:
        row_count, column_count = block.shape
        tops, bottoms = self._row_ranges
        edges = np.flatnonzero((tops < block.bottom) & (bottoms > block.top))
        first_rows = np.maximum(tops[edges], block.top)
        counts = np.minimum(bottoms[edges], block.bottom) - first_rows
        rows = np.arange(counts.sum()) + np.repeat(first_rows - counts.cumsum() + counts, counts)
        edges = np.repeat(edges, counts)
        x = self._origins[edges, 0] + (rows - self._origins[edges, 1]) * self._slopes[edges]
        columns = (np.floor(x) + 1 - block.left).clip(0, column_count).astype(np.int64)
        # The crossings divide the flattened block into runs of equal values.
        offsets = (rows - block.top) * column_count + columns
        order = np.argsort(offsets)
        signs, values = self._signs[edges[order]], self._values[edges[order]]
        run_values = np.where(signs.cumsum() == 1, (signs * values).cumsum(), 0)
        run_lengths = np.diff(offsets[order], prepend=0, append=row_count * column_count)
        pixels = np.repeat(np.append(0, run_values).astype(self._dtype), run_lengths)
        return MaskedImage(pixels.reshape(row_count, column_count, 1), None)
