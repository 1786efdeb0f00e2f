"""The edges command: plots the stages of edge separation."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gputex.cli import family_options, options
from gputex.cli.console import print_message
from gputex.io.writers.atomic import check_figure_path
from gputex.validation import validate_integer


def plot_edge_stages(
    image: Annotated[
        Path, Argument(metavar="IMAGE", help="An image file. Color channels are averaged to gray.")
    ],
    output: options.FigurePath = Path("edges.png"),
    orientation: Annotated[
        int, Option(metavar="DEGREES", help="Edge orientation shown in panels 3 to 6.")
    ] = 90,
    show: Annotated[int, Option(metavar="N", help="Plot the central N x N pixels.")] = 200,
    method: Annotated[
        str, Option(metavar="NAME", help="Edge detection method: standard or alternate.")
    ] = "standard",
    neighbors: family_options.Neighbors = None,
    channel_axis: options.ChannelAxis = None,
    nodata: options.Nodata = None,
    alpha: options.Alpha = None,
    overwrite: options.Overwrite = False,
    backend: options.Backend = None,
    threads: options.Threads = None,
) -> None:
    """Plot the stages and the matrix of edge separation for an image.

    Example: gputex edges straw.png -o edges.png
    """
    validate_integer("--show", show, 2, 4096)
    with options.lock_outputs(output), options.activate_backend(backend, threads):
        check_figure_path(output, overwrite, [image])
        from gputex.families import EdgeSeparation
        from gputex.io.formats.base import ReadOptions
        from gputex.jobs.plotting.edge_figure import draw_edges

        family = EdgeSeparation(method=method, neighbors=family_options.parse_neighbors(neighbors))
        read_options = ReadOptions(channel_axis=channel_axis, nodata=nodata, alpha=alpha)
        stages = draw_edges(image, output, family, orientation, show, read_options)
    row_count, column_count = stages.flattened.shape
    print_message(
        f"Found {len(stages.distances):,} segments in {row_count} x {column_count} pixels. Figure: "
        f"{output}"
    )
