"""Throughput of tile features on the CPU, on the GPU and in other libraries."""

from functools import partial

import numpy as np
import pytest

import gputex
from gputex import Haralick
from gputex.families.haralick.conventions import UNSER_FEATURES
from gputex.jobs.sample_images import create_labeled_tiles, load_sample_images

SKIMAGE_FEATURES = [name.upper() if name == "asm" else name for name in Haralick().features]
HARALICK_WORKLOAD = "Haralick's thirteen in each direction, {} levels"
DEFAULT_WORKLOAD, LAWS_WORKLOAD = "Default eight", "Laws, 3 x 3"
LBP_WORKLOAD = "Local binary patterns"
WORKLOADS = {
    HARALICK_WORKLOAD.format(32): Haralick("thirteen", 32, directions="each"),
    HARALICK_WORKLOAD.format(256): Haralick("thirteen", 256, directions="each"),
    "Unser's nine": Haralick(UNSER_FEATURES),
    DEFAULT_WORKLOAD: Haralick(),
    "Default eight, 256 levels": Haralick(levels=256),
    LAWS_WORKLOAD: gputex.Laws(3),
    "Laws, 5 x 5": gputex.Laws(5),
    LBP_WORKLOAD: gputex.LocalBinaryPattern(),
    "Region covariance": gputex.RegionCovariance(),
    "Structure tensor": gputex.StructureTensor(),
    "Quantiles": gputex.Quantiles(),
    "Edge separation": gputex.EdgeSeparation(),
    "Edge orientation": gputex.EdgeOrientation(),
}
SINGLE_TILE_WORKLOAD = "One call on one tile, default eight"
parametrize_level_counts = pytest.mark.parametrize("level_count", [32, 256])


@pytest.fixture
def run_skimage():
    return partial(compute_skimage_features, pytest.importorskip("skimage.feature"))


def compute_skimage_features(module, tile, level_count):
    matrix = module.graycomatrix(
        tile // (256 // level_count), [1], np.arange(4) * np.pi / 4, level_count, True, True
    )
    return [module.graycoprops(matrix, name).mean() for name in SKIMAGE_FEATURES]


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_cpu(measure_rate, create_tiles, workload, thread_count):
    batch = create_tiles(1350 if workload == "Edge separation" else 8192)
    with gputex.config_context(backend="numpy", threads=thread_count):
        tool = f"gputex, {thread_count} CPU core{'s' if thread_count > 1 else ''}"
        measure_rate(
            workload, tool, len(batch), lambda: gputex.tile_features(batch, WORKLOADS[workload])
        )


