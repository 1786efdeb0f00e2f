"""The features command: writes a table of texture features."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gputex.cli import family_options, options
from gputex.cli.table_jobs import print_summary, run_table_job


def extract_features(
    inputs: options.InputPaths,
    output: options.TablePath = Path("features.csv"),
    labels: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="A label image, or a directory of label images. Writes one row per object.",
        ),
    ] = None,
    channel_files: Annotated[
        str | None,
        Option(
            metavar="DAPI,GFP",
            help="Channel names in file or directory names. Files that differ only in them "
            "share a label image.",
        ),
    ] = None,
    geometry: Annotated[
        bool, Option("--geometry", help="Add the centroid and area of each object.")
    ] = False,
    volume: Annotated[
        bool, Option("--volume", help="Read images and labels as volumes, and use 13 directions.")
    ] = False,
    in_plane: Annotated[
        bool,
        Option(
            "--in-plane",
            help="Read images and labels as volumes, and use the 4 directions within each slice.",
        ),
    ] = False,
    family_names: family_options.FamilyNames = None,
    feature_names: family_options.FeatureNames = None,
    levels: family_options.Levels = None,
    distances: family_options.Distances = None,
    directions: family_options.Directions = None,
    binning: family_options.Binning = None,
    value_range: family_options.ValueRange = None,
    convention: family_options.Convention = None,
    neighbors: family_options.Neighbors = None,
    generations: family_options.Generations = None,
    recipe_name: family_options.Recipe = None,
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
    overwrite: options.Overwrite = False,
    scheduler: options.Scheduler = None,
    backend: options.Backend = None,
    threads: options.Threads = None,
) -> None:
    """Write the texture features of each image, tile or labeled object.

    Images that are not 8-bit require --range. To resume an interrupted job, repeat the command.

    Example: gputex features my_tiles/ --features contrast,entropy -o features.csv
    """
    from gputex.io.pixel_sizes import parse_pixel_size
    from gputex.jobs.reading.tiling import TilingOptions
    from gputex.jobs.tables.extraction import write_features
    from gputex.jobs.tables.table_job import TableJob

    parameters = {"levels": levels, "directions": directions, "binning": binning}
    selection = family_options.create_family_selection(
        recipe_name,
        family_names,
        feature_names,
        distances,
        value_range,
        convention=convention,
        neighbors=family_options.parse_neighbors(neighbors),
        generations=family_options.parse_numbers("--generations", generations),
        **parameters,
    )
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
        recipe_name=recipe_name,
        dataset_name=dataset_name,
    )
    channel_names = [name.strip() for name in (channel_files or "").split(",") if name.strip()]
    with run_table_job("Computing features", job, backend, threads) as (job, progress):
        summary, extractor = write_features(
            selection, job, labels, "in-plane" if in_plane else volume, geometry, channel_names
        )
    family_options.print_gray_levels(extractor)
    template = f"Computed {len(extractor.names)} features of {{}}. Features: {output}"
    print_summary(summary, progress, "object" if labels else "tile", template)
