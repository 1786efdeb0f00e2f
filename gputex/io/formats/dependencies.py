"""The files that are read together with an image file: sidecars, headers and VRT sources."""

import os
from contextlib import suppress

from gputex.errors import GputexError
from gputex.io.entries import SIDECAR_SUFFIXES
from gputex.io.formats import gdal
from gputex.io.rasters import UnreadableFileError

_SHAPEFILE_SUFFIXES = "shx", "dbf", "prj", "cpg"
_HEADER_BYTES = 1024  # GDAL identifies a VRT within this prefix


def list_dependencies(path: str) -> list[str]:
    """Return the files other than `path` that reading it opens, including nested VRT sources."""
    visited_paths, pending_paths, dependencies = {os.path.realpath(path)}, [path], []
    while pending_paths:
        for dependency in _list_direct_dependencies(pending_paths.pop()):
            if (real_path := os.path.realpath(dependency)) not in visited_paths:
                visited_paths.add(real_path)
                pending_paths.append(dependency)
                dependencies.append(dependency)
    return dependencies


def _list_direct_dependencies(path: str) -> list[str]:
    paths = [path + suffix for suffix in SIDECAR_SUFFIXES if os.path.exists(path + suffix)]
    if path.lower().endswith(".shp"):
        paths += filter(os.path.exists, (path[:-3] + suffix for suffix in _SHAPEFILE_SUFFIXES))
    # The reader reports a file that cannot be opened.
    with suppress(OSError, ValueError, GputexError, UnreadableFileError):
        if os.path.isfile(path) and _is_gdal_dataset(path):
            with gdal.open_dataset(path) as dataset:
                paths += dataset.files
    return paths


def _is_gdal_dataset(path: str) -> bool:
    if path.lower().endswith(gdal.GdalFormat.suffixes):
        return True
    with open(path, "rb") as file:
        return b"<VRTDataset" in file.read(_HEADER_BYTES)
