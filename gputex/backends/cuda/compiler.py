"""Loading, compilation and launching of the CUDA sources in kernels/.

Includes are relative to kernels/. The loader inlines each header once, so none has a guard.
"""

import re
import threading
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.cuda.kernel_constants import SHARED_MACROS

_INCLUDE_PATTERN = re.compile(r'#include "(.+)"')
_KERNEL_DIRECTORY = Path(__file__).parents[2] / "kernels"
_DEFAULT_MAX_SHARED_BYTES = 48 << 10
_BLOCK_SIZE = 256

C_TYPES = {
    "uint8": "unsigned char",
    "int8": "signed char",
    "uint16": "unsigned short",
    "int16": "short",
    "uint32": "unsigned int",
    "int32": "int",
    "uint64": "unsigned long long",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
}

_compilation_lock = threading.Lock()
_compiled_kernels: set[Any] = set()


class DeviceLimits(NamedTuple):
    multiprocessor_count: int
    shared_bytes: int


def get_device_limits() -> DeviceLimits:
    """Return the limits of the current device."""
    return _query_device_limits(cupy.cuda.runtime.getDevice())


@cache
def _query_device_limits(device: int) -> DeviceLimits:
    attributes = cupy.cuda.Device(device).attributes
    return DeviceLimits(
        attributes["MultiProcessorCount"], attributes["MaxSharedMemoryPerBlockOptin"]
    )


@cache
def load_kernel(file_stem: str, kernel_name: str, macros: tuple[tuple[str, Any], ...] = ()) -> Any:
    """Return `kernel_name` from `file_stem`.cu, in any directory of kernels/, with `macros`."""
    source, shared_macros = _load_source(file_stem)
    definitions = (f"-D{macro}={value}" for macro, value in (*shared_macros, *macros))
    return cupy.RawKernel(source, kernel_name, ("--std=c++17", *definitions))


def launch_kernel(
    kernel: Any, block_count: int, block_size: int, *arguments: Any, shared_bytes: int = 0
) -> None:
    """Launch `kernel` with `arguments`, whose arrays must be contiguous.

    A Python integer is passed as ``int``; pass ``np.int64`` for ``i64``.
    """
    if kernel not in _compiled_kernels:
        with _compilation_lock:  # prevents duplicate compilation by concurrent calls
            kernel.compile()
            _compiled_kernels.add(kernel)
    if shared_bytes > _DEFAULT_MAX_SHARED_BYTES:
        # Always the device maximum, so that a concurrent launch cannot lower the limit.
        kernel.max_dynamic_shared_size_bytes = get_device_limits().shared_bytes
    arguments = tuple(np.int32(value) if isinstance(value, int) else value for value in arguments)
    kernel((block_count,), (block_size,), arguments, shared_mem=shared_bytes)


def launch_for_each(kernel: Any, thread_count: int, *arguments: Any) -> None:
    """Launch at least `thread_count` threads, and pass that count as the first, `i64` argument."""
    if thread_count:
        launch_kernel(
            kernel,
            divide_up(thread_count, _BLOCK_SIZE),
            _BLOCK_SIZE,
            np.int64(thread_count),
            *arguments,
        )


def upload_constant(values: Any, dtype: Any = np.int32) -> Any:
    """Return the nested tuples `values` as a cached device array that any stream may read."""
    return _upload_to_device(cupy.cuda.runtime.getDevice(), values, dtype)


@cache  # never freed, as another stream's kernel may still be reading
def _upload_to_device(device: int, values: Any, dtype: Any) -> Any:
    array = cupy.asarray(np.array(values, dtype))
    cupy.cuda.get_current_stream().synchronize()
    return array


def format_initializer_list(rows: Any) -> str:
    """Return `rows` of numbers as a C initializer list, for use as a macro value."""
    return ",".join("{" + ",".join(map(str, row)) + "}" for row in rows)


@cache
def _load_source(stem: str) -> tuple[str, tuple[tuple[str, Any], ...]]:
    """Return the source of `stem`.cu with its headers, and the SHARED_MACROS that it uses."""
    (path,) = _KERNEL_DIRECTORY.rglob(f"{stem}.cu")
    source = _expand_includes(path.relative_to(_KERNEL_DIRECTORY).as_posix(), set())
    identifiers = set(re.findall(r"\w+", source))
    return source, tuple(item for item in SHARED_MACROS.items() if item[0] in identifiers)


def _expand_includes(relative_path: str, included_paths: set[str]) -> str:
    """Return the file with each header inlined once, as CuPy's cache ignores changes to headers."""
    if relative_path in included_paths:
        return ""
    included_paths.add(relative_path)
    lines = [f'#line 1 "{relative_path}"']
    text = (_KERNEL_DIRECTORY / relative_path).read_text(encoding="utf-8")
    for line_number, line in enumerate(text.splitlines(), start=1):
        if header := _INCLUDE_PATTERN.match(line):
            lines.append(_expand_includes(header[1], included_paths))
            lines.append(f'#line {line_number + 1} "{relative_path}"')
        else:
            lines.append(line)
    return "\n".join(lines)
