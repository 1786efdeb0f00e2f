"""The classify command: writes a table of predicted labels."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gputex.cli import options
from gputex.cli.console import print_message, print_table
from gputex.cli.table_jobs import print_summary, run_table_job


def classify_images(
    model: options.ModelPath,
    inputs: options.InputPaths,
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            parser=options.parse_local_path,
            metavar="FILE",
            help="A table (.csv, .parquet), or polygons for QuPath (.geojson) or QGIS (.gpkg).",
        ),
    ] = Path("labels.csv"),
    preview: options.PreviewPath = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add a probability column for each class.")
    ] = False,
    reject_threshold: options.RejectThreshold = 1.0,
    allow_shift: options.AllowShift = False,
    tile: options.Tile = None,
    stride: options.Stride = None,
    cover_edges: options.CoverEdges = False,
    pixel_size: options.PixelSize = None,
    level: options.Level = None,
    mask: options.MaskPath = None,
    skip_blank: options.SkipBlank = False,
    blank_spread: options.BlankSpread = None,
    dataset_name: options.DatasetName = None,
    channel_axis: options.ChannelAxis = None,
    nodata: options.Nodata = None,
    alpha: options.Alpha = None,
    json_path: options.JsonPath = None,
    overwrite: options.Overwrite = False,
    scheduler: options.Scheduler = None,
    backend: options.Backend = None,
    threads: options.Threads = None,
) -> None:
    """Classify images with a trained model.

    Writes the path, label, confidence and novelty of each tile, in input order. A tile that is
    unlike the training tiles is rejected: it has no label. A model trained with --tile splits its
    input into tiles of the same size. To resume an interrupted job, repeat the command.

    Example: gputex classify model.npz new_tiles/ -o labels.csv
    """
    from gputex.io.pixel_sizes import parse_pixel_size
    from gputex.io.writers.json_summary import check_json_path, write_json_summary
    from gputex.jobs.reading.tiling import TilingOptions
    from gputex.jobs.tables.classification import classify_files
    from gputex.jobs.tables.table_job import TableJob

    tiling = TilingOptions(
        tile,
        stride,
        channel_axis,
        level,
        mask,
        skip_blank,
        blank_spread,
        nodata=nodata,
        alpha=alpha,
        pixel_size=parse_pixel_size(pixel_size),
        cover_edges=cover_edges,
    )
    job = TableJob(
        inputs,
        output,
        tiling,
        overwrite,
        scheduler=scheduler,
        json_path=json_path,
        preview_path=preview,
        dataset_name=dataset_name,
    )
    with (
        options.lock_outputs(json_path, preview),
        run_table_job("Classifying", job, backend, threads) as (job, progress),
    ):
        check_json_path(json_path, overwrite=True, inputs=())  # the job checks the rest
        summary, rejected_count = classify_files(
            model, job, probabilities, reject_threshold, allow_shift
        )
        unlabeled_count = summary.row_count - summary.label_counts.total() - (rejected_count or 0)
        if json_path:
            seconds = progress.elapsed_seconds
            figures = {
                "tile_count": summary.row_count,
                "resumed_count": summary.resumed_count,
                "invalid_count": unlabeled_count,
                "error_count": summary.error_count,
                "rejected_count": rejected_count or 0,
                "rejected_rate": (rejected_count or 0) / max(1, summary.row_count),
                "uncovered_fraction": summary.uncovered_fraction,
                "classes": [
                    {"name": name, "tile_count": count}
                    for name, count in summary.label_counts.items()
                ],
                "slides": summary.class_areas,
                "seconds": seconds,
                "tiles_per_second": (summary.row_count - summary.resumed_count) / seconds,
            }
            write_json_summary(json_path, "classify", figures)
    print_table(
        ["Label", "Tiles"], [[name, f"{count:,}"] for name, count in summary.label_counts.items()]
    )
    if rejected_count is not None:
        print_message(
            f"Rejected {rejected_count:,} of {summary.row_count:,} tiles: their novelty exceeds "
            f"--reject-threshold {reject_threshold:g}, so they have no label."
            if rejected_count
            else "Rejected 0 tiles."
        )
    if preview:
        print_message(f"Preview: {preview}")
    if unlabeled_count:
        print_message(f"{unlabeled_count:,} tiles had too few valid pixels and have no label.")
    print_summary(summary, progress, "tile", f"Classified {{}}. Labels: {output}")
