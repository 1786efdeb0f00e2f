"""A fitted recipe, which computes labels from pixels entirely on the backend."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Array, Backend
from gputex.backends.protocols.classifiers import (
    UNLABELED,
    ClassifierKernels,
    PredictionFormat,
    TableFunction,
    TileValidity,
)
from gputex.classifiers.base import select_labels
from gputex.classifiers.novelty import NoveltyStatistics
from gputex.classifiers.one_class import ANOMALY_LABEL, OneClassEstimator
from gputex.domains.dask_arrays import OutputSpec
from gputex.domains.extractor import Extractor
from gputex.errors import InputError
from gputex.execution.chunk_loop import MemoryEstimate, run_chunks
from gputex.inputs.tile_sources import Chunk, TileSource
from gputex.io.image_metadata import ImageMetadata
from gputex.io.pixel_conversion import MetadataChecks, MetadataConverter
from gputex.models.feature_pipeline import FeaturePipeline
from gputex.models.input_checks import TileSizes
from gputex.models.recipe import Recipe
from gputex.models.scaling import Scaler
from gputex.validation import validate_float

REJECTED = -2
"""The class index of a valid tile whose novelty exceeds the reject threshold."""

# Scorers contain device arrays. They are cached outside the model so that it can be pickled.
_scorers: WeakKeyDictionary["Model", dict[Backend, TableFunction]] = WeakKeyDictionary()
_novelty_scorers: WeakKeyDictionary["Model", dict[Backend, TableFunction]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Model:
    """A feature pipeline and an estimator. Only the label methods require a TableClassifier."""

    recipe: Recipe
    pipeline: FeaturePipeline
    classifier: Any  # a TableEstimator; after fitting, also a scikit-learn estimator
    tile_sizes: TileSizes
    band_names: tuple[str | None, ...] = ()  # of the training scene of a format 1 model
    novelty: NoveltyStatistics | None = None
    file_metadata: ImageMetadata | None = None  # None if trained on arrays, or of format 1
    nodata: float | None = None  # the --nodata and --alpha of training, which are the defaults of
    alpha: str | None = None  # the commands that apply the model

    @property
    def extractor(self) -> Extractor:
        return self.pipeline.extractor

    @property
    def scaler(self) -> Scaler:
        return self.pipeline.scaler

    @property
    def is_one_class(self) -> bool:
        return isinstance(self.classifier, OneClassEstimator)

    @property
    def has_area_limit(self) -> bool:
        """Whether the commands reject a tile over `tile_sizes.max_input_area`."""
        return self.tile_sizes.has_area_limit and not self.classifier.is_size_invariant

    def create_pixel_converter(self, allow_shift: bool) -> MetadataConverter:
        """Return the conversion of a file to the band order and scale of the training files."""
        checks = MetadataChecks.PREDICTION
        if allow_shift or self.file_metadata is None:
            checks = MetadataChecks.NONE
        expected = self.file_metadata or ImageMetadata(self.band_names)
        return MetadataConverter(expected, *self.extractor.pixel_format, checks)

    def get_read_options(self, nodata: float | None, alpha: str | None) -> dict[str, Any]:
        """Return the arguments by name, with the value of training in place of None."""
        return {"nodata": self.nodata if nodata is None else nodata, "alpha": alpha or self.alpha}

    def warn_if_sizes_differ(self, sizes: Iterable[Any]) -> None:
        if not self.classifier.is_size_invariant:
            self.tile_sizes.warn_if_different(sizes)

    def score_tiles(
        self, tiles: TileSource, convert_scores: Callable[[Array, TileValidity], Array]
    ) -> Array:
        """Score `tiles` in chunks, and concatenate the results of `convert_scores`."""
        pipeline = self.pipeline
        compute_features = pipeline.extractor.create_chunk_function(tiles)
        compute_scores = self.get_scorer(tiles.context.backend)

        def score_chunk(chunk: Chunk) -> Array:
            table = compute_features(chunk)
            return convert_scores(compute_scores(table), pipeline.get_validity(chunk, table))

        return run_chunks(tiles, score_chunk, self._memory_estimate)

    def predict_indices(self, tiles: TileSource, reject_threshold: float | None = None) -> Array:
        """Return each tile's index into the classes, UNLABELED or REJECTED."""
        if reject_threshold is None or self.novelty is None:
            return self._predict_tiles(tiles, PredictionFormat.INDICES)
        class_indices, _, novelty = self.predict_with_novelty(tiles)
        xp = np if isinstance(novelty, np.ndarray) else tiles.context.backend.xp
        return xp.where(novelty > reject_threshold, REJECTED, class_indices)

    def predict(self, tiles: TileSource, reject_threshold: float | None = None) -> Any:
        return self.get_labels(tiles.context.backend, self.predict_indices(tiles, reject_threshold))

    def get_labels(self, backend: Backend, class_indices: Array) -> Any:
        """Convert `class_indices` to labels. This synchronizes once if they are on the device."""
        is_text = self.classifier.classes_.dtype.kind not in "biuf"
        if is_text and not isinstance(class_indices, np.ndarray):
            class_indices = backend.to_host(class_indices)
        return select_labels(backend, self.get_label_table(class_indices), class_indices)

    def predict_proba(self, tiles: TileSource) -> Array:
        """Return float32 class probabilities, with NaN for an unlabeled tile."""
        return self._predict_tiles(tiles, PredictionFormat.PROBABILITIES)

    def predict_with_probabilities(self, tiles: TileSource) -> tuple[Array, Array]:
        """Return the results of `predict_indices` and `predict_proba`, computed in one pass."""
        predictions = self._predict_tiles(tiles, PredictionFormat.INDEX_AND_PROBABILITIES)
        return predictions[:, 0].astype(np.int64), predictions[:, 1:]

    def predict_with_novelty(self, tiles: TileSource) -> tuple[Array, Array, Array]:
        """Return the results of `predict_with_probabilities`, and the novelty of each tile.

        Nothing is rejected. The novelty of an unlabeled tile is NaN. This requires `novelty`.
        """
        assert self.novelty
        backend = tiles.context.backend
        kernels = load_kernels(backend, ClassifierKernels)
        compute_novelty = self.get_novelty_scorer(backend)
        predictions = self.score_tiles(
            tiles,
            lambda scores, validity: kernels.compute_predictions(
                scores,
                PredictionFormat.INDEX_AND_PROBABILITIES,
                validity,
                compute_novelty(validity.table),
            ),
        )
        return predictions[:, 0].astype(np.int64), predictions[:, 1:-1], predictions[:, -1]

    def compute_novelty(self, tiles: TileSource) -> Array:
        return self.predict_with_novelty(tiles)[2].copy()

    @property
    def label_dtype(self) -> np.dtype:
        """A dtype that can represent every class and the value for unlabeled tiles."""
        classes = self.classifier.classes_
        return np.dtype(np.int64) if classes.dtype.kind in "bu" else classes.dtype

    @cached_property
    def label_spec(self) -> OutputSpec:
        return OutputSpec(self.label_dtype)

    @cached_property
    def probability_spec(self) -> OutputSpec:
        return OutputSpec(np.float32, len(self.classifier.classes_))

    def get_label_table(self, class_indices: Array) -> np.ndarray:
        """Return the classes, plus the labels of the negative `class_indices` if there are any."""
        classes = self.classifier.classes_
        if int(class_indices.min()) >= 0:
            return classes
        unlabeled_value: Any = UNLABELED if classes.dtype.kind in "biuf" else ""
        if unlabeled_value in classes.tolist():
            raise InputError(
                "A tile is rejected or has too few valid pixels to be labeled, but the value for "
                f"unlabeled tiles, {unlabeled_value!r}, is also a class. Rename that class, or use "
                "predict_proba and compute_novelty."
            )
        rejected_value = ANOMALY_LABEL if self.is_one_class else unlabeled_value
        return np.array([*classes.tolist(), rejected_value, unlabeled_value])

    def get_scorer(self, backend: Backend) -> TableFunction:
        """Return the function from a feature table to scores. The first call uploads."""
        scorers = _scorers.setdefault(self, {})
        if backend not in scorers:
            scorers[backend] = self.classifier.create_scorer(backend, self.scaler.parameters)
        return scorers[backend]

    def get_novelty_scorer(self, backend: Backend) -> TableFunction:
        """Return the function from a feature table to its novelty. The first call uploads."""
        assert self.novelty
        scorers = _novelty_scorers.setdefault(self, {})
        if backend not in scorers:
            scorers[backend] = self.novelty.create_scorer(backend)
        return scorers[backend]

    @cached_property
    def _memory_estimate(self) -> MemoryEstimate:
        workspace_bytes = (
            self.classifier.estimate_workspace_bytes() + self.scaler.estimate_workspace_bytes()
        )
        if self.novelty:  # computed after the classifier has released its workspace
            workspace_bytes = max(workspace_bytes, self.novelty.estimate_workspace_bytes())
        return self.extractor.memory_estimate.add_item_bytes(workspace_bytes)

    def _predict_tiles(self, tiles: TileSource, output_format: PredictionFormat) -> Array:
        kernels = load_kernels(tiles.context.backend, ClassifierKernels)
        return self.score_tiles(
            tiles,
            lambda scores, validity: kernels.compute_predictions(scores, output_format, validity),
        )


def validate_reject_threshold(name: str, value: Any) -> float:
    """Return `value`, a nonnegative number. Infinity rejects nothing."""
    is_infinite = isinstance(value, float) and value == math.inf
    return value if is_infinite else validate_float(name, value, 0)
