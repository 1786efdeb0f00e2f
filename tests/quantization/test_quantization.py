import pickle
import sys
import weakref
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import levels as reference

import gputex
from gputex import GputexWarning, Haralick, InputError
from gputex.backends import load_kernels
from gputex.backends.base import ThresholdTable
from gputex.backends.protocols.quantization import QuantizationKernels, QuantizationParameters
from gputex.domains.extractor import Extractor
from gputex.execution.context import open_execution_context
from gputex.families.laws import STATISTICS
from gputex.inputs.validation import open_tiles
from gputex.quantization import sampling
from gputex.quantization.preprocessing import Preprocessing

DTYPES = ["bool", "u1", "i1", "u2", "i2", ">u2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]


def create_random_pixels(rng, dtype, shape=(3, 9, 11)):
    """Return random values with ties, drawn from a set with the extremes of an integer `dtype`."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "f":
        values = np.r_[rng.normal(0, 50, 60), 0, np.nan, np.inf, -np.inf]
    else:
        minimum, maximum = np.iinfo(dtype).min, np.iinfo(dtype).max
        native_dtype = dtype.newbyteorder("=")
        values = np.r_[
            rng.integers(minimum, maximum, 60, native_dtype),
            np.array([minimum, maximum], native_dtype),
        ]
    return rng.choice(values, shape).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("levels", [2, 7, 256])
def test_every_binning_equals_reference_for_every_dtype(backend, rng, dtype, levels):
    tiles = create_random_pixels(rng, dtype)
    mask = rng.random(tiles.shape) < 0.9
    mask[2] = False
    valid_mask = mask & np.isfinite(tiles)

    def quantize_each_tile(quantize_tile):
        return [
            quantize_tile(tile, tile_mask, levels)
            for tile, tile_mask in zip(tiles, valid_mask, strict=True)
        ]

    def assert_levels_equal(expected, **options):
        assert_array_equal(gputex.quantize(tiles, levels, mask=mask, **options), expected)

    assert_levels_equal(
        reference.quantize_uniform(
            tiles, valid_mask, levels, *reference.compute_auto_range(tiles, valid_mask)
        ),
        value_range="auto",
    )
    assert_levels_equal(quantize_each_tile(reference.quantize_by_image_range), value_range="each")
    assert_levels_equal(quantize_each_tile(reference.equalize_histogram), binning="equalize")
    if dtype != "bool":
        assert_levels_equal(
            reference.quantize_by_quantiles(tiles, valid_mask, levels), binning="quantile"
        )
        assert_levels_equal(
            reference.quantize_uniform(tiles, valid_mask, levels, -300.5, 410.25),
            value_range=(-300.5, 410.25),
        )


@pytest.mark.parametrize("levels", [2, 3, 32, 100, 255, 256])
def test_uint8_value_range_defaults_to_0_256(backend, levels):
    values = np.arange(256, dtype=np.uint8).reshape(16, 16)
    assert_array_equal(gputex.quantize(values, levels), values.astype(int) * levels // 256)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("low, high", [(0, 1), (-1, 1), (0.1, 0.7), (-1e30, 1e30)])
def test_floats_adjacent_to_bin_edge_match_float64_rounding(backend, dtype, low, high):
    edges = np.linspace(low, high, 11).astype(dtype)
    values = np.stack([np.nextafter(edges, -np.inf), edges, np.nextafter(edges, np.inf)])
    expected = reference.quantize_uniform(values, np.isfinite(values), 10, low, high)
    assert_array_equal(gputex.quantize(values, 10, value_range=(low, high)), expected)


@pytest.mark.parametrize("dtype", ["i1", "u2"])
def test_large_8_and_16_bit_images_use_per_channel_ranges(backend, rng, dtype):
    image = create_random_pixels(rng, dtype, (600, 600, 2))
    ranges = [(-100, 90), (5, 1999)]
    low, high = np.transpose(ranges)
    expected = np.clip((image.astype(int) - low) * 20 // (high - low), 0, 19)
    assert_array_equal(gputex.quantize(image, 20, value_range=ranges, channel_axis=-1), expected)


def test_per_channel_auto_ranges_round_trip_as_value_range(backend, rng):
    tiles = (rng.random((4, 8, 8, 3)) * [1, 100, 1000]).astype(np.float32)
    auto_result = gputex.tile_features(tiles, Haralick(value_range="auto"))
    assert auto_result.value_ranges[0] == tuple(
        (channel.min(), channel.max()) for channel in tiles.T
    )
    fixed_result = gputex.tile_features(
        tiles[:1], Haralick(value_range=auto_result.value_ranges[0])
    )
    assert_array_equal(fixed_result.values, auto_result.values[:1])


def test_zero_width_range_produces_level_0(backend):
    for dtype in (np.int16, np.float32):
        assert_array_equal(gputex.quantize(np.full((2, 2), 9, dtype), value_range=(5, 5)), 0)


def test_any_nonzero_byte_of_bool_array_is_true(backend):
    mask = np.array([[255, 0, 2]], np.uint8).view(bool)  # Pillow creates such masks
    assert_array_equal(gputex.quantize(mask, 2), [[1, 0, 1]])
    counts = gputex.cooccurrence(np.zeros((1, 3), np.uint8), 2, [(0, 2)], mask=mask)
    assert counts.sum() == 1


def test_thresholds_of_large_input_use_deterministic_sample(monkeypatch, rng):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_SIZE", 200_000)
    tiles = np.sort(rng.integers(0, 10_000, 2_000_000, np.uint16)).reshape(-1, 10, 10)
    family = Haralick(["mean"], levels=4, binning="quantile")
    first, second = (gputex.tile_features(tiles, family).thresholds[0][0] for _ in range(2))
    assert first == second
    assert_allclose(first, [2500, 5000, 7500], atol=400)


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
@pytest.mark.parametrize("window", [3, 9])
def test_local_normalization_equals_reference(backend, rng, dtype, window):
    image = (rng.random((13, 22)) * 200).astype(dtype)
    image[:, :12] = 0.7 * 101
    mask = rng.random(image.shape) < 0.9
    actual = gputex.normalize_locally(image, window, mask=mask)
    assert_allclose(actual, reference.normalize_locally(image, mask, window), atol=1e-6)
    assert_array_equal(actual[:, :8][mask[:, :8]], 0)


def test_local_normalization_is_bitwise_equal_on_both_backends(cupy, sample_images):
    crop = sample_images[:, :40, :50] * np.float32(0.37)
    with gputex.config_context(backend="numpy"):
        expected = gputex.normalize_locally(crop)
    assert_array_equal(gputex.normalize_locally(crop), expected, strict=True)


def test_auto_range_includes_all_valid_pixels_of_sparse_input(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_SIZE", 1000)
    tiles = np.full((5000, 4, 4), np.nan, np.float32)
    tiles[[7, 4000], 0, :2] = [[-3, 1], [2, 9]]
    assert gputex.tile_features(tiles, Haralick(value_range="auto")).value_ranges == [((-3, 9),)]


def test_suggested_value_range_keeps_significant_digits():
    with pytest.raises(InputError, match=r"\(123456.0, 123456.1\)"):
        gputex.tile_features([[123456.0, 123456.1]])


def test_series_of_masks_is_indexed_by_position(rng):
    images, masks = rng.integers(0, 256, (2, 8, 8), np.uint8), np.ones((2, 8, 8))
    masks[0] = np.nan
    frame = pd.DataFrame({"image": list(images), "mask": list(masks)}).iloc[::-1]
    values = gputex.tile_features(frame["image"], mask=frame["mask"]).values
    assert np.isnan(values[:, 0]).tolist() == [False, True]


def test_quantize_preserves_input_layout(backend, rng):
    image = rng.integers(0, 256, (3, 5, 7), np.uint8)
    assert_array_equal(gputex.quantize(image, 256, channel_axis=0), image)
    quantized_images = gputex.quantize([image[0], image[1, :2]], 256)
    assert [levels.tolist() for levels in quantized_images] == [
        image[0].tolist(),
        image[1, :2].tolist(),
    ]


def create_view(xp, array, is_interleaved, byte_offset):
    """Copy `array`, with axes (tile, channel, row, column), to a new buffer at `byte_offset`."""
    storage_order_array = array.transpose(0, 2, 3, 1) if is_interleaved else array
    padding = np.zeros(byte_offset // array.itemsize, array.dtype)
    view = xp.asarray(np.concatenate([padding, storage_order_array.ravel()]))[len(padding) :]
    view = view.reshape(storage_order_array.shape)
    return view.transpose(0, 3, 1, 2) if is_interleaved else view


def generate_shapes(rng):
    """Yield shapes and layouts. Areas are odd or multiples of 8, and some span several blocks."""
    sizes = [(1, 1), (2, 4), (7, 9), (8, 8), (33, 31), (40, 53), (45, 47), (64, 64)]
    for channel_count in (1, 2, 3, 3, 3, 4, 5, 13):
        for is_interleaved in (False, True):
            for size in rng.permutation(sizes)[:4].tolist():
                yield (int(rng.integers(1, 4)), channel_count, *size), is_interleaved


def create_quantizer(rng, method, pixels, level_count):
    """Return a random quantizer for the channels of `pixels`, and the expected levels."""
    channel_count = pixels.shape[1]
    if method == "scaling":
        return QuantizationParameters(level_count), pixels.astype(int) * level_count // 256
    if method == "ranges":
        ranges = np.sort(rng.normal(0, 50, (channel_count, 2)))
        low, high = ranges.T[..., None, None]
        scaled = np.nan_to_num((pixels - low) * level_count / (high - low))
        return QuantizationParameters(level_count, ranges=ranges), scaled.clip(
            0, level_count - 1
        ).astype(int)
    values = np.r_[pixels[pixels == pixels], np.zeros(1, pixels.dtype)]
    thresholds = np.sort(rng.choice(values, (channel_count, level_count - 1)))
    minimum_levels = rng.integers(0, 2, channel_count, np.uint8)
    levels = (thresholds[:, None, None] < pixels[..., None]).sum(axis=-1)
    quantizer = QuantizationParameters(level_count, ThresholdTable(thresholds, minimum_levels))
    return quantizer, np.maximum(levels, minimum_levels[:, None, None])


@pytest.mark.parametrize(
    "dtype, method",
    [
        ("u1", "scaling"),
        *((dtype, "thresholds") for dtype in ("u1", "i2", "u2", "f4", "i8")),
        ("f4", "ranges"),
    ],
)
def test_quantize_planes_equals_numpy_reference(backend, rng, dtype, method):
    with open_execution_context() as context:
        xp, kernels = context.backend.xp, load_kernels(context.backend, QuantizationKernels)
        for shape, is_interleaved in generate_shapes(rng):
            pixels, mask = create_random_pixels(rng, dtype, shape), rng.random(shape) < 0.8
            has_mask, has_selection = rng.random(2) < 0.5
            selection = rng.permutation(shape[1])[: rng.integers(1, shape[1] + 1)].tolist()
            channels = selection if has_selection else list(range(shape[1]))
            level_count = int(rng.choice([2, 7, 32, 255, 256]))
            quantizer, levels = create_quantizer(rng, method, pixels[:, channels], level_count)
            opponent_flags = [{False}, {True}, {False, True}][rng.integers(3)]
            pixel_offset, mask_offset = rng.choice([0, 0, 0, 0, 1, 4, 8], 2)

            actual = kernels.quantize_planes(
                create_view(xp, pixels, is_interleaved, pixel_offset),
                create_view(xp, mask, False, mask_offset) if has_mask else None,
                quantizer,
                tuple(channels) if has_selection else None,
                opponent_flags,
            )

            assert set(actual) == opponent_flags
            valid = mask[:, channels]
            opponents = (levels[:, :-1] - levels[:, 1:] + level_count // 2).clip(0, level_count - 1)
            expected = {
                False: (levels, valid),
                True: (
                    np.hstack([levels, opponents]),
                    np.hstack([valid, valid[:, :-1] & valid[:, 1:]]),
                ),
            }
            for has_opponents, planes in actual.items():
                expected_levels, expected_valid = map(np.concatenate, expected[has_opponents])
                assert planes.pixels.flags.c_contiguous
                actual_levels = context.backend.to_host(planes.pixels)
                assert_array_equal(actual_levels, expected_levels.astype(np.uint8), strict=True)
                if has_mask:
                    assert planes.valid.flags.c_contiguous
                    actual_valid = context.backend.to_host(planes.valid)
                    assert_array_equal(actual_valid, expected_valid, strict=True)
                else:
                    assert planes.valid is None


@pytest.mark.parametrize("dtype", ["u2", "f4", "f8"])
def test_compute_validity_equals_numpy_reference(backend, rng, dtype):
    with open_execution_context() as context:
        xp, kernels = context.backend.xp, load_kernels(context.backend, QuantizationKernels)
        for shape, is_interleaved in generate_shapes(rng):
            pixels = create_random_pixels(rng, dtype, shape)
            mask_shape = (*(rng.choice([1, length]) for length in shape[:2]), *shape[2:])
            mask = rng.choice(np.array([0, 1, 2, 255], np.uint8), mask_shape)
            has_mask = dtype == "u2" or rng.random() < 0.7
            valid = kernels.compute_validity(
                create_view(xp, pixels, is_interleaved, 8),
                create_view(xp, mask, rng.random() < 0.5, 1) if has_mask else None,
            )
            expected = np.isfinite(pixels) & (mask != 0 if has_mask else True)
            if valid is None:
                assert expected.all()
            else:
                assert valid.flags.c_contiguous
                assert_array_equal(context.backend.to_host(valid), expected, strict=True)


@pytest.mark.parametrize("family_count", [2, 8, 17])
def test_table_of_several_families_equals_their_separate_tables(backend, rng, family_count):
    tiles = rng.integers(0, 256, (3, 9, 10, 3), np.uint8)
    families = [
        gputex.Laws(3, STATISTICS[index % 5 :], opponents=index % 2 == 1)
        for index in range(family_count)
    ]
    expected = np.hstack([gputex.tile_features(tiles, family).values for family in families])
    assert_array_equal(gputex.tile_features(tiles, families).values, expected, strict=True)


@pytest.mark.parametrize("value_range", [None, (10, 200), "each"])
def test_channel_selection_equals_indexing(backend, rng, value_range):
    tiles = rng.integers(0, 256, (2, 8, 8, 4), np.uint8)
    mask, channels = rng.random(tiles.shape) < 0.95, [3, 0, 2]
    family = gputex.Laws(opponents=True, value_range=value_range)
    with open_tiles(tiles, mask, channel_axis=-1) as source:
        actual = Extractor.fit(family, source, Preprocessing(channels)).compute_raw_table(source)
    expected = gputex.tile_features(tiles[..., channels], family, mask=mask[..., channels])
    assert_array_equal(actual, expected.values)


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("shape", [(2, 16, 16), (2, 16, 16, 3)])
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_chunk_has_fixed_launches_and_no_upload(shim, monkeypatch, rng, dtype, shape, has_mask):
    cupy = sys.modules["cupy"]
    options = {"opponents": True, "value_range": (0, 256)}
    families = [Haralick(["contrast"], 256, **options), gputex.Laws(3, ["std"], **options)]
    pixels = cupy.asarray(rng.integers(0, 256, shape).astype(dtype))
    mask = cupy.asarray(rng.random(shape[:3]) < 0.9) if has_mask else None
    with gputex.config_context(backend="cuda"), open_tiles(pixels, mask) as tiles:
        extractor = Extractor.fit(families, tiles)
        extractor.compute_raw_table(tiles)
        shim.launches.clear()
        stream = cupy.cuda.get_current_stream()
        synchronization_count = stream.synchronization_count
        monkeypatch.setattr(cupy, "asarray", lambda *_: pytest.fail("unexpected upload"))
        extractor.create_chunk_function(tiles)(tiles.load(slice(None), lambda array: array))
        assert stream.synchronization_count == synchronization_count
    expected = [
        *["compute_validity"] * (has_mask or dtype == "f4"),
        *["quantize_planes"] * (len(shape) == 4 or dtype != "u1"),
        *(
            "compute_haralick_features",
            "compute_laws_power_sums",
            "compute_laws_statistics",
            "concatenate_columns",
        ),
    ]
    assert [launch.name for launch in shim.launches] == expected
    assert pickle.loads(pickle.dumps(extractor)) == extractor


def test_constant_cache_synchronizes_before_freeing(shim):
    constant_cache = import_module("gputex.backends.cuda.constant_cache")
    constant = constant_cache.get_device_constant(np.array([-1]))
    assert constant_cache.get_device_constant(np.array([-1])) is constant
    for value in range(constant_cache.MAX_CONSTANT_COUNT):
        constant_cache.get_device_constant(np.array([value]))
    array_reference, synchronization_count = (
        weakref.ref(constant.array),
        shim.device_synchronization_count,
    )
    del constant
    assert array_reference() is None
    assert shim.device_synchronization_count == synchronization_count + 1


def test_int16_values_above_255_do_not_wrap(backend):
    assert_array_equal(
        gputex.quantize(np.array([[255, 256, 6200]], np.int16), value_range="auto"), [[0, 0, 31]]
    )


def test_uint16_input_without_value_range_raises_input_error(backend):
    with pytest.raises(InputError, match=r"value_range=\(100, 3001\)"):
        gputex.tile_features(np.array([[[100, 3000], [200, 300]]], np.uint16), Haralick())


def test_auto_range_excludes_outlier_pixel(backend):
    scene = np.linspace(0, 3000, 64 * 64).astype(np.uint16).reshape(64, 64)
    scene[9, 9] = 65535
    ((low, high),) = gputex.tile_features(scene, Haralick(value_range="auto")).value_ranges[0]
    assert low < 5 and 2995 < high <= 3001


def test_auto_range_supports_signed_integers(backend):
    assert_array_equal(
        gputex.quantize(np.array([[-128, 0, 127]], np.int8), 4, value_range="auto"), [[0, 2, 3]]
    )


def test_single_level_input_warns_and_has_positive_zero_entropy(backend):
    with pytest.warns(GputexWarning, match="value_range"):
        entropy = gputex.tile_features(
            np.arange(8, dtype=np.uint8).reshape(2, 4), Haralick()
        ).values[0, -1]
    assert entropy == 0 and not np.signbit(entropy)


def test_one_pixel_in_second_level_suppresses_single_level_warning(backend, recwarn):
    tiles = np.tile(np.arange(8, dtype=np.uint8), (40, 30, 5))
    tiles[37, 1, 1] = 8
    gputex.tile_features(tiles, Haralick())
    assert not recwarn.list


def test_mask_does_not_change_levels_of_fixed_range(backend):
    image = np.array([[0, 50, 60, 70]])
    unmasked_levels = gputex.quantize(image, 8, value_range=(0, 80))
    assert_array_equal(
        gputex.quantize(image, 8, value_range=(0, 80), mask=image > 0)[:, 1:],
        unmasked_levels[:, 1:],
    )


def test_quantile_binning_produces_equally_populated_levels(backend):
    image = np.array([[1, 2, 3, 100]], np.int16)
    assert_array_equal(gputex.quantize(image, 2, value_range="auto"), [[0, 0, 0, 1]])
    assert_array_equal(gputex.quantize(image, 2, binning="quantile"), [[0, 0, 1, 1]])


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_per_tile_range_includes_the_extrema_of_every_warp(backend, rng, dtype):
    tiles = rng.integers(-5, -2, (6, 33, 65)).astype(dtype)  # three warps per tile on a GPU
    mask = np.ones(tiles.shape, bool)
    for warp_index in range(3):
        tiles[warp_index].flat[[32 * warp_index + 5, 32 * warp_index + 31]] = -90, 40
    tiles[3] = -7
    mask[4, :, 1:] = mask[5] = False
    tiles[~mask] = 1000
    expected = [
        reference.quantize_by_image_range(tile, tile_mask, 37)
        for tile, tile_mask in zip(tiles, mask, strict=True)
    ]
    assert_array_equal(gputex.quantize(tiles, 37, value_range="each", mask=mask), expected)
