"""Batch slots on the CPU, which reads contiguous input in place."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from gputex.backends.base import Array
from gputex.io.mapped_files import copy_from_memory_map

_limit_lock = threading.Lock()


class HostSlot:
    def upload(self, array: Any) -> Array:
        return np.ascontiguousarray(copy_from_memory_map(array))

    def run(self, compute: Callable[[], Array]) -> Any:
        return compute()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, because each slot already runs in a separate thread."""
    # The limit is process-wide: of overlapping calls only the first sets and restores it.
    if not _limit_lock.acquire(blocking=False):
        yield
        return
    try:
        with _get_thread_controller().limit(limits=1, user_api="blas"):
            yield
    finally:
        _limit_lock.release()


@cache
def _get_thread_controller() -> ThreadpoolController:
    return ThreadpoolController()
