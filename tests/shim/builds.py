"""Kernel builds: with NVRTC, to check that a kernel compiles, and with g++, to run it."""

import ctypes
import hashlib
import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from cuda.bindings import nvrtc

from gputex.io.writers.atomic import create_atomic_path

ARCHITECTURES = ("sm_75", "sm_90")
CACHE_DIRECTORY = Path(__file__).parents[2] / ".shim_cache"

_HEADER_SOURCE = (Path(__file__).parent / "cuda.h").read_text()
_DYNAMIC_SHARED_PATTERN = re.compile(r"extern __shared__ (\w+) (\w+)\[\];")
_ENTRY_POINTS = """
extern "C" int shim_launch(void** values, unsigned grid_size, unsigned block_size,
                           int shared_bytes) {
  const auto body = [](void** values) { shim::unpack_arguments(KERNEL, KERNEL, values); };
  return shim::launch(body, values, grid_size, block_size, shared_bytes);
}
extern "C" int shim_get_parameter_sizes(int* sizes) {
  return shim::get_parameter_sizes(KERNEL, sizes);
}
"""
_GCC_FLAGS = "-std=c++17 -O1 -fPIC -fno-gnu-unique -fno-strict-aliasing -fcf-protection=none"
# A misaligned vector load succeeds on a CPU but faults on a GPU.
_SANITIZER_FLAG = "-fsanitize=alignment,shift-exponent,bounds,signed-integer-overflow"
_GCC_COMMAND = ("g++", *_GCC_FLAGS.split(), _SANITIZER_FLAG, "-fno-sanitize-recover")
# Only CI optimizes the cubins: they are never run, and it takes a third of an uncached test run.
_NVRTC_FLAGS = ("-ftz=true", f"--Ofast-compile={0 if os.environ.get('CI') else 'max'}")
_build_lock = threading.Lock()


@cache
def compile_for_gpu(code, options, architecture):
    """Return the cubin of `code` for `architecture`. Treat warnings as errors."""
    _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernel.cu", 0, [], [])
    flags = [flag.encode() for flag in (*options, *_NVRTC_FLAGS, f"-arch={architecture}")]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
    log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS or b"warning" in log:
        raise RuntimeError(f"NVRTC for {architecture}: {log.decode()}")
    cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    return cubin


def build_kernel(code, name, options):
    with _build_lock:
        return _build_cached(code, name, options)


@cache
def _build_cached(code, name, options):
    cpu_code = _DYNAMIC_SHARED_PATTERN.sub(
        r"\1* \2 = reinterpret_cast<\1*>(shim::shared_memory);", code
    )
    translation_unit = f"{cpu_code}\n{_ENTRY_POINTS}"
    macros = [f"-DKERNEL={name}", *(option for option in options if option.startswith("-D"))]
    arguments = ["-include", _precompile_header(), *macros, "-shared", "-xc++", "-"]
    key = _compute_cache_key(translation_unit, arguments, _NVRTC_FLAGS, nvrtc.nvrtcVersion())
    library_path = CACHE_DIRECTORY / f"{name}-{key}.so"
    if not library_path.exists():
        with (
            ThreadPoolExecutor() as pool,
            create_atomic_path(library_path, is_durable=False) as temporary_path,
        ):
            futures = [
                pool.submit(compile_for_gpu, code, options, architecture)
                for architecture in ARCHITECTURES
            ]
            subprocess.run(
                [*_GCC_COMMAND, *arguments, "-o", temporary_path],
                input=translation_unit,
                text=True,
                check=True,
            )
            for future in futures:
                future.result()
    return ctypes.CDLL(str(library_path))


@cache
def _precompile_header():
    """Precompile cuda.h and return its path. Parsing its includes takes a third of a build."""
    header_path = CACHE_DIRECTORY / f"cuda-{_compute_cache_key(_HEADER_SOURCE, _GCC_COMMAND)}.h"
    compiled_path = header_path.with_suffix(".h.gch")
    if not compiled_path.exists():
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        with create_atomic_path(header_path, is_durable=False) as temporary_path:
            temporary_path.write_text(_HEADER_SOURCE)
        with create_atomic_path(compiled_path, is_durable=False) as temporary_path:
            subprocess.run(
                [*_GCC_COMMAND, "-xc++-header", header_path, "-o", temporary_path], check=True
            )
    return str(header_path)


def _compute_cache_key(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]
