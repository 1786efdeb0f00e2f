"""Write predictions as polygons: for QuPath in level-0 pixels, or for a GIS in map coordinates."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gputex.backends.protocols.classifiers import UNLABELED
from gputex.errors import InputError
from gputex.io.formats import has_inaccessible_georeference
from gputex.io.formats.base import wrap_read_errors
from gputex.io.formats.gdal import is_rasterio_installed
from gputex.io.polygons import REJECTED_CLASS
from gputex.io.writers import qupath, vectors
from gputex.jobs.plotting.previews import REJECTED_COLOR, create_class_colors
from gputex.jobs.reading.tile_geometry import open_first_image
from gputex.jobs.tables.coordinates import (
    COORDINATE_FIELDS,
    GeometryIndex,
    compute_points,
    get_positions,
    split_by_file,
)
from gputex.jobs.tables.row_builders import PredictionRowBuilder
from gputex.models.model import REJECTED

_CORNERS_AND_CENTER = (0, 0), (1, 0), (1, 1), (0, 1), (0.5, 0.5)


class VectorWriter:
    """Converts the rows of a journal to polygons. The constructor validates the inputs."""

    def __init__(
        self, output: Path, index: GeometryIndex, predictions: PredictionRowBuilder
    ) -> None:
        self._index, self._predictions = index, predictions
        if not is_rasterio_installed() and index.has_georeference():
            raise InputError(
                f"Writing {output} in map coordinates requires rasterio. Install gputex with the "
                "'geo' extra."
            )
        first_path, first_geometry = next(index.iter_geometries(), ("", None))
        if first_geometry is None:
            path, reason = next(iter(index.errors.items()))
            raise InputError(f"Cannot read {path}: {reason}.")
        self._crs = first_geometry.crs
        for path, geometry in index.iter_geometries():
            if geometry.georeference is None:
                _check_pixel_output(output, path, index)
            elif bool(geometry.crs) != bool(self._crs):
                raise InputError(
                    f"Cannot write {output}: only one of {first_path} and {path} has a CRS. "
                    "Assign it with gdal_edit -a_srs, or classify the files separately."
                )
        is_geojson = output.suffix.lower() == ".geojson"
        self._is_for_qupath = is_geojson and first_geometry.georeference is None
        if not self._is_for_qupath:
            vectors.check_vector_path(output)
        if is_geojson and self._crs and not self._crs.to_epsg(confidence_threshold=100):
            self._crs = self._crs.from_epsg(4326)  # GeoJSON can name a CRS, but not define one

    def write_output(self, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        runs = split_by_file(tables)
        if self._is_for_qupath:
            qupath.write_tile_objects(path, self._iter_tile_objects(runs))
            return
        fields = [*schema, *COORDINATE_FIELDS, pa.field("rejected", pa.bool_())]
        schema = pa.schema([*fields, vectors.GEOMETRY_FIELD])
        layers = (self._add_polygons(schema, *run) for run in runs)
        vectors.write_polygons(path, schema, layers, self._crs and self._crs.to_wkt())

    def _iter_tile_objects(
        self, runs: Iterable[tuple[str, pa.Table]]
    ) -> Iterator[qupath.TileObjects]:
        names = self._predictions.class_names
        classes = dict(
            enumerate(map(qupath.format_classification, names, create_class_colors(len(names))))
        )
        classes[REJECTED] = qupath.format_classification(REJECTED_CLASS, REJECTED_COLOR)
        for path, table in runs:
            corners = compute_points(
                self._index.get_geometry(path), *get_positions(table), [(0, 0), (1, 1)]
            )
            class_indices = self._predictions.find_class_indices(table)
            has_errors = "error" in table.column_names
            errors = table["error"].to_pylist() if has_errors else [None] * len(table)
            is_written = (class_indices != UNLABELED) | np.array(errors, bool)
            indices = np.flatnonzero(is_written & np.isfinite(corners).all(axis=(1, 2)))
            yield qupath.TileObjects(
                corners[indices].reshape(-1, 4),
                [
                    classes.get(class_index) or qupath.format_name(f"Unreadable: {errors[index]}")
                    for index, class_index in zip(indices, class_indices[indices], strict=True)
                ],
                {
                    field.name: table[field.name].to_numpy()[indices]
                    for field in table.schema
                    if field.type == pa.float32()
                },
            )

    def _add_polygons(self, schema: pa.Schema, path: str, table: pa.Table) -> pa.Table:
        geometry = self._index.get_geometry(path)
        points = compute_points(geometry, *get_positions(table), _CORNERS_AND_CENTER)
        if geometry and geometry.crs != self._crs:
            from rasterio.warp import transform

            is_known = np.isfinite(points[..., 0])
            points[is_known] = np.transpose(transform(geometry.crs, self._crs, *points[is_known].T))
        class_indices = self._predictions.find_class_indices(table)
        columns: dict[str, Any] = dict(zip(table.column_names, table.columns, strict=True)) | {
            "label": table["label"].take(pa.array(np.arange(len(table)), mask=class_indices < 0)),
            "x": pa.array(points[:, 4, 0], from_pandas=True),
            "y": pa.array(points[:, 4, 1], from_pandas=True),
            "rejected": class_indices == REJECTED,
            vectors.GEOMETRY_FIELD.name: vectors.encode_quadrilaterals(points[:, :4]),
        }
        return pa.table(columns, schema)


def _check_pixel_output(output: Path, path: str, index: GeometryIndex) -> None:
    """Raise `InputError` unless the pixels of `path` are the only coordinates of the job."""
    entry = index.get_entry(path)
    assert entry
    with ExitStack() as resources, wrap_read_errors(path):
        is_scene = has_inaccessible_georeference(entry)
        is_single_image = len(index.entries) == 1 and (
            open_first_image(entry, index.tiling.read_options, resources)[1] == 1
        )
    if is_scene:
        raise InputError(
            f"Cannot write {output}: the georeference of {path} can be read only from a local "
            "file. Download or extract it first."
        )
    if not is_single_image:
        raise InputError(
            f"Cannot write {output}: {path} has no georeference, so the polygons of the job's "
            "images would overlap. Classify one image per command, or write .csv or .parquet."
        )
