import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import edges as reference
from scipy import ndimage

import gputex
from gputex import EdgeOrientation, EdgeSeparation, InputError, edge_stages, tile_features
from gputex.backends import choose_backend, load_kernels
from gputex.backends.protocols.edge_config import BORDER_WIDTH, GROWTH_DIRECTIONS, UNREACHABLE
from gputex.backends.protocols.edges import EdgeKernels

GOLDEN_ARRAYS = np.load(Path(__file__).parents[1] / "stored/edges.npz")
STAGE_NAMES = ["flattened", "magnitude", "orientation", "smoothed", "thinned", "filled"]
ALL_STATISTICS = ("mean", "std", "skewness", "kurtosis")
VARIANTS = {
    "standard": {},
    "narrow": {"smoothing": "1x5", "scan_lines": 1, "neighbors": 8},
    "alternate": {"method": "alternate"},
    "horizontal": {"neighbors": "horizontal"},
    "vertical": {"method": "alternate", "scan_lines": 1, "neighbors": "vertical"},
}


@pytest.fixture
def active_backend(backend):
    return choose_backend(gputex.get_config()["backend"])


@pytest.mark.parametrize("name", sorted({key.split("/")[0] for key in GOLDEN_ARRAYS}))
def test_every_stage_equals_golden_file(backend, name):
    image, expected = GOLDEN_ARRAYS[f"{name}/image"], GOLDEN_ARRAYS[f"{name}/separation"]
    stages = edge_stages(image)
    for stage in STAGE_NAMES:
        assert_array_equal(
            getattr(stages, stage), GOLDEN_ARRAYS[f"{name}/{stage}"], stage, strict=True
        )
    assert_array_equal(stages.separation, expected)
    assert_array_equal(
        tile_features(image, EdgeSeparation()).values[0], np.float32(expected.ravel())
    )


@cache
def create_random_case(variant, shape):
    """Return an image with textured and constant regions, and its reference results."""
    rng, options = np.random.default_rng(shape), dict(VARIANTS[variant])
    image = ndimage.gaussian_filter(rng.normal(128, 120, shape), rng.uniform(0.6, 2)).clip(0, 255)
    image[:, shape[1] // 4 : shape[1] // 2] = 128
    image = image.astype(np.uint8)
    neighbors = options.pop("neighbors", 8 if "method" in options else 4)
    planes = reference.detect_edges(image, **options)
    return image, planes, *reference.grow_labels(planes, neighbors)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    "shape", [(2, 2), (1, 9), (17, 23), (64, 9), (21, 64), (11, 131), (67, 7)], ids=str
)
def test_segment_distances_equal_label_propagation_reference(backend, variant, shape):
    image, planes, distances, orientations = create_random_case(variant, shape)
    family = EdgeSeparation(ALL_STATISTICS, **VARIANTS[variant])
    stages = edge_stages(image, family)
    assert_array_equal(stages.filled, planes)
    assert_array_equal(stages.labels, reference.label_segments(planes)[0])
    assert_array_equal(stages.segment_orientations, orientations)
    assert_array_equal(stages.distances, distances)

    orientation_indices = range(len(planes))
    expected = [
        reference.compute_statistics(distances[orientations == k, j])
        for k in orientation_indices
        for j in orientation_indices
    ]
    batch = [image[::-1], image, np.zeros_like(image)]
    assert_allclose(
        tile_features(batch, family).values[1], np.ravel(expected, order="F"), 1e-6, 1e-6
    )


def test_thinning_reproduces_published_example(active_backend):
    magnitudes = [
        [1, 2, 5, 2, 0],
        [1, 1, 2, 5, 2],
        [2, 3, 2, 4, 1],
        [0, 1, 1, 3, 1],
        [0, 1, 2, 1, 1],
        [1, 5, 2, 6, 0],
    ]
    maps = np.zeros((1, 8, 6 + 2 * BORDER_WIDTH, 5 + 2 * BORDER_WIDTH), np.uint8)
    maps[0, 2] = np.pad(magnitudes, BORDER_WIDTH)

    def find_edge_columns(scan_lines):
        kernels = load_kernels(active_backend, EdgeKernels)
        row_bitsets = active_backend.to_host(
            kernels.thin_edges(active_backend.xp.asarray(maps), scan_lines)
        )[0, 2, :, 0]
        return np.log2(row_bitsets).tolist()

    assert find_edge_columns(1) == [2, 3, 2, 3, 2, 2]  # Table 1
    assert find_edge_columns(3) == [2] * 6  # "a straight line of pixels in column two"


