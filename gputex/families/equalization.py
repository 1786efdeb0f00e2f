"""The input requirements of families that equalize each tile's histogram."""

from typing import Any

import numpy as np

from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.protocols.edge_config import MAX_PIXELS, MAX_SIDE
from gputex.errors import InputError


def validate_tile_size(row_count: int, column_count: int) -> None:
    if max(row_count, column_count) > MAX_SIDE or row_count * column_count > MAX_PIXELS:
        raise InputError(
            f"Edge features accept at most {MAX_SIDE:,} pixels per side and {MAX_PIXELS:,} in "
            f"total, got {row_count} x {column_count}. Split the image into tiles."
        )


def mask_incomplete_planes(xp: Any, planes: QuantizedPlanes, table: Array) -> Array:
    """Return `table` with NaN in the row of each plane that contains an invalid pixel."""
    if planes.valid is None:
        return table
    is_complete = planes.valid.reshape(len(table), -1).all(axis=1)
    return xp.where(is_complete[:, None], table, np.float32("nan"))
