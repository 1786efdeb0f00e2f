"""Behavior specific to the CUDA backend.

NVRTC also compiles every kernel that a test runs on the shim, for sm_75 and sm_90.
"""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gputex
from gputex import BackendError, Haralick


@pytest.fixture
def shim_cupy(shim):
    with gputex.config_context(backend="cuda"):
        yield sys.modules["cupy"]


def compute_on_cpu(tiles, family, **options):
    with gputex.config_context(backend="numpy"):
        return gputex.tile_features(tiles, family, **options).values


def test_results_are_on_same_device_as_input(cupy, sample_images):
    tiles = sample_images[:, :20, :20]
    assert isinstance(gputex.tile_features(tiles).values, np.ndarray)
    for device_input in (cupy.asarray(tiles), [cupy.asarray(tile) for tile in tiles]):
        result = gputex.tile_features(device_input)
        assert isinstance(result.values, cupy.ndarray)
        assert_allclose(result.to_pandas(), compute_on_cpu(tiles, Haralick()), rtol=1e-4)
    assert isinstance(gputex.cooccurrence(cupy.asarray(tiles)), cupy.ndarray)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_strided_device_views_match_host_views(cupy, sample_images, dtype):
    tiles, family = sample_images[:, :40, :50].astype(dtype), Haralick(value_range=(0, 256))
    mask = tiles > 60
    for create_view in (
        lambda x: x.transpose(0, 2, 1),
        lambda x: x[::-1, ::-1],
        lambda x: x[:, 1::2, 3:],
    ):
        actual = gputex.tile_features(
            create_view(cupy.asarray(tiles)), family, mask=create_view(cupy.asarray(mask))
        )
        assert_array_equal(
            actual.values.get(),
            gputex.tile_features(create_view(tiles), family, mask=create_view(mask)).values,
        )


@pytest.mark.parametrize(
    "options", [{"value_range": "auto"}, {"value_range": "each"}, {"binning": "equalize"}]
)
def test_data_dependent_quantization_of_device_input_matches_cpu(cupy, sample_images, options):
    images = [sample_images[0, :20, :30] * np.uint16(9), sample_images[1, :19, :29] * np.uint16(9)]
    masks = [image > 500 for image in images]
    actual = gputex.tile_features(list(map(cupy.asarray, images)), Haralick(**options), mask=masks)
    assert_allclose(
        actual.values.get(), compute_on_cpu(images, Haralick(**options), mask=masks), rtol=1e-4
    )


@pytest.mark.parametrize("classifier_type", [gputex.HistogramClassifier, gputex.TextureClassifier])
def test_prediction_of_device_input_returns_device_arrays(cupy, texture_tiles, classifier_type):
    training_tiles, labels, tiles, _ = texture_tiles
    class_indices = np.unique(labels, return_inverse=True)[1]
    model = classifier_type().fit(cupy.asarray(training_tiles), cupy.asarray(class_indices))
    predicted, probabilities = (
        model.predict(cupy.asarray(tiles)),
        model.predict_proba(cupy.asarray(tiles)),
    )
    assert_array_equal(predicted.get(), model.predict(tiles))
    assert_array_equal(probabilities.get().argmax(axis=1), predicted.get())
    assert_array_equal(
        classifier_type().fit(training_tiles, labels).predict(cupy.asarray(tiles)),
        np.unique(labels)[predicted.get()],
    )


def test_numpy_backend_rejects_device_input(cupy):
    with gputex.config_context(backend="numpy"), pytest.raises(BackendError, match="on a GPU"):
        gputex.tile_features(cupy.zeros((2, 8, 8), np.uint8))


@pytest.mark.parametrize(
    "offsets", [None, [(row, column) for row in (-16, 16) for column in range(-16, 17, 4)]]
)
@pytest.mark.parametrize("levels", [64, 256])
def test_features_are_unchanged_with_64_kb_of_shared_memory(
    limit_shared_memory, sample_images, levels, offsets
):
    tiles, family = (
        sample_images[:, :64, :128],
        Haralick(["entropy", "asm", "imc1", "variance"], levels, offsets=offsets),
    )
    expected = gputex.tile_features(tiles, family).values
    limit_shared_memory()
    assert_array_equal(gputex.tile_features(tiles, family).values, expected)
    assert_allclose(expected, compute_on_cpu(tiles, family), rtol=1e-4)


