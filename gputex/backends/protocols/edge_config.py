"""The constants and parameter types of edge separation that both backends share."""

from dataclasses import dataclass
from functools import cache
from math import isqrt
from typing import Any, NamedTuple

import numpy as np

from gputex.backends.base import Array

BORDER_WIDTH = 2
"""Edge maps have this many rows and columns of zeros on every side."""
WORD_BITS = 64
"""Edge planes are rows of uint64, with column c in bit c % 64 of word c // 64."""
UNREACHABLE = 2**31 - 1
"""The sentinel generation for a segment that never contacts a given orientation."""
NO_LINE_DISTANCE = 2**16 - 2
"""The uint16 sentinel for a line without an edge pixel. Its square exceeds UNREACHABLE."""
MAX_BITSET_SIDE = 64
"""Tiles up to this size grow as bitsets; larger tiles use a distance transform."""
MAX_SIDE, MAX_PIXELS = 2**15 - 1, 2**28

GROWTH_DIRECTIONS: dict[Any, tuple[tuple[int, int], ...]] = {
    4: ((0, 1), (1, 0)),
    8: ((0, 1), (1, 0), (1, 1), (1, -1)),
    "horizontal": ((0, 1),),
    "vertical": ((1, 0),),
    "diagonal": ((1, 1),),
    "antidiagonal": ((1, -1),),
}
"""The (row, column) steps along which segments grow. Each step also applies negated."""
GROWTH_PATTERNS = (*GROWTH_DIRECTIONS, "normal", "euclidean")
"""The values of `neighbors`. The last two have no steps that are common to all orientations."""
AXIAL_PATTERNS = (4, 8, "horizontal", "vertical")
"""The patterns that are combinations of horizontal and vertical dilations."""
NORMAL_DIRECTIONS = ((1, 0), (1, 1), (0, 1), (1, -1))
"""The steps perpendicular to edges at 0, 45, 90 and 135 degrees."""
MAX_COOCCURRENCE_GENERATION = 32
"""The largest generation for which a row of a structuring element spans at most two words."""


@dataclass(frozen=True)
class EdgeMethod:
    is_alternate: bool
    mask_width: int
    scan_line_count: int
    neighbors: int | str

    @property
    def orientation_count(self) -> int:
        return 4 if self.is_alternate else 8

    @property
    def pair_count(self) -> int:
        """The number of orientation pairs (k, j) with k <= j."""
        return self.orientation_count * (self.orientation_count + 1) // 2

    @property
    def line_steps(self) -> tuple[tuple[int, int], ...]:
        """Each orientation's growth step, for the patterns that grow along one line."""
        if self.neighbors == "normal":
            return (NORMAL_DIRECTIONS * 2)[:: 8 // self.orientation_count]
        return GROWTH_DIRECTIONS[self.neighbors] * self.orientation_count


class Segments(NamedTuple):
    """Connected components, numbered consecutively by plane and then by first pixel."""

    positions: Array  # int64, ascending: each edge pixel's bit index in the flattened planes
    segment_indices: Array  # int32: each edge pixel's segment
    plane_offsets: Array  # int64, (planes + 1,): each plane's first segment
    cumulative_pixel_counts: Array = None  # optional inclusive prefix sum of set bits per word


def get_distance_field_format(
    row_count: int, column_count: int, plane_offsets: Array
) -> tuple[np.dtype, int]:
    """Return the dtype and shift of ``distance << shift | segment``, reserving a sentinel value."""
    shift = int((plane_offsets[1:] - plane_offsets[:-1]).max()).bit_length()
    return np.dtype(
        np.uint32 if (row_count + column_count + 2) << shift <= 2**32 else np.uint64
    ), shift


def convert_squared_distances(xp: Any, squared_distances: Array) -> Array:
    """Return the float64 generations of Euclidean growth. UNREACHABLE is preserved."""
    generations = xp.maximum(xp.sqrt(squared_distances.astype(np.float64)) / 2, 1)
    return xp.where(squared_distances == UNREACHABLE, float(UNREACHABLE), generations)


@cache
def create_structuring_elements(method: EdgeMethod, generations: tuple[int, ...]) -> Any:
    """Return the pixels that one edge pixel covers after each of `generations`.

    The nested tuples have shape (generations, orientations, 2 * radius + 1, 2), where radius is the
    largest generation. They contain the first and last column offset for each row offset from
    -radius to radius. In an empty row, the first exceeds the last.
    """
    radius = max(generations)
    return tuple(
        tuple(
            tuple(
                _get_column_interval(method, orientation, generation, row_offset)
                for row_offset in range(-radius, radius + 1)
            )
            for orientation in range(method.orientation_count)
        )
        for generation in generations
    )


def _get_column_interval(
    method: EdgeMethod, orientation: int, generation: int, row_offset: int
) -> tuple[int, int]:
    empty_interval = (1, 0)
    if abs(row_offset) > generation:
        return empty_interval
    half_widths: dict[Any, int] = {
        4: generation - abs(row_offset),
        8: generation,
        "euclidean": isqrt(generation**2 - row_offset**2),
    }
    if method.neighbors in half_widths:
        return -half_widths[method.neighbors], half_widths[method.neighbors]
    row_step, column_step = method.line_steps[orientation]
    if row_step:
        return row_offset * column_step, row_offset * column_step
    return empty_interval if row_offset else (-generation, generation)
