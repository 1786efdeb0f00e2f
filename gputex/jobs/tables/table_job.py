"""Run a job that writes one row per tile or object, and resume it after an interruption."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from gputex.errors import BackendError, InputError
from gputex.io.containers.base import list_container_paths
from gputex.io.entries import InputEntry
from gputex.io.formats import ALL_SUFFIXES
from gputex.io.formats.base import wrap_read_errors
from gputex.io.image_batch import InputTraits
from gputex.io.polygons import is_polygon_file
from gputex.io.sources import FileListing, SourceOptions
from gputex.io.storage import is_url
from gputex.io.writers.atomic import check_output, check_output_path
from gputex.io.writers.journal import Journal, PendingRange
from gputex.io.writers.part_metadata import PartMetadata
from gputex.io.writers.tables import WriteFunction, check_table_path
from gputex.jobs.reading.dataset_reader import DatasetReader, ProgressCallback
from gputex.jobs.reading.scene_reader import LABEL_READ_OPTIONS, open_scene
from gputex.jobs.reading.tasks import TaskFingerprint, TaskResult
from gputex.jobs.reading.tiling import TilingOptions
from gputex.jobs.tables.coordinates import GeometryIndex, write_table_with_coordinates
from gputex.jobs.tables.job_state import JobState, describe_first_change, serialize_job_state
from gputex.jobs.tables.row_builders import RowBuilder
from gputex.jobs.tables.table_builder import TableBuilder
from gputex.jobs.workers import dask_cluster
from gputex.jobs.workers.pipeline import map_in_order

_MAX_EARLY_PARTS = 256  # written before the listing is complete


@dataclass(frozen=True)
class TableJob:
    inputs: Sequence[Path]
    output: Path
    tiling: TilingOptions = field(default_factory=TilingOptions)
    overwrite: bool = False
    progress: ProgressCallback | None = None
    scheduler: str | None = None
    cluster_backend: str | None = None  # None selects the backend on each worker
    start_backend: Callable[[], None] = lambda: None  # called while the decode processes start
    recipe_name: str | None = None  # an input, if it is a path
    json_path: Path | None = None  # a second output, which the caller writes
    preview_path: Path | None = None  # the same
    dataset_name: str | None = None  # see SourceOptions

    def start_listing(self, vector_suffixes: Iterable[str] = ()) -> FileListing:
        """Validate the output path and the mask, and return the listing of the inputs."""
        check_table_path(self.output, vector_suffixes)
        check_output_path(self.output)
        if self.tiling.mask:
            with ExitStack() as resources, wrap_read_errors(self.tiling.mask):
                if is_polygon_file(self.tiling.mask):
                    from gputex.io.polygons.files import read_features

                    read_features(self.tiling.mask, None)
                else:
                    open_scene(InputEntry(self.tiling.mask), resources, LABEL_READ_OPTIONS)
        return FileListing(self.inputs, options=SourceOptions(self.dataset_name))


@dataclass
class TableSummary:
    row_count: int  # without error rows
    resumed_count: int  # rows computed by an earlier run
    error_count: int
    first_error: str | None
    empty_file_count: int
    label_counts: Counter[str]
    traits: InputTraits
    uncovered_fraction: float = 0.0  # of the pixels of the tiled images, those in no tile
    class_areas: list[dict[str, Any]] = field(default_factory=list)  # only with `json_path`


class TableWriter:
    """Writes the rows from `reader` to the journal of `job`, and commits the journal."""

    def __init__(self, job: TableJob, journal: Journal, reader: DatasetReader) -> None:
        self._job, self._journal, self._reader = job, journal, reader
        self._schema: pa.Schema = None
        self._is_committed = journal.is_committed  # by an earlier run

    def check_output(self, *other_inputs: Path) -> None:
        """Raise `InputError` if the output exists, or is an input that has been listed so far."""
        job, reader = self._job, self._reader
        inputs = list(filter(None, (*job.inputs, *other_inputs, job.tiling.mask, job.recipe_name)))
        overwrite = job.overwrite or self._is_committed
        for output in filter(None, (job.output, job.json_path, job.preview_path)):
            # Listed files have image suffixes, so only a link can make one of them the output.
            has_image_suffix = output.resolve().name.lower().endswith(ALL_SUFFIXES)
            listed_paths = (
                name
                for entries in (reader.entries, reader.label_entries)
                for name, entry_reader in zip(entries.names, entries.readers, strict=True)
                if has_image_suffix or entry_reader.has_links
            )
            container_paths = list_container_paths(reader.entries)
            check_output(output, overwrite, chain(inputs, listed_paths, container_paths))

    def write_parts(self, row_builder: RowBuilder, computation: JobState) -> TableSummary:
        """Compute and write the parts that are missing from the journal, and return a summary."""
        job, journal, reader = self._job, self._journal, self._reader
        table_builder = TableBuilder(reader.task_reader, row_builder)
        self._schema = table_builder.schema
        task_results = self._start_tasks(table_builder, computation)
        resumed_count = row_count = sum(part.row_count for part in journal.parts.values())

        def write_part(task_result: TaskResult) -> tuple[float, int]:
            table, metadata = table_builder.create_part(task_result)
            journal.add_part(table, metadata)
            return task_result.task.completed_file_count, metadata.row_count

        with closing(map_in_order(write_part, task_results, thread_count=1)) as written_parts:
            for completed_file_count, part_row_count in written_parts:
                row_count += part_row_count
                if job.progress:
                    job.progress(completed_file_count / len(reader.entries), row_count)
        return _summarize_parts(list(journal.parts.values()), resumed_count)

    def commit(self, summary: TableSummary, write_output: WriteFunction | None = None) -> None:
        """Write the output, without the optional columns that no row needs."""
        is_needed = {"index": InputTraits.STACK in summary.traits, "error": summary.error_count}
        fields = [field for field in self._schema if is_needed.get(field.name, True)]
        if write_output is None:
            reader = self._reader
            index = GeometryIndex(reader.entries, reader.task_reader.tiling, needs_tile_size=False)
            write_output = partial(write_table_with_coordinates, index)
        self._journal.commit(pa.schema(fields), write_output)

    def _start_tasks(
        self, table_builder: TableBuilder, computation: JobState
    ) -> Iterator[TaskResult]:
        reader = self._reader
        if self._journal.read_job_state() or self._job.scheduler:
            self._begin_journal(computation)
            pending_ranges = self._journal.find_pending_ranges(len(reader.entries))
            if self._job.scheduler:
                return self._compute_on_cluster(self._job.scheduler, table_builder, pending_ranges)
            return reader.process_files(table_builder.compute_rows, pending_ranges)
        self._journal.begin({}, self._is_part_current)
        return self._start_new_job(reader.process_files(table_builder.compute_rows), computation)

    def _start_new_job(
        self, task_results: Iterator[TaskResult], computation: JobState
    ) -> Iterator[TaskResult]:
        """Yield `task_results`. The job state hashes the listing, so store it when that ends."""
        for _ in range(_MAX_EARLY_PARTS):
            if self._reader.listing.is_complete:
                break
            yield from islice(task_results, 1)
        self._journal.store_job_state(self._create_job_state(computation))
        yield from task_results

    def _create_job_state(self, computation: JobState) -> JobState:
        reader = self._reader
        entry_lists = reader.listing.list_until(), reader.label_entries
        self.check_output()
        task_reader = reader.task_reader
        assert task_reader.pixel_format
        return serialize_job_state(
            entry_lists, task_reader.tiling, task_reader.pixel_format, computation
        )

    def _begin_journal(self, computation: JobState) -> None:
        job, journal, state = self._job, self._journal, self._create_job_state(computation)
        if change := describe_first_change(journal.read_job_state(), state):
            if not job.overwrite:
                raise InputError(
                    f"The unfinished job for {job.output} has a different {change}. Repeat its "
                    "command on the same files to resume it, choose a different output, or pass "
                    "--overwrite to restart."
                )
            journal.discard()
        journal.begin(state, self._is_part_current)

    def _is_part_current(self, part: PartMetadata) -> bool:
        end_file_index, end_partition_index = part.end
        file_slice = slice(part.start[0], end_file_index + bool(end_partition_index))
        fingerprint = TaskFingerprint(
            self._reader.entries.select(file_slice).get_fingerprint(),
            self._reader.label_entries.select(file_slice).get_fingerprint(),
        )
        is_unchanged = part.fingerprint_digest == fingerprint.compute_digest()
        return is_unchanged and not any(map(self._is_readable, part.unopened_files))

    def _is_readable(self, file_index: int) -> bool:
        entry_lists = self._reader.entries, self._reader.label_entries
        return all(entries[file_index].is_readable() for entries in entry_lists if entries)

    def _compute_on_cluster(
        self, address: str, table_builder: TableBuilder, pending_ranges: list[PendingRange]
    ) -> Iterator[TaskResult]:
        reader = self._reader
        table_builder = replace(
            table_builder,
            task_reader=replace(table_builder.task_reader, base_directory=os.getcwd()),
        )
        local_paths = (os.path.abspath(path) for path in self._job.inputs if not is_url(path))
        with dask_cluster.connect_to_cluster(address, next(local_paths, None)) as client:
            workers = dask_cluster.DaskCluster(
                client, table_builder.run_task, self._job.cluster_backend
            )
            for task_result in reader.process_on_cluster(workers, pending_ranges):
                for failure in task_result.failures:
                    if failure.file_index in task_result.unopened_files and self._is_readable(
                        failure.file_index
                    ):
                        raise BackendError(
                            f"A worker cannot open {reader.entries.names[failure.file_index]} "
                            f"({failure.reason}), although it is readable on this machine. "
                            "Mount the inputs at the same path on every worker."
                        )
                yield task_result


def _summarize_parts(parts: list[PartMetadata], resumed_count: int) -> TableSummary:
    parts.sort(key=lambda part: part.start)
    label_counts, traits = Counter[str](), InputTraits.NONE
    for part in parts:
        label_counts.update(part.label_counts)
        traits |= part.traits
    pixel_count = sum(part.pixel_count for part in parts)
    uncovered_count = pixel_count - sum(part.covered_pixel_count for part in parts)
    return TableSummary(
        row_count=sum(part.row_count for part in parts),
        resumed_count=resumed_count,
        error_count=sum(part.error_count for part in parts),
        first_error=next((part.first_error for part in parts if part.first_error), None),
        empty_file_count=sum(part.empty_file_count for part in parts),
        label_counts=label_counts,
        traits=traits,
        uncovered_fraction=uncovered_count / max(1, pixel_count),
    )
