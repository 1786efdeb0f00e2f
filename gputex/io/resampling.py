"""Rasters at another pixel size. A pixel's value does not depend on the block that is read."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from fractions import Fraction

import cv2
import numpy as np

from gputex.arithmetic import divide_up
from gputex.io.blocks import Block
from gputex.io.masked_image import MaskedImage
from gputex.io.pixel_sizes import TargetSize, select_scale
from gputex.io.rasters import Raster, RasterView, UnreadableFileError, assemble_blocks

_MAX_SOURCE_SIDE = 4096  # a part of a block has at most the square of this many source pixels
_OPENCV_DTYPES = tuple(map(np.dtype, ("uint8", "uint16", "int16", "float32", "float64")))
_OPENCV_CHANNEL_COUNT = 4
_SUBPIXEL_COUNT = 32  # positions on this grid are exact in float32
_CUBIC_RADIUS = 2


def resample_raster(raster: Raster, target: TargetSize) -> Raster:
    """Return `raster` at the pixel size `target`, or unchanged if it declares no comparable size.

    The `scale` of the result converts its coordinates to level-0 pixels of the file.
    """
    scale = select_scale(raster.metadata, target)
    if max(scale) > 1:
        raster = _DownsampledRaster(raster, [max(factor, Fraction(1)) for factor in scale])
    if min(scale) < 1:
        raster = _UpsampledRaster(raster, [min(factor, Fraction(1)) for factor in scale])
    return raster


def find_nearest_indices(
    block: Block, factors: Sequence[float], source_shape: tuple[int, int]
) -> tuple[Block, np.ndarray, np.ndarray]:
    """Return the source block that contains the pixel centers of `block`, and their indices in it.

    `factors` are the source pixels per pixel of `block`, for rows and columns.
    """
    rows, columns = (
        np.minimum(((np.arange(axis.start, axis.stop) + 0.5) * factor).astype(np.intp), side - 1)
        for axis, factor, side in zip(block.get_slices(), factors, source_shape, strict=True)
    )
    source_block = Block(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
    return source_block, rows - rows[0], columns - columns[0]


class _ScaledRaster(RasterView):
    """A raster with `factors` source pixels per pixel, which reads a large block in parts."""

    def __init__(
        self, raster: Raster, factors: Sequence[Fraction | float], shape: tuple[int, int]
    ) -> None:
        super().__init__(raster)
        self._factors, self.shape = factors, shape
        self.nbytes = math.prod(shape) * divide_up(raster.nbytes, math.prod(raster.shape))

    @abstractmethod
    def _read_part(self, block: Block) -> MaskedImage: ...

    def read(self, block: Block) -> MaskedImage:
        if not math.prod(block.shape):
            return self._raster.read(Block(0, 0, 0, 0))
        height, width = (max(1, int(_MAX_SOURCE_SIDE / max(1, side))) for side in self._factors)
        if block.shape[0] <= height // 4:
            width *= 4
        parts = block.split(height, width)
        if len(parts) == 1:
            return self._read_part(block)
        return assemble_blocks(block, ((part, self._read_part(part)) for part in parts))


class NearestRaster(_ScaledRaster):
    """A mask or label raster that spans the file of `reference`, on the grid of `reference`."""

    def __init__(self, raster: Raster, reference: Raster) -> None:
        input_shape = reference.input_shape or reference.shape
        factors = [
            reference.scale[axis] * raster.shape[axis] / input_shape[axis] for axis in (0, 1)
        ]
        super().__init__(raster, factors, reference.shape)

    def _read_part(self, block: Block) -> MaskedImage:
        factors = list(map(float, self._factors))
        source_block, rows, columns = find_nearest_indices(block, factors, self._raster.shape)
        image = self._raster.read(source_block)
        return image.map_arrays(lambda array: array.take(columns, axis=1).take(rows, axis=0))


def align_raster(raster: Raster, reference: Raster) -> Raster:
    """Return the mask or label `raster` on the grid of `reference`, by nearest neighbor."""
    is_aligned = raster.shape == reference.shape and reference.scale == (1, 1)
    return raster if is_aligned else NearestRaster(raster, reference)


class _ResampledRaster(_ScaledRaster):
    _factors: Sequence[Fraction]

    def __init__(self, raster: Raster, factors: Sequence[Fraction]) -> None:
        row_count, column_count = (int(raster.shape[axis] / factors[axis]) for axis in (0, 1))
        if not row_count * column_count:
            raise UnreadableFileError(
                "it is smaller than one pixel of the working size; reduce --pixel-size"
            )
        super().__init__(raster, factors, (row_count, column_count))
        self.input_shape = raster.input_shape or raster.shape
        self.scale = float(raster.scale[0] * factors[0]), float(raster.scale[1] * factors[1])
        assert raster.metadata.pixel_size
        height, width = raster.metadata.pixel_size
        self.metadata = raster.metadata._replace(
            pixel_size=(height * factors[0], width * factors[1])
        )
        if raster.segment_shape:
            sides = raster.segment_shape[0] / factors[0], raster.segment_shape[1] / factors[1]
            # An odd side keeps the planner of sections from assuming that tiles align with it.
            height, width = (int(side) | (side.denominator > 1) for side in sides)
            self.segment_shape = height, width


class _DownsampledRaster(_ResampledRaster):
    """Each pixel is the mean of the source area that it covers."""

    def _read_part(self, block: Block) -> MaskedImage:
        # The weights have a period of `denominator` pixels, so blocks start at its multiples.
        periods = [factor.denominator for factor in self._factors]
        aligned_block = Block(
            *(block[axis] // periods[axis] * periods[axis] for axis in (0, 1)),
            *(divide_up(block[axis + 2], periods[axis]) * periods[axis] for axis in (0, 1)),
        )
        factors = [*self._factors] * 2
        padded_block = Block(*(int(aligned_block[index] * factors[index]) for index in range(4)))
        source_block = Block(
            *(math.floor(block[index] * factors[index]) for index in (0, 1)),
            *(math.ceil(block[index] * factors[index]) for index in (2, 3)),
        )
        image = self._raster.read(source_block)
        if source_block != padded_block:
            top, left, bottom, right = abs(np.subtract(source_block, padded_block))
            padding = (top, bottom), (left, right), (0, 0)
            image = image.map_arrays(lambda array: np.pad(array, padding, "edge"))
        size = aligned_block.shape[::-1]
        image = _filter_image(
            image, lambda values: cv2.resize(values, size, interpolation=cv2.INTER_AREA)
        )
        return image.map_arrays(lambda array: array[block.get_slices(aligned_block)])


class _UpsampledRaster(_ResampledRaster):
    """Bicubic interpolation, with replicated borders."""

    def _read_part(self, block: Block) -> MaskedImage:
        rows, columns = (
            np.rint(
                ((np.arange(axis.start, axis.stop) + 0.5) * float(factor) - 0.5) * _SUBPIXEL_COUNT
            )
            / _SUBPIXEL_COUNT
            for axis, factor in zip(block.get_slices(), self._factors, strict=True)
        )
        source_block = Block(
            *(max(0, math.floor(centers[0]) - _CUBIC_RADIUS + 1) for centers in (rows, columns)),
            *(math.floor(centers[-1]) + _CUBIC_RADIUS + 1 for centers in (rows, columns)),
        ).intersect(Block.from_shape(self._raster.shape))
        column_map, row_map = np.meshgrid(
            (columns - source_block.left).astype(np.float32),
            (rows - source_block.top).astype(np.float32),
        )
        return _filter_image(
            self._raster.read(source_block),
            lambda values: cv2.remap(
                values, column_map, row_map, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
            ),
        )


def _filter_image(
    image: MaskedImage, filter_values: Callable[[np.ndarray], np.ndarray]
) -> MaskedImage:
    """Apply an OpenCV filter. A pixel is invalid if any pixel in its support is invalid."""

    def filter_channels(values: np.ndarray) -> np.ndarray:
        groups = [
            np.atleast_3d(filter_values(values[..., start : start + _OPENCV_CHANNEL_COUNT]))
            for start in range(0, values.shape[2], _OPENCV_CHANNEL_COUNT)
        ]
        return groups[0] if len(groups) == 1 else np.concatenate(groups, axis=2)

    pixels, valid = image
    if valid is not None:
        valid = ~np.isnan(filter_channels(np.where(valid, np.float32(0), np.float32(np.nan))))
    if (dtype := pixels.dtype) in _OPENCV_DTYPES:
        return MaskedImage.from_mask(filter_channels(pixels), valid)
    values = filter_channels(pixels.astype(np.float64))
    if dtype.kind != "f":
        minimum, maximum = (
            (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        # float64 rounds the maximum of a 64-bit integer up, to a value that is out of range.
        values = np.rint(values).clip(minimum, np.nextafter(maximum + 1.0, 0))
        values = np.trunc(values, out=values)
    return MaskedImage.from_mask(values.astype(dtype), valid)
