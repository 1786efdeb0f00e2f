"""Writes tables with one quadrilateral per row as GeoPackage or GeoJSON, through GDAL."""

import os
import warnings
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa

from gputex.errors import InputError

DRIVERS_BY_SUFFIX = {".gpkg": "GPKG", ".geojson": "GeoJSON"}
GEOMETRY_FIELD = pa.field("geometry", pa.binary())
_LAYER_NAME = "tiles"
_MAX_INDEX_BYTES = 256 << 20  # GDAL builds the rest of the spatial index on disk
_WKB_POLYGON = np.dtype([("byte_order", "u1"), ("header", "<u4", 3), ("points", "<f8", (5, 2))])
_WKB_HEADER = 3, 1, 5  # the type code of a polygon, its ring count, and the ring's point count


def check_vector_path(path: Path) -> None:
    if not find_spec("pyogrio"):
        raise InputError(f"Writing {path} requires pyogrio. Install gputex with the 'geo' extra.")
    # SQLite would apply the log of the old file to the new one.
    if os.path.exists(log_path := f"{os.path.realpath(path)}-wal"):
        raise InputError(
            f"{path} is open in another program, or was not closed: {log_path} exists. Remove its "
            "layers from QGIS, or choose another output path."
        )


def encode_quadrilaterals(corners: np.ndarray) -> pa.Array:
    """Convert (count, 4, 2) `corners` to well-known binary. A polygon with a NaN is null."""
    polygons = np.empty(len(corners), _WKB_POLYGON)
    polygons["byte_order"], polygons["header"] = 1, _WKB_HEADER
    polygons["points"] = corners[:, [0, 1, 2, 3, 0]]
    validity = np.packbits(np.isfinite(corners).all(axis=(1, 2)), bitorder="little")
    offsets = np.arange(len(corners) + 1, dtype=np.int32) * _WKB_POLYGON.itemsize
    buffers = [pa.py_buffer(array) for array in (validity, offsets, polygons.view(np.uint8))]
    return pa.Array.from_buffers(pa.binary(), len(corners), buffers)


def write_polygons(
    path: Path, schema: pa.Schema, tables: Iterable[pa.Table], crs: str | None
) -> None:
    """Stream `tables`, which have `GEOMETRY_FIELD`, to `path`. The caller renames it atomically."""
    import pyogrio

    errors: list[BaseException] = []

    def iter_batches() -> Iterator[pa.RecordBatch]:
        try:
            for table in tables:
                yield from table.to_batches()
        except (Exception, KeyboardInterrupt) as error:  # GDAL's stream would discard its type
            errors.append(error)

    path.unlink(missing_ok=True)  # GDAL would add a layer to an existing GeoPackage
    pyogrio.set_gdal_config_options({"OGR_GPKG_MAX_RAM_USAGE_RTREE": _MAX_INDEX_BYTES})
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'crs' was not provided")
            pyogrio.write_arrow(
                pa.RecordBatchReader.from_batches(schema, iter_batches()),
                path,
                layer=_LAYER_NAME,
                driver=DRIVERS_BY_SUFFIX[path.suffix.lower()],
                geometry_name=GEOMETRY_FIELD.name,
                geometry_type="Polygon",
                crs=crs,
            )
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise OSError(f"GDAL cannot write the polygons: {error}") from None
    if errors:
        raise errors[0]
    with path.open("r+b") as file:
        os.fsync(file.fileno())
