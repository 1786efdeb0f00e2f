"""Numba decorators that compile the CPU loops."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from gputex.backends.numpy.compilation_cache import SourceDigestCache

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
_INLINE_OPTIONS: dict[str, Any] = {**_OPTIONS, "_nrt": False, "forceinline": True}


def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a `function` that may allocate arrays."""
    return _compile_cached(function, **_OPTIONS)


def compile_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a `function` that does not allocate, with inlining and no reference counting."""
    return _compile_cached(function, **_INLINE_OPTIONS)


def compile_reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `compile_inline`, but allow floating-point reassociation, so that sums vectorize."""
    return _compile_cached(function, fastmath={"reassoc", "contract", "nsz"}, **_INLINE_OPTIONS)


def _compile_cached(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    dispatcher = numba.njit(**options)(function)
    dispatcher._cache = SourceDigestCache(function)  # `cache=True` would set a FunctionCache
    return dispatcher


def as_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view of `array`, so that Numba compiles one signature for all inputs."""
    view = array.view()
    view.flags.writeable = False
    return view
