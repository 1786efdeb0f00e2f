"""Convert the coordinates of features to the level-0 pixels of an image."""

from typing import Any

import numpy as np
import shapely

from gputex.io.polygons.files import FeatureTable
from gputex.io.rasters import UnreadableFileError


def has_map_coordinates(features: FeatureTable, georeference: Any) -> bool:
    """Return whether `features` must go through `georeference`, which may be None."""
    has_transform = bool(georeference) and not georeference.transform.is_identity
    if features.crs and not has_transform:
        raise UnreadableFileError(
            f"it has the CRS {features.crs[:40]}, but the image has no affine georeference; warp "
            "the image with rio warp, or save the polygons in pixel coordinates without a CRS"
        )
    return has_transform and bool(features.crs or not features.is_qupath)


def convert_to_pixels(features: FeatureTable, georeference: Any) -> np.ndarray:
    """Return the geometries with x as the column and y as the row; (0, 0) is a pixel's corner."""
    geometries = features.geometries
    points = shapely.get_coordinates(geometries)
    if not len(points):
        return geometries
    if not has_map_coordinates(features, georeference):
        # QGIS displays an image without a georeference below the x axis.
        is_flipped = not features.is_qupath and points[:, 1].max() < -points[:, 1].min() / 10
        return shapely.transform(geometries, lambda xy: xy * (1, -1 if is_flipped else 1))
    crs = features.crs
    if crs is None and features.is_geojson and (abs(points) <= (360, 90)).all():
        crs = "OGC:CRS84"  # RFC 7946; other coordinates can only be in the CRS of the image

    def convert_points(points: np.ndarray) -> np.ndarray:
        x, y = points.T
        if crs and georeference.crs:
            x, y = _reproject_points(x, y, crs, georeference.crs)
        return np.column_stack(~georeference.transform @ (x, y))

    with np.errstate(invalid="ignore"):
        return shapely.transform(geometries, convert_points)


def _reproject_points(x: np.ndarray, y: np.ndarray, source_crs: str, target_crs: Any) -> np.ndarray:
    import rasterio.warp

    try:
        with rasterio.Env():
            return np.array(rasterio.warp.transform(source_crs, target_crs, x, y))
    except Exception as error:
        raise UnreadableFileError(
            f"its coordinates cannot be transformed from {source_crs[:40]} to the CRS of the image "
            f"({error}); assign the correct CRS, or clip the polygons to the image"
        ) from None
