"""A tile source of boxes within one image or volume: labeled objects, or windows."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Array, GatherSource
from gputex.backends.protocols.boxes import BoxKernels
from gputex.execution.chunk_loop import Index, ShapeBucket, Upload
from gputex.execution.context import ExecutionContext
from gputex.inputs.tile_sources import Chunk, PixelFormat, TileSource

_SUBSAMPLE_BOX_COUNT = 8


@dataclass
class BoxTileSource(TileSource):
    """Gathers each chunk on the backend, with a volume's slices concatenated along the row axis."""

    context: ExecutionContext
    is_on_device: bool
    pixel_format: PixelFormat
    gather_source: GatherSource
    boxes: Array  # on the backend, in the format of `gather_boxes`
    box_sizes: np.ndarray  # the size columns of `boxes`, on the host
    slice_padding: int | None = None  # number of invalid rows between the slices of a volume

    def __post_init__(self) -> None:
        self.item_count = len(self.box_sizes)
        self.box_sizes = np.asfortranarray(self.box_sizes)  # every reduction is over a column

    def count_sizes(self) -> Counter[tuple[int, int]]:
        return Counter(
            (slice_count * row_count, column_count)
            for slice_count, row_count, column_count in self.box_sizes.tolist()
        )

    def count_pixels(self) -> int:
        return int(self.box_sizes.prod(axis=1, dtype=np.int64).sum())

    def list_buckets(self, allow_padding: bool = True) -> list[ShapeBucket]:
        keys = np.zeros(self.item_count, np.int64)
        for side_lengths in self.box_sizes.T:
            extrema = np.array([side_lengths.min(), side_lengths.max()])
            low, high = self._get_size_classes(extrema, allow_padding)
            if low < high:
                keys *= high - low + 1
                keys += self._get_size_classes(side_lengths, allow_padding) - low
        bucket_indices: list[Any] = [range(self.item_count)]
        shapes = [self._get_stack_shape(self.box_sizes)]
        if keys.any():
            order = keys.astype(np.min_scalar_type(keys.max())).argsort(kind="stable")
            bucket_indices = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
            shapes = [self._get_stack_shape(self._get_sizes(indices)) for indices in bucket_indices]
        return [
            self._create_bucket(indices, slice_count * row_count, column_count)
            for indices, (slice_count, row_count, column_count) in zip(
                bucket_indices, shapes, strict=True
            )
        ]

    def load(self, index: Index, upload: Upload) -> Chunk:
        sizes, gather_source = self._get_sizes(index), self.gather_source
        slice_count, row_count, column_count = shape = self._get_stack_shape(sizes)
        boxes = self.boxes[index if isinstance(index, slice) else upload(index)]
        pixels, valid = (
            array.reshape(len(sizes), -1, slice_count * row_count, column_count)
            for array in load_kernels(self.context.backend, BoxKernels).gather_boxes(
                gather_source, boxes, shape
            )
        )
        if gather_source.valid is None and gather_source.labels is None and (sizes == shape).all():
            return Chunk(pixels, None, math.prod(shape))
        areas = boxes[:, 3] * boxes[:, 4] * boxes[:, 5]
        return Chunk(pixels, valid, areas, 0 if self.slice_padding is None else row_count)

    def take(self, index: np.ndarray) -> "BoxTileSource":
        boxes = self.boxes[self.context.backend.xp.asarray(index)]
        return replace(self, boxes=boxes, box_sizes=self._get_sizes(index))

    def iter_subsamples(self) -> Iterator[TileSource]:
        for index in range(0, self.item_count, self.item_count // _SUBSAMPLE_BOX_COUNT + 1):
            yield self.take(np.array([index]))

    def _get_sizes(self, index: Index) -> np.ndarray:
        """Return the rows of `box_sizes` at `index`, with contiguous columns."""
        if isinstance(index, slice):
            return self.box_sizes[index]
        return self.box_sizes.T.take(index, axis=1).T

    def _get_size_classes(self, side_lengths: np.ndarray, allow_padding: bool) -> np.ndarray:
        if not allow_padding:
            return side_lengths
        octaves = np.log2(np.maximum(side_lengths, 8, dtype=np.float32))
        return np.ceil(self.context.backend.size_classes_per_octave * octaves).astype(np.int64)

    def _get_stack_shape(self, sizes: np.ndarray) -> tuple[int, int, int]:
        slice_count, row_count, column_count = (int(side_lengths.max()) for side_lengths in sizes.T)
        return slice_count, row_count + (self.slice_padding or 0), column_count
