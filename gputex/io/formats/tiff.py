"""TIFF files, including GeoTIFFs and whole-slide images, read with tifffile."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import takewhile
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from gputex.io.blocks import Block
from gputex.io.entries import InputEntry
from gputex.io.formats.base import (
    ImageFormat,
    ReadOptions,
    Volume,
    check_level_is_zero,
    move_channels_last,
    open_buffered,
)
from gputex.io.formats.gdal import GdalFormat
from gputex.io.formats.sidecars import has_external_georeference
from gputex.io.formats.tiff_metadata import GDAL_METADATA_TAG
from gputex.io.formats.tiff_pages import (
    TRUNCATION_REASON,
    ImagePages,
    has_multi_image_page,
    is_truncated,
    list_images,
    read_channel_last_array,
    read_unaligned_array,
)
from gputex.io.formats.tiff_raster import TiffContext, TiffRaster, select_dct_factor
from gputex.io.formats.tiff_segments import SEGMENT_CACHE_BYTES, raise_on_data_loss
from gputex.io.label_images import merge_label_channels
from gputex.io.masked_image import MaskedImage
from gputex.io.pixel_sizes import compute_level_scale, select_level, select_scale
from gputex.io.raster_views import ORIENTATIONS, OrientedRaster
from gputex.io.rasters import (
    ArrayRaster,
    BandStackRaster,
    Raster,
    UnreadableFileError,
    check_decoded_size,
)

_GEO_TAGS = (33550, 33922, 34264, 34735, 50844)  # scale, tie points, matrix, keys and RPCs
_ORIENTATION_TAG = 274


class TiffFormat(ImageFormat):
    suffixes = (".tif", ".tiff", ".btf", ".tf8", ".svs", ".ndpi", ".scn", ".qptiff")
    signature = rb"II[*+]\0|MM\0[*+]"

    def open_rasters(
        self, entry: InputEntry, options: ReadOptions, resources: ExitStack
    ) -> Sequence[Raster]:
        with raise_on_data_loss():
            file = _open_tiff(entry, resources)
            if _needs_gdal(file):
                return GdalFormat().open_rasters(entry, options, resources)
            if (pixels := read_channel_last_array(file, options.channel_axis)) is not None:
                check_level_is_zero(options)
                return [ArrayRaster(MaskedImage(pixels, None))]
            pages = _list_rasters(entry, file, options)
        return [BandStackRaster(pages)] if options.channel_axis == 0 and len(pages) > 1 else pages

    def read_volume(self, entry: InputEntry, options: ReadOptions) -> Volume:
        with ExitStack() as resources, raise_on_data_loss():
            file = _open_tiff(entry, resources)
            series = file.series[0]
            check_decoded_size(series.nbytes, "the volume")
            if len(file.series) > 1 and series.ndim > 2 + series.axes.endswith("S"):
                raise UnreadableFileError(
                    f"it contains {len(file.series)} series, so it is not one volume; save each "
                    "series as a separate file"
                )
            declared_axis = next(
                (series.axes.index(axis) for axis in "CS" if axis in series.axes), None
            )
            channel_axis = declared_axis if options.channel_axis is None else options.channel_axis
            overrides_axes = channel_axis is not None and (
                channel_axis % series.ndim != declared_axis
            )
            if overrides_axes or file.pages.first.imagedepth > 1 or has_multi_image_page(file):
                if is_truncated(file):
                    raise UnreadableFileError(TRUNCATION_REASON)
                return Volume(MaskedImage(move_channels_last(series.asarray(), channel_axis), None))
            rasters = _list_rasters(entry, file, options)
            check_decoded_size(sum(raster.nbytes for raster in rasters), "the volume")
            image = _stack_slices(rasters)
            if len(rasters) == 1 or series.ndim - (declared_axis is not None) > 3:
                raise UnreadableFileError(
                    f"it has the axes {series.axes} with shape {series.shape}, so it is not a "
                    "volume; save it with the axes ZYX or ZCYX, in tifffile with "
                    "photometric='minisblack' and metadata={'axes': 'ZYX'}"
                )
        if not options.converts_colors:
            image = merge_label_channels(image, "C" not in series.axes)
        return Volume(image, metadata=rasters[0].metadata)

    def has_embedded_georeference(self, entry: InputEntry) -> bool:
        with ExitStack() as resources, raise_on_data_loss():
            return _has_geo_tags(_open_tiff(entry, resources))


def _open_tiff(entry: InputEntry, resources: ExitStack) -> Any:
    stream = resources.enter_context(open_buffered(entry))
    # An OME-TIFF can refer to pages in other files, which are separate inputs of a job.
    file = resources.enter_context(tifffile.TiffFile(stream, _multifile=False))
    if not file.pages:
        raise EOFError("the TIFF has no page")
    return file


def _has_geo_tags(file: Any) -> bool:
    return any(tag in file.pages.first.tags for tag in _GEO_TAGS)


def _needs_gdal(file: Any) -> bool:
    """Return whether `file` uses a GDAL-specific encoding that only GDAL decodes correctly."""
    page = file.pages.first
    has_separate_bands = page.photometric == PHOTOMETRIC.MINISBLACK or page.planarconfig == 2
    is_multiband_jpeg = (
        page.compression == COMPRESSION.JPEG and page.samplesperpixel > 1 and has_separate_bands
    )
    has_joint_nodata = "NODATA_VALUES" in page.tags.valueof(GDAL_METADATA_TAG, "")
    return is_multiband_jpeg or has_joint_nodata or page.compression == COMPRESSION.LERC


def _list_rasters(entry: InputEntry, file: Any, options: ReadOptions) -> list[Raster]:
    """Return each image of `file` at the pyramid level of `options`."""
    if (values := read_unaligned_array(file)) is not None:
        check_level_is_zero(options)
        return [ArrayRaster(MaskedImage(pixels, None)) for pixels in values]
    images = list_images(file, bool(options.level or options.pixel_size))
    context = TiffContext(file, options)
    if options.level >= (level_count := min(len(image.levels) for image in images)):
        raise UnreadableFileError(
            f"the file has no pyramid level {options.level}; set --level to at most "
            f"{level_count - 1}"
        )
    rasters: list[Raster] = []
    for image in images:
        try:
            raster = _open_best_level(image, context)
        except UnreadableFileError as error:
            if not rasters:
                raise
            rasters.append(_UnreadableRaster(rasters[-1], str(error)))
            continue
        orientation = image.levels[0][0].keyframe.tags.valueof(_ORIENTATION_TAG)
        # A georeference defines the orientation of the stored pixels.
        if orientation in ORIENTATIONS and not (
            _has_geo_tags(file) or has_external_georeference(entry)
        ):
            raster = OrientedRaster(raster, orientation)
        rasters.append(raster)
    if is_truncated(file):
        reason = "the file is truncated; this page and later pages are missing"
        rasters.append(_UnreadableRaster(rasters[-1], reason))
    return rasters


def _open_best_level(image: ImagePages, context: TiffContext) -> Raster:
    """Return the requested level, or the one from which to resample to the requested size."""
    raster = _create_raster(image, context, context.options.level)
    if not (target := context.options.pixel_size):
        return raster
    keyframes = [pages[0].keyframe for pages in takewhile(_is_complete, image.levels)]
    shapes = [(page.imagelength, page.imagewidth) for page in keyframes]
    if level := select_level(shapes, raster.metadata, target):
        raster = _create_raster(image, context, level)
    scale = select_scale(raster.metadata, target)
    factor = 1 if image.masks else select_dct_factor(keyframes[level], context, scale)
    if factor > 1:
        raster = _create_raster(image, context, level, factor)
    if level or factor > 1:
        row_scale, column_scale = compute_level_scale(shapes[0], shapes[level])
        raster.scale, raster.input_shape = (row_scale * factor, column_scale * factor), shapes[0]
    return raster


def _is_complete(pages: Sequence[Any]) -> bool:
    return all(page is not None for page in pages)


def _create_raster(image: ImagePages, context: TiffContext, level: int, factor: int = 1) -> Raster:
    pages, full_page = image.levels[level], image.levels[0][0]
    if not _is_complete([full_page, *pages]):
        raise UnreadableFileError(
            "the file is incomplete: its metadata declares a page that is missing"
        )
    cache_bytes = SEGMENT_CACHE_BYTES // len(pages)
    channels = [TiffRaster(page, image.masks, context, cache_bytes, factor) for page in pages]
    raster = channels[0] if len(channels) == 1 else BandStackRaster(channels)
    metadata, names = raster.metadata, image.metadata.band_names
    if len(names) == len(pages) * full_page.keyframe.samplesperpixel:
        metadata = metadata._replace(band_names=names)
    if pixel_size := image.metadata.pixel_size or metadata.pixel_size:
        full_shape = full_page.keyframe.imagelength, full_page.keyframe.imagewidth
        level_shape = pages[0].keyframe.imagelength, pages[0].keyframe.imagewidth
        scale = [side * factor for side in compute_level_scale(full_shape, level_shape)]
        metadata = metadata._replace(
            pixel_size=(pixel_size[0] * scale[0], pixel_size[1] * scale[1])
        )
    raster.metadata = metadata
    return raster


def _stack_slices(rasters: Sequence[Raster]) -> MaskedImage:
    rasters[-1].read(Block(0, 0, 1, 1))  # raises if the file is truncated
    first_pixels = rasters[0].read_all().pixels
    pixels, valid = np.empty((len(rasters), *first_pixels.shape), first_pixels.dtype), None
    for index, raster in enumerate(rasters):
        image = raster.read_all()
        if (image.pixels.shape, image.pixels.dtype) != (first_pixels.shape, first_pixels.dtype):
            raise UnreadableFileError(
                "the pages are not 2-D images of equal shape and dtype, so they are not a volume"
            )
        pixels[index] = image.pixels
        if image.valid is not None:
            valid = np.ones(pixels.shape, bool) if valid is None else valid
            valid[index] = image.valid
    return MaskedImage(pixels, valid)


class _UnreadableRaster(Raster):
    """A placeholder for an unreadable page, so that the other pages remain readable."""

    def __init__(self, reference: Raster, reason: str) -> None:
        self.shape, self.nbytes, self._reason = reference.shape, reference.nbytes, reason

    def read(self, block: Block) -> MaskedImage:
        raise UnreadableFileError(self._reason)
