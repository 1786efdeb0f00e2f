"""Print Tables III to VI of Unser (1986) for a directory of Brodatz plates, with its values.

Usage: python bench/unser_tables.py DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
from scipy.stats import entropy

import gputex
from gputex.cli.console import print_table
from gputex.io.formats import decode_file
from gputex.io.sources import list_files
from gputex.jobs.sample_images import create_labeled_tiles

QUANTIZATION = {"levels": 32, "value_range": (0, 32)}
TILE_SIDES = (16, 32, 64)

# The paper does not name its textures, so these rows are its minimum, mean and maximum.
TABLE_III = [
    (7.512, 5.664, 3.548, 1.163, 0.142),
    (9.246, 5.897, 4.871, 1.283, 0.238),
    (9.842, 5.954, 5.364, 1.941, 0.448),
]
TABLE_IV = [
    (0.142, 0.167, 0.137, 0.158),
    (0.238, 0.258, 0.247, 0.258),
    (0.448, 0.469, 0.468, 0.467),
]
TABLE_V = {  # accuracy in percent on the training halves, then on the test halves
    "both": [(91.86, 98.94, 100), (88.22, 96.88, 97.92)],
    "sum": [(59.44, 82.03, 91.66), (55.40, 76.04, 84.38)],
    "difference": [(89.84, 98.70, 100), (87.17, 94.27, 96.88)],
    "cooccurrence": [(96.42, 98.96, 100), (86.72, 93.23, 95.83)],
}
_SHARED_FEATURES = ["cluster_shade", "cluster_prominence", "homogeneity"]
TABLE_VI = {
    "set 1": (["asm", "entropy", "covariance", "contrast"], (88.82, 97.74, 100)),
    "set 2": (["asm", "entropy", "contrast", *_SHARED_FEATURES], (91.19, 99.63, 100)),
    "set 3": (["sdh_asm", "sdh_entropy", "covariance", "contrast"], (88.06, 97.19, 100)),
    "set 4": (["covariance", "contrast", *_SHARED_FEATURES], (91.06, 99.33, 100)),
}


def load_plate(path):
    """Crop to 512 x 512, downsample by 2, normalize locally, and equalize to 32 levels."""
    image = decode_file(path).mean(axis=2)
    top, left = ((side - 512) // 2 for side in image.shape)
    if min(top, left) < 0:
        raise gputex.InputError(f"{path} is smaller than 512 x 512.")
    downsampled = (
        image[top : top + 512, left : left + 512].reshape(256, 2, 256, 2).mean(axis=(1, 3))
    )
    return gputex.quantize(gputex.normalize_locally(downsampled, 9), 32, binning="equalize")


def print_plate_table(title, header, plate_names, values, paper_rows):
    summary = {
        "minimum": values.min(axis=0),
        "mean": values.mean(axis=0),
        "maximum": values.max(axis=0),
    }
    rows = [
        [name, *(f"{value:.3f}" for value in row)]
        for name, row in zip(plate_names, values, strict=True)
    ]
    for (name, row), paper_values in zip(summary.items(), paper_rows, strict=True):
        rows.append(
            [
                name,
                *(
                    f"{actual:.3f} ({expected:.3f})"
                    for actual, expected in zip(row, paper_values, strict=True)
                ),
            ]
        )
    print(f"\n{title}")
    print_table(["Plate", *header], rows)


def print_tables_iii_and_iv(plate_names, plates):
    sums, differences = gputex.sum_difference_histograms(plates, **QUANTIZATION)
    h_s = gputex.histogram_statistics(sums[:, 0], "sum").entropy
    h_d = gputex.histogram_statistics(differences[:, 0], "difference").entropy
    h_y = entropy(gputex.cooccurrence(plates, **QUANTIZATION)[:, 0], base=2, axis=(1, 2))
    interdependence = gputex.interdependence(plates, **QUANTIZATION)
    terms = np.column_stack(
        [h_y, h_s, h_d, h_s + h_d - h_y - interdependence[:, 0], interdependence[:, 0]]
    )
    header = ["Hy", "Hs", "Hd", "log2 c0", "I"]
    print_plate_table(
        "Table III: interdependence at 0 degrees", header, plate_names, terms, TABLE_III
    )
    print_plate_table(
        "Table IV: in each direction",
        ["0", "45", "90", "135"],
        plate_names,
        interdependence,
        TABLE_IV,
    )


def format_accuracies(accuracies, paper_percentages):
    return [
        f"{100 * accuracy:.1f} ({percentage:.1f})"
        for accuracy, percentage in zip(accuracies, paper_percentages, strict=True)
    ]


def print_table_v(plates):
    halves, rows = np.split(plates, 2, axis=1), []
    for histograms, paper_rows in TABLE_V.items():
        model = gputex.HistogramClassifier(histograms=histograms, **QUANTIZATION)
        model.fit(halves[0], np.arange(len(plates)))
        for name, half, paper_values in zip(
            ("training", "unknown"), halves, paper_rows, strict=True
        ):
            accuracies = [
                model.score(*create_labeled_tiles(half, side, side)) for side in TILE_SIDES
            ]
            rows.append([f"{histograms}, {name}", *format_accuracies(accuracies, paper_values)])
    print("\nTable V: accuracy in percent, by histograms")
    print_table(["Tile side", *map(str, TILE_SIDES)], rows)


def print_table_vi(plates):
    def compute_leave_one_out_accuracy(features, side):
        tiles, labels = create_labeled_tiles(plates, side, side // 2)
        table = gputex.tile_features(
            tiles, gputex.Haralick(features, directions="each", **QUANTIZATION)
        )
        return np.mean(
            gputex.GaussianClassifier(ridge=0).leave_one_out(table.values, labels) == labels
        )

    rows = [
        [
            name,
            *format_accuracies(
                [compute_leave_one_out_accuracy(features, side) for side in TILE_SIDES],
                paper_values,
            ),
        ]
        for name, (features, paper_values) in TABLE_VI.items()
    ]
    print("\nTable VI: accuracy in percent, by global features, leave-one-out")
    print_table(["Tile side", *map(str, TILE_SIDES)], rows)


def main(plate_directory):
    paths = list_files([plate_directory])
    plates = np.stack([load_plate(path) for path in paths])
    print("The paper's values are in parentheses.")
    print_tables_iii_and_iv([Path(path).stem for path in paths], plates)
    print_table_v(plates)
    print_table_vi(plates)


if __name__ == "__main__":
    try:
        main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
    except gputex.GputexError as error:
        sys.exit(f"Error: {error}")
