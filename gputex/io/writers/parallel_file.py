"""Positional writes to one file from a thread pool, with writeback in the background."""

import os
import threading
from collections import deque
from collections.abc import Buffer, Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

_BUFFER_BYTES = 4096  # larger segments are written without a copy
_SYNC_INTERVAL_BYTES = 32 << 20
# Bounds the unsynchronized data to 1 GiB, and with it the delay of an interrupt.
_MAX_PENDING_SYNCS = 32
# One fsync submits data while the other waits for the journal commit and the device flush.
_SYNC_THREAD_COUNT = 2

type WriteTask = Callable[["ParallelFile"], None]


class ParallelFile:
    """An existing file that the tasks of `write_in_parallel` write to concurrently."""

    def __init__(self, path: Path, submit_sync: Callable[[], Future[None]]) -> None:
        self._path, self._submit_sync = path, submit_sync
        self._lock, self._unsynced_bytes = threading.Lock(), 0
        self.pending_syncs: deque[Future[None]] = deque()

    def write_segments(self, segments: Iterable[tuple[int, Buffer]]) -> None:
        """Write each (offset, C-contiguous data) pair. Thread-safe for disjoint byte ranges."""
        # Each call opens a separate descriptor, because Windows has no os.pwrite. The file is not
        # memory-mapped, because a full disk would then raise SIGBUS.
        with self._path.open("r+b", buffering=_BUFFER_BYTES) as file:
            byte_count = 0
            for offset, data in segments:
                file.seek(offset)
                byte_count += file.write(data)
        with self._lock:
            self._unsynced_bytes += byte_count
            if self._unsynced_bytes >= _SYNC_INTERVAL_BYTES:
                self._unsynced_bytes = 0
                self.pending_syncs.append(self._submit_sync())
                if len(self.pending_syncs) > _MAX_PENDING_SYNCS:
                    self.pending_syncs.popleft().result()


def write_in_parallel(path: Path, batches: Iterable[list[WriteTask]], thread_count: int) -> None:
    """Run the tasks of each batch on `thread_count` threads while `batches` produces the next.

    At most two batches are alive at a time. Tasks start in order, so a task may wait for an
    earlier one. All threads have exited when this function returns or raises. The caller
    is responsible for the final fsync.
    """
    with ExitStack() as stack:
        descriptor = stack.enter_context(path.open("r+b")).fileno()
        sync_pool = ThreadPoolExecutor(_SYNC_THREAD_COUNT, "gputex-sync")
        stack.callback(sync_pool.shutdown, cancel_futures=True)
        write_pool = ThreadPoolExecutor(thread_count, "gputex-write")
        stack.callback(write_pool.shutdown, cancel_futures=True)
        file = ParallelFile(path, lambda: sync_pool.submit(os.fsync, descriptor))
        previous_futures: list[Future[None]] = []
        for tasks in batches:
            futures = [write_pool.submit(task, file) for task in tasks]
            _wait_for_futures(previous_futures)
            previous_futures = futures
        _wait_for_futures(previous_futures)
    # Linux reports a writeback error once, so the final fsync would not repeat it.
    _wait_for_futures(future for future in file.pending_syncs if not future.cancelled())


def _wait_for_futures(futures: Iterable[Future[None]]) -> None:
    for future in futures:
        future.result()
