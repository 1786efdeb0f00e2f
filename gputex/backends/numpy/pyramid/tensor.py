"""Structure tensor features.

A strip of cell rows is filtered in float32, and reduced to its cells. The last cell of each row
is empty, so the loop over windows continues across rows.
"""

import math

import numpy as np

from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.numpy.compiler import compile_inline, compile_kernel, compile_reduction
from gputex.backends.numpy.pyramid.levels import (
    GroupSource,
    Pyramid,
    allocate_pyramid,
    build_pyramid,
    compute_gradient,
    create_group_source,
    fill_zeros,
    mark_neighborhoods,
)
from gputex.backends.protocols.pyramid_config import (
    CELL_SIZE,
    ENERGY_OFFSET,
    HARMONIC_OFFSET,
    TENSOR_FEATURE_COUNT,
    WINDOW_ENERGY_OFFSET,
    ChannelLayout,
)

_STRIP_SIZE = 1152  # neighborhoods; a strip has at least one row of cells
_HARMONIC_SUM_COUNT = 10


def compute_tensor_features(
    planes: QuantizedPlanes, layout: ChannelLayout, pyramid_levels: int
) -> Array:
    source = create_group_source(planes, layout)
    group_shape = (pyramid_levels, layout.group_size, TENSOR_FEATURE_COUNT)
    out = np.full((len(source.first_planes), *group_shape), np.nan, np.float32)
    _compute_groups(source, allocate_pyramid(source, pyramid_levels), out)
    return out.reshape(-1, len(layout.group_starts), *group_shape)


