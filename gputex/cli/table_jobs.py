"""Backend selection, progress and summary output for the classify and features commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from typer import Exit

from gputex.cli.console import ProgressReporter, print_message, print_warning, show_progress
from gputex.cli.options import describe_backend
from gputex.config import config_context, get_config
from gputex.errors import InputError

if TYPE_CHECKING:
    from gputex.jobs.tables.table_job import TableJob, TableSummary

EXIT_UNREADABLE_INPUT = 3


@contextmanager
def run_table_job(
    description: str, job: "TableJob", backend: str | None, threads: int | None
) -> Iterator[tuple["TableJob", ProgressReporter]]:
    from gputex.io.writers.journal import get_journal_directory

    with config_context(backend=backend):
        requested_backend = get_config()["backend"]

    @cache
    def start_backend() -> None:
        remote_description = f"{requested_backend}, on the workers of {job.scheduler}"
        print_message(f"Backend: {remote_description if job.scheduler else describe_backend()[1]}")

    local_backend = "numpy" if job.scheduler else backend  # with Dask, it only samples files
    with (
        config_context(backend=local_backend, threads=threads),
        show_progress(description) as progress,
    ):
        try:
            cluster_backend = None if requested_backend == "auto" else requested_backend
            yield (
                replace(
                    job,
                    progress=progress,
                    cluster_backend=cluster_backend,
                    start_backend=start_backend,
                ),
                progress,
            )
        except BaseException as error:
            if get_journal_directory(job.output).exists() and not isinstance(error, InputError):
                print_warning("The completed rows are saved. Run the same command again to resume.")
            raise


def print_summary(
    summary: "TableSummary", progress: ProgressReporter, unit: str, template: str
) -> None:
    """Print `template`, with ``{}`` replaced by the row count and the elapsed time."""
    from gputex.io.image_batch import InputTraits

    progress.item_count, progress.unit = summary.row_count, unit
    if summary.resumed_count:
        print_message(
            f"Resumed an earlier run, which had completed {summary.resumed_count:,} rows."
        )
    if InputTraits.RESAMPLED in summary.traits:
        print_message(
            "Input was resampled to the working pixel size. row and col are level-0 pixels of the "
            "input."
        )
    if summary.uncovered_fraction:
        print_message(
            f"No tile covered {100 * summary.uncovered_fraction:.3g}% of the pixels. --cover-edges "
            "adds tiles at the right and bottom edges."
        )
    print_message(template.replace("{}", str(progress), 1))
    if summary.error_count:
        print_warning(
            f"{summary.error_count:,} of the inputs could not be read; see the 'error' column. "
            f"First error: {summary.first_error}."
        )
        raise Exit(EXIT_UNREADABLE_INPUT)
