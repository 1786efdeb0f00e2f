"""Reference quantization and local normalization. Level -1 marks an invalid pixel."""

import math
from bisect import bisect_left, bisect_right
from fractions import Fraction

import numpy as np


def _quantize_valid_pixels(image, valid_mask, compute_level):
    levels = np.full(image.shape, -1)
    for position in zip(*np.nonzero(valid_mask), strict=True):
        levels[position] = compute_level(image[position].item())
    return levels


def quantize_uniform(image, valid_mask, level_count, low, high):
    def compute_level(value):
        if high == low:
            return 0
        number_type = float if image.dtype.kind == "f" else Fraction
        scaled = (
            (number_type(value) - number_type(low))
            * level_count
            / (number_type(high) - number_type(low))
        )
        return math.floor(min(max(scaled, 0), level_count - 1))

    return _quantize_valid_pixels(image, valid_mask, compute_level)


def compute_auto_range(image, valid_mask):
    values = sorted(image[valid_mask].tolist())
    low, high = values[len(values) // 1000], values[-1 - len(values) // 1000]
    if low == high:
        low, high = values[0], values[-1]
    return low, high + (image.dtype.kind != "f")


def quantize_by_image_range(image, valid_mask, level_count):
    values = image[valid_mask].tolist() or [0]
    return quantize_uniform(
        image, valid_mask, level_count, min(values), max(values) + (image.dtype.kind != "f")
    )


def quantize_by_quantiles(image, valid_mask, level_count):
    values = sorted(image[valid_mask].tolist())
    thresholds = [
        values[math.ceil(Fraction(i * len(values), level_count)) - 1] for i in range(1, level_count)
    ]
    return _quantize_valid_pixels(
        image, valid_mask, lambda value: sum(threshold < value for threshold in thresholds)
    )


def equalize_histogram(image, valid_mask, level_count):
    values = sorted(image[valid_mask].tolist())

    def compute_level(value):
        smaller_count = bisect_left(values, value)
        equal_count = bisect_right(values, value) - smaller_count
        return level_count * (2 * smaller_count + equal_count) // (2 * len(values))

    return _quantize_valid_pixels(image, valid_mask, compute_level)


def normalize_locally(image, valid_mask, window):
    def compute_window_means(values):
        means, radius = np.full(image.shape, np.nan), window // 2
        for row, column in zip(*np.nonzero(valid_mask), strict=True):
            window_slices = np.s_[
                max(0, row - radius) : row + radius + 1,
                max(0, column - radius) : column + radius + 1,
            ]
            window_values = values[window_slices][valid_mask[window_slices]]
            means[row, column] = sum(map(Fraction, window_values.tolist())) / len(window_values)
        return means

    difference = image - compute_window_means(image.astype(float))
    std = np.sqrt(compute_window_means(difference**2))
    return np.where(std == 0, 0, difference / np.where(std == 0, 1, std))
