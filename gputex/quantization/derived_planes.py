"""Downsampled planes, for families with `shrink` above 1."""

from typing import Any

import numpy as np

from gputex.backends.base import Array, QuantizedPlanes


def downsample_planes(xp: Any, planes: QuantizedPlanes, factor: int) -> QuantizedPlanes:
    """Return the rounded mean of each `factor` x `factor` block, valid if all its pixels are."""
    plane_count, row_count, column_count = planes.pixels.shape
    if min(row_count, column_count) < factor:
        return QuantizedPlanes(
            xp.zeros((plane_count, 1, 1), np.uint8), xp.zeros((plane_count, 1, 1), np.bool_)
        )

    def sum_blocks(array: Array) -> Array:
        array = array[:, : row_count - row_count % factor, : column_count - column_count % factor]
        row_sums = array[:, ::factor].astype(np.uint16)
        for offset in range(1, factor):
            row_sums += array[:, offset::factor]
        return (
            sum(row_sums[..., offset::factor] for offset in range(1, factor))
            + row_sums[..., ::factor]
        )

    pixels = ((sum_blocks(planes.pixels) + factor**2 // 2) // factor**2).astype(np.uint8)
    valid = None if planes.valid is None else sum_blocks(planes.valid) == factor**2
    return QuantizedPlanes(
        xp.ascontiguousarray(pixels), None if valid is None else xp.ascontiguousarray(valid)
    )
