"""Read the files of a job as tiles, in input order or as a random sample."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from gputex.config import get_config, resolve_thread_count
from gputex.errors import InputError
from gputex.inputs.tile_sources import PixelFormat, TileSource
from gputex.io.entries import EntryList
from gputex.io.formats.detection import WHOLE_IMAGE_SUFFIXES
from gputex.io.image_batch import BATCH_BYTES, ImageBatch, InputTraits, count_bytes
from gputex.io.image_metadata import ImageMetadata
from gputex.io.sources import FileListing
from gputex.io.writers.journal import PendingRange
from gputex.jobs.reading.pixel_formats import widen_format
from gputex.jobs.reading.scene_reader import PixelConverter
from gputex.jobs.reading.sections import regroup_partitions
from gputex.jobs.reading.task_reader import TaskReader
from gputex.jobs.reading.tasks import ReadFailure, Task, TaskResult
from gputex.jobs.reading.tile_batches import open_batch
from gputex.jobs.reading.tiling import PARTITION_BYTES, FilePartition, PageGroup, TilingOptions
from gputex.jobs.workers.pipeline import compute_task_results, group_task_results, merge_sections
from gputex.jobs.workers.process_pool import DecodeProcessPool
from gputex.jobs.workers.scheduler import PartitionFunction, Scheduler, WorkerPool
from gputex.quantization.sampling import SEED, count_images_to_sample

ProgressCallback = Callable[[float, int], None]
"""Called with the completed fraction of the job and the number of tiles processed."""

_MAX_FILES_PER_TASK = 2048
_MAX_TASK_BYTES, _MAX_BATCH_BYTES = 6 << 20, 32 << 20
_BATCHES_IN_RING = 5  # one being grouped, and those being computed or queued
_FILES_LISTED_PER_TASK = _MAX_FILES_PER_TASK
_MAX_DECODE_BYTES = 16 << 30
_SAMPLE_BATCH_BYTES = 1 << 18
_SAMPLE_TASK_COUNT = 64  # independent of the thread count, so the sample is reproducible
_FILES_PER_PROBE, _MAX_PROBED_FILES = 5, 256


class _PixelFormatChangedError(Exception):
    """A file requires a wider pixel format than the probed files. The argument is that format."""


class _ProbeResult(NamedTuple):
    format_counts: Counter[PixelFormat]
    file_bytes: int  # maximum decoded size of a file
    transfer_bytes: int  # maximum including mask and labels, over unpartitioned files


class DatasetReader:
    """Reader of all files of a job. Use it as a context manager, which terminates its workers.

    Samples are drawn from the first `sample_count` files: those already in `listing` at
    construction.
    """

    def __init__(
        self,
        listing: FileListing,
        task_reader: TaskReader,
        label_entries: EntryList | None = None,
        families: Any = (),
    ) -> None:
        """If `task_reader.pixel_format` is None, use the most common format of the probed files."""
        self.listing, self.families = listing, families
        self.label_entries = label_entries or EntryList()
        self.entries, self.sample_count = listing.entries, len(listing.entries)
        config = get_config()
        worker_count = resolve_thread_count(config["threads"])
        memory_bytes = config["memory_mb"] << 20
        first_names = self.entries.names[:worker_count]
        if all(name.lower().endswith(WHOLE_IMAGE_SUFFIXES) for name in first_names):
            # These formats cannot be partitioned between workers.
            worker_count = min(worker_count, len(self.entries))
        self._decode_bytes = min(memory_bytes // 2, _MAX_DECODE_BYTES)
        self._task_bytes = min(_MAX_TASK_BYTES, self._decode_bytes // (2 * worker_count + 1))
        self._batch_bytes = min(_MAX_BATCH_BYTES, memory_bytes // 4 // _BATCHES_IN_RING)
        total_batch_bytes = _BATCHES_IN_RING * self._batch_bytes
        ring_bytes = (2 * worker_count + 1) * self._task_bytes + total_batch_bytes
        self._resources = ExitStack()
        self._pool = DecodeProcessPool(
            task_reader, worker_count, self._decode_bytes + total_batch_bytes, ring_bytes
        )
        self._resources.callback(self._pool.close)
        self._can_restart = task_reader.pixel_format is None
        self.traits = InputTraits.NONE  # union over the task results so far
        self.file_metadata: dict[ImageMetadata, int] = {}  # likewise, starting with the probe

    def __enter__(self) -> "DatasetReader":
        return self

    def __exit__(self, *_: Any) -> None:
        self._resources.close()

    @property
    def task_reader(self) -> TaskReader:
        """The task reader, with its `pixel_format` determined."""
        if self._pool.task_reader.pixel_format is None:
            format_counts = self._probe_result.format_counts
            dtype, channel_count = format_counts.most_common(1)[0][0]
            has_color = channel_count == 1 and PixelFormat(dtype, 3) in format_counts
            self._pool.task_reader = replace(
                self._pool.task_reader,
                pixel_format=PixelFormat(dtype, 3 if has_color else channel_count),
            )
        return self._pool.task_reader

    def probe_files(self) -> None:
        """Read a few files, if that has not been done, which initializes `file_metadata`."""
        _ = self._probe_result

    def set_pixel_converter(self, convert_pixels: PixelConverter) -> None:
        """Apply `convert_pixels` to the files that are read from now on."""
        self._pool.task_reader = replace(self.task_reader, convert_pixels=convert_pixels)

    def process_files(
        self,
        compute: Callable[[ImageBatch], list[Any]],
        pending_ranges: Sequence[PendingRange] | None = None,
    ) -> Iterator[TaskResult]:
        """Yield task results with outputs from `compute`, for `pending_ranges` or else all files.

        Decoding, computing and the caller's loop run concurrently. Task results are in input order,
        but the outputs within a partition of a large file are not.
        """
        decoded_results = self._run_tasks(
            self._pool, pending_ranges, self._task_bytes, self._task_bytes
        )
        grouped_results = group_task_results(
            decoded_results, self._batch_bytes, lambda: len(self.entries)
        )
        computed_results = compute_task_results(grouped_results, compute, self._pool.allocator.ring)
        return merge_sections(self._resources.enter_context(closing(computed_results)))

    def process_on_cluster(
        self, cluster: WorkerPool, pending_ranges: Sequence[PendingRange] | None
    ) -> Iterator[TaskResult]:
        """Yield task results like `process_files`, but decode and compute on `cluster`."""
        return merge_sections(
            self._run_tasks(cluster, pending_ranges, BATCH_BYTES, PARTITION_BYTES)
        )

    def read_images(self) -> Iterator[ImageBatch]:
        """Yield the readable images of all files, in order and not yet split into tiles."""
        tasks = self._create_sample_tasks(range(len(self.entries)), 1)
        for task_result in self._run_sample_tasks(tasks, math.inf, None):
            yield from task_result.outputs

    def _run_tasks(
        self,
        workers: WorkerPool,
        pending_ranges: Sequence[PendingRange] | None,
        task_bytes: int,
        section_bytes: int,
    ) -> Iterator[TaskResult]:
        tiling = self.task_reader.tiling
        first_partitions = {
            pending.file_indices[0]: pending.first_partition for pending in pending_ranges or ()
        }

        def partition_file(
            file_index: int, page_groups: list[PageGroup]
        ) -> Iterator[FilePartition]:
            partitions = tiling.iter_partitions(
                page_groups, partial(range, first_partitions.get(file_index, 0))
            )
            return regroup_partitions(tiling, page_groups, partitions, section_bytes)

        file_count = (
            len(self.entries)
            if pending_ranges is None
            else sum(len(pending.file_indices) for pending in pending_ranges)
        )
        files_per_task = self._choose_files_per_task(
            file_count, 8 * workers.get_worker_count(), task_bytes
        )
        if pending_ranges is None:
            file_ranges = self._list_file_ranges(files_per_task)
        else:
            file_ranges = chain.from_iterable(
                _split_files(pending.file_indices, files_per_task) for pending in pending_ranges
            )
        file_bytes = self._probe_result.transfer_bytes
        tasks = (
            self._create_task(file_indices, len(file_indices) * file_bytes)
            for file_indices in file_ranges
        )
        return self._run_tasks_in_order(workers, tasks, partition_file)

    def _list_file_ranges(self, files_per_task: int) -> Iterator[Sequence[int]]:
        """Yield ranges of `files_per_task` files, listing incrementally so decoding can proceed."""
        start = 0
        while start < len(
            self.listing.list_until(len(self.entries) + max(files_per_task, _FILES_LISTED_PER_TASK))
        ):
            yield range(start, min(start + files_per_task, len(self.entries)))
            start += files_per_task

    def sample_tiles(self, pixel_count: float) -> Iterator[TileSource]:
        """Yield a seeded, unbiased sample of about `pixel_count` pixels.

        Both the files and the tiles within large files are sampled. File sizes are unknown before
        reading, so files are read in random order until the sample is large enough.
        """
        tiling_with_blanks = replace(self.task_reader.tiling, skip_blank=False, blank_spread=None)
        task_reader = replace(self.task_reader, tiling=tiling_with_blanks)
        rng = np.random.default_rng(SEED)
        self.probe_files()  # may extend sample_count to all files
        min_file_count = count_images_to_sample(pixel_count, math.inf, self.sample_count)
        file_order = array("I", range(self.sample_count))  # a list would be ten times as large
        rng.shuffle(np.frombuffer(file_order, np.uint32))
        files_per_task = self._choose_files_per_task(
            min_file_count, _SAMPLE_TASK_COUNT, BATCH_BYTES
        )
        tasks = self._create_sample_tasks(file_order, files_per_task)
        failures: list[ReadFailure] = []
        sampled_pixel_count = file_count = 0
        for task_result in self._run_sample_tasks(tasks, pixel_count, rng):
            failures, partition = failures or task_result.failures, task_result.task.partition
            for batch in task_result.outputs:
                # A file is subsampled only if it alone exceeds pixel_count.
                fraction = (
                    1
                    if partition
                    else min(1, pixel_count / _count_tile_pixels(tiling_with_blanks, batch))
                )
                select_indices = partial(_sample_indices, rng, fraction)
                try:
                    for tile_batch in open_batch(
                        task_reader, self.families, batch, _SAMPLE_BATCH_BYTES, select_indices
                    ):
                        sampled_pixel_count += tile_batch.tiles.count_pixels()
                        yield tile_batch.tiles
                except InputError as error:
                    failures = failures or [
                        ReadFailure(int(batch.file_indices[0]), 0, str(error).rstrip("."))
                    ]
            file_count += (
                0
                if partition
                else len(task_result.task.file_indices) + bool(task_result.large_file_pages)
            )
            if (
                sampled_pixel_count >= pixel_count
                and file_count >= min_file_count
                and not (task_result.large_file_pages or partition)
            ):
                return
        if failures and not sampled_pixel_count:
            raise self.create_read_error(failures[0])
        if not sampled_pixel_count:
            raise InputError(
                "The label files contain no objects. Use nonzero labels: 0 is the background."
            )

    def create_read_error(self, failure: ReadFailure) -> InputError:
        return InputError(
            f"Cannot read {self.entries.names[failure.file_index]}: {failure.reason}."
        )

    @cached_property
    def _probe_result(self) -> _ProbeResult:
        """Pixel formats and maximum sizes of the first file and a few randomly selected files."""
        file_count, rng = self.sample_count, np.random.default_rng(SEED)
        random_indices = rng.choice(
            file_count, min(file_count, _MAX_PROBED_FILES), replace=False
        ).tolist()
        file_order = list(dict.fromkeys([0, *random_indices]))
        format_counts, file_bytes, transfer_bytes, failures = Counter[PixelFormat](), 1, 0, []
        for file_indices in _split_files(file_order, _FILES_PER_PROBE):
            tasks = (
                self._create_task([file_index], 0, is_sample=True) for file_index in file_indices
            )
            for task_result in self._run_sample_tasks(tasks, 1, rng):
                failures += task_result.failures
                images = [image for batch in task_result.outputs for image in batch.pixels]
                decoded_bytes = (
                    PARTITION_BYTES
                    if task_result.large_file_pages
                    else sum(image.nbytes for image in images)
                )
                file_bytes = max(file_bytes, decoded_bytes)
                if not task_result.task.partition:
                    transfer_bytes = max(transfer_bytes, sum(map(count_bytes, task_result.outputs)))
                format_counts.update(
                    PixelFormat(image.dtype.name, image.shape[-1]) for image in images[:1]
                )
            if format_counts:
                return _ProbeResult(format_counts, file_bytes, transfer_bytes)
        if self.sample_count < len(self.listing.list_until()):
            self.sample_count = len(self.entries)
            return self._probe_result
        raise self.create_read_error(failures[0])

    def _choose_files_per_task(self, file_count: int, min_task_count: int, task_bytes: int) -> int:
        max_file_count = task_bytes // self._probe_result.file_bytes
        return max(1, min(max_file_count, _MAX_FILES_PER_TASK, file_count // min_task_count))

    def _create_task(
        self, file_indices: Sequence[int], byte_count: int, is_sample: bool = False
    ) -> Task:
        entries = self.entries.select(file_indices)
        label_entries = self.label_entries.select(file_indices)
        return Task(file_indices, entries, label_entries, None, byte_count, is_sample)

    def _create_sample_tasks(
        self, file_indices: Sequence[int], files_per_task: int
    ) -> Iterator[Task]:
        for task_file_indices in _split_files(file_indices, files_per_task):
            byte_count = len(task_file_indices) * self._probe_result.transfer_bytes
            yield self._create_task(task_file_indices, byte_count, is_sample=True)

    def _run_sample_tasks(
        self, tasks: Iterable[Task], pixel_count: float, rng: Any
    ) -> Iterator[TaskResult]:
        tiling = self._pool.task_reader.tiling

        def partition_file(_: int, page_groups: list[PageGroup]) -> Iterator[FilePartition]:
            tile_pixel_count = sum(
                len(group.page_indices) * tiling.count_tile_pixels(group.shape)
                for group in page_groups
            )
            if tile_pixel_count <= pixel_count:
                return tiling.iter_partitions(page_groups, range)
            return tiling.iter_partitions(
                page_groups,
                partial(_sample_indices, rng, pixel_count / tile_pixel_count),
                _SAMPLE_BATCH_BYTES,
            )

        return self._run_tasks_in_order(self._pool, tasks, partition_file)

    def _run_tasks_in_order(
        self, workers: WorkerPool, tasks: Iterable[Task], partition_file: PartitionFunction
    ) -> Iterator[TaskResult]:
        max_bytes = self._decode_bytes if workers is self._pool else math.inf
        scheduler = Scheduler(workers, self._pool.task_reader.tiling, partition_file, max_bytes)
        for task_result in scheduler.run_in_order(tasks):
            pixel_format = self._pool.task_reader.pixel_format
            if self._can_restart and (
                wider_format := widen_format(pixel_format, task_result.traits)
            ):
                raise _PixelFormatChangedError(wider_format)
            self.traits |= task_result.traits
            for metadata, file_index in task_result.file_metadata.items():
                self.file_metadata.setdefault(metadata, file_index)
            yield task_result


def _split_files(file_indices: Sequence[int], files_per_task: int) -> Iterator[Sequence[int]]:
    return (
        file_indices[start : start + files_per_task]
        for start in range(0, len(file_indices), files_per_task)
    )


def run_with_reader[Result](
    listing: FileListing,
    task_reader: TaskReader,
    run_job: Callable[[DatasetReader], Result],
    on_restart: Callable[[], None] = lambda: None,
    **reader_options: Any,
) -> Result:
    """Return `run_job(reader)`, with the pixel format determined from the files of `listing`.

    If a file requires a wider format, as a color image in a gray job does, call `on_restart` and
    rerun the job with that format.
    """
    try:
        with DatasetReader(listing, task_reader, **reader_options) as reader:
            return run_job(reader)
    except _PixelFormatChangedError as error:
        task_reader = replace(task_reader, pixel_format=error.args[0])
    on_restart()
    with DatasetReader(listing, task_reader, **reader_options) as reader:
        return run_job(reader)


def _count_tile_pixels(tiling: TilingOptions, batch: ImageBatch) -> int:
    if isinstance(batch.pixels, list):
        return sum(tiling.count_tile_pixels(image.shape) for image in batch.pixels)
    return len(batch.pixels) * tiling.count_tile_pixels(batch.pixels.shape[1:])


def _sample_indices(rng: np.random.Generator, fraction: float, count: int) -> np.ndarray:
    return np.sort(rng.choice(count, math.ceil(fraction * count), replace=False))
