"""Assign tiles to folds so that the tiles of an image or group are in the same fold."""

import numpy as np

from gputex.classifiers.calibration import assign_group_folds, assign_stratified_folds
from gputex.errors import InputError
from gputex.jobs.training.labeled_tiles import CONSTANT_TILE_DIGEST


def find_cross_fold_duplicates(digests: np.ndarray, fold_indices: np.ndarray) -> np.ndarray:
    """Return a mask of the tiles whose pixels first occur in another fold.

    Such tiles are excluded. Moving them would split their image or group between folds, and
    merging their groups could leave a single group. Constant tiles are exempt, because they are
    equal in unrelated images too.
    """
    _, first_rows, digest_indices = np.unique(digests, return_index=True, return_inverse=True)
    is_in_other_fold = fold_indices != fold_indices[first_rows[digest_indices]]
    return is_in_other_fold & (digests != CONSTANT_TILE_DIGEST)


def assign_folds_by_image(
    labels: np.ndarray, image_ids: np.ndarray, fold_count: int, seed: int
) -> tuple[np.ndarray, list[str]]:
    """Return each tile's fold index, and the classes whose only image was split across folds."""
    classes, class_indices, tile_counts = np.unique(labels, return_inverse=True, return_counts=True)
    if (tile_counts == 1).any():
        raise InputError(
            f"Class {str(classes[tile_counts.argmin()])!r} has only one tile, but training and "
            "testing require two. Add images, or split the image with --tile."
        )
    fold_indices, split_classes = assign_stratified_folds(
        class_indices, image_ids, fold_count, np.random.default_rng(seed)
    )
    return fold_indices, classes[split_classes].tolist()


def assign_folds_by_group(
    labels: np.ndarray, image_ids: np.ndarray, group_names: np.ndarray, fold_count: int, seed: int
) -> tuple[np.ndarray, list[str]]:
    """Return each tile's fold index, and the single-group classes, which are assigned by image."""
    classes, class_indices = np.unique(labels, return_inverse=True)
    fold_indices, has_single_group = assign_group_folds(
        class_indices, group_names, fold_count, np.random.default_rng(seed)
    )
    is_assigned_by_image = has_single_group[class_indices]
    fold_indices[is_assigned_by_image] = assign_folds_by_image(
        labels[is_assigned_by_image], image_ids[is_assigned_by_image], fold_count, seed
    )[0]
    return fold_indices, classes[has_single_group].tolist()
