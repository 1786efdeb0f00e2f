"""Reference implementation of Kjell & Dyer's method, with loops over pixels and labels."""

import math
from fractions import Fraction
from itertools import product

import numpy as np
from scipy import ndimage

from .levels import equalize_histogram

# Neighbor offsets, counterclockwise from east.
NEIGHBOR_OFFSETS = [(0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1)]
E, NE, N, NW, W, SW, S, SE = NEIGHBOR_OFFSETS
GAP_PATTERNS = [{E, W}, {N, S}, {NE, SW}, {NW, SE}, {N, SE}, {N, SW}, {W, NE}, {W, SE}]
GROWTH_OFFSETS = {
    4: [E, N, W, S],
    8: NEIGHBOR_OFFSETS,
    "horizontal": [E, W],
    "vertical": [N, S],
    "diagonal": [NW, SE],
    "antidiagonal": [NE, SW],
}
MASK_0 = np.array([[0] * 5, [1] * 5, [2] * 5, [1] * 5, [0] * 5])
MASK_45 = np.array(
    [[0, 0, 0, 1, 2], [0, 0, 1, 2, 1], [0, 1, 2, 1, 0], [1, 2, 1, 0, 0], [2, 1, 0, 0, 0]]
)


def equalize_smoothed(image):
    sums = ndimage.correlate(image.astype(int), [[1, 1, 1], [1, 8, 1], [1, 1, 1]], mode="nearest")
    return equalize_histogram(sums, np.ones(image.shape, bool), 64)


def apply_compass_templates(levels):
    """Return the gradient magnitude and orientation of each pixel."""
    responses = []
    for k in range(8):
        template = np.zeros((3, 3), int)
        for (row_offset, column_offset), weight in zip(
            NEIGHBOR_OFFSETS, np.roll([0, 1, 2, 1, 0, -1, -2, -1], k), strict=True
        ):
            template[1 + row_offset, 1 + column_offset] = weight
        responses.append(ndimage.correlate(levels, template, mode="nearest"))
    return np.max(responses, axis=0), np.argmax(responses, axis=0)


