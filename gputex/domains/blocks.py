"""The chunk loop for one large image, which computes the output one block at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array, GatherSource
from gputex.backends.protocols.sliding_window import WindowGrid
from gputex.execution.chunk_loop import (
    Upload,
    create_nested_context,
    get_slot_count,
    run_batches,
    store_result,
)
from gputex.inputs.box_source import BoxTileSource
from gputex.inputs.tile_sources import ArrayTileSource, Chunk, TileSource
from gputex.io.blocks import Block
from gputex.quantization.sampling import SEED, TileSampler

type BlockFunction = Callable[[Chunk, Block], Array]
"""Maps an output block's input pixels, and that block, to a (bands, rows, columns) array."""

_PATCH_SIZE = 256
_MIN_PIXEL_VISITS_PER_THREAD = 1 << 15  # smaller blocks do not amortize a thread


@dataclass(frozen=True)
class SceneGrid:
    """Windows of one size over a scene, centered on every `step`-th pixel from ``step // 2``."""

    scene_shape: tuple[int, int]
    window_shape: tuple[int, int]
    step: int

    def get_input_block(self, cells: Block) -> Block:
        """Return the input block of the windows `cells`, whether clipped or shifted at borders."""
        top, bottom = self._get_input_bounds(0, cells.top, cells.bottom)
        left, right = self._get_input_bounds(1, cells.left, cells.right)
        return Block(top, left, bottom, right)

    def get_windows(self, cells: Block) -> WindowGrid:
        """Return the windows `cells`, in the coordinates of their input block."""
        input_block, (height, width) = self.get_input_block(cells), self.window_shape
        top = self._get_window_start(cells.top, height) - input_block.top
        left = self._get_window_start(cells.left, width) - input_block.left
        return WindowGrid(*self.window_shape, self.step, top, left, *cells.shape)

    def _get_input_bounds(self, axis: int, start_cell: int, stop_cell: int) -> tuple[int, int]:
        scene_size, window_size = self.scene_shape[axis], self.window_shape[axis]
        first_start = self._get_window_start(start_cell, window_size)
        last_start = self._get_window_start(stop_cell - 1, window_size)
        return (
            max(0, min(first_start, scene_size - window_size)),
            min(scene_size, max(last_start, 0) + window_size),
        )

    def _get_window_start(self, cell_index: int, window_size: int) -> int:
        return cell_index * self.step + self.step // 2 - window_size // 2


class BlockOperation(Protocol):
    grid: SceneGrid
    shape: tuple[int, int]  # output rows and columns
    output_stride: int  # scene pixels per output pixel, along each axis
    band_count: int
    dtype: np.dtype
    uses_sliding_window: bool  # if False, each window is computed independently
    bytes_per_pixel: int  # working memory per scene pixel

    def get_input_block(self, block: Block) -> Block:
        """Return the block of scene pixels that the output `block` depends on."""

    def create_block_function(self, scene: ArrayTileSource) -> BlockFunction: ...


def run_blocks(
    operation: BlockOperation, scene: ArrayTileSource, block: Block | None = None
) -> Array:
    """Return the output of `operation`, on the same device as `scene`.

    If `block` is set, return only that output block; `scene` must then be its input block.
    """
    origin = operation.get_input_block(block) if block else None
    block_function = operation.create_block_function(scene)
    block = block or Block.from_shape(operation.shape)

    def load_block(subblock: Block, upload: Upload) -> Chunk:
        input_slices = operation.get_input_block(subblock).get_slices(origin)
        return scene.crop(*input_slices).load(slice(None), upload)

    subblocks = block.split(*_choose_block_shape(operation, scene, block))
    xp = scene.context.backend.xp if scene.is_on_device else np
    result = (
        None
        if len(subblocks) == 1 and scene.is_on_device
        else xp.empty((operation.band_count, *block.shape), operation.dtype)
    )

    def store_block(subblock: Block, values: Array) -> None:
        nonlocal result
        if result is None:
            result = values
        else:
            store_result(scene, result[(..., *subblock.get_slices(block))], values)

    run_batches(
        scene,
        subblocks,
        load_block,
        lambda subblock, chunk: block_function(chunk, subblock),
        store_block,
    )
    return result


