"""Add map coordinates and areas to the rows of a journal, which stores only pixel positions."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from gputex.errors import emit_warning
from gputex.io.entries import EntryList, InputEntry, escape_file_name
from gputex.io.formats import is_georeferenced
from gputex.io.formats.base import format_read_error
from gputex.io.writers.tables import create_array, write_table
from gputex.jobs.reading.tile_geometry import TileGeometry, read_tile_geometry
from gputex.jobs.reading.tiling import TilingOptions

_MAX_PROBED_FILES = 256
_MAX_ROWS = 1 << 14  # converted at a time
COORDINATE_FIELDS = pa.field("x", pa.float64()), pa.field("y", pa.float64())


class GeometryIndex:
    """The `TileGeometry` of each value of the `path` column, read on first use."""

    def __init__(
        self, entries: EntryList, tiling: TilingOptions, needs_tile_size: bool = True
    ) -> None:
        self.entries, self.tiling, self._needs_tile_size = entries, tiling, needs_tile_size
        self._geometries: dict[str, TileGeometry | None] = {}
        self.errors: dict[str, str] = {}  # by path

    @cached_property
    def _indices_by_path(self) -> dict[str, int]:
        return {escape_file_name(name): index for index, name in enumerate(self.entries.names)}

    def get_entry(self, path: str) -> InputEntry | None:
        """Return the entry of `path`, or None for a container whose rows are the entries."""
        index = self._indices_by_path.get(path)
        return None if index is None else self.entries[index]

    def get_geometry(self, path: str) -> TileGeometry | None:
        """Return the geometry of `path`, or None if it cannot be read."""
        if path not in self._geometries:
            self._geometries[path] = None
            try:
                if entry := self.get_entry(path):
                    self._geometries[path] = read_tile_geometry(
                        entry, self.tiling, self._needs_tile_size
                    )
            except Exception as error:
                self.errors[path] = format_read_error(error)
        return self._geometries[path]

    def iter_geometries(self) -> Iterator[tuple[str, TileGeometry]]:
        """Yield the path and geometry of each readable file."""
        for path in self._indices_by_path:
            if geometry := self.get_geometry(path):
                yield path, geometry

    def has_georeference(self) -> bool:
        """Return whether any of up to `_MAX_PROBED_FILES` evenly spaced files is georeferenced."""
        file_count = len(self.entries)
        indices = np.linspace(0, file_count - 1, min(file_count, _MAX_PROBED_FILES)).round()
        return any(_is_georeferenced(self.entries[int(index)]) for index in indices)


def _is_georeferenced(entry: InputEntry) -> bool:
    try:
        return is_georeferenced(entry)
    except Exception:  # the file has an error row
        return False


def split_by_file(tables: Iterable[pa.Table]) -> Iterator[tuple[str, pa.Table]]:
    """Yield runs of up to `_MAX_ROWS` rows that have the same `path`."""
    for table in tables:
        runs, start = compute.run_end_encode(table["path"].combine_chunks()), 0
        for path, end in zip(runs.values.to_pylist(), runs.run_ends.to_pylist(), strict=True):
            for offset in range(start, end, _MAX_ROWS):
                yield path, table.slice(offset, min(_MAX_ROWS, end - offset))
            start = end


def get_positions(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Return the top-left pixels of the tiles. They are NaN in the error row of a whole file."""
    if "row" in table.column_names:
        return table["row"].to_numpy(), table["col"].to_numpy()
    return np.zeros(len(table)), np.zeros(len(table))


def compute_points(
    geometry: TileGeometry | None, rows: np.ndarray, columns: np.ndarray, fractions: Any
) -> np.ndarray:
    """Return (tile_count, point_count, 2) x and y at `fractions` of each tile's height and width.

    They are NaN if `geometry` or the position is unknown.
    """
    points = np.full((len(rows), len(fractions), 2), np.nan)
    if geometry and (is_known := np.isfinite(rows)).any():
        for index, (top, left) in enumerate(np.multiply(fractions, geometry.tile_size)):
            x, y = geometry.compute_coordinates(rows[is_known], columns[is_known], (top, left))
            points[is_known, index] = np.c_[x, y]
    return points


def write_table_with_coordinates(
    index: GeometryIndex, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]
) -> None:
    """Write the table, with the columns that `index` adds to tiles or to object centroids."""
    has_objects = "centroid_col" in schema.names
    fields = []
    if has_objects and "centroid_slice" in schema.names:
        return write_table(path, schema, tables)
    if has_objects:
        fields += [pa.field("area", pa.float64()), pa.field("area_unit", pa.string())]
    if (has_objects or index.tiling.tile) and index.has_georeference():
        scenes = [item for _, item in index.iter_geometries() if item.georeference]
        fields += COORDINATE_FIELDS
        if any(scene.crs != scenes[0].crs for scene in scenes):
            fields.append(pa.field("crs", pa.string()))
    elif not fields:
        return write_table(path, schema, tables)
    column_index = schema.names.index("centroid_col" if has_objects else "col") + 1
    unlocated_paths = []

    def add_columns(file_path: str, table: pa.Table) -> pa.Table:
        geometry = index.get_geometry(file_path)
        if file_path in index.errors and table.column(column_index - 1).null_count < len(table):
            unlocated_paths.append(file_path)
        columns = _compute_columns(geometry, table, [field.name for field in fields])
        for field in reversed(fields):
            values = columns.get(field.name)
            array = pa.nulls(len(table), field.type) if values is None else values
            table = table.add_column(column_index, field, create_array(array, field.type))
        return table

    for field in reversed(fields):
        schema = schema.insert(column_index, field)
    write_table(path, schema, (add_columns(*run) for run in split_by_file(tables)))
    if unlocated_paths:
        emit_warning(
            f"The rows of {unlocated_paths[0]} have no map coordinates or areas: "
            f"{index.errors[unlocated_paths[0]]}."
        )


def _compute_columns(
    geometry: TileGeometry | None, table: pa.Table, names: list[str]
) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    if geometry is None:
        return columns
    if has_objects := "area" in names:
        pixel_area, unit = geometry.get_pixel_area()
        pixel_area *= geometry.position_scale[0] * geometry.position_scale[1]
        columns = {
            "area": table["pixels"].to_numpy() * pixel_area,
            "area_unit": [unit] * len(table),
        }
    if geometry.georeference:
        if has_objects:  # a centroid is a pixel index, whose pixel center is half a pixel further
            positions = [table[f"centroid_{axis}"].to_numpy() + 0.5 for axis in ("row", "col")]
            centers = compute_points(geometry, positions[0], positions[1], [(0, 0)])
        else:
            centers = compute_points(geometry, *get_positions(table), [(0.5, 0.5)])
        columns |= {"x": centers[:, 0, 0], "y": centers[:, 0, 1]}
        if "crs" in names and geometry.crs:
            columns["crs"] = [geometry.crs.to_string()] * len(table)
    return columns
