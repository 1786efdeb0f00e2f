"""The Gaussian pyramid of a channel group, and the 3 x 3 neighborhoods of its levels.

Each level is stored flat, with at least two invalid pixels on every side, so loops need no bounds
checks and continue across rows. The layout depends only on the bounding box of the valid pixels,
so padding does not change the order of any sum.
"""

from typing import NamedTuple

import numpy as np

from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.numpy.compiler import as_read_only, compile_inline, compile_kernel
from gputex.backends.protocols.pyramid_config import CELL_SIZE, ChannelLayout

_BORDER_ROWS = CELL_SIZE  # the neighborhoods of an incomplete cell row extend this far


class GroupSource(NamedTuple):
    """Channel group i consists of `group_size` planes that start at `first_planes[i]`."""

    pixels: Array  # (planes, rows, columns)
    valid: Array  # of the same shape, or empty if every pixel is valid
    first_planes: Array
    group_size: int


class Pyramid(NamedTuple):
    """Pixel (y, x) of a level has the index ``starts[level] + y * pitches[level] + x``."""

    planes: Array  # the validity as 0 or 1, then each component, which is 0 at invalid pixels
    starts: Array
    pitches: Array
    heights: Array
    row_buffers: Array


def create_group_source(planes: QuantizedPlanes, layout: ChannelLayout) -> GroupSource:
    tile_starts = np.arange(0, len(planes.pixels), layout.planes_per_tile)
    valid = np.empty((0, 0, 0), np.bool_) if planes.valid is None else planes.valid
    return GroupSource(
        as_read_only(planes.pixels),
        as_read_only(valid),
        np.add.outer(tile_starts, layout.group_starts).ravel(),
        layout.group_size,
    )


def allocate_pyramid(source: GroupSource, pyramid_levels: int) -> Pyramid:
    """Return an uninitialized pyramid for any group of `source`, with its maximum geometry."""
    starts, pitches, heights = np.empty((3, pyramid_levels), np.int64)
    size = _compute_geometry(*source.pixels.shape[1:], starts, pitches, heights)
    planes = np.empty((1 + source.group_size, size), np.float32)
    return Pyramid(planes, starts, pitches, heights, np.zeros((2, pitches[0] + 4), np.float32))


@compile_inline
def _compute_geometry(
    height: int, width: int, starts: Array, pitches: Array, heights: Array
) -> int:
    """Fill `starts`, `pitches` and `heights`, and return the size of a plane of all levels."""
    size = 0
    for level in range(len(starts)):
        pitch = (width + 2 + CELL_SIZE - 1) // CELL_SIZE * CELL_SIZE
        starts[level], pitches[level], heights[level] = size + _BORDER_ROWS * pitch, pitch, height
        size += (height + 2 * _BORDER_ROWS) * pitch
        height, width = (height + 1) // 2, (width + 1) // 2
    return size


@compile_kernel
def build_pyramid(source: GroupSource, group_index: int, pyramid: Pyramid) -> None:
    planes, starts, pitches, heights, row_buffers = pyramid
    first_plane = source.first_planes[group_index]
    pixels = source.pixels[first_plane : first_plane + source.group_size]
    valid = source.valid[first_plane : first_plane + source.group_size]
    top, left, height, width = 0, 0, pixels.shape[1], pixels.shape[2]
    if len(valid):
        top, left, height, width = _find_bounding_box(valid, planes[0])
    size = _compute_geometry(height, width, starts, pitches, heights)
    for plane_index in range(len(planes)):
        fill_zeros(planes[plane_index, :size])
    _load_components(pixels, valid, top, left, width, pyramid)
    for level in range(1, len(starts)):
        width = (width + 1) // 2
        _downsample_level(pyramid, level, width, row_buffers[0], row_buffers[1])


@compile_inline
def fill_zeros(values: Array) -> None:
    for i in range(len(values)):
        values[i] = 0


@compile_inline
def _load_validity(valid: Array, y: int, left: int, out: Array) -> None:
    for x in range(len(out)):
        out[x] = 1
    for channel in range(len(valid)):
        row = valid[channel, y, left:]
        for x in range(len(out)):
            out[x] *= np.float32(row[x])


