"""Adds a georeference to the header of an output TIFF."""

import warnings
from typing import Any

from gputex.io.formats.gdal import Georeference


def add_georeference(header: bytes, georeference: Georeference, step: int) -> bytes:
    """Return the TIFF `header` with `georeference`, for a raster subsampled by `step`.

    GDAL edits the header in memory, because rasterio does not raise an error if a write fails
    while it closes a file.
    """
    import rasterio

    with rasterio.Env(GDAL_PAM_ENABLED=False), rasterio.MemoryFile() as file:
        file.write(header)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            dataset = rasterio.open(file.name, "r+")
        with dataset:
            _set_georeference(dataset, georeference, step)
        return bytes(file.getbuffer())


def _set_georeference(dataset: Any, georeference: Georeference, step: int) -> None:
    """Center each pixel of `dataset` on the input pixel that it represents."""
    from rasterio import Affine
    from rasterio.control import GroundControlPoint
    from rasterio.crs import CRS
    from rasterio.rpc import RPC

    shift = step // 2 + (1 - step) / 2
    if georeference.control_points:
        points = [
            GroundControlPoint(
                (point.row - shift) / step,
                (point.col - shift) / step,
                point.x,
                point.y,
                point.z,
            )
            for point in georeference.control_points
        ]
        dataset.gcps = points, georeference.crs or CRS()
    elif georeference.crs:
        dataset.crs = georeference.crs
    if not georeference.transform.is_identity or (
        georeference.crs and not georeference.control_points
    ):
        dataset.transform = (
            georeference.transform @ Affine.translation(shift, shift) @ Affine.scale(step)
        )
    if georeference.rpcs:
        rpc_fields = georeference.rpcs.to_dict()
        for axis in ("line", "samp"):
            rpc_fields[f"{axis}_off"] = (rpc_fields[f"{axis}_off"] - step // 2) / step
            rpc_fields[f"{axis}_scale"] /= step
        dataset.rpcs = RPC(**rpc_fields)
