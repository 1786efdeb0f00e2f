"""The chunk loop: processes any input in chunks, within a memory budget, on either backend."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from gputex.backends.base import Array, Backend
from gputex.config import MAX_THREADS
from gputex.execution.context import ExecutionContext
from gputex.io.mapped_files import copy_from_memory_map
from gputex.io.parallel_copy import copy_in_parallel

type Index = slice | np.ndarray
type Upload = Callable[[Any], Array]

_MAX_WORKING_CHUNKS = 16  # working memory, in input chunks; more only adds cache misses


class ShapeBucket(NamedTuple):
    """Items with a common shape after padding, which can be stacked in one chunk."""

    indices: Sequence[int] | np.ndarray
    values_per_item: int
    bytes_per_item: int
    items_per_read: int = 1  # this many consecutive items have the same read cost as one


class ChunkSource(Protocol):
    context: ExecutionContext
    item_count: int
    is_on_device: bool  # if True, the results also remain on the device

    def list_buckets(self, allow_padding: bool = True) -> list[ShapeBucket]: ...

    def load(self, index: Index, upload: Upload) -> Any:
        """Load the items at `index`, which must belong to one bucket, onto the backend."""


class MemoryEstimate(NamedTuple):
    """The working memory of a chunk function, and whether it accepts padded images."""

    bytes_per_value: int = 0
    bytes_per_item: int = 0
    allows_padding: bool = True

    def add_item_bytes(self, byte_count: int) -> "MemoryEstimate":
        return self._replace(bytes_per_item=self.bytes_per_item + byte_count)


def run_chunks(
    source: ChunkSource, chunk_function: Callable[[Any], Array], memory_estimate: MemoryEstimate
) -> Array:
    """Apply `chunk_function`, which returns one row per item, to a non-empty `source`."""
    backend = source.context.backend
    chunk_indices = _plan_chunks(source, memory_estimate)
    if source.is_on_device and len(chunk_indices) == 1:
        return chunk_function(source.load(chunk_indices[0], create_direct_upload(backend)))
    output = _OutputBuffer(source)
    run_batches(
        source,
        chunk_indices,
        source.load,
        lambda _, chunk: chunk_function(chunk),
        output.store_rows,
    )
    return output.array


def run_batches[Batch](
    source: ChunkSource,
    batches: list[Batch],
    load: Callable[[Batch, Upload], Any],
    compute: Callable[[Batch, Any], Array],
    store: Callable[[Batch, Array], None],
) -> None:
    """Load, compute and store each batch. May clear `batches`.

    Host input passes through the backend's batch slots, so that the three stages of different
    batches overlap. `store` receives a result on the device only if `source` is on the device.
    """
    backend = source.context.backend
    if source.is_on_device:
        for batch in batches:
            store(batch, compute(batch, load(batch, create_direct_upload(backend))))
        return
    remaining_batches = iter(batches)
    slot_count = min(get_slot_count(source), len(batches))

    def process_batches() -> None:
        try:
            with backend.acquire_slot(get_copy_thread_count(source)) as slot:
                for batch in remaining_batches:
                    store(batch, slot.run(partial(compute, batch, load(batch, slot.upload))))
        finally:
            batches.clear()  # after an error or Ctrl-C, this stops the other threads

    with backend.enter_parallel_section(slot_count):
        futures = [
            _get_thread_pool(os.getpid()).submit(process_batches) for _ in range(slot_count - 1)
        ]
        try:
            process_batches()
        finally:
            if futures:
                wait(futures)
    for future in futures:
        future.result()


def get_slot_count(source: ChunkSource) -> int:
    return (
        1
        if source.is_on_device
        else source.context.backend.get_slot_count(source.context.thread_count)
    )


def get_copy_thread_count(source: ChunkSource) -> int:
    """Return the number of threads for one slot's copies. About half the slots copy at a time."""
    thread_count, slot_count = source.context.thread_count, get_slot_count(source)
    return 2 * thread_count // slot_count if thread_count > slot_count else 1


def store_result(source: ChunkSource, target: Array, result: Array) -> None:
    """Copy the `result` of one batch into `target`, a view of the output for `source`."""
    if source.is_on_device:
        target[...] = result
    else:
        copy_in_parallel(target, result, get_copy_thread_count(source))


def create_nested_context(source: ChunkSource) -> ExecutionContext:
    """Return the context for a chunk loop that runs within one batch of `source`."""
    context = source.context
    max_working_bytes = _MAX_WORKING_CHUNKS * context.backend.chunk_bytes
    return ExecutionContext(
        context.backend, 1, min(context.memory_bytes // get_slot_count(source), max_working_bytes)
    )


def create_direct_upload(backend: Backend) -> Upload:
    """Return a function that uploads an array to `backend` on the current stream."""
    return lambda array: backend.xp.ascontiguousarray(
        backend.xp.asarray(copy_from_memory_map(array))
    )


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the persistent thread pool of `process_id`; a forked child needs a separate pool.

    Threads are reused because CuPy initializes cuBLAS once per thread.
    """
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="gputex")


def _plan_chunks(source: ChunkSource, memory_estimate: MemoryEstimate) -> list[Index]:
    backend, slot_count = source.context.backend, get_slot_count(source)
    budget_bytes = source.context.get_usable_bytes() // slot_count
    chunk_indices: list[Index] = []
    for bucket in source.list_buckets(memory_estimate.allows_padding):
        indices, bytes_per_item = bucket.indices, bucket.bytes_per_item
        # Device input is usually not copied.
        working_bytes = (
            memory_estimate.bytes_per_value * bucket.values_per_item
            + memory_estimate.bytes_per_item
            + (0 if source.is_on_device else bytes_per_item)
        )
        chunk_length = budget_bytes // max(working_bytes, 1)
        if not source.is_on_device:
            bytes_per_slot = max(
                len(indices) * bytes_per_item / slot_count, backend.min_chunk_bytes
            )
            chunk_length = min(
                chunk_length, math.ceil(min(backend.chunk_bytes, bytes_per_slot) / bytes_per_item)
            )
            chunk_length = min(
                chunk_length, _MAX_WORKING_CHUNKS * backend.chunk_bytes // working_bytes
            )
        chunk_length = max(1, int(chunk_length))
        chunk_count = math.ceil(len(indices) / chunk_length)
        chunk_length = math.ceil(len(indices) / chunk_count)  # equalize the lengths
        if bucket.items_per_read * working_bytes <= budget_bytes:
            chunk_length += -chunk_length % bucket.items_per_read
        for start in range(0, len(indices), chunk_length):
            item_indices = indices[start : start + chunk_length]
            chunk_indices.append(
                slice(item_indices.start, item_indices.stop)
                if isinstance(item_indices, range)
                else np.array(item_indices)
            )
    return chunk_indices


class _OutputBuffer:
    """The output array, allocated with the dtype and row shape of the first completed chunk."""

    def __init__(self, source: ChunkSource) -> None:
        self._source, self._lock = source, threading.Lock()
        self.array: Array = None

    def store_rows(self, index: Index, chunk_result: Array) -> None:
        source = self._source
        with self._lock:
            if self.array is None:
                xp = source.context.backend.xp if source.is_on_device else np
                self.array = xp.empty(
                    (source.item_count, *chunk_result.shape[1:]), chunk_result.dtype
                )
        if isinstance(index, slice):
            store_result(source, self.array[index], chunk_result)
        else:
            self.array[index] = chunk_result
