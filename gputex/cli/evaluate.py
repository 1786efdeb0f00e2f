"""The evaluate command: cross-validates a recipe, or scores a model, on labeled images."""

import math
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from gputex.cli import options
from gputex.cli.console import print_message, print_table, show_progress
from gputex.errors import InputError
from gputex.validation import validate_choice

if TYPE_CHECKING:
    from gputex.classifiers.search import FeatureSet
    from gputex.jobs.training.metrics import Evaluation

_MAX_CONFUSION_COLUMNS = 20


def evaluate_recipe(
    data: options.DataPath,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            parser=options.parse_local_path,
            metavar="DIRECTORY",
            help="Output directory for confusion.png, mistakes.png and predictions.csv.",
        ),
    ] = None,
    model_path: Annotated[
        Path | None,
        Option(
            "--model",
            parser=options.parse_input_path,
            metavar="FILE",
            help="Score this saved model instead of a recipe.",
        ),
    ] = None,
    split: Annotated[
        str | None,
        Option(metavar="NAME", help="The split to score. Default: test, or else valid."),
    ] = None,
    no_splits: options.NoSplits = False,
    folds: Annotated[int | None, Option(metavar="K", help="Number of folds. Default: 5.")] = None,
    seed: Annotated[int, Option(metavar="S", help="Random seed of the fold assignment.")] = 0,
    group_pattern: options.GroupPattern = None,
    group_column: options.GroupColumn = None,
    no_groups: options.NoGroups = False,
    search: Annotated[
        str | None,
        Option(
            metavar="CLASSIFIER",
            help="Also find the best 1, 2 and 3 features for fisher, gaussian or neighbors.",
        ),
    ] = None,
    robustness: Annotated[
        bool,
        Option(
            "--robustness",
            help="Also measure the accuracy on test tiles with JPEG compression, noise, blur and "
            "other perturbations.",
        ),
    ] = False,
    no_augment: options.NoAugment = False,
    reject_threshold: options.RejectThreshold = 1.0,
    allow_shift: options.AllowShift = False,
    recipe_name: options.Recipe = None,
    tile: options.Tile = None,
    stride: options.Stride = None,
    pixel_size: options.PixelSize = None,
    level: options.Level = None,
    labels: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE",
            help="The polygons or label raster of a slide or scene; or the array, column or file "
            "with a container's labels.",
        ),
    ] = None,
    label_field: options.LabelField = None,
    samples: options.Samples = None,
    unlabelled: options.Unlabelled = None,
    mask: options.MaskPath = None,
    fold_unit: Annotated[
        str | None,
        Option(
            "--fold-by",
            metavar="UNIT",
            help="For annotated scenes: slide, polygon or block. Default: the first that applies.",
        ),
    ] = None,
    dataset_name: options.DatasetName = None,
    channel_axis: options.ChannelAxis = None,
    json_path: options.JsonPath = None,
    nodata: options.Nodata = None,
    alpha: options.Alpha = None,
    overwrite: options.Overwrite = False,
    backend: options.Backend = None,
    threads: options.Threads = None,
) -> None:
    """Print the accuracy, precision, recall and confusion matrix on held-out tiles.

    Cross-validates a recipe, with each image and each group (a patient, slide or scene) in one
    fold. If DATA has train and test splits, trains on the first and scores the second instead.
    With --model, scores a saved model.

    Example: gputex evaluate my_tiles/ -o report/
    """
    if model_path and (recipe_name or no_augment or search or folds is not None):
        raise InputError(
            "--model cannot be combined with --recipe, --no-augment, --search or --folds."
        )
    with options.activate_backend(backend, threads), ExitStack() as outputs:
        from gputex.classifiers.search import SEARCHABLE_CLASSIFIERS
        from gputex.io.pixel_sizes import parse_pixel_size
        from gputex.io.sources import SourceOptions, is_scene
        from gputex.io.writers.json_summary import check_json_path, write_json_summary
        from gputex.jobs.plotting import report
        from gputex.jobs.reading.tiling import TilingOptions
        from gputex.jobs.training import annotated_scenes, evaluation, holdout, scene_evaluation
        from gputex.jobs.training.labeled_data import DataOptions, load_labeled_files
        from gputex.models.model import validate_reject_threshold
        from gputex.models.model_file import read_model
        from gputex.models.recipe import Recipe

        tiling = TilingOptions(
            tile,
            stride,
            channel_axis,
            level,
            nodata=nodata,
            alpha=alpha,
            pixel_size=parse_pixel_size(pixel_size),
        )
        validate_reject_threshold("--reject-threshold", reject_threshold)
        if search is not None:
            validate_choice("--search classifier", search, SEARCHABLE_CLASSIFIERS)
        recipe = Recipe.load(recipe_name).replace_components(
            augment=False if no_augment else "auto"
        )
        data_options = DataOptions(
            group_pattern, group_column, no_groups, no_splits, SourceOptions(dataset_name, labels)
        )
        if labels and is_scene(data):
            files = annotated_scenes.list_single_scene(data, labels, data_options)
        else:
            files = load_labeled_files(data, data_options, min_split_count=1 if model_path else 2)
        sampling = annotated_scenes.SamplingOptions(label_field, samples, unlabelled, mask)
        sampling.check_compatibility(files, tiling)
        if fold_unit and (model_path or files.splits or not files.has_annotations):
            raise InputError("--fold-by applies only to cross-validation on annotated scenes.")
        if split is not None and not files.splits:
            raise InputError(
                f"--split {split} requires data with splits, and without --model at least two. "
                "Omit it."
            )
        if files.splits and (search or folds is not None):
            raise InputError(
                f"{data} has splits, but --folds and --search require cross-validation. Pass "
                "--no-splits to cross-validate on all images."
            )
        inputs = list(
            filter(None, (data, model_path, recipe_name, *files.input_paths, labels, mask))
        )
        if output:
            outputs.enter_context(report.reserve_report_directory(output, overwrite, inputs))
        outputs.enter_context(options.lock_outputs(json_path))
        check_json_path(json_path, overwrite, inputs)
        with show_progress("Computing features") as progress:
            is_holdout = model_path or files.splits
            fold_progress = None if is_holdout else progress.add_stage("Cross-validating")
            robustness_progress = (
                progress.add_stage("Perturbing test tiles") if robustness else None
            )
            job = holdout.HoldoutJob(
                files, tiling, split, reject_threshold, allow_shift, progress, robustness_progress
            )
            if fold_progress:
                fold_options = evaluation.CrossValidationOptions(
                    5 if folds is None else folds, seed, reject_threshold
                )
                cross_validate = (
                    partial(scene_evaluation.cross_validate_scenes, sampling, fold_unit)
                    if files.has_annotations
                    else evaluation.cross_validate_files
                )
                result, training_set = cross_validate(
                    files,
                    recipe,
                    tiling,
                    fold_options,
                    progress,
                    fold_progress,
                    robustness_progress,
                )
            elif files.has_annotations and model_path:
                result = scene_evaluation.evaluate_model(job, sampling, *read_model(model_path))
            elif files.has_annotations:
                result = scene_evaluation.evaluate_splits(job, sampling, recipe)
            elif model_path:
                result = holdout.evaluate_model(job, *read_model(model_path))
            else:
                result = holdout.evaluate_splits(job, recipe)
        _print_metrics(result)
        if robustness:
            _print_robustness(result)
        if json_path:
            summary = result.serialize_metrics() | {"seconds": progress.elapsed_seconds}
            write_json_summary(json_path, "evaluate", summary)
        if output:
            report.write_report(result, output)
            print_message(f"Figures and predictions: {output}")
        if search and result.fold_indices is not None:
            print_message(
                f"Best feature sets for {search}, on a class-balanced sample of up to "
                f"{evaluation.MAX_SEARCH_TILES:,} tiles:"
            )
            _print_feature_sets(
                evaluation.search_feature_sets(training_set, result.fold_indices, search)
            )


