"""The launches per chunk of the benchmarked calls, counted on the shim.

Each array operation and each transfer counts as one launch. The counts include the setup of the
call, except for objects and windows that are gathered as tiles.
"""

from importlib import import_module

import numpy as np
import pytest

import gputex
from gputex import Haralick, Laws, LocalBinaryPattern
from gputex.families.haralick.conventions import UNSER_FEATURES

pytestmark = pytest.mark.shim
MAX_LAUNCHES_PER_CHUNK = 20

MOMENTS = [*Haralick().features[:6], "cluster_shade", "cluster_prominence"]
TILE_CASES = {
    "unser": (Haralick(UNSER_FEATURES), 64),
    "thirteen": (Haralick("thirteen", directions="each"), 64),
    "mcc": (Haralick(["mcc"]), 64),
    "equalize": (Haralick(binning="equalize"), 64),
    "laws3": (Laws(3), 64),
    "laws5": (Laws(5), 64),
    "lbp": (LocalBinaryPattern(), 64),
    "side256-levels256": (Haralick(levels=256), 256),
    **{f"levels{count}": (Haralick(levels=count), 64) for count in (8, 64, 128, 256)},
    **{f"side{side}": (Haralick(), side) for side in (8, 16, 33, 64, 150, 224, 512, 2048)},
}
PIXEL_CASES = {
    "uint16": (Haralick(value_range=(0, 4000)), lambda tiles: tiles.astype("u2") * 15),
    "float32": (Haralick(value_range=(0, 1)), lambda tiles: tiles.astype("f4") / 256),
    "each": (Haralick(value_range="each"), lambda tiles: tiles.astype("u2") * 15),
    "rgb": (Haralick(), lambda tiles: np.stack([tiles] * 3, axis=-1)),
    "constant": (Haralick(), np.zeros_like),
}
MAP_CASES = {
    **{f"default{window}": (Haralick(), window) for window in (7, 15, 31)},
    **{f"moments{window}": (Haralick(MOMENTS), window) for window in (7, 31)},
    "levels256": (Haralick(levels=256), 7),
    "laws": (Laws(3), 15),
    "lbp": (LocalBinaryPattern(), 15),
}


@pytest.fixture
def upload(shim):
    return import_module("cupy").asarray


@pytest.fixture
def stub_kernels(shim, monkeypatch):
    """Record each launch without compiling or running the kernel."""
    kernel_type = import_module("cupy").RawKernel
    monkeypatch.setattr(kernel_type, "compile", lambda kernel: None)
    monkeypatch.setattr(
        kernel_type, "__call__", lambda kernel, *_, **__: shim.operations.append(kernel.name)
    )


@pytest.fixture
def check_launch_count(shim):
    def check_second_call(function, *arguments, **options):
        with gputex.config_context(backend="cuda"):
            for _ in range(2):
                shim.operations.clear()
                function(*arguments, **options)
        launches = [name for name in shim.operations if name != "synchronize"]
        assert 0 < len(launches) <= MAX_LAUNCHES_PER_CHUNK, " ".join(launches)

    return check_second_call


@pytest.fixture
def check_launches_between_gathers(shim, monkeypatch):
    """Return a function that runs a call with one box per chunk, and checks a complete chunk."""
    monkeypatch.setattr(
        "gputex.execution.chunk_loop._plan_chunks",
        lambda source, _: list(np.arange(source.item_count)[:, None]),
    )

    def check_last_chunks(function, *arguments, **options):
        with gputex.config_context(backend="cuda"):
            function(*arguments, **options)
        launches = [name for name in shim.operations if name != "synchronize"]
        *_, start, end = (index for index, name in enumerate(launches) if name == "gather_boxes")
        assert "compute_haralick_features" in launches[start:end]
        assert end - start <= MAX_LAUNCHES_PER_CHUNK, " ".join(launches[start:end])

    return check_last_chunks


@pytest.mark.usefixtures("stub_kernels")
@pytest.mark.parametrize("family, side", TILE_CASES.values(), ids=TILE_CASES)
def test_tile_features_stay_within_launch_limit(
    check_launch_count, upload, sample_images, family, side
):
    tiles = np.tile(sample_images[:2], (1, 4, 4))[:, :side, :side].copy()
    check_launch_count(gputex.tile_features, upload(tiles), family)


@pytest.mark.usefixtures("stub_kernels")
@pytest.mark.parametrize("family, convert", PIXEL_CASES.values(), ids=PIXEL_CASES)
def test_pixel_formats_stay_within_launch_limit(
    check_launch_count, upload, sample_images, family, convert
):
    tiles = convert(sample_images[:, :64, :64].copy())
    check_launch_count(gputex.tile_features, upload(tiles), family)


def test_masked_tiles_stay_within_launch_limit(check_launch_count, upload, sample_images):
    tiles = sample_images[:, :64, :64].copy()
    check_launch_count(gputex.tile_features, upload(tiles), mask=upload(tiles > 20))


@pytest.mark.parametrize("is_on_device", [True, False])
@pytest.mark.usefixtures("stub_kernels")
@pytest.mark.parametrize("family, window", MAP_CASES.values(), ids=MAP_CASES)
def test_maps_stay_within_launch_limit(
    check_launch_count, upload, sample_images, family, window, is_on_device
):
    image = sample_images[1, :6, :32].copy()
    check_launch_count(gputex.texture_map, upload(image) if is_on_device else image, family, window)


def test_objects_stay_within_launch_limit(check_launches_between_gathers, upload, sample_images):
    labels = np.kron(np.arange(1, 5, dtype=np.int32).reshape(2, 2), np.ones((24, 24), np.int32))
    image = sample_images[1, :48, :48].copy()
    check_launches_between_gathers(gputex.region_features, upload(image), upload(labels))


@pytest.mark.parametrize("is_on_device", [True, False])
@pytest.mark.parametrize("recipe", ["histogram", "standard", "fast"])
def test_predict_stays_within_launch_limit(
    check_launch_count, upload, texture_tiles, recipe, is_on_device
):
    model, tiles = fit_model(texture_tiles, recipe)
    check_launch_count(model.predict, upload(tiles[:2]) if is_on_device else tiles[:2])


def test_segment_by_pair_costs_stays_within_launch_limit(check_launch_count, upload, texture_tiles):
    model, tiles = fit_model(texture_tiles, "histogram")
    check_launch_count(model.segment, upload(np.hstack(tiles[:2])))


def test_segment_by_tiles_stays_within_launch_limit(
    check_launches_between_gathers, upload, texture_tiles
):
    model, tiles = fit_model(texture_tiles, "standard")
    check_launches_between_gathers(model.segment, upload(np.hstack(tiles[:3])), step=16)


def fit_model(texture_tiles, recipe):
    tiles, labels = texture_tiles[0][::8, :16, :16].copy(), texture_tiles[1][::8]
    if recipe == "histogram":
        return gputex.HistogramClassifier().fit(tiles, labels), tiles
    tiles = np.stack([tiles, tiles[:, ::-1], tiles // 2], axis=-1)
    return gputex.TextureClassifier(recipe=recipe, augment=None).fit(tiles, labels), tiles
