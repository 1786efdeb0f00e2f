"""The result of an evaluation, and the metrics of its predictions."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gputex.jobs.training.labeled_tiles import LabeledTiles
from gputex.jobs.training.predictions import Predictions
from gputex.jobs.training.robustness import RobustnessResult

CALIBRATION_BIN_COUNT = 15


@dataclass
class Evaluation:
    """Held-out predictions for `tiles`. An undefined metric is NaN."""

    tiles: LabeledTiles
    predictions: Predictions
    method: str  # "cross_validation", "split" or "model"
    description: str
    split_name: str | None = None
    fold_indices: np.ndarray | None = None
    duplicate_count: int = 0  # tiles that were excluded as duplicates of training tiles
    excluded_perturbations: list[str] = field(default_factory=list)  # by augmentation, in any fold
    robustness: list[RobustnessResult] = field(default_factory=list)

    @cached_property
    def is_correct(self) -> np.ndarray:
        return self.predictions.labels == self.tiles.labels

    @cached_property
    def is_rejected(self) -> np.ndarray:
        return self.predictions.labels == ""

    @property
    def accuracy(self) -> float:
        """The fraction of correct labels. A rejected tile counts as an error."""
        return float(self.is_correct.mean())

    @property
    def accepted_accuracy(self) -> float:
        return float(_divide(self.is_correct.sum(), (~self.is_rejected).sum()))

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have tiles."""
        return float(np.nanmean(self.recall))

    @property
    def rejected_count(self) -> int:
        return int(self.is_rejected.sum())

    @cached_property
    def classes(self) -> list[str]:
        """The true and the predicted classes, sorted."""
        return np.union1d(self.tiles.labels, self.predictions.labels[~self.is_rejected]).tolist()

    @cached_property
    def class_counts(self) -> np.ndarray:
        class_indices = np.searchsorted(self.classes, self.tiles.labels)
        return np.bincount(class_indices, minlength=len(self.classes))

    @cached_property
    def confusion(self) -> np.ndarray:
        """Counts by true class (rows) and predicted class (columns), without rejected tiles."""
        counts = np.zeros((len(self.classes),) * 2, np.int64)
        indices = np.searchsorted(self.classes, [self.tiles.labels, self.predictions.labels])
        np.add.at(counts, tuple(indices[:, ~self.is_rejected]), 1)
        return counts

    @cached_property
    def precision(self) -> np.ndarray:
        return _divide(self.confusion.diagonal(), self.confusion.sum(axis=0))

    @cached_property
    def recall(self) -> np.ndarray:
        return _divide(self.confusion.diagonal(), self.class_counts)

    @property
    def calibration_error(self) -> float:
        """The expected calibration error of the accepted tiles, in bins of equal width."""
        confidence = self.predictions.confidence[~self.is_rejected].astype(np.float64)
        if np.isnan(confidence).any():
            return np.nan
        bins = np.minimum(confidence * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
        gaps = np.bincount(bins, self.is_correct[~self.is_rejected] - confidence)
        return float(_divide(np.abs(gaps).sum(), len(confidence)))

    def serialize_metrics(self) -> dict[str, Any]:
        """Return the keys of `evaluate --json`; see docs/json.md."""
        return {
            "method": self.method,
            "split": self.split_name,
            "fold_count": None if self.fold_indices is None else len(np.unique(self.fold_indices)),
            "tile_count": len(self.tiles.labels),
            "invalid_count": self.tiles.excluded_count,
            "duplicate_count": self.duplicate_count,
            "rejected_count": self.rejected_count,
            "rejected_rate": self.is_rejected.mean(),
            "accuracy": self.accuracy,
            "accepted_accuracy": self.accepted_accuracy,
            "balanced_accuracy": self.balanced_accuracy,
            "calibration_error": self.calibration_error,
            "classes": self._serialize_classes(),
            "confusion": self.confusion.tolist(),
            "groups": self._serialize_groups(),
            "robustness": [
                {
                    "perturbation": name,
                    "tile_count": tile_count,
                    "rejected_count": rejected_count,
                    "accuracy": correct_count / tile_count,
                }
                for name, tile_count, correct_count, rejected_count in self.robustness
            ],
        }

    def _serialize_classes(self) -> list[dict[str, Any]]:
        confusion, tile_counts = self.confusion, self.class_counts
        return _transpose_columns(
            name=self.classes,
            tile_count=tile_counts,
            rejected_count=tile_counts - confusion.sum(axis=1),
            precision=self.precision,
            recall=self.recall,
            f1=_divide(2 * confusion.diagonal(), tile_counts + confusion.sum(axis=0)),
        )

    def _serialize_groups(self) -> list[dict[str, Any]]:
        if self.tiles.group_names is None:
            return []
        names, indices = np.unique(self.tiles.group_names, return_inverse=True)
        return _transpose_columns(
            name=names,
            tile_count=np.bincount(indices),
            rejected_count=np.bincount(indices, self.is_rejected).astype(int),
            accuracy=np.bincount(indices, self.is_correct) / np.bincount(indices),
        )


def _transpose_columns(**columns: Any) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _divide(numerator: Any, denominator: Any) -> Any:
    with np.errstate(invalid="ignore"):
        return np.divide(numerator, denominator)
