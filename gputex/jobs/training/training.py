"""Train a model on labeled files."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gputex.classifiers.base import check_classes
from gputex.errors import InputError
from gputex.io.sources import LabeledFiles
from gputex.io.writers.atomic import check_output
from gputex.jobs.reading.dataset_reader import ProgressCallback
from gputex.jobs.reading.tiling import TilingOptions
from gputex.jobs.training.labeled_data import select_training_files
from gputex.jobs.training.training_set import TrainingSet, compute_training_set
from gputex.models.model import Model
from gputex.models.model_file import write_model
from gputex.models.recipe import Recipe
from gputex.validation import validate_integer, validate_unique


def load_training_recipe(recipe_name: str | None, bands: Sequence[int] | None) -> Recipe:
    """Load the recipe `recipe_name`, restricted to the 1-based `bands` unless that is None."""
    recipe = Recipe.load(recipe_name)
    if bands is None:
        return recipe
    channels = [
        validate_integer("--bands", band, 1) - 1 for band in validate_unique("--bands", bands)
    ]
    return replace(recipe, preprocessing=replace(recipe.preprocessing, channels=channels))


def check_model_path(output_path: Path, overwrite: bool, inputs: Sequence[str | Path]) -> None:
    if output_path.suffix.lower() != ".npz":
        raise InputError(f"The model path must end in .npz, got {output_path}.")
    check_output(output_path, overwrite, inputs)


def train_model(
    files: LabeledFiles,
    output_path: Path,
    recipe: Recipe,
    tiling: TilingOptions,
    progress: ProgressCallback,
) -> tuple[TrainingSet, Model]:
    """Train on the train split of `files`, or on all of them if there are no splits."""
    files = select_training_files(files)
    check_classes(sorted(set(files.labels)))
    training_set = compute_training_set(files, recipe, tiling, progress)
    model = training_set.train_model()
    write_model(output_path, model, channel_axis=None)
    return training_set, model


def serialize_training(class_counts: Mapping[Any, int]) -> dict[str, Any]:
    """Return the keys of `train --json` that every model has; see docs/json.md."""
    return {
        "tile_count": sum(class_counts.values()),
        "classes": [
            {"name": str(name), "tile_count": count} for name, count in sorted(class_counts.items())
        ],
    }


def serialize_training_set(
    training_set: TrainingSet, model: Model, has_splits: bool
) -> dict[str, Any]:
    tiles = training_set.tiles
    group_counts = Counter([] if tiles.group_names is None else tiles.group_names.tolist())
    return serialize_training(Counter(tiles.labels.tolist())) | {
        "split": "train" if has_splits else None,
        "invalid_count": tiles.excluded_count,
        "feature_count": training_set.table.shape[1],
        "groups": [
            {"name": name, "tile_count": count} for name, count in sorted(group_counts.items())
        ],
        "excluded_perturbations": training_set.list_excluded_perturbations(model),
    }
