"""The stages between decoding and writing: group task results into batches, and compute them."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from contextvars import copy_context
from typing import Any

import numpy as np

from gputex.backends import choose_backend
from gputex.config import get_config
from gputex.execution.context import memory_fraction
from gputex.io.image_batch import ImageBatch, merge_adjacent_batches
from gputex.jobs.reading.tasks import TaskResult, merge_task_results

_MAX_FILES_PER_BATCH = 8192
_MIN_PART_COUNT = 16  # so that an interrupted job keeps most of its work


def group_task_results(
    task_results: Iterable[TaskResult], max_bytes: int, get_file_count: Callable[[], int]
) -> Iterator[TaskResult]:
    """Merge consecutive `task_results` up to `max_bytes`, but never across a partition boundary."""
    group: list[TaskResult] = []
    file_count = byte_count = 0
    for task_result in task_results:
        task = task_result.task
        if (
            group
            and task.file_indices
            and task.file_indices[0] > group[-1].task.file_indices[-1] + 1
        ):
            yield merge_task_results(group)  # a resumed job skips completed files
            group, file_count, byte_count = [], 0, 0
        if task.file_indices:
            group.append(task_result)
            file_count += 0 if task.partition else len(task.file_indices)
            byte_count += task_result.byte_count
        max_file_count = min(_MAX_FILES_PER_BATCH, get_file_count() // _MIN_PART_COUNT)
        is_full = byte_count + task_result.byte_count > max_bytes or (
            not task.partition and file_count + len(task.file_indices) > max_file_count
        )
        if group and (
            is_full
            or task_result.large_file_pages
            or (task.partition and not task.partition.is_partial)
        ):
            yield merge_task_results(group)
            group, file_count, byte_count = [], 0, 0
    if group:
        yield merge_task_results(group)


def compute_task_results(
    task_results: Iterable[TaskResult], compute: Callable[[ImageBatch], list[Any]], ring: np.ndarray
) -> Generator[TaskResult, None, None]:
    """Yield `task_results` in order, with their batches replaced by the outputs of `compute`.

    `ring`, the shared memory of the batches, is pinned once a job has filled a quarter of it.
    """
    backend = choose_backend(get_config()["backend"])
    call_count = backend.max_concurrent_calls
    lock, unpinned_bytes = threading.Lock(), 0

    def compute_task_result(task_result: TaskResult) -> TaskResult:
        nonlocal unpinned_bytes
        memory_fraction.set(1 / call_count)
        batches, task_result.outputs = merge_adjacent_batches(task_result.outputs), []
        with lock:
            previous_bytes = unpinned_bytes
            unpinned_bytes += sum(_count_shared_bytes(batch, ring) for batch in batches)
            should_pin = previous_bytes < ring.nbytes // 4 <= unpinned_bytes
        if should_pin:
            pinned_memory.enter_context(backend.pin_memory(ring))
        task_result.outputs = [result for batch in batches for result in compute(batch)]
        return task_result

    with (
        ExitStack() as pinned_memory,
        closing(map_in_order(compute_task_result, task_results, call_count)) as computed_results,
    ):
        yield from computed_results


def _count_shared_bytes(batch: ImageBatch, ring: np.ndarray) -> int:
    is_shared = not isinstance(batch.pixels, list) and np.may_share_memory(batch.pixels, ring)
    return batch.pixels.nbytes if is_shared else 0


def merge_sections(task_results: Iterable[TaskResult]) -> Iterator[TaskResult]:
    """Merge the sections of each partition, and drop `task_results` that have no files."""
    sections: list[TaskResult] = []
    for task_result in task_results:
        if task_result.task.file_indices:
            sections.append(task_result)
            if not (task_result.task.partition and task_result.task.partition.is_partial):
                yield merge_task_results(sections)
                sections = []


def map_in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Generator[Result, None, None]:
    """Yield `function(item)` for `items` in order, computed in `thread_count` threads."""
    futures: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count, thread_name_prefix="gputex-stage") as pool:
        try:
            for item in items:
                futures.append(pool.submit(copy_context().run, function, item))
                while futures and (len(futures) > thread_count or futures[0].done()):
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
