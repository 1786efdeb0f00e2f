"""The bench command: measures the throughput of each backend."""

from typing import Annotated

from typer import Option

from gputex.cli import options
from gputex.cli.console import print_message, print_table
from gputex.config import get_config
from gputex.validation import validate_integer


def benchmark_backends(
    tile: Annotated[int, Option(metavar="N", help="Tile size in pixels, 8 to 512.")] = 64,
    backend: Annotated[
        str | None, Option(metavar="NAME", help="numpy measures only the CPU; cuda requires a GPU.")
    ] = None,
    threads: options.Threads = None,
) -> None:
    """Measure CPU and GPU throughput on this machine."""
    validate_integer("--tile", tile, 8, 512)
    with options.activate_backend(backend, threads):
        from gputex.jobs.benchmark import compare_backends

        print_message(
            f"Measuring throughput on {tile} x {tile} tiles of the sample images, in tiles per "
            "second."
        )
        results = dict(
            compare_backends(tile, list(dict.fromkeys(["numpy", get_config()["backend"]])))
        )
    rows = [[name, *(f"{rate:,.0f}" for rate in rates.values())] for name, rates in results.items()]
    print_table(["Workload", *next(iter(results.values()))], rows)