def test_growth_counts_generations_between_three_segments(active_backend):
    planes = np.zeros((1, 8, 8, 64), bool)
    planes[0, 2, :5, 3] = planes[0, 6, 4:, 9] = True
    planes[0, 1, [1, 2, 3, 4], [8, 7, 6, 5]] = True
    edges = active_backend.xp.asarray(
        np.packbits(planes, axis=-1, bitorder="little").view(np.uint64)
    )
    kernels = load_kernels(active_backend, EdgeKernels)
    segments = kernels.label_segments(edges)
    distances = active_backend.to_host(
        kernels.grow_segments(edges, 14, segments, GROWTH_DIRECTIONS[4])
    )
    assert distances[:, [1, 2, 6]].tolist() == [
        [UNREACHABLE, 1, 2],
        [1, UNREACHABLE, 3],
        [2, 3, UNREACHABLE],
    ]


@pytest.mark.parametrize("side", [64, 700])
def test_separation_is_nan_for_single_edge_and_half_distance_for_two(backend, side):
    image = np.zeros((side // 2, side), np.uint8)
    image[:, 3:] = 200
    assert np.isnan(tile_features(image, EdgeSeparation()).values).all()
    image[:, -3:] = 0
    (first_column,), (second_column,) = (
        np.unique(plane.nonzero()[1]) for plane in reference.detect_edges(image[:8])[[6, 2]]
    )
    actual = tile_features(image, EdgeSeparation()).values.reshape(8, 8)
    assert (
        actual[2, 6] == actual[6, 2] == np.ceil((second_column - first_column) / 2) >= side / 2 - 4
    )
    assert np.isnan(actual).sum() == 62


def test_higher_moments_of_large_distances_avoid_cancellation(backend):
    image = np.zeros((60, 12_000), np.uint8)
    image[:, -10:] = 200
    for bar_index in range(3):
        image[20 * bar_index + 4 : 20 * bar_index + 14, : 10 + 2 * (bar_index == 0)] = 200
    stages = edge_stages(image)
    expected = reference.compute_statistics(stages.distances[stages.segment_orientations == 2, 6])
    actual = tile_features(image, EdgeSeparation(ALL_STATISTICS)).values.reshape(4, 8, 8)[:, 2, 6]
    assert expected[0] > 5000 and expected[1] > 0
    assert_allclose(actual, expected, rtol=1e-6)


def test_distances_of_many_segments_match_distance_transform(backend, sample_images):
    stages = edge_stages(sample_images[1, :200, :300])
    assert len(stages.distances) > 4000
    for k in (0, 3):
        distance_map = ndimage.distance_transform_cdt(~stages.filled[k], "taxicab")
        segment_labels = np.unique(stages.labels[5])[1:]
        min_distances = ndimage.minimum(distance_map, stages.labels[5], segment_labels)
        assert_array_equal(
            stages.distances[segment_labels - 1, k], np.maximum(1, np.ceil(min_distances / 2))
        )


@pytest.mark.parametrize("neighbors", [4, 8])
def test_uint64_distance_field_produces_same_distances(
    backend, monkeypatch, sample_images, neighbors
):
    image, family = sample_images[2, :40, :90], EdgeSeparation(neighbors=neighbors)
    expected = edge_stages(image, family).distances
    growth = sys.modules[f"gputex.backends.{gputex.get_config()['backend']}.edges.growth"]
    assert growth.get_distance_field_format(4096, 4096, np.array([0, 2**19]))[0] == np.uint64
    monkeypatch.setattr(growth, "get_distance_field_format", lambda *_: (np.dtype(np.uint64), 30))
    assert_array_equal(edge_stages(image, family).distances, expected)


@pytest.mark.parametrize("shape", [(3, 5), (64, 64), (150, 150)], ids=str)
def test_edge_orientation_equals_reference(backend, sample_images, shape):
    tiles = sample_images[:, : shape[0], : shape[1]]
    responses = [
        reference.apply_compass_templates(reference.equalize_smoothed(tile)) for tile in tiles
    ]
    expected = [
        reference.compute_statistics(orientation[magnitude > 0] % 4 * 45)
        for magnitude, orientation in responses
    ]
    assert_allclose(tile_features(tiles, EdgeOrientation()).values, expected, rtol=1e-6)


def test_edge_orientation_is_90_for_stripes_and_nan_for_constant_tile(backend):
    tiles = np.stack([GOLDEN_ARRAYS["stripes/image"], GOLDEN_ARRAYS["flat/image"]])
    assert_array_equal(
        tile_features(tiles, EdgeOrientation()).values, [[90, 0, 0, 0], [np.nan] * 4]
    )


def test_rotation_invariant_features_are_stable_under_90_degree_rotation(backend, sample_images):
    brick = sample_images[0, :200, :200]

    def compute_relative_change(family):
        original, rotated = tile_features(np.stack([brick, np.rot90(brick)]), family).values
        return np.mean(abs(rotated - original) / original)

    invariant_change = compute_relative_change(EdgeSeparation(rotation_invariant=True))
    assert (
        invariant_change < 0.03
        and compute_relative_change(EdgeSeparation()) > 10 * invariant_change
    )


def test_invariant_features_are_derived_from_separation_matrices(backend):
    image = GOLDEN_ARRAYS["small/image"][:9, :14]
    matrices = tile_features(image, EdgeSeparation(ALL_STATISTICS)).values.reshape(4, 8, 8)
    assert np.isnan(matrices).any()
    matrices[:2] /= np.nanmean(matrices[0])
    scale_invariant = tile_features(image, EdgeSeparation(ALL_STATISTICS, scale_invariant=True))
    assert_allclose(scale_invariant.values[0], matrices.ravel(), rtol=1e-5)
    fully_invariant = tile_features(
        image, EdgeSeparation(ALL_STATISTICS, scale_invariant=True, rotation_invariant=True)
    )
    diagonal_means = [
        np.nanmean([matrix[k, (k + rotation) % 8] for k in range(8)])
        for matrix in matrices
        for rotation in range(8)
    ]
    assert_allclose(fully_invariant.values[0], diagonal_means, 1e-5, 1e-6)
    assert (scale_invariant.names[5], fully_invariant.names[9]) == (
        "separation_relative_0_5",
        "separation_std_relative_turn1",
    )


def test_image_list_channels_are_independent_and_masked_channel_is_nan(backend, sample_images):
    families = [EdgeSeparation(), EdgeOrientation()]
    images = [np.moveaxis(sample_images[:, :row_count, :30], 0, 2) for row_count in (25, 27, 25)]
    mask = np.ones(images[2].shape, bool)
    mask[3, 3, 1] = False
    actual = tile_features(images, families, mask=[None, None, mask]).values
    for row, image in zip(actual[:2], images, strict=False):
        separate_rows = [
            tile_features(np.moveaxis(image, 2, 0), family).values.ravel() for family in families
        ]
        assert_array_equal(row, np.concatenate(separate_rows))
    actual[0, 64:128] = actual[0, 196:200] = np.nan
    assert_array_equal(actual[2], actual[0])


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_non_uint8_tiles_are_quantized_with_per_tile_range(backend, sample_images, dtype):
    tiles = (sample_images[:, :30, :30] * np.array([3, 50, 200])[:, None, None]).astype(dtype)
    uint8_tiles = gputex.quantize(tiles, 256, value_range="each").astype(np.uint8)
    assert_array_equal(
        *(tile_features(batch, EdgeSeparation()).values for batch in (tiles, uint8_tiles))
    )


def test_edge_stages_of_device_input_are_device_arrays(cupy):
    stages = edge_stages(cupy.asarray(GOLDEN_ARRAYS["small/image"]))
    assert_array_equal(stages.filled.get(), GOLDEN_ARRAYS["small/filled"])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: EdgeSeparation(neighbors=6), "neighbors must be one of .* got 6"),
        (
            lambda: EdgeSeparation(method="alternate", smoothing="1x5"),
            "smoothing='1x5' has no effect",
        ),
        (lambda: EdgeOrientation("skew"), "Did you mean 'skewness'"),
        (lambda: edge_stages(np.zeros((2, 8, 8))), "one grayscale"),
        (lambda: edge_stages([[0, np.nan]]), "invalid pixels"),
        (lambda: tile_features(np.zeros((1, 40_000), "u1"), EdgeSeparation()), "into tiles"),
    ],
)
def test_invalid_edge_arguments_raise_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
