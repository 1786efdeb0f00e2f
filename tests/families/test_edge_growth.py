"""Diagonal, normal and Euclidean growth, and edge co-occurrence."""

from functools import cache

import cv2
import numpy as np
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import edges as reference
from scipy import ndimage

import gputex
from gputex import EdgeCooccurrence, EdgeSeparation, InputError, edge_stages, tile_features
from gputex.backends import choose_backend, load_kernels
from gputex.backends.numpy.edges import line_search
from gputex.backends.protocols.edge_config import GROWTH_PATTERNS, UNREACHABLE
from gputex.backends.protocols.edges import EdgeKernels, compute_generations

ALL_STATISTICS = ("mean", "std", "skewness", "kurtosis")
SEPARATION_CASES = [
    *((neighbors, "standard") for neighbors in ("diagonal", "antidiagonal", "normal", "euclidean")),
    ("normal", "alternate"),
]
SHAPES = [(9, 1), (17, 23), (64, 9), (12, 64), (9, 131), (67, 7)]


@cache
def create_random_image(shape, method="standard"):
    """Return an image with textured and constant regions, and its reference edge planes."""
    rng = np.random.default_rng(shape)
    image = ndimage.gaussian_filter(rng.normal(128, 120, shape), rng.uniform(0.8, 2)).clip(0, 255)
    image[:, shape[1] // 4 : shape[1] // 2] = 128
    image = image.astype(np.uint8)
    return image, reference.detect_edges(image, method)


@cache
def compute_expected_generations(shape, method, neighbors):
    return reference.compute_contact_generations(create_random_image(shape, method)[1], neighbors)


@cache
def compute_expected_cooccurrence(shape, method, neighbors, generations):
    planes = create_random_image(shape, method)[1]
    return reference.compute_cooccurrence(planes, neighbors, generations).astype(np.float32)


@pytest.mark.parametrize("neighbors", GROWTH_PATTERNS)
def test_reference_arrival_times_equal_scipy(neighbors):
    planes = create_random_image((17, 23))[1]
    times, orientations = reference.compute_arrival_times(planes, neighbors)
    labels, _ = reference.label_segments(planes)
    assert set(orientations) == set(range(8))
    identity, vertical = np.eye(3), np.array([[0, 1, 0]] * 3)
    lines = [vertical, identity, vertical.T, identity[::-1]]
    structures = dict(
        zip(["vertical", "diagonal", "horizontal", "antidiagonal"], lines, strict=True)
    )
    structures |= {4: vertical + vertical.T, 8: np.ones((3, 3))}
    for index, k in enumerate(orientations):
        segment = labels[k] == index + 1
        if neighbors == "euclidean":
            assert_array_equal(times[index], ndimage.distance_transform_edt(~segment))
            continue
        structure = lines[k % 4] if neighbors == "normal" else structures[neighbors]
        for generation in (1, 2, 5, 40):
            expected = ndimage.binary_dilation(segment, structure, generation)
            assert_array_equal(times[index] <= generation, expected)


@pytest.mark.parametrize("neighbors", [4, "antidiagonal"])
def test_reference_contact_generations_equal_label_propagation(neighbors):
    expected, _ = reference.grow_labels(create_random_image((17, 23))[1], neighbors)
    assert_array_equal(compute_expected_generations((17, 23), "standard", neighbors)[0], expected)


@pytest.mark.parametrize("neighbors, method", SEPARATION_CASES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_separation_equals_reference(backend, shape, neighbors, method):
    image, planes = create_random_image(shape, method)
    generations, orientations = compute_expected_generations(shape, method, neighbors)
    family = EdgeSeparation(ALL_STATISTICS, method=method, neighbors=neighbors)
    assert_array_equal(edge_stages(image, family).distances, generations.astype(np.float32))
    expected = [
        reference.compute_statistics(generations[orientations == k, j])
        for k, j in np.ndindex(len(planes), len(planes))
    ]
    actual = tile_features([image[::-1], image, np.zeros_like(image)], family).values
    assert_allclose(actual[1], np.ravel(expected, order="F"), 1e-6, 1e-6)
    assert np.isnan(actual[2]).all()


@pytest.mark.parametrize("neighbors", ["diagonal", "normal", "euclidean"])
@pytest.mark.parametrize("density", [0.002, 0.03, 0.3])
def test_growth_of_random_planes_equals_reference(backend, neighbors, density):
    """Unlike detected edges, these segments can be concave, branched or isolated pixels."""
    planes = np.random.default_rng(1).random((8, 12 if density > 0.1 else 21, 66)) < density
    planes[3] = False
    active_backend = choose_backend(gputex.get_config()["backend"])
    kernels = load_kernels(active_backend, EdgeKernels)
    words = np.packbits(np.pad(planes, [(0, 0), (0, 0), (0, 62)]), axis=-1, bitorder="little")
    edges = active_backend.xp.asarray(words.view(np.uint64)[None])
    method = EdgeSeparation(neighbors=neighbors).edge_method
    actual = compute_generations(kernels, edges, 66, kernels.label_segments(edges), method)
    expected, _ = reference.compute_contact_generations(planes, neighbors)
    assert_array_equal(active_backend.to_host(actual), np.nan_to_num(expected, nan=UNREACHABLE))


@pytest.mark.parametrize("neighbors", ["normal", "euclidean"])
@pytest.mark.parametrize("shape", [*SHAPES, (1, 40), (150, 200)], ids=str)
def test_line_transform_equals_line_search(monkeypatch, sample_images, shape, neighbors):
    image = sample_images[0, : shape[0], : shape[1]]
    tables = []
    for max_steps in (1e6, 0):
        monkeypatch.setattr(line_search, "_MAX_STEPS_PER_PIXEL", max_steps)
        tables.append(edge_stages(image, EdgeSeparation(neighbors=neighbors)).distances)
    assert_array_equal(*tables)


def test_euclidean_distances_of_many_segments_equal_scipy(backend, sample_images):
    stages = edge_stages(sample_images[0, :100, :150], EdgeSeparation(neighbors="euclidean"))
    segment_labels = np.unique(stages.labels[5])[1:]
    assert len(segment_labels) > 20
    for j in (0, 2, 7):
        distances = ndimage.distance_transform_edt(~stages.filled[j])
        minima = ndimage.minimum(distances, stages.labels[5], segment_labels)
        expected = np.maximum(1, minima / 2).astype(np.float32)
        assert_array_equal(stages.distances[segment_labels - 1, j], expected)


@pytest.mark.parametrize(
    "neighbors, method",
    [*((neighbors, "standard") for neighbors in GROWTH_PATTERNS), ("normal", "alternate")],
)
@pytest.mark.parametrize("shape", SHAPES[1:5], ids=str)
def test_cooccurrence_equals_reference(backend, shape, neighbors, method):
    image, _ = create_random_image(shape, method)
    generations = (4, 1, 32)
    expected = compute_expected_cooccurrence(shape, method, neighbors, generations)
    family = EdgeCooccurrence(generations, neighbors, method=method)
    actual = tile_features([image[::-1], image, np.zeros_like(image)], family).values
    assert expected.any()
    assert_array_equal(actual[1], expected, strict=True)
    assert not actual[2].any()


def test_cooccurrence_of_stripes_is_overlap_of_dilated_columns(backend):
    stripes = np.tile(np.repeat(np.array([0, 255], np.uint8), 8), (32, 2))
    result = tile_features(stripes, EdgeCooccurrence((3, 8), "horizontal"))
    actual = {
        name: value for name, value in zip(result.names, result.values[0], strict=True) if value
    }
    # Orientation 6 is at columns 8 and 24, and orientation 2 at column 16.
    assert actual == {"cooccurrence_g8_2_6": 17 / 32, "cooccurrence_g8_6_6": 1 / 32}


@pytest.mark.parametrize("side", [8, 70])
def test_tile_without_edges_has_nan_separation_and_zero_cooccurrence(backend, side):
    tiles = np.zeros((2, side, side), np.uint8)
    mask = np.ones(tiles.shape, bool)
    mask[1, 0, 0] = False
    for neighbors in ("diagonal", "normal", "euclidean"):
        assert np.isnan(tile_features(tiles, EdgeSeparation(neighbors=neighbors)).values).all()
    actual = tile_features(tiles, EdgeCooccurrence(), mask=mask).values
    assert_array_equal(actual, [[0] * 108, [np.nan] * 108])


@pytest.mark.parametrize(
    "options, family",
    [
        ("edge_separation --neighbors euclidean", EdgeSeparation(neighbors="euclidean")),
        ("edge_cooccurrence --neighbors 8 --generations 2,5", EdgeCooccurrence((2, 5), 8)),
    ],
)
def test_features_command_equals_function(run_command, options, family):
    image, _ = create_random_image((17, 23))
    cv2.imwrite("image.png", image)
    run_command("features", "image.png", "--family", *options.split(), "-o", "table.parquet")
    expected, table = tile_features(image, family), pyarrow.parquet.read_table("table.parquet")
    actual = [table[name].to_numpy()[0] for name in expected.names]
    assert_array_equal(actual, expected.values[0])


def test_recipe_with_growth_options_is_saved_and_loaded(texture_tiles):
    sections = [
        {"kind": "edge_separation", "neighbors": "normal"},
        {"kind": "edge_cooccurrence", "generations": [3], "neighbors": "euclidean"},
    ]
    recipe = {"families": sections, "classifier": {"kind": "fisher", "ridge": 0.5}}
    model = gputex.TextureClassifier(recipe=recipe).fit(*texture_tiles[:2])
    model.save("model.npz")
    loaded_model = gputex.load_model("model.npz")
    test_tiles, test_labels = texture_tiles[2:]
    assert_array_equal(loaded_model.predict_proba(test_tiles), model.predict_proba(test_tiles))
    assert loaded_model.score(test_tiles, test_labels) > 0.6


@pytest.mark.parametrize(
    "parameters, message",
    [
        ({"generations": 0}, "generations must be an integer between 1 and 32, got 0"),
        ({"generations": (1, 33)}, "got 33"),
        ({"generations": (2, 2)}, "generations"),
        ({"generations": ()}, "generations"),
        ({"neighbors": "euclid"}, "Did you mean 'euclidean'"),
        ({"method": "alternate", "smoothing": "1x5"}, "has no effect"),
    ],
)
def test_invalid_cooccurrence_parameters_raise_input_error(parameters, message):
    with pytest.raises(InputError, match=message):
        EdgeCooccurrence(**parameters)
