"""Convert a batch of images to tiles or objects on the backend."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gputex.domains.objects import open_objects
from gputex.inputs.tile_sources import TileSource
from gputex.inputs.validation import open_tiles
from gputex.io.image_batch import BATCH_BYTES, ImageBatch, concatenate_columns
from gputex.jobs.reading.task_reader import TaskReader
from gputex.jobs.reading.tiling import IndexSelector, TilingOptions


class TileBatch(NamedTuple):
    """Tiles or objects as a `TileSource`, with the file index and position of each."""

    tiles: TileSource
    file_indices: np.ndarray
    positions: dict[str, np.ndarray]


class RowBlock(NamedTuple):
    """The computed rows of a batch of tiles or objects."""

    file_indices: np.ndarray
    columns: dict[str, np.ndarray]  # positions in the file, and any other scalar results
    values: np.ndarray  # (row_count, value_count)


def concatenate_row_blocks(blocks: Sequence[RowBlock]) -> RowBlock:
    if len(blocks) == 1:
        return blocks[0]
    file_indices, columns, values = zip(*blocks, strict=True)
    return RowBlock(
        np.concatenate(file_indices), concatenate_columns(list(columns)), np.concatenate(values)
    )


def sort_rows(blocks: Sequence[RowBlock]) -> np.ndarray | None:
    """Return the permutation that sorts the rows of `blocks` in input order, or None if sorted."""
    keys = [
        np.concatenate(
            [block.columns.get(name, np.zeros(len(block.file_indices))) for block in blocks]
        )
        for name in ("col", "row", "index")
    ]
    file_indices = np.concatenate([block.file_indices for block in blocks])
    order = np.lexsort((*map(np.nan_to_num, keys), file_indices))
    return None if (np.diff(order) > 0).all() else order


def compute_masked_rows(
    tiling: TilingOptions, batch: ImageBatch, compute_rows: Callable[[ImageBatch], list[Any]]
) -> list[Any]:
    """Return `compute_rows(batch)`. Tiles outside the mask have equal rows, so compute only one."""
    if not (tiling.mask and tiling.tile) or tiling.skip_blank or batch.valid is None:
        return compute_rows(batch)
    blocks = []
    for tiles in tiling.iter_tile_batches(batch, 2 * BATCH_BYTES, range):
        if tiles.valid is None:
            blocks += compute_rows(tiles)
            continue
        is_empty = ~tiles.valid.any(axis=(1, 2, 3))
        source_indices = np.where(is_empty, is_empty.argmax(), np.arange(len(is_empty)))
        indices, row_indices = np.unique(source_indices, return_inverse=True)
        (rows,) = compute_rows(
            ImageBatch(
                tiles.pixels[indices],
                tiles.valid[indices],
                tiles.file_indices[indices],
                {},
                is_tiled=True,
            )
        )
        columns = {name: values[row_indices] for name, values in rows.columns.items()}
        blocks.append(
            RowBlock(tiles.file_indices, tiles.positions | columns, rows.values[row_indices])
        )
    return blocks


def open_batch(
    task_reader: TaskReader,
    families: Any,
    batch: ImageBatch,
    max_bytes: int = 2 * BATCH_BYTES,
    select_indices: IndexSelector = range,
) -> Iterator[TileBatch]:
    if batch.labels is not None:
        pixels, valid, labels = batch.pixels, batch.valid, batch.labels
        with open_objects(pixels, labels, families, task_reader.volume_mode, valid, -1) as objects:
            backend = objects.boxes.context.backend
            object_labels, pixel_counts = map(
                backend.to_host, (objects.labels, objects.pixel_counts)
            )
            positions = {"label": object_labels.astype(np.uint64), "pixels": pixel_counts}
            if len(object_labels):
                yield TileBatch(
                    objects.boxes, batch.file_indices.repeat(len(object_labels)), positions
                )
        return
    # A memory-mapped stack is not copied, so its batch size is unlimited.
    is_untiled = select_indices is range and task_reader.tiling.tile is None
    for tiled_batch in task_reader.tiling.iter_tile_batches(
        batch, sys.maxsize if is_untiled else max_bytes, select_indices
    ):
        with open_tiles(tiled_batch.pixels, tiled_batch.valid, channel_axis=-1) as tiles:
            yield TileBatch(tiles, tiled_batch.file_indices, tiled_batch.positions)
