"""The NumPy and CUDA backends, and backend selection."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, cast

import numpy as np

from gputex.backends.base import Backend
from gputex.errors import BackendError

_DLPACK_CUDA_DEVICE_TYPES = (2, 13)  # device memory and managed memory


def is_on_device(array: Any) -> bool:
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICE_TYPES
    return hasattr(array, "__cuda_array_interface__")


def to_numpy(array: Any) -> np.ndarray:
    """Return `array` as a NumPy array, copying it to the host if it is on a GPU."""
    if not is_on_device(array):
        return np.asarray(array)
    backend = choose_backend("cuda", array)
    with backend.activate():
        return backend.to_host(backend.wrap_device_array(array))


def choose_backend(name: str, device_array: Any = None) -> Backend:
    """Return the backend for the setting `name`, on the GPU of `device_array` if it is not None."""
    if device_array is not None and name == "numpy":
        raise BackendError(
            "The input is on a GPU but the backend is 'numpy'. "
            "Set backend='cuda', or copy the input to the host."
        )
    if name == "numpy" or (name == "auto" and device_array is None and get_cuda_error()):
        from gputex.backends.numpy import BACKEND

        return BACKEND
    if reason := get_cuda_error() if device_array is None else _diagnose_cuda(device_array):
        raise BackendError(f"The 'cuda' backend cannot run: {reason}")
    from gputex.backends.cuda import get_cuda_backend

    return get_cuda_backend(device_array)


def load_kernels[Kernels](backend: Backend, protocol: Callable[..., Kernels]) -> Kernels:
    """Import the module of `backend` that implements a protocol from `backends.protocols`."""
    group_name = protocol.__module__.rpartition(".")[2]
    return cast(Kernels, import_module(f"gputex.backends.{backend.name}.{group_name}"))


@cache
def get_cuda_error() -> str | None:
    """Return why the CUDA backend is unavailable, with the remedy, or None if it is available."""
    return _diagnose_cuda(None)


def _diagnose_cuda(device_array: Any) -> str | None:
    try:
        from gputex.backends.cuda import diagnose_device
    except ImportError as error:
        cause = "CuPy is not installed" if error.name == "cupy" else "CuPy fails to load"
        return f"{cause}. Install gputex with its 'cuda13' extra ('cuda12' for drivers before 580)."
    return diagnose_device(device_array)
