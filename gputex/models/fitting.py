"""Fit a recipe to labeled tiles, or to their feature table."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gputex.backends import load_kernels, to_numpy
from gputex.backends.base import Array
from gputex.backends.protocols.classifiers import ClassifierKernels
from gputex.classifiers.row_metadata import NO_METADATA, RowMetadata
from gputex.domains.extractor import Extractor
from gputex.errors import InputError
from gputex.execution.chunk_loop import run_chunks
from gputex.inputs.tile_sources import Chunk, TileSource
from gputex.models.augmentation import Augmenter, create_tile_source, iter_image_blocks, map_images
from gputex.models.augmentation_config import PERTURBATION_NAMES
from gputex.models.feature_pipeline import FeaturePipeline, get_tile_validity
from gputex.models.input_checks import TileSizes
from gputex.models.model import Model
from gputex.models.novelty_fitting import fit_classifier_novelty
from gputex.models.perturbation_selection import (
    AugmentedCopies,
    sample_selection_rows,
    select_excluded_flags,
)
from gputex.models.recipe import Recipe
from gputex.models.scaling import Scaler

MAX_CLASSES = 4096


def fit_model(
    recipe: Recipe,
    tiles: TileSource,
    labels: np.ndarray,
    groups: np.ndarray | None = None,
    sample_weight: np.ndarray | None = None,
    neighborhood_ids: np.ndarray | None = None,
) -> Model:
    """Fit `recipe` to `tiles`. The other arguments have one validated value per tile.

    `neighborhood_ids` is set if the tiles are windows of a scene, and equal for adjacent windows.
    A tile with a `sample_weight` of 0 is excluded.
    """
    recipe.scaling.validate_log_features(recipe.families)
    metadata = RowMetadata(groups, sample_weight, neighborhood_ids)
    if sample_weight is not None and not sample_weight.all():
        rows = np.flatnonzero(sample_weight)
        if len(missing_classes := np.setdiff1d(labels, labels[rows])):
            raise InputError(
                f"sample_weight is 0 for every tile of class {str(missing_classes[0])!r}. "
                "Give a tile of that class a positive weight, or remove the class."
            )
        tiles, labels, metadata = tiles.take(rows), labels[rows], metadata.select_rows(rows)
    extractor = Extractor.fit(recipe.families, tiles, recipe.preprocessing, is_training=True)
    table, is_valid = compute_training_rows(recipe, extractor, tiles)
    check_labels(np.unique(labels), np.unique(labels[is_valid]))
    return fit_model_to_table(
        recipe,
        extractor,
        table,
        labels[is_valid],
        TileSizes.from_counts(tiles.count_sizes(), is_tiled=neighborhood_ids is not None),
        metadata.select_rows(is_valid),
        compute_augmented_copies(recipe, extractor, tiles, is_valid),
    )


def fit_model_to_table(
    recipe: Recipe,
    extractor: Extractor,
    table: np.ndarray,
    labels: np.ndarray,
    tile_sizes: TileSizes,
    metadata: RowMetadata = NO_METADATA,
    copies: AugmentedCopies | None = None,
) -> Model:
    """Fit `recipe` to `table`, the rows from `compute_training_rows`. It may be overwritten."""
    # Imported here because prediction must not load scikit-learn.
    from sklearn.base import clone

    from gputex.classifiers.estimators import convert_to_estimator

    class_indices = np.unique(labels, return_inverse=True)[1]
    if copies is not None and copies.flags.any():
        excluded_flags = 0
        if recipe.augmentation.is_automatic:
            excluded_flags = _find_excluded_flags(recipe, extractor, table, copies, class_indices)
        recipe = replace(recipe, augmentation=recipe.augmentation.exclude_flags(excluded_flags))
        is_usable = copies.get_usable_mask(excluded_flags)
        metadata = metadata.append_copies(len(table), is_usable.nonzero()[0])
        table = np.concatenate([table, copies.table[is_usable]])
        labels, class_indices = labels[metadata.source_rows], class_indices[metadata.source_rows]

    scaler = Scaler.fit(recipe.scaling, extractor.features, table)
    novelty = fit_classifier_novelty(
        extractor, table, class_indices, scaler.parameters, tile_sizes, metadata
    )
    classifier = clone(convert_to_estimator(recipe.classifier))
    classifier.fit_with_metadata(scaler.transform(table, in_place=True), labels, metadata)
    pipeline = FeaturePipeline(extractor, scaler, recipe.min_valid)
    return Model(recipe, pipeline, classifier, tile_sizes, novelty=novelty)


def _find_excluded_flags(
    recipe: Recipe,
    extractor: Extractor,
    table: np.ndarray,
    copies: AugmentedCopies,
    class_indices: np.ndarray,
) -> int:
    rows = sample_selection_rows(class_indices)
    if not len(rows):  # every class is too small to test
        return (1 << len(PERTURBATION_NAMES)) - 1
    table, copies = table[rows], copies.select_rows(rows)
    scaler = Scaler.fit(recipe.scaling, extractor.features, table)
    copy_table = scaler.transform(copies.table.reshape(-1, table.shape[1]))
    copies = copies._replace(table=copy_table.reshape(copies.table.shape))
    return select_excluded_flags(scaler.transform(table), copies, class_indices[rows])


def compute_augmented_copies(
    recipe: Recipe, extractor: Extractor, tiles: TileSource, is_valid: np.ndarray
) -> AugmentedCopies:
    """Return the features of the copies of the tiles where `is_valid` is True.

    Only one block of perturbed pixels is in memory at a time.
    """
    shape = (tiles.item_count, recipe.augmentation.copies)
    copies = AugmentedCopies(
        np.zeros((*shape, len(extractor.features)), np.float32), np.zeros(shape, np.uint8)
    )
    augmenter, start = Augmenter(recipe.augmentation, extractor), 0
    for images in iter_image_blocks(tiles) if recipe.augmentation.copies else ():
        for copy_index in range(recipe.augmentation.copies):
            create_copy = partial(augmenter.create_copy, copy_index=copy_index)
            perturbed_images, flags = zip(
                *map_images(create_copy, images, tiles.context.thread_count), strict=True
            )
            table, is_usable = compute_training_rows(
                recipe, extractor, create_tile_source(tiles, perturbed_images)
            )
            rows = start + np.flatnonzero(is_usable)
            copies.table[rows, copy_index] = table
            copies.flags[rows, copy_index] = np.array(flags)[is_usable]
        start += len(images)
    return copies if is_valid.all() else copies.select_rows(is_valid)


def compute_training_rows(
    recipe: Recipe, extractor: Extractor, tiles: TileSource
) -> tuple[Any, np.ndarray]:
    """Return the feature rows of the valid tiles and a mask of those tiles, as host arrays."""
    kernels = load_kernels(tiles.context.backend, ClassifierKernels)
    compute_features = extractor.create_chunk_function(tiles)

    def compute_rows(chunk: Chunk) -> Array:
        table = compute_features(chunk)
        validity = get_tile_validity(recipe.preprocessing, recipe.min_valid, chunk, table)
        return kernels.append_validity_column(validity)

    feature_rows = to_numpy(run_chunks(tiles, compute_rows, extractor.memory_estimate))
    is_valid = feature_rows[:, -1] != 0
    return feature_rows[:, :-1] if is_valid.all() else feature_rows[is_valid, :-1], is_valid


def check_labels(classes: Any, valid_classes: Any) -> None:
    """Raise InputError if there are too many `classes`, or any is not in `valid_classes`."""
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"At most {MAX_CLASSES:,} classes are supported, got {len(classes):,}. "
            "Check the labels."
        )
    if missing_classes := sorted(set(classes) - set(valid_classes)):
        raise InputError(
            f"No tile of class {str(missing_classes[0])!r} has enough valid pixels. "
            "Check its masks, nodata value and tile size, and min_valid. "
            "Edge features require every pixel to be valid."
        )