@compile_inline
def _find_bounding_box(valid: Array, buffer: Array) -> tuple[int, int, int, int]:
    """Return (top, left, height, width) of the pixels that are valid in every channel."""
    _, row_count, column_count = valid.shape
    top, left, bottom, right = row_count, column_count, 0, 0
    row = buffer[:column_count]
    for y in range(row_count):
        _load_validity(valid, y, np.int64(0), row)
        start, stop = 0, column_count
        while start < stop and not row[start]:
            start += 1
        while start < stop and not row[stop - 1]:
            stop -= 1
        if start < stop:
            top, left, bottom, right = min(top, y), min(left, start), y + 1, max(right, stop)
    return top, left, max(bottom - top, 0), max(right - left, 0)


@compile_inline
def _load_components(
    pixels: Array, valid: Array, top: int, left: int, width: int, pyramid: Pyramid
) -> None:
    planes, group_size = pyramid.planes, len(pixels)
    mean_scale = np.float32(1 / group_size)
    for y in range(pyramid.heights[0]):
        start = pyramid.starts[0] + y * pyramid.pitches[0]
        weights, means = planes[0, start : start + width], planes[1, start:]
        _load_validity(valid, top + y, left, weights)
        for channel in range(group_size):
            row = pixels[channel, top + y, left:]
            scale = mean_scale if channel == group_size - 1 else np.float32(1)
            for x in range(width):
                means[x] = (means[x] + np.float32(row[x])) * weights[x] * scale
        for channel in range(1, group_size):
            previous_row, row = pixels[channel - 1, top + y, left:], pixels[channel, top + y, left:]
            differences = planes[1 + channel, start:]
            for x in range(width):
                differences[x] = (np.float32(previous_row[x]) - np.float32(row[x])) * weights[x]


@compile_inline
def _apply_binomial(a: float, b: float, c: float, d: float, e: float) -> float:
    return a + e + np.float32(4) * (b + d) + np.float32(6) * c


@compile_inline
def _downsample_level(
    pyramid: Pyramid, level: int, width: int, column_sums: Array, scales: Array
) -> None:
    """Compute `level`, whose rows have `width` pixels, from the previous level."""
    planes, pitch = pyramid.planes, pyramid.pitches[level - 1]
    for y in range(pyramid.heights[level]):
        center = pyramid.starts[level - 1] + 2 * y * pitch
        for plane_index in range(len(planes)):
            a = planes[plane_index, center - 2 * pitch - 2 :]
            b, c, d, e = a[pitch:], a[2 * pitch :], a[3 * pitch :], a[4 * pitch :]
            for x in range(pitch + 4):
                column_sums[x] = _apply_binomial(a[x], b[x], c[x], d[x], e[x])
            out = planes[plane_index, pyramid.starts[level] + y * pyramid.pitches[level] :]
            for x in range(width):
                out[x] = _apply_binomial(
                    column_sums[2 * x],
                    column_sums[2 * x + 1],
                    column_sums[2 * x + 2],
                    column_sums[2 * x + 3],
                    column_sums[2 * x + 4],
                )
            if plane_index:
                for x in range(width):
                    out[x] *= scales[x]
            else:
                for x in range(width):
                    scales[x] = c[2 * x + 2] / max(out[x], np.float32(1))
                    out[x] = c[2 * x + 2]


@compile_inline
def mark_neighborhoods(validity: Array, pitch: int, weights: Array) -> int:
    """Set `weights` to 1 at the top left pixel of each neighborhood, else 0; return their count."""
    top, middle, bottom = validity, validity[pitch:], validity[2 * pitch :]
    count = np.int32(0)
    for i in range(len(weights)):
        weights[i] = weight = (
            (top[i] * top[i + 1] * top[i + 2])
            * (middle[i] * middle[i + 1] * middle[i + 2])
            * (bottom[i] * bottom[i + 1] * bottom[i + 2])
        )
        count = np.int32(count + np.int32(weight))
    return int(count)


@compile_inline
def compute_gradient(top: Array, middle: Array, bottom: Array, i: int) -> tuple[float, float]:
    """Return (gx, gy) of the neighborhood that starts at index `i` of three consecutive rows."""
    rising, falling = top[i + 2] - bottom[i], bottom[i + 2] - top[i]
    corner_weight, edge_weight = np.float32(3 / 32), np.float32(10 / 32)
    return (
        corner_weight * (rising + falling) + edge_weight * (middle[i + 2] - middle[i]),
        corner_weight * (rising - falling) + edge_weight * (top[i + 1] - bottom[i + 1]),
    )
