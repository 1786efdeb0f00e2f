"""Measure two conjectures of section 8.2 of Kjell & Dyer (1984).

1. Euclidean growth makes edge separation less sensitive to rotation.
2. Edge separation and edge co-occurrence together discriminate better than either alone.

Usage: python bench/edge_conjectures.py [DIRECTORY]    (default: the sample images)
"""

import sys

import numpy as np
from edge_invariance import create_rotation, crop_center, read_images
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from gputex import EdgeCooccurrence, EdgeSeparation, tile_features
from gputex.cli.console import print_table
from gputex.jobs.sample_images import create_labeled_tiles

ANGLES = (15, 30, 45, 60, 75)
TILE_SIDES = (32, 64)
LINE_PATTERNS = ("horizontal", "vertical", "diagonal", "antidiagonal")
FEATURE_SETS = {
    "Separation": [EdgeSeparation()],
    "Separation, Euclidean": [EdgeSeparation(neighbors="euclidean")],
    "Separation, normal": [EdgeSeparation(neighbors="normal")],
    "Separation, four line patterns": [EdgeSeparation(neighbors=name) for name in LINE_PATTERNS],
    "Co-occurrence": [EdgeCooccurrence()],
    "Separation and co-occurrence": [EdgeSeparation(), EdgeCooccurrence()],
    "The same, horizontal": [
        EdgeSeparation(neighbors="horizontal"),
        EdgeCooccurrence(neighbors="horizontal"),
    ],
}


def compute_half_tables(images, families, tile_side):
    """Return the (features, labels) of the tiles in the upper and in the lower image halves."""
    half_height = images.shape[1] // 2
    halves = (images[:, :half_height], images[:, -half_height:])
    tile_sets = [create_labeled_tiles(half, tile_side, tile_side) for half in halves]
    return [(tile_features(tiles, families).values, labels) for tiles, labels in tile_sets]


def compute_accuracy(training_halves, test_halves):
    """Train on each of `training_halves`, and test on the opposite one of `test_halves`."""
    classifier = make_pipeline(
        SimpleImputer(keep_empty_features=True),
        LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto"),
    )
    splits = zip(training_halves, test_halves[::-1], strict=True)
    return np.mean([classifier.fit(*training).score(*test) for training, test in splits])


def print_rotation_table(images):
    original = np.stack([crop_center(image) for image in images])
    rotated_stacks = [np.stack(list(map(create_rotation(angle), images))) for angle in ANGLES]
    rows = []
    for neighbors in (4, 8, "euclidean"):
        family = EdgeSeparation(neighbors=neighbors, rotation_invariant=True)
        baseline = tile_features(original, family).values
        changes = [
            np.nanmean(abs(tile_features(stack, family).values / baseline - 1))
            for stack in rotated_stacks
        ]
        texture_ratios = (baseline[:, None] / baseline)[~np.eye(len(baseline), dtype=bool)]
        training_halves = compute_half_tables(original, family, 64)
        rotated_accuracies = [
            compute_accuracy(training_halves, compute_half_tables(stack, family, 64))
            for stack in rotated_stacks
        ]
        rows.append(
            [
                str(neighbors),
                *(f"{change:.2%}" for change in (*changes, np.mean(changes))),
                f"{np.nanmean(abs(texture_ratios - 1)):.1%}",
                f"{compute_accuracy(training_halves, training_halves):.1%}",
                f"{np.mean(rotated_accuracies):.1%}",
            ]
        )
    change_titles = [*(f"{angle} deg" for angle in ANGLES), "Mean", "Another texture"]
    print_table(["neighbors", *change_titles, "Accuracy", "Rotated accuracy"], rows)


def print_discrimination_table(images):
    rows = []
    for name, families in FEATURE_SETS.items():
        tables = [compute_half_tables(images, families, side) for side in TILE_SIDES]
        column_count = sum(len(family.columns) for family in families)
        accuracies = [f"{compute_accuracy(halves, halves):.1%}" for halves in tables]
        rows.append([name, str(column_count), *accuracies])
    print_table(["Features", "Columns", *(f"{side} pixels" for side in TILE_SIDES)], rows)


def main(directories):
    images = read_images(directories)
    side = min(min(image.shape) for image in images)
    images = np.stack([image[:side, :side] for image in images])
    print_rotation_table(images)
    print()
    print_discrimination_table(images)


if __name__ == "__main__":
    main(sys.argv[1:])
