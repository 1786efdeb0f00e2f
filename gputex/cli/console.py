"""Console output. User-supplied text is never interpreted as markup or as escape sequences."""

import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def print_message(text: str) -> None:
    print(escape_control_characters(text), flush=True)


def print_warning(text: str) -> None:
    print(f"Warning: {escape_control_characters(text)}", file=sys.stderr)


def print_error(text: str) -> None:
    print(f"Error: {escape_control_characters(text)}", file=sys.stderr)


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], is_numeric: bool = True
) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        table.add_column(
            Text(escape_control_characters(name)),
            justify="right" if index and is_numeric else "left",
        )
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    Console(width=1 << 20).print(table)  # wide enough that no value is truncated


class ProgressReporter:
    """A progress callback. Its string form is the item count and the elapsed time."""

    def __init__(self, progress_bar: Any, description: str, unit: str) -> None:
        self._progress_bar, self._task_id = (
            progress_bar,
            progress_bar.add_task(description, total=1, item_count=0),
        )
        self._start_time = time.perf_counter()
        self.item_count, self.unit = 0, unit

    def __call__(self, fraction: float, item_count: int) -> None:
        self.item_count = item_count
        self._progress_bar.update(self._task_id, completed=fraction, item_count=item_count)

    def add_stage(self, description: str) -> Callable[[float], None]:
        """Add a progress bar for a later stage, and return its update callback."""
        task_id = self._progress_bar.add_task(description, total=1, item_count=0)
        return lambda fraction: self._progress_bar.update(
            task_id, completed=fraction, item_count=int(fraction * self.item_count)
        )

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time

    def __str__(self) -> str:
        unit = self.unit if self.item_count == 1 else f"{self.unit}s"
        return f"{self.item_count:,} {unit} in {self.elapsed_seconds:.1f} s"


@contextmanager
def show_progress(description: str, unit: str = "tile") -> Iterator[ProgressReporter]:
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    console = Console(stderr=True)
    columns = (
        *Progress.get_default_columns(),
        TextColumn(f"{{task.fields[item_count]:,}} {unit}s"),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as progress_bar:
        yield ProgressReporter(progress_bar, description, unit)
