"""Kjell & Dyer's edge separation, edge co-occurrence and edge orientation features."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any, ClassVar

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Array, Backend, QuantizedPlanes
from gputex.backends.protocols.edge_config import (
    GROWTH_PATTERNS,
    MAX_COOCCURRENCE_GENERATION,
    EdgeMethod,
)
from gputex.backends.protocols.edges import EdgeKernels
from gputex.backends.protocols.moments import STATISTICS, get_power_count
from gputex.errors import InputError
from gputex.families.base import Column, Family
from gputex.families.equalization import mask_incomplete_planes, validate_tile_size
from gputex.families.quantization_config import UINT8_OR_PER_TILE, QuantizationConfig
from gputex.validation import as_tuple, validate_choice, validate_integer, validate_unique

SMOOTHING_WIDTHS = {"3x5": 3, "1x5": 1}
_KEY_HISTOGRAM_BYTES = 16 << 10  # per tile that several thread blocks equalize


class EdgeFamily(Family):
    """Base class of the edge families. Tiles are equalized to 64 levels, so need no value range."""

    @property
    def skips_invalid_pixels(self) -> bool:
        return False

    @property
    def quantization(self) -> QuantizationConfig:
        return QuantizationConfig(256, "uniform", UINT8_OR_PER_TILE)

    def compute_features(self, backend: Backend, planes: QuantizedPlanes) -> Array:
        validate_tile_size(*planes.pixels.shape[1:])
        table = self._compute_tile_features(backend, planes.pixels)
        return mask_incomplete_planes(backend.xp, planes, table)

    @abstractmethod
    def _compute_tile_features(self, backend: Backend, pixels: Array) -> Array:
        """Return the (tile_count, column_count) float32 features of `pixels`."""


class SegmentFamily(EdgeFamily):
    """Base class of the families that detect edge segments and grow them."""

    method: str
    smoothing: str
    scan_lines: int
    neighbors: int | str | None

    bytes_per_pixel: ClassVar[int] = 80

    @cached_property
    def edge_method(self) -> EdgeMethod:
        is_alternate = self.method == "alternate"
        neighbors = self.neighbors or (8 if is_alternate else 4)
        return EdgeMethod(
            is_alternate, SMOOTHING_WIDTHS[self.smoothing], self.scan_lines, neighbors
        )

    def _validate_detection_parameters(self) -> None:
        validate_choice("method", self.method, ("standard", "alternate"))
        validate_choice("smoothing", self.smoothing, SMOOTHING_WIDTHS)
        if self.method == "alternate" and self.smoothing != "3x5":
            raise InputError(
                f"smoothing={self.smoothing!r} has no effect with method='alternate'. Remove it."
            )
        self._set_validated_fields(
            scan_lines=validate_choice("scan_lines", self.scan_lines, (3, 1))
        )


@dataclass(frozen=True)
class EdgeSeparation(SegmentFamily):
    """Distances from edge segments to the nearest segment of each orientation.

    By default there are 64 columns: the 8 x 8 matrix in row-major order. Entry (k, j) is the mean
    generation in which a segment of orientation k, growing by one pixel per generation, reaches a
    segment of orientation j. It is NaN if there is no such pair, or the tile has an invalid pixel.

    Parameters
    ----------
    statistics : sequence of {"mean", "std", "skewness", "kurtosis"}, default ("mean",)
        Statistics of the generation numbers. Each produces one matrix.
    method : {"standard", "alternate"}, default "standard"
        The alternate method detects four orientations with 5 x 2 templates, without smoothing.
    smoothing : {"3x5", "1x5"}, default "3x5"
        Size of the smoothing mask, which is aligned with each edge.
    scan_lines : {3, 1}, default 3
        Number of adjacent scan lines that determine the center of a thick edge.
    neighbors : int or str, optional
        The growth pattern: 4 or 8 neighbors; along one line, with "horizontal", "vertical",
        "diagonal" (down and right, and the reverse) or "antidiagonal"; "normal", perpendicular to
        each segment; or "euclidean". The default is 4, or 8 for the alternate method.
    rotation_invariant : bool, default False
        Average each matrix along its wrapped diagonals, with one column per rotation j - k.
    scale_invariant : bool, default False
        Divide the means and standard deviations by the mean of the matrix of means.

    References
    ----------
    Kjell and Dyer (1984), "Edge separation and orientation texture measures", Computer Sciences
    Technical Report 559.

    Examples
    --------
    >>> len(EdgeSeparation().columns), len(EdgeSeparation(rotation_invariant=True).columns)
    (64, 8)
    """

    statistics: Sequence[str] = ("mean",)
    _: KW_ONLY
    method: str = "standard"
    smoothing: str = "3x5"
    scan_lines: int = 3
    neighbors: int | str | None = None
    rotation_invariant: bool = False
    scale_invariant: bool = False

    def __post_init__(self) -> None:
        self._validate_detection_parameters()
        self._set_validated_fields(
            statistics=_validate_statistics(self.statistics),
            neighbors=validate_choice("neighbors", self.neighbors, (*GROWTH_PATTERNS, None)),
            rotation_invariant=validate_choice(
                "rotation_invariant", self.rotation_invariant, (True, False)
            ),
            scale_invariant=validate_choice("scale_invariant", self.scale_invariant, (True, False)),
        )

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        orientations = range(self.edge_method.orientation_count)
        pair_suffixes = [
            f"_{source}_{target}" for source in orientations for target in orientations
        ]
        suffixes = (
            [f"_turn{rotation}" for rotation in orientations]
            if self.rotation_invariant
            else pair_suffixes
        )
        scale_suffix = "_relative" if self.scale_invariant else ""
        return tuple(
            Column(
                "separation" if name == "mean" else f"separation_{name}",
                scale_suffix + suffix,
                is_nonnegative=name != "skewness",
            )
            for name in self.statistics
            for suffix in suffixes
        )

    @classmethod
    def list_known_columns(cls) -> tuple[Column, ...]:
        return cls(STATISTICS).columns

    def estimate_workspace_bytes(self) -> int:
        return 2 * _KEY_HISTOGRAM_BYTES + 64 * 8 * 4 * get_power_count(self.statistics)

    def _compute_tile_features(self, backend: Backend, pixels: Array) -> Array:
        kernels = load_kernels(backend, EdgeKernels)
        power_count = get_power_count(self.statistics)
        power_sums = kernels.compute_separation_sums(pixels, self.edge_method, power_count)
        return kernels.compute_separation_statistics(
            power_sums, self.statistics, self.rotation_invariant, self.scale_invariant
        )


@dataclass(frozen=True)
class EdgeCooccurrence(SegmentFamily):
    """Generalized co-occurrence matrices of edge segments that grow for a fixed generation count.

    Entry (k, j) is the fraction of the tile's pixels that are covered by a segment of orientation k
    and by a different segment of orientation j. For each generation, the columns are the 36 entries
    with k <= j in row-major order. They are NaN for a tile with an invalid pixel.

    Parameters
    ----------
    generations : sequence of int, default (1, 2, 4)
        Numbers of growth steps, from 1 to 32. Each produces one matrix.
    neighbors : int or str, default 4
        The growth pattern, as in :class:`EdgeSeparation`. With "euclidean", a segment covers the
        pixels whose distance from it is at most the generation.
    method, smoothing, scan_lines
        The edge detection parameters of :class:`EdgeSeparation`. The alternate method has 10
        entries per generation.

    Examples
    --------
    >>> columns = EdgeCooccurrence(generations=(1, 4)).columns
    >>> len(columns), columns[37].feature + columns[37].suffix
    (72, 'cooccurrence_g4_0_1')
    """

    generations: Sequence[int] = (1, 2, 4)
    neighbors: int | str = 4
    _: KW_ONLY
    method: str = "standard"
    smoothing: str = "3x5"
    scan_lines: int = 3

    def __post_init__(self) -> None:
        self._validate_detection_parameters()
        generations = (
            validate_integer("generations", generation, 1, MAX_COOCCURRENCE_GENERATION)
            for generation in as_tuple(self.generations)
        )
        self._set_validated_fields(
            generations=validate_unique("generations", generations),
            neighbors=validate_choice("neighbors", self.neighbors, GROWTH_PATTERNS),
        )

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        orientations = range(self.edge_method.orientation_count)
        return tuple(
            Column("cooccurrence", f"_g{generation}_{first}_{second}", is_nonnegative=True)
            for generation in self.generations
            for first, second in combinations_with_replacement(orientations, 2)
        )

    def estimate_workspace_bytes(self) -> int:
        return 2 * _KEY_HISTOGRAM_BYTES + 16 * len(self.columns)

    def _compute_tile_features(self, backend: Backend, pixels: Array) -> Array:
        tile_count, row_count, column_count = pixels.shape
        counts = load_kernels(backend, EdgeKernels).count_tile_cooccurrences(
            pixels, self.edge_method, tuple(self.generations)
        )
        return (counts.reshape(tile_count, -1) / (row_count * column_count)).astype(np.float32)


@dataclass(frozen=True)
class EdgeOrientation(EdgeFamily):
    """Statistics of the orientations of edge pixels, quantized to 0, 45, 90 or 135 degrees.

    They are NaN for a constant tile, and for a tile with an invalid pixel.

    Parameters
    ----------
    statistics : sequence of {"mean", "std", "skewness", "kurtosis"}, optional
        The statistics to compute; all four by default.

    Examples
    --------
    >>> [column.feature for column in EdgeOrientation(["mean", "std"]).columns]
    ['orientation_mean', 'orientation_std']
    """

    statistics: Sequence[str] = STATISTICS

    bytes_per_pixel: ClassVar[int] = 5

    def __post_init__(self) -> None:
        self._set_validated_fields(statistics=_validate_statistics(self.statistics))

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return tuple(
            Column(f"orientation_{name}", "", is_nonnegative=name != "skewness")
            for name in self.statistics
        )

    def estimate_workspace_bytes(self) -> int:
        return _KEY_HISTOGRAM_BYTES

    def _compute_tile_features(self, backend: Backend, pixels: Array) -> Array:
        kernels = load_kernels(backend, EdgeKernels)
        counts = kernels.count_tile_orientations(pixels)
        return kernels.compute_orientation_statistics(counts, self.statistics)


def _validate_statistics(names: Any) -> tuple[str, ...]:
    return validate_unique(
        "statistics", (validate_choice("statistic", name, STATISTICS) for name in as_tuple(names))
    )
