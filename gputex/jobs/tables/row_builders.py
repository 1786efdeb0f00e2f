"""Row builders for each output table: tile features, object features, and predictions."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from pyarrow import compute

from gputex.backends.protocols.classifiers import UNLABELED
from gputex.classifiers.one_class import ANOMALY_LABEL, NORMAL_LABEL
from gputex.domains.extractor import Extractor
from gputex.errors import InputError
from gputex.inputs.tile_sources import TileSource
from gputex.io.image_batch import ImageBatch
from gputex.io.writers.part_metadata import PartMetadata
from gputex.io.writers.tables import create_array
from gputex.jobs.reading.task_reader import TaskReader
from gputex.jobs.reading.tasks import ReadFailure
from gputex.jobs.reading.tile_batches import RowBlock, open_batch
from gputex.models.model import REJECTED, Model

type Field = tuple[str, pa.DataType]

CENTROID_NAMES = "centroid_slice", "centroid_row", "centroid_col"
_LABEL_CHUNK_SIZE = 1 << 20
REJECTED_COUNT_KEY = "\0"
"""The key of the rejected tiles in `label_counts`. No class has this name: NumPy strips it."""


class RowBuilder(Protocol):
    """Defines and computes table rows. Cluster workers unpickle it and call only `compute_rows`."""

    def get_fields(self, position_fields: list[Field]) -> list[Field]:
        """Return the fields between `path` and `error`, including `position_fields`."""

    def compute_rows(
        self, task_reader: TaskReader, batch: ImageBatch
    ) -> list[RowBlock | ReadFailure]: ...

    def create_columns(self, rows: RowBlock) -> dict[str, Any]:
        """Return the columns that `rows.columns` does not already contain."""

    def summarize_table(self, table: pa.Table, file_count: int, metadata: PartMetadata) -> None:
        """Store in `metadata` the statistics of `table`, which covers `file_count` files."""


@dataclass(frozen=True)
class FeatureRowBuilder:
    extractor: Extractor

    def get_fields(self, position_fields: list[Field]) -> list[Field]:
        return [*position_fields, *((name, pa.float32()) for name in self.extractor.names)]

    def compute_rows(
        self, task_reader: TaskReader, batch: ImageBatch
    ) -> list[RowBlock | ReadFailure]:
        return [
            RowBlock(file_indices, positions, self.extractor.compute_table(tiles))
            for tiles, file_indices, positions in open_batch(
                task_reader, self.extractor.families, batch
            )
        ]

    def create_columns(self, rows: RowBlock) -> dict[str, Any]:
        return dict(zip(self.extractor.names, np.ascontiguousarray(rows.values.T), strict=True))

    def summarize_table(self, table: pa.Table, file_count: int, metadata: PartMetadata) -> None:
        pass


@dataclass(frozen=True)
class ObjectRowBuilder(FeatureRowBuilder):
    centroid_names: tuple[str, ...] = ()  # empty, or one column per axis of the labels

    def get_fields(self, position_fields: list[Field]) -> list[Field]:
        object_fields = [("label", pa.uint64()), ("pixels", pa.int64())]
        object_fields += [(name, pa.float64()) for name in self.centroid_names]
        return super().get_fields([*position_fields, *object_fields])

    def compute_rows(
        self, task_reader: TaskReader, batch: ImageBatch
    ) -> list[RowBlock | ReadFailure]:
        try:
            blocks = super().compute_rows(task_reader, batch)
        except InputError as error:  # an invalid label image fails only that file
            return [ReadFailure(int(batch.file_indices[0]), 0, str(error).rstrip("."))]
        for block in blocks if self.centroid_names else ():
            assert isinstance(block, RowBlock) and batch.labels is not None
            sums = _sum_coordinates(batch.labels, block.columns["label"])
            block.columns.update(
                zip(self.centroid_names, sums / block.columns["pixels"], strict=True)
            )
        return blocks

    def summarize_table(self, table: pa.Table, file_count: int, metadata: PartMetadata) -> None:
        metadata.empty_file_count = file_count - compute.count_distinct(table["path"]).as_py()


def _sum_coordinates(labels: np.ndarray, object_labels: np.ndarray) -> np.ndarray:
    """Return (axis_count, object_count) sums of pixel indices. `object_labels` is ascending."""
    sums, values = np.zeros((labels.ndim, len(object_labels))), labels.ravel()
    for start in range(0, len(values), _LABEL_CHUNK_SIZE):
        indices = start + np.flatnonzero(values[start : start + _LABEL_CHUNK_SIZE])
        object_indices = object_labels.searchsorted(values[indices].astype(np.uint64))
        for axis, coordinates in enumerate(np.unravel_index(indices, labels.shape)):
            sums[axis] += np.bincount(object_indices, coordinates, len(object_labels))
    return sums


@dataclass(frozen=True)
class PredictionRowBuilder:
    model: Model
    with_probabilities: bool
    reject_threshold: float

    @property
    def class_names(self) -> list[str]:
        if self.model.is_one_class:
            return [NORMAL_LABEL, ANOMALY_LABEL]
        return list(map(str, self.model.classifier.classes_.astype(self.model.label_dtype)))

    @property
    def _probability_names(self) -> list[str]:
        return [f"p_{name}" for name in self.class_names] if self.with_probabilities else []

    @property
    def _score_name(self) -> str:
        """The column that is null if a tile has no label."""
        return "novelty" if self.model.is_one_class else "confidence"

    @property
    def _label_type(self) -> pa.DataType:
        return {"i": pa.int64(), "f": pa.float64()}.get(self.model.label_dtype.kind, pa.string())

    def get_fields(self, position_fields: list[Field]) -> list[Field]:
        return [
            ("label", self._label_type),
            *([] if self.model.is_one_class else [("confidence", pa.float32())]),
            *([("novelty", pa.float32())] if self.model.novelty else []),
            *position_fields,
            *((name, pa.float32()) for name in self._probability_names),
        ]

    def compute_rows(
        self, task_reader: TaskReader, batch: ImageBatch
    ) -> list[RowBlock | ReadFailure]:
        blocks: list[RowBlock | ReadFailure] = []
        for tiles, file_indices, positions in open_batch(task_reader, (), batch):
            columns, probabilities = self._predict_columns(tiles)
            values = probabilities if self.with_probabilities else np.empty((tiles.item_count, 0))
            blocks.append(RowBlock(file_indices, positions | columns, values))
        return blocks

    def create_columns(self, rows: RowBlock) -> dict[str, Any]:
        class_indices = rows.columns["class_index"]
        columns = dict(zip(self._probability_names, rows.values.T, strict=True))
        if self.model.novelty and str(UNLABELED) in self.class_names:
            # The label -1 is ambiguous, and one rejected tile must not end the job.
            labels = self.model.classifier.classes_
            label_indices = np.where(class_indices < 0, np.nan, class_indices)  # NaN is null
        else:
            labels = self.model.get_label_table(class_indices)
            label_indices = class_indices % len(labels)  # negative indices count from the end
        label_array = create_array(labels.astype(self.model.label_dtype), self._label_type)
        return columns | {"label": label_array.take(create_array(label_indices, pa.int64()))}

    def summarize_table(self, table: pa.Table, file_count: int, metadata: PartMetadata) -> None:
        is_labeled = table[self._score_name].is_valid()
        labels = table["label"].filter(is_labeled)
        counts = compute.value_counts(labels)
        metadata.label_counts = {str(item["values"]): item["counts"] for item in counts.to_pylist()}
        if self.model.novelty:
            valid_count = len(table) - table["novelty"].null_count
            metadata.label_counts[REJECTED_COUNT_KEY] = valid_count - len(labels)

    def find_class_indices(self, table: pa.Table) -> np.ndarray:
        """Return each row's index into `class_names`, or REJECTED, or UNLABELED."""
        labels = self.class_names if self.model.is_one_class else self.model.classifier.classes_
        value_set = create_array(
            np.asarray(labels).astype(self.model.label_dtype), self._label_type
        )
        indices = compute.index_in(table["label"], value_set).fill_null(UNLABELED).to_numpy()
        has_novelty = table["novelty"].is_valid().to_numpy() if self.model.novelty else False
        is_labeled = table[self._score_name].is_valid().to_numpy()
        return np.where(is_labeled, indices, np.where(has_novelty, REJECTED, UNLABELED))

    def _predict_columns(self, tiles: TileSource) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return the scalar columns and the probabilities. A rejected tile has no confidence."""
        columns, is_rejected = {}, np.zeros(tiles.item_count, bool)
        if self.model.novelty:
            class_indices, probabilities, novelty = self.model.predict_with_novelty(tiles)
            columns["novelty"], is_rejected = novelty, novelty > self.reject_threshold
        else:
            class_indices, probabilities = self.model.predict_with_probabilities(tiles)
        confidence = probabilities[np.arange(tiles.item_count), class_indices]
        confidence[is_rejected], class_indices[is_rejected] = np.nan, REJECTED
        return columns | {"class_index": class_indices, "confidence": confidence}, probabilities
