"""Fixtures that run a test on each backend: `numpy`, `cuda` on the CPU shim or a GPU."""

import os
import shutil
import sys
from functools import cache
from importlib import import_module

import cv2
import numpy as np
import pytest

import gputex
from gputex import backends, cli, config
from gputex.jobs.sample_images import SAMPLE_IMAGE_NAMES, create_labeled_tiles, load_sample_images

SHIM = pytest.param("shim", marks=pytest.mark.shim)
GPU = pytest.param("gpu", marks=pytest.mark.gpu)

_shim_modules = {}


@pytest.fixture(autouse=True)
def _reset_settings(monkeypatch, tmp_path):
    """Reset the settings, default to the `numpy` backend, and change to `tmp_path`."""
    for name in config.DEFAULTS:
        monkeypatch.delenv(f"GPUTEX_{name.upper()}", raising=False)
    monkeypatch.setenv("GPUTEX_BACKEND", "numpy")
    monkeypatch.setattr(config, "_process_settings", {})
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["numpy", SHIM, GPU])
def backend(request):
    name = request.param
    if name != "numpy":
        request.getfixturevalue(name)
    with gputex.config_context(backend="numpy" if name == "numpy" else "cuda"):
        yield name


@pytest.fixture(params=[SHIM, GPU])
def cupy(request):
    """Yield CuPy or its CPU shim, with the CUDA backend active."""
    request.getfixturevalue(request.param)
    with gputex.config_context(backend="cuda"):
        yield sys.modules["cupy"]


@pytest.fixture
def limit_shared_memory(cupy, monkeypatch):
    """Return a function that limits the device's shared memory to the 64 KB of an sm_75."""

    def apply_limit():
        compiler = import_module("gputex.backends.cuda.compiler")
        device_limits = compiler.get_device_limits()._replace(shared_bytes=64 << 10)
        monkeypatch.setattr(compiler, "_query_device_limits", lambda device: device_limits)
        if cupy.__name__ == "shim.cupy":
            sys.modules["shim.runtime"].gpu.shared_bytes = device_limits.shared_bytes

    return apply_limit


@pytest.fixture
def gpu():
    if error := _get_gpu_error():
        pytest.skip(f"no GPU: {error}")


@cache
def _get_gpu_error():
    return backends.get_cuda_error()


@pytest.fixture
def shim():
    """Replace CuPy with the CPU shim, and yield the simulated device."""
    if sys.platform != "linux" or not shutil.which("g++"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the CPU shim needs Linux and g++")
    shim_cupy, runtime = import_module("shim.cupy"), import_module("shim.runtime")
    runtime.gpu = runtime.Gpu()
    _shim_modules.update(cupy=shim_cupy)
    original_modules = _swap_cuda_modules(_shim_modules)
    if cuda_backend := sys.modules.get("gputex.backends.cuda"):
        cuda_backend._diagnose_device_id.cache_clear()
        cuda_backend.compiler._query_device_limits.cache_clear()
    yield runtime.gpu
    _shim_modules.update(_swap_cuda_modules(original_modules))


def _swap_cuda_modules(replacements):
    module_names = [
        name
        for name in sys.modules
        if name in ("cupy", "cupyx") or name.startswith("gputex.backends.cuda")
    ]
    removed_modules = {name: sys.modules.pop(name) for name in module_names}
    sys.modules.update(replacements)
    backends.get_cuda_error.cache_clear()
    return removed_modules


@pytest.fixture
def run_command(capsys):
    def run_cli(*arguments, status=0, stream=None):
        exit_status = cli.run_command([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert exit_status == status, captured.err
        return getattr(captured, stream or ("err" if status else "out"))

    return run_cli


@pytest.fixture
def saved_model(texture_tiles):
    classifier = gputex.TextureClassifier().fit(*texture_tiles[:2])
    classifier.save("model.npz")
    return classifier


@pytest.fixture
def rng():
    return np.random.default_rng(2026)


@pytest.fixture(scope="session")
def sample_images():
    return load_sample_images()


@pytest.fixture(scope="session")
def texture_tiles(sample_images):
    """Return training tiles and labels (upper image halves), then test tiles and labels (lower)."""
    splits = [
        create_labeled_tiles(half, 24, stride=72) for half in np.split(sample_images, 2, axis=1)
    ]
    return [
        array
        for tiles, class_indices in splits
        for array in (tiles, np.array(SAMPLE_IMAGE_NAMES)[class_indices])
    ]


@pytest.fixture(scope="session")
def class_directories(tmp_path_factory, texture_tiles):
    root_directory = tmp_path_factory.mktemp("classes")
    for index, (tile, label) in enumerate(zip(*texture_tiles[:2], strict=True)):
        (root_directory / label).mkdir(exist_ok=True)
        cv2.imwrite(str(root_directory / label / f"{index:03}.png"), tile)
    return root_directory
