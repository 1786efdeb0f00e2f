"""Reference co-occurrence features, in float64. Level -1 marks an invalid pixel."""

import numpy as np

DIRECTIONS = [(0, 1), (-1, 1), (-1, 0), (-1, -1)]


def compute_matrix(image, level_count, offset):
    counts = np.zeros((level_count, level_count), np.int64)
    pixels, (row_count, column_count) = image.tolist(), image.shape
    for row in range(max(0, -offset[0]), min(row_count, row_count - offset[0])):
        for column in range(max(0, -offset[1]), min(column_count, column_count - offset[1])):
            a, b = pixels[row][column], pixels[row + offset[0]][column + offset[1]]
            if a >= 0 and b >= 0:
                counts[a, b] += 1
    return counts


def compute_histograms(counts):
    level_count = len(counts)
    a, b = np.indices(counts.shape)
    bins = (a + b, a - b + level_count - 1)
    return [np.bincount(index.ravel(), counts.ravel(), 2 * level_count - 1) for index in bins]


def compute_entropy(probabilities):
    probabilities = probabilities[probabilities > 0]
    return -(probabilities * np.log2(probabilities)).sum()


def compute_interdependence(counts):
    """Return the divergence (Unser's eq. 19) of `counts` from the normalized product of eq. 17."""
    joint = counts / counts.sum()
    sums, differences = compute_histograms(joint)
    a, b = np.indices(counts.shape)
    product = sums[a + b] * differences[a - b + len(counts) - 1]
    is_nonzero = joint > 0
    return (
        joint[is_nonzero] * np.log2(joint[is_nonzero] / (product / product.sum())[is_nonzero])
    ).sum()


def compute_features(counts):
    """Return a dict of features by name, which is empty if `counts` contains no pairs."""
    if not counts.any():
        return {}
    level_count = len(counts)
    p = (counts + counts.T) / (2 * counts.sum())
    a, b = np.indices(p.shape)
    s, d = a + b, a - b

    def compute_expectation(values):
        return (values * (counts + counts.T)).sum() / (2 * counts.sum())

    mean, marginal = compute_expectation(a), p.sum(axis=1)
    variance = compute_expectation((a - mean) ** 2)
    covariance = compute_expectation((a - mean) * (b - mean))
    second_moment, third_moment, fourth_moment = (
        compute_expectation((s - 2 * mean) ** power) for power in (2, 3, 4)
    )
    sums, differences = (histogram / counts.sum() for histogram in compute_histograms(counts))
    is_present = marginal > 0
    is_constant = is_present.sum() == 1
    scaled_matrix = p[is_present][:, is_present] / np.sqrt(
        np.outer(marginal[is_present], marginal[is_present])
    )
    mutual_information = max(2 * compute_entropy(marginal) - compute_entropy(p), 0)
    return {
        "mean": mean,
        "variance": variance,
        "covariance": covariance,
        "correlation": 1 if is_constant else covariance / variance,
        "contrast": compute_expectation(d**2),
        "dissimilarity": compute_expectation(abs(d)),
        "homogeneity": compute_expectation(1 / (1 + d**2)),
        "cluster_shade": third_moment,
        "cluster_prominence": fourth_moment,
        "sum_skewness": third_moment / second_moment**1.5 if second_moment else 0,
        "sum_kurtosis": fourth_moment / second_moment**2 if second_moment else 0,
        "sum_average": compute_expectation(s),
        "sum_variance": second_moment,
        "sum_entropy": compute_entropy(sums),
        "difference_variance": compute_expectation((abs(d) - compute_expectation(abs(d))) ** 2),
        "difference_entropy": compute_entropy(np.bincount(abs(d).ravel(), p.ravel())),
        "autocorrelation": compute_expectation(a * b),
        "inverse_difference": compute_expectation(1 / (1 + abs(d))),
        "inverse_variance": compute_expectation((d != 0) / np.maximum(d**2, 1)),
        "idn": compute_expectation(1 / (1 + abs(d) / level_count)),
        "idmn": compute_expectation(1 / (1 + (d / level_count) ** 2)),
        "sdh_asm": (sums**2).sum() * (differences**2).sum(),
        "sdh_entropy": compute_entropy(sums) + compute_entropy(differences),
        "asm": (p**2).sum(),
        "energy": np.sqrt((p**2).sum()),
        "entropy": compute_entropy(p),
        "max_probability": p.max(),
        "imc1": 0 if is_constant else -mutual_information / compute_entropy(marginal),
        "imc2": np.sqrt(1 - np.exp(-2 * mutual_information)),
        "mcc": 1 if is_constant else np.linalg.svd(scaled_matrix, compute_uv=False)[1],
    }


def compute_feature_row(image, level_count, offset_groups, names, directions):
    """Return the expected feature values for `offset_groups`, and their absolute tolerances."""
    expected, tolerances = [], []
    for offsets in offset_groups:
        matrices = [compute_matrix(image, level_count, offset) for offset in offsets]
        feature_dicts = [
            compute_features(counts)
            for counts in ([sum(matrices)] if directions == "merged" else matrices)
        ]
        for feature_group in (
            [[features] for features in feature_dicts] if directions == "each" else [feature_dicts]
        ):
            for name in names:
                values = [features[name] for features in feature_group if features] or [np.nan]
                # The terms of the third moment cancel, so its tolerance scales with std ** 3.
                magnitudes = [
                    features["sum_variance"] ** 1.5
                    for features in feature_group
                    if features and name == "cluster_shade"
                ]
                expected.append(np.ptp(values) if directions == "range" else np.mean(values))
                tolerances.append(1e-4 * max(1, *np.abs(values), *magnitudes))
    return np.array(expected), np.array(tolerances)
