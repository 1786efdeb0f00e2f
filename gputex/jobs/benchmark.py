"""Measure the throughput of gputex on this machine."""

import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import numpy as np

from gputex.backends import choose_backend
from gputex.config import config_context
from gputex.domains.tiles import tile_features
from gputex.families import EdgeOrientation, EdgeSeparation, Haralick
from gputex.families.haralick.conventions import UNSER_FEATURES
from gputex.jobs.sample_images import create_labeled_tiles, load_sample_images
from gputex.models.estimators import HistogramClassifier, TextureClassifier

_MIN_DURATION_SECONDS = 0.1
_MAX_BATCH_BYTES = 1 << 30

Workload = Callable[[Any], Any]


def measure_tile_rate(
    workload: Workload, tiles: np.ndarray, transfer: Workload = np.asarray
) -> float:
    """Return the median tiles per second of `workload`, after a warm-up call.

    `tiles` is doubled until a call takes `_MIN_DURATION_SECONDS`. `transfer` is not timed.
    """

    def measure_seconds(batch: Any) -> float:
        start = time.perf_counter()
        workload(batch)
        return time.perf_counter() - start

    batch = transfer(tiles)
    workload(batch)
    while measure_seconds(batch) < _MIN_DURATION_SECONDS and 2 * tiles.nbytes <= _MAX_BATCH_BYTES:
        tiles = np.concatenate([tiles, tiles])
        batch = transfer(tiles)
    return len(tiles) / median(measure_seconds(batch) for _ in range(3))


def compare_backends(tile_size: int, backends: list[str]) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield each workload name and its rates on `backends` (GPU: for host and device input)."""
    tiles, labels = create_labeled_tiles(
        load_sample_images(), tile_size, stride=max(tile_size // 2, 16)
    )
    with config_context(backend=backends[0]):
        histogram_classifier = HistogramClassifier().fit(tiles, labels)
        texture_classifier = TextureClassifier().fit(tiles, labels)
    workloads: dict[str, Workload] = {
        "Unser's nine features": lambda batch: tile_features(batch, Haralick(UNSER_FEATURES)),
        "Default eight features": lambda batch: tile_features(batch, Haralick()),
        "Default eight, 256 levels": lambda batch: tile_features(batch, Haralick(levels=256)),
        "Edge separation": lambda batch: tile_features(batch, EdgeSeparation()),
        "Edge orientation": lambda batch: tile_features(batch, EdgeOrientation()),
        "HistogramClassifier.predict": histogram_classifier.predict,
        "TextureClassifier.predict": texture_classifier.predict,
    }
    for name, workload in workloads.items():
        rates = {}
        for backend in backends:
            with config_context(backend=backend):
                if backend == "numpy":
                    rates["CPU"] = measure_tile_rate(workload, tiles)
                else:
                    rates["GPU, from the host"] = measure_tile_rate(workload, tiles)
                    to_device = choose_backend(backend).xp.asarray
                    rates["GPU, on the device"] = measure_tile_rate(workload, tiles, to_device)
        yield name, rates
