"""Offsets from a pixel to its neighbor: (row, column), or (slice, row, column) in a volume."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from gputex.backends.base import QuantizedPlanes
from gputex.backends.protocols.pair_config import MAX_PAIRS, PairConfig
from gputex.errors import InputError
from gputex.validation import as_tuple, validate_integer, validate_unique

DIRECTION_ANGLES = (0, 45, 90, 135)
MAX_OFFSETS = 128
MAX_OFFSET_LENGTH = 2**15 - 1

type OffsetTuple = tuple[tuple[int, ...], ...]

_FORWARD_OFFSETS_3D = tuple(
    offset for offset in product((-1, 0, 1), repeat=3) if offset > (0, 0, 0)
)


class DirectionSet(NamedTuple):
    """The unit offsets that each distance multiplies."""

    offsets_2d: OffsetTuple = ((0, 1), (-1, 1), (-1, 0), (-1, -1))
    offsets_3d: OffsetTuple = _FORWARD_OFFSETS_3D
    get_diagonal_step: Callable[[int], int] = int  # maps a distance to a diagonal's component


DEFAULT_DIRECTIONS = DirectionSet()


class OffsetGroup(NamedTuple):
    """The directions of one distance, or all explicit `offsets`."""

    offsets: OffsetTuple
    suffix: str
    direction_suffixes: tuple[str, ...]


def validate_offset(offset: Any, max_dimension_count: int = 2) -> tuple[int, ...]:
    if not 2 <= len(components := as_tuple(offset)) <= max_dimension_count:
        raise InputError(
            f"offsets must contain (row, column) pairs such as [(0, 1)], got {offset!r}."
        )
    components = tuple(
        validate_integer("offsets", component, -MAX_OFFSET_LENGTH, MAX_OFFSET_LENGTH)
        for component in components
    )
    if not any(components):
        raise InputError(f"offsets must be nonzero, such as (0, 1), got {components}.")
    return components


def validate_offset_fields(distances: Any, offsets: Any) -> dict[str, Any]:
    """Validate `distances` and `offsets`, and return them as tuples by field name."""
    validated_distances = [
        validate_integer("A value of distances", distance, 1, MAX_OFFSET_LENGTH)
        for distance in as_tuple(distances)
    ]
    if offsets is not None:
        if validated_distances != [1]:
            raise InputError("distances and offsets are mutually exclusive. Pass only one of them.")
        if len(offsets := as_tuple(offsets)) == 2 and all(map(np.isscalar, offsets)):
            offsets = [offsets]
        offsets = validate_unique("offsets", (validate_offset(offset, 3) for offset in offsets))
    if (
        offset_count := len(offsets)
        if offsets
        else len(DIRECTION_ANGLES) * len(validated_distances)
    ) > MAX_OFFSETS:
        raise InputError(
            f"A family supports at most {MAX_OFFSETS} offsets, got {offset_count}. "
            "Split distances or offsets between two families."
        )
    return {"distances": validate_unique("distances", validated_distances), "offsets": offsets}


def create_offset_groups(
    distances: Sequence[int],
    offsets: Any,
    direction_set: DirectionSet = DEFAULT_DIRECTIONS,
    is_3d: bool = False,
) -> list[OffsetGroup]:
    if offsets is not None:
        return [OffsetGroup(offsets, "", _format_offset_suffixes(offsets))]
    directions = direction_set.offsets_3d if is_3d else direction_set.offsets_2d

    def scale_direction(direction: tuple[int, ...], distance: int) -> tuple[int, ...]:
        length = direction_set.get_diagonal_step(distance) if all(direction) else distance
        return tuple(length * component for component in direction)

    return [
        OffsetGroup(
            tuple(scale_direction(direction, distance) for direction in directions),
            "" if distances == (1,) else f"_d{distance}",
            _format_offset_suffixes(directions)
            if is_3d
            else tuple(f"_{angle}deg" for angle in DIRECTION_ANGLES),
        )
        for distance in distances
    ]


def _format_offset_suffixes(offsets: OffsetTuple) -> tuple[str, ...]:
    return tuple("".join(f"_{component}" for component in offset) for offset in offsets)


def get_max_offset(offsets: OffsetTuple) -> int:
    return max(abs(component) for offset in offsets for component in offset)


def flatten_offset_groups(offset_groups: list[OffsetGroup]) -> OffsetTuple:
    return tuple(offset for group in offset_groups for offset in group.offsets)


def get_direction_suffixes(offset_groups: list[OffsetGroup]) -> list[str]:
    return [group.suffix + suffix for group in offset_groups for suffix in group.direction_suffixes]


def resolve_offsets(planes: QuantizedPlanes, pair_config: PairConfig) -> PairConfig:
    """Return `pair_config` with 2-D offsets. A slice offset becomes `slice_height` rows."""
    _, row_count, column_count = planes.pixels.shape
    if row_count * column_count * pair_config.offsets_per_table > MAX_PAIRS:
        raise InputError(
            f"A {row_count} x {column_count} image has more than {MAX_PAIRS:,} pairs with "
            "directions='merged'. Split it into tiles, or set directions='mean'."
        )
    if all(len(offset) == 2 for offset in pair_config.offsets):
        return pair_config
    check_offsets_2d(() if planes.slice_height else pair_config.offsets)
    offsets_3d = ((0, *offset)[-3:] for offset in pair_config.offsets)
    offsets = tuple((z * planes.slice_height + y, x) for z, y, x in offsets_3d)
    return replace(pair_config, offsets=offsets, is_3d=True)


def check_offsets_2d(offsets: OffsetTuple) -> None:
    if any(len(offset) > 2 for offset in offsets):
        raise InputError(
            "offsets with three components require a volume. Pass volume=True to "
            "region_features, or use (row, column) offsets."
        )
