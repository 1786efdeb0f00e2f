"""The ring of batch slots of one GPU. Each slot has a stream and pinned staging memory."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import cupy
import numpy as np
from numpy.lib.array_utils import byte_bounds

from gputex.backends.base import Array
from gputex.io.parallel_copy import copy_in_parallel

_ALIGNMENT = 256
_MAX_IDLE_SLOTS = 16


class CudaSlot:
    def __init__(self, ring: "SlotRing") -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.staging = _PinnedBuffer()
        self.copy_thread_count = 1
        self._ring = ring

    def upload(self, array: np.ndarray) -> Array:
        source = array
        if not self._ring.is_pinned(array):
            source = self.staging.allocate(array.shape, array.dtype)
            copy_in_parallel(source, array, self.copy_thread_count)
        device_array = cupy.empty(array.shape, array.dtype)
        device_array.set(source, self.stream)
        return device_array

    def run(self, compute: Callable[[], Array]) -> np.ndarray:
        # Threads that launch concurrently contend for the GIL, and are slower than one thread.
        with self._ring.dispatch_lock:
            device_result = compute()
        result = self.staging.allocate(device_result.shape, device_result.dtype)
        device_result.get(self.stream, out=result, blocking=False)
        self.stream.synchronize()
        self.staging.reset()
        return result


class _PinnedBuffer:
    """A bump allocator that grows to the size of the largest batch."""

    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []
        self._offset = 0

    @property
    def nbytes(self) -> int:
        return sum(block.size for block in self._blocks)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        byte_count = math.prod(shape) * dtype.itemsize
        end = self._offset + byte_count
        if not self._blocks or end > self._blocks[-1].size:
            # Earlier blocks stay allocated until `reset`: transfers may still read them.
            self._blocks.append(_allocate_pinned(end + end // 16 + _ALIGNMENT))
        memory = self._blocks[-1][self._offset : end]
        self._offset = end + -end % _ALIGNMENT
        return memory.view(dtype).reshape(shape)

    def reset(self) -> None:
        """Make the memory reusable. All transfers must have finished."""
        del self._blocks[:-1]
        self._offset = 0


def _allocate_pinned(byte_count: int) -> np.ndarray:
    """Bypass CuPy's pinned pool, which rounds up to a power of two and never shrinks."""
    pointer = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(byte_count), 0)
    return np.frombuffer(pointer, np.uint8, byte_count)


class SlotRing:
    """Slots are reused between calls: pinning is slow, and CuPy caches device memory by stream."""

    def __init__(self, device: int) -> None:
        self.dispatch_lock = threading.Lock()
        self._device = device
        self._idle_lock = threading.Lock()
        self._idle_slots: list[CudaSlot] = []
        self._pinned_ranges: list[tuple[int, int]] = []

    @contextmanager
    def acquire_slot(self, copy_thread_count: int) -> Iterator[CudaSlot]:
        with cupy.cuda.Device(self._device):
            with self._idle_lock:
                slot = self._idle_slots.pop() if self._idle_slots else CudaSlot(self)
            slot.copy_thread_count = copy_thread_count
            try:
                with slot.stream:
                    yield slot
            except BaseException:
                slot.stream.synchronize()
                slot.staging.reset()
                raise
            finally:
                with self._idle_lock:
                    self._idle_slots.append(slot)

    @contextmanager
    def pin_memory(self, array: np.ndarray) -> Iterator[None]:
        start, end = bounds = byte_bounds(array)
        try:
            cupy.cuda.runtime.hostRegister(start, end - start, 0)
        except cupy.cuda.runtime.CUDARuntimeError:  # some sandboxes forbid it; uploads then stage
            yield
            return
        self._pinned_ranges.append(bounds)
        try:
            yield
        finally:
            self._pinned_ranges.remove(bounds)
            cupy.cuda.runtime.hostUnregister(start)

    def is_pinned(self, array: np.ndarray) -> bool:
        """Return whether the device can read `array` without a staging copy."""
        if not (self._pinned_ranges and array.flags.c_contiguous):
            return False
        start, end = byte_bounds(array)
        return any(low <= start and end <= high for low, high in self._pinned_ranges)

    def trim_cache(self, max_bytes: int) -> None:
        """Free idle slots, least recently used first, until `max_bytes` stay pinned at most."""
        with self._idle_lock:
            slots = self._idle_slots
            while (
                len(slots) > _MAX_IDLE_SLOTS
                or sum(slot.staging.nbytes for slot in slots) > max_bytes
            ):
                cupy.get_default_memory_pool().free_all_blocks(slots.pop(0).stream)
