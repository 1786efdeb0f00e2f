"""Read the geometries and attributes of a GeoJSON, GeoPackage or Shapefile."""

import gzip
import json
import math
import os
import unicodedata
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import shapely

from gputex.io.polygons import GEOJSON_SUFFIXES, REJECTED_CLASS
from gputex.io.rasters import UnreadableFileError
from gputex.io.storage import open_file

_MAX_GEOJSON_BYTES = 512 << 20
_SHAPEFILE_SIGNATURE = (9994).to_bytes(4)
_DEFAULT_LABEL_FIELDS = "classification", "class", "label", "class_name", "classname"
_IDENTIFIER_FIELDS = "id", "fid", "objectid", "objecttype", "object_type", "islocked"
_UNLABELED_CLASSES = "Region*", REJECTED_CLASS
_QUPATH_TYPES = {
    **dict.fromkeys(("annotation", "PathAnnotationObject"), "annotation"),
    **dict.fromkeys(("tile", "cell", "detection", "tmaCore", "tma_core", "root"), "other"),
    **dict.fromkeys(("PathTileObject", "PathCellObject", "PathDetectionObject"), "other"),
    **dict.fromkeys(("TMACoreObject", "PathRootObject"), "other"),
}


class FeatureTable(NamedTuple):
    geometries: np.ndarray  # of Shapely geometries or None
    fields: dict[str, list[Any]]
    numbers: np.ndarray  # for messages: the feature ID, or the 1-based index in a GeoJSON file
    crs: str | None = None
    is_geojson: bool = False
    is_qupath: bool = False  # if true, the coordinates are level-0 pixels


def read_features(path: str, label_field: str | None) -> FeatureTable:
    """Read `path`. `label_field` selects the layer if a GeoPackage has several."""
    if path.lower().endswith(GEOJSON_SUFFIXES):
        return _read_geojson(path)
    return _read_ogr_layer(path, label_field)


def get_labels(features: FeatureTable, label_field: str | None) -> list[str]:
    """Return the class of each feature, or "" if it has none."""
    fields = features.fields
    if label_field is None:
        candidates = [name for key in _DEFAULT_LABEL_FIELDS for name in _match_field(key, fields)]
        if not (candidates or features.is_qupath):
            candidates = [name for name in fields if name.lower() not in _IDENTIFIER_FIELDS]
            candidates = candidates if len(candidates) == 1 else []
    else:
        candidates = _match_field(label_field, fields)
    if not candidates:
        problem = f"no attribute {label_field!r}" if label_field else "no default class attribute"
        remedy = f"pass --label-field with one of {', '.join(list(fields)[:30])}"
        raise UnreadableFileError(
            f"it has {problem}; {remedy if fields else 'add an attribute with the classes'}"
        )
    return list(map(_format_label, fields[candidates[0]]))


def _match_field(name: str, fields: Any) -> list[str]:
    return [name] if name in fields else [key for key in fields if key.lower() == name.lower()]


def _format_label(value: Any) -> str:
    if isinstance(value, dict):  # QuPath stores a derived class as a list of names
        value = value.get("name") or ": ".join(map(str, value.get("names") or ()))
    if isinstance(value, float):
        value = None if math.isnan(value) else int(value) if value.is_integer() else value
    if value is None or value in _UNLABELED_CLASSES:
        return ""
    return unicodedata.normalize("NFC", str(value).strip())


def _read_geojson(path: str) -> FeatureTable:
    with open_file(path) as file:
        stream = gzip.GzipFile(fileobj=file) if path.lower().endswith(".gz") else file
        content = stream.read(_MAX_GEOJSON_BYTES + 1)
    if len(content) > _MAX_GEOJSON_BYTES:
        raise UnreadableFileError(
            f"it exceeds the GeoJSON limit of {_MAX_GEOJSON_BYTES >> 20} MB; export only the "
            "annotations, or save it as GeoPackage"
        )
    document = json.loads(content)
    # QuPath can also export a plain array of features, or a single feature.
    features = document.get("features", [document]) if isinstance(document, dict) else document
    if not isinstance(features, list) or not all(
        isinstance(feature, dict) and {"geometry", "coordinates"} & feature.keys()
        for feature in features
    ):
        raise UnreadableFileError("it is not GeoJSON; export the polygons as a FeatureCollection")
    features = list(_flatten_hierarchy(features))
    properties = [feature.get("properties") or {} for feature in features]
    object_types = list(map(_get_qupath_type, features))
    # Cells and tiles lie inside the annotations, and have classes of their own.
    indices = [index for index, name in enumerate(object_types) if name != "other"]
    indices = indices or list(range(len(features)))
    _check_single_plane([features[index] for index in indices])
    names = dict.fromkeys(name for index in indices for name in properties[index])
    crs = document.get("crs") if isinstance(document, dict) else None
    return FeatureTable(
        np.array([_parse_geometry(features[index], index + 1) for index in indices], object),
        {name: [properties[index].get(name) for index in indices] for name in names},
        np.array(indices, int) + 1,
        _parse_crs(crs) if crs else None,
        is_geojson=True,
        is_qupath=any(object_types)
        or any(isinstance(row.get("classification"), dict) for row in properties),
    )


