"""Region covariance features.

The responses of a block of neighborhoods stay in the L1 cache. They are centered on the block's
means and multiplied in float32, and the blocks are merged in float64.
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
    mark_neighborhoods,
)
from gputex.backends.protocols.pyramid_config import (
    CORRELATION_SCALE,
    ENERGY_OFFSET,
    LAPLACIAN_OFFSET,
    MEAN_OFFSET,
    MEAN_RESPONSE_INDICES,
    RESPONSE_COUNT,
    VARIANCE_OFFSET,
    ChannelLayout,
    count_covariance_features,
)

_BLOCK_SIZE = 480
_VECTOR_SIZE = 32  # blocks are padded to a multiple, so that no loop has a scalar remainder


def compute_covariance_features(
    planes: QuantizedPlanes, layout: ChannelLayout, pyramid_levels: int
) -> Array:
    source = create_group_source(planes, layout)
    level_shape = (pyramid_levels, count_covariance_features(layout.group_size))
    out = np.full((len(source.first_planes), *level_shape), np.nan, np.float32)
    # Products are computed in 3 x 3 blocks; the responses that complete the last block remain 0.
    padded_count = math.ceil(RESPONSE_COUNT * layout.group_size / 3) * 3
    buffer = np.zeros((padded_count + 1) * _BLOCK_SIZE + _VECTOR_SIZE, np.float32)
    aligned_buffer = buffer[-buffer.ctypes.data // 4 % _VECTOR_SIZE :]
    _compute_groups(source, allocate_pyramid(source, pyramid_levels), aligned_buffer, out)
    return out.reshape(-1, len(layout.group_starts), *level_shape)


@compile_kernel
def _compute_groups(source: GroupSource, pyramid: Pyramid, buffer: Array, out: Array) -> None:
    response_count = RESPONSE_COUNT * source.group_size
    weights, responses = buffer[:_BLOCK_SIZE], buffer[_BLOCK_SIZE:]
    padded_count = len(responses) // _BLOCK_SIZE
    sums, block_means = np.empty(response_count), np.empty(response_count)
    products = np.empty((padded_count, padded_count))
    for group_index in range(len(out)):
        build_pyramid(source, group_index, pyramid)
        for level in range(out.shape[1]):
            sums[:], products[:] = 0, 0
            count = _accumulate_level(
                pyramid, level, weights, responses, block_means, sums, products
            )
            if count:
                _encode_covariance(sums, products, count, out[group_index, level])


@compile_inline
def _accumulate_level(
    pyramid: Pyramid,
    level: int,
    weights: Array,
    responses: Array,
    block_means: Array,
    sums: Array,
    products: Array,
) -> int:
    """Add to `sums` and the lower triangle of `products`; return the number of neighborhoods."""
    planes, pitch, count = pyramid.planes, pyramid.pitches[level], 0
    stop = pyramid.starts[level] + (pyramid.heights[level] - 2) * pitch
    for start in range(pyramid.starts[level], stop, _BLOCK_SIZE):
        length = min(_BLOCK_SIZE, stop - start)
        block_count = mark_neighborhoods(planes[0, start:], pitch, weights[:length])
        if not block_count:
            continue
        count += block_count
        padded_length = (length + _VECTOR_SIZE - 1) // _VECTOR_SIZE * _VECTOR_SIZE
        for i in range(length, padded_length):
            weights[i] = 0
        for component in range(len(planes) - 1):
            component_responses = responses[component * RESPONSE_COUNT * _BLOCK_SIZE :]
            _compute_responses(planes[1 + component, start:], pitch, length, component_responses)
        for row in range(len(sums)):
            block_means[row] = _center_response(
                responses[row * _BLOCK_SIZE :], weights[:padded_length], block_count
            )
            sums[row] += block_count * block_means[row]
            for column in range(row + 1):
                products[row, column] += block_count * block_means[row] * block_means[column]
        for row in range(0, len(products), 3):
            for column in range(0, row + 1, 3):
                _accumulate_products(responses, row, column, padded_length, products)
    return count


@compile_reduction
def _compute_responses(pixels: Array, pitch: int, length: int, out: Array) -> None:
    top, middle, bottom = pixels, pixels[pitch:], pixels[2 * pitch :]
    energy_offset = np.float32(ENERGY_OFFSET)
    for i in range(length):
        gx, gy = compute_gradient(top, middle, bottom, i)
        center = middle[i + 1]
        horizontal, vertical = middle[i] + middle[i + 2], top[i + 1] + bottom[i + 1]
        laplacian, axial = horizontal + vertical - np.float32(4) * center, horizontal - vertical
        diagonal = np.float32(0.5) * (top[i] + bottom[i + 2] - top[i + 2] - bottom[i])
        root = np.sqrt(abs(laplacian) + np.float32(LAPLACIAN_OFFSET))
        out[i] = center
        out[i + _BLOCK_SIZE] = np.sqrt(np.sqrt(gx * gx + gy * gy + energy_offset))
        out[i + 2 * _BLOCK_SIZE] = laplacian / root
        out[i + 3 * _BLOCK_SIZE] = np.sqrt(
            np.sqrt(axial * axial + diagonal * diagonal + energy_offset)
        )
        out[i + 4 * _BLOCK_SIZE] = root


@compile_reduction
def _center_response(values: Array, weights: Array, count: int) -> float:
    """Subtract the mean from `values`, zero those of weight 0, and return the mean."""
    total = np.float32(0)
    for i in range(len(weights)):
        total += values[i] * weights[i]
    mean = total / np.float32(count)
    for i in range(len(weights)):
        values[i] = (values[i] - mean) * weights[i]
    return mean


@compile_reduction
def _accumulate_products(
    responses: Array, row: int, column: int, length: int, products: Array
) -> None:
    """Add to the 3 x 3 block of `products` at (`row`, `column`), whose sums fit in registers."""
    a, b = responses[row * _BLOCK_SIZE :], responses[column * _BLOCK_SIZE :]
    s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = np.float32(0)
    for i in range(length):
        a0, a1, a2 = a[i], a[i + _BLOCK_SIZE], a[i + 2 * _BLOCK_SIZE]
        b0, b1, b2 = b[i], b[i + _BLOCK_SIZE], b[i + 2 * _BLOCK_SIZE]
        s00, s01, s02 = s00 + a0 * b0, s01 + a0 * b1, s02 + a0 * b2
        s10, s11, s12 = s10 + a1 * b0, s11 + a1 * b1, s12 + a1 * b2
        s20, s21, s22 = s20 + a2 * b0, s21 + a2 * b1, s22 + a2 * b2
    totals = (s00, s01, s02, s10, s11, s12, s20, s21, s22)
    for index in range(9):
        products[row + index // 3, column + index % 3] += totals[index]


@compile_inline
def _encode_covariance(sums: Array, matrix: Array, count: int, out: Array) -> None:
    """Write the features to `out`. `sums` and `matrix`, the sums of products, are overwritten."""
    response_count, index = len(sums), 0
    for row in range(response_count):
        sums[row] /= count
        if row % RESPONSE_COUNT in MEAN_RESPONSE_INDICES:
            out[index] = math.log(sums[row] + MEAN_OFFSET)
            index += 1
        for column in range(row + 1):
            matrix[row, column] = matrix[row, column] / count - sums[row] * sums[column]
    deviations = sums
    for row in range(response_count):
        deviations[row] = math.sqrt(matrix[row, row] + VARIANCE_OFFSET)
        out[index + row] = math.log(deviations[row])
    index += response_count
    matrix[0, 0] = 1
    for row in range(1, response_count):
        remainder = 1.0
        for column in range(row):
            value = CORRELATION_SCALE * matrix[row, column] / (deviations[row] * deviations[column])
            for k in range(column):
                value -= matrix[row, k] * matrix[column, k]
            matrix[row, column] = out[index + column] = value = value / matrix[column, column]
            remainder -= value * value
        matrix[row, row], out[index + row] = math.sqrt(remainder), math.log(remainder) / 2
        index += row + 1
