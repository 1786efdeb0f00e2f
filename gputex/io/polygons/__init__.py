"""Polygon files as labels and masks. The submodules import Shapely, so import them lazily."""

import os
from contextlib import closing, suppress
from pathlib import Path

REJECTED_CLASS = "Rejected*"  # the asterisk marks an ignored class in QuPath
GEOJSON_SUFFIXES = ".geojson", ".json", ".geojson.gz"


def is_polygon_file(path: str | Path) -> bool:
    """Return whether `path` is a vector file. A GeoPackage may instead contain a raster."""
    name = str(path).lower()
    if name.endswith(".gpkg") and os.path.isfile(path):
        import sqlite3

        uri = f"{Path(path).absolute().as_uri()}?immutable=1"
        with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as database:
            query = "SELECT 1 FROM gpkg_contents WHERE data_type = 'features'"
            return database.execute(query).fetchone() is not None
    return name.endswith((*GEOJSON_SUFFIXES, ".shp"))
