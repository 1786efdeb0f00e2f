"""The demo command: trains and tests a classifier on the sample images."""

from pathlib import Path

from gputex.cli import options
from gputex.cli.console import print_message
from gputex.io.writers.atomic import check_figure_path

_DEFAULT_FIGURE_PATH = Path("gputex-demo.png")


def run_demonstration(
    output: options.FigurePath = _DEFAULT_FIGURE_PATH,
    overwrite: options.Overwrite = False,
    backend: options.Backend = None,
    threads: options.Threads = None,
) -> None:
    """Train on three sample images, classify their held-out halves, and plot the result."""
    with options.lock_outputs(output), options.activate_backend(backend, threads):
        check_figure_path(output, overwrite or output == _DEFAULT_FIGURE_PATH)
        from gputex.jobs.demo import DEMO_TILE_SIZE, run_demo

        print_message(
            "Training on brick, grass and gravel. The first run also compiles kernels, which "
            "can take a minute."
        )
        result = run_demo(output)
    print_message(
        f"Trained on {result.training_count:,} tiles of {DEMO_TILE_SIZE} x {DEMO_TILE_SIZE} "
        "from the upper halves."
    )
    print_message(
        f"Accuracy: {result.correct_count / result.test_count:.1%} "
        f"({result.correct_count} of {result.test_count} tiles from the lower halves)"
    )
    print_message(f"Speed: {result.tiles_per_second:,.0f} tiles per second, from pixels to labels")
    print_message(f"Figure: {output}")
