"""The raster interface, which returns the pixels and validity mask of a block of an image."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from gputex.arithmetic import divide_up
from gputex.io.blocks import Block
from gputex.io.image_metadata import NO_METADATA, ImageMetadata
from gputex.io.masked_image import MaskedImage

MAX_DECODED_BYTES = 8 << 30
_MIN_MASK_CELL_SIDE = 128


class UnreadableFileError(Exception):
    """A file cannot be read. The message is a lowercase clause that omits the path."""


class Raster(ABC):
    shape: tuple[int, int]
    nbytes: int  # the approximate decoded size
    metadata: ImageMetadata = NO_METADATA
    affine: np.ndarray | None = None  # see Grid
    segment_shape: tuple[int, int] | None = None
    """The shape of a segment, the unit of decoding; None if it is unknown or very large."""
    scale: tuple[float, float] = (1, 1)
    """The level-0 pixels per pixel, for rows and columns, if `ReadOptions.pixel_size` is set."""
    input_shape: tuple[int, int] | None = None
    """The shape of level 0, if `scale` is not 1."""

    @abstractmethod
    def read(self, block: Block) -> MaskedImage:
        """Return `block`. An empty block has the dtype and channel count, and decodes nothing."""

    def read_all(self) -> MaskedImage:
        check_decoded_size(self.nbytes, "the image")
        return self.read(Block.from_shape(self.shape))

    def clear_cache(self) -> None:  # noqa: B027 (a cache is optional)
        """Free the decoded segments that are cached for adjacent blocks."""


class RasterView(Raster):
    """The base class of a raster that converts the blocks of another raster."""

    def __init__(self, raster: Raster) -> None:
        self._raster, self.shape, self.nbytes = raster, raster.shape, raster.nbytes
        self.segment_shape, self.metadata = raster.segment_shape, raster.metadata
        self.affine, self.scale, self.input_shape = raster.affine, raster.scale, raster.input_shape

    def clear_cache(self) -> None:
        self._raster.clear_cache()


def check_decoded_size(byte_count: int, description: str) -> None:
    if byte_count > MAX_DECODED_BYTES:
        raise UnreadableFileError(
            f"{description} has a decoded size of {byte_count >> 30:,} GB, which exceeds the "
            f"limit of {MAX_DECODED_BYTES >> 30} GB; use --tile to read a tiled TIFF of any size"
        )


def assemble_blocks(block: Block, parts: Iterable[tuple[Block, MaskedImage]]) -> MaskedImage:
    """Return `block` from at least one of its `parts`. Other pixels are 0 and valid."""
    pixels = valid = None
    for part, image in parts:
        if pixels is None:
            pixels = np.zeros((*block.shape, image.pixels.shape[2]), image.pixels.dtype)
        pixels[part.get_slices(block)] = image.pixels
        if image.valid is not None:
            valid = np.ones(pixels.shape, bool) if valid is None else valid
            valid[part.get_slices(block)] = image.valid
    assert pixels is not None
    return MaskedImage(pixels, valid)


class ArrayRaster(Raster):
    def __init__(self, image: MaskedImage) -> None:
        self._image, self.nbytes = image, image.pixels.nbytes
        self.shape = image.pixels.shape[:2]

    def read(self, block: Block) -> MaskedImage:
        pixels, valid = self._image
        slices = block.get_slices()
        return MaskedImage.from_mask(pixels[slices], None if valid is None else valid[slices])


class BandStackRaster(Raster):
    """The channels of `rasters`, concatenated and optionally restricted to `channel_indices`."""

    def __init__(
        self, rasters: Sequence[Raster], channel_indices: Sequence[int] | None = None
    ) -> None:
        if len({raster.shape for raster in rasters}) > 1:
            raise UnreadableFileError("the pages differ in size, so they cannot be channels")
        self._rasters, self._channel_indices = rasters, channel_indices
        self.shape, self.nbytes = rasters[0].shape, sum(raster.nbytes for raster in rasters)
        self.segment_shape = rasters[0].segment_shape
        self.scale, self.input_shape = rasters[0].scale, rasters[0].input_shape
        metadata = rasters[0].metadata
        self.metadata = ImageMetadata(
            pixel_size=metadata.pixel_size, pixel_unit=metadata.pixel_unit
        )

    def clear_cache(self) -> None:
        for raster in self._rasters:
            raster.clear_cache()

    def read(self, block: Block) -> MaskedImage:
        images = [raster.read(block) for raster in self._rasters]
        channels = slice(None) if self._channel_indices is None else list(self._channel_indices)
        pixels, valid = np.concatenate([image.pixels for image in images], axis=2), None
        if any(image.valid is not None for image in images):
            masks = [image.get_valid_mask() for image in images]
            valid = np.concatenate(masks, axis=2)[..., channels]
        return MaskedImage.from_mask(pixels[..., channels], valid)


class MaskedRaster(RasterView):
    """A raster that is invalid where `mask` is invalid, 0 or NaN.

    That refers to all three bands of an RGB mask, and otherwise to the first band. Segments
    without a selected pixel are not decoded.
    """

    def __init__(self, raster: Raster, mask: Raster) -> None:
        if mask.shape != raster.shape:
            sizes = (" x ".join(map(str, source.shape)) for source in (raster, mask))
            raise UnreadableFileError(
                "the image is {} but the mask is {}; pass a mask on the same grid".format(*sizes)
            )
        super().__init__(raster)
        self._mask, self.nbytes = mask, raster.nbytes + math.prod(raster.shape)

    def clear_cache(self) -> None:
        self._raster.clear_cache()
        self._mask.clear_cache()

    def read_selection(self, block: Block) -> np.ndarray:
        """Return the (row_count, column_count) mask of the selected pixels of `block`."""
        mask = self._mask.read(block)
        is_selected = mask.pixels != 0
        if mask.pixels.dtype.kind == "f":
            is_selected &= ~np.isnan(mask.pixels)
        if mask.valid is not None:
            is_selected &= mask.valid
        if is_selected.shape[2] == 3:
            return is_selected[..., 0] | is_selected[..., 1] | is_selected[..., 2]
        return is_selected[..., 0]

    def read(self, block: Block) -> MaskedImage:
        is_selected = self.read_selection(block)
        if is_selected.all():
            return self._raster.read(block)
        if parts := self._list_selected_parts(block, is_selected):
            image = assemble_blocks(block, ((part, self._raster.read(part)) for part in parts))
        else:
            pixels = self._raster.read(Block(0, 0, 0, 0)).pixels
            image = MaskedImage(np.zeros((*block.shape, pixels.shape[2]), pixels.dtype), None)
        valid = is_selected[..., None]
        return MaskedImage.from_mask(
            image.pixels, valid if image.valid is None else image.valid & valid
        )

    def _list_selected_parts(self, block: Block, is_selected: np.ndarray) -> list[Block]:
        """Return the runs of adjacent segments in `block` that contain a selected pixel."""
        if not (self.segment_shape and is_selected.any()):
            return [block] if is_selected.any() else []
        height, width = (side * divide_up(_MIN_MASK_CELL_SIDE, side) for side in self.segment_shape)
        row_edges = [block.top, *range((block.top // height + 1) * height, block.bottom, height)]
        lefts = [block.left, *range((block.left // width + 1) * width, block.right, width)]
        column_edges, parts = np.array([*lefts, block.right]), []
        for top, bottom in pairwise([*row_edges, block.bottom]):
            has_selection = is_selected[top - block.top : bottom - block.top].any(axis=0)
            is_required = np.logical_or.reduceat(has_selection, column_edges[:-1] - block.left)
            run_edges = column_edges[np.diff(is_required, prepend=False, append=False)]
            parts += [
                Block(top, left, bottom, right) for left, right in run_edges.reshape(-1, 2).tolist()
            ]
        return parts
