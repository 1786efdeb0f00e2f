"""The shared memory in which decode processes pass pixels to the main process."""

import ctypes
import mmap
import os
import pickle
import sys
import weakref
from collections.abc import Sequence
from multiprocessing.heap import Arena
from typing import Any, NamedTuple

import numpy as np

_ALIGNMENT = 8  # the largest item size
_MFD_CLOEXEC = 1


class Region(NamedTuple):
    start: int
    end: int


def create_arena(byte_count: int) -> Arena:
    """Create up to `byte_count` bytes of sparse, anonymous shared memory, freed on last close."""
    if sys.platform != "linux":
        return Arena(byte_count)
    import resource

    if (size_limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
        byte_count = min(byte_count, size_limit)
    # A memfd is not subject to the size limit of /dev/shm. Standalone builds of Python lack
    # os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"gputex", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "memfd_create")
    os.ftruncate(descriptor, byte_count)
    arena = Arena(byte_count, descriptor)
    weakref.finalize(arena, os.close, descriptor)
    return arena


class RingAllocator:
    """Allocates consecutive regions of an arena. A region is free once no array refers to it.

    Allocation wraps around at `ring_bytes`, so that the same pages are reused. The rest of the
    arena is used only while the ring has no space.
    """

    def __init__(self, arena: Arena, ring_bytes: int) -> None:
        self._memory = memoryview(arena.buffer)
        self.ring = np.frombuffer(self._memory[:ring_bytes], np.uint8)
        self._allocations: list[tuple[Region, weakref.ref[np.ndarray]]] = []
        self._cursor = 0

    def allocate(self, byte_count: int) -> tuple[Region, np.ndarray]:
        """Return a region and its memory, both empty if the arena has no space."""
        self._allocations = [
            (region, reference)
            for region, reference in self._allocations
            if reference() is not None
        ]
        used_regions = sorted(region for region, _ in self._allocations)
        byte_count += -byte_count % _ALIGNMENT
        start = _find_gap(used_regions, self._cursor, len(self.ring), byte_count)
        if start is None:
            start = _find_gap(used_regions, 0, len(self._memory), byte_count)
        if start is None:
            return Region(0, 0), np.empty(0, np.uint8)
        region = Region(start, start + byte_count)
        memory = np.frombuffer(self._memory[start : region.end], np.uint8)
        self._allocations.append((region, weakref.ref(memory)))
        self._cursor = region.end
        return region, memory


def _find_gap(used_regions: Sequence[Region], start: int, end: int, byte_count: int) -> int | None:
    """Return the first offset from `start` that has `byte_count` free bytes before `end`."""
    for region in used_regions:
        if region.start >= start + byte_count:
            break
        start = max(start, region.end)
    return start if start + byte_count <= end else None


class RegionWriter:
    """Packs arrays into `memory`, in order. Arrays that do not fit stay in private memory."""

    def __init__(self, memory: Any = b"") -> None:
        self._memory = np.frombuffer(memory, np.uint8)
        self._offset = 0
        self.overflow_bytes = 0

    def append(self, array: np.ndarray) -> np.ndarray:
        """Return a C-contiguous copy of `array` in the region, or `array` if there is no space."""
        if array.base is self._memory:
            return array
        start = self._offset + -self._offset % array.itemsize
        end = start + array.nbytes
        if self.overflow_bytes or end > len(self._memory):
            self.overflow_bytes += array.nbytes
            return array
        # A read fault maps 16 pages at once, and a write fault only one.
        self._memory[start : end : 16 * mmap.PAGESIZE].tobytes()
        copy = np.ndarray(array.shape, array.dtype, self._memory, start)
        copy[...] = array
        self._offset = end
        return copy

    def stack(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Stack `arrays`, the latest results of `append`, which have the same shape and dtype."""
        first = arrays[0]
        if self.overflow_bytes:
            return np.array(arrays) if len(arrays) > 1 else first[None]
        start = self._offset - len(arrays) * first.nbytes
        return np.ndarray((len(arrays), *first.shape), first.dtype, self._memory, start)

    def serialize(self, value: Any) -> tuple[bytes, list[Region]]:
        """Pickle `value`. Arrays in the region are replaced by their offsets within it."""
        regions: list[Region] = []
        base_address = _get_address(self._memory)

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            data = np.frombuffer(buffer.raw(), np.uint8)
            start = _get_address(data) - base_address
            if not 0 <= start < self._offset:
                return True
            regions.append(Region(start, start + data.size))
            return False

        return pickle.dumps(value, protocol=5, buffer_callback=is_in_band), regions


def deserialize_from_region(content: bytes, regions: Sequence[Region], memory: np.ndarray) -> Any:
    """Invert `RegionWriter.serialize`. The arrays of the result are views of `memory`."""
    return pickle.loads(content, buffers=[memory[start:end] for start, end in regions])


def is_adjacent(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether `second` continues `first` in memory, along axis 0."""
    return (
        (first.shape[1:], first.dtype) == (second.shape[1:], second.dtype)
        and first.flags.c_contiguous
        and second.flags.c_contiguous
        and _get_address(first) + first.nbytes == _get_address(second)
    )


def concatenate_adjacent(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate `arrays` without a copy. Each consecutive pair must satisfy `is_adjacent`."""
    return np.asarray(_ArraySpan(arrays))


class _ArraySpan:
    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._arrays = arrays  # keeps all their regions allocated
        shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
        self.__array_interface__ = arrays[0].__array_interface__ | {"shape": shape}


def _get_address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]
