"""Lazy results for Dask input. Value ranges are fitted first, so they are equal in all blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gputex.arithmetic import divide_up
from gputex.config import config_context, get_config
from gputex.domains.blocks import BlockOperation, run_blocks
from gputex.inputs.chunked_arrays import ChunkedArrayView, is_dask_array
from gputex.inputs.tile_sources import ArrayTileSource, PixelFormat, TileSource
from gputex.inputs.validation import open_image, open_tiles
from gputex.io.blocks import Block


class OutputSpec(NamedTuple):
    """The dtype and shape of a result with one row per tile, which Dask requires in advance."""

    dtype: DTypeLike
    column_count: int | None = None  # None for a 1-D result


def apply_to_tiles(
    function: Callable[[TileSource], Any], tiles: TileSource, output_spec: OutputSpec
) -> Any:
    """Return ``function(tiles)``; for Dask input, a lazy array that matches `output_spec`."""
    if isinstance(tiles, ArrayTileSource) and _is_dask_source(tiles):
        return _create_tile_graph(function, tiles, output_spec)
    return function(tiles)


def get_lazy_pixel_format(tiles: TileSource) -> PixelFormat | None:
    """Return the pixel format of Dask input, or None for any other input."""
    return (
        tiles.pixel_format
        if isinstance(tiles, ArrayTileSource) and _is_dask_source(tiles)
        else None
    )


def _is_dask_source(source: ArrayTileSource) -> bool:
    return isinstance(source.pixels, ChunkedArrayView) and is_dask_array(source.pixels.array)


def _create_tile_graph(
    function: Callable[[TileSource], Any], tiles: ArrayTileSource, output_spec: OutputSpec
) -> Any:
    """Return a Dask array with the same chunks along the tile axis as `tiles`."""
    import dask.array

    new_axes = {} if output_spec.column_count is None else {"f": output_spec.column_count}
    pixels, mask = _convert_to_dask(tiles)
    pixels = pixels.rechunk((tuple(filter(None, pixels.chunks[0])), -1, -1, -1))
    if mask is not None:
        mask = mask.rechunk((pixels.chunks[0] if len(mask) > 1 else 1, -1, -1, -1))
    return dask.array.blockwise(
        partial(_run_tiles, function, output_spec.dtype, _get_task_settings()),
        ("n", *new_axes),
        *(pixels, "ncyx", mask, None if mask is None else "nkyx"),
        new_axes=new_axes,
        concatenate=True,
        align_arrays=False,
        meta=np.empty((0,) * (1 + len(new_axes)), output_spec.dtype),
    )


def apply_to_scene(operation: BlockOperation, scene: ArrayTileSource) -> Any:
    """Return the (bands, rows, columns) result of `operation`; for Dask input, a lazy array."""
    if _is_dask_source(scene):
        return _create_scene_graph(operation, scene)
    return run_blocks(operation, scene)


def _create_scene_graph(operation: BlockOperation, scene: ArrayTileSource) -> Any:
    """Return a (bands, rows, columns) Dask array whose chunks approximate those of `scene`."""
    import dask.array

    pixels, mask = _convert_to_dask(scene)
    row_count, column_count = (
        divide_up(side, operation.output_stride) for side in pixels.chunksize[2:]
    )
    delayed_run_block = dask.delayed(
        partial(_run_block, operation, _get_task_settings()), traverse=False
    )
    block_rows: dict[int, list[Any]] = {}
    for block in Block.from_shape(operation.shape).split(row_count, column_count):
        input_index = (0, slice(None), *operation.get_input_block(block).get_slices())
        task = delayed_run_block(
            tuple(block), pixels[input_index], None if mask is None else mask[input_index]
        )
        output_block = dask.array.from_delayed(
            task, (operation.band_count, *block.shape), operation.dtype
        )
        block_rows.setdefault(block.top, []).append(output_block)
    return dask.array.block(list(block_rows.values()))


def _convert_to_dask(source: ArrayTileSource) -> tuple[Any, Any]:
    """Return the pixels and the mask of `source` as 4-D Dask arrays."""
    import dask.array

    def convert_array(values: Any) -> Any:
        if not isinstance(values, ChunkedArrayView):
            return dask.array.from_array(values)
        array = dask.array.asarray(values.array)
        array = array.transpose([axis for axis in values.axes if axis is not None])
        return array[tuple(None if axis is None else slice(None) for axis in values.axes)]

    return convert_array(source.pixels), None if source.mask is None else convert_array(source.mask)


def _get_task_settings() -> dict[str, Any]:
    """Return the settings for one Dask task.

    Dask runs one task per thread, and each worker resolves ``backend="auto"`` independently.
    """
    return get_config() | {"threads": 1}


def _run_tiles(
    function: Callable[[TileSource], Any], dtype: DTypeLike, settings: Any, pixels: Any, mask: Any
) -> Any:
    if mask is not None:
        mask = np.broadcast_to(mask, (len(pixels), *mask.shape[1:]))
    with config_context(**settings), open_tiles(pixels, mask, channel_axis=1) as tiles:
        return function(tiles).astype(dtype, copy=False)


def _run_block(operation: BlockOperation, settings: Any, block: Any, pixels: Any, mask: Any) -> Any:
    with config_context(**settings), open_image(pixels, mask, channel_axis=0) as scene:
        return run_blocks(operation, scene, Block(*block))
