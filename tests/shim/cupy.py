"""Emulation of the subset of CuPy that gputex uses."""

import ctypes
import re
import threading
from functools import cached_property
from types import SimpleNamespace

import numpy as np

from . import arrays, builds, runtime
from .arrays import asarray, ndarray  # noqa: F401

__version__ = "shim"
_FAULT_MESSAGES = [
    None,
    "warp-level call with inactive lanes",
    "threads are at different barriers",
    "shared memory overrun",
]
_MAX_UNBOUNDED_BLOCK_SIZE = 256  # 65,536 registers per block, and up to 255 per thread
_launch_lock = threading.Lock()

cuda = SimpleNamespace(
    Device=runtime.Device,
    Stream=runtime.Stream,
    PinnedMemory=runtime.allocate_pinned,
    PinnedMemoryPointer=lambda memory, offset: memory[offset:],
    get_current_stream=runtime.get_current_stream,
    runtime=runtime,
)
linalg = SimpleNamespace(
    **{name: arrays.wrap_numpy_function(getattr(np.linalg, name)) for name in ("eigvalsh", "solve")}
)


def __getattr__(name):
    if name in arrays.FUNCTION_NAMES.split():
        return arrays.wrap_numpy_function(getattr(np, name))
    raise AttributeError(name)


def from_dlpack(tensor):
    return tensor.shim_array


def get_default_memory_pool():
    return runtime.MemoryPool()


class RawKernel:
    max_dynamic_shared_size_bytes = 48 << 10

    def __init__(self, code, name, options=()):
        self.code, self.name, self.options = code, name, options

    @cached_property
    def max_block_size(self):
        bounds = re.search(rf"__launch_bounds__\((\w+)[^)]*\)\s+{self.name}\(", self.code)
        if not bounds:
            return _MAX_UNBOUNDED_BLOCK_SIZE
        macros = dict(option.split("=", 1) for option in self.options)
        return int(macros.get(f"-D{bounds[1]}", bounds[1]))

    def compile(self):
        return builds.build_kernel(self.code, self.name, self.options)

    def __call__(self, grid, block, arguments, shared_mem=0):
        (block_count,), (thread_count,) = grid, block
        assert 0 < block_count < 2**31 and 0 < thread_count <= 512 and thread_count % 32 == 0
        assert thread_count <= self.max_block_size, "the block size exceeds __launch_bounds__"
        assert shared_mem <= min(self.max_dynamic_shared_size_bytes, runtime.gpu.shared_bytes)
        library = self.compile()
        values = [_convert_argument(argument) for argument in arguments]
        sizes = (ctypes.c_int * 64)()
        expected_sizes = sizes[: library.shim_get_parameter_sizes(sizes)]
        assert [value.itemsize for value in values] == expected_sizes, (
            "argument sizes differ from the kernel's parameter sizes"
        )
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        with _launch_lock:
            runtime.gpu.launches.append(self)
            runtime.record_operation(self.name)
            fault = _FAULT_MESSAGES[
                library.shim_launch(pointers, block_count, thread_count, shared_mem)
            ]
        if fault:
            raise RuntimeError(f"{self.name}: {fault}")


def _convert_argument(argument):
    if argument is None:
        return np.zeros((), np.uintp)
    if isinstance(argument, ndarray):
        assert argument.flags.c_contiguous, "raw kernels ignore strides"
        return np.array(arrays.unwrap_arrays(argument).ctypes.data, np.uintp)
    return np.array(arrays.unwrap_arrays(argument))
