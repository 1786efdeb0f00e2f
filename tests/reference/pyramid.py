"""Reference implementation of region covariance and structure tensor features, in float64.

`levels` is (channels, rows, columns), and level -1 marks an invalid pixel.
"""

from collections import defaultdict

import numpy as np

BINOMIAL_WEIGHTS = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1])


def list_channel_groups(channel_count):
    if channel_count <= 3:
        return [list(range(channel_count))]
    groups = [[start, start + 1, start + 2] for start in range(0, channel_count - 2, 3)]
    return groups + ([list(range(channel_count))[-3:]] if channel_count % 3 else [])


def compute_components(levels):
    """Return the components of one group within its bounding box, with NaN at invalid pixels."""
    is_valid = (levels >= 0).all(axis=0)
    components = np.where(is_valid, [levels.mean(axis=0), *(levels[:-1] - levels[1:])], np.nan)
    if not is_valid.any():
        return components
    rows, columns = np.nonzero(is_valid)
    return components[:, rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]


def downsample_image(image):
    padded, result = np.pad(image, 2, constant_values=np.nan), image[::2, ::2].copy()
    for y, x in np.argwhere(~np.isnan(result)):
        block = padded[2 * y : 2 * y + 5, 2 * x : 2 * x + 5]
        is_valid = ~np.isnan(block)
        result[y, x] = np.average(block[is_valid], weights=BINOMIAL_WEIGHTS[is_valid])
    return result


def iterate_pyramid_levels(levels, pyramid_levels):
    """Yield the components of each pyramid level of each channel group."""
    for group in list_channel_groups(len(levels)):
        components = compute_components(levels[group].astype(float))
        for _ in range(pyramid_levels):
            yield components
            components = [downsample_image(component) for component in components]


def list_neighborhoods(image):
    """Return the (count, 2) top left positions and the (9, count) pixels of the neighborhoods."""
    positions = [
        (y, x)
        for y, x in np.ndindex(*(max(0, side - 2) for side in image.shape))
        if not np.isnan(image[y : y + 3, x : x + 3]).any()
    ]
    pixels = np.array([image[y : y + 3, x : x + 3] for y, x in positions])
    return np.array(positions), pixels.reshape(-1, 9).T


def compute_gradients(pixels):
    nw, n, ne, w, _, e, sw, s, se = pixels
    gx = (3 * (ne - nw + se - sw) + 10 * (e - w)) / 32
    gy = (3 * (nw - sw + ne - se) + 10 * (n - s)) / 32
    return gx + 1j * gy


def compute_responses(image):
    pixels = list_neighborhoods(image)[1]
    nw, n, ne, w, center, e, sw, s, se = pixels
    laplacian = n + s + e + w - 4 * center
    return [
        center,
        (abs(compute_gradients(pixels)) ** 2 + 1e-4) ** 0.25,
        laplacian / np.sqrt(abs(laplacian) + 0.1),
        ((e + w - n - s) ** 2 + (nw + se - ne - sw) ** 2 / 4 + 1e-4) ** 0.25,
        np.sqrt(abs(laplacian) + 0.1),
    ]


def compute_level_covariance(components):
    responses = np.concatenate([compute_responses(component) for component in components])
    response_count, neighborhood_count = responses.shape
    rows, columns = np.tril_indices(response_count)
    if not neighborhood_count:
        return np.full(2 * len(components) + response_count + len(rows) - 1, np.nan)
    covariance = np.cov(responses, bias=True)
    deviations = np.sqrt(np.diag(covariance) + 1e-3)
    correlation = 0.99 * covariance / np.outer(deviations, deviations)
    np.fill_diagonal(correlation, 1)
    factor = np.linalg.cholesky(correlation)
    np.fill_diagonal(factor, np.log(np.diag(factor)))
    means = responses.mean(axis=1).reshape(-1, 5)[:, [1, 3]].ravel()
    return np.concatenate([np.log(means + 0.1), np.log(deviations), factor[rows, columns][1:]])


def compute_weighted_std(values, weights):
    return np.sqrt(np.average((values - np.average(values, weights=weights)) ** 2, weights=weights))


def compute_component_tensor(image):
    positions, pixels = list_neighborhoods(image)
    if not len(positions):
        return np.full(12, np.nan)
    squares = compute_gradients(pixels) ** 2
    energies = abs(squares) + 1e-4
    indices_by_window = defaultdict(list)
    for index, (cell_row, cell_column) in enumerate(positions // 4):
        for row_shift, column_shift in np.ndindex(2, 2):
            indices_by_window[cell_row - row_shift, cell_column - column_shift].append(index)
    windows = list(indices_by_window.values())
    counts = np.array([len(window) for window in windows])
    window_energies = np.array([energies[window].mean() + 0.01 for window in windows])
    coherences = np.array([abs(squares[window].mean()) for window in windows]) / window_energies
    harmonics = np.array(
        [
            np.average((squares / energies) ** power, weights=weights)
            for weights in (np.sqrt(energies), energies)
            for power in (1, 2)
        ]
    )
    return [
        np.average(coherences, weights=counts),
        compute_weighted_std(coherences, counts),
        np.average(coherences, weights=counts * window_energies),
        compute_weighted_std(np.log(window_energies), counts),
        *np.sqrt(abs(harmonics) + 1e-4),
        *(harmonics[0].real, harmonics[0].imag, harmonics[1].real, harmonics[1].imag),
    ]


def compute_covariance_features(levels, pyramid_levels=3):
    pyramid = iterate_pyramid_levels(levels, pyramid_levels)
    return np.concatenate([compute_level_covariance(components) for components in pyramid])


def compute_tensor_features(levels, pyramid_levels=3):
    pyramid = iterate_pyramid_levels(levels, pyramid_levels)
    return np.concatenate(
        [compute_component_tensor(image) for components in pyramid for image in components]
    )
