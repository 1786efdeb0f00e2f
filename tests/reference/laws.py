"""Reference implementation of Laws' features. Level -1 marks an invalid pixel."""

import numpy as np

from .edges import compute_statistics

VECTORS = {
    3: [(1, 2, 1), (-1, 0, 1), (-1, 2, -1)],
    5: [
        (1, 4, 6, 4, 1),
        (-1, -2, 0, 2, 1),
        (-1, 0, 2, 0, -1),
        (-1, 2, 0, -2, 1),
        (1, -4, 6, -4, 1),
    ],
}


def compute_features(levels, size):
    """Return one row per mask: the response's mean, std, skewness, kurtosis and mean_abs."""
    corners = np.ndindex(*(max(0, side - size + 1) for side in levels.shape))
    windows = [levels[row : row + size, column : column + size] for row, column in corners]
    windows = np.array([window for window in windows if window.min() >= 0]).reshape(-1, size, size)
    feature_rows = []
    for vertical_vector in VECTORS[size]:
        for horizontal_vector in VECTORS[size]:
            responses = (windows * np.outer(vertical_vector, horizontal_vector)).sum(axis=(1, 2))
            feature_rows.append(
                [*compute_statistics(responses), compute_statistics(abs(responses))[0]]
            )
    return np.array(feature_rows)
