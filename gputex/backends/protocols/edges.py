"""The stages of edge separation, and their order."""

from collections.abc import Sequence
from typing import Any, Protocol

from gputex.backends.base import Array
from gputex.backends.protocols.edge_config import GROWTH_DIRECTIONS, EdgeMethod, Segments


class EdgeKernels(Protocol):
    """The stages, then three methods that combine them. Each processes a contiguous tile stack."""

    def equalize_histogram(self, pixels: Array) -> Array:
        """Map each tile of (tiles, rows, columns) uint8 `pixels` to 64 equally frequent levels."""

    def compute_gradients(self, levels: Array) -> Array:
        """Return uint16 ``8 * magnitude + 7 - orientation``, so that a maximum selects both."""

    def count_orientations(self, levels: Array) -> Array:
        """Return (tiles, 4) int32 counts of nonzero gradients by orientation modulo 180 degrees."""

    def smooth_gradients(self, gradients: Array, mask_width: int) -> Array:
        """Return (tiles, 8, rows, columns) uint8 maps of `gradients`, padded by BORDER_WIDTH."""

    def apply_5x2_templates(self, levels: Array) -> Array:
        """Return the alternate method's (tiles, 4, rows, columns) uint16 maps, also padded."""

    def thin_edges(self, maps: Array, scan_line_count: int) -> Array:
        """Return (tiles, orientations, rows, words) bit planes of edges one pixel wide."""

    def fill_gaps(self, edges: Array) -> Array:
        """Return `edges` with gaps filled and isolated pixels removed."""

    def label_segments(self, edges: Array) -> Segments:
        """Return the connected components of each plane of `edges`."""

    def grow_segments(
        self, edges: Array, column_count: int, segments: Segments, growth_directions: Any
    ) -> Array:
        """Return (segments, orientations) int32 generations of first contact, or UNREACHABLE."""

    def grow_along_normals(
        self, edges: Array, column_count: int, segments: Segments, line_steps: Any
    ) -> Array:
        """Like `grow_segments`, but orientation k grows only along ``line_steps[k]``."""

    def grow_euclidean(self, edges: Array, column_count: int, segments: Segments) -> Array:
        """Like `grow_segments`, but return float64 ``max(1, Euclidean distance / 2)``."""

    def count_cooccurrences(
        self,
        edges: Array,
        column_count: int,
        segments: Segments,
        method: EdgeMethod,
        generations: tuple[int, ...],
    ) -> Array:
        """Return (tiles, generations, pairs) int32 counts of pixels that two segments cover.

        The pairs are the orientations (k, j) with k <= j, in row-major order.
        """

    def compute_power_sums(
        self, generations: Array, plane_offsets: Array, power_count: int
    ) -> Array:
        """Return (planes, orientations, power_count + 1) float64 sums over `generations`.

        The last axis contains the sums of ``(generation - origin) ** k`` for k < `power_count`, and
        then the origin, which keeps the sums small. UNREACHABLE values are skipped.
        """

    def compute_separation_statistics(
        self,
        power_sums: Array,
        statistics: Sequence[str],
        rotation_invariant: bool,
        scale_invariant: bool,
    ) -> Array:
        """Return the float32 table of EdgeSeparation from the `compute_separation_sums` result."""

    def compute_orientation_statistics(self, counts: Array, statistics: Sequence[str]) -> Array:
        """Return the float32 table of EdgeOrientation from the `count_orientations` result."""

    def count_tile_orientations(self, pixels: Array) -> Array:
        """Return ``count_orientations(equalize_histogram(pixels))``, fusing stages if possible."""

    def compute_separation_sums(self, pixels: Array, method: EdgeMethod, power_count: int) -> Array:
        """Return the result of `compute_sums_by_stages`, fusing stages if possible."""

    def count_tile_cooccurrences(
        self, pixels: Array, method: EdgeMethod, generations: tuple[int, ...]
    ) -> Array:
        """Return the result of `count_cooccurrences_by_stages`, fusing stages if possible."""


def compute_edge_maps(
    kernels: EdgeKernels, levels: Array, method: EdgeMethod, gradients: Array = None
) -> Array:
    """Return one magnitude map per orientation. `gradients` is computed if it is None."""
    if method.is_alternate:
        return kernels.apply_5x2_templates(levels)
    if gradients is None:
        gradients = kernels.compute_gradients(levels)
    return kernels.smooth_gradients(gradients, method.mask_width)


def find_edges(kernels: EdgeKernels, pixels: Array, method: EdgeMethod) -> Array:
    maps = compute_edge_maps(kernels, kernels.equalize_histogram(pixels), method)
    return kernels.fill_gaps(kernels.thin_edges(maps, method.scan_line_count))


def compute_generations(
    kernels: EdgeKernels, edges: Array, column_count: int, segments: Segments, method: EdgeMethod
) -> Array:
    """Return the (segments, orientations) contact generations for ``method.neighbors``."""
    if method.neighbors == "euclidean":
        return kernels.grow_euclidean(edges, column_count, segments)
    if method.neighbors == "normal":
        return kernels.grow_along_normals(edges, column_count, segments, method.line_steps)
    return kernels.grow_segments(edges, column_count, segments, GROWTH_DIRECTIONS[method.neighbors])


def count_cooccurrences_by_stages(
    kernels: EdgeKernels, pixels: Array, method: EdgeMethod, generations: tuple[int, ...]
) -> Array:
    edges = find_edges(kernels, pixels, method)
    segments = kernels.label_segments(edges)
    return kernels.count_cooccurrences(edges, pixels.shape[2], segments, method, generations)


def compute_sums_by_stages(
    kernels: EdgeKernels, pixels: Array, method: EdgeMethod, power_count: int
) -> Array:
    """Run every stage, and return (tiles, orientations, orientations, power_count + 1) sums."""
    edges = find_edges(kernels, pixels, method)
    segments = kernels.label_segments(edges)
    generations = compute_generations(kernels, edges, pixels.shape[2], segments, method)
    sums = kernels.compute_power_sums(generations, segments.plane_offsets, power_count)
    return sums.reshape(len(pixels), method.orientation_count, method.orientation_count, -1)
