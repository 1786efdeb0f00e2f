"""The requirements that every feature family and every kernel group must meet."""

import inspect
import pkgutil
import subprocess
import sys
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gputex
from gputex import Haralick, InputError, Laws, PairCounts
from gputex.backends import choose_backend, load_kernels, protocols
from gputex.domains.extractor import Extractor
from gputex.families import FAMILIES, replace_parameters
from gputex.inputs.validation import open_tiles
from gputex.models.scaling import ScalingConfig

PROTOCOLS = {
    name: value
    for module in pkgutil.iter_modules(protocols.__path__)
    for name, value in vars(import_module(f"{protocols.__name__}.{module.name}")).items()
    if name.endswith("Kernels")
}
DEFAULT_NAMES = list(Haralick().features)


def compute_equal_fraction(sums, differences):
    return differences[len(differences) // 2]


def list_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]


@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
def test_kernel_signatures_match_protocol(backend, protocol):
    kernels = load_kernels(choose_backend(gputex.get_config()["backend"]), protocol)
    methods = {name: value for name, value in vars(protocol).items() if not name.startswith("_")}
    assert methods
    for name, method in methods.items():
        assert list_parameters(getattr(kernels, name)) == list_parameters(method)[1:], name


@pytest.mark.parametrize("backend_name", ["numpy", "cuda"])
def test_importing_backend_imports_no_kernel_group(backend_name):
    script = (
        "import sys, unittest.mock; sys.modules['cupy'] = unittest.mock.MagicMock(); "
        f"import gputex.backends.{backend_name}; print(*sys.modules)"
    )
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    prefix = f"gputex.backends.{backend_name}."
    submodule_names = {name.removeprefix(prefix) for name in module_names if prefix in name}
    assert submodule_names <= {"compiler", "kernel_constants", "slots"}
    assert "numba" not in module_names


@pytest.mark.parametrize("family_name", FAMILIES)
def test_map_pixel_equals_tile(backend, sample_images, family_name):
    image, family = sample_images[1, :30, :30], FAMILIES[family_name]()
    actual = gputex.texture_map(image, family, window=15, step=10)
    expected = gputex.tile_features(image[8:23, 8:23], family)
    assert actual.names == expected.names
    assert np.isfinite(expected.values).any()
    assert_allclose(actual.values[:, 1, 1], expected.values[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "family_name",
    [family_name for family_name in FAMILIES if FAMILIES[family_name]().skips_invalid_pixels],
)
def test_object_equals_masked_tile(backend, sample_images, family_name):
    image, family = sample_images[1, :30, :30], FAMILIES[family_name]()
    labels = np.where(np.tri(30, dtype=bool), 1, 2)
    labels[:4], labels[:, :2] = 0, 0
    actual = gputex.region_features(image, labels, family)
    expected = gputex.tile_features([image] * 2, family, mask=[labels == 1, labels == 2])
    assert actual.names == expected.names
    assert np.isfinite(expected.values).all()
    assert_allclose(actual.values, expected.values, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    "family, volume, message",
    [
        (gputex.EdgeOrientation(), False, "EdgeOrientation does not support objects"),
        (Laws(flatten=True), False, "flatten=False"),
        (Laws(), True, "volume='in-plane'"),
        (PairCounts(), "in-plane", "PairCounts does not support volume='in-plane'"),
        (Haralick(shrink=2), True, "shrink must be 1 for a volume, got 2"),
        (Haralick(convention="skimage"), True, "no directions for a volume"),
    ],
)
def test_unsupported_objects_raise_input_error(family, volume, message):
    labels = np.ones((2, 8, 8) if volume else (8, 8), np.uint8)
    with pytest.raises(InputError, match=message):
        gputex.region_features(labels, labels, family, volume=volume)


@pytest.mark.parametrize(
    "family",
    [Haralick("all"), *(family_type() for family_type in FAMILIES.values())],
    ids=["all", *FAMILIES],
)
def test_nonnegative_columns_have_no_negative_value(texture_tiles, family):
    values = gputex.tile_features(texture_tiles[0], family).values
    is_nonnegative = [column.is_nonnegative for column in family.columns]
    assert not np.isnan(values).all()
    assert not (values[:, is_nonnegative] < 0).any()


@pytest.mark.parametrize(
    "family, name",
    [
        (Haralick(["contrast", compute_equal_fraction]), "compute_equal_fraction"),
        (PairCounts("difference", levels=4, offsets=[(0, 1)]), "difference0"),
    ],
)
def test_log_scale_transforms_user_features_and_pair_counts(texture_tiles, family, name):
    tiles, labels = texture_tiles[:2]
    recipe = {"scale": {"log": [name], "log_offset": 0.1, "standardize": False}}
    model = gputex.TextureClassifier(family, gputex.GaussianClassifier(), recipe=recipe)
    values = gputex.tile_features(tiles, family).values
    index = [column.feature for column in family.columns].index(name)
    values[:, index] = np.log(values[:, index] + 0.1)
    expected = gputex.GaussianClassifier().fit(values, labels).predict_proba(values)
    assert_allclose(model.fit(tiles, labels).predict_proba(tiles), expected, atol=1e-3)


@pytest.mark.parametrize(
    "name, message",
    [
        ("correlation", "correlation can be negative"),
        ("laws_mean", "laws_mean can be negative"),
        ("separation_skewness", "separation_skewness can be negative"),
        ("contrst", "Did you mean 'contrast'"),
    ],
)
def test_log_scale_rejects_signed_and_unknown_features(name, message):
    unused_names = ["mcc", "std", "idmn", "laws_std", "separation_kurtosis", "orientation_mean"]
    with pytest.raises(InputError, match=message):
        ScalingConfig([*unused_names, name]).validate_log_features([Haralick()])


def test_explicit_default_features_are_not_replaced():
    with pytest.raises(InputError, match="mahotas feature 'mean'"):
        Haralick(DEFAULT_NAMES, convention="mahotas")


def test_omitted_features_follow_a_changed_convention():
    family = replace(Haralick(), levels=256)
    assert replace(family, convention="mahotas").features == Haralick("thirteen").features
    assert family == Haralick(DEFAULT_NAMES, 256)


@pytest.mark.parametrize(
    "initial, changes, expected",
    [
        ({"distances": (2, 4)}, {"offsets": None}, {"distances": (2, 4)}),
        ({"distances": (2, 4)}, {"offsets": [(0, 3)]}, {"offsets": [(0, 3)]}),
        ({"offsets": [(0, 3)]}, {"distances": (2, 4)}, {"distances": (2, 4)}),
    ],
)
def test_distances_and_offsets_reset_each_other(initial, changes, expected):
    assert replace_parameters([Haralick(**initial)], changes) == [Haralick(**expected)]


def test_column_names_include_family_index_and_channel_names():
    families = [Haralick("mean", opponents=True), Haralick("mean", 8), Haralick("asm", shrink=2)]
    with open_tiles(np.zeros((1, 2, 8, 8), np.uint8), channel_axis=1) as tiles:
        extractor = Extractor.fit(families, tiles)
    expected = ["f0_red_mean", "f0_nir_mean", "f0_red-nir_mean", "f1_red_mean", "f1_nir_mean"]
    expected += ["f2_red_asm_shrink2", "f2_nir_asm_shrink2"]
    assert_array_equal(extractor.format_names(["red", "nir"]), expected)
    assert extractor.names[:3] == ["f0_ch0_mean", "f0_ch1_mean", "f0_ch0-1_mean"]