def _print_feature_sets(sets_by_size: dict[int, list["FeatureSet"]]) -> None:
    rows = [
        [f"{feature_set.accuracy:.1%}", " + ".join(feature_set.names)]
        for feature_sets in sets_by_size.values()
        for feature_set in feature_sets
    ]
    print_table(["Accuracy", "Features"], rows, is_numeric=False)
    print_message("These scores are maxima over many feature sets, so they overestimate accuracy.")


def _format_percentage(fraction: float) -> str:
    return "-" if math.isnan(fraction) else f"{fraction:.1%}"


def _print_metrics(result: "Evaluation") -> None:
    confusion, classes = result.confusion, result.classes
    column_count = len(classes) if len(classes) <= _MAX_CONFUSION_COLUMNS else 0
    rows = [
        [
            f"{index + 1} {name}",
            *map(str, confusion[index, :column_count]),
            _format_percentage(result.precision[index]),
            _format_percentage(result.recall[index]),
        ]
        for index, name in enumerate(classes)
    ]
    class_numbers = map(str, range(1, column_count + 1))
    print_table(["True \\ predicted", *class_numbers, "Precision", "Recall"], rows)
    print_message(result.description)
    if result.duplicate_count:
        print_message(
            f"{result.duplicate_count:,} additional tiles were excluded, because they are "
            "duplicates of tiles in another fold or split."
        )
    if result.tiles.excluded_count:
        print_message(
            f"{result.tiles.excluded_count:,} additional tiles had too few valid pixels "
            "and were excluded."
        )
    if result.excluded_perturbations:
        print_message(
            "Augmentation excluded these perturbations in at least one fold, because they make "
            f"classes harder to distinguish: {', '.join(result.excluded_perturbations)}."
        )
    if result.rejected_count:
        print_message(
            f"{result.rejected_count:,} tiles were rejected as novel, and count as errors. "
            f"Accuracy on the other tiles: {_format_percentage(result.accepted_accuracy)}."
        )
    print_message(f"Accuracy: {result.accuracy:.1%} (mean recall {result.balanced_accuracy:.1%})")


def _print_robustness(result: "Evaluation") -> None:
    baseline = result.robustness[0]
    print_message(f"Accuracy on {baseline.tile_count:,} perturbed test tiles:")
    rows = [
        [
            name,
            f"{correct_count / tile_count:.1%}",
            f"{100 * (correct_count - baseline.correct_count) / tile_count:+.1f}",
            f"{rejected_count / tile_count:.1%}",
        ]
        for name, tile_count, correct_count, rejected_count in result.robustness
    ]
    print_table(["Perturbation", "Accuracy", "Change", "Rejected"], rows)
