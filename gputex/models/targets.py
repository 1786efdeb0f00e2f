"""Validation of the per-tile arguments of `fit`: labels, groups and weights."""

import math
from typing import Any

import numpy as np

from gputex.backends import to_numpy
from gputex.classifiers.base import check_classes
from gputex.errors import InputError


def validate_labels(y: Any, tile_count: int) -> np.ndarray:
    labels = to_numpy(y)
    if labels.shape != (tile_count,):
        raise InputError(
            f"y must have one label per tile ({tile_count}), got shape {labels.shape}."
            + (" Use fit_scene for a label raster." if labels.ndim == 2 else "")
        )
    # NumPy would convert mixed objects to strings, and a missing label to "nan".
    if labels.dtype.kind in "OSTU":
        raw_labels = y if isinstance(y, list | tuple) else labels.tolist()
        items = [item.decode() if isinstance(item, bytes) else item for item in raw_labels]
        is_text = [isinstance(item, str) for item in items]
        labels = np.array(items, None if all(is_text) or not any(is_text) else object)
    is_integer_valued = (
        labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any()
    )
    if labels.dtype.kind not in "Ubiu" and not is_integer_valued:
        raise InputError("y must contain only strings or only integers, with no missing values.")
    check_classes(np.unique(labels))
    return labels


def validate_groups(groups: Any, tile_count: int) -> np.ndarray | None:
    """Return an integer ID for each value of `groups`, or None if that is None."""
    if groups is None:
        return None
    values = _convert_per_tile_values("groups", groups, tile_count)
    if values.dtype.kind in "fO" and any(
        value is None or (isinstance(value, float) and math.isnan(value))
        for value in values.tolist()
    ):
        raise InputError("groups contains None or NaN. Assign a group to every tile.")
    sortable_values = values.astype(str) if values.dtype == object else values
    return np.unique(sortable_values, return_inverse=True)[1]


def validate_sample_weight(sample_weight: Any, tile_count: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = _convert_per_tile_values("sample_weight", sample_weight, tile_count)
    if weights.dtype.kind not in "biuf" or not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError("sample_weight must contain only finite, nonnegative numbers.")
    return weights.astype(np.float64)


def _convert_per_tile_values(name: str, values: Any, tile_count: int) -> np.ndarray:
    array = to_numpy(values)
    if array.shape != (tile_count,):
        raise InputError(
            f"{name} must have one value per tile ({tile_count}), got shape {array.shape}."
        )
    return array
