"""Assign the windows of scenes to folds, so that no two windows of different folds overlap."""

import numpy as np
from scipy.spatial import KDTree

from gputex.classifiers.calibration import assign_group_folds
from gputex.errors import InputError
from gputex.jobs.training.annotated_scenes import SceneWindows
from gputex.validation import validate_choice

FOLD_UNITS = "slide", "polygon", "block"
_MIN_BLOCK_WINDOWS, _BLOCKS_PER_SIDE = 4, 6


def assign_groups(windows: SceneWindows, unit: str | None) -> tuple[str, np.ndarray]:
    """Return `unit`, by default the first that applies, and the name of each window's group."""
    slide_groups = windows.get_slide_groups()
    if unit is None:
        unit = "block" if windows.has_label_raster else "polygon"
        unit = unit if slide_groups is None else "slide"
    if validate_choice("--fold-by", unit, FOLD_UNITS) == "slide":
        if slide_groups is None:
            raise InputError(
                "--fold-by slide requires a manifest with at least two groups. Pass --fold-by "
                "polygon or --fold-by block."
            )
        return unit, slide_groups
    if unit == "polygon" and windows.has_label_raster:
        raise InputError("--fold-by polygon requires polygons. Pass --fold-by block.")
    names = windows.polygon_names
    if unit == "block":
        extent = np.ptp(windows.corners, axis=0) + 1
        window = windows.stack.pixels.shape[1]
        side = max(_MIN_BLOCK_WINDOWS * window, int(np.sqrt(extent.prod())) // _BLOCKS_PER_SIDE)
        names = np.array([f"block {row},{column}" for row, column in windows.corners // side])
    if len(windows.files.entries) > 1:
        names = np.array(windows.files.paths)[windows.file_indices] + ": " + names
    return unit, names


def assign_window_folds(
    labels: np.ndarray,
    groups: np.ndarray,
    positions: np.ndarray,
    window: int,
    fold_count: int,
    seed: int,
) -> tuple[np.ndarray, list[str]]:
    """Return the fold of each window, and the classes whose only group was split into strips.

    `positions` has the columns file index, row and column. A window that overlaps a window of an
    earlier fold gets the index -1.
    """
    classes, class_indices = np.unique(labels, return_inverse=True)
    fold_indices, has_single_group = assign_group_folds(
        class_indices, groups, fold_count, np.random.default_rng(seed)
    )
    points = positions * (2 * window, 1, 1)  # windows of different files never overlap
    for class_index in np.flatnonzero(has_single_group).tolist():
        rows = np.flatnonzero(class_indices == class_index)
        values = points[rows, np.ptp(points[rows], axis=0).argmax()]
        extent = np.ptp(values) + 1
        strip_count = np.clip(extent // (2 * window), 2, fold_count)
        fold_indices[rows] = (values - values.min()) * strip_count // extent
    for fold_index in range(1, fold_count):
        rows = np.flatnonzero(fold_indices == fold_index)
        tree = KDTree(points[(fold_indices >= 0) & (fold_indices < fold_index)])
        distances = tree.query(points[rows], p=np.inf, distance_upper_bound=window)[0]
        fold_indices[rows[distances < window]] = -1
    for class_index, name in enumerate(classes.tolist()):
        if len(set(fold_indices[class_indices == class_index].tolist()) - {-1}) < 2:
            raise InputError(
                f"Class {name!r} has no windows of {window} pixels in two folds that do not "
                "overlap, so it cannot be tested. Annotate another region of it, or reduce --tile."
            )
    return fold_indices, classes[has_single_group].tolist()
