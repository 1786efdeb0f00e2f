"""Cross-validate a recipe on labeled files."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.model_selection import PredefinedSplit

from gputex.classifiers.base import check_classes
from gputex.classifiers.nystrom import interleave_classes
from gputex.classifiers.search import FeatureSet, best_feature_sets
from gputex.errors import InputError
from gputex.io.sources import LabeledFiles
from gputex.jobs.reading.dataset_reader import ProgressCallback
from gputex.jobs.reading.tiling import TilingOptions
from gputex.jobs.training.folds import (
    assign_folds_by_group,
    assign_folds_by_image,
    find_cross_fold_duplicates,
)
from gputex.jobs.training.labeled_data import check_groups
from gputex.jobs.training.metrics import Evaluation
from gputex.jobs.training.predictions import Predictions, predict_rows
from gputex.jobs.training.robustness import measure_robustness
from gputex.jobs.training.training_set import TrainingSet, compute_training_set
from gputex.models.recipe import Recipe
from gputex.models.scaling import Scaler
from gputex.validation import validate_integer

MAX_FOLDS = 100
MAX_SEARCH_TILES = 2000


class CrossValidationOptions(NamedTuple):
    fold_count: int = 5
    seed: int = 0
    reject_threshold: float = 1

    def validate_values(self) -> "CrossValidationOptions":
        fold_count = validate_integer("--folds", self.fold_count, 2, MAX_FOLDS)
        return self._replace(fold_count=fold_count, seed=validate_integer("--seed", self.seed, 0))


class Folds(NamedTuple):
    indices: np.ndarray  # one per row
    unit_name: str  # of what is in only one fold, such as "image"
    unit_summary: str  # the number of units, and their origin
    split_classes: list[str]  # those with only one unit


def cross_validate_files(
    files: LabeledFiles,
    recipe: Recipe,
    tiling: TilingOptions,
    options: CrossValidationOptions,
    progress: ProgressCallback,
    fold_progress: Callable[[float], None],
    robustness_progress: Callable[[float], None] | None = None,
) -> tuple[Evaluation, TrainingSet]:
    """Cross-validate, and also measure robustness unless `robustness_progress` is None."""
    fold_count, seed, _ = options.validate_values()
    check_groups(files)
    check_classes(sorted(set(files.labels)))
    training_set = compute_training_set(files, recipe, tiling, progress, with_digests=True)
    tiles, image_ids = training_set.tiles, training_set.image_ids
    if tiles.group_names is None:
        fold_indices, split_classes = assign_folds_by_image(
            tiles.labels, image_ids, fold_count, seed
        )
        unit_name, unit_summary = "image", f"{len(np.unique(image_ids)):,} distinct images"
    else:
        fold_indices, split_classes = assign_folds_by_group(
            tiles.labels, image_ids, tiles.group_names, fold_count, seed
        )
        unit_name = "group"
        unit_summary = f"{len(np.unique(tiles.group_names)):,} groups from {files.group_origin}"
    folds = Folds(fold_indices, unit_name, unit_summary, split_classes)
    return cross_validate_folds(training_set, folds, options, fold_progress, robustness_progress)


def cross_validate_folds(
    training_set: TrainingSet,
    folds: Folds,
    options: CrossValidationOptions,
    fold_progress: Callable[[float], None],
    robustness_progress: Callable[[float], None] | None,
) -> tuple[Evaluation, TrainingSet]:
    """Return the evaluation, and `training_set` without the duplicates that were excluded."""
    fold_indices, unit_name, unit_summary, split_classes = folds
    tiles, classes = training_set.tiles, set(training_set.tiles.labels.tolist())
    assert tiles.digests is not None
    is_duplicate = find_cross_fold_duplicates(tiles.digests, fold_indices)
    if is_duplicate.any():
        training_set = training_set.select_rows(~is_duplicate)
        tiles, fold_indices = training_set.tiles, fold_indices[~is_duplicate]
        if missing_classes := sorted(classes - set(tiles.labels)):
            raise InputError(
                f"Every tile of class {missing_classes[0]!r} is a duplicate of a tile of another "
                "class. Remove the duplicates."
            )

    nonempty_folds, row_count = np.unique(fold_indices), len(fold_indices)
    predictions = Predictions(np.empty_like(tiles.labels), *np.empty((2, row_count), np.float32))
    fold_models, excluded_perturbations = {}, set[str]()
    for completed_count, fold_index in enumerate(nonempty_folds, start=1):
        is_held_out = fold_indices == fold_index
        if len(np.unique(tiles.labels[~is_held_out])) < 2:
            raise InputError(
                f"Holding out one fold of the {unit_summary} leaves fewer than two classes to "
                f"train on. Add more {unit_name}s"
                f"{' that are not duplicates' if is_duplicate.any() else ''}."
            )
        model = training_set.train_model(~is_held_out)
        fold_predictions = predict_rows(
            model, training_set.table[is_held_out], options.reject_threshold
        )
        for column, fold_column in zip(predictions, fold_predictions, strict=True):
            column[is_held_out] = fold_column
        excluded_perturbations |= set(training_set.list_excluded_perturbations(model))
        if robustness_progress is not None:
            fold_models[fold_index] = model
        fold_progress(completed_count / len(nonempty_folds))

    description = (
        f"{len(nonempty_folds)} folds over {row_count:,} tiles of {unit_summary}; "
        f"each {unit_name} is in one fold."
    )
    if split_classes:
        description += (
            f" These classes have only one {unit_name}, which was split across folds, "
            f"so their scores are optimistic: {', '.join(split_classes)}."
        )
    evaluation = Evaluation(
        tiles,
        predictions,
        "cross_validation",
        description,
        fold_indices=fold_indices,
        duplicate_count=int(is_duplicate.sum()),
        excluded_perturbations=sorted(excluded_perturbations),
    )
    if robustness_progress is not None:
        evaluation.robustness = measure_robustness(
            tiles, fold_indices, fold_models, options.reject_threshold, robustness_progress
        )
    return evaluation, training_set


def search_feature_sets(
    training_set: TrainingSet, fold_indices: np.ndarray, classifier: str
) -> dict[int, list[FeatureSet]]:
    """Return the best feature sets for `classifier`, by set size.

    The search uses a class-balanced sample of at most `MAX_SEARCH_TILES` tiles.
    """
    classes, class_indices = np.unique(training_set.tiles.labels, return_inverse=True)
    row_indices = np.sort(
        interleave_classes(class_indices, np.random.default_rng(0))[:MAX_SEARCH_TILES]
    )
    table = Scaler.fit(
        training_set.recipe.scaling,
        training_set.extractor.features,
        training_set.table[row_indices],
    ).transform(training_set.table[row_indices])
    # The cost of each set is quadratic in the number of classes.
    max_set_count = min(5000, 1_000_000 // len(classes) ** 2 + 1)
    return best_feature_sets(
        table,
        class_indices[row_indices],
        classifier,
        names=training_set.extractor.names,
        keep=3,
        max_sets=max_set_count,
        cv=PredefinedSplit(fold_indices[row_indices]),
    )
