"""Print the relative change in edge separation features when images are scaled or rotated.

Usage: python bench/edge_invariance.py [DIRECTORY]    (default: the sample images)
"""

import sys

import cv2
import numpy as np

import gputex
from gputex.cli.console import print_table
from gputex.io.formats import decode_file
from gputex.io.sources import list_files
from gputex.jobs.sample_images import load_sample_images


def create_scaling(factor):
    interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC
    return lambda image: cv2.resize(image, None, fx=factor, fy=factor, interpolation=interpolation)


def create_rotation(degrees):
    def rotate_image(image):
        row_count, column_count = image.shape
        matrix = cv2.getRotationMatrix2D(((column_count - 1) / 2, (row_count - 1) / 2), degrees, 1)
        return crop_center(
            cv2.warpAffine(image, matrix, (column_count, row_count), flags=cv2.INTER_LANCZOS4)
        )

    return rotate_image


def crop_center(image):
    """Return the central square that remains inside `image` at any rotation angle."""
    half_side, (row, column) = int(min(image.shape) / 2.9), np.array(image.shape) // 2
    return image[row - half_side : row + half_side, column - half_side : column + half_side]


def print_relative_changes(title, images, baseline_transform, transforms, invariant_family):
    """Print the mean relative feature change for each of `transforms`, and between textures."""
    rows = [[name] for name in [*transforms, "Another texture"]]
    for family in (gputex.EdgeSeparation(), invariant_family):
        baseline = gputex.tile_features(list(map(baseline_transform, images)), family).values
        transformed_tables = [
            gputex.tile_features(list(map(transform, images)), family).values
            for transform in transforms.values()
        ]
        other_textures = np.stack(
            [np.roll(baseline, shift, axis=0) for shift in range(1, len(baseline))]
        )
        for row, table in zip(rows, [*transformed_tables, other_textures], strict=True):
            row.append(f"{np.nanmean(abs(table - baseline) / baseline):.1%}")
    print_table([title, "Plain matrix", "Descriptor"], rows)
    print()


def read_images(directories):
    paths = list_files(directories)
    return [decode_file(path)[..., 0] for path in paths] or list(load_sample_images())


def main(directories):
    images = read_images(directories)
    scalings = {f"x {factor}": create_scaling(factor) for factor in (0.5, 0.75, 1.5, 2)}
    print_relative_changes(
        "Scaled", images, np.asarray, scalings, gputex.EdgeSeparation(scale_invariant=True)
    )
    rotations = {f"{degrees} degrees": create_rotation(degrees) for degrees in (20, 45, 90)}
    print_relative_changes(
        "Rotated", images, crop_center, rotations, gputex.EdgeSeparation(rotation_invariant=True)
    )


if __name__ == "__main__":
    main(sys.argv[1:])
