"""Read selected tiles of files, for the figures of a report."""

from typing import Any

import numpy as np

from gputex.io.entries import EntryList
from gputex.io.image_batch import BATCH_BYTES
from gputex.io.sources import FileListing
from gputex.jobs.reading.dataset_reader import DatasetReader
from gputex.jobs.reading.task_reader import TaskReader


def read_tiles(entries: EntryList, tile_indices: np.ndarray, task_reader: TaskReader) -> list[Any]:
    """Return one tile per file of `entries`, selected by its index in `tile_indices`."""
    tiles, remaining_offsets, tiling = [], tile_indices.copy(), task_reader.tiling
    with DatasetReader(FileListing(entries=entries), task_reader) as reader:
        image_batches = reader.read_images()
        for batch in (
            tiled_batch
            for image_batch in image_batches
            for tiled_batch in tiling.iter_tile_batches(image_batch, BATCH_BYTES, range)
        ):
            for file_index, start, tile_count in zip(
                *np.unique(batch.file_indices, return_index=True, return_counts=True), strict=True
            ):
                if 0 <= remaining_offsets[file_index] < tile_count:
                    tiles.append(np.array(batch.pixels[start + remaining_offsets[file_index]]))
                remaining_offsets[file_index] -= tile_count
    return tiles
