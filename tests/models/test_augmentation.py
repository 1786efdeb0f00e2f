"""Augmentation: the copies, the selection of perturbations, and the [augment] section."""

import tomllib

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter

import gputex
from gputex import InputError, TextureClassifier
from gputex.domains.extractor import Extractor
from gputex.inputs.validation import open_tiles
from gputex.models import augmentation
from gputex.models.augmentation_config import PERTURBATION_NAMES, AugmentationConfig
from gputex.models.recipe import Recipe


def create_copies(tiles, perturbations="auto", mask=None):
    """Return the copies of channels-last `tiles`, and the names of the applied perturbations."""
    with open_tiles(tiles, mask, channel_axis=-1) as source:
        extractor = Extractor.fit(gputex.Haralick(), source, is_training=True)
        augmenter = augmentation.Augmenter(AugmentationConfig(perturbations), extractor)
        (images,) = augmentation.iter_image_blocks(source)
    copies, flags = zip(*(augmenter.create_copy(image, 0) for image in images), strict=True)
    all_flags = np.bitwise_or.reduce(flags)
    return copies, {name for index, name in enumerate(PERTURBATION_NAMES) if all_flags >> index & 1}


def create_filtered_noise(rng, sigmas, tile_count, mean=128):
    """Return 32 x 32 tiles of noise that is smoothed by `sigmas`, with a deviation of 25."""
    values = gaussian_filter(rng.normal(size=(tile_count, 32, 32)), (0, *sigmas), mode="wrap")
    return (mean + 25 * values / values.std()).clip(0, 255).round().astype(np.uint8)


@pytest.mark.parametrize(
    ("dtype", "channel_count"),
    [
        *(("uint8", channel_count) for channel_count in (1, 2, 3, 200)),
        *((dtype, 3) for dtype in ("bool", "int8", ">u2", "uint32", "int64", "float16", "float64")),
    ],
)
def test_copies_preserve_shape_dtype_and_mean(rng, dtype, channel_count):
    tiles = rng.integers(40, 120, (30, 12, 17, channel_count))
    tiles = tiles > 80 if dtype == "bool" else tiles.astype(dtype)
    copies, names = create_copies(tiles)
    is_8_bit = dtype == "uint8" and channel_count in (1, 3)
    assert names == set(PERTURBATION_NAMES) - (set() if is_8_bit else {"gamma", "jpeg"})
    pixels = np.stack([copy.pixels for copy in copies])
    assert (pixels.shape, pixels.dtype.name) == (tiles.shape, tiles.dtype.name)
    assert_allclose(pixels.mean(dtype=float), tiles.mean(dtype=float), rtol=0.1)


def test_copies_are_independent_of_invalid_pixels(rng):
    tiles, mask = rng.normal(size=(30, 16, 16, 2)), rng.random((30, 16, 16, 2)) > 0.2
    masked_copies, _ = create_copies(np.where(mask, tiles, 1e9), mask=mask)
    nan_copies, _ = create_copies(np.where(mask, tiles, np.nan))
    for masked_copy, nan_copy in zip(masked_copies, nan_copies, strict=True):
        assert_array_equal(masked_copy, nan_copy)
        assert np.abs(masked_copy.pixels).max() < 10


def test_rotation_applies_a_symmetry_to_pixels_and_mask(rng):
    tiles = rng.integers(0, 256, (40, 9, 9, 1), np.uint8)
    copies, _ = create_copies(tiles, ["rotation"], mask=tiles > 50)
    for tile, copy in zip(np.where(tiles > 50, tiles, 0), copies, strict=True):
        symmetries = [np.rot90(image, turns) for image in (tile, tile[::-1]) for turns in range(4)]
        actual = np.where(copy.valid, copy.pixels, 0)
        assert any(np.array_equal(actual, symmetry) for symmetry in symmetries[1:])


def test_noise_is_proportional_to_the_value_range(rng):
    tiles = rng.uniform(0, 1e-3, (60, 16, 16, 1))
    differences = np.stack([copy.pixels for copy in create_copies(tiles, "noise")[0]]) - tiles
    assert_allclose(differences.std(axis=(1, 2, 3)).max(), 3 * 1e-3 / 256, rtol=0.2)


def test_model_depends_on_the_seed_but_not_on_threads_or_block_size(texture_tiles, monkeypatch):
    def fit_and_predict(seed, thread_count):
        with gputex.config_context(threads=thread_count):
            model = TextureClassifier(recipe={"augment": {"seed": seed, "copies": 2}})
            return model.fit(*texture_tiles[:2]).predict_proba(texture_tiles[2])

    expected = fit_and_predict(seed=0, thread_count=1)
    monkeypatch.setattr(augmentation, "_BLOCK_VALUE_COUNT", 37 * 24 * 24)
    assert_array_equal(fit_and_predict(seed=0, thread_count=3), expected)
    assert np.abs(fit_and_predict(seed=1, thread_count=1) - expected).max() > 1e-3


