"""The masks, georeferences and band metadata that GDAL stores next to an image file."""

import os
from xml.etree import ElementTree

from gputex.io.blocks import Block
from gputex.io.entries import MASK_SIDECAR_SUFFIX, METADATA_SIDECAR_SUFFIX, InputEntry
from gputex.io.image_metadata import create_metadata
from gputex.io.rasters import Raster
from gputex.io.storage import find_sidecar, open_file

_BAND_ELEMENTS = ("Description", "ColorInterp", "Scale", "Offset")


def has_mask_sidecar(path: str) -> bool:
    """Return whether a sidecar file of `path` contains a mask or a nodata value."""
    return bool(find_sidecar(path, MASK_SIDECAR_SUFFIX)) or b"<NoDataValue" in _read_sidecar(path)


def has_georeference_sidecar(path: str) -> bool:
    """Return whether `path` has a world file or an RPC sidecar file."""
    stem, suffix = os.path.splitext(path)
    sidecar_suffixes = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld", ".rpb", "_rpc.txt")
    return any(
        os.path.exists(stem + convert_case(sidecar_suffix))
        for sidecar_suffix in sidecar_suffixes
        for convert_case in (str.lower, str.upper)
    )


def has_external_georeference(entry: InputEntry) -> bool:
    """Return whether any sidecar file of `entry` contains a georeference."""
    if (path := entry.reader.get_local_path(entry.name)) is None:
        return False
    content = _read_sidecar(path)
    return has_georeference_sidecar(path) or any(
        element in content for element in (b"<GeoTransform", b"<GCPList", b"<SRS")
    )


def apply_metadata_sidecar(path: str, raster: Raster) -> None:
    """Update ``raster.metadata`` from the sidecar of `path`, which takes precedence as in GDAL."""
    content = _read_sidecar(path)
    if not any(f"<{element}>".encode() in content for element in _BAND_ELEMENTS):
        return
    band_count = raster.read(Block(0, 0, 1, 1)).pixels.shape[2]
    root, metadata = ElementTree.fromstring(content), raster.metadata
    names, colors, scales, offsets = (
        [
            root.findtext(f"PAMRasterBand[@band='{index + 1}']/{element}")
            or (values[index] if values else "")
            for index in range(band_count)
        ]
        for element, values in zip(_BAND_ELEMENTS, metadata[:4], strict=True)
    )
    raster.metadata = create_metadata(
        names,  # type: ignore[arg-type]
        colors,  # type: ignore[arg-type]
        [float(scale or 1) for scale in scales],
        [float(offset or 0) for offset in offsets],
        metadata.pixel_size or (),
        metadata.pixel_unit,
    )


def _read_sidecar(path: str) -> bytes:
    if not (metadata_path := find_sidecar(path, METADATA_SIDECAR_SUFFIX)):
        return b""
    with open_file(metadata_path) as file:
        return file.read()
