import json
import pickle
import subprocess
import sys
import tomllib
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gputex
from gputex import Haralick, HistogramClassifier, InputError, TextureClassifier, TextureFeatures
from gputex.models.recipe import list_recipe_names

parametrize_model_types = pytest.mark.parametrize(
    "model_type", [HistogramClassifier, TextureClassifier]
)


@parametrize_model_types
def test_predictions_are_independent_of_training_and_prediction_backend(
    cupy, texture_tiles, model_type
):
    training_tiles, labels, tiles, true_labels = texture_tiles
    predictions = []
    for training_backend in ("numpy", "cuda"):
        with gputex.config_context(backend=training_backend):
            model_type().fit(training_tiles, labels).save("model.npz")
        for prediction_backend in ("numpy", "cuda"):
            with gputex.config_context(backend=prediction_backend):
                predictions.append(gputex.load_model("model.npz").predict(tiles))
    assert_array_equal(predictions, [predictions[0]] * 4)
    assert np.mean(predictions[0] == true_labels) > 0.85


@pytest.mark.parametrize(
    "model",
    [
        HistogramClassifier(
            16, histograms="difference", binning="quantile", normalize=5, channel_axis=1
        ),
        TextureClassifier(channel_axis=1),
        TextureClassifier(gputex.EdgeOrientation(), "fisher", channel_axis=1),
        TextureClassifier(
            gputex.EdgeSeparation(neighbors=8, rotation_invariant=True), "neighbors", channel_axis=1
        ),
        TextureClassifier(
            [
                Haralick(binning="equalize"),
                Haralick("mcc", 4, offsets=[(1, 2)], value_range=(0, 3000)),
            ],
            gputex.GaussianClassifier(0.1, priors=np.array([1, 2, 3])),
            recipe={"prepare": {"channels": [1]}},
            channel_axis=1,
        ),
    ],
)
def test_save_pickle_and_clone_preserve_predictions(texture_tiles, model):
    training_tiles, tiles = (
        np.stack([batch, batch[::-1]], axis=1) * np.uint16(11) for batch in texture_tiles[::2]
    )
    labels = texture_tiles[1].astype(object)
    expected = clone(model).fit(training_tiles, labels).predict_proba(tiles)
    clone(model).fit(training_tiles, labels).save("model")
    loaded_model = gputex.load_model("model")
    assert type(loaded_model) is type(model)
    for model_copy in (
        loaded_model,
        pickle.loads(pickle.dumps(loaded_model)),
        clone(loaded_model).fit(training_tiles, labels),
    ):
        assert_array_equal(model_copy.predict_proba(tiles), expected)
        assert model_copy.classes_.tolist() == ["brick", "grass", "gravel"]


@pytest.mark.parametrize("recipe_name", list_recipe_names())
def test_builtin_recipe_trains_and_reloads(texture_tiles, recipe_name):
    TextureClassifier(recipe=recipe_name).fit(*texture_tiles[:2]).save("model.npz")
    assert gputex.load_model("model.npz").score(*texture_tiles[2:]) > 0.6


@pytest.mark.parametrize("dtype, gain, band_count", [("u1", 1, 3), ("u2", 200, 3), ("f4", 0.01, 5)])
def test_classifier_trains_on_ten_mixed_size_images_per_class(
    sample_images, rng, dtype, gain, band_count
):
    def create_crops(images):
        shapes, corners = rng.integers(24, 60, (30, 2)), rng.integers(0, 190, (30, 2))
        crops = [
            images[i % 3, top : top + height, left : left + width]
            for i, ((height, width), (top, left)) in enumerate(zip(shapes, corners, strict=True))
        ]
        stacks = [
            np.dstack([np.roll(crop, band, 0) for band in range(band_count)]) for crop in crops
        ]
        return [(stack * float(gain)).astype(dtype) for stack in stacks]

    model = TextureClassifier(channel_axis=-1).fit(
        create_crops(sample_images[:, :256]), np.arange(30) % 3
    )
    assert model.score(create_crops(sample_images[:, 256:]), np.arange(30) % 3) > 0.9


