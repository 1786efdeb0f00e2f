"""The GPU backend: CuPy RawKernels, compiled from the files in kernels/."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import cupy

from gputex.backends.base import Array, BatchSlot
from gputex.backends.cuda import slots
from gputex.backends.cuda.compiler import load_kernel
from gputex.errors import BackendError, InputError

_MIN_COMPUTE_CAPABILITY = 75
_SLOT_COUNT = 4  # one each to stage, upload, compute and download


class CudaBackend:
    name = "cuda"
    xp: Any = cupy
    chunk_bytes = 32 << 20  # amortizes the Python overhead per chunk
    min_chunk_bytes = chunk_bytes
    max_concurrent_calls = 3
    has_fast_float64 = False  # float64 is fast only on data center GPUs
    size_classes_per_octave = 1  # a launch costs more than the additional padding

    def __init__(self, device: int) -> None:
        self._device = device
        self._slot_ring = slots.SlotRing(device)
        properties = cupy.cuda.runtime.getDeviceProperties(device)
        self.description = f"{properties['name'].decode()}, {properties['totalGlobalMem'] >> 30} GB"

    @contextmanager
    def activate(self) -> Iterator[None]:
        with cupy.cuda.Device(self._device):
            try:
                yield
                _wait_for_current_stream()
            except Exception as error:
                # CuPy's exceptions have no common base class.
                if not type(error).__module__.startswith(("cupy", "cuda")):
                    raise
                remedy = "Reduce memory_mb or the tile size"
                if isinstance(error, MemoryError):
                    raise BackendError(f"The GPU is out of memory ({error}). {remedy}.") from None
                raise BackendError(
                    f"The GPU failed ({_get_first_line(error)}). Check it with nvidia-smi, "
                    "and that gputex's cuda12 or cuda13 extra is installed."
                ) from error

    def wrap_device_array(self, array: Any) -> Array:
        if isinstance(array, cupy.ndarray):
            return array
        wrapped_array = _convert_to_cupy(array)
        # The producer may have written the array on an unknown stream.
        wrapped_array.device.synchronize()
        return wrapped_array

    def to_host(self, array: Array) -> Any:
        return array.get()

    def get_free_bytes(self) -> float:
        pool = cupy.get_default_memory_pool()
        free_bytes = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        return (
            min(free_bytes, pool.get_limit() - pool.used_bytes())
            if pool.get_limit()
            else free_bytes
        )

    def trim_caches(self, max_bytes: int) -> None:
        self._slot_ring.trim_cache(max_bytes // 2)
        pool = cupy.get_default_memory_pool()
        if pool.free_bytes() > max_bytes:
            pool.free_all_blocks()

    def get_slot_count(self, thread_count: int) -> int:
        return _SLOT_COUNT

    @contextmanager
    def enter_parallel_section(self, slot_count: int) -> Iterator[None]:
        _wait_for_current_stream()  # the slots' streams read what the caller has uploaded
        yield

    def acquire_slot(self, copy_thread_count: int) -> AbstractContextManager[BatchSlot]:
        return self._slot_ring.acquire_slot(copy_thread_count)

    def pin_memory(self, array: Any) -> AbstractContextManager[Any]:
        return self._slot_ring.pin_memory(array)


def _wait_for_current_stream() -> None:
    stream = cupy.cuda.get_current_stream()
    if not stream.done:
        stream.synchronize()


def get_cuda_backend(device_array: Any) -> CudaBackend:
    """Return the backend of the GPU of `device_array`, or of the current GPU if it is None."""
    return _get_device_backend(_get_device_id(device_array))


_get_device_backend = cache(CudaBackend)


def _get_device_id(array: Any) -> int:
    return cupy.cuda.runtime.getDevice() if array is None else _convert_to_cupy(array).device.id


def _convert_to_cupy(array: Any) -> Array:
    if isinstance(array, cupy.ndarray):
        return array
    if getattr(array, "requires_grad", False):
        raise InputError(
            "Torch cannot export a tensor with requires_grad=True. Pass tensor.detach()."
        )
    return cupy.from_dlpack(array) if hasattr(array, "__dlpack__") else cupy.asarray(array)


def diagnose_device(device_array: Any) -> str | None:
    """Return why kernels cannot run on the GPU of `device_array`, with the remedy, or None."""
    try:
        return _diagnose_device_id(_get_device_id(device_array))
    except (RuntimeError, MemoryError) as error:
        return f"no NVIDIA GPU is available ({_get_first_line(error)}). Check it with nvidia-smi."


@cache
def _diagnose_device_id(device: int) -> str | None:
    with cupy.cuda.Device(device) as gpu:
        capability = int(gpu.compute_capability)
        if capability < _MIN_COMPUTE_CAPABILITY:
            return (
                f"the GPU has compute capability {capability / 10}; gputex requires 7.5 or later."
            )
        cupy.empty(1)  # a busy GPU must fail here, not be reported as a compiler error
        try:
            load_kernel("integer_matmul", "multiply_integer_matrices").compile()
        except Exception as error:  # a missing library raises one of many types
            major_version = cupy.cuda.runtime.runtimeGetVersion() // 1000
            return (
                f"NVRTC cannot compile kernels ({_get_first_line(error)}). "
                f"Run: pip install 'cupy-cuda{major_version}x[ctk]'"
            )
    return None


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
