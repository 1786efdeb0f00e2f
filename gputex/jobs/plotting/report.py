"""Write an evaluation report: confusion matrix, most confident errors, and per-tile predictions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib import rc_context
from matplotlib.figure import Figure

from gputex.arithmetic import divide_up
from gputex.io.containers.base import split_row_names
from gputex.io.entries import escape_file_name
from gputex.io.sources.conventions import REPORT_FILE_NAMES
from gputex.io.writers.atomic import check_output, write_figure
from gputex.io.writers.output_lock import lock_outputs
from gputex.io.writers.tables import write_table
from gputex.jobs.reading.tile_lookup import read_tiles
from gputex.jobs.training.metrics import Evaluation

_MAX_DISPLAYED_ERRORS, _COLUMN_COUNT = 24, 6
_MAX_LABELED_CLASSES, _MAX_ANNOTATED_CLASSES = 100, 25
_MAX_NAME_LENGTH = 24


@contextmanager
def reserve_report_directory(
    output_directory: Path, overwrite: bool, inputs: Sequence[str | Path]
) -> Iterator[None]:
    """Check and lock the report's files. A directory that this creates is deleted if empty."""
    if is_new := not output_directory.is_dir():
        check_output(output_directory, overwrite=False)
        output_directory.mkdir(exist_ok=True)
    paths = [output_directory / name for name in REPORT_FILE_NAMES]
    try:
        with lock_outputs(*paths):
            for path in paths:
                check_output(path, overwrite, inputs)
            yield
    finally:
        if is_new:
            with suppress(OSError):
                output_directory.rmdir()


def write_report(evaluation: Evaluation, output_directory: Path) -> None:
    tiles, predictions = evaluation.tiles, evaluation.predictions
    with rc_context({"text.parse_math": False}):  # a $ in a label is not mathtext
        figures = _draw_confusion_matrix(evaluation), _draw_misclassified_tiles(evaluation)
        for name, figure in zip(REPORT_FILE_NAMES, figures, strict=False):
            write_figure(output_directory / name, figure)
    sources, positions = split_row_names(tiles.entries), tiles.positions
    if sources.indices is not None:
        indices = sources.merge_indices(tiles.file_indices, positions.get("index", 0))
        positions = positions | {"index": indices}
    columns = {
        "path": [
            escape_file_name(sources.paths[file_index])
            for file_index in tiles.file_indices.tolist()
        ],
        "label": tiles.labels,
        "predicted": predictions.labels,
        "confidence": pa.array(predictions.confidence, from_pandas=True),
    }
    if evaluation.fold_indices is not None:
        columns["fold"] = evaluation.fold_indices
    if not np.isnan(predictions.novelty).all():
        columns["novelty"] = pa.array(predictions.novelty, from_pandas=True)
    table = pa.table(columns | positions)
    write_table(output_directory / REPORT_FILE_NAMES[2], table.schema, [table])


def _draw_confusion_matrix(evaluation: Evaluation) -> Figure:
    counts, classes = evaluation.confusion, list(map(_truncate_name, evaluation.classes))
    fractions = counts / np.maximum(evaluation.class_counts, 1)[:, None]
    figure_size = min(4 + 0.4 * len(classes), 20)
    figure = Figure(figsize=(figure_size + 1, figure_size), dpi=110, layout="compressed")
    axes = figure.subplots()
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="Fraction of the true class", shrink=0.7)
    if len(classes) <= _MAX_LABELED_CLASSES:
        axes.set_yticks(range(len(classes)), classes)
        axes.set_xticks(
            range(len(classes)), classes, rotation=45, ha="right", rotation_mode="anchor"
        )
    for row, column in np.argwhere(counts) if len(classes) <= _MAX_ANNOTATED_CLASSES else ():
        color = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(
            column, row, counts[row, column], ha="center", va="center", color=color, fontsize=9
        )
    title = f"Accuracy: {evaluation.accuracy:.1%} of {len(evaluation.tiles.labels):,} tiles"
    if evaluation.rejected_count:
        title += f" ({evaluation.rejected_count:,} rejected)"
    axes.set(title=title, xlabel="Predicted class", ylabel="True class")
    return figure


def _draw_misclassified_tiles(evaluation: Evaluation) -> Figure:
    tiles, predictions = evaluation.tiles, evaluation.predictions
    error_rows = np.flatnonzero(~evaluation.is_correct)
    order = np.argsort(-predictions.confidence[error_rows], kind="stable")
    displayed_rows = error_rows[order][:_MAX_DISPLAYED_ERRORS]
    row_count = max(1, divide_up(len(displayed_rows), _COLUMN_COUNT))
    figure = Figure(
        figsize=(2.3 * _COLUMN_COUNT, 3.05 * row_count + 0.4), dpi=100, layout="constrained"
    )
    figure.suptitle(
        f"The {len(displayed_rows)} most confident of {len(error_rows):,} misclassifications"
        if len(error_rows)
        else "No misclassifications"
    )
    entries = tiles.entries.select(tiles.file_indices[displayed_rows].tolist())
    tile_indices = tiles.tile_indices[displayed_rows]
    images = (
        list(tiles.windows.pixels[tile_indices])
        if tiles.windows
        else read_tiles(entries, tile_indices, tiles.task_reader)
    )
    for subplot_index, (row, path, image) in enumerate(
        zip(displayed_rows, entries.names, images, strict=True), start=1
    ):
        axes = figure.add_subplot(row_count, _COLUMN_COUNT, subplot_index, xticks=[], yticks=[])
        axes.imshow(_normalize_for_display(image), cmap="gray", vmin=0, vmax=1)
        predicted_name = _truncate_name(predictions.labels[row] or "rejected")
        confidence = predictions.confidence[row]
        prediction_text = f"→ {predicted_name}" + (
            "" if np.isnan(confidence) else f" ({confidence:.0%})"
        )
        axes.set_title(f"{_truncate_name(tiles.labels[row])}\n{prediction_text}", fontsize=9)
        position_text = ", ".join(
            f"{name} {values[row]}" for name, values in tiles.positions.items()
        )
        axes.set_xlabel(
            f"{_truncate_name(escape_file_name(Path(path).name), 36)}\n{position_text}".strip(),
            fontsize=7,
        )
    return figure


def _normalize_for_display(image: Any) -> np.ndarray:
    """Return `image` as gray or RGB in [0, 1]: uint8 divided by 255, other dtypes stretched."""
    bands = (image[..., :3] if image.shape[2] >= 3 else image[..., 0]).astype(float)
    finite_values = bands[np.isfinite(bands)]
    low, high = (
        (0, 255)
        if image.dtype == np.uint8 or not finite_values.size
        else np.percentile(finite_values, [1, 99])
    )
    return np.nan_to_num((bands - low) / ((high - low) or 1)).clip(0, 1)


def _truncate_name(name: str, max_length: int = _MAX_NAME_LENGTH) -> str:
    return (
        name
        if len(name) <= max_length
        else f"{name[: max_length // 2]}…{name[1 - max_length // 2 :]}"
    )
