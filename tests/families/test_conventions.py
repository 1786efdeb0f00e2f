"""Each `convention` reproduces the values of the library or standard that it names."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from optional_packages import import_or_skip
from reference import pairs as reference

import gputex
from gputex import Haralick, InputError


def test_skimage_convention_matches_graycoprops(backend, sample_images):
    skimage_feature = import_or_skip("skimage.feature")
    tile, distances = sample_images[1, :40, :50], [1, 2, 3, 4, 5]
    family = Haralick("all", 32, distances, "each", convention="skimage")
    matrix = skimage_feature.graycomatrix(
        tile // 8, distances, np.arange(4) * np.pi / 4, 32, True, True
    )
    expected = [
        skimage_feature.graycoprops(matrix, "ASM" if name == "asm" else name)
        for name in family.features
    ]
    actual = gputex.tile_features(tile, family).values
    assert_allclose(actual.reshape(5, 4, -1), np.stack(expected, axis=2), rtol=1e-4)


@pytest.mark.parametrize(
    "directions, combine", [("each", np.ravel), ("range", lambda x: np.ptp(x, 0))]
)
def test_mahotas_convention_matches_mahotas_on_tiles(backend, sample_images, directions, combine):
    mahotas = import_or_skip("mahotas")
    family = Haralick(levels=64, distances=3, directions=directions, convention="mahotas")
    expected = [
        combine(mahotas.features.haralick(tile // 4, distance=3))
        for tile in sample_images[:, :30, :30]
    ]
    assert_allclose(
        gputex.tile_features(sample_images[:, :30, :30], family).values,
        expected,
        1e-4,
        1e-6 if directions == "each" else 1e-4,
    )


@pytest.mark.parametrize("shape", [(20, 24), (6, 9, 8)])
def test_mahotas_convention_matches_mahotas_on_objects(backend, rng, shape):
    mahotas = import_or_skip("mahotas")
    image, labels = rng.integers(0, 200, shape, np.uint8), rng.integers(0, 3, shape)
    image[labels == 2] //= 2
    family = Haralick("thirteen", 32, directions="each", convention="mahotas")
    actual = gputex.region_features(image, labels, family, volume=len(shape) == 3).values
    for label, row in enumerate(actual, start=1):
        expected = mahotas.features.haralick(image // 8 * (labels == label), ignore_zeros=True)
        assert_allclose(row, expected.ravel(), rtol=1e-4, atol=1e-6)


def test_ibsi_convention_numbers_levels_from_1(backend, sample_images):
    tile = sample_images[2, :20, :20]
    family = Haralick(["mean", "sum_average", "autocorrelation", "variance"], convention="ibsi")
    expected, _ = reference.compute_feature_row(
        tile // 8 + 1, 33, [reference.DIRECTIONS], family.features, "mean"
    )
    assert_allclose(gputex.tile_features(tile, family).values[0], expected, rtol=1e-5)


def test_feature_missing_from_convention_raises_input_error():
    with pytest.raises(InputError, match="Unknown skimage feature 'imc1'"):
        Haralick("imc1", convention="skimage")


def test_misspelled_convention_error_suggests_closest_name():
    with pytest.raises(InputError, match="Did you mean 'mahotas'"):
        Haralick(convention="Mahotas")


def test_skimage_convention_rejects_volumes():
    with pytest.raises(InputError, match="no directions for a volume"):
        cube = np.ones((2, 2, 2), bool)
        gputex.region_features(cube, cube, Haralick(convention="skimage"), volume=True)
