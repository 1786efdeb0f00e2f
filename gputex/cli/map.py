"""The map command: writes a raster of per-pixel texture features."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gputex.cli import family_options, options
from gputex.cli.console import print_message, show_progress


def map_texture(
    scene: options.ScenePath,
    output: options.RasterPath = Path("texture.tif"),
    window: Annotated[int, Option(metavar="N", help="Window size in pixels: odd, 3 to 255.")] = 7,
    step: Annotated[int, Option(metavar="K", help="Compute every K-th row and column.")] = 1,
    bands: options.Bands = None,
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
    mask: options.MaskPath = None,
    preview: options.PreviewPath = None,
    compression: Annotated[
        str | None,
        Option(metavar="NAME", help="TIFF compression: none (default), zstd or deflate."),
    ] = None,
    channel_axis: options.ChannelAxis = None,
    nodata: options.Nodata = None,
    alpha: options.Alpha = None,
    overwrite: options.Overwrite = False,
    backend: options.Backend = None,
    threads: options.Threads = None,
) -> None:
    """Write one band per texture feature, computed in a window centered on each pixel.

    Example: gputex map scene.tif -o texture.tif --window 7 --preview texture.png
    """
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
    with (
        options.lock_outputs(output, preview),
        options.activate_backend(backend, threads),
        show_progress("Mapping", "pixel") as progress,
    ):
        from gputex.io.formats.base import ReadOptions
        from gputex.jobs.scenes.feature_map import write_feature_map
        from gputex.jobs.scenes.scene_job import SceneJob

        compression = compression and compression.lower()
        read_options = ReadOptions(channel_axis=channel_axis, nodata=nodata, alpha=alpha)
        job = SceneJob(scene, output, mask, preview, read_options, overwrite, progress, compression)
        mapper = write_feature_map(
            selection, job, window, step, family_options.parse_numbers("--bands", bands)
        )
    family_options.print_gray_levels(mapper.extractor)
    print_message(f"Mapped {mapper.band_count} features of {progress}. Map: {output}")
    if preview:
        print_message(f"Preview: {preview}")
