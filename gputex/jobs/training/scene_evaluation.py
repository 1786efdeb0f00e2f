"""Cross-validate a recipe, or score a model, on annotated slides or scenes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from gputex.domains.extractor import Extractor
from gputex.errors import InputError
from gputex.inputs.tile_sources import TileSource
from gputex.inputs.validation import open_tiles
from gputex.io.sources import LabeledFiles
from gputex.jobs.reading.dataset_reader import ProgressCallback
from gputex.jobs.reading.model_input import create_model_reader
from gputex.jobs.reading.task_reader import TaskReader
from gputex.jobs.reading.tiling import TilingOptions
from gputex.jobs.reading.working_size import warn_if_pixel_sizes_differ
from gputex.jobs.training.annotated_scenes import (
    SamplingOptions,
    SceneWindows,
    sample_training_windows,
    sample_windows,
)
from gputex.jobs.training.evaluation import CrossValidationOptions, Folds, cross_validate_folds
from gputex.jobs.training.holdout import HoldoutJob, check_test_classes, create_evaluation
from gputex.jobs.training.labeled_data import check_groups, select_training_files
from gputex.jobs.training.labeled_tiles import LabeledTiles, RowFunction, compute_tile_digests
from gputex.jobs.training.metrics import Evaluation
from gputex.jobs.training.predictions import compute_prediction_rows, list_class_names
from gputex.jobs.training.scene_folds import assign_groups, assign_window_folds
from gputex.jobs.training.training_set import TrainingSet, compute_augmented_rows, split_columns
from gputex.models.fitting import check_labels
from gputex.models.input_shift import check_model_input
from gputex.models.model import Model
from gputex.models.recipe import Recipe
from gputex.quantization.sampling import create_tile_sampler


def cross_validate_scenes(
    sampling: SamplingOptions,
    fold_unit: str | None,
    files: LabeledFiles,
    recipe: Recipe,
    tiling: TilingOptions,
    options: CrossValidationOptions,
    progress: ProgressCallback,
    fold_progress: Callable[[float], None],
    robustness_progress: Callable[[float], None] | None = None,
) -> tuple[Evaluation, TrainingSet]:
    """Cross-validate like `cross_validate_files`, with folds by slide, polygon or block."""
    fold_count, seed, _ = options.validate_values()
    check_groups(files)
    windows = sample_training_windows(files, tiling, sampling)
    unit, groups = assign_groups(windows, fold_unit)
    positions = np.column_stack([windows.file_indices, windows.corners])
    window = windows.stack.pixels.shape[1]
    fold_indices, split_classes = assign_window_folds(
        windows.labels.astype(str), groups, positions, window, fold_count, seed
    )
    training_set = _compute_training_set(windows, recipe, tiling, progress)
    rows = training_set.tiles.tile_indices
    training_set = training_set.select_rows(fold_indices[rows] >= 0)
    overlap_count, rows = int((fold_indices[rows] < 0).sum()), training_set.tiles.tile_indices
    unit_name = "group" if unit == "slide" else unit
    unit_summary = f"{len(np.unique(groups[rows])):,} {unit_name}s"
    unit_summary += f" from {files.group_origin}" * (unit == "slide")
    folds = Folds(fold_indices[rows], unit_name, unit_summary, split_classes)
    evaluation, training_set = cross_validate_folds(
        training_set, folds, options, fold_progress, robustness_progress
    )
    evaluation.tiles = evaluation.tiles._replace(group_names=groups[evaluation.tiles.tile_indices])
    if overlap_count:
        evaluation.description += (
            f" {overlap_count:,} additional tiles were excluded, because they overlap a tile of "
            "another fold."
        )
    return evaluation, training_set


def evaluate_splits(job: HoldoutJob, sampling: SamplingOptions, recipe: Recipe) -> Evaluation:
    """Train `recipe` on the scenes of the train split, and score it on the held-out split."""
    if job.select_test_files()[1] == "train":
        raise InputError("--split train requires --model. Pass --split valid or --split test.")
    windows = sample_training_windows(select_training_files(job.files), job.tiling, sampling)
    training_set = _compute_training_set(windows, recipe, job.tiling, job.progress)
    return evaluate_model(job, sampling, training_set.train_model(), None, training_set.tiles)


def evaluate_model(
    job: HoldoutJob,
    sampling: SamplingOptions,
    model: Model,
    channel_axis: int | None,
    training_tiles: LabeledTiles | None = None,
) -> Evaluation:
    """Score `model`, whose file records `channel_axis`, on windows of its training size."""
    tiling = replace(job.tiling, tile=job.tiling.tile or min(model.tile_sizes.most_common))
    reader = create_model_reader(model, channel_axis, tiling, job.allow_shift)
    files, _ = job.select_test_files()
    windows = sample_windows(files, reader.tiling, sampling, reader.convert_pixels)
    warn_if_pixel_sizes_differ(windows.all_metadata, model, None)
    check_test_classes(set(windows.labels.astype(str).tolist()), list_class_names(model))
    with open_tiles(*windows.stack, channel_axis=-1) as source:
        check_model_input(model, source.pixel_format, create_tile_sampler(source), job.allow_shift)
        compute_rows = partial(compute_prediction_rows, model)
        tiles, rows = _compute_window_rows(windows, source, reader, compute_rows, job.progress)
    groups = assign_groups(windows, None)[1]
    tiles = tiles._replace(group_names=groups[tiles.tile_indices])
    return create_evaluation(job, model, tiles, rows, training_tiles)


def _compute_training_set(
    windows: SceneWindows, recipe: Recipe, tiling: TilingOptions, progress: ProgressCallback
) -> TrainingSet:
    recipe.scaling.validate_log_features(recipe.families)
    reader = TaskReader(replace(tiling, tile=windows.stack.pixels.shape[1]))
    with open_tiles(*windows.stack, channel_axis=-1) as source:
        extractor = Extractor.fit(recipe.families, source, recipe.preprocessing, is_training=True)
        compute_rows = partial(compute_augmented_rows, recipe, extractor)
        tiles, table = _compute_window_rows(windows, source, reader, compute_rows, progress)
    check_labels(np.unique(windows.labels.astype(str)), np.unique(tiles.labels))
    table, copies = split_columns(table, len(extractor.features))
    image_ids = windows.neighborhood_ids[tiles.tile_indices]
    return TrainingSet(recipe, extractor, tiles, table, copies, image_ids, windows.metadata)


def _compute_window_rows(
    windows: SceneWindows,
    source: TileSource,
    reader: TaskReader,
    compute_rows: RowFunction,
    progress: ProgressCallback,
) -> tuple[LabeledTiles, np.ndarray]:
    """Return the usable windows of `source`, and their rows from `compute_rows`."""
    table, is_usable = compute_rows(source)
    progress(1, len(is_usable))
    tiles = LabeledTiles(
        windows.files.entries,
        reader,
        source.count_sizes(),
        excluded_count=int((~is_usable).sum()),
        labels=windows.labels.astype(str),
        group_names=windows.get_slide_groups(),
        file_indices=windows.file_indices,
        tile_indices=np.arange(len(is_usable)),
        positions={"row": windows.input_corners[:, 0], "col": windows.input_corners[:, 1]},
        digests=np.array(compute_tile_digests(source)),
        windows=windows.stack,
    )
    return tiles.select_rows(is_usable), table
