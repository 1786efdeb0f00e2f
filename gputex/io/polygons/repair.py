"""Repair polygons where their meaning is clear, and otherwise name them in an error."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely

from gputex.errors import emit_warning
from gputex.io.polygons.files import get_labels, read_features
from gputex.io.polygons.projection import convert_to_pixels, has_map_coordinates
from gputex.io.rasters import UnreadableFileError

_MAX_BORDER_OVERLAP = 0.1  # of the smaller polygon's area
_MAX_LISTED_FEATURES = 5


class Polygons(NamedTuple):
    """Valid, non-empty multi-polygons in level-0 pixels, clipped to the image."""

    geometries: np.ndarray
    labels: np.ndarray  # of str; all "" for a mask
    numbers: np.ndarray  # see FeatureTable
    repairs: list[str]

    def emit_warnings(self, path: Any) -> None:
        for repair in self.repairs:
            emit_warning(f"{path}: {repair}.")


def load_polygons(
    path: str,
    shape: Sequence[int],
    georeference: Any,
    label_field: str | None = None,
    is_mask: bool = False,
) -> Polygons:
    """Read the polygons of `path` for an image whose level 0 has `shape`."""
    features = read_features(path, label_field)
    if not len(features.geometries):
        raise UnreadableFileError("it contains no features; export the polygons again")
    numbers, repairs = features.numbers, []
    labels = np.array([""] * len(numbers) if is_mask else get_labels(features, label_field))

    def record_repair(is_affected: np.ndarray, action: str) -> None:
        if is_affected.any():
            repairs.append(f"{action}: {_format_features(numbers[is_affected])}")

    is_selected = (labels != "") | is_mask
    record_repair(~is_selected, "skipped features without a class")
    geometries = np.where(is_selected, convert_to_pixels(features, georeference), np.array(None))
    points, indices = shapely.get_coordinates(geometries, return_index=True)
    if len(invalid_indices := np.unique(indices[~(abs(points) < 1e15).all(axis=1)])):
        raise UnreadableFileError(
            f"{_format_features(numbers[invalid_indices])}: a coordinate is not finite in the "
            "image's CRS; check the CRS, or delete the feature"
        )
    was_valid = shapely.is_valid(geometries)
    geometries = _extract_polygons(
        shapely.make_valid(geometries, method="structure", keep_collapsed=False)
    )
    has_area = shapely.area(geometries) > 0
    record_repair(is_selected & ~has_area, "skipped points, lines and empty polygons")
    if not has_area.any():
        raise UnreadableFileError(
            f"it contains no polygon with an area{'' if is_mask else ' and a class'}; add one"
        )
    left, top, right, bottom = shapely.total_bounds(geometries)
    geometries = _extract_polygons(
        shapely.intersection(geometries, shapely.box(0, 0, *shape[::-1]))
    )
    is_inside = shapely.area(geometries) > 0
    is_outside = has_area & ~is_inside
    # A map layer often exceeds a scene, but pixel coordinates belong to one image.
    is_map_layer = has_map_coordinates(features, georeference)
    if not is_inside.any() or (is_outside.any() and not is_map_layer):
        raise UnreadableFileError(
            f"it has polygons outside the image ({_format_features(numbers[is_outside])}): the "
            f"polygons span columns {left:.0f} to {right:.0f} and rows {top:.0f} to {bottom:.0f}, "
            f"but the image has {shape[1]} columns and {shape[0]} rows; check that they belong to "
            f"this image and {'have the correct CRS' if is_map_layer else 'are in level-0 pixels'}"
        )
    if not is_map_layer and shapely.area(geometries[is_inside]).sum() < 1:
        raise UnreadableFileError(
            "its polygons cover less than one pixel, so they may be in degrees; use an image with "
            "a georeference, or save the polygons in level-0 pixels"
        )
    record_repair(is_outside, "skipped polygons outside the image")
    record_repair(is_inside & ~was_valid, "repaired self-intersecting polygons")
    polygons = Polygons(geometries[is_inside], labels[is_inside], numbers[is_inside], repairs)
    return polygons if is_mask else _resolve_overlaps(polygons)


def _extract_polygons(geometries: np.ndarray) -> np.ndarray:
    """Return the polygonal parts of each geometry as a multi-polygon, or None if it has none."""
    parts, indices = shapely.get_parts(geometries, return_index=True)
    parts, part_indices = shapely.get_parts(parts, return_index=True)  # of a collection's members
    is_polygon = shapely.area(parts) > 0
    result = np.full(len(geometries), None)
    if is_polygon.any():
        shapely.multipolygons(
            parts[is_polygon], indices=indices[part_indices][is_polygon], out=result
        )
    # The members of a collection may overlap.
    is_collection = shapely.get_type_id(geometries) == shapely.GeometryType.GEOMETRYCOLLECTION
    result[is_collection] = shapely.make_valid(result[is_collection], method="structure")
    return result


def _resolve_overlaps(polygons: Polygons) -> Polygons:
    """Subtract nested polygons from those around them, and shared borders from both."""
    geometries, labels, numbers, repairs = polygons
    areas, result = shapely.area(geometries), geometries.copy()
    pairs = shapely.STRtree(geometries).query(geometries, "intersects")
    pairs = pairs[:, (pairs[0] < pairs[1]) & (labels[pairs[0]] != labels[pairs[1]])]
    smaller, larger = np.where(areas[pairs[0]] <= areas[pairs[1]], pairs, pairs[::-1])
    overlaps = shapely.area(shapely.intersection(geometries[smaller], geometries[larger]))
    is_border = overlaps <= _MAX_BORDER_OVERLAP * areas[smaller]
    is_nested = (overlaps >= (1 - _MAX_BORDER_OVERLAP) * areas[smaller]) & (
        overlaps < (1 - _MAX_BORDER_OVERLAP) * areas[larger]
    )
    if len(conflicts := np.flatnonzero(~(is_border | is_nested))):
        descriptions = [
            " and ".join(
                f"feature {numbers[index]} ({labels[index]})" for index in pairs[:, conflict]
            )
            + f" by {overlaps[conflict] / areas[smaller[conflict]]:.0%}"
            for conflict in conflicts[:_MAX_LISTED_FEATURES]
        ]
        raise UnreadableFileError(
            f"polygons of different classes overlap: {', '.join(descriptions)} "
            f"({len(conflicts):,} in total); subtract one from the other, or delete one"
        )
    for pair in np.flatnonzero(overlaps):
        result[larger[pair]] = result[larger[pair]].difference(geometries[smaller[pair]])
        if is_border[pair]:
            result[smaller[pair]] = result[smaller[pair]].difference(geometries[larger[pair]])
    for is_affected, action in [
        (is_nested, "subtracted nested polygons from the polygons around them"),
        (is_border & (overlaps >= 1), "excluded small overlaps between classes"),
    ]:
        if len(indices := np.unique(smaller[is_affected])):
            repairs.append(f"{action}: {_format_features(numbers[indices])}")
    has_area = shapely.area(result) > 0
    return Polygons(result[has_area], labels[has_area], numbers[has_area], repairs)


def _format_features(numbers: np.ndarray) -> str:
    text = ", ".join(map(str, numbers[:_MAX_LISTED_FEATURES]))
    if len(numbers) > _MAX_LISTED_FEATURES:
        text += f" and {len(numbers) - _MAX_LISTED_FEATURES:,} more"
    return f"feature{'s' * (len(numbers) > 1)} {text}"
