"""The emulated device: its limits, memory and streams. Tests may modify `gpu`."""

import threading
import weakref
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Gpu:
    multiprocessor_count: int = 2
    shared_bytes: int = 227 << 10
    memory_bytes: int = 80 << 30
    used_bytes: int = 0
    launches: list = field(default_factory=list)
    device_synchronization_count: int = 0
    cached_bytes: int = 0
    pinned_bytes: int = 0
    registered_addresses: set = field(default_factory=set)
    operations: list = field(default_factory=list)
    """The name of each kernel, array function and transfer, and "synchronize" for each wait."""


gpu = Gpu()


class _ThreadState(threading.local):
    device = 0
    stream = None


_thread_state = _ThreadState()


class OutOfMemoryError(MemoryError):
    __module__ = "cupy.cuda.memory"


class CUDARuntimeError(RuntimeError):
    __module__ = "cupy_backends.cuda.api.runtime"


def track_allocation(values):
    owning_gpu, byte_count = gpu, values.nbytes
    if owning_gpu.used_bytes + byte_count > owning_gpu.memory_bytes:
        raise OutOfMemoryError(f"Out of memory allocating {byte_count} bytes")
    owning_gpu.used_bytes += byte_count
    weakref.finalize(
        values, lambda: setattr(owning_gpu, "used_bytes", owning_gpu.used_bytes - byte_count)
    )


def allocate_pinned(byte_count):
    owning_gpu, memory = gpu, np.full(byte_count, 0xA5, np.uint8)
    owning_gpu.pinned_bytes += byte_count
    weakref.finalize(
        memory, lambda: setattr(owning_gpu, "pinned_bytes", owning_gpu.pinned_bytes - byte_count)
    )
    return memory


def record_operation(name, stream=None):
    gpu.operations.append(name)
    (stream or get_current_stream()).done = False


class MemoryPool:
    def free_bytes(self):
        return gpu.cached_bytes

    def used_bytes(self):
        return 0

    def get_limit(self):
        return 0

    def free_all_blocks(self, stream=None):
        gpu.cached_bytes = 0


def hostRegister(address, byte_count, flags):
    gpu.registered_addresses.add(address)


def hostUnregister(address):
    gpu.registered_addresses.remove(address)


def getDevice():
    return _thread_state.device


def getDeviceProperties(device):
    return {"name": b"CPU shim", "totalGlobalMem": gpu.memory_bytes}


def memGetInfo():
    return gpu.memory_bytes - gpu.used_bytes, gpu.memory_bytes


def runtimeGetVersion():
    return 13000


class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = _thread_state.device if device is None else device

    @property
    def attributes(self):
        return {
            "MultiProcessorCount": gpu.multiprocessor_count,
            "MaxSharedMemoryPerBlockOptin": gpu.shared_bytes,
        }

    def synchronize(self):
        gpu.device_synchronization_count += 1
        gpu.operations.append("synchronize")

    def __enter__(self):
        self._previous, _thread_state.device = _thread_state.device, self.id
        return self

    def __exit__(self, *_):
        _thread_state.device = self._previous


class Stream:
    """A stream that defers host transfers until `synchronize`, the latest that CUDA allows."""

    def __init__(self, non_blocking=False):
        self._pending_callbacks, self.synchronization_count, self.done = [], 0, True

    def record_event(self):
        return self, self.synchronization_count

    def enqueue(self, callback, blocking=False):
        self._pending_callbacks.append(callback)
        if blocking:
            self.synchronize()

    def enqueue_buffer_check(self, host_array):
        snapshot = host_array.copy()
        self.enqueue(
            lambda: np.testing.assert_array_equal(
                host_array, snapshot, "host buffer modified during upload"
            )
        )

    def synchronize(self):
        while self._pending_callbacks:
            self._pending_callbacks.pop(0)()
        self.synchronization_count, self.done = self.synchronization_count + 1, True
        gpu.operations.append("synchronize")

    def __enter__(self):
        self._previous, _thread_state.stream = _thread_state.stream, self
        return self

    def __exit__(self, *_):
        _thread_state.stream = self._previous


def is_event_complete(event):
    stream, synchronization_count = event
    return stream.done or stream.synchronization_count > synchronization_count


def check_stream_order(event, stream):
    event_stream, _ = event
    assert event_stream is stream or is_event_complete(event), (
        "another stream may still be writing this array"
    )


_default_stream = Stream()


def get_current_stream():
    return _thread_state.stream or _default_stream
