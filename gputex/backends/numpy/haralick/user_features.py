"""Applies a user-defined function of two histograms, compiled by Numba."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numba
import numpy as np

from gputex.backends.base import Array
from gputex.backends.protocols.user_function import create_compilation_error
from gputex.errors import InputError


def apply_user_function(function: Callable[..., Any], histograms: Array) -> Array:
    out = np.empty(histograms.shape[:2])
    try:
        _compile_function(function)(histograms.reshape(out.size, 2, -1), out.ravel())
    except IndexError:
        raise InputError(
            f"The feature {function.__name__!r} reads beyond the {histograms.shape[-1]} bins. "
            "Use indices less than len(sums)."
        ) from None
    return out


@lru_cache(maxsize=256)
def _compile_function(function: Callable[..., Any]) -> Any:
    def apply_to_histograms(histograms: Array, out: Array) -> None:
        for i in range(len(out)):
            out[i] = compiled_function(histograms[i, 0], histograms[i, 1])

    try:
        compiled_function = numba.njit(
            "f8(f8[::1], f8[::1])", boundscheck=True, error_model="numpy"
        )(function)
    except Exception as error:  # Numba raises built-in exception types as well as NumbaError
        raise create_compilation_error(function, "CPU", error) from error
    return numba.njit("void(f8[:, :, ::1], f8[::1])", nogil=True)(apply_to_histograms)
