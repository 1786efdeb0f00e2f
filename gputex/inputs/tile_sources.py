"""Tile sources for the chunk loop. Every chunk is a dense stack.

Images of uncommon sizes are padded with invalid pixels and stacked with images of similar size.
Invalid pixels are ignored, like pixels outside the image, so padding changes no result, and the
backends only need to process dense stacks.
"""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gputex.backends import load_kernels, to_numpy
from gputex.backends.base import Array
from gputex.backends.protocols.quantization import QuantizationKernels, is_channels_last
from gputex.execution.chunk_loop import Index, ShapeBucket, Upload
from gputex.execution.context import ExecutionContext
from gputex.inputs.chunked_arrays import ChunkedArrayView
from gputex.io.blocks import Block
from gputex.io.mapped_files import release_mapped_pages
from gputex.io.masked_image import MaskedImage

_MIN_UNPADDED_BUCKET_PIXELS = 1 << 18
_SUBSAMPLE_TILE_COUNT = 16
_SUBSAMPLE_SHAPE = (_SUBSAMPLE_TILE_COUNT, 4, 16)  # approximate tiles, rows and columns


class PixelFormat(NamedTuple):
    dtype: str
    channel_count: int

    def is_compatible_with(self, other: "PixelFormat") -> bool:
        """Return whether `other` has the same channel count and dtype, ignoring float precision."""
        are_both_floats = self.dtype.startswith("float") and other.dtype.startswith("float")
        return self.channel_count == other.channel_count and (
            self.dtype == other.dtype or are_both_floats
        )

    def __str__(self) -> str:
        noun = "channel" if self.channel_count == 1 else "channels"
        return f"{self.dtype} with {self.channel_count} {noun}"


class AxisLayout(NamedTuple):
    """The number of dimensions and the channel axis of an input array."""

    rank: int
    channel_axis: int | None

    def to_4d(self, array: Array) -> Array:
        """Return a (tiles, channels, rows, columns) view of `array`."""
        if isinstance(array, ChunkedArrayView):
            *tile_axes, row_axis, column_axis = (
                axis for axis in range(self.rank) if axis != self.channel_axis
            )
            return array.create_view(
                axes=(tile_axes[0] if tile_axes else None, self.channel_axis, row_axis, column_axis)
            )
        if self.channel_axis is None:
            return array[None, None] if self.rank == 2 else array[:, None]
        array = array[None] if self.rank == 3 else array
        return array.transpose(0, 3, 1, 2) if self.channel_axis == self.rank - 1 else array

    def restore_axes(self, array: Array) -> Array:
        if self.channel_axis is None:
            return array[0, 0] if self.rank == 2 else array[:, 0]
        array = array.transpose(0, 2, 3, 1) if self.channel_axis == self.rank - 1 else array
        return array[0] if self.rank == 3 else array


class Chunk(NamedTuple):
    """A stack of tiles on the backend."""

    pixels: Array  # (tiles, channels, rows, columns); the memory layout may be channels-last
    valid: Array | None  # contiguous bool array with the shape of `pixels`
    areas: Any  # pixel count of each tile before padding: a scalar, or a (tiles,) array
    slice_height: int = 0  # see QuantizedPlanes


class TileSource(ABC):
    context: ExecutionContext
    item_count: int
    is_on_device: bool
    pixel_format: PixelFormat
    layout: AxisLayout

    @abstractmethod
    def count_sizes(self) -> Counter[tuple[int, int]]:
        """Return the number of tiles of each (row_count, column_count)."""

    @abstractmethod
    def list_buckets(self, allow_padding: bool = True) -> list[ShapeBucket]: ...

    @abstractmethod
    def load(self, index: Index, upload: Upload) -> Chunk: ...

    @abstractmethod
    def take(self, index: np.ndarray) -> "TileSource": ...

    @abstractmethod
    def iter_subsamples(self) -> Iterator["TileSource"]:
        """Yield small subsamples that are distributed over the input and inexpensive to read."""

    def count_pixels(self) -> int:
        return sum(
            row_count * column_count * tile_count
            for (row_count, column_count), tile_count in self.count_sizes().items()
        )

    def _create_bucket(self, indices: Any, row_count: int, column_count: int) -> ShapeBucket:
        values_per_item = self.pixel_format.channel_count * row_count * column_count
        return ShapeBucket(
            indices,
            values_per_item,
            values_per_item * get_working_dtype(self.pixel_format.dtype).itemsize,
        )


