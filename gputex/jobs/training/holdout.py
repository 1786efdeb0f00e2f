"""Score a saved model, or a recipe that is trained on the train split, on held-out files."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gputex.classifiers.base import check_classes
from gputex.errors import InputError, emit_warning
from gputex.io.sources import FileListing, LabeledFiles
from gputex.io.sources.conventions import SPLIT_NAMES, parse_split_name
from gputex.jobs.reading.dataset_reader import DatasetReader, ProgressCallback
from gputex.jobs.reading.model_input import create_model_reader
from gputex.jobs.reading.tiling import TilingOptions
from gputex.jobs.reading.working_size import warn_if_pixel_sizes_differ
from gputex.jobs.training.folds import find_cross_fold_duplicates
from gputex.jobs.training.labeled_data import list_splits, select_split, select_training_files
from gputex.jobs.training.labeled_tiles import LabeledTiles, read_labeled_tiles
from gputex.jobs.training.metrics import Evaluation
from gputex.jobs.training.predictions import (
    compute_prediction_rows,
    decode_prediction_rows,
    list_class_names,
)
from gputex.jobs.training.robustness import measure_robustness
from gputex.jobs.training.tile_selection import TileSelection
from gputex.jobs.training.training_set import compute_training_set
from gputex.models.input_shift import check_model_input
from gputex.models.model import Model
from gputex.models.recipe import Recipe
from gputex.validation import validate_choice


class HoldoutJob(NamedTuple):
    files: LabeledFiles
    tiling: TilingOptions
    split_name: str | None  # None selects test, or else valid
    reject_threshold: float
    allow_shift: bool
    progress: ProgressCallback
    robustness_progress: Callable[[float], None] | None = None  # None measures no robustness

    def select_test_files(self) -> tuple[LabeledFiles, str | None]:
        if not self.files.splits:
            return self.files, None
        split_name = self.split_name or list_splits(self.files)[-1]
        split_name = validate_choice(
            "--split", parse_split_name(split_name) or split_name, SPLIT_NAMES
        )
        return select_split(self.files, split_name), split_name


def evaluate_model(job: HoldoutJob, model: Model, channel_axis: int | None) -> Evaluation:
    """Score `model`, whose file records `channel_axis`."""
    return _score_model(job, model, channel_axis, None)


def evaluate_splits(job: HoldoutJob, recipe: Recipe) -> Evaluation:
    """Train `recipe` on the train split, and score it on the held-out split."""
    training_files, (_, split_name) = select_training_files(job.files), job.select_test_files()
    if split_name == "train":
        raise InputError("--split train requires --model. Pass --split valid or --split test.")
    check_classes(sorted(set(training_files.labels)))
    training_set = compute_training_set(training_files, recipe, job.tiling, job.progress, True)
    model = training_set.train_model()
    evaluation = _score_model(job, model, None, training_set.tiles)
    evaluation.excluded_perturbations = training_set.list_excluded_perturbations(model)
    return evaluation


def _score_model(
    job: HoldoutJob, model: Model, channel_axis: int | None, training_tiles: LabeledTiles | None
) -> Evaluation:
    files, _ = job.select_test_files()
    check_test_classes(set(files.labels), list_class_names(model))
    task_reader = create_model_reader(model, channel_axis, job.tiling, job.allow_shift)
    selection = TileSelection(files, task_reader.tiling)
    task_reader = replace(task_reader, tiling=selection.tiling)
    with DatasetReader(FileListing(entries=selection.entries), task_reader) as reader:
        first_tiles = next(reader.sample_tiles(1))
        check_model_input(model, first_tiles.pixel_format, reader.sample_tiles, job.allow_shift)
        compute_rows = partial(compute_prediction_rows, model)
        tiles, rows = read_labeled_tiles(
            reader, selection, compute_rows, job.progress, training_tiles is not None
        )
    warn_if_pixel_sizes_differ(reader.file_metadata, model, None)
    return create_evaluation(job, model, tiles, rows, training_tiles)


def create_evaluation(
    job: HoldoutJob,
    model: Model,
    tiles: LabeledTiles,
    rows: np.ndarray,
    training_tiles: LabeledTiles | None,
) -> Evaluation:
    """Score the `rows` that `compute_prediction_rows` returned for the test `tiles`."""
    files, split_name = job.select_test_files()
    model.warn_if_sizes_differ(tiles.size_counts)
    if not len(rows):
        raise InputError("No test tile has enough valid pixels. Check the masks and nodata value.")
    is_duplicate = _find_duplicates(tiles, training_tiles)
    tiles, rows = tiles.select_rows(~is_duplicate), rows[~is_duplicate]
    scope = f"{len(rows):,} tiles" + (f" of the {split_name} split" if split_name else "")
    evaluation = Evaluation(
        tiles,
        decode_prediction_rows(model, rows, job.reject_threshold),
        "model" if training_tiles is None else "split",
        f"Scored the model on {scope}."
        if training_tiles is None
        else f"Trained on {len(training_tiles.labels):,} tiles of the train split, and tested on "
        f"{scope}.",
        split_name,
        duplicate_count=int(is_duplicate.sum()),
    )
    if split_name not in (None, "train"):
        evaluation.description += _describe_shared_groups(job.files.select_split("train"), files)
    if job.robustness_progress:
        fold_indices = np.zeros(len(rows), int)
        evaluation.robustness = measure_robustness(
            tiles, fold_indices, {0: model}, job.reject_threshold, job.robustness_progress
        )
    return evaluation


def check_test_classes(labels: set[str], class_names: list[str]) -> None:
    if not (unknown_labels := sorted(labels.difference(class_names))):
        return
    message = (
        f"The model has no class {', '.join(map(repr, unknown_labels[:10]))}; its classes include "
        f"{', '.join(map(repr, class_names[:10]))}."
    )
    if len(unknown_labels) == len(labels):
        raise InputError(f"{message} Use the model's class names as labels.")
    emit_warning(f"{message} Tiles with such a label count as errors.")


def _find_duplicates(tiles: LabeledTiles, training_tiles: LabeledTiles | None) -> np.ndarray:
    """Return a mask of the `tiles` that are also among `training_tiles`."""
    if training_tiles is None:
        return np.zeros(len(tiles.labels), bool)
    assert tiles.digests is not None and training_tiles.digests is not None
    digests = np.concatenate([training_tiles.digests, tiles.digests])
    is_test = np.arange(len(digests)) >= len(training_tiles.digests)
    is_duplicate = find_cross_fold_duplicates(digests, is_test)[is_test]
    if is_duplicate.all():
        raise InputError("Every test tile is a duplicate of a training tile. Add other images.")
    return is_duplicate


def _describe_shared_groups(training_files: LabeledFiles, test_files: LabeledFiles) -> str:
    shared_groups = set(training_files.groups or ()) & set(test_files.groups or ()) - {""}
    if not shared_groups:
        return ""
    return (
        f" The train split contains {len(shared_groups):,} of the test groups, such as "
        f"{min(shared_groups)!r}, so the scores are optimistic. Without --model, --no-splits "
        "cross-validates by group."
    )