def _choose_block_shape(
    operation: BlockOperation, scene: ArrayTileSource, block: Block
) -> tuple[int, int]:
    context, slot_count = scene.context, get_slot_count(scene)
    height, width = operation.grid.window_shape
    row_count, column_count = block.shape
    if not scene.is_on_device:  # aspect ratio 4:1, and large relative to the window overlap
        side = max(math.isqrt(context.backend.chunk_bytes // 64), 4 * height)
        storage_chunk_shape = scene.storage_chunk_shape
        strip_height = 4 * side**2 // (column_count * operation.output_stride)
        if strip_height >= max(16 * height, storage_chunk_shape[2]):
            # Full-width strips are contiguous in the result, so no two threads fault on one page.
            row_count = min(row_count, strip_height // operation.output_stride + 1)
        else:
            row_count = min(
                row_count, max(side, storage_chunk_shape[2]) // operation.output_stride + 1
            )
            column_count = min(
                column_count, max(4 * side, storage_chunk_shape[3]) // operation.output_stride + 1
            )
    budget_bytes = context.get_usable_bytes() / slot_count
    visits_per_pixel = operation.output_stride**2 * (
        1 if operation.uses_sliding_window else height * width / operation.grid.step**2
    )
    while row_count * column_count > 1:
        working_bytes = (
            (row_count * operation.output_stride + height)
            * (column_count * operation.output_stride + width)
            * operation.bytes_per_pixel
        )
        # A single block on the device is the result itself, and needs no output buffer.
        if not (scene.is_on_device and (row_count, column_count) == block.shape):
            working_bytes += (
                2 * row_count * column_count * operation.band_count * operation.dtype.itemsize
            )
        has_idle_slots = (
            math.ceil(block.shape[0] / row_count) * math.ceil(block.shape[1] / column_count)
            < slot_count
        )
        if working_bytes <= budget_bytes and not (
            has_idle_slots
            and row_count * column_count * visits_per_pixel >= 2 * _MIN_PIXEL_VISITS_PER_THREAD
        ):
            break
        if 2 * row_count > column_count:
            row_count = divide_up(row_count, 2)
        else:
            column_count = divide_up(column_count, 2)
    # Equalize the block sizes, so that the last block is not much smaller than the others.
    row_count, column_count = (
        divide_up(side, divide_up(side, max_side))
        for side, max_side in zip(block.shape, (row_count, column_count), strict=True)
    )
    return row_count, column_count


def create_window_source(
    scene: ArrayTileSource, chunk: Chunk, windows: WindowGrid, should_shift_inside: bool
) -> BoxTileSource:
    """Return the `windows` over a `chunk` of `scene` as tiles, in row-major order.

    A window that crosses the border is shifted if `should_shift_inside`, and otherwise clipped.
    """
    xp = scene.context.backend.xp
    boxes = np.zeros((windows.row_count * windows.column_count, 7), np.int64)
    boxes[:, 3], grid = 1, boxes.reshape(windows.row_count, windows.column_count, 7)
    for axis, side in enumerate(chunk.pixels.shape[2:]):
        starts, window_size = windows.get_starts(np, axis), (windows.height, windows.width)[axis]
        starts = starts.clip(0, max(0, side - window_size)) if should_shift_inside else starts
        clipped_starts, clipped_ends = starts.clip(0), (starts + window_size).clip(0, side)
        axis_view = grid.swapaxes(axis, 1)
        axis_view[..., 1 + axis] = clipped_starts
        axis_view[..., 4 + axis] = clipped_ends - clipped_starts
    pixels, valid = (
        None if array is None else xp.ascontiguousarray(array[0])[:, None]
        for array in (chunk.pixels, chunk.valid)
    )
    context, source = create_nested_context(scene), GatherSource(pixels, valid, None)
    return BoxTileSource(
        context, True, scene.pixel_format, source, xp.asarray(boxes), boxes[:, 3:6]
    )


def create_patch_sampler(shape: tuple[int, int], read_block: Callable[[Block], Any]) -> TileSampler:
    """Return a sampler of patches of a scene of `shape`; `read_block` returns a TileSource."""
    scene_block = Block.from_shape(shape)
    grid_shape = tuple(divide_up(side, _PATCH_SIZE) for side in scene_block.shape)

    def read_patch(index: int) -> TileSource:
        top, left = (_PATCH_SIZE * coordinate for coordinate in divmod(index, grid_shape[1]))
        patch = Block(top, left, top + _PATCH_SIZE, left + _PATCH_SIZE)
        return read_block(patch.intersect(scene_block))

    def sample_patches(pixel_count: float) -> Iterator[TileSource]:
        total_count = math.prod(grid_shape)
        patch_count = math.ceil(total_count * min(1, pixel_count / math.prod(shape)))
        patch_indices = np.random.default_rng(SEED).choice(total_count, patch_count, replace=False)
        return map(read_patch, np.sort(patch_indices).tolist())

    return sample_patches


def create_scene_sampler(scene: ArrayTileSource) -> TileSampler:
    return create_patch_sampler(
        scene.pixels.shape[2:], lambda block: scene.crop(*block.get_slices())
    )
