"""The parallel raster writer, checked against GDAL, tifffile and NumPy as independent readers."""

import errno
import os
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from numpy.testing import assert_array_equal
from rasterio import Affine
from rasterio.crs import CRS

from gputex.errors import GputexError
from gputex.io.blocks import Block
from gputex.io.formats import gdal
from gputex.io.writers import parallel_file, rasters
from gputex.io.writers.rasters import COMPRESSIONS, RasterMetadata, write_raster

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

TILE_SIZE = 32
TIMEOUT_SECONDS = 30
TRANSFORM = Affine(10, 0, 5e5, 0, -10, 4e6)
GEOREFERENCE = gdal.Georeference(CRS.from_epsg(32630), TRANSFORM, [], None, ())
FORMATS = [*(("out.tif", compression) for compression in COMPRESSIONS), ("out.npy", "none")]


@pytest.fixture(autouse=True)
def _use_small_tasks(monkeypatch):
    """Make small rasters span several tasks and background syncs."""
    monkeypatch.setattr(rasters, "_TASK_BYTES", 2048)
    monkeypatch.setattr(parallel_file, "_SYNC_INTERVAL_BYTES", 50_000)


@pytest.fixture
def values(rng):
    return rng.normal(size=(3, 150, 170)).astype(np.float32)


def create_metadata(values, **fields):
    band_names = [f"band{index}" for index in range(len(values))]
    return RasterMetadata(
        values.shape[1:], values.dtype, band_names, np.nan, {}, TILE_SIZE, None, 1, "none"
    )._replace(**fields)


def split_blocks(values, block_shape=(TILE_SIZE, 3 * TILE_SIZE)):
    for block in Block.from_shape(values.shape[1:]).split(*block_shape):
        yield block, values[:, *block.get_slices()].copy()


def assert_previous_output_is_unchanged(name):
    assert os.listdir() == [name] and Path(name).read_text() == "previous"
    thread_names = [thread.name for thread in threading.enumerate()]
    assert not [name for name in thread_names if name.startswith(("gputex-write", "gputex-sync"))]


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 32, 32), (3, 32, 32), (1, 70, 32), (8, 65, 131)])
@pytest.mark.parametrize("is_bigtiff", [False, True])
@pytest.mark.parametrize("georeference", [None, GEOREFERENCE], ids=["plain", "georeferenced"])
def test_float_tiff_round_trips(
    rng, monkeypatch, caplog, compression, shape, is_bigtiff, georeference
):
    expected = rng.normal(size=shape).astype(np.float32)
    expected[:, 5:40, 9:] = np.nan
    if is_bigtiff:
        monkeypatch.setattr(rasters, "_MAX_CLASSIC_TIFF_BYTES", 0)
    metadata = create_metadata(expected, compression=compression, georeference=georeference)
    write_raster(Path("out.tif"), metadata, split_blocks(expected), 4)
    with rasterio.open("out.tif") as dataset:
        assert_array_equal(dataset.read(), expected, strict=True)
        assert dataset.profile.get("compress", "none") == compression
        assert list(dataset.descriptions) == metadata.band_names and np.isnan(dataset.nodata)
        if georeference:
            assert (dataset.crs, dataset.transform) == (georeference.crs, georeference.transform)
    with tifffile.TiffFile("out.tif") as file:
        assert file.is_bigtiff == is_bigtiff and len(file.pages) == 1
        interleaved = np.moveaxis(expected, 0, 2) if shape[0] > 1 else expected[0]
        assert_array_equal(file.asarray(), interleaved, strict=True)
    assert not caplog.records  # GDAL and tifffile log malformed tags


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_palette_tiff_round_trips(rng, compression, dtype):
    nodata = np.iinfo(dtype).max
    expected = rng.integers(0, nodata, (1, 70, 131), dtype, endpoint=True)
    palette = rng.integers(0, 256, (nodata + 1, 3), np.uint8)
    metadata = create_metadata(
        expected, compression=compression, nodata=nodata, palette=palette, georeference=GEOREFERENCE
    )
    write_raster(Path("out.tif"), metadata, split_blocks(expected), 4)
    with rasterio.open("out.tif") as dataset:
        assert_array_equal(dataset.read(), expected, strict=True)
        assert dataset.nodata == nodata and dataset.transform == TRANSFORM
        assert_array_equal([color[:3] for color in dataset.colormap(1).values()], palette)
    assert_array_equal(tifffile.imread("out.tif"), expected[0], strict=True)


@pytest.mark.parametrize("name, compression", FORMATS)
def test_file_is_independent_of_thread_count_and_block_shape(values, name, compression):
    metadata, contents = create_metadata(values, compression=compression), set()
    for thread_count, block_shape in [(1, (32, 32)), (3, (32, 96)), (16, (64, 192))]:
        write_raster(Path(name), metadata, split_blocks(values, block_shape), thread_count)
        contents.add(Path(name).read_bytes())
    assert len(contents) == 1
    actual = np.load(name) if name == "out.npy" else tifffile.imread(name).transpose(2, 0, 1)
    assert_array_equal(actual, values, strict=True)


