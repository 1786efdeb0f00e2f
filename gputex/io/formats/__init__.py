"""Image file formats. Every command reads images, masks and labels through these functions."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from gputex.io.entries import InputEntry
from gputex.io.formats import gdal, sidecars
from gputex.io.formats.base import ReadOptions, Volume, WholeImageFormat
from gputex.io.formats.detection import ALL_SUFFIXES as ALL_SUFFIXES
from gputex.io.formats.detection import GDAL_FORMAT, IdentifiedFile, detect_format, identify_file
from gputex.io.formats.detection import LISTED_SUFFIXES as LISTED_SUFFIXES
from gputex.io.raster_views import NodataRaster, exclude_nodata
from gputex.io.rasters import ArrayRaster, Raster
from gputex.io.resampling import resample_raster


def open_rasters(
    entry: InputEntry,
    options: ReadOptions,
    resources: ExitStack,
    identified_file: IdentifiedFile | None = None,
) -> Sequence[Raster]:
    """Return the images of `entry`. Pass the result of `identify_file` if it is available."""
    image_format, content = identified_file or identify_file(entry)
    has_sidecars = entry.reader.has_sidecars
    if has_sidecars and sidecars.has_mask_sidecar(entry.name):
        image_format = GDAL_FORMAT
    rasters: Sequence[Raster]
    if isinstance(image_format, WholeImageFormat):
        images = image_format.decode_images(entry, content, options)
        rasters = list(map(ArrayRaster, images))
        for raster, image in zip(rasters, images, strict=True):
            raster.metadata = image_format.get_metadata(image)
    else:
        rasters = image_format.open_rasters(entry, options, resources)
    if has_sidecars and image_format is not GDAL_FORMAT:
        sidecars.apply_metadata_sidecar(entry.name, rasters[0])
    if options.nodata is not None:
        rasters = [NodataRaster(raster, options.nodata) for raster in rasters]
    if options.pixel_size:
        rasters = [resample_raster(raster, options.pixel_size) for raster in rasters]
    return rasters


def read_volume(entry: InputEntry, options: ReadOptions) -> Volume:
    volume = detect_format(entry).read_volume(entry, options)
    return volume._replace(image=exclude_nodata(volume.image, options.nodata))


def is_georeferenced(entry: InputEntry) -> bool:
    path = entry.reader.get_local_path(entry.name)
    if path is None or not os.path.isfile(path):  # GDAL cannot open it, and a pipe is read once
        return False
    return sidecars.has_external_georeference(entry) or (
        detect_format(entry).has_embedded_georeference(entry)
    )


def has_inaccessible_georeference(entry: InputEntry) -> bool:
    """Return whether `entry` is a scene in a container or at a URL, which GDAL cannot open."""
    return not is_georeferenced(entry) and detect_format(entry).has_embedded_georeference(entry)


def read_georeference(entry: InputEntry) -> gdal.Georeference | None:
    return gdal.read_georeference(entry.local_path) if is_georeferenced(entry) else None


def decode_file(path: str) -> np.ndarray:
    """Return the first image of the file `path`, with axes (row, column, channel)."""
    with ExitStack() as resources:
        return open_rasters(InputEntry(path), ReadOptions(), resources)[0].read_all().pixels