class ArrayTileSource(TileSource):
    """A (tiles, channels, rows, columns) array, and a bool mask that broadcasts to its shape."""

    def __init__(
        self, context: ExecutionContext, pixels: Array, mask: Array | None, layout: AxisLayout
    ) -> None:
        self.context, self.pixels, self.mask, self.layout = context, pixels, mask, layout
        self.item_count = len(pixels)
        self.is_on_device = not isinstance(pixels, np.ndarray | ChunkedArrayView)
        self.pixel_format = PixelFormat(pixels.dtype.name, pixels.shape[1])

    def count_sizes(self) -> Counter[tuple[int, int]]:
        return Counter({self.pixels.shape[2:]: self.item_count})

    def list_buckets(self, allow_padding: bool = True) -> list[ShapeBucket]:
        bucket = self._create_bucket(range(self.item_count), *self.pixels.shape[2:])
        return [bucket._replace(items_per_read=self.storage_chunk_shape[0])]

    @property
    def storage_chunk_shape(self) -> tuple[int, ...]:
        return (
            self.pixels.storage_chunk_shape
            if isinstance(self.pixels, ChunkedArrayView)
            else (1,) * 4
        )

    def load(self, index: Index, upload: Upload) -> Chunk:
        subset = self.take(index)
        _, _, row_count, column_count = subset.pixels.shape
        return _upload_chunk(
            self.context, subset.pixels, subset.mask, row_count * column_count, upload
        )

    def take(self, index: Index) -> "ArrayTileSource":
        mask = (
            None if self.mask is None else self.mask[index if len(self.mask) > 1 else slice(None)]
        )
        subset = ArrayTileSource(self.context, self.pixels[index], mask, self.layout)
        if not isinstance(index, slice):
            release_mapped_pages(self.pixels)
        return subset

    def crop(self, row_slice: slice, column_slice: slice) -> "ArrayTileSource":
        mask = None if self.mask is None else self.mask[:, :, row_slice, column_slice]
        return ArrayTileSource(
            self.context, self.pixels[:, :, row_slice, column_slice], mask, self.layout
        )

    def read(self, block: Block) -> MaskedImage:
        """Return `block` of the first image, on the host."""
        subset = self.crop(*block.get_slices())
        pixels = to_numpy(subset.pixels[0]).transpose(1, 2, 0)
        valid = None if subset.mask is None else to_numpy(subset.mask[0]).transpose(1, 2, 0)
        return MaskedImage.from_mask(pixels, valid)

    def broadcast_to_rgb(self, layout: AxisLayout) -> "ArrayTileSource":
        """Return a view in which grayscale pixels have three equal channels."""
        xp = self.context.backend.xp if self.is_on_device else np
        tile_count, _, row_count, column_count = self.pixels.shape
        return ArrayTileSource(
            self.context,
            xp.broadcast_to(self.pixels, (tile_count, 3, row_count, column_count)),
            self.mask,
            layout,
        )

    def iter_subsamples(self) -> Iterator["ArrayTileSource"]:
        tile_count, _, row_count, column_count = self.pixels.shape
        tile_slice, row_slice, column_slice = (
            slice(None, None, size // sample_count + 1)
            for size, sample_count in zip(
                (tile_count, row_count, column_count), _SUBSAMPLE_SHAPE, strict=True
            )
        )
        if self.storage_chunk_shape[0] > 1:  # every accessed storage chunk is fully decoded
            tile_slice = slice(0, _SUBSAMPLE_TILE_COUNT)
        mask = None if self.mask is None else self.mask[tile_slice, :, row_slice, column_slice]
        yield ArrayTileSource(
            self.context, self.pixels[tile_slice, :, row_slice, column_slice], mask, self.layout
        )


class ListTileSource(TileSource):
    """A list of images of arbitrary sizes, each an ArrayTileSource with one tile."""

    def __init__(self, images: list[ArrayTileSource]) -> None:
        first_image = images[0]
        self.images, self.item_count = images, len(images)
        self.context, self.is_on_device = first_image.context, first_image.is_on_device
        self.pixel_format, self.layout = first_image.pixel_format, first_image.layout

    def count_sizes(self) -> Counter[tuple[int, int]]:
        return Counter(image.pixels.shape[2:] for image in self.images)

    def list_buckets(self, allow_padding: bool = True) -> list[ShapeBucket]:
        padded_sizes = {
            size: _round_up_size(size)
            if allow_padding and tile_count * size[0] * size[1] < _MIN_UNPADDED_BUCKET_PIXELS
            else size
            for size, tile_count in self.count_sizes().items()
        }
        bucket_indices = defaultdict(list)
        for index, image in enumerate(self.images):
            bucket_indices[padded_sizes[image.pixels.shape[2:]]].append(index)
        return [self._create_bucket(indices, *size) for size, indices in bucket_indices.items()]

    def load(self, index: Index, upload: Upload) -> Chunk:
        xp = self.context.backend.xp if self.is_on_device else np
        images = [self.images[image_index] for image_index in np.asarray(index)]
        sizes = np.array([image.pixels.shape[2:] for image in images])
        shape = (len(images), self.pixel_format.channel_count, *sizes.max(axis=0).tolist())
        pixels = xp.zeros(shape, images[0].pixels.dtype)
        is_fully_valid = (sizes == sizes[0]).all() and all(image.mask is None for image in images)
        mask = None if is_fully_valid else xp.zeros(shape, np.bool_)
        for position, (image, (row_count, column_count)) in enumerate(
            zip(images, sizes.tolist(), strict=True)
        ):
            pixels[position, :, :row_count, :column_count] = image.pixels[0]
            if mask is not None:
                is_valid = (
                    True if image.mask is None else xp.asarray(image.mask[0]).view(np.uint8) != 0
                )
                mask[position, :, :row_count, :column_count] = is_valid
        return _upload_chunk(self.context, pixels, mask, upload(sizes.prod(axis=1)), upload)

    def take(self, index: np.ndarray) -> "ListTileSource":
        return ListTileSource([self.images[image_index] for image_index in index])

    def iter_subsamples(self) -> Iterator[ArrayTileSource]:
        for image in self.images[:: self.item_count // _SUBSAMPLE_TILE_COUNT + 1]:
            yield from image.iter_subsamples()


def get_working_dtype(dtype: Any) -> np.dtype:
    """Convert `dtype` for the backends: native-endian integer, float32 or float64."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")


def _round_up_size(size: tuple[int, int]) -> tuple[int, int]:
    """Round up each side of `size` to a multiple of 8 or, above 63, by at most 25%."""
    row_count, column_count = (side + -side % max(8, 1 << side.bit_length() >> 3) for side in size)
    return row_count, column_count


def _upload_chunk(
    context: ExecutionContext, pixels: Array, mask: Array | None, areas: Any, upload: Upload
) -> Chunk:
    if (dtype := get_working_dtype(pixels.dtype)) != pixels.dtype:
        source, pixels = pixels, pixels.astype(dtype)
        # `upload` receives the copy, so it cannot release the mapped pages.
        release_mapped_pages(source)
    pixels = _upload_preserving_layout(pixels, upload)
    if mask is None and dtype.kind != "f":
        return Chunk(pixels, None, areas)
    if mask is not None:
        mask = _upload_preserving_layout(mask.view(np.uint8), upload)
    valid = load_kernels(context.backend, QuantizationKernels).compute_validity(pixels, mask)
    return Chunk(pixels, valid, areas)


def _upload_preserving_layout(array: Array, upload: Upload) -> Array:
    """Upload (tiles, channels, rows, columns) `array`, without transposing interleaved channels."""
    if is_channels_last(array):
        return upload(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    return upload(array)
