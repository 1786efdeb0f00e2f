"""Block-wise reading of TIFF files of any size, including GeoTIFFs and whole-slide images."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from tifffile import COMPRESSION, PHOTOMETRIC

from gputex.io.blocks import Block
from gputex.io.formats.base import ReadOptions, check_lossless_labels
from gputex.io.formats.tiff_colors import apply_calibration, convert_colors, read_calibration
from gputex.io.formats.tiff_metadata import GDAL_NODATA_TAG, read_page_metadata
from gputex.io.formats.tiff_segments import PageReader, ReducedJpegReader
from gputex.io.image_metadata import ImageMetadata
from gputex.io.masked_image import MaskedImage
from gputex.io.raster_views import AlphaBands, exclude_nodata, parse_nodata
from gputex.io.rasters import Raster

_MAX_SEGMENT_PIXELS = 16 << 20
_MAX_DCT_FACTOR = 8
_JPEG_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
_DISPLAY_PHOTOMETRICS = (PHOTOMETRIC.PALETTE, PHOTOMETRIC.MINISWHITE)


class TiffContext:
    """The options and the tags of the first page, which apply to all pages of a file."""

    def __init__(self, file: Any, options: ReadOptions) -> None:
        self.options, self.first_page = options, file.pages.first
        self.nodata: str | None = self.first_page.tags.valueof(GDAL_NODATA_TAG)
        self.calibration = read_calibration(file)
        self.is_microscopy = self.first_page.is_imagej or self.first_page.is_ome
        self._metadata_cache: dict[tuple[int, ...], ImageMetadata] = {}

    def get_metadata(self, photometric: int, sample_indices: list[int]) -> ImageMetadata:
        if (key := (photometric, *sample_indices)) not in self._metadata_cache:
            metadata = read_page_metadata(self.first_page, photometric, sample_indices)
            self._metadata_cache[key] = metadata
        return self._metadata_cache[key]


def select_dct_factor(page: Any, context: TiffContext, scale: Sequence[Fraction]) -> int:
    """Return the factor of `scale` by which the JPEG decoder can reduce `page`: 1, 2, 4 or 8.

    The decoder averages pixels before their validity is known, so all of them must be valid.
    """
    is_supported = (
        page.compression == COMPRESSION.JPEG
        and page.is_tiled
        and page.bitspersample == 8
        and page.photometric in _JPEG_PHOTOMETRICS
        and not (page.extrasamples or context.calibration)
        and context.nodata is None
        and context.options.nodata is None
        and all(side.denominator == 1 for side in scale)
    )
    factor = math.gcd(_MAX_DCT_FACTOR, *map(int, scale), page.tilelength, page.tilewidth)
    return factor if is_supported and min(page.imagelength, page.imagewidth) >= factor else 1


class TiffRaster(Raster):
    def __init__(
        self, page: Any, masks: list[Any], context: TiffContext, cache_bytes: int, factor: int = 1
    ) -> None:
        """`factor` is the result of `select_dct_factor`."""
        self._page = page.keyframe
        self._reader = (
            ReducedJpegReader(page, cache_bytes, factor)
            if factor > 1
            else PageReader(page, cache_bytes)
        )
        self._context, options, page = context, context.options, page.keyframe
        self.shape, self.nbytes = self._reader.shape, page.nbytes // factor**2
        if page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG):
            check_lossless_labels(options, "JPEG")
        self._masks = [reader for reader in map(PageReader, masks) if reader.shape == self.shape]
        if (nodata := parse_nodata(context.nodata, page.dtype)) is not None:
            self._reader.fill_value = nodata
        segment_shape = (1, 1) if self._reader.is_raw else self._reader.segment_shape
        if math.prod(segment_shape) <= _MAX_SEGMENT_PIXELS:
            self.segment_shape = segment_shape
        # In microscopy formats, a color map or an inversion is only a display setting.
        self._converts_colors = options.converts_colors and not (
            context.is_microscopy and page.photometric in _DISPLAY_PHOTOMETRICS
        )
        sample_types = enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples))
        alpha_indices = [index for index, sample_type in sample_types if sample_type and index > 0]
        self._alpha = AlphaBands(
            alpha_indices, options.alpha, self.shape, self._reader.read, page.bitspersample
        )
        band_indices = sorted(set(range(page.samplesperpixel)) - set(self._alpha.band_indices))
        if self._converts_colors and page.photometric in (
            PHOTOMETRIC.PALETTE,
            PHOTOMETRIC.SEPARATED,
        ):
            band_indices = []
        self.metadata = context.get_metadata(page.photometric, band_indices)

    def clear_cache(self) -> None:
        for reader in (self._reader, *self._masks):
            reader.clear_cache()

    def read(self, block: Block) -> MaskedImage:
        image = self._alpha.convert_to_mask(MaskedImage(self._reader.read(block), None))
        image = exclude_nodata(image, self._context.nodata)
        for mask in self._masks:
            valid = image.get_valid_mask() & (mask.read(block) != 0)
            image = MaskedImage.from_mask(image.pixels, valid)
        if self._converts_colors:
            image = convert_colors(self._page, image)
        if self._context.calibration:
            return image._replace(pixels=apply_calibration(image.pixels, self._context.calibration))
        return image
