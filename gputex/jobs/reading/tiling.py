"""Split images into tiles, and files that are too large for one task into partitions."""

import math
from bisect import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gputex.arithmetic import divide_up
from gputex.errors import InputError
from gputex.io.blocks import Block
from gputex.io.formats.base import ReadOptions
from gputex.io.image_batch import ImageBatch, store_batch
from gputex.io.mapped_files import release_mapped_pages
from gputex.io.pixel_sizes import TargetSize
from gputex.io.rasters import UnreadableFileError
from gputex.io.shared_memory import RegionWriter
from gputex.validation import MAX_IMAGE_SIDE, validate_float, validate_integer

IndexSelector = Callable[[int], Any]
"""Given a count, returns all indices in ``range(count)`` or a sample of them."""

PARTITION_BYTES = 64 << 20
_DEFAULT_MAX_BLANK_STD = 3  # for uint8; exceeds slide scanner noise on empty glass


class PageGroup(NamedTuple):
    """Consecutive pages of a file that have the same shape and size in bytes."""

    page_indices: range
    shape: tuple[int, int]
    pixel_bytes: int
    segment_shape: tuple[int, int] | None = None  # see Raster
    is_mapped: bool = False  # read through a memory map, with no copy
    scale: tuple[float, float] = (1, 1)  # see Raster


class FilePartition(NamedTuple):
    start_index: int
    total_count: int  # number of partitions in the file
    page_indices: range
    block: Block
    merged_count: int = 1  # number of consecutive partitions covered
    is_partial: bool = False  # true if more sections of the same partitions follow
    is_mapped: bool = False  # see PageGroup
    scale: tuple[float, float] = (1, 1)  # see Raster

    @property
    def end_index(self) -> int:
        return self.start_index + self.merged_count

    def find_page_group(self, page_groups: list[PageGroup]) -> PageGroup:
        return page_groups[
            bisect(
                page_groups,
                self.page_indices[0],
                key=lambda page_group: page_group.page_indices.start,
            )
            - 1
        ]

    def estimate_bytes(self, page_groups: list[PageGroup]) -> int:
        """Return the size of the decoded pixels in bytes, or 0 if the file is memory-mapped."""
        page_group = self.find_page_group(page_groups)
        pixel_count = len(self.page_indices) * math.prod(self.block.shape)
        return 0 if page_group.is_mapped else pixel_count * page_group.pixel_bytes


class AreaLimit(NamedTuple):
    """The largest untiled image that a model labels."""

    max_area: int
    training_shape: tuple[int, int]


