"""The train command: trains a classifier and writes a model file."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gputex.cli import options
from gputex.cli.console import print_message, print_table, show_progress
from gputex.cli.family_options import parse_numbers
from gputex.errors import InputError


def train_classifier(
    data: Annotated[
        Path,
        Argument(
            parser=options.parse_input_path,
            metavar="DATA",
            help="A directory of class subdirectories, a CSV manifest of path,label or of "
            "path,annotations, a container (zip, tar, Parquet, HDF5, Zarr, .npz), a directory of "
            "containers, or a slide or scene if --labels is set.",
        ),
    ],
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            parser=options.parse_local_path,
            metavar="FILE",
            help="Output model file.",
        ),
    ] = Path("model.npz"),
    recipe_name: options.Recipe = None,
    no_augment: options.NoAugment = False,
    one_class: Annotated[
        bool,
        Option(
            "--one-class",
            help="DATA has only normal images. The model's labels are normal and anomaly.",
        ),
    ] = False,
    group_pattern: options.GroupPattern = None,
    group_column: options.GroupColumn = None,
    no_groups: options.NoGroups = False,
    no_splits: options.NoSplits = False,
    bands: options.Bands = None,
    tile: options.Tile = None,
    stride: options.Stride = None,
    pixel_size: options.PixelSize = None,
    level: options.Level = None,
    labels: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="Polygons (GeoJSON, GeoPackage, Shapefile) or an integer raster with the classes "
            "of a subset of the scene's pixels. The window size is --tile, or 25 pixels by "
            "default. For a container: the array, column or file with its labels.",
        ),
    ] = None,
    label_field: options.LabelField = None,
    samples: options.Samples = None,
    unlabelled: options.Unlabelled = None,
    mask: options.MaskPath = None,
    dataset_name: options.DatasetName = None,
    channel_axis: options.ChannelAxis = None,
    nodata: options.Nodata = None,
    alpha: options.Alpha = None,
    json_path: options.JsonPath = None,
    overwrite: options.Overwrite = False,
    backend: options.Backend = None,
    threads: options.Threads = None,
) -> None:
    """Train a classifier on labeled images, or on annotated slides or scenes.

    Example: gputex train my_tiles/ -o model.npz
    """
    from gputex.io.sources import SourceOptions, is_scene

    source_options = SourceOptions(dataset_name)
    if labels and not is_scene(data):
        source_options, labels = SourceOptions(dataset_name, labels), None
    with (
        options.lock_outputs(output, json_path),
        options.activate_backend(backend, threads),
        show_progress("Computing features") as progress,
    ):
        from gputex.io.pixel_sizes import parse_pixel_size
        from gputex.io.writers.json_summary import check_json_path, write_json_summary
        from gputex.jobs.reading.tiling import TilingOptions
        from gputex.jobs.training import annotated_scenes, labeled_data, training
        from gputex.jobs.training.one_class import list_normal_files, train_one_class_model

        def check_outputs(*inputs: str | Path | None) -> None:
            paths = list(filter(None, (data, recipe_name, *inputs)))
            training.check_model_path(output, overwrite, paths)
            check_json_path(json_path, overwrite, paths)

        recipe = training.load_training_recipe(recipe_name, parse_numbers("--bands", bands))
        if no_augment:
            recipe = recipe.replace_components(augment=False)
        tiling = TilingOptions(
            tile,
            stride,
            channel_axis,
            level,
            nodata=nodata,
            alpha=alpha,
            pixel_size=parse_pixel_size(pixel_size),
        )
        data_options = labeled_data.DataOptions(
            group_pattern, group_column, no_groups, no_splits, source_options
        )
        if labels:
            files = annotated_scenes.list_single_scene(data, labels, data_options)
        else:
            list_data = list_normal_files if one_class else labeled_data.load_labeled_files
            files = list_data(data, data_options)
        sampling = annotated_scenes.SamplingOptions(label_field, samples, unlabelled, mask)
        sampling.check_compatibility(files, tiling)
        if one_class and files.has_annotations:
            raise InputError("--one-class cannot be combined with --labels or annotations.")
        check_outputs(*files.input_paths, source_options.labels, mask)
        if files.has_annotations:
            windows = annotated_scenes.train_on_scenes(files, output, recipe, tiling, sampling)
            summary = windows.serialize_counts()
        else:
            train = train_one_class_model if one_class else training.train_model
            training_set, model = train(files, output, recipe, tiling.validate_stride(), progress)
            summary = training.serialize_training_set(training_set, model, bool(files.splits))
        if json_path:
            seconds = progress.elapsed_seconds
            rates = {"seconds": seconds, "tiles_per_second": summary["tile_count"] / seconds}
            write_json_summary(json_path, "train", summary | rates)
    if files.has_annotations:
        rows = [[item["name"], f"{item['tile_count']:,}"] for item in summary["classes"]]
        print_table(["Class", "Windows"], rows)
        if unlabelled is None and windows.has_label_raster and 0 not in windows.labels.tolist():
            print_message(
                "Pixels with label 0, or with a black or white background color, were treated as "
                "unlabeled. Pass --unlabelled -1 to make 0 a class."
            )
    else:
        classes = "one class" if one_class else f"{len(summary['classes'])} classes"
        feature_count = training_set.table.shape[1]
        print_message(
            f"Processed {progress}: {classes}, {feature_count} features, "
            f"{training_set.extractor.pixel_format}."
        )
        if excluded_count := training_set.tiles.excluded_count:
            print_message(f"{excluded_count:,} tiles had too few valid pixels and were excluded.")
    if files.splits:
        print_message(
            "Trained on the train split only. To score the model, run gputex evaluate with --model."
        )
    print_message(f"Model: {output}")
