"""Train on the upper halves of the sample images and classify the lower halves."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from gputex.io.writers.atomic import write_figure
from gputex.jobs.benchmark import measure_tile_rate
from gputex.jobs.sample_images import SAMPLE_IMAGE_NAMES, create_labeled_tiles, load_sample_images
from gputex.models.estimators import TextureClassifier

DEMO_TILE_SIZE = 32
_CLASS_COLORS = ("#d55e00", "#009e73", "#56b4e9")
_MOSAIC_ROW_COUNT, _MOSAIC_COLUMN_COUNT, _MOSAIC_PADDING = 8, 14, 6


class DemoResult(NamedTuple):
    training_count: int
    test_count: int
    correct_count: int
    tiles_per_second: float


def run_demo(figure_path: Path) -> DemoResult:
    upper_halves, lower_halves = np.split(load_sample_images(), 2, axis=1)
    training_tiles, training_labels = create_labeled_tiles(
        upper_halves, DEMO_TILE_SIZE, stride=3 * DEMO_TILE_SIZE // 4
    )
    test_tiles, true_labels = create_labeled_tiles(
        lower_halves, DEMO_TILE_SIZE, stride=DEMO_TILE_SIZE
    )
    model = TextureClassifier().fit(training_tiles, training_labels)
    predicted_labels = model.predict(test_tiles)
    _draw_demo_figure(figure_path, upper_halves, test_tiles, true_labels, predicted_labels)
    correct_count = int((predicted_labels == true_labels).sum())
    return DemoResult(
        len(training_tiles),
        len(test_tiles),
        correct_count,
        measure_tile_rate(model.predict, test_tiles),
    )


def _draw_demo_figure(
    figure_path: Path,
    upper_halves: np.ndarray,
    tiles: np.ndarray,
    true_labels: np.ndarray,
    predicted_labels: np.ndarray,
) -> None:
    figure = Figure(figsize=(10, 4.9), dpi=100, layout="constrained")
    axes_by_name = figure.subplot_mosaic(
        [[name, "tiles"] for name in SAMPLE_IMAGE_NAMES], width_ratios=[1, 2.9]
    )
    for name, image, color in zip(SAMPLE_IMAGE_NAMES, upper_halves, _CLASS_COLORS, strict=True):
        axes_by_name[name].imshow(image, cmap="gray", vmin=0, vmax=255)
        axes_by_name[name].set(xticks=[], yticks=[], ylabel=name)
        axes_by_name[name].spines[:].set(color=color, linewidth=3)
    axes_by_name[SAMPLE_IMAGE_NAMES[0]].set_title("Trained on the upper halves")

    mosaic_axes, pitch = axes_by_name["tiles"], DEMO_TILE_SIZE + _MOSAIC_PADDING
    tile_indices = np.random.default_rng(0).permutation(len(tiles))[
        : _MOSAIC_ROW_COUNT * _MOSAIC_COLUMN_COUNT
    ]
    canvas = np.full(
        (
            _MOSAIC_ROW_COUNT * pitch + _MOSAIC_PADDING,
            _MOSAIC_COLUMN_COUNT * pitch + _MOSAIC_PADDING,
        ),
        255,
        np.uint8,
    )
    for cell_index, tile_index in enumerate(tile_indices):
        top, left = (
            _MOSAIC_PADDING + pitch * grid_index
            for grid_index in divmod(cell_index, _MOSAIC_COLUMN_COUNT)
        )
        canvas[top : top + DEMO_TILE_SIZE, left : left + DEMO_TILE_SIZE] = tiles[tile_index]
        border = Rectangle(
            (left - 1, top - 1), DEMO_TILE_SIZE + 1, DEMO_TILE_SIZE + 1, fill=False, linewidth=2.5
        )
        mosaic_axes.add_patch(border).set_edgecolor(_CLASS_COLORS[predicted_labels[tile_index]])
        if predicted_labels[tile_index] != true_labels[tile_index]:
            mosaic_axes.plot(
                left + DEMO_TILE_SIZE / 2,
                top + DEMO_TILE_SIZE / 2,
                "x",
                color="yellow",
                markersize=14,
                mew=3,
            )
    mosaic_axes.imshow(canvas, cmap="gray", vmin=0, vmax=255)
    mosaic_axes.set_axis_off()
    mosaic_axes.set_title(
        f"Tiles of the lower halves: {np.mean(predicted_labels == true_labels):.1%} accuracy"
    )
    labels = [f"predicted {name}" for name in SAMPLE_IMAGE_NAMES]
    legend_handles = [
        Patch(color=color, label=label) for color, label in zip(_CLASS_COLORS, labels, strict=True)
    ]
    (error_marker,) = mosaic_axes.plot(
        [], [], "x", color="goldenrod", markersize=9, mew=3, label="misclassified"
    )
    figure.legend(
        handles=[*legend_handles, error_marker], loc="outside lower right", ncols=4, frameon=False
    )
    write_figure(figure_path, figure)