def test_batch_larger_than_free_memory_is_chunked(shim, shim_cupy, rng):
    tiles = rng.integers(0, 256, (400, 16, 16), np.uint8)
    shim.memory_bytes = tiles.nbytes // 2
    assert_allclose(
        gputex.tile_features(tiles).values, compute_on_cpu(tiles, Haralick()), 1e-4, 1e-4
    )


def test_tile_larger_than_free_memory_raises_backend_error(shim, shim_cupy, sample_images):
    gputex.tile_features(sample_images[:, :8, :8])
    shim.memory_bytes = sample_images[0].nbytes // 2
    with pytest.raises(BackendError, match="out of memory"):
        gputex.tile_features(sample_images)


def test_computation_runs_on_device_of_input(shim_cupy, sample_images):
    with shim_cupy.cuda.Device(1):
        tiles = shim_cupy.asarray(sample_images[:, :9, :9])
    assert gputex.tile_features(tiles).values.device.id == 1
    assert shim_cupy.cuda.runtime.getDevice() == 0


@pytest.mark.parametrize("protocol", ["dlpack", "cuda_array_interface"])
def test_foreign_device_array_triggers_device_synchronization(
    shim, shim_cupy, sample_images, protocol
):
    protocol_attributes = {"__cuda_array_interface__": {}}
    if protocol == "dlpack":
        protocol_attributes = {"__dlpack__": None, "__dlpack_device__": lambda: (2, 0)}
    tensor = SimpleNamespace(
        shim_array=shim_cupy.asarray(sample_images[:, :9, :9]), **protocol_attributes
    )
    assert isinstance(gputex.tile_features(tensor).values, shim_cupy.ndarray)
    assert shim.device_synchronization_count


def test_kernel_omits_histograms_that_no_feature_requires(shim, shim_cupy, sample_images):
    gputex.tile_features(sample_images[:, :9, :9], Haralick(["contrast"], 9, offsets=[(1, -2)]))
    (launch,) = shim.launches
    assert {"-DHAS_SUMS=0", "-DHAS_MATRIX=0", "-DREQUIRES_MATRIX=0"} <= set(launch.options)


def test_pair_kernel_is_compiled_once_for_all_sizes(shim, shim_cupy, sample_images):
    for tile_count, side in [(1, 8), (2, 33), (3, 100)]:
        gputex.tile_features(sample_images[:tile_count, :side, :side])
    assert len(set(shim.launches)) == 1