@pytest.mark.parametrize(
    "classifier_name", ["kernel", "gaussian", "fisher", "neighbors", "histogram"]
)
def test_format_1_model_reproduces_stored_probabilities(texture_tiles, classifier_name):
    stored_directory = Path(__file__).parents[1] / "stored"
    actual = gputex.load_model(stored_directory / f"format1-{classifier_name}.npz").predict_proba(
        texture_tiles[2] * np.uint16(11)
    )
    assert_allclose(
        actual, np.load(stored_directory / "format1-probabilities.npz")[classifier_name], atol=1e-4
    )


def read_model_entries(path):
    """Return the arrays, the parsed input metadata and the parsed recipe of a model file."""
    with np.load(path) as file:
        arrays = dict(file)
    return arrays, json.loads(str(arrays.pop("input"))), tomllib.loads(str(arrays.pop("recipe")))


def get_structure(value):
    """Replace each leaf by its type, and each array by its dtype and shape."""
    if isinstance(value, dict):
        return {key: get_structure(item) for key, item in value.items()}
    if isinstance(value, list):
        return [get_structure(item) for item in value]
    return (value.dtype, value.shape) if isinstance(value, np.ndarray) else type(value)


@pytest.mark.parametrize(
    "classifier_name", ["kernel", "gaussian", "fisher", "neighbors", "histogram"]
)
def test_written_model_has_keys_and_structure_of_format_1(texture_tiles, classifier_name):
    stored_path = Path(__file__).parents[1] / "stored" / f"format1-{classifier_name}.npz"
    expected_arrays, expected_input, expected_recipe = read_model_entries(stored_path)
    # These keys are optional in format 1: they are always written, but some stored files omit them.
    expected_input["band_names"] = []
    for family in expected_recipe["families"]:
        if family["kind"] == "haralick":
            family |= {"with_range": [], "opponents": False, "shrink": 1} | family

    model = gputex.load_model(stored_path)
    model.save("resaved.npz")
    actual_arrays, actual_input, actual_recipe = read_model_entries("resaved.npz")
    assert (actual_input, actual_recipe) == (expected_input, expected_recipe)
    assert actual_arrays.keys() == expected_arrays.keys()
    for key, expected in expected_arrays.items():
        assert_array_equal(actual_arrays[key], expected, err_msg=key, strict=True)

    clone(model).fit(texture_tiles[0] * np.uint16(11), texture_tiles[1]).save("refitted.npz")
    arrays, *metadata = read_model_entries("refitted.npz")
    assert arrays["gputex_format"] == (1 if classifier_name == "histogram" else 2)
    arrays = {key: array for key, array in arrays.items() if not key.startswith("novelty.")}
    assert get_structure([arrays, *metadata]) == get_structure(
        [expected_arrays, expected_input, expected_recipe]
    )


def test_written_model_has_optional_keys_of_format_1(texture_tiles):
    preprocessing = {"channels": [1], "normalize": 5, "min_valid": 0.25}
    family = {"offsets": [[0, 2]], "value_range": [-3, 3]}
    tiles = np.stack([texture_tiles[0]] * 2, axis=1)
    HistogramClassifier(**preprocessing, **family, channel_axis=1).fit(
        tiles, texture_tiles[1]
    ).save("a.npz")
    _, input_metadata, recipe = read_model_entries("a.npz")
    assert (input_metadata["channels"], input_metadata["channel_axis"]) == (2, 1)
    assert recipe["prepare"] == preprocessing
    assert {key: recipe["families"][0][key] for key in family} == family
    parameters = gputex.load_model("a.npz").get_params()
    assert [parameters[key] for key in preprocessing] == [(1,), 5, 0.25]


