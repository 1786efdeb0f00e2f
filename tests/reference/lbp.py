"""Local binary patterns in exact rational arithmetic, from their definition."""

import math
from fractions import Fraction

import numpy as np


def compute_codes(image, valid, points, radius, method):
    """Return the code of each pixel, or -1 if its neighborhood is incomplete."""
    codes = np.full(image.shape, -1)
    point_taps = [list_taps(2 * math.pi * point / points, radius) for point in range(points)]
    valid_indices = set(map(tuple, np.argwhere(valid).tolist()))
    for row, column in valid_indices:
        if all((row + y, column + x) in valid_indices for taps in point_taps for y, x, _ in taps):
            values = [
                sum(weight * int(image[row + y, column + x]) for y, x, weight in taps)
                for taps in point_taps
            ]
            bits = [int(value >= int(image[row, column])) for value in values]
            codes[row, column] = encode_bits(bits, method)
    return codes


def list_taps(angle, radius):
    y, x = (Fraction(f"{radius * value:.5f}") for value in (-math.sin(angle), math.cos(angle)))
    return [
        (row, column, (1 - abs(y - row)) * (1 - abs(x - column)))
        for row in {math.floor(y), math.ceil(y)}
        for column in {math.floor(x), math.ceil(x)}
    ]


def encode_bits(bits, method):
    points, set_count = len(bits), sum(bits)
    rotations = [bits[shift:] + bits[:shift] for shift in range(points)]
    numbers = [sum(bit << index for index, bit in enumerate(rotation)) for rotation in rotations]
    is_uniform = sum(bits[index] != bits[index - 1] for index in range(points)) <= 2
    if method in ("default", "ror"):
        return numbers[0] if method == "default" else min(numbers)
    if method == "uniform":
        return set_count if is_uniform else points + 1
    if not is_uniform:
        return points * (points - 1) + 2
    shift = numbers.index(min(numbers))
    return 1 + (set_count - 1) * points + -shift % points if set_count else 0
