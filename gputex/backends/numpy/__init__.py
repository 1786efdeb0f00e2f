"""The CPU backend: NumPy, with Numba for the pixel loops."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gputex.backends.base import Array, BatchSlot
from gputex.backends.numpy.slots import HostSlot, limit_blas_threads


class NumpyBackend:
    name = "numpy"
    description = "CPU"
    xp: Any = np
    chunk_bytes = 1 << 20  # stays in a core's cache
    min_chunk_bytes = 128 << 10
    max_concurrent_calls = 1  # one call occupies every thread
    has_fast_float64 = True
    size_classes_per_octave = 2

    def activate(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def wrap_device_array(self, array: Any) -> Array:
        return np.asarray(array)

    def to_host(self, array: Array) -> Any:
        return array

    def get_free_bytes(self) -> float:
        return math.inf

    def trim_caches(self, max_bytes: int) -> None:
        pass

    def get_slot_count(self, thread_count: int) -> int:
        return thread_count

    def enter_parallel_section(self, slot_count: int) -> AbstractContextManager[Any]:
        return limit_blas_threads() if slot_count > 1 else nullcontext()

    def acquire_slot(self, copy_thread_count: int) -> AbstractContextManager[BatchSlot]:
        return nullcontext(HostSlot())

    def pin_memory(self, array: Any) -> AbstractContextManager[Any]:
        return nullcontext()


BACKEND = NumpyBackend()