@pytest.mark.parametrize("location", ["on the device", "from the host"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_gpu(measure_rate, create_tiles, cupy, workload, location):
    batch = (
        cupy.asarray(create_tiles(2**19)) if location == "on the device" else create_tiles(2**19)
    )
    with gputex.config_context(backend="cuda"):  # public functions synchronize the device
        measure_rate(
            workload,
            f"gputex, GPU, {location}",
            len(batch),
            lambda: gputex.tile_features(batch, WORKLOADS[workload]),
        )


@parametrize_level_counts
def test_cp_measure(measure_rate, create_tiles, level_count):
    get_texture = pytest.importorskip("cp_measure.core.numba.measuretexture").get_texture
    stacked_tiles = create_tiles(675).reshape(-1, 64)
    labels = np.repeat(np.arange(1, 676, dtype=np.int32), 64 * 64).reshape(stacked_tiles.shape)
    measure_rate(
        HARALICK_WORKLOAD.format(level_count),
        "cp_measure (Numba), 1 core",
        675,
        lambda: get_texture(labels, stacked_tiles, 1, level_count),
    )


@parametrize_level_counts
def test_mahotas(measure_rate, create_tiles, level_count):
    mahotas = pytest.importorskip("mahotas")
    batch = create_tiles(675)[::5] // (256 // level_count)
    measure_rate(
        HARALICK_WORKLOAD.format(level_count),
        "mahotas, 1 core",
        len(batch),
        lambda: list(map(mahotas.features.haralick, batch)),
        5,
    )


@parametrize_level_counts
def test_scikit_image(measure_rate, create_tiles, run_skimage, level_count):
    batch, workload = (
        create_tiles(675)[::25],
        DEFAULT_WORKLOAD if level_count == 32 else "Default eight, 256 levels",
    )
    measure_rate(
        workload,
        "scikit-image, 1 core",
        len(batch),
        lambda: [run_skimage(tile, level_count) for tile in batch],
        5,
    )


def test_scikit_image_lbp(measure_rate, create_tiles):
    local_binary_pattern = pytest.importorskip("skimage.feature").local_binary_pattern
    batch = create_tiles(675)[::5]

    def compute_histogram(tile):
        codes = local_binary_pattern(tile, 8, 1, "uniform")[1:-1, 1:-1]
        return np.bincount(codes.astype(np.intp).ravel(), minlength=10) / codes.size

    measure_rate(
        LBP_WORKLOAD,
        "scikit-image, 1 core",
        len(batch),
        lambda: list(map(compute_histogram, batch)),
    )


def test_pyfeats(measure_rate, create_tiles):
    lte_measures = pytest.importorskip("pyfeats").lte_measures
    batch, mask = create_tiles(675)[::25], np.ones((64, 64))
    measure_rate(
        LAWS_WORKLOAD,
        "pyfeats, 1 core",
        len(batch),
        lambda: [lte_measures(tile, mask, 3) for tile in batch],
    )


def test_scikit_image_as_a_yardstick_for_edges(measure_rate, create_tiles, run_skimage):
    batch, tool = create_tiles(675)[::25], "scikit-image's default eight, 1 core"
    measure_rate(
        "Edge separation", tool, len(batch), lambda: [run_skimage(tile, 32) for tile in batch]
    )


@pytest.mark.parametrize("backend", ["numpy", "cuda"])
@pytest.mark.parametrize("side", [17, 150, 512, 4096])
def test_edge_separation_at_other_sizes(measure_rate, request, backend, side):
    scene = np.tile(np.hstack(load_sample_images()), (8, 3))[None, :4096, :4096]
    batch, _ = create_labeled_tiles(scene, side, side)
    if backend == "cuda":
        batch = request.getfixturevalue("cupy").asarray(np.tile(batch, (4, 1, 1)))
    else:
        batch = batch[: max(1, 2**22 // side**2)]
    tool = f"gputex, {side} x {side}, " + ("GPU" if backend == "cuda" else "1 CPU core")
    with gputex.config_context(backend=backend, threads=1):
        run_workload = partial(gputex.tile_features, batch, gputex.EdgeSeparation())
        measure_rate(
            "Edge separation by size", tool, batch.size / 1e6, run_workload, 3, "million pixels"
        )


def test_glcm_cupy(measure_rate, create_tiles, cupy):
    """glcm-cupy computes seven of the eight features, with one 63 x 63 window per tile."""
    glcm_cupy = pytest.importorskip("glcm_cupy")
    batch = cupy.asarray(np.pad(create_tiles(1024), [(0, 0), (0, 1), (0, 1)], "edge")[..., None])
    glcm = glcm_cupy.GLCM(radius=31, bin_to=32, verbose=False)

    def run_workload():
        glcm.run(batch)
        cupy.cuda.Device().synchronize()

    measure_rate(DEFAULT_WORKLOAD, "glcm-cupy, GPU, on the device", len(batch), run_workload, 3)


def test_one_tile(measure_rate, create_tiles):
    tile, family = create_tiles(300)[-1:], Haralick()
    with gputex.config_context(backend="numpy"):
        measure_rate(
            SINGLE_TILE_WORKLOAD,
            "gputex, 1 CPU core",
            1,
            lambda: gputex.tile_features(tile, family),
            2000,
        )


def test_one_tile_scikit_image(measure_rate, create_tiles, run_skimage):
    tile = create_tiles(300)[-1]
    measure_rate(
        SINGLE_TILE_WORKLOAD, "scikit-image, 1 core", 1, lambda: run_skimage(tile, 32), 2000
    )
