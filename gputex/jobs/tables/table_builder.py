"""Build a journal part from a task result."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from gputex.errors import InputError
from gputex.io.containers.base import SourceColumns, split_row_names
from gputex.io.entries import escape_file_name
from gputex.io.image_batch import ImageBatch, InputTraits
from gputex.io.writers.part_metadata import PartMetadata
from gputex.io.writers.tables import create_array, create_string_array, create_table
from gputex.jobs.reading.task_reader import TaskReader
from gputex.jobs.reading.tasks import ReadFailure, Task, TaskResult
from gputex.jobs.reading.tile_batches import (
    RowBlock,
    compute_masked_rows,
    concatenate_row_blocks,
    sort_rows,
)
from gputex.jobs.tables.row_builders import RowBuilder


@dataclass(frozen=True)
class TableBuilder:
    task_reader: TaskReader
    row_builder: RowBuilder

    @cached_property
    def schema(self) -> pa.Schema:
        position_names = ["index", *(["row", "col"] if self.task_reader.tiling.tile else [])]
        fields = self.row_builder.get_fields([(name, pa.int64()) for name in position_names])
        schema = pa.schema([("path", pa.string()), *fields, ("error", pa.string())])
        if len(set(schema.names)) < len(schema):
            raise InputError(
                "A feature name duplicates another column name. Rename the feature function."
            )
        return schema

    def run_task(self, task: Task) -> TaskResult:
        """Read and compute `task` in this process."""
        return self.task_reader.read_task(task, self.compute_rows)

    def compute_rows(self, batch: ImageBatch) -> list[RowBlock | ReadFailure]:
        compute_rows = partial(self.row_builder.compute_rows, self.task_reader)
        return compute_masked_rows(self.task_reader.tiling, batch, compute_rows)

    def create_part(self, task_result: TaskResult) -> tuple[pa.Table, PartMetadata]:
        """Return the rows of `task_result` in input order, with one error row per failure."""
        task = task_result.task
        blocks = [output for output in task_result.outputs if isinstance(output, RowBlock)]
        failures = task_result.failures + [
            output for output in task_result.outputs if isinstance(output, ReadFailure)
        ]
        sources = split_row_names(task.entries)
        table = self._create_table(task, sources, blocks, failures)
        metadata = PartMetadata(
            task.start,
            task.end,
            task_result.fingerprint.compute_digest(),
            sorted(task_result.unopened_files),
            task_result.traits
            | (InputTraits.NONE if sources.indices is None else InputTraits.STACK),
            row_count=len(table) - len(failures),
            error_count=len(failures),
            pixel_count=task_result.pixel_count,
            covered_pixel_count=task_result.covered_pixel_count,
        )
        if failures:
            name = task.entries.names[failures[0].file_index - task.file_indices[0]]
            metadata.first_error = escape_file_name(f"{name}: {failures[0].reason}")
        self.row_builder.summarize_table(table, len(task.file_indices), metadata)
        return table, metadata

    def _create_table(
        self,
        task: Task,
        sources: SourceColumns,
        blocks: list[RowBlock],
        failures: list[ReadFailure],
    ) -> pa.Table:
        tables, merged_blocks = [pa.Table.from_batches([], self.schema)], []
        if blocks:
            merged_blocks.append(rows := concatenate_row_blocks(blocks))
            tables.append(
                self._convert_rows(task, sources, rows, self.row_builder.create_columns(rows))
            )
        if failures:
            merged_blocks.append(rows := _create_error_rows(failures))
            reasons = [failure.reason for failure in failures]
            tables.append(self._convert_rows(task, sources, rows, {"error": reasons}))
        table = pa.concat_tables(tables)
        is_unordered = task.partition or self.task_reader.tiling.cover_edges
        order = sort_rows(merged_blocks) if failures or (blocks and is_unordered) else None
        return table if order is None else table.take(create_array(order, pa.int64()))

    def _convert_rows(
        self, task: Task, sources: SourceColumns, rows: RowBlock, columns: dict[str, Any]
    ) -> pa.Table:
        paths = create_string_array(sources.paths)
        indices = rows.file_indices - task.file_indices[0]
        if not np.array_equal(indices, np.arange(len(paths))):
            paths = paths.take(create_array(indices, pa.int64()))
        if sources.indices is not None:
            columns = columns | {
                "index": sources.merge_indices(indices, rows.columns.get("index", 0))
            }
        return create_table(self.schema, rows.columns | columns | {"path": paths})


def _create_error_rows(failures: list[ReadFailure]) -> RowBlock:
    file_indices, page_indices, _, tile_blocks, _ = zip(*failures, strict=True)
    corners = np.array(
        [(block.top, block.left) if block else (np.nan, np.nan) for block in tile_blocks]
    )
    columns = {"index": np.array(page_indices), "row": corners[:, 0], "col": corners[:, 1]}
    return RowBlock(np.array(file_indices), columns, np.empty((len(failures), 0)))
