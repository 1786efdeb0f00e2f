"""Sample window centers inside the polygons of a slide or scene."""

import math

import numpy as np
import shapely

from gputex.arithmetic import divide_up
from gputex.errors import InputError, emit_warning
from gputex.io.formats.base import wrap_read_errors
from gputex.io.polygons.raster import PolygonRaster
from gputex.io.polygons.repair import load_polygons
from gputex.jobs.reading.scene_reader import SceneReader
from gputex.models.scene_samples import WindowCenters, sample_centers

_MAX_LABEL_PIXELS = 1 << 28  # a larger scene has its centers on a coarser grid
_MIN_STEPS_PER_WINDOW = 8


def sample_polygons(
    scene: SceneReader, path: str, label_field: str | None, window: int, sample_count: int
) -> tuple[WindowCenters, np.ndarray]:
    """Return up to `sample_count` centers per class, and the name of the polygon of each."""
    with wrap_read_errors(path):
        polygons = load_polygons(path, scene.grid.shape, scene.georeference, label_field)
    polygons.emit_warnings(path)
    classes, class_indices = np.unique(polygons.labels, return_inverse=True)
    step = math.ceil(math.sqrt(math.prod(scene.shape) / _MAX_LABEL_PIXELS))
    step = max(1, min(step, window // _MIN_STEPS_PER_WINDOW))
    shape, scale = (scene.shape[0] // step, scene.shape[1] // step), scene.raster.scale
    raster = PolygonRaster(
        polygons.geometries, class_indices + 1, shape, (scale[0] * step, scale[1] * step)
    )
    # On a coarser grid, only the sampled windows are decoded; invalid ones are excluded later.
    read_scene = scene.read if step == 1 else None
    grid_window = window if step == 1 else 2 * divide_up(window, 2 * step) + 3
    centers = sample_centers(shape, read_scene, raster.read, grid_window, sample_count, 0)
    if missing_indices := sorted(set(range(len(classes))) - set(centers.labels - 1)):
        message = f"{path}: no polygon of class {str(classes[missing_indices[0]])!r} contains a "
        message += f"valid pixel of {scene.path}. Check their size, the mask and the nodata value."
        if not len(centers.labels):
            raise InputError(message)
        emit_warning(message)
    points = shapely.points(((centers.coordinates + 0.5) * step * scale)[:, ::-1])
    # Of overlapping polygons of one class, the first gets the window.
    point_indices, indices = shapely.STRtree(polygons.geometries).query(points, "dwithin", 1e-6)
    polygon_indices = np.full(len(points), len(polygons.numbers) - 1)
    np.minimum.at(polygon_indices, point_indices, indices)
    numbers = polygons.numbers[polygon_indices]
    if len(narrow_numbers := np.unique(numbers[~centers.is_inside])):
        emit_warning(
            f"{path}: {len(narrow_numbers):,} polygons, such as feature {narrow_numbers[0]}, are "
            f"too narrow for a window of {window} pixels, so {(~centers.is_inside).mean():.1%} of "
            "the windows extend beyond their polygon. Reduce --tile to avoid that."
        )
    centers = centers._replace(
        coordinates=centers.coordinates * step + step // 2, labels=classes[centers.labels - 1]
    )
    return centers, np.array([f"feature {number}" for number in numbers])
