"""Reads the labels from Cellpose's _seg.npy file, a pickled dict, without executing its content."""

import pickle
from typing import Any, BinaryIO

import numpy as np

from gputex.io.rasters import UnreadableFileError

_SEGMENTATION_SUFFIX = "_seg.npy"


class _PickledObject:
    """Replaces every class and function that a pickle names, and only stores its arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module_name: str, global_name: str) -> type[_PickledObject]:
        return _PickledObject


def is_cellpose_segmentation(path: str) -> bool:
    """Return whether `path` is a _seg.npy file with a pickled object instead of a label array."""
    if not path.lower().endswith(_SEGMENTATION_SUFFIX):
        return False
    try:
        with open(path, "rb") as file:
            return _read_dtype(file).hasobject
    except (OSError, ValueError):  # the .npy decoder reports the cause
        return False


def read_cellpose_labels(path: str) -> np.ndarray:
    """Return the array "masks" of the _seg.npy file `path`."""
    with open(path, "rb") as file:
        _read_dtype(file)
        # The state of an array is (version, shape, dtype, is_fortran_order, data).
        content = _DataUnpickler(file).load().state[-1][0]
    if not isinstance(content, dict) or "masks" not in content:
        raise UnreadableFileError(
            "it is a pickled object without Cellpose's 'masks' array; save the labels as an image"
        )
    _, shape, dtype, is_fortran_order, data = content["masks"].state
    byte_order, type_code = dtype.state[1], dtype.arguments[0]
    values = np.frombuffer(data, byte_order + type_code)
    return values.reshape(shape, order="F" if is_fortran_order else "C")


def _read_dtype(file: BinaryIO) -> np.dtype:
    np.lib.format.read_magic(file)
    return np.lib.format.read_array_header_1_0(file)[2]