@dataclass(frozen=True)
class TilingOptions:
    tile: int | None = None
    stride: int | None = None
    channel_axis: int | None = None  # of .npy files; 0 also reads TIFF pages as channels
    level: int | None = None  # None is level 0, or the best level for `pixel_size`
    mask: Any = None  # a path, stored as str
    skip_blank: bool = False
    blank_spread: float | None = None
    area_limit: AreaLimit | None = None
    nodata: float | None = None
    alpha: str | None = None
    pixel_size: TargetSize | None = None  # `tile` and `stride` are in pixels of this size
    cover_edges: bool = False  # see edge_tiles

    def __post_init__(self) -> None:
        if self.level is not None:
            validate_integer("--level", self.level, 0)
            if self.pixel_size:
                raise InputError("--level and --pixel-size both set the resolution. Pass only one.")
        if self.mask is not None:
            object.__setattr__(self, "mask", str(self.mask))
        if self.tile is not None:
            validate_integer("--tile", self.tile, 2, MAX_IMAGE_SIDE)
        if self.stride is not None:
            validate_integer("--stride", self.stride, 1, MAX_IMAGE_SIDE)
        if self.blank_spread is not None:
            validate_float("--blank-spread", self.blank_spread, 0)
            object.__setattr__(self, "skip_blank", True)

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(
            self.level or 0,
            self.channel_axis,
            nodata=self.nodata,
            alpha=self.alpha,
            pixel_size=self.pixel_size,
        )

    def validate_stride(self) -> "TilingOptions":
        """Return self; raise `InputError` if `stride` or `cover_edges` is set without `tile`.

        Call this after any default for `tile` has been applied.
        """
        if self.stride is not None and self.tile is None:
            raise InputError(f"--stride {self.stride} requires --tile. Set the tile size.")
        if self.cover_edges and self.tile is None:
            raise InputError("--cover-edges requires --tile. Set the tile size.")
        return self

    def check_image_size(self, shape: tuple[int, ...]) -> None:
        if self.tile and min(shape[:2]) < self.tile:
            raise UnreadableFileError(
                f"its size {shape[0]} x {shape[1]} is smaller than --tile {self.tile}; "
                "reduce or omit --tile"
            )
        if self.area_limit and shape[0] * shape[1] > self.area_limit.max_area:
            row_count, column_count = self.area_limit.training_shape
            raise UnreadableFileError(
                f"its size {shape[0]} x {shape[1]} has over four times the area of the largest "
                f"training tile; the usual size is {row_count} x {column_count}, so pass "
                f"--tile {min(row_count, column_count)}"
            )

    def list_tile_blocks(self, block: Block) -> list[Block]:
        if (tile_size := self.tile) is None:
            return [block]
        return [
            Block(top, left, top + tile_size, left + tile_size)
            for top in range(block.top, block.bottom - tile_size + 1, self.stride or tile_size)
            for left in range(block.left, block.right - tile_size + 1, self.stride or tile_size)
        ]

    def count_tile_pixels(self, shape: tuple[int, ...]) -> int:
        """Return the total pixel count of the tiles of an image of `shape`, including overlaps."""
        return (
            math.prod(self._get_grid_shape(shape)) * self.tile**2
            if self.tile
            else shape[0] * shape[1]
        )

    def is_large(self, page_groups: list[PageGroup]) -> bool:
        """Return whether to partition a file. The limit is lower if it is mapped (no copy)."""
        byte_count = sum(
            len(page_group.page_indices) * self._estimate_image_bytes(page_group)
            for page_group in page_groups
        )
        is_divisible = self.tile is not None or page_groups[-1].page_indices.stop > 1
        return is_divisible and byte_count > (
            PARTITION_BYTES // 64 if page_groups[0].is_mapped else PARTITION_BYTES
        )

    def iter_partitions(
        self, page_groups: list[PageGroup], select_indices: IndexSelector, max_bytes: int = 0
    ) -> Iterator[FilePartition]:
        """Yield partitions of about `max_bytes` (0 means `PARTITION_BYTES`), in tile order."""
        partition_counts, locators = zip(
            *(
                self._partition_page_group(page_group, max_bytes or PARTITION_BYTES)
                for page_group in page_groups
            ),
            strict=True,
        )
        offsets = [0, *accumulate(partition_counts)]
        for index in map(int, select_indices(offsets[-1])):
            group_index = bisect(offsets, index) - 1
            page_indices, block = locators[group_index](index - offsets[group_index])
            group = page_groups[group_index]
            yield FilePartition(
                index,
                offsets[-1],
                page_indices,
                block,
                is_mapped=group.is_mapped,
                scale=group.scale,
            )

    def _partition_page_group(
        self, page_group: PageGroup, max_bytes: int
    ) -> tuple[int, Callable[[int], tuple[range, Block]]]:
        """Return the partition count, and a function from a partition index to (pages, block)."""
        page_indices = page_group.page_indices
        shape = page_group.shape
        pixel_bytes = page_group.pixel_bytes
        tile_size = self.tile
        images_per_partition = max_bytes // self._estimate_image_bytes(page_group)
        if images_per_partition or tile_size is None or tile_size > min(shape):
            step = max(1, images_per_partition)
            return divide_up(len(page_indices), step), lambda index: (
                page_indices[index * step :][:step],
                Block.from_shape(shape),
            )
        tile_row_count, tile_column_count = self._get_grid_shape(shape)
        stride = self.stride or tile_size
        tiles_per_partition = max(1, max_bytes // (max(tile_size, stride) ** 2 * pixel_bytes))
        rows_per_partition = max(1, tiles_per_partition // tile_column_count)
        columns_per_partition = min(tiles_per_partition, tile_column_count)
        partition_grid_shape = (
            len(page_indices),
            divide_up(tile_row_count, rows_per_partition),
            divide_up(tile_column_count, columns_per_partition),
        )

        def locate_partition(index: int) -> tuple[range, Block]:
            image_index, row, column = map(int, np.unravel_index(index, partition_grid_shape))
            last_tile = (
                min(tile_row_count, (row + 1) * rows_per_partition) - 1,
                min(tile_column_count, (column + 1) * columns_per_partition) - 1,
            )
            bottom_right = (tile_index * stride + tile_size for tile_index in last_tile)
            return page_indices[image_index:][:1], Block(
                row * rows_per_partition * stride,
                column * columns_per_partition * stride,
                *bottom_right,
            )

        return math.prod(partition_grid_shape), locate_partition

    def _get_grid_shape(self, shape: tuple[int, ...]) -> list[int]:
        """Return the number of tile rows and tile columns in an image of `shape`."""
        assert self.tile
        return [max(0, (side - self.tile) // (self.stride or self.tile) + 1) for side in shape[:2]]

    def _estimate_image_bytes(self, page_group: PageGroup) -> int:
        return (
            max(self.count_tile_pixels(page_group.shape), math.prod(page_group.shape))
            * page_group.pixel_bytes
        )

    def iter_tile_batches(
        self, batch: ImageBatch, max_bytes: int, select_indices: IndexSelector
    ) -> Iterator[ImageBatch]:
        """Yield the tiles of `batch` in batches of about `max_bytes`."""
        if batch.is_tiled:
            yield batch
            return
        if isinstance(batch.pixels, list):
            if self.tile is None and not self.skip_blank:
                yield batch
                return
            for image_index in select_indices(len(batch.file_indices)):
                yield from self.iter_tile_batches(
                    _select_image(batch, image_index), max_bytes, select_indices
                )
            return
        pixels, valid = map(self._create_tile_view, (batch.pixels, batch.valid))
        tile_count = math.prod(pixels.shape[:3])
        tiles_per_batch = max(1, max_bytes // pixels[0, 0, 0].nbytes)
        for batch_index in select_indices(divide_up(tile_count, tiles_per_batch)):
            tiled_batch = self._select_tiles(
                batch,
                pixels,
                valid,
                np.arange(
                    batch_index * tiles_per_batch,
                    min(tile_count, (batch_index + 1) * tiles_per_batch),
                ),
            )
            if self.skip_blank:
                tiled_batch = self._drop_blank_tiles(tiled_batch)
            if len(tiled_batch.file_indices):
                yield tiled_batch

    def write_tiles(self, batch: ImageBatch, writer: RegionWriter) -> Iterator[ImageBatch]:
        """Yield all tiles of `batch`, stored in `writer`; if tiles overlap, store the images."""
        if self.tile and self.tile > (self.stride or self.tile):
            yield store_batch(batch, writer)
        elif self.tile and not self.skip_blank and not isinstance(batch.pixels, list):
            grid = writer.append(self._create_tile_view(batch.pixels))  # one strided copy
            yield store_batch(
                self._select_tiles(batch, grid, self._create_tile_view(batch.valid)), writer
            )
        else:
            for tiles in self.iter_tile_batches(batch, PARTITION_BYTES, range):
                yield store_batch(tiles._replace(is_tiled=True), writer)

    def _create_tile_view(self, stack: np.ndarray | None) -> Any:
        """View `stack` with axes (image, tile row, tile column, row, column, channel)."""
        if stack is None or self.tile is None:
            return None if stack is None else stack[:, None, None]
        windows = sliding_window_view(stack, (self.tile, self.tile), axis=(1, 2))
        stride = self.stride or self.tile
        return np.moveaxis(windows[:, ::stride, ::stride], 3, -1)

    def _select_tiles(
        self,
        batch: ImageBatch,
        pixels: np.ndarray,
        valid: Any,
        tile_indices: np.ndarray | None = None,
    ) -> ImageBatch:
        """Select `tile_indices` (default: all) from the views that `_create_tile_view` returns."""
        indices = np.arange(math.prod(pixels.shape[:3])) if tile_indices is None else tile_indices
        image_indices, tile_rows, tile_columns = np.unravel_index(indices, pixels.shape[:3])
        positions = {name: values[image_indices] for name, values in batch.positions.items()}
        if self.tile is None:
            index: Any = (slice(indices[0], indices[-1] + 1), 0, 0)
        else:
            index, stride = (image_indices, tile_rows, tile_columns), self.stride or self.tile
            for name, grid_indices, scale in zip(
                ("row", "col"), (tile_rows, tile_columns), batch.scale, strict=True
            ):
                corners = positions.get(name, 0) + grid_indices * stride
                positions[name] = np.rint(corners * scale).astype(np.int64)

        def select_from_grid(grid: np.ndarray) -> np.ndarray:
            return grid.reshape(-1, *grid.shape[3:]) if tile_indices is None else grid[index]

        tiled_batch = ImageBatch(
            select_from_grid(pixels),
            None if valid is None else select_from_grid(valid),
            batch.file_indices[image_indices],
            positions,
            is_tiled=True,
        )
        if self.tile:
            release_mapped_pages(batch.pixels)
        return tiled_batch

    def _drop_blank_tiles(self, batch: ImageBatch) -> ImageBatch:
        """Drop tiles that are under half valid, or have std <= `blank_spread` in every channel."""
        max_blank_std = self.blank_spread
        if max_blank_std is None:
            max_blank_std = _DEFAULT_MAX_BLANK_STD if batch.pixels.dtype == np.uint8 else 0
        valid = batch.valid
        has_content = np.array(
            [
                _has_content(tile, None if valid is None else valid[index], max_blank_std)
                for index, tile in enumerate(batch.pixels)
            ]
        )
        positions = {name: values[has_content] for name, values in batch.positions.items()}
        return ImageBatch(
            batch.pixels[has_content],
            None if valid is None else valid[has_content],
            batch.file_indices[has_content],
            positions,
        )


def _has_content(tile: np.ndarray, valid: np.ndarray | None, max_blank_std: float) -> bool:
    if tile.dtype.kind == "f":
        valid = np.isfinite(tile) if valid is None else np.isfinite(tile) & valid
    if valid is not None and 2 * np.count_nonzero(valid) < valid.size:
        return False
    planes = (
        tile[..., channel].ravel() if valid is None else tile[..., channel][valid[..., channel]]
        for channel in range(tile.shape[2])
    )
    return any(
        len(plane) and plane.min() < plane.max() and plane.std(dtype=float) > max_blank_std
        for plane in planes
    )


def _select_image(batch: ImageBatch, image_index: int) -> ImageBatch:
    mask = None if batch.valid is None else batch.valid[image_index]
    positions = {name: values[[image_index]] for name, values in batch.positions.items()}
    return ImageBatch(
        batch.pixels[image_index][None],
        None if mask is None else mask[None],
        batch.file_indices[[image_index]],
        positions,
    )
