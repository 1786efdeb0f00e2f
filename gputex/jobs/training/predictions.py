"""Predict held-out tiles, or rows of a feature table, as `gputex classify` would."""

from typing import NamedTuple

import numpy as np

from gputex.classifiers.moments import iter_row_blocks
from gputex.classifiers.one_class import ANOMALY_LABEL, NORMAL_LABEL
from gputex.execution.context import open_execution_context
from gputex.inputs.tile_sources import TileSource
from gputex.models.model import Model


class Predictions(NamedTuple):
    labels: np.ndarray
    """The most probable class of each row, or "" if the row is rejected."""
    confidence: np.ndarray
    novelty: np.ndarray
    """NaN if the model has no novelty statistics."""


def list_class_names(model: Model) -> list[str]:
    """Return the classes of `model` as they appear in a manifest or as directory names."""
    if model.is_one_class:
        return [NORMAL_LABEL, ANOMALY_LABEL]
    classes = model.classifier.classes_.astype(model.label_dtype)
    return [
        str(name).removesuffix(".0") if classes.dtype.kind == "f" else str(name) for name in classes
    ]


def compute_prediction_rows(model: Model, tiles: TileSource) -> tuple[np.ndarray, np.ndarray]:
    """Return the class index, confidence and novelty of each usable tile, and their mask."""
    if model.novelty:
        class_indices, probabilities, novelty = model.predict_with_novelty(tiles)
    else:
        class_indices, probabilities = model.predict_with_probabilities(tiles)
        novelty = np.full(tiles.item_count, np.nan)
    rows = np.column_stack([class_indices, probabilities.max(axis=1), novelty]).astype(np.float32)
    return rows[class_indices >= 0], class_indices >= 0


def decode_prediction_rows(model: Model, rows: np.ndarray, reject_threshold: float) -> Predictions:
    """Convert the `rows` of `compute_prediction_rows`. A one-class model rejects no tile."""
    class_indices, confidence, novelty = rows.T
    class_names, is_novel = np.array(list_class_names(model)), novelty > reject_threshold
    if model.is_one_class:
        return Predictions(
            class_names[is_novel.astype(int)], np.full_like(novelty, np.nan), novelty
        )
    labels = np.where(is_novel, "", class_names[class_indices.astype(int)])
    return Predictions(labels, confidence, novelty)


def predict_rows(model: Model, table: np.ndarray, reject_threshold: float) -> Predictions:
    """Classify the unscaled `table`, and reject rows with a novelty above `reject_threshold`."""
    probabilities = model.classifier.predict_proba(model.scaler.transform(table))
    novelty = np.full(len(table), np.nan, np.float32)
    if model.novelty is not None:
        with open_execution_context() as context:
            backend = context.backend
            compute_novelty = model.novelty.create_scorer(backend)
            for rows in iter_row_blocks(*table.shape):
                block = backend.xp.asarray(np.ascontiguousarray(table[rows]))
                novelty[rows] = backend.to_host(compute_novelty(block))
    labels = model.classifier.classes_[probabilities.argmax(axis=1)]
    labels[novelty > reject_threshold] = ""
    return Predictions(labels, probabilities.max(axis=1), novelty)
