"""Train a one-class model on images without defects."""

from pathlib import Path

from gputex.classifiers.one_class import NORMAL_LABEL
from gputex.io.sources import LabeledFiles, list_unlabeled_files
from gputex.jobs.reading.dataset_reader import ProgressCallback
from gputex.jobs.reading.tiling import TilingOptions
from gputex.jobs.training.labeled_data import (
    DataOptions,
    apply_group_options,
    select_training_files,
)
from gputex.jobs.training.training_set import TrainingSet, compute_training_set
from gputex.models.model import Model
from gputex.models.model_file import write_model
from gputex.models.one_class import fit_one_class_model
from gputex.models.recipe import Recipe


def list_normal_files(data_path: Path, options: DataOptions) -> LabeledFiles:
    """Return the images in `data_path` or its train split, with the label "normal"."""
    files = list_unlabeled_files(data_path, options.source_options, NORMAL_LABEL)
    if options.ignores_splits or len(set(files.splits or ())) < 2:
        files = files._replace(splits=None)
    return select_training_files(apply_group_options(files, options))


def train_one_class_model(
    files: LabeledFiles,
    output_path: Path,
    recipe: Recipe,
    tiling: TilingOptions,
    progress: ProgressCallback,
) -> tuple[TrainingSet, Model]:
    """Train on `files`. If they have no groups, each image is one group."""
    recipe = recipe.replace_components(augment=False)
    training_set = compute_training_set(files, recipe, tiling, progress)
    model = fit_one_class_model(
        recipe,
        training_set.extractor,
        training_set.table,
        training_set.tile_sizes,
        training_set.image_ids if files.groups is None else training_set.tiles.group_names,
    )
    model = training_set.record_input(model)
    write_model(output_path, model, channel_axis=None)
    return training_set, model