@compile_kernel
def _compute_groups(source: GroupSource, pyramid: Pyramid, out: Array) -> None:
    max_pitch, max_height = pyramid.pitches[0], pyramid.heights[0]
    strips = np.empty((5, max(_STRIP_SIZE, CELL_SIZE * max_pitch)), np.float32)
    # Row 0 has the counts. Each component then has the sums of energy, z.real and z.imag.
    cell_capacity = (max_height // CELL_SIZE + 3) * (max_pitch // CELL_SIZE) + 2
    cells = np.empty((1 + 3 * source.group_size, cell_capacity), np.float32)
    windows = np.empty((3, cell_capacity), np.float32)
    harmonic_sums = np.empty((source.group_size, _HARMONIC_SUM_COUNT))
    for group_index in range(len(out)):
        build_pyramid(source, group_index, pyramid)
        for level in range(out.shape[1]):
            harmonic_sums[:] = 0
            window_count = _accumulate_level(pyramid, level, strips, cells, harmonic_sums)
            cell_pitch = pyramid.pitches[level] // CELL_SIZE
            for component in range(source.group_size if harmonic_sums[0, 0] else 0):
                features = out[group_index, level, component]
                _compute_windows(cells, component, cell_pitch, window_count, windows)
                _summarize_windows(windows, window_count, features)
                _summarize_harmonics(harmonic_sums[component], features)


@compile_inline
def _accumulate_level(
    pyramid: Pyramid, level: int, strips: Array, cells: Array, harmonic_sums: Array
) -> int:
    """Fill `cells`, with an empty border, and add to `harmonic_sums`. Return the window count."""
    planes, pitch = pyramid.planes, pyramid.pitches[level]
    cell_pitch = pitch // CELL_SIZE
    cell_row_count = (pyramid.heights[level] - 2 + CELL_SIZE - 1) // CELL_SIZE
    window_count = (cell_row_count + 1) * cell_pitch
    for index in range(len(cells)):
        fill_zeros(cells[index, : window_count + cell_pitch + 1])
    rows_per_strip = max(1, _STRIP_SIZE // (CELL_SIZE * pitch))
    for cell_row in range(0, cell_row_count, rows_per_strip):
        # The last cell row may extend into the level's invalid border.
        length = min(rows_per_strip, cell_row_count - cell_row) * CELL_SIZE * pitch
        start = pyramid.starts[level] + cell_row * CELL_SIZE * pitch
        first_cell = (cell_row + 1) * cell_pitch + 1
        if not mark_neighborhoods(planes[0, start:], pitch, strips[0, :length]):
            continue
        _sum_cells(strips[0, :length], pitch, strips[4], cells[0, first_cell:])
        for component in range(len(harmonic_sums)):
            pixels = planes[1 + component, start:]
            _compute_tensors(pixels, pitch, length, strips)
            _accumulate_harmonics(strips, length, harmonic_sums[component])
            for index in range(1, 4):
                target = cells[3 * component + index, first_cell:]
                _sum_cells(strips[index, :length], pitch, strips[4], target)
    return window_count


@compile_reduction
def _compute_tensors(pixels: Array, pitch: int, length: int, strips: Array) -> None:
    """Write energy, z.real and z.imag to rows 1 to 3 of `strips`, times the weights in row 0."""
    top, middle, bottom = pixels, pixels[pitch:], pixels[2 * pitch :]
    weights, energies, reals, imaginaries = strips[0], strips[1], strips[2], strips[3]
    for i in range(length):
        gx, gy = compute_gradient(top, middle, bottom, i)
        weight = weights[i]
        energies[i] = (gx * gx + gy * gy + np.float32(ENERGY_OFFSET)) * weight
        reals[i], imaginaries[i] = (gx * gx - gy * gy) * weight, (gx + gx) * gy * weight


@compile_reduction
def _accumulate_harmonics(strips: Array, length: int, sums: Array) -> None:
    """For each of the two weights, add its sum and the complex sums of orders 2 and 4."""
    energies, reals, imaginaries = strips[1], strips[2], strips[3]
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = s8 = s9 = np.float32(0)
    for i in range(length):
        energy, real, imaginary = energies[i], reals[i], imaginaries[i]
        scale = np.float32(1) / np.sqrt(energy if energy else np.float32(1))
        real2, imaginary2 = real * scale, imaginary * scale
        real4, imaginary4 = real2 * real2 - imaginary2 * imaginary2, (real2 + real2) * imaginary2
        s0, s1, s2 = s0 + energy * scale, s1 + real2, s2 + imaginary2
        s3, s4 = s3 + real4 * scale, s4 + imaginary4 * scale
        s5, s6, s7, s8, s9 = s5 + energy, s6 + real, s7 + imaginary, s8 + real4, s9 + imaginary4
    totals = (s0, s1, s2, s3, s4, s5, s6, s7, s8, s9)
    for index in range(_HARMONIC_SUM_COUNT):
        sums[index] += totals[index]


@compile_inline
def _sum_cells(values: Array, pitch: int, buffer: Array, out: Array) -> None:
    """Sum the 4 x 4 cells of `values`, first vertically into `buffer`."""
    cell_row_count = len(values) // (CELL_SIZE * pitch)
    for cell_row in range(cell_row_count):
        a, column_sums = values[CELL_SIZE * cell_row * pitch :], buffer[cell_row * pitch :]
        b, c, d = a[pitch:], a[2 * pitch :], a[3 * pitch :]
        for x in range(pitch):
            column_sums[x] = (a[x] + b[x]) + (c[x] + d[x])
    for i in range(cell_row_count * pitch // CELL_SIZE):
        out[i] = (buffer[4 * i] + buffer[4 * i + 1]) + (buffer[4 * i + 2] + buffer[4 * i + 3])


@compile_inline
def _sum_window(upper_cells: Array, lower_cells: Array, i: int) -> float:
    return (upper_cells[i] + upper_cells[i + 1]) + (lower_cells[i] + lower_cells[i + 1])


@compile_inline
def _compute_windows(
    cells: Array, component: int, cell_pitch: int, window_count: int, windows: Array
) -> None:
    """Write each window's count, energy and coherence to the rows of `windows`."""
    counts, energies = cells[0], cells[3 * component + 1]
    reals, imaginaries = cells[3 * component + 2], cells[3 * component + 3]
    lower_counts, lower_energies = counts[cell_pitch:], energies[cell_pitch:]
    lower_reals, lower_imaginaries = reals[cell_pitch:], imaginaries[cell_pitch:]
    window_counts, window_energies, coherences = windows[0], windows[1], windows[2]
    for i in range(window_count):
        window_counts[i] = _sum_window(counts, lower_counts, i)
    for i in range(window_count):
        mean_energy = _sum_window(energies, lower_energies, i) / max(
            window_counts[i], np.float32(1)
        )
        window_energies[i] = mean_energy + np.float32(WINDOW_ENERGY_OFFSET)
    for i in range(window_count):
        real = _sum_window(reals, lower_reals, i)
        imaginary = _sum_window(imaginaries, lower_imaginaries, i)
        energy_sum = window_energies[i] * max(window_counts[i], np.float32(1))
        coherences[i] = np.sqrt(real * real + imaginary * imaginary) / energy_sum


@compile_reduction
def _compute_moments(values: Array, weights: Array) -> tuple[float, float]:
    """Return the weighted mean and standard deviation of `values`."""
    weight_sum = value_sum = square_sum = 0.0
    for i in range(len(weights)):
        weight, value = np.float64(weights[i]), np.float64(values[i])
        weight_sum += weight
        value_sum += weight * value
        square_sum += weight * value * value
    mean = value_sum / weight_sum
    return mean, math.sqrt(max(0.0, square_sum / weight_sum - mean * mean))


@compile_inline
def _summarize_windows(windows: Array, window_count: int, out: Array) -> None:
    counts, energies, coherences = windows[0, :window_count], windows[1], windows[2]
    out[0], out[1] = _compute_moments(coherences, counts)
    for i in range(window_count):
        coherences[i] *= energies[i]
    out[2] = _compute_moments(coherences, counts)[0] / _compute_moments(energies, counts)[0]
    for i in range(window_count):
        energies[i] = np.log(energies[i])
    out[3] = _compute_moments(energies, counts)[1]


@compile_inline
def _summarize_harmonics(sums: Array, out: Array) -> None:
    for weight_index in range(2):
        weight_sum = sums[5 * weight_index]
        for order_index in range(2):
            index = 5 * weight_index + 1 + 2 * order_index
            magnitude = math.sqrt(sums[index] ** 2 + sums[index + 1] ** 2) / weight_sum
            out[4 + 2 * weight_index + order_index] = math.sqrt(magnitude + HARMONIC_OFFSET)
    for index in range(4):
        out[8 + index] = sums[1 + index] / sums[0]