def test_tile_order_is_preserved_when_encoding_finishes_out_of_order(values):
    second_block_started = threading.Event()

    def delay_first_tile(strip):
        if strip[0, 0, 0] == values[0, 0, 0]:
            assert second_block_started.wait(TIMEOUT_SECONDS)
        elif strip[0, 0, 0] == values[0, 0, 3 * TILE_SIZE]:
            second_block_started.set()
        return strip

    metadata = create_metadata(values, compression="zstd")
    write_raster(Path("out.tif"), metadata, split_blocks(values), 8, delay_first_tile)
    assert_array_equal(tifffile.imread("out.tif").transpose(2, 0, 1), values)


def test_writeback_starts_before_the_last_block(values, monkeypatch):
    sync_started = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda descriptor: sync_started.set())

    def generate_blocks():
        *blocks, last_block = split_blocks(values)
        yield from blocks
        assert sync_started.wait(TIMEOUT_SECONDS)
        yield last_block

    write_raster(Path("out.npy"), create_metadata(values), generate_blocks(), 2)
    assert_array_equal(np.load("out.npy"), values)


@pytest.mark.parametrize("name, compression", FORMATS)
def test_peak_memory_is_less_than_eight_blocks(rng, name, compression):
    values = rng.normal(size=(8, 64 * TILE_SIZE, 256)).astype(np.float32)
    metadata = create_metadata(values, compression=compression)
    tracemalloc.start()
    try:
        write_raster(Path(name), metadata, split_blocks(values, (TILE_SIZE, 256)), 16)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * values.nbytes / 64


@pytest.mark.parametrize("name", ["out.tif", "out.npy"])
@pytest.mark.parametrize("error_type", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("stage", ["compute", "encode"])
def test_failing_block_leaves_no_partial_output(values, name, error_type, stage):
    Path(name).write_text("previous")

    def generate_blocks():
        for block, block_values in split_blocks(values):
            if stage == "compute" and block.top == TILE_SIZE:
                raise error_type
            yield block, block_values

    def convert_values(strip):
        if strip[0, 0, 0] == values[0, TILE_SIZE, 0]:
            raise error_type
        return strip

    with pytest.raises(error_type):
        write_raster(Path(name), create_metadata(values), generate_blocks(), 4, convert_values)
    assert_previous_output_is_unchanged(name)


@pytest.mark.parametrize("name, compression", FORMATS)
def test_failing_write_names_the_output_and_leaves_no_partial_output(values, name, compression):
    resource = pytest.importorskip("resource")
    Path(name).write_text("previous")
    metadata = create_metadata(values, compression=compression)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (values.nbytes // 2, limits[1]))
    try:
        with pytest.raises(GputexError, match=f"Cannot write {name} .*too large. Free disk space"):
            write_raster(Path(name), metadata, split_blocks(values), 4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_previous_output_is_unchanged(name)


@pytest.mark.parametrize("compression", ["none", "deflate"])
def test_write_error_at_any_offset_of_a_geotiff_keeps_the_previous_output(values, compression):
    resource = pytest.importorskip("resource")
    values, path = values[:, :40, :40], Path("out.tif")
    metadata = create_metadata(values, georeference=GEOREFERENCE, compression=compression)
    write_raster(path, metadata, split_blocks(values), 1)
    byte_count, limits = path.stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_text("previous")
    for limit in (*range(0, 1600, 200), byte_count - 64, byte_count - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
        try:
            with pytest.raises(GputexError, match=r"Cannot write out\.tif"):
                write_raster(path, metadata, split_blocks(values), 1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert_previous_output_is_unchanged(path.name)


@pytest.mark.parametrize("max_pending_syncs", [0, 32])
def test_error_reported_only_to_a_background_sync_is_raised(values, monkeypatch, max_pending_syncs):
    Path("out.tif").write_text("previous")
    error_reported = threading.Event()

    def fail_first_sync(descriptor):
        if not error_reported.is_set():
            error_reported.set()
            raise OSError(errno.ENOSPC, "No space left on device")

    def generate_blocks():
        yield from split_blocks(values)
        assert error_reported.wait(TIMEOUT_SECONDS)

    monkeypatch.setattr(os, "fsync", fail_first_sync)
    monkeypatch.setattr(parallel_file, "_MAX_PENDING_SYNCS", max_pending_syncs)
    with pytest.raises(GputexError, match="out.tif .*No space left on device"):
        write_raster(Path("out.tif"), create_metadata(values), generate_blocks(), 4)
    assert_previous_output_is_unchanged("out.tif")
