"""A bounded cache of host arrays on the device, which kernels on any stream may read."""

import weakref
from functools import lru_cache

import cupy
import numpy as np

from gputex.backends.base import Array

MAX_CONSTANT_COUNT = 128


class DeviceConstant:
    """Owns `array`. Keep a reference to this object until the kernel that reads it is launched."""

    def __init__(self, host_array: np.ndarray) -> None:
        self.array = cupy.asarray(host_array)
        cupy.cuda.get_current_stream().synchronize()
        # The finalizer owns the last reference to the array, so the memory pool cannot reuse it
        # until the kernels on all streams have completed.
        weakref.finalize(self, _synchronize_device, self.array).atexit = False


def get_device_constant(host_array: np.ndarray) -> DeviceConstant:
    """Return the current device's copy of `host_array`; only a cache miss uploads and waits."""
    device_id = cupy.cuda.runtime.getDevice()
    return _upload_constant(device_id, host_array.tobytes(), host_array.dtype, host_array.shape)


@lru_cache(maxsize=MAX_CONSTANT_COUNT)
def _upload_constant(
    device_id: int, content: bytes, dtype: np.dtype, shape: tuple[int, ...]
) -> DeviceConstant:
    return DeviceConstant(np.frombuffer(content, dtype).reshape(shape))


def _synchronize_device(array: Array) -> None:
    array.device.synchronize()
