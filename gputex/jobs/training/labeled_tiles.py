"""Compute a row of values for each labeled tile of a data set."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from gputex.inputs.tile_sources import TileSource
from gputex.io.entries import EntryList
from gputex.io.image_batch import ImageBatch, concatenate_columns
from gputex.io.masked_image import MaskedImage
from gputex.jobs.reading.dataset_reader import DatasetReader, ProgressCallback
from gputex.jobs.reading.task_reader import TaskReader
from gputex.jobs.reading.tile_batches import RowBlock, concatenate_row_blocks, open_batch, sort_rows
from gputex.jobs.reading.tiling import TilingOptions
from gputex.jobs.training.tile_selection import TileSelection
from gputex.models.augmentation import iter_image_blocks
from gputex.models.input_checks import Size

CONSTANT_TILE_DIGEST = 0

type RowFunction = Callable[[TileSource], tuple[np.ndarray, np.ndarray]]
"""Returns a table with one row per usable tile, and the mask of those tiles."""


class LabeledTiles(NamedTuple):
    """The labels and source positions of the usable tiles."""

    entries: EntryList
    task_reader: TaskReader  # reads the files with the same conversions again
    size_counts: Counter[Size]
    excluded_count: int  # labeled tiles with too few valid pixels
    labels: np.ndarray
    group_names: np.ndarray | None
    file_indices: np.ndarray  # indices into `entries`
    tile_indices: np.ndarray  # index of each tile within its file
    positions: dict[str, np.ndarray]
    digests: np.ndarray | None  # of the pixels, if requested
    windows: MaskedImage | None = None
    """The stacked windows of annotated scenes. If set, `tile_indices` are indices into it."""

    @property
    def tiling(self) -> TilingOptions:
        return self.task_reader.tiling

    def select_rows(self, rows: np.ndarray) -> "LabeledTiles":
        return self._replace(
            labels=self.labels[rows],
            group_names=None if self.group_names is None else self.group_names[rows],
            file_indices=self.file_indices[rows],
            tile_indices=self.tile_indices[rows],
            positions={name: values[rows] for name, values in self.positions.items()},
            digests=None if self.digests is None else self.digests[rows],
        )


def read_labeled_tiles(
    reader: DatasetReader,
    selection: TileSelection,
    compute_rows: RowFunction,
    progress: ProgressCallback,
    with_digests: bool,
) -> tuple[LabeledTiles, np.ndarray]:
    """Return the usable tiles of `selection` in input order, and their rows from `compute_rows`."""
    tables, column_batches = [], []
    size_counts: Counter[Size] = Counter()
    tile_count = 0
    compute_batch = partial(
        _compute_batch, reader.task_reader, selection, compute_rows, with_digests
    )
    for task_result in reader.process_files(compute_batch):
        if task_result.failures:
            raise reader.create_read_error(task_result.failures[0])
        if not task_result.outputs:
            continue
        blocks, block_tables, block_size_counts = zip(*task_result.outputs, strict=True)
        rows = concatenate_row_blocks(blocks)
        columns = rows.columns | {"file": rows.file_indices}
        task_tables = [table for table in block_tables if table is not None]
        if (order := sort_rows([rows])) is not None:
            is_usable = columns["usable"]  # the tables have rows only for these tiles
            table_order = (np.cumsum(is_usable) - 1)[order][is_usable[order]]
            task_tables = task_tables and [np.concatenate(task_tables)[table_order]]
            columns = {name: values[order] for name, values in columns.items()}
        tables += task_tables
        column_batches.append(columns)
        size_counts += sum(block_size_counts, Counter())
        tile_count += int((columns["entry"] >= 0).sum())
        progress(task_result.task.completed_file_count / len(reader.entries), tile_count)
    columns = concatenate_columns(column_batches)
    selection.check_all_found(columns["entry"])
    columns["tile"] = np.arange(len(columns["file"])) - columns["file"].searchsorted(
        columns["file"]
    )
    if not columns["index"].any():
        del columns["index"]
    is_usable = columns.pop("usable")
    columns = {name: values[is_usable] for name, values in columns.items()}
    entry_indices, files = columns.pop("entry"), selection.files
    tiles = LabeledTiles(
        reader.entries,
        reader.task_reader,
        size_counts,
        excluded_count=tile_count - len(entry_indices),
        labels=np.array(files.labels)[entry_indices],
        group_names=None if files.groups is None else np.array(files.groups)[entry_indices],
        file_indices=columns.pop("file"),
        tile_indices=columns.pop("tile"),
        digests=columns.pop("digest", None),
        positions=columns,
    )
    return tiles, _concatenate_tables(tables)


def compute_digest(values: np.ndarray) -> int:
    digest = blake2b(np.ascontiguousarray(values).data, digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _compute_batch(
    task_reader: TaskReader,
    selection: TileSelection,
    compute_rows: RowFunction,
    with_digests: bool,
    batch: ImageBatch,
) -> list[tuple[RowBlock, np.ndarray | None, Counter[Size]]]:
    results = []
    for tiles, file_indices, positions in open_batch(task_reader, (), batch):
        entry_indices = selection.find_entries(file_indices, positions)
        columns = {"entry": entry_indices, "usable": np.zeros(len(file_indices), bool)}
        if with_digests:
            columns["digest"] = np.zeros(len(file_indices), np.int64)
        table, size_counts = None, Counter[Size]()
        if len(rows := np.flatnonzero(entry_indices >= 0)):
            labeled_tiles = tiles if len(rows) == len(file_indices) else tiles.take(rows)
            table, columns["usable"][rows] = compute_rows(labeled_tiles)
            size_counts = labeled_tiles.count_sizes()
            if with_digests:
                columns["digest"][rows] = compute_tile_digests(labeled_tiles)
        block = RowBlock(file_indices, positions | columns, np.empty((len(file_indices), 0)))
        results.append((block, table, size_counts))
    return results


def compute_tile_digests(tiles: TileSource) -> list[int]:
    return [
        CONSTANT_TILE_DIGEST if _is_constant(image.pixels) else compute_digest(image.pixels)
        for images in iter_image_blocks(tiles)
        for image in images
    ]


def _is_constant(pixels: np.ndarray) -> bool:
    first_row = pixels[0]
    return bool((first_row == first_row[0]).all() and (pixels == first_row).all())


def _concatenate_tables(tables: list[np.ndarray]) -> np.ndarray:
    """Concatenate and empty `tables`, freeing each after its copy to limit peak memory."""
    end = sum(map(len, tables))
    result = np.empty((end, tables[0].shape[1]), tables[0].dtype)
    while tables:
        table = tables.pop()
        result[end - len(table) : end] = table
        end -= len(table)
    return result
