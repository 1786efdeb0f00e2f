"""The CPU implementation of `EdgeKernels`, which runs the stages sequentially."""

# ruff: noqa: F401 (the imported stages implement the protocol)
import sys
from typing import cast

from gputex.backends.base import Array
from gputex.backends.numpy.edges import bitsets
from gputex.backends.numpy.edges.cooccurrence import count_cooccurrences
from gputex.backends.numpy.edges.growth import compute_power_sums, grow_segments
from gputex.backends.numpy.edges.line_search import grow_along_normals, grow_euclidean
from gputex.backends.numpy.edges.maps import (
    apply_5x2_templates,
    compute_gradients,
    count_orientations,
    equalize_histogram,
    smooth_gradients,
)
from gputex.backends.numpy.edges.segments import label_segments
from gputex.backends.numpy.edges.statistics import (
    compute_orientation_statistics,
    compute_separation_statistics,
)
from gputex.backends.numpy.edges.thinning import fill_gaps, thin_edges
from gputex.backends.protocols.edge_config import (
    AXIAL_PATTERNS,
    GROWTH_DIRECTIONS,
    MAX_BITSET_SIDE,
    EdgeMethod,
)
from gputex.backends.protocols.edges import (
    EdgeKernels,
    compute_sums_by_stages,
    count_cooccurrences_by_stages,
    find_edges,
)

_KERNELS = cast(EdgeKernels, sys.modules[__name__])


def count_tile_orientations(pixels: Array) -> Array:
    return count_orientations(equalize_histogram(pixels))


def compute_separation_sums(pixels: Array, method: EdgeMethod, power_count: int) -> Array:
    if max(pixels.shape[1:]) > MAX_BITSET_SIDE or method.neighbors not in AXIAL_PATTERNS:
        return compute_sums_by_stages(_KERNELS, pixels, method, power_count)
    return bitsets.compute_tile_power_sums(
        find_edges(_KERNELS, pixels, method), GROWTH_DIRECTIONS[method.neighbors], power_count
    )


def count_tile_cooccurrences(
    pixels: Array, method: EdgeMethod, generations: tuple[int, ...]
) -> Array:
    return count_cooccurrences_by_stages(_KERNELS, pixels, method, generations)