def run_all_kernels(sample_images, tile_count, row_count, column_count):
    tiles = np.resize(sample_images, (tile_count, 512, 512))[:, :row_count, :column_count]
    edge_families = [gputex.EdgeSeparation(), gputex.EdgeOrientation()]
    gputex.tile_features(tiles, [Haralick(), gputex.Laws(), *edge_families])
    gputex.texture_map(tiles[0])
    gputex.region_features(tiles[0], tiles[0] // 64)


def get_numba_specializations():
    modules = (module for name, module in sys.modules.items() if "gputex.backends.numpy." in name)
    kernels = {
        kernel
        for module in modules
        for kernel in vars(module).values()
        if hasattr(kernel, "signatures")
    }
    return {(kernel, signature) for kernel in kernels for signature in kernel.signatures}


@pytest.mark.parametrize("backend_name", ["numpy", "cuda"])
def test_new_input_sizes_do_not_recompile(shim, sample_images, backend_name):
    get_compiled_kernels = (
        get_numba_specializations if backend_name == "numpy" else lambda: set(shim.launches)
    )
    with gputex.config_context(backend=backend_name):
        for size_class in [(2, 20, 20), (2, 70, 20)]:
            run_all_kernels(sample_images, *size_class)
        initial_kernels = get_compiled_kernels()
        for size in [(1, 8, 8), (5, 33, 17), (3, 30, 100)]:
            run_all_kernels(sample_images, *size)
    assert initial_kernels and get_compiled_kernels() == initial_kernels


def test_volumes_of_any_height_use_same_kernel(shim, shim_cupy, sample_images):
    for row_count in (3, 4, 20):
        gputex.region_features(
            sample_images[:, :row_count, :9], np.ones((3, row_count, 9), bool), volume=True
        )
    assert len({kernel for kernel in shim.launches if "-DLEVEL_COUNT=32" in kernel.options}) == 1


def test_tensor_that_requires_grad_raises_input_error(shim_cupy):
    tensor = SimpleNamespace(__cuda_array_interface__={}, requires_grad=True)
    with pytest.raises(gputex.InputError, match="detach"):
        gputex.tile_features(tensor)


def test_result_is_complete_when_call_returns(shim_cupy, sample_images):
    values = gputex.tile_features(shim_cupy.asarray(sample_images[:, :9, :9])).values
    assert shim_cupy.cuda.runtime.is_event_complete(values.write_event)


def test_cuda_runtime_error_is_reported_as_backend_error(shim_cupy, monkeypatch, sample_images):
    def raise_devices_unavailable(*_, **__):
        raise shim_cupy.cuda.runtime.CUDARuntimeError("cudaErrorDevicesUnavailable")

    with monkeypatch.context() as patch:
        patch.setattr(shim_cupy, "empty", raise_devices_unavailable)
        with pytest.raises(
            BackendError, match="no NVIDIA GPU is available .cudaErrorDevicesUnavailable"
        ):
            gputex.tile_features(shim_cupy.asarray(sample_images))
    monkeypatch.setattr(shim_cupy.RawKernel, "__call__", raise_devices_unavailable)
    with pytest.raises(BackendError, match="GPU failed .cudaErrorDevicesUnavailable"):
        gputex.tile_features(sample_images)


def test_missing_nvrtc_fails_cuda_backend_and_makes_auto_use_cpu(
    shim_cupy, monkeypatch, sample_images
):
    def raise_missing_library(_):
        raise OSError("libnvrtc.so.13: cannot open shared object file")

    monkeypatch.setattr(shim_cupy.RawKernel, "compile", raise_missing_library)
    with pytest.raises(BackendError, match=r"libnvrtc.*cupy-cuda13x\[ctk\]"):
        gputex.tile_features(sample_images)
    with gputex.config_context(backend="auto"):
        assert isinstance(gputex.tile_features(sample_images).values, np.ndarray)


@pytest.mark.gpu
@pytest.mark.exclusive_gpu
def test_batch_larger_than_free_gpu_memory_is_chunked(gpu, sample_images):
    import cupy

    tiles = np.resize(sample_images, (2400, 512, 512))
    with gputex.config_context(backend="cuda"):
        expected = gputex.tile_features(tiles).values
        cupy.get_default_memory_pool().free_all_blocks()
        reserved_memory = cupy.cuda.Memory(cupy.cuda.runtime.memGetInfo()[0] - tiles.nbytes // 2)
        assert_allclose(gputex.tile_features(tiles).values, expected, rtol=1e-4)
    del reserved_memory


@pytest.mark.gpu
def test_torch_tensor_written_on_another_stream_is_synchronized(gpu, sample_images):
    torch = pytest.importorskip("torch")
    source, family = torch.from_numpy(sample_images).cuda(), Haralick()
    tensor = torch.zeros_like(source)
    with gputex.config_context(backend="cuda"):
        gputex.tile_features(source, family)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            tensor.copy_(source)
        actual = gputex.tile_features(tensor, family).values.get()
    assert_allclose(actual, compute_on_cpu(sample_images, family), rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("value_range", [(0, 256), (1, 250)])
def test_batch_with_more_than_2_31_elements_matches_cpu(gpu, sample_images, value_range):
    import cupy

    tiles, family = cupy.zeros((42_800, 224, 224), np.uint8), Haralick(value_range=value_range)
    tiles[-1] = cupy.asarray(sample_images[1, :224, :224])
    with gputex.config_context(backend="cuda", memory_mb=16_384):
        actual = gputex.tile_features(tiles, family).values[-1:].get()
    assert_allclose(actual, compute_on_cpu(sample_images[1, :224, :224], family), rtol=1e-4)
