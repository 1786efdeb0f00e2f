"""Reference implementations of the papers' decision rules."""

from itertools import combinations

import numpy as np


def _compute_bin_indices(image, level_count, offset, histograms):
    """Return (bin index of every pair, bin count) for each histogram that `histograms` selects."""
    rows, columns = np.indices(image.shape)
    neighbor = rows + offset[0], columns + offset[1]
    is_inside = np.all(
        [
            (coordinates >= 0) & (coordinates < size)
            for coordinates, size in zip(neighbor, image.shape, strict=True)
        ],
        axis=0,
    )
    a, b = image[is_inside], image[neighbor[0][is_inside], neighbor[1][is_inside]]
    sums, differences = (a + b, 2 * level_count - 1), (a - b + level_count - 1, 2 * level_count - 1)
    return {
        "both": [sums, differences],
        "sum": [sums],
        "difference": [differences],
        "cooccurrence": [(a * level_count + b, level_count**2)],
    }[histograms]


def compute_lookup_costs(training_tiles, labels, tiles, level_count, offsets, histograms):
    """Return the sum of -log P over all pairs, per tile and class (Unser's eq. 36)."""
    costs = np.zeros((len(tiles), len(set(labels))))
    for class_index, label in enumerate(sorted(set(labels))):
        for offset in offsets:
            training_bins = [
                _compute_bin_indices(tile, level_count, offset, histograms)
                for tile in training_tiles[labels == label]
            ]
            for histogram_index, (_, bin_count) in enumerate(training_bins[0]):
                bin_indices = [tile_bins[histogram_index][0] for tile_bins in training_bins]
                counts = np.bincount(np.concatenate(bin_indices), minlength=bin_count) + 0.5
                cost_table = -np.log(counts / counts.sum())
                for tile_index, tile in enumerate(tiles):
                    tile_bins = _compute_bin_indices(tile, level_count, offset, histograms)
                    pair_costs = cost_table[tile_bins[histogram_index][0]]
                    costs[tile_index, class_index] += pair_costs.sum()
    return costs


def compute_gaussian_distances(training_table, labels, queries, ridge=0, pooling=0):
    """Return the distance of each query to each class (Unser's eq. 39 to 42)."""
    class_tables = [training_table[labels == label] for label in sorted(set(labels))]
    covariances = [np.cov(class_rows.T, bias=True) for class_rows in class_tables]
    pooled_covariance = np.average(
        covariances, axis=0, weights=[len(class_rows) for class_rows in class_tables]
    )
    distances = []
    for class_rows, class_covariance in zip(class_tables, covariances, strict=True):
        covariance = (
            (1 - pooling) * class_covariance
            + pooling * pooled_covariance
            + ridge * np.eye(len(class_covariance))
        )
        deviations = queries - class_rows.mean(axis=0)
        log_determinant = np.log(np.linalg.det(covariance))
        distances.append(
            np.einsum("ni,ij,nj->n", deviations, np.linalg.inv(covariance), deviations)
            + log_determinant
        )
    return np.transpose(distances)


def count_fisher_votes(training_table, labels, queries):
    class_tables = [training_table[labels == label] for label in sorted(set(labels))]
    votes = np.zeros((len(queries), len(class_tables)))
    for (i, first_table), (j, second_table) in combinations(enumerate(class_tables), 2):
        scatter = sum(
            len(class_rows) * np.cov(class_rows.T, bias=True)
            for class_rows in (first_table, second_table)
        )
        first_mean, second_mean = first_table.mean(axis=0), second_table.mean(axis=0)
        direction = np.linalg.inv(scatter) @ (first_mean - second_mean)
        is_first_class = (queries - (first_mean + second_mean) / 2) @ direction >= 0
        votes[:, i] += is_first_class
        votes[:, j] += ~is_first_class
    return votes


def predict_nearest_label(training_table, labels, query, neighbor_count):
    order = np.argsort(((training_table - query) ** 2).sum(axis=1), kind="stable")
    nearest_labels = labels[order[:neighbor_count]].tolist()
    return max(nearest_labels, key=nearest_labels.count)  # on a tie, max returns the first
