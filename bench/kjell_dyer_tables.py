"""Print Tables 2 and 4 to 18 of Kjell & Dyer (1984) for a directory of Brodatz plates.

Usage: python bench/kjell_dyer_tables.py DIRECTORY    (containing D4, D9, D92, D15, D84 and D38)
"""

import sys
from itertools import combinations, product
from pathlib import Path

import numpy as np
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import LeaveOneOut, StratifiedKFold, cross_val_predict

import gputex
from gputex.cli.console import print_table
from gputex.io.formats import decode_file
from gputex.io.sources import list_files
from gputex.jobs.sample_images import create_labeled_tiles

PLATES = {
    "cork": "D4",
    "grass": "D9",
    "pig": "D92",
    "raffia": "D84",
    "straw": "D15",
    "water": "D38",
}
FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)
CLASSIFIER_TITLES = {"fisher": "Fisher", "neighbors": "3 neighbors"}
MOMENTS = ["mean", "std", "skewness", "kurtosis"]
COOCCURRENCE_FEATURES = ["contrast", "asm", "entropy", "correlation"]


def read_tiles(plate_directory):
    paths = {Path(path).stem.upper(): path for path in list_files([plate_directory])}
    plates = []
    for plate in PLATES.values():
        if plate not in paths:
            raise gputex.InputError(f"{plate_directory} has no plate {plate}.")
        image = decode_file(paths[plate])[..., 0]
        top, left = ((side - 512) // 2 for side in image.shape)
        if min(top, left) < 0:
            raise gputex.InputError(f"{paths[plate]} is smaller than 512 x 512.")
        plates.append(image[top : top + 512, left : left + 512])
    return create_labeled_tiles(np.stack(plates), 64, 64)


class Experiments:
    """Feature columns keyed by short name, such as "0-5", "l3e3 std" or "contrast 1 0"."""

    def __init__(self, tiles, labels):
        self.labels, self.columns, self.summary_rows = labels, {}, []
        equalized_tiles = np.stack([gputex.edge_stages(tile).flattened for tile in tiles])
        haralick = gputex.Haralick(
            COOCCURRENCE_FEATURES, 16, (1, 2, 4), "each", value_range=(0, 64)
        )
        self.masks = [first + second for first, second in product(["l3", "e3", "s3"], repeat=2)]
        for input_tiles, family, names in [
            (tiles, gputex.EdgeSeparation(), list_cell_names(8)),
            (
                tiles,
                gputex.EdgeSeparation(method="alternate"),
                [f"alternate {name}" for name in list_cell_names(4)],
            ),
            (tiles, gputex.EdgeOrientation(), [f"orientation {name}" for name in MOMENTS]),
            (
                tiles,
                gputex.Laws(3, MOMENTS, flatten=True),
                map(" ".join, product(self.masks, MOMENTS)),
            ),
            (
                equalized_tiles,
                haralick,
                [
                    f"{name} {distance} {k}"
                    for distance in (1, 2, 4)
                    for k in range(4)
                    for name in COOCCURRENCE_FEATURES
                ],
            ),
        ]:
            self.columns.update(
                zip(names, gputex.tile_features(input_tiles, family).values.T, strict=True)
            )
        self.table = np.column_stack(list(self.columns.values()))

    def compute_accuracies(self, feature_sets, classifier):
        """Map each of `feature_sets` to its training and cross-validated accuracy in percent."""
        column_indices = {name: index for index, name in enumerate(self.columns)}
        index_sets = [
            [column_indices[name] for name in feature_set] for feature_set in feature_sets
        ]
        scores = [
            gputex.score_feature_sets(self.table, self.labels, index_sets, classifier, cv=cv)
            for cv in (None, FOLDS)
        ]
        return dict(zip(feature_sets, 100 * np.transpose(scores), strict=True))

    def add_summary_row(self, title, accuracies, paper_accuracy):
        best_set = max(accuracies, key=lambda feature_set: accuracies[feature_set][0])
        formatted_scores = [
            f"{accuracies[best_set][0]:.1f}",
            f"{max(validation_accuracy for _, validation_accuracy in accuracies.values()):.1f}",
        ]
        self.summary_rows.append(
            [title, f"{paper_accuracy:.1f}", *formatted_scores, " + ".join(best_set)]
        )

    def print_grid(self, title, rows, columns, get_feature_set, classifier, paper_accuracy):
        """Print the accuracies of each cell for which `get_feature_set` returns feature names."""
        layout = [[get_feature_set(row, column) for column in columns] for row in rows]
        accuracies = self.compute_accuracies(
            [feature_set for line in layout for feature_set in line if feature_set], classifier
        )
        title = f"{title}, {CLASSIFIER_TITLES[classifier]}"
        print(f"\n{title}")
        lines = [
            [
                f"{accuracies[feature_set][0]:.1f} ({accuracies[feature_set][1]:.1f})"
                if feature_set
                else ""
                for feature_set in line
            ]
            for line in layout
        ]
        print_table(
            ["", *map(str, columns)],
            [[str(row), *line] for row, line in zip(rows, lines, strict=True)],
        )
        self.add_summary_row(title, accuracies, paper_accuracy)
        return accuracies

    def print_pair_grid(self, title, names, classifier, paper_accuracy, prefix="", suffix=""):
        def get_feature_set(first, second):
            is_ordered = names.index(first) < names.index(second)
            return is_ordered and (prefix + first + suffix, prefix + second + suffix)

        self.print_grid(title, names[:-1], names[1:], get_feature_set, classifier, paper_accuracy)


def list_cell_names(orientation_count):
    return [f"{k}-{j}" for k, j in product(range(orientation_count), repeat=2)]


def print_separation_tables(experiments):
    orientations, antiparallel_names = range(8), [f"{k}-{(k + 4) % 8}" for k in range(8)]
    straw_rows = experiments.table[experiments.labels == list(PLATES).index("straw")]
    straw_matrix = straw_rows[27, :64].reshape(8, 8)
    print("\nTable 2: the separations of one straw tile")
    print_table(
        ["", *map(str, orientations)],
        [[str(k), *(f"{value:.2f}" for value in straw_matrix[k])] for k in orientations],
    )

    get_single_feature = lambda k, j: (f"{k}-{j}",)  # noqa: E731
    fisher_accuracies = experiments.print_grid(
        "Table 4: single separations",
        orientations,
        orientations,
        get_single_feature,
        "fisher",
        65.9,
    )
    neighbor_accuracies = experiments.print_grid(
        "Table 5: single separations",
        orientations,
        orientations,
        get_single_feature,
        "neighbors",
        65.6,
    )
    (best_name,) = max(
        neighbor_accuracies, key=lambda feature_set: neighbor_accuracies[feature_set][0]
    )
    column, model = experiments.columns[best_name][:, None], gputex.NeighborsClassifier()
    predictions = (
        model.fit(column, experiments.labels).predict(column),
        cross_val_predict(model, column, experiments.labels, cv=FOLDS),
    )
    training_confusion, validation_confusion = (
        confusion_matrix(experiments.labels, predicted) for predicted in predictions
    )
    print(f"\nTable 6: confusion matrix of {best_name}; rows are the true classes")
    rows = [
        [name, *map("{} ({})".format, training_confusion[k], validation_confusion[k])]
        for k, name in enumerate(PLATES)
    ]
    print_table(["", *PLATES], rows)

    experiments.print_pair_grid("Table 7: antiparallel pairs", antiparallel_names, "fisher", 78.6)
    best_names = [
        max(
            (get_single_feature(k, j) for j in orientations),
            key=lambda feature_set: fisher_accuracies[feature_set][0],
        )[0]
        for k in orientations
    ]
    experiments.print_pair_grid(
        "Table 8: pairs of the best feature of each row", best_names, "fisher", 82.6
    )
    experiments.print_pair_grid(
        "Table 9: antiparallel pairs", antiparallel_names, "neighbors", 77.9
    )

    def get_feature_triple(pair, third):
        first, second = pair.split(" + ")
        is_ordered = antiparallel_names.index(second) < antiparallel_names.index(third)
        return is_ordered and (first, second, third)

    pairs = list(map(" + ".join, combinations(antiparallel_names[:-1], 2)))
    accuracies = experiments.print_grid(
        "Table 10: antiparallel triples",
        pairs,
        antiparallel_names[2:],
        get_feature_triple,
        "neighbors",
        85.9,
    )
    index_sets = [
        [list_cell_names(8).index(name) for name in feature_set] for feature_set in accuracies
    ]
    leave_one_out_scores = gputex.score_feature_sets(
        experiments.table, experiments.labels, index_sets, "neighbors", cv=LeaveOneOut()
    )
    print(f"Best accuracy with leave-one-out validation: {100 * leave_one_out_scores.max():.1f}")


def print_laws_and_cooccurrence_tables(experiments):
    get_single_feature = lambda mask, moment: (f"{mask} {moment}",)  # noqa: E731
    experiments.print_grid(
        "Table 11: single Laws features",
        experiments.masks,
        MOMENTS,
        get_single_feature,
        "fisher",
        57.8,
    )
    experiments.print_grid(
        "Table 12: single Laws features",
        experiments.masks,
        MOMENTS,
        get_single_feature,
        "neighbors",
        52.9,
    )
    experiments.print_pair_grid(
        "Table 13: pairs of Laws energies", experiments.masks, "fisher", 81.3, suffix=" std"
    )
    offset_names = [f"{distance} {k}" for distance in (1, 2, 4) for k in range(4)]
    title = "Table 14: co-occurrence by distance and direction"
    experiments.print_grid(
        title,
        offset_names,
        COOCCURRENCE_FEATURES,
        lambda offset_name, name: (f"{name} {offset_name}",),
        "fisher",
        48.7,
    )
    names = [f"{name} {offset}" for offset in offset_names[:4] for name in COOCCURRENCE_FEATURES]
    pairs = list(combinations(names, 2))
    experiments.add_summary_row(
        "Co-occurrence pairs at distance 1, Fisher",
        experiments.compute_accuracies(pairs, "fisher"),
        72.9,
    )


def print_orientation_and_alternate_tables(experiments):
    experiments.print_grid(
        "Table 15: edge orientation",
        MOMENTS,
        ["orientation"],
        lambda name, column: (f"{column} {name}",),
        "fisher",
        70.6,
    )
    get_pair_with_mean = lambda k, j: ("orientation mean", f"{k}-{j}")  # noqa: E731
    experiments.print_grid(
        "Table 16: mean orientation and a separation",
        range(8),
        range(8),
        get_pair_with_mean,
        "fisher",
        84.4,
    )
    get_single_feature = lambda k, j: (f"alternate {k}-{j}",)  # noqa: E731
    experiments.print_grid(
        "Table 17: alternate method, single", range(4), range(4), get_single_feature, "fisher", 50.5
    )
    aligned_names = [f"{k}-{j}" for k, j in product(range(4), repeat=2) if (k - j) % 2 == 0]
    experiments.print_pair_grid(
        "Table 18: alternate method, pairs", aligned_names, "fisher", 74.2, prefix="alternate "
    )
    triple = [("alternate 1-3", "alternate 2-0", "orientation mean")]
    experiments.add_summary_row(
        "Alternate pair and mean orientation, 3 neighbors",
        experiments.compute_accuracies(triple, "neighbors"),
        94.2,
    )


def main(plate_directory):
    experiments = Experiments(*read_tiles(plate_directory))
    print("Training accuracy in percent, as in the paper; five-fold accuracy in parentheses.")
    for print_tables in (
        print_separation_tables,
        print_laws_and_cooccurrence_tables,
        print_orientation_and_alternate_tables,
    ):
        print_tables(experiments)
    print("\nBest accuracy of each table")
    print_table(
        ["", "Paper", "gputex", "Best over five folds", "Best on the training set"],
        experiments.summary_rows,
    )


if __name__ == "__main__":
    try:
        main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
    except gputex.GputexError as error:
        sys.exit(f"Error: {error}")