@pytest.mark.parametrize(
    "classifier_name, key, modify_array",
    [
        ("kernel", "classifier.weights_", lambda array: array[1:]),
        ("kernel", "classifier.landmarks_", lambda array: array[:0]),
        ("neighbors", "classifier.codes_", lambda array: array[1:]),
        ("gaussian", "classifier.means_", np.ravel),
        ("fisher", "classifier.cuts_", lambda array: array * np.nan),
        ("fisher", "center", lambda array: array[1:]),
    ],
)
def test_invalid_array_in_model_file_is_reported_by_key(classifier_name, key, modify_array):
    arrays = dict(np.load(Path(__file__).parents[1] / "stored" / f"format1-{classifier_name}.npz"))
    np.savez("invalid.npz", **arrays | {key: modify_array(arrays[key])})
    with pytest.raises(InputError, match=f"invalid.npz.*'{key}'"):
        gputex.load_model("invalid.npz")


PREDICTION_SCRIPT = """
import sys
import numpy as np

backend_name, *model_paths = sys.argv[1:]
if backend_name == "cuda":
    import shim.cupy
    sys.modules["cupy"] = shim.cupy

import gputex
from gputex.inputs.validation import open_tiles
from gputex.models.model_file import read_model
from gputex.models.recipe import Recipe

def find_training_modules():
    packages = ("sklearn", "scipy", "pandas", "tomli_w")
    return {name for name in sys.modules if name.partition(".")[0] in packages}

Recipe.load("fast")
models = [read_model(path)[0] for path in model_paths]
assert not find_training_modules(), find_training_modules()
if backend_name == "numpy":  # Numba itself imports scipy.linalg, if it is installed.
    import numba
    numba.njit(lambda: 0)()
numba_imports = find_training_modules()
pixels = np.random.default_rng(0).integers(0, 2800, (2, 24, 24), np.uint16)
with gputex.config_context(backend=backend_name), open_tiles(pixels, None, None) as tiles:
    for model in models:
        class_indices, probabilities = model.predict_with_probabilities(tiles)
        assert (class_indices == probabilities.argmax(axis=1)).all()
assert find_training_modules() == numba_imports, find_training_modules() - numba_imports
"""