@pytest.mark.parametrize("recipe", ["standard", "fast"])
@pytest.mark.parametrize("difference", ["orientation", "diagonal", "focus", "brightness"])
def test_classes_that_differ_by_a_perturbation_are_learned(rng, recipe, difference):
    sigmas = (0.7, 0.7) if difference in ("focus", "brightness") else (0.7, 2)
    first_class, second_class = (create_filtered_noise(rng, sigmas, 140) for _ in range(2))
    if difference == "orientation":
        second_class = second_class.swapaxes(1, 2)
    elif difference == "diagonal":
        rows, columns = np.indices((32, 32))
        first_class = first_class[:, rows, (columns + rows) % 32]
        second_class = second_class[:, rows, (columns - rows) % 32]
    elif difference == "focus":
        second_class = gaussian_filter(second_class, (0, 0.5, 0.5))
    else:
        second_class = create_filtered_noise(rng, sigmas, 140, mean=140)
    tiles, labels = np.stack([first_class, second_class], 1).reshape(-1, 32, 32), np.arange(280) % 2
    model = TextureClassifier(recipe=recipe).fit(tiles[:80], labels[:80])
    assert model.score(tiles[80:], labels[80:]) >= 0.95
    if difference in ("orientation", "diagonal"):
        assert set(PERTURBATION_NAMES) - set(model.model_.recipe.augmentation.names) == {"rotation"}


def test_augmentation_increases_accuracy_on_compressed_tiles(rng):
    """The classes differ in brightness, and also in fine noise that compression removes."""
    labels = np.arange(400) % 2
    tiles = (
        create_filtered_noise(rng, (2, 2), 400)
        + rng.normal(0, 2, (400, 32, 32)) * labels[:, None, None]
    )
    tiles = (tiles + 30 * labels[:, None, None]).clip(0, 255).astype(np.uint8)
    compressed_tiles = np.stack(
        [
            cv2.imdecode(cv2.imencode(".jpg", tile, [cv2.IMWRITE_JPEG_QUALITY, 70])[1], 0)
            for tile in tiles[200:]
        ]
    )
    plain_score, augmented_score = (
        TextureClassifier(augment=augment, allow_shift=True)
        .fit(tiles[:200], labels[:200])
        .score(compressed_tiles, labels[200:])
        for augment in (False, "auto")
    )
    assert plain_score < 0.9 < 0.97 < augmented_score


def test_copies_do_not_leak_into_calibration(rng):
    """With random labels, only a held-out tile's own copies could predict its label."""
    tiles = create_filtered_noise(rng, (1, 1), 400)
    recipe = {"augment": {"perturbations": ["noise"], "copies": 3}}
    model = TextureClassifier(recipe=recipe).fit(tiles[:200], np.arange(200) % 2)
    assert model.predict_proba(tiles[200:]).max(axis=1).mean() < 0.62


@pytest.mark.parametrize(
    ("source", "expected_name"),
    [(None, "haralick-laws"), ("standard", "haralick-laws"), ("fast", "haralick")],
)
def test_own_families_inherit_nothing_from_the_default_recipes(source, expected_name):
    recipe = Recipe.load(source, gputex.Laws())
    assert recipe.to_toml() == Recipe.load(expected_name, gputex.Laws()).to_toml()
    sections = tomllib.loads(Recipe.load({"families": [{"kind": "laws"}]}).to_toml())
    assert list(sections) == ["prepare", "families", "scale", "classifier"]
    assert "compress" not in sections["scale"]
    assert [sections["classifier"][key] for key in ("landmarks", "gamma")] == [2048, 0.5]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"perturbations": ["rotate"]}, "rotation"),
        ({"perturbations": []}, "perturbations is empty"),
        ({"copies": -1}, "copies"),
        ({"sead": 1}, "seed"),
    ],
)
def test_invalid_augment_section_is_rejected(section, message):
    with pytest.raises(InputError, match=message):
        Recipe.load({"augment": section})


def test_small_set_keeps_classes_that_differ_only_in_orientation(sample_images):
    tiles = sample_images[0].reshape(8, 64, 8, 64).swapaxes(1, 2).reshape(-1, 64, 64)
    tiles, labels = np.stack([tiles, tiles.swapaxes(1, 2)], axis=1), np.tile([0, 1], 64)
    tiles = tiles.reshape(-1, 64, 64)
    model = TextureClassifier().fit(tiles[:20], labels[:20])
    assert "rotation" not in model.model_.recipe.augmentation.names
    assert model.score(tiles[64:], labels[64:]) >= 0.95
    untestable_model = TextureClassifier().fit(tiles[:4], labels[:4])
    assert untestable_model.model_.recipe.augmentation.names == ()
