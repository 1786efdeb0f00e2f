"""The unit of work of a job (a range of files, or a partition of one file) and its result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from hashlib import blake2b
from operator import or_
from typing import Any, NamedTuple

from gputex.io.blocks import Block
from gputex.io.entries import EntryList, Fingerprint, concatenate_fingerprints
from gputex.io.image_batch import InputTraits
from gputex.io.image_metadata import ImageMetadata
from gputex.io.writers.part_metadata import Position
from gputex.jobs.reading.tiling import FilePartition, PageGroup


class Task(NamedTuple):
    file_indices: Sequence[int]
    entries: EntryList
    label_entries: EntryList  # empty unless the job computes object features
    partition: FilePartition | None = None
    byte_count: int = 0  # estimated size after decoding
    is_sample: bool = False  # if true, images are not tiled and the task is never truncated

    def select_files(self, file_slice: slice) -> "Task":
        """Return a task for the files in `file_slice`, keeping `byte_count` as an upper bound."""
        return self._replace(
            file_indices=self.file_indices[file_slice],
            entries=self.entries.select(file_slice),
            label_entries=self.label_entries.select(file_slice),
        )

    @property
    def start(self) -> Position:
        return self.file_indices[0], self.partition.start_index if self.partition else 0

    @property
    def end(self) -> Position:
        """Position at which the next task starts."""
        if self.partition and self.partition.end_index < self.partition.total_count:
            return self.file_indices[0], self.partition.end_index
        return self.file_indices[-1] + 1, 0

    @property
    def completed_file_count(self) -> float:
        """Number of files of the job that are complete after this task; may be fractional."""
        if self.partition:
            return self.file_indices[0] + self.partition.end_index / self.partition.total_count
        return self.file_indices[-1] + 1 if self.file_indices else 0

    @property
    def is_mapped(self) -> bool:
        """Whether the task is a partition of a memory-mapped file, which needs no decoding."""
        return self.partition is not None and self.partition.is_mapped


class ReadFailure(NamedTuple):
    file_index: int
    page_index: int
    reason: str
    block: Block | None = None
    is_tile_error: bool = True  # false if the cause affects every section of the page


class TaskFingerprint(NamedTuple):
    images: Fingerprint
    labels: Fingerprint

    @classmethod
    def from_task(cls, task: Task) -> "TaskFingerprint":
        return cls(task.entries.get_fingerprint(), task.label_entries.get_fingerprint())

    def compute_digest(self) -> str:
        """Return the digest that a journal part stores. The order is part of format 1."""
        images, labels = self.images, self.labels
        return compute_digest(images.entries + labels.entries + images.sidecars + labels.sidecars)


def compute_digest(content: bytes) -> str:
    return blake2b(content, digest_size=16).hexdigest()


@dataclass
class TaskResult:
    task: Task  # truncated to the files that were read
    fingerprint: TaskFingerprint
    outputs: list[Any] = field(default_factory=list)  # batches, or the results computed from them
    failures: list[ReadFailure] = field(default_factory=list)
    unopened_files: set[int] = field(default_factory=set)  # missing, or permission denied
    traits: InputTraits = InputTraits.NONE
    byte_count: int = 0  # size of the decoded batches
    large_file_pages: list[PageGroup] | None = None  # of the large file that stopped reading
    file_metadata: dict[ImageMetadata, int] = field(default_factory=dict)
    """The distinct metadata of the files, each with the index of one file that declares it."""
    pixel_count: int = 0  # of the tiled images whose first tile is in this task
    covered_pixel_count: int = 0  # of those pixels, the ones in at least one tile


def merge_task_results(task_results: Sequence[TaskResult]) -> TaskResult:
    """Merge `task_results` of consecutive file ranges, or of the sections of one partition."""
    if len(task_results) == 1:
        return task_results[0]
    task, fingerprint = task_results[-1].task, task_results[0].fingerprint
    if task.partition is None:
        task = task._replace(
            file_indices=range(task_results[0].task.file_indices[0], task.file_indices[-1] + 1),
            entries=EntryList.concatenate(task_result.task.entries for task_result in task_results),
            label_entries=EntryList.concatenate(
                task_result.task.label_entries for task_result in task_results
            ),
        )
        fingerprint = TaskFingerprint(
            concatenate_fingerprints(
                [task_result.fingerprint.images for task_result in task_results]
            ),
            concatenate_fingerprints(
                [task_result.fingerprint.labels for task_result in task_results]
            ),
        )
    failures: dict[Any, ReadFailure] = {}
    for failure in (failure for task_result in task_results for failure in task_result.failures):
        failures.setdefault(
            failure if failure.is_tile_error else failure._replace(block=None), failure
        )
    return TaskResult(
        task,
        fingerprint,
        [output for task_result in task_results for output in task_result.outputs],
        list(failures.values()),
        set().union(*(task_result.unopened_files for task_result in task_results)),
        reduce(or_, (task_result.traits for task_result in task_results)),
        file_metadata=reduce(or_, (task_result.file_metadata for task_result in task_results)),
        pixel_count=sum(task_result.pixel_count for task_result in task_results),
        covered_pixel_count=sum(task_result.covered_pixel_count for task_result in task_results),
    )
