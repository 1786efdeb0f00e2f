"""Applies a user's feature function, after checking that the optional numba-cuda works."""

import sys
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from gputex.backends.base import Array
from gputex.errors import BackendError


def apply_user_function(function: Callable[..., Any], histograms: Array) -> Array:
    check_numba_cuda()
    from gputex.backends.cuda.haralick.user_kernel import launch_user_kernel

    return launch_user_kernel(function, histograms)


@cache
def check_numba_cuda() -> None:
    """Raise `BackendError` unless numba-cuda is installed and can compile an empty kernel."""
    if not find_spec("numba_cuda"):
        raise _create_error("is not installed")
    try:
        from numba import cuda

        # numba-cuda imports most of its modules, and loads NVVM, during the first compilation.
        cuda.compile_ptx(lambda: None, "void()", cc=(7, 5))
    except Exception as error:  # an incompatible or missing library raises one of many types
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise _create_error(f"fails to load with NumPy {np.__version__} ({cause})") from error


def _create_error(reason: str) -> BackendError:
    remedy = "Install gputex with its 'own-features' extra, which selects a compatible NumPy"
    if sys.version_info >= (3, 15):
        remedy = (
            "numba-cuda has no build for Python 3.15 or later. "
            "Use Python 3.14 and install gputex with its 'own-features' extra"
        )
    return BackendError(
        f"Feature functions on the 'cuda' backend require numba-cuda, which {reason}. "
        f"{remedy}, or set backend='numpy'."
    )
