"""HDF5, Zarr and Dask arrays produce the same results as in-memory arrays."""

import dask
import dask.array
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from optional_packages import import_or_skip

import gputex
from gputex import Haralick

AUTO_RANGE_FAMILY = Haralick(value_range="auto")


@pytest.fixture
def tiles(sample_images):
    return np.moveaxis(sample_images[:, :480, :16], 0, 2).reshape(30, 16, 16, 3) * np.uint16(9)


class ReadRecorder:
    """An array proxy that records the element count of the largest read."""

    def __init__(self, array):
        self.array, self.max_read_size = array, 0

    def __getattr__(self, name):
        assert not name.startswith("__array"), "the array was converted to NumPy in full"
        return getattr(self.array, name)

    def __getitem__(self, index):
        self.max_read_size = max(self.max_read_size, (values := self.array[index]).size)
        return values


@pytest.fixture(params=["hdf5", "zarr"])
def create_chunked_array(request):
    if request.param == "zarr":
        yield lambda values, chunks: zarr.array(values, chunks=chunks)
        return
    with import_or_skip("h5py").File("arrays.h5", "w") as file:
        yield lambda values, chunks: file.create_dataset(str(len(file)), data=values, chunks=chunks)


def test_features_of_chunked_tiles_equal_in_memory_features(backend, create_chunked_array, tiles):
    mask = tiles[..., 0] > 700
    actual = gputex.tile_features(
        create_chunked_array(tiles, (4, 16, 8, 3)),
        AUTO_RANGE_FAMILY,
        mask=create_chunked_array(mask * 1, (7, 16, 16)),
    )
    assert_array_equal(
        actual.values, gputex.tile_features(tiles, AUTO_RANGE_FAMILY, mask=mask).values
    )


def test_map_of_chunked_scene_equals_in_memory_map(backend, create_chunked_array, tiles):
    scene = tiles[:3].reshape(48, 16, 3)
    actual = gputex.texture_map(create_chunked_array(scene, (10, 10, 3)))
    assert_array_equal(actual.values, gputex.texture_map(scene).values)


def test_chunked_array_is_read_in_multiples_of_storage_chunks(create_chunked_array, sample_images):
    stack = ReadRecorder(
        create_chunked_array(np.resize(sample_images, (1200, 64, 64)), (100, 64, 64))
    )
    with gputex.config_context(threads=2):
        assert gputex.tile_features(stack).values.shape == (1200, 8)
    assert stack.max_read_size == 300 * 64 * 64


def fail_on_compute(*_, **__):
    raise AssertionError("the Dask graph was computed eagerly")


def test_dask_results_are_lazy(sample_images):
    stack = dask.array.from_array(sample_images[:, :40, :40], chunks=(2, 25, 40))
    model = gputex.HistogramClassifier().fit(sample_images[:, :40, :40], ["a", "b", "c"])
    with dask.config.set(scheduler=fail_on_compute):
        lazy_results = [
            gputex.tile_features(stack).values,
            gputex.texture_map(stack[0]).values,
            model.predict(stack),
        ]
    assert (
        [result.compute().shape for result in lazy_results]
        == [result.shape for result in lazy_results]
        == [(3, 8), (8, 40, 40), (3,)]
    )


@pytest.mark.parametrize("mask_mode", [None, "shared", "each"])
def test_dask_features_and_predictions_equal_in_memory_results(tiles, mask_mode):
    mask = {"shared": np.tri(16), "each": tiles[..., 0] > 900}.get(mask_mode)
    stack = dask.array.from_array(tiles, chunks=(7, 9, 16, 1))
    lazy_mask = dask.array.from_array(mask, chunks=11) if mask_mode == "each" else mask
    actual = gputex.tile_features(stack, AUTO_RANGE_FAMILY, mask=lazy_mask).values
    assert_array_equal(
        actual.compute(), gputex.tile_features(tiles, AUTO_RANGE_FAMILY, mask=mask).values
    )
    model = gputex.HistogramClassifier().fit(tiles, np.arange(30, dtype=np.uint8) % 3)
    for method in (model.predict, model.predict_proba):
        assert_array_equal(method(stack, mask=lazy_mask).compute(), method(tiles, mask=mask))


@pytest.mark.parametrize("label_dtype", [np.uint8, bool])
def test_dask_label_blocks_have_the_declared_dtype(tiles, label_dtype):
    """Only the last block has an invalid tile, whose label -1 requires a signed dtype."""
    model = gputex.HistogramClassifier().fit(tiles, (np.arange(30) % 2).astype(label_dtype))
    mask = np.ones(tiles.shape, bool)
    mask[-1] = False
    labels = model.predict(dask.array.from_array(tiles, chunks=(10, 16, 16, 3)), mask=mask)
    assert labels.dtype == labels.blocks[0].compute().dtype == np.int64
    assert labels.compute().tolist() == [*model.predict(tiles[:-1]).tolist(), -1]


@pytest.mark.parametrize("step", [1, 4, 13])
def test_dask_map_equals_in_memory_map_across_block_boundaries(tiles, step):
    scene = tiles[:9].reshape(3, 48, 48)
    options = {"window": 9, "step": step, "mask": scene[0] > 500, "channel_axis": 0}
    actual = gputex.texture_map(dask.array.from_array(scene, chunks=(1, 20, 17)), **options)
    assert_array_equal(actual.values.compute(), gputex.texture_map(scene, **options).values)


def test_filtered_dask_array_requires_chunk_sizes_and_allows_empty_blocks(sample_images):
    tiles, is_selected = sample_images[:, :16, :16], np.array([True, False, True])
    filtered_tiles = dask.array.from_array(tiles, (1, 16, 16))[
        dask.array.from_array(is_selected, 1)
    ]
    with pytest.raises(gputex.InputError, match="compute_chunk_sizes"):
        gputex.tile_features(filtered_tiles)
    values = gputex.tile_features(filtered_tiles.compute_chunk_sizes()).values.compute()
    assert np.array_equal(values, gputex.tile_features(tiles[is_selected]).values)
