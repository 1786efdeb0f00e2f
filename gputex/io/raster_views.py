"""Rasters that apply an orientation, a nodata value or an alpha band to another raster."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import product
from typing import Any

import numpy as np

from gputex.io.blocks import Block
from gputex.io.masked_image import MaskedImage
from gputex.io.rasters import Raster, RasterView, UnreadableFileError

# For each Exif or TIFF orientation: whether to transpose, then to flip rows and to flip columns.
ORIENTATIONS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
_MIN_BINARY_ALPHA_FRACTION = 0.95
_MAX_UNSAMPLED_PIXELS, _SAMPLES_PER_AXIS, _SAMPLE_SIDE = 1 << 20, 8, 64


def orient_image(image: MaskedImage, orientation: int) -> MaskedImage:
    """Return the stored `image` as it is displayed. `orientation` is a key of ORIENTATIONS."""
    is_transposed, *flips = ORIENTATIONS[orientation]
    axes = tuple(axis for axis, is_flipped in enumerate(flips) if is_flipped)
    return image.map_arrays(
        lambda array: np.flip(array.swapaxes(0, 1) if is_transposed else array, axes).copy()
    )


class OrientedRaster(RasterView):
    def __init__(self, raster: Raster, orientation: int) -> None:
        super().__init__(raster)
        self._orientation = orientation
        if ORIENTATIONS[orientation][0]:
            self.shape = raster.shape[::-1]
            self.segment_shape = raster.segment_shape and raster.segment_shape[::-1]
            self.scale = raster.scale[::-1]
            self.input_shape = raster.input_shape and raster.input_shape[::-1]
            pixel_size = raster.metadata.pixel_size
            self.metadata = raster.metadata._replace(pixel_size=pixel_size and pixel_size[::-1])

    def read(self, block: Block) -> MaskedImage:
        is_transposed, flips_rows, flips_columns = ORIENTATIONS[self._orientation]
        top, left, bottom, right = block
        if flips_rows:
            top, bottom = self.shape[0] - bottom, self.shape[0] - top
        if flips_columns:
            left, right = self.shape[1] - right, self.shape[1] - left
        edges = (left, top, right, bottom) if is_transposed else (top, left, bottom, right)
        return orient_image(self._raster.read(Block(*edges)), self._orientation)


def parse_nodata(text: str | None, dtype: np.dtype) -> Any:
    """Parse the nodata value `text` as `dtype`. Return None if it is None or not representable."""
    if text is None:
        return None
    value = float(text)
    if dtype.kind == "f":  # `text` often rounds the float32 minimum to a value out of range
        limit = float(np.finfo(dtype).max)
        return dtype.type(min(max(value, -limit), limit) if math.isfinite(value) else value)
    minimum, maximum = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    exact_value = Decimal(text)  # a float cannot represent the largest 64-bit integers
    return (
        dtype.type(int(exact_value))
        if value % 1 == 0 and minimum <= exact_value <= maximum
        else None
    )


def exclude_nodata(image: MaskedImage, nodata: str | float | None) -> MaskedImage:
    """Return `image` with the values that equal `nodata` marked as invalid."""
    pixels, valid = image
    if nodata is None or (value := parse_nodata(str(nodata), pixels.dtype)) is None:
        return image
    is_data = ~np.isnan(pixels) if np.isnan(value) else pixels != value
    return MaskedImage.from_mask(pixels, is_data if valid is None else is_data & valid)


class NodataRaster(RasterView):
    def __init__(self, raster: Raster, nodata: float) -> None:
        super().__init__(raster)
        self._nodata = nodata

    def read(self, block: Block) -> MaskedImage:
        return exclude_nodata(self._raster.read(block), self._nodata)


class AlphaBands:
    """Converts the bands that a file tags as alpha to a mask, unless they may be measurements.

    The decision depends on the complete raster, so it is the same for every block and command.
    """

    def __init__(
        self,
        band_indices: Sequence[int],
        mode: str | None,
        shape: tuple[int, int],
        read_bands: Callable[[Block], np.ndarray],
        bit_depth: int | None = None,
    ) -> None:
        """`mode` is ``ReadOptions.alpha``. `read_bands` returns all bands, including alpha."""
        self.band_indices = [] if mode == "band" else list(band_indices)
        self._shape, self._read_bands, self._bit_depth = shape, read_bands, bit_depth
        self._is_mask = True if mode == "mask" else None

    def convert_to_mask(self, image: MaskedImage) -> MaskedImage:
        """Return the block `image` without its alpha bands, and invalid where one of them is 0."""
        if not self.band_indices:
            return image
        if self._is_mask is None:
            self._is_mask = self._has_binary_values(image.pixels)
        if not self._is_mask:
            raise UnreadableFileError(
                f"band {self.band_indices[0] + 1} is tagged as alpha, but many of its values are "
                "neither 0 nor the maximum; pass --alpha band if it is a measurement such as near "
                "infrared, or --alpha mask if it is transparency"
            )
        is_opaque: Any = (image.pixels[..., self.band_indices] > 0).all(axis=2, keepdims=True)
        pixels, valid = image.map_arrays(lambda array: np.delete(array, self.band_indices, axis=2))
        return MaskedImage.from_mask(pixels, is_opaque if valid is None else is_opaque & valid)

    def _has_binary_values(self, pixels: np.ndarray) -> bool:
        maximum = 1 if pixels.dtype.kind in "bf" else np.iinfo(pixels.dtype).max
        # GDAL stores 255 for an opaque pixel in bands of any dtype.
        opaque_values = [
            maximum,
            255,
            *([2 ** int(np.max(self._bit_depth)) - 1] if self._bit_depth else []),
        ]
        value_count = opaque_count = zero_count = 0
        for sample in self._iter_samples(pixels):
            values = sample[..., self.band_indices]
            value_count += values.size
            opaque_count += int(np.isin(values, opaque_values).sum())
            zero_count += int((values == 0).sum())
        binary_count = opaque_count + zero_count
        # The second condition detects a measured band in a scene that is mostly a fill value of 0.
        return (
            binary_count >= _MIN_BINARY_ALPHA_FRACTION * value_count
            and value_count - binary_count <= opaque_count
        )

    def _iter_samples(self, pixels: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the raster, or evenly spaced blocks of a large one. `pixels` is any block of it."""
        full_block = Block.from_shape(self._shape)
        blocks = [full_block]
        if math.prod(self._shape) > _MAX_UNSAMPLED_PIXELS:
            centers = (np.arange(_SAMPLES_PER_AXIS) + 0.5) / _SAMPLES_PER_AXIS
            blocks = [
                Block(top, left, top + _SAMPLE_SIDE, left + _SAMPLE_SIDE).intersect(full_block)
                for top, left in product(*(map(int, centers * side) for side in self._shape))
            ]
        is_complete = pixels.shape[:2] == self._shape
        for block in blocks:
            sample = pixels[block.get_slices()] if is_complete else pixels
            if not is_complete:
                with suppress(Exception):  # a corrupt block fails when the job reads it
                    sample = self._read_bands(block)
            yield sample
