"""The segment command: writes a raster of per-pixel classes."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gputex.cli import options
from gputex.cli.console import print_message, print_table, show_progress


def segment_scene(
    model: options.ModelPath,
    scene: options.ScenePath,
    output: options.RasterPath = Path("classes.tif"),
    window: Annotated[
        int | None,
        Option(metavar="N", help="Window size in pixels. Default: the training tile size."),
    ] = None,
    step: Annotated[
        int | None,
        Option(
            metavar="K",
            help="Classify one window per K x K pixels. Default: 1 for a histogram model, "
            "otherwise a quarter of the window size.",
        ),
    ] = None,
    reject_threshold: options.RejectThreshold = 1.0,
    allow_shift: options.AllowShift = False,
    pixel_size: options.PixelSize = None,
    mask: options.MaskPath = None,
    preview: options.PreviewPath = None,
    channel_axis: options.ChannelAxis = None,
    nodata: options.Nodata = None,
    alpha: options.Alpha = None,
    overwrite: options.Overwrite = False,
    backend: options.Backend = None,
    threads: options.Threads = None,
) -> None:
    """Classify each pixel of a scene.

    For a one-class model, writes the anomaly map: the novelty of each pixel's window.

    Example: gputex segment model.npz scene.tif -o classes.tif --preview classes.png
    """
    with (
        options.lock_outputs(output, preview),
        options.activate_backend(backend, threads),
        show_progress("Segmenting", "pixel") as progress,
    ):
        from gputex.io.formats.base import ReadOptions
        from gputex.io.pixel_sizes import parse_pixel_size
        from gputex.jobs.scenes.scene_job import SceneJob
        from gputex.jobs.scenes.segmentation import SegmentationOptions, segment_file

        read_options = ReadOptions(
            channel_axis=channel_axis,
            nodata=nodata,
            alpha=alpha,
            pixel_size=parse_pixel_size(pixel_size),
        )
        job = SceneJob(scene, output, mask, preview, read_options, overwrite, progress)
        summary = segment_file(
            model, job, SegmentationOptions(window, step, reject_threshold, allow_shift)
        )
    rows = [[name, values, f"{count:,}"] for name, values, count in summary.pixel_counts]
    print_table(["Class", "Value", "Pixels"], rows)
    if summary.rejected_count:
        print_message(
            f"{summary.rejected_count:,} pixels were rejected and have no class: the novelty of "
            f"their window exceeds --reject-threshold {reject_threshold:g}."
        )
    output_name = "Anomaly map" if summary.is_anomaly_map else "Classes"
    print_message(f"Segmented {progress}. {output_name}: {output}")
    if preview:
        print_message(f"Preview: {preview}")