@pytest.mark.parametrize(
    "backend_name, pattern",
    [("numpy", "[fghkn]*"), pytest.param("cuda", "kernel", marks=pytest.mark.shim)],
)
def test_prediction_does_not_import_training_libraries(request, backend_name, pattern):
    if backend_name == "cuda":
        request.getfixturevalue("shim")
    test_directory = Path(__file__).parents[1]
    model_paths = sorted((test_directory / "stored").glob(f"format1-{pattern}.npz"))
    assert model_paths
    command = [sys.executable, "-c", PREDICTION_SCRIPT, backend_name, *model_paths]
    result = subprocess.run(command, cwd=test_directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_texture_features_works_in_pipeline(texture_tiles):
    training_tiles, labels, tiles, true_labels = texture_tiles
    pipeline = make_pipeline(TextureFeatures(), StandardScaler(), LogisticRegression())
    assert pipeline.fit(training_tiles, labels).score(tiles, true_labels) > 0.85
    assert pipeline[0].get_feature_names_out()[3] == "contrast"


def test_grid_search_selects_best_family(texture_tiles):
    training_tiles, labels, _, _ = texture_tiles
    grid = {"features": [Haralick("mean", 2), Haralick()], "classifier__ridge": [0.01, 0.1]}
    search = GridSearchCV(TextureClassifier(classifier=gputex.GaussianClassifier()), grid, cv=2)
    assert search.fit(list(training_tiles), labels).best_params_["features"] == Haralick()


def test_grid_search_sets_family_parameters(texture_tiles):
    grid = {"features__levels": [2, 64], "classifier__gamma": [0.25]}
    best_model = (
        GridSearchCV(TextureClassifier(recipe="haralick"), grid, cv=2)
        .fit(*texture_tiles[:2])
        .best_estimator_
    )
    assert (best_model.features[0].levels, best_model.classifier.gamma) == (64, 0.25)


def test_set_params_selects_family_by_index():
    transformer = TextureFeatures([Haralick(), Haralick()]).set_params(features__1__levels=8)
    assert transformer.features == [Haralick(), Haralick(levels=8)]


@pytest.mark.parametrize("estimator_type", [TextureFeatures, TextureClassifier])
@pytest.mark.parametrize(
    "initial_family, parameters, expected_family",
    [
        (Haralick(), {"distances": (2, 4), "offsets": None}, Haralick(distances=(2, 4))),
        (Haralick(), {"distances": (1,), "offsets": [(0, 2)]}, Haralick(offsets=[(0, 2)])),
        (Haralick(), {"levels": 8, "0__levels": 16}, Haralick(levels=16)),
        # In each of these, one of the parameters is invalid without the other.
        (
            Haralick(value_range=(0, 9)),
            {"binning": "quantile", "0__value_range": None},
            Haralick(binning="quantile"),
        ),
        (
            Haralick(with_range=["contrast"]),
            {"directions": "each", "with_range": ()},
            Haralick(directions="each"),
        ),
    ],
)
def test_set_params_is_independent_of_argument_order(
    estimator_type, initial_family, parameters, expected_family
):
    for names in permutations(parameters):
        estimator = estimator_type(initial_family)
        estimator.set_params(**{f"features__{name}": parameters[name] for name in names})
        assert estimator.features == [expected_family]


def test_set_params_skips_families_without_the_parameter():
    transformer = TextureFeatures([Haralick(), gputex.Laws()])
    transformer.set_params(features__levels=8, features__shrink=2)
    assert transformer.features == [Haralick(levels=8, shrink=2), gputex.Laws(shrink=2)]


@pytest.mark.parametrize(
    "name, message",
    [
        ("features__level", "'level' is not in any of Haralick, Laws"),
        ("features__2__levels", "between 0 and 1"),
        ("features__0__extra__levels", "between 0 and 1"),
        ("features__1__levels", "'levels'.*Laws"),
    ],
)
def test_set_params_rejects_unknown_family_parameter(name, message):
    with pytest.raises(InputError, match=message):
        TextureFeatures([Haralick(), gputex.Laws()]).set_params(**{name: 8})


def test_grid_search_trains_the_reported_distances(texture_tiles):
    grid = {"features__distances": [(2, 4)], "features__offsets": [None]}
    search = GridSearchCV(TextureClassifier(Haralick(), "gaussian"), grid, cv=2)
    expected = TextureClassifier(Haralick(distances=(2, 4)), "gaussian").fit(*texture_tiles[:2])
    assert_array_equal(
        search.fit(*texture_tiles[:2]).predict_proba(texture_tiles[2]),
        expected.predict_proba(texture_tiles[2]),
    )


@pytest.mark.parametrize("model", [HistogramClassifier(), TextureClassifier(recipe="fast")])
def test_metadata_routing_passes_mask_and_channel_axis_to_score(texture_tiles, model):
    tiles, labels = texture_tiles[0][:, None], texture_tiles[1]
    training_indices, test_indices = np.arange(0, len(tiles), 2), np.arange(1, len(tiles), 2)
    mask = np.ones(tiles.shape, bool)
    mask[test_indices[::2]] = False
    is_valid = mask[test_indices].any(axis=(1, 2, 3))
    predicted = (
        clone(model)
        .fit(tiles[training_indices, 0], labels[training_indices])
        .predict(tiles[test_indices, 0])
    )
    expected = np.mean((predicted == labels[test_indices]) & is_valid)
    with sklearn.config_context(enable_metadata_routing=True):
        routed_model = clone(model).set_fit_request(mask=True, channel_axis=True)
        routed_model.set_score_request(mask=True, channel_axis=True)
        metadata = {"mask": mask, "channel_axis": 1}
        result = cross_validate(
            routed_model, tiles, labels, cv=[(training_indices, test_indices)], params=metadata
        )
    assert_allclose(result["test_score"], [expected])


def test_metadata_routing_passes_mask_through_pipeline(texture_tiles):
    tiles, mask = texture_tiles[0], np.tri(24, dtype=bool)
    with sklearn.config_context(enable_metadata_routing=True):
        transformer = TextureFeatures().set_fit_request(mask=True).set_transform_request(mask=True)
        actual = make_pipeline(transformer).fit_transform(tiles, mask=mask)
    assert_array_equal(actual, gputex.tile_features(tiles, mask=mask).values)


@pytest.mark.parametrize("dtype", [object, "S", np.dtypes.StringDType()])
def test_fit_accepts_labels_of_any_string_dtype(texture_tiles, dtype):
    model = HistogramClassifier().fit(texture_tiles[0], texture_tiles[1].astype(dtype))
    assert model.classes_.tolist() == ["brick", "grass", "gravel"]


def test_uint16_model_detects_input_in_uint8_range(texture_tiles):
    training_tiles, labels, tiles, _ = texture_tiles
    with pytest.raises(InputError, match="Multiply the values by 256"):
        TextureClassifier().fit(training_tiles * np.uint16(257), labels).predict(
            tiles.astype(np.uint16)
        )
    full_range_model = HistogramClassifier(value_range=(0, 65536)).fit(
        training_tiles * np.uint16(257), labels
    )
    with pytest.warns(gputex.GputexWarning, match="one gray level") as caught_warnings:
        full_range_model.predict(tiles.astype(np.uint16))
    assert caught_warnings[0].filename == __file__


def test_transform_uses_training_value_range(backend, texture_tiles):
    training_tiles = texture_tiles[0] * np.uint16(11)
    transformer = TextureFeatures().fit(training_tiles)
    expected = gputex.tile_features(
        training_tiles[:2] // 2, Haralick(value_range=transformer.value_ranges_[0])
    )
    assert_array_equal(transformer.transform(training_tiles[:2] // 2), expected.values)


def test_normalize_parameter_matches_normalize_locally(backend, texture_tiles):
    family = Haralick(value_range=(-3, 3))
    actual = TextureFeatures(family, normalize=5).fit_transform(texture_tiles[0][:4])
    assert_allclose(
        actual,
        gputex.tile_features(gputex.normalize_locally(texture_tiles[0][:4], 5), family).values,
    )


@parametrize_model_types
def test_tile_with_too_few_valid_pixels_is_unlabeled(backend, texture_tiles, model_type):
    training_tiles, labels, tiles, _ = texture_tiles
    mask = np.ones((3, 24, 24), bool)
    mask[1, :12], mask[2, :13] = False, False
    string_model = model_type().fit(training_tiles, labels)
    assert (string_model.predict(tiles[:3], mask=mask) == "").tolist() == [False, False, True]
    assert np.isnan(string_model.predict_proba(tiles[:3], mask=mask)).all(axis=1).tolist() == [
        False,
        False,
        True,
    ]
    integer_model = model_type().fit(training_tiles, (labels == "brick").astype(np.uint8))
    assert integer_model.predict(tiles[:3], mask=mask).tolist() == [1, 1, -1]
    # Padding to the size of a larger tile does not count as invalid pixels.
    assert "" not in string_model.predict(
        [tiles[0, :17, :17], tiles[0]], mask=[tiles[0, :17, :17] > 0, None]
    )


@pytest.mark.parametrize(
    "model", [HistogramClassifier(), TextureClassifier(recipe="haralick-laws")]
)
@pytest.mark.filterwarnings("ignore:The model was trained on .* tiles")
def test_tile_without_pixel_pairs_is_unlabeled(backend, texture_tiles, model):
    assert clone(model).fit(*texture_tiles[:2]).predict(np.zeros((1, 1, 1), np.uint8)) == [""]


@parametrize_model_types
def test_fit_excludes_tiles_with_too_few_valid_pixels(texture_tiles, model_type):
    training_tiles, labels, tiles, _ = texture_tiles
    mask = np.ones(training_tiles.shape, bool)
    mask[::2, 5:] = False
    expected = model_type().fit(training_tiles[1::2], labels[1::2]).predict_proba(tiles)
    assert_array_equal(
        model_type().fit(training_tiles, labels, mask=mask).predict_proba(tiles), expected
    )
    mask[labels == "grass"] = False
    with pytest.raises(InputError, match="class 'grass'"):
        model_type().fit(training_tiles, labels, mask=mask)


@parametrize_model_types
def test_predict_rejects_different_pixel_format(texture_tiles, model_type):
    training_tiles, labels, tiles, _ = texture_tiles
    model = model_type().fit(training_tiles, labels)
    for invalid_tiles, message in [
        (tiles / 255, "float64"),
        (tiles * np.uint16(257), "uint16"),
        (np.stack([tiles] * 3, -1), "3 channels"),
    ]:
        with pytest.raises(InputError, match=f"{message}.*uint8 with 1 channel"):
            model.predict(invalid_tiles)


@parametrize_model_types
def test_predict_rejects_different_value_scale(texture_tiles, model_type):
    training_tiles, labels, tiles, _ = texture_tiles
    for training_divisor, prediction_divisor in [(1, 255), (255, 1)]:
        model = model_type().fit(training_tiles / training_divisor, labels)
        assert_array_equal(
            model.predict(np.float32(tiles / training_divisor)),
            model.predict(tiles / training_divisor),
        )
        with pytest.raises(InputError, match="Scale the input"):
            model.predict(tiles / prediction_divisor)


def test_predict_warns_if_tile_size_differs_from_training(texture_tiles, sample_images):
    with pytest.warns(gputex.GputexWarning, match="24 x 24.*512 x 512"):
        TextureClassifier().fit(*texture_tiles[:2]).predict(sample_images)


@pytest.mark.parametrize(
    "model, labels, message",
    [
        (TextureClassifier(), ["a"] * 4, "one class, 'a'"),
        (TextureClassifier(), ["a", "b"], r"per tile \(4\), got shape \(2,\)"),
        (TextureClassifier(), [np.nan, "a", "b", "b"], "no missing values"),
        (TextureClassifier(), [0.5, 1, 2, 3], "only integers"),
        (TextureClassifier(classifier=LogisticRegression()), [0, 0, 1, 1], "Pipeline"),
        (TextureClassifier(classifier="histogram"), [0, 0, 1, 1], "pair_counts"),
        (TextureClassifier(recipe={"scale": {"log": ["correlation"]}}), [0, 0, 1, 1], "negative"),
        (TextureClassifier(recipe={"family": []}), [0, 0, 1, 1], "Did you mean 'families'"),
        (
            TextureClassifier(recipe={"families": [{"kind": "haralick", "level": 8}]}),
            [0, 0, 1, 1],
            "'levels'",
        ),
        (HistogramClassifier(channels=[2]), [0, 0, 1, 1], "require 3 bands"),
    ],
)
def test_fit_rejects_invalid_labels_and_parameters(texture_tiles, model, labels, message):
    with pytest.raises(InputError, match=message):
        model.fit(texture_tiles[0][:4], labels)


def test_load_model_rejects_unrecognized_corrupt_and_newer_files(texture_tiles, rng):
    HistogramClassifier().fit(*texture_tiles[:2]).save("valid.npz")
    content, arrays = Path("valid.npz").read_bytes(), dict(np.load("valid.npz"))

    def assert_load_fails(message):
        with pytest.raises(InputError, match=f"bad.npz.*{message}"):
            gputex.load_model("bad.npz")

    for invalid_content in (b"", b"path,label", pickle.dumps(arrays)):
        Path("bad.npz").write_bytes(invalid_content)
        assert_load_fails("not a gputex model")
    for invalid_content in (content[:-30], content[:9000] + b"xx" + content[9002:]):
        Path("bad.npz").write_bytes(invalid_content)
        assert_load_fails("corrupt")
    for overrides, message in [
        ({"spread": 0 * arrays["spread"]}, "corrupt"),
        ({"gputex_format": 3}, "Upgrade"),
        ({"classifier.costs_": np.ones((3, 5))}, "corrupt"),
        ({"input": str(arrays["input"]).replace('"levels": 32', '"levels": 64')}, "corrupt"),
        ({"classes": np.array([{}, {}, {}])}, "corrupt"),
    ]:
        np.savez("bad.npz", **arrays | overrides)
        assert_load_fails(message)
    np.savez("bad.npz", weights=[1])
    assert_load_fails("not a gputex model")
