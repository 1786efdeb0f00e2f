"""The command-line interface. Commands import their jobs lazily, so that --help starts quickly."""

import io
import signal
import sys
import warnings

import typer

from gputex import __version__
from gputex.cli import bench, classify, demo, edges, evaluate, features, info, segment, train
from gputex.cli.console import print_error, print_warning
from gputex.cli.map import map_texture
from gputex.cli.urls import parse_url_arguments
from gputex.errors import GputexError

app = typer.Typer(
    help="Classify images and compute texture features, on the GPU or the CPU. Start with: "
    "gputex demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("demo")(demo.run_demonstration)
app.command("train")(train.train_classifier)
app.command("classify")(classify.classify_images)
app.command("evaluate")(evaluate.evaluate_recipe)
app.command("features")(features.extract_features)
app.command("map")(map_texture)
app.command("segment")(segment.segment_scene)
app.command("edges")(edges.plot_edge_stages)
app.command("bench")(bench.benchmark_backends)
app.command("info")(info.print_info)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"gputex {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, help="Show the version."
    ),
) -> None:
    pass


def main() -> None:
    # These signals raise KeyboardInterrupt, so that temporary files are deleted. An ignored
    # signal, as under nohup, remains ignored.
    for signal_name in ("SIGTERM", "SIGHUP"):
        if (
            hasattr(signal, signal_name)
            and signal.getsignal(getattr(signal, signal_name)) != signal.SIG_IGN
        ):
            signal.signal(getattr(signal, signal_name), signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run_command(sys.argv[1:]))


def run_command(arguments: list[str]) -> int:
    """Run the command line `arguments`, and return the exit status."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print_warning(str(message))
        try:
            arguments = list(parse_url_arguments(arguments or ["--help"]))
            return app(arguments, prog_name="gputex", standalone_mode=False) or 0
        except typer.TyperException as error:
            usage_error = error.format_message()
            print_error(f"{usage_error}{'' if usage_error[-1] in '.?)' else '.'} See --help.")
            return 2
        except GputexError as error:
            print_error(str(error))
        except OSError as error:
            print_error(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
        except MemoryError:
            print_error("Out of memory. Split large images with --tile, or reduce --threads.")
    return 1
