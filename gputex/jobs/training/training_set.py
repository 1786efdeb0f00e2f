"""Compute the features of labeled files, for training or cross-validation."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gputex.classifiers.row_metadata import RowMetadata
from gputex.domains.extractor import Extractor
from gputex.inputs.tile_sources import TileSource
from gputex.io.image_metadata import ImageMetadata
from gputex.io.sources import FileListing, LabeledFiles
from gputex.jobs.reading.dataset_reader import DatasetReader, ProgressCallback, run_with_reader
from gputex.jobs.reading.job_metadata import get_training_metadata, set_reference_metadata
from gputex.jobs.reading.task_reader import TaskReader
from gputex.jobs.reading.tiling import TilingOptions
from gputex.jobs.reading.working_size import set_training_size
from gputex.jobs.training.labeled_tiles import LabeledTiles, compute_digest, read_labeled_tiles
from gputex.jobs.training.tile_selection import TileSelection
from gputex.models.fitting import (
    check_labels,
    compute_augmented_copies,
    compute_training_rows,
    fit_model_to_table,
)
from gputex.models.input_checks import TileSizes
from gputex.models.model import Model
from gputex.models.perturbation_selection import AugmentedCopies
from gputex.models.recipe import Recipe


class TrainingSet(NamedTuple):
    """The features of the usable tiles."""

    recipe: Recipe
    extractor: Extractor
    tiles: LabeledTiles
    table: np.ndarray
    copies: AugmentedCopies
    image_ids: np.ndarray  # equal for the tiles of an image and of its duplicates
    file_metadata: ImageMetadata

    @property
    def tile_sizes(self) -> TileSizes:
        return TileSizes.from_counts(self.tiles.size_counts, self.tiles.tiling.tile is not None)

    def select_rows(self, rows: np.ndarray) -> "TrainingSet":
        return self._replace(
            tiles=self.tiles.select_rows(rows),
            table=self.table[rows],
            copies=self.copies.select_rows(rows),
            image_ids=self.image_ids[rows],
        )

    def train_model(self, row_indices: np.ndarray | slice = slice(None)) -> Model:
        """Train a model on `row_indices`. A slice may overwrite `table`; an array copies it."""
        model = fit_model_to_table(
            self.recipe,
            self.extractor,
            self.table[row_indices],
            self.tiles.labels[row_indices],
            self.tile_sizes,
            RowMetadata(self.tiles.group_names, image_ids=self.image_ids).select_rows(row_indices),
            self.copies.select_rows(row_indices),
        )
        return self.record_input(model)

    def record_input(self, model: Model) -> Model:
        """Return `model` with the metadata and read options of the training files."""
        tiling = self.tiles.tiling
        return replace(
            model, file_metadata=self.file_metadata, nodata=tiling.nodata, alpha=tiling.alpha
        )

    def list_excluded_perturbations(self, model: Model) -> list[str]:
        """Return the perturbations that automatic augmentation excluded when fitting `model`."""
        retained_names = model.recipe.augmentation.names
        return [name for name in self.recipe.augmentation.names if name not in retained_names]


def compute_training_set(
    labeled_files: LabeledFiles,
    recipe: Recipe,
    tiling: TilingOptions,
    progress: ProgressCallback,
    with_digests: bool = False,
) -> TrainingSet:
    classes = sorted(set(labeled_files.labels))
    check_labels(classes, classes)
    recipe.scaling.validate_log_features(recipe.families)
    requested_size = tiling.pixel_size
    tiling = set_training_size(tiling.validate_stride(), labeled_files.entries)
    selection = TileSelection(labeled_files, tiling, tiling.pixel_size != requested_size)

    def compute_features(reader: DatasetReader) -> TrainingSet:
        converter = set_reference_metadata(reader, is_training=True)
        extractor = Extractor.fit(recipe.families, reader.sample_tiles, recipe.preprocessing, True)
        tiles, table = read_labeled_tiles(
            reader,
            selection,
            partial(compute_augmented_rows, recipe, extractor),
            progress,
            with_digests,
        )
        check_labels(classes, np.unique(tiles.labels))
        table, copies = split_columns(table, len(extractor.features))
        return TrainingSet(
            recipe,
            extractor,
            tiles,
            table,
            copies,
            _assign_image_ids(tiles, table),
            get_training_metadata(reader, converter),
        )

    return run_with_reader(
        FileListing(entries=selection.entries), TaskReader(selection.tiling), compute_features
    )


def compute_augmented_rows(
    recipe: Recipe, extractor: Extractor, tiles: TileSource
) -> tuple[np.ndarray, np.ndarray]:
    table, is_usable = compute_training_rows(recipe, extractor, tiles)
    if recipe.augmentation.copies:
        table = _join_columns(table, compute_augmented_copies(recipe, extractor, tiles, is_usable))
    return table, is_usable


def _join_columns(table: np.ndarray, copies: AugmentedCopies) -> np.ndarray:
    """Append each copy's features and flags to its tile's row, so that they are sorted together."""
    copy_rows = np.concatenate([copies.table, copies.flags[..., None]], axis=2)
    return np.hstack([table, *copy_rows.swapaxes(0, 1)], dtype=np.float32)


def split_columns(table: np.ndarray, feature_count: int) -> tuple[np.ndarray, AugmentedCopies]:
    """Invert `_join_columns`. A table of only `feature_count` columns has no copies."""
    copy_rows = table[:, feature_count:].reshape(len(table), -1, feature_count + 1)
    flags = copy_rows[..., -1].astype(np.uint8)
    return table[:, :feature_count], AugmentedCopies(copy_rows[..., :-1], flags)


def _assign_image_ids(tiles: LabeledTiles, table: np.ndarray) -> np.ndarray:
    """Return an image ID per row. Images whose tiles have identical features share an ID."""
    is_first_tile = np.ones(len(table), bool)
    is_first_tile[1:] = np.diff(tiles.file_indices) != 0
    if "index" in tiles.positions:
        is_first_tile[1:] |= np.diff(tiles.positions["index"]) != 0
    starts = np.flatnonzero(is_first_tile)
    digests = [compute_digest(rows) for rows in np.split(table, starts[1:])]
    # Use the index of the first duplicate, so folds do not depend on feature rounding.
    _, first_indices, digest_indices = np.unique(digests, return_index=True, return_inverse=True)
    return first_indices[digest_indices][np.cumsum(is_first_tile) - 1]
