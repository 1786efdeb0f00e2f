"""The shim detects barrier errors, shared memory overruns, host-only code and host arrays."""

import sys
from importlib import import_module

import numpy as np
import pytest

pytestmark = pytest.mark.shim

REVERSE_SOURCE = """
extern "C" __global__ void reverse(int* out) {
  extern __shared__ int staged[];
  staged[threadIdx.x] = threadIdx.x;
  BARRIER;
  out[threadIdx.x] = staged[63 - threadIdx.x];
}
"""


def run_reverse_kernel(barrier, shared_bytes=256):
    cupy = sys.modules["cupy"]
    out = cupy.zeros(64, np.int32)
    kernel = cupy.RawKernel(REVERSE_SOURCE.replace("BARRIER", barrier), "reverse")
    kernel((1,), (64,), (out,), shared_mem=shared_bytes)
    return out.get().tolist()


def test_missing_barrier_produces_wrong_result(shim):
    assert run_reverse_kernel("__syncthreads()") == list(range(63, -1, -1))
    assert run_reverse_kernel("") != list(range(63, -1, -1))


def test_divergent_barrier_raises_runtime_error(shim):
    with pytest.raises(RuntimeError, match="different barriers"):
        run_reverse_kernel("if (threadIdx.x < 32) __syncthreads()")


def test_shared_memory_overrun_raises_runtime_error(shim):
    with pytest.raises(RuntimeError, match="overrun"):
        run_reverse_kernel("__syncthreads()", shared_bytes=128)


@pytest.mark.parametrize("bounds, block_size", [("", 288), ("__launch_bounds__(LIMIT, 2)", 64)])
def test_block_above_launch_bounds_raises_assertion_error(shim, bounds, block_size):
    source = REVERSE_SOURCE.replace("reverse", f"{bounds} reverse")
    kernel = sys.modules["cupy"].RawKernel(source, "reverse", ("-DLIMIT=32",))
    with pytest.raises(AssertionError, match="launch_bounds"):
        kernel((1,), (block_size,), (None,))


def test_host_only_code_fails_nvrtc_compilation(shim):
    with pytest.raises(RuntimeError, match="NVRTC for sm_75"):
        run_reverse_kernel("srand(1)")


def test_mixing_host_and_device_arrays_raises_type_error(shim):
    with pytest.raises(TypeError):
        sys.modules["cupy"].zeros(3) + np.zeros(3)


def test_shim_api_is_subset_of_cupy_api():
    cupy, arrays = pytest.importorskip("cupy"), import_module("shim.arrays")
    assert [name for name in arrays.FUNCTION_NAMES.split() if not hasattr(cupy, name)] == []
    assert [name for name in arrays.METHOD_NAMES.split() if not hasattr(cupy.ndarray, name)] == []