def _flatten_hierarchy(features: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield each feature, followed by the objects that a QuPath hierarchy nests in it."""
    for feature in features:
        yield feature
        yield from _flatten_hierarchy((feature.get("properties") or {}).get("childObjects") or [])


def _get_qupath_type(feature: dict[str, Any]) -> str | None:
    """Return a value of `_QUPATH_TYPES`, or None. QuPath 0.2 stores the type as the feature ID."""
    properties = feature.get("properties") or {}
    name = properties.get("objectType") or properties.get("object_type") or feature.get("id")
    return _QUPATH_TYPES.get(str(name))


def _check_single_plane(features: list[dict[str, Any]]) -> None:
    """Reject QuPath objects of several z-slices or time points. The default plane is omitted."""
    geometries = filter(None, (feature.get("geometry", feature) for feature in features))
    planes = [item.get("plane") or {} for item in geometries if isinstance(item, dict)]
    if (plane_count := len({(plane.get("z", 0), plane.get("t", 0)) for plane in planes})) > 1:
        raise UnreadableFileError(
            f"it has objects on {plane_count} z-slices or time points, expected 1; export the "
            "image and the objects of each plane to separate files"
        )


def _parse_crs(member: dict[str, Any]) -> str:
    """Return the authority and code. GDAL would also accept a path or URL, and open it."""
    name = str(member.get("properties", {}).get("name", ""))
    parts = name.upper().replace("/", ":").split(":")
    authority = next((part for part in parts if part in ("EPSG", "ESRI")), "OGC")
    if not parts[-1].isalnum() or (authority == "OGC" and not parts[-1].startswith("CRS")):
        raise UnreadableFileError(f"its CRS {name!r} has no EPSG code; save it as GeoPackage")
    return f"{authority}:{parts[-1]}"


def _parse_geometry(feature: dict[str, Any], number: int) -> Any:
    if not (geometry := feature.get("geometry", feature)):
        return None
    try:
        with np.errstate(invalid="ignore"):
            return shapely.geometry.shape(geometry)
    except Exception as error:
        raise UnreadableFileError(
            f"feature {number} has an invalid geometry ({error}); redraw or delete it"
        ) from None


def _read_ogr_layer(path: str, label_field: str | None) -> FeatureTable:
    if not find_spec("pyogrio"):
        raise UnreadableFileError(
            "pyogrio is required to read GeoPackage and Shapefile; install gputex with the 'geo' "
            "extra"
        )
    import pyogrio.raw

    path = os.path.abspath(path)
    with open(path, "rb") as file:
        if path.lower().endswith(".shp") and file.read(4) != _SHAPEFILE_SIGNATURE:
            raise UnreadableFileError("it is not a Shapefile; export the polygons again")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Measured .M. geometry|.*(winding order|closed ring)")
        layers = [name for name, kind in pyogrio.list_layers(path) if _may_contain_polygons(kind)]
        if len(layers) > 1 and label_field:
            layers = [
                name
                for name in layers
                if _match_field(label_field, list(pyogrio.read_info(path, layer=name)["fields"]))
            ] or layers
        if len(layers) != 1:
            raise UnreadableFileError(
                f"it has {len(layers)} polygon layers ({', '.join(layers) or 'only other types'}), "
                "expected 1; export one polygon layer to a separate file"
            )
        metadata, feature_ids, geometries, columns = pyogrio.raw.read(
            path, layer=layers[0], force_2d=True, return_fids=True, datetime_as_string=True
        )
    fields = {
        name: column.tolist() for name, column in zip(metadata["fields"], columns, strict=True)
    }
    crs = metadata["crs"]
    # GeoPackage has placeholder entries for a layer without a CRS.
    crs = None if crs and '["Undefined' in crs[:30] else crs
    return FeatureTable(shapely.from_wkb(geometries, on_invalid="fix"), fields, feature_ids, crs)


def _may_contain_polygons(geometry_type: str | None) -> bool:
    return geometry_type is not None and not ("Point" in geometry_type or "Line" in geometry_type)
