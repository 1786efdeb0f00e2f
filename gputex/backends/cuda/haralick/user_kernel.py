"""The numba-cuda kernel around a user's function. Import it only after `check_numba_cuda`."""

import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import cupy
import numpy as np
from numba import cuda

from gputex.arithmetic import divide_up
from gputex.backends.base import Array
from gputex.backends.protocols.user_function import create_compilation_error

SIGNATURE = "void(f8[:, :, ::1], f8[::1])"
_BLOCK_SIZE = 64

# A small batch launches a small grid, which the user cannot change.
warnings.filterwarnings("ignore", ".*Grid size .* under-utilization")


def launch_user_kernel(function: Callable[..., Any], histograms: Array) -> Array:
    out = cupy.empty(histograms.shape[:2], np.float64)
    device = cupy.cuda.runtime.getDevice()
    with cuda.gpus[device]:
        stream = cuda.external_stream(cupy.cuda.get_current_stream().ptr)
        arrays = (histograms.reshape(out.size, 2, -1), out.reshape(-1))
        kernel = _compile_kernel(function, device)
        launch = kernel[divide_up(out.size, _BLOCK_SIZE), _BLOCK_SIZE, stream]
        launch(*(cuda.as_cuda_array(array, sync=False) for array in arrays))
    return out


def create_kernel(function: Callable[..., Any]) -> Callable[..., None]:
    """Return an uncompiled kernel in which each thread calls `function` on one histogram pair."""
    device_function = cuda.jit(device=True)(function)

    def apply_device_function(histograms: Array, out: Array) -> None:
        i = cuda.grid(1)
        if i < len(out):
            out[i] = device_function(histograms[i, 0], histograms[i, 1])

    return apply_device_function


@lru_cache(maxsize=256)
def _compile_kernel(function: Callable[..., Any], device: int) -> Any:
    try:
        return cuda.jit(SIGNATURE)(create_kernel(function))
    except Exception as error:  # Numba also raises built-in exception types
        raise create_compilation_error(function, "GPU", error) from error
