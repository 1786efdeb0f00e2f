"""Reference implementation of the quantile features of a plane. Level -1 marks an invalid pixel."""

import math

import numpy as np

PROBABILITIES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)


def compute_features(levels, probabilities=PROBABILITIES):
    values = np.sort(levels[levels >= 0])
    if not len(values):
        return np.full(2 * len(probabilities) - 1, np.nan)
    quantiles = []
    for probability in probabilities:
        rank = probability * len(values)
        level = values[math.ceil(rank) - 1]
        quantiles.append(level - 0.5 + (rank - (values < level).sum()) / (values == level).sum())
    return np.concatenate([quantiles, np.log(np.diff(quantiles) + 0.1)])
