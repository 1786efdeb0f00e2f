"""Run tasks on workers and yield their results in order, recovering from worker crashes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from gputex.jobs.reading.tasks import ReadFailure, Task, TaskFingerprint, TaskResult
from gputex.jobs.reading.tiling import FilePartition, PageGroup, TilingOptions

PendingResult = Callable[[], TaskResult]
"""Blocks until a task completes, and returns its result."""
PartitionFunction = Callable[[int, list[PageGroup]], Iterable[FilePartition]]
"""Returns the partitions to read from a large file, given its index and page groups."""

_CRASH_REASON = "the process that read it crashed; it is corrupt, or too large for memory"
_MIN_TASKS_IN_FLIGHT = 2


class WorkerCrashError(Exception):
    """The process that ran a task died, possibly because of that task."""


class WorkerPool(Protocol):
    def submit_task(self, task: Task) -> PendingResult: ...

    def get_worker_count(self) -> int:
        """Return the number of tasks that run concurrently."""


@dataclass(frozen=True)
class Scheduler:
    workers: WorkerPool
    tiling: TilingOptions
    partition_file: PartitionFunction
    max_bytes: float
    """Limit on the estimated decoded bytes of the tasks in flight."""

    def run_in_order(self, tasks: Iterable[Task]) -> Iterator[TaskResult]:
        in_flight: deque[tuple[Task, PendingResult]] = deque()
        byte_count = 0
        for task in tasks:
            while len(in_flight) > 2 * self.workers.get_worker_count() or (
                len(in_flight) >= _MIN_TASKS_IN_FLIGHT
                and byte_count + task.byte_count > self.max_bytes
            ):
                byte_count -= in_flight[0][0].byte_count
                yield from self._finish_task(*in_flight.popleft())
            in_flight.append((task, self.workers.submit_task(task)))
            byte_count += task.byte_count
        while in_flight:
            yield from self._finish_task(*in_flight.popleft())

    def _finish_task(
        self, task: Task, wait_for_result: PendingResult, is_retry: bool = False
    ) -> Iterator[TaskResult]:
        """Yield the results of `task`. After two crashes, bisect it to find the failing file."""
        try:
            task_result = wait_for_result()
        except WorkerCrashError:
            midpoint = len(task.file_indices) // 2
            if is_retry and not midpoint:
                yield self._create_crash_result(task)
                return
            halves = [task.select_files(slice(midpoint)), task.select_files(slice(midpoint, None))]
            for subtask in halves if is_retry else [task]:
                yield from self._finish_task(
                    subtask, self.workers.submit_task(subtask), is_retry=True
                )
            return
        byte_count = max(task.byte_count, task_result.byte_count)
        yield task_result
        if (read_count := len(task_result.task.file_indices)) < len(task.file_indices):
            remainder = task.select_files(slice(read_count, None))._replace(byte_count=byte_count)
            yield from self.run_in_order(
                self._split_remainder(remainder, task_result.large_file_pages)
            )

    def _split_remainder(
        self, task: Task, large_file_pages: list[PageGroup] | None
    ) -> Iterator[Task]:
        """Split the unread files of `task` into smaller tasks, as they are probably also large."""
        if large_file_pages:
            first_file_task = task.select_files(slice(1))
            for partition in self.partition_file(first_file_task.file_indices[0], large_file_pages):
                byte_count = partition.estimate_bytes(large_file_pages)
                yield first_file_task._replace(partition=partition, byte_count=byte_count)
        files_per_task = len(task.file_indices) // 16 + 1
        for start in range(1 if large_file_pages else 0, len(task.file_indices), files_per_task):
            yield task.select_files(slice(start, start + files_per_task))

    def _create_crash_result(self, task: Task) -> TaskResult:
        partition = task.partition
        tile_blocks: list[Any] = [None]
        if partition:
            tile_blocks = self.tiling.list_tile_blocks(partition.block)
            tile_blocks = [block.scale(partition.scale) for block in tile_blocks]
        page_indices = partition.page_indices if partition else [0]
        failures = [
            ReadFailure(task.file_indices[0], page_index, _CRASH_REASON, tile_block)
            for page_index in page_indices
            for tile_block in tile_blocks
        ]
        return TaskResult(task, TaskFingerprint.from_task(task), failures=failures)