def smooth_gradients(levels, smoothing):
    magnitude, orientation = apply_compass_templates(levels)
    maps = []
    for k in range(8):
        mask = np.rot90(MASK_45 if k % 2 else MASK_0, k // 2)
        mask = mask // 2 if smoothing == "1x5" else mask
        oriented_magnitude = magnitude * (orientation == k)
        maps.append(
            ndimage.correlate(oriented_magnitude, mask, mode="constant") // (4 * mask.sum())
        )
    return np.array(maps)


def apply_5x2_templates(levels):
    template = np.array([[0] * 5, [0] * 5, [1] * 5, [-1] * 5, [0] * 5])
    rotated_templates = [np.rot90(template, k) for k in range(4)]
    return np.array(
        [
            ndimage.correlate(levels, rotated, mode="nearest").clip(0)
            for rotated in rotated_templates
        ]
    )


def thin_edges(plane, axis_index, scan_lines):
    scan_step = [(1, 0), (1, 1), (0, 1), (1, -1)][axis_index]
    edge_step = [(0, 1), (-1, 1), (1, 0), (1, 1)][axis_index]
    values = {position: int(value) for position, value in np.ndenumerate(plane) if value}
    edge_pixels = set()
    for start in values:
        if _shift_position(start, scan_step, -1) in values or (axis_index % 2 and sum(start) % 2):
            continue
        weights = []
        while (position := _shift_position(start, scan_step, len(weights))) in values:
            scan_line_offsets = (-1, 0, 1) if scan_lines == 3 else (0,)
            weights.append(
                sum(
                    values.get(_shift_position(position, edge_step, line_offset), 0)
                    for line_offset in scan_line_offsets
                )
            )
        centroid = Fraction(
            sum(distance * weight for distance, weight in enumerate(weights)), sum(weights)
        )
        edge_pixels.add(_shift_position(start, scan_step, math.floor(centroid + Fraction(1, 2))))
    return edge_pixels


def fill_gaps(pixels, shape):
    def find_neighbor_offsets(position, candidates):
        return {
            offset for offset in NEIGHBOR_OFFSETS if _shift_position(position, offset) in candidates
        }

    endpoints = {
        position for position in pixels if len(find_neighbor_offsets(position, pixels)) < 2
    }
    background = set(product(*map(range, shape))) - pixels
    gaps = {
        position
        for position in background
        if find_neighbor_offsets(position, pixels) in GAP_PATTERNS
        and find_neighbor_offsets(position, endpoints) == find_neighbor_offsets(position, pixels)
    }
    tentative_pixels = pixels | gaps
    branch_points = {
        position
        for position in tentative_pixels
        if len(find_neighbor_offsets(position, tentative_pixels)) > 2
    }
    filled_pixels = pixels | {
        gap
        for gap in gaps
        if gap not in branch_points and not find_neighbor_offsets(gap, branch_points)
    }
    return {
        position for position in filled_pixels if find_neighbor_offsets(position, filled_pixels)
    }


def detect_edges(image, method="standard", smoothing="3x5", scan_lines=3):
    """Return edge maps: bool, (orientation_count, row_count, column_count)."""
    levels = equalize_smoothed(image)
    maps = (
        smooth_gradients(levels, smoothing) if method == "standard" else apply_5x2_templates(levels)
    )
    planes = np.zeros(maps.shape, bool)
    for k, plane in enumerate(maps):
        thinned_pixels = thin_edges(plane, k * 8 // len(maps) % 4, scan_lines)
        for position in fill_gaps(thinned_pixels, image.shape):
            planes[k][position] = True
    return planes


def label_segments(planes):
    """Return labels, numbered from 1 across all `planes`, and each label's orientation."""
    labels, orientations = np.zeros(planes.shape, int), []
    for k, plane in enumerate(planes):
        plane_labels, label_count = ndimage.label(plane, np.ones((3, 3)))
        labels[k] = np.where(plane, plane_labels + len(orientations), 0)
        orientations += [k] * label_count
    return labels, np.array(orientations, int)


def grow_labels(planes, neighbors):
    """Propagate each pixel's label set to its `neighbors`, one step per generation.

    Return a (label, orientation) table of the first generation in which the label is in the same
    set as another label of that orientation, and each label's orientation.
    """
    labels, orientations = label_segments(planes)
    label_sets = {
        position: frozenset(labels[(slice(None), *position)].tolist()) - {0}
        for position in np.ndindex(planes.shape[1:])
    }
    labels_by_orientation = [
        frozenset((np.flatnonzero(orientations == k) + 1).tolist()) for k in range(len(planes))
    ]
    distances = np.full((len(orientations), len(planes)), np.nan)
    for generation in range(1, sum(planes.shape[1:])):
        grown_sets = {
            position: label_set.union(
                *(
                    label_sets.get(_shift_position(position, offset), ())
                    for offset in GROWTH_OFFSETS[neighbors]
                )
            )
            for position, label_set in label_sets.items()
        }
        for merged_set in set(grown_sets.values()):
            for k, oriented_labels in enumerate(labels_by_orientation):
                present_labels = merged_set & oriented_labels
                label_indices = [
                    segment_label - 1
                    for segment_label in merged_set
                    if len(present_labels) > (segment_label in present_labels)
                ]
                distances[label_indices, k] = np.fmin(distances[label_indices, k], generation)
        if grown_sets == label_sets or not np.isnan(distances).any():
            break
        label_sets = grown_sets
    return distances, orientations


def get_growth_offsets(neighbors, orientation, orientation_count):
    """Return the steps of a segment. Normal steps are 90 degrees from the edge's direction."""
    if neighbors != "normal":
        return GROWTH_OFFSETS[neighbors]
    direction_index = orientation * 8 // orientation_count
    return [NEIGHBOR_OFFSETS[(direction_index + rotation) % 8] for rotation in (2, 6)]


def compute_arrival_times(planes, neighbors):
    """Return each segment's (rows, columns) number of growth steps, and the orientations."""
    labels, orientations = label_segments(planes)
    times = np.full((len(orientations), *planes.shape[1:]), np.inf)
    rows, columns = np.indices(planes.shape[1:])
    for index, k in enumerate(orientations):
        frontier = set(map(tuple, np.argwhere(labels[k] == index + 1).tolist()))
        if neighbors == "euclidean":
            squares = [(rows - row) ** 2 + (columns - column) ** 2 for row, column in frontier]
            times[index] = np.sqrt(np.min(squares, axis=0))
            continue
        offsets, step_count = get_growth_offsets(neighbors, k, len(planes)), 0
        unvisited = set(np.ndindex(planes.shape[1:]))
        while frontier:
            times[index][tuple(zip(*frontier, strict=True))] = step_count
            unvisited -= frontier
            frontier = unvisited & {
                _shift_position(position, offset) for position in frontier for offset in offsets
            }
            step_count += 1
    return times, orientations


def compute_contact_generations(planes, neighbors):
    """Return the same table as `grow_labels`, from the arrival times, for any `neighbors`."""
    times, orientations = compute_arrival_times(planes, neighbors)
    generations = np.full((len(times), len(planes)), np.inf)
    for index, j in np.ndindex(generations.shape):
        is_target = (orientations == j) & (np.arange(len(times)) != index)
        target_times = times[is_target].min(axis=0, initial=np.inf)
        if neighbors == "euclidean":
            generations[index, j] = target_times[times[index] == 0].min() / 2
        else:
            generations[index, j] = np.maximum(times[index], target_times).min()
    return np.where(np.isinf(generations), np.nan, np.maximum(1, generations)), orientations


def compute_cooccurrence(planes, neighbors, generations):
    """Return the fraction of pixels that two segments cover, by generation and orientation pair."""
    times, orientations = compute_arrival_times(planes, neighbors)
    fractions = []
    for generation in generations:
        counts = [(times[orientations == k] <= generation).sum(axis=0) for k in range(len(planes))]
        fractions += [
            np.mean(counts[k] >= 2 if j == k else (counts[k] >= 1) & (counts[j] >= 1))
            for k in range(len(planes))
            for j in range(k, len(planes))
        ]
    return np.array(fractions)


def compute_statistics(values):
    """Return the mean, standard deviation, skewness and kurtosis of `values`, ignoring NaN."""
    values = np.asarray(values, float)
    values = values[~np.isnan(values)]
    if not len(values):
        return [np.nan] * 4
    if values.min() == values.max():
        return [values.mean(), 0, 0, 0]
    z_scores = (values - values.mean()) / values.std()
    return [values.mean(), values.std(), (z_scores**3).mean(), (z_scores**4).mean()]


def _shift_position(position, step, step_count=1):
    return position[0] + step_count * step[0], position[1] + step_count * step[1]
