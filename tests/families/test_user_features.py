"""User-defined features: functions of the sum and difference histograms."""

import math
import os
import pickle
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from optional_packages import import_or_skip

import gputex
from gputex import BackendError, Haralick, InputError

SIMULATOR_SCRIPT = """
import sys
from numba import cuda
from shim import cupy, runtime
import gputex, test_user_features

sys.modules["cupy"] = cupy
runtime.Stream.ptr = 0
# The simulator cannot compile PTX, or wrap another library's stream and memory.
cuda.compile_ptx = lambda *arguments, cc: None
cuda.external_stream, cuda.as_cuda_array = lambda pointer: 0, lambda array, sync: array._values
gputex.set_config(backend="cuda", threads=1)
test_user_features.assert_user_features_equal_built_in()
"""
MISSING_ROW_STACK_SCRIPT = """
import sys
import numpy as np
import gputex, test_user_features
from shim import cupy

sys.modules["cupy"] = cupy
vars(np).pop("row_stack", None)  # as in NumPy 2.5
gputex.set_config(backend="cuda")
family = gputex.Haralick([test_user_features.compute_contrast])
try:
    gputex.tile_features(255 * np.eye(8, dtype=np.uint8), family)
except gputex.BackendError as error:
    print(error)
"""


def compute_contrast(sums, differences):
    total = 0.0
    for i in range(len(differences)):
        total += differences[i] * (i - len(differences) // 2) ** 2
    return total


def compute_entropy(sums, differences):
    total = 0.0
    for probability in sums:
        if probability > 0:
            total -= probability * math.log2(probability)
    return total


def uses_python(sums, differences):
    return Path(sums)


def assert_user_features_equal_built_in():
    image = np.random.default_rng(0).integers(0, 256, (6, 9), np.uint8)
    labels = np.arange(54).reshape(6, 9) // 26 + 1  # label 3 has pairs in one direction only
    user_family = Haralick(
        [compute_contrast, "asm", compute_entropy], 8, with_range=[compute_entropy]
    )
    built_in_family = Haralick(["contrast", "asm", "sum_entropy"], 8, with_range=["sum_entropy"])
    for compute_features in (
        gputex.tile_features,
        lambda pixels, family: gputex.region_features(pixels, labels, family),
    ):
        actual = compute_features(image, user_family)
        assert actual.names == [
            "compute_contrast",
            "asm",
            "compute_entropy",
            "compute_entropy_range",
        ]
        assert_allclose(
            actual.values, compute_features(image, built_in_family).values, rtol=1e-5, atol=1e-5
        )


def run_script(code, **variables):
    """Run `code` in a new interpreter with environment `variables`, and return its output."""
    search_path = [*map(str, Path(__file__).parents[:2]), *sys.path]
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(search_path)}
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)


def test_user_features_equal_built_in_on_cpu():
    assert_user_features_equal_built_in()


@pytest.mark.gpu
def test_user_features_equal_built_in_on_gpu(gpu):
    import_or_skip("numba_cuda")
    with gputex.config_context(backend="cuda"):
        assert_user_features_equal_built_in()


@pytest.mark.shim
def test_user_features_equal_built_in_on_cuda_simulator(shim):
    import_or_skip("numba_cuda")
    run_script(SIMULATOR_SCRIPT, NUMBA_ENABLE_CUDASIM="1")


@pytest.mark.shim
def test_incompatible_numpy_is_reported_as_backend_error(shim):
    import_or_skip("numba_cuda")
    message = run_script(MISSING_ROW_STACK_SCRIPT)
    assert f"numba-cuda, which fails to load with NumPy {np.__version__}" in message
    assert "has no attribute 'row_stack'" in message
    assert "'own-features' extra" in message


@pytest.mark.shim
@pytest.mark.parametrize(
    "python_version, remedy",
    [((3, 14), "Install gputex with its 'own-features'"), ((3, 15), "no build.*Use Python 3.14")],
)
def test_missing_numba_cuda_is_reported_as_backend_error(shim, monkeypatch, python_version, remedy):
    user_features = import_module("gputex.backends.cuda.haralick.user_features")
    user_features.check_numba_cuda.cache_clear()
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    monkeypatch.setattr(user_features, "sys", SimpleNamespace(version_info=python_version))
    with pytest.raises(BackendError, match=f"numba-cuda, which is not installed.*{remedy}"):
        user_features.apply_user_function(compute_contrast, histograms=None)


@pytest.mark.shim
@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_user_kernel_compiles_to_ptx(shim, monkeypatch, capability):
    import_or_skip("numba_cuda")
    from numba import cuda
    from numba.cuda import dispatcher

    # A function that the kernel calls asks the device for its capability.
    device = type("Device", (), {"compute_capability": capability})
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: device)
    import_module("gputex.backends.cuda.haralick.user_features").check_numba_cuda()
    user_kernel = import_module("gputex.backends.cuda.haralick.user_kernel")
    kernel = user_kernel.create_kernel(compute_entropy)
    ptx, _ = cuda.compile_ptx(kernel, user_kernel.SIGNATURE, cc=capability)
    assert ".entry" in ptx and f"sm_{capability[0]}{capability[1]}" in ptx


def test_map_of_user_feature_equals_built_in_map(sample_images):
    actual, expected = (
        gputex.texture_map(sample_images[0, :9, :9], Haralick(feature))
        for feature in (compute_contrast, "contrast")
    )
    assert_allclose(actual.values, expected.values, rtol=1e-5)


def test_uncompilable_function_raises_input_error(texture_tiles):
    with pytest.raises(InputError, match="'uses_python' cannot be compiled for the CPU.*Path"):
        gputex.tile_features(texture_tiles[0], Haralick([uses_python]))


def test_lambda_feature_raises_input_error():
    with pytest.raises(InputError, match="defined with def"):
        Haralick([lambda sums, differences: 0.0])


def test_model_with_user_feature_supports_pickle_but_not_save(texture_tiles):
    model = gputex.TextureClassifier(Haralick([compute_contrast, "mean"])).fit(*texture_tiles[:2])
    with pytest.raises(InputError, match="cannot store code.*'compute_contrast'"):
        model.save("model.npz")
    assert not os.listdir()
    assert pickle.loads(pickle.dumps(model)).score(*texture_tiles[:2]) == model.score(
        *texture_tiles[:2]
    )
