"""Segment a 512 x 512 mosaic of five Brodatz plates, after training on disjoint regions.

    python bench/brodatz_mosaic.py DIRECTORY

DIRECTORY contains the 640 x 640 plates, named D4.png, D9.png and so on.
"""

import sys
from pathlib import Path

import cv2
import numpy as np

import gputex
from gputex.jobs.sample_images import create_labeled_tiles

PLATE_NUMBERS, WINDOW_SIZE = (4, 9, 15, 68, 84), 25


def main(plate_directory):
    plates = np.stack(
        [
            cv2.imread(str(plate_directory / f"D{number}.png"), cv2.IMREAD_GRAYSCALE)
            for number in PLATE_NUMBERS
        ]
    )
    # Four quadrants and a central disk, each from the top 256 rows of its plate.
    rows, columns = np.mgrid[:512, :512]
    true_labels = np.where(
        np.hypot(rows - 255.5, columns - 255.5) < 128, 4, rows // 256 * 2 + columns // 256
    )
    mosaic = plates[true_labels, np.where(true_labels == 4, rows - 128, rows % 256), columns]
    training_set = create_labeled_tiles(plates[:, 320:], WINDOW_SIZE, stride=12)
    for model in (gputex.TextureClassifier(), gputex.HistogramClassifier()):
        accuracy = np.mean(model.fit(*training_set).segment(mosaic) == true_labels)
        print(f"{type(model).__name__}: pixel accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
