"""Draw previews of a scene next to its feature bands or its classes."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from gputex.arithmetic import divide_up
from gputex.io.blocks import Block
from gputex.io.masked_image import MaskedImage
from gputex.io.writers.atomic import write_figure

MAX_THUMBNAIL_SIZE, _MAX_BANDS = 900, 11
MAX_LEGEND_CLASSES, MAX_NAME_LENGTH = 30, 40
_LEGEND_ROWS_PER_INCH = 4.3
REJECTED_COLOR = 0, 0, 0
_NODATA_COLOR = "#f3d9f0"
_CLASS_COLORS = ("e69f00", "0072b2", "009e73", "d55e00", "56b4e9", "f0e442", "cc79a7", "555555")


class Thumbnail:
    """A strided subsample of the first bands of a raster, assembled from its blocks."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape, self._step = shape, divide_up(max(shape), MAX_THUMBNAIL_SIZE)
        self.bands: Any = None

    def add_block(self, block: Block, values: np.ndarray) -> None:
        self._store_samples(block, values[:_MAX_BANDS, *self._get_sample_slices(block)])

    def add_image(self, block: Block, image: MaskedImage) -> None:
        channels = slice(3 if image.pixels.shape[2] == 3 else 1)
        index = (*self._get_sample_slices(block), channels)
        samples = np.where(image.get_valid_mask()[index], image.pixels[index], np.float32("nan"))
        self._store_samples(block, np.moveaxis(samples, 2, 0))

    def _get_sample_slices(self, block: Block) -> tuple[slice, ...]:
        return tuple(
            slice(-start % self._step, None, self._step) for start in (block.top, block.left)
        )

    def _store_samples(self, block: Block, samples: np.ndarray) -> None:
        if self.bands is None:
            thumbnail_shape = (divide_up(side, self._step) for side in self.shape)
            self.bands = np.full((len(samples), *thumbnail_shape), np.nan, np.float32)
        top, left = (divide_up(start, self._step) for start in (block.top, block.left))
        self.bands[:, top : top + samples.shape[1], left : left + samples.shape[2]] = samples


def create_class_colors(class_count: int) -> np.ndarray:
    """Return (`class_count`, 3) uint8 RGB colors. The first eight are colorblind-safe."""
    base_colors = np.array(
        [list(bytes.fromhex(hex_color)) for hex_color in _CLASS_COLORS], np.uint8
    )
    random_colors = np.random.default_rng(0).integers(40, 256, (class_count, 3), np.uint8)
    return np.concatenate([base_colors, random_colors])[:class_count]


def draw_bands(path: Path, scene: Thumbnail, result: Thumbnail, band_names: list[str]) -> None:
    figure, band_axes = _create_figure(scene, len(result.bands))
    for axes, band, name in zip(band_axes, result.bands, band_names, strict=False):
        low, high = _compute_display_range(band)
        image = axes.imshow(band, vmin=low, vmax=high, interpolation="nearest", aspect="auto")
        axes.set_title(name[:MAX_NAME_LENGTH], parse_math=False)
        figure.colorbar(image, shrink=0.8)
    is_truncated = len(band_names) > len(band_axes)
    prefix = f"The first {len(band_axes)} of {len(band_names)} bands. " if is_truncated else ""
    figure.supxlabel(f"{prefix}Pink is nodata.", fontsize="medium")
    write_figure(path, figure)


def draw_classes(path: Path, scene: Thumbnail, result: Thumbnail, class_names: list[str]) -> None:
    from matplotlib.patches import Patch

    figure, (axes,) = _create_figure(scene, 1)
    colors = np.c_[create_class_colors(len(class_names)) / 255, np.ones(len(class_names))]
    class_indices = result.bands[0].astype(int)
    axes.imshow(np.r_[colors, [[0] * 4]][class_indices], interpolation="nearest", aspect="auto")
    axes.set_title("Classes")
    legend_handles = [Patch(color=color) for color in (*colors[:MAX_LEGEND_CLASSES], _NODATA_COLOR)]
    labels = [name[:MAX_NAME_LENGTH] for name in class_names[:MAX_LEGEND_CLASSES]] + ["no class"]
    add_legend(figure, legend_handles, labels)
    write_figure(path, figure)


def add_legend(figure: Any, handles: list[Any], labels: list[str]) -> None:
    rows_per_column = max(1, int(figure.get_figheight() * _LEGEND_ROWS_PER_INCH))
    column_count = divide_up(len(labels), rows_per_column)
    legend = figure.legend(
        handles, labels, loc="outside right center", frameon=False, ncols=column_count
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def convert_to_rgba(scene: Thumbnail) -> np.ndarray:
    """Return `scene` with stretched contrast. Invalid pixels are transparent."""
    low, high = _compute_display_range(scene.bands)
    normalized = np.moveaxis(((scene.bands - low) / (high - low)).clip(0, 1), 0, 2)
    is_valid = np.isfinite(normalized).any(axis=2, keepdims=True)
    rgb = np.broadcast_to(np.nan_to_num(normalized), (*normalized.shape[:2], 3))
    return np.concatenate([rgb, is_valid], axis=2)


def _create_figure(scene: Thumbnail, panel_count: int) -> tuple[Any, list[Any]]:
    """Return a figure that shows `scene`, and `panel_count` additional empty axes."""
    from matplotlib.figure import Figure

    column_count = math.ceil(math.sqrt(panel_count + 1))
    row_count = math.ceil((panel_count + 1) / column_count)
    panel_size = 5.5 if panel_count == 1 else 3.8
    aspect_ratio = min(max(scene.shape[0] / scene.shape[1], 1 / 3), 3)
    figure_size = (
        column_count * (panel_size * min(1, 1 / aspect_ratio) + 0.9),
        row_count * (panel_size * min(1, aspect_ratio) + 0.5) + 0.3,
    )
    figure = Figure(figsize=figure_size, dpi=110, layout="constrained")
    scene_axes, *result_axes = (
        figure.add_subplot(
            row_count,
            column_count,
            index + 1,
            xticks=[],
            yticks=[],
            facecolor=_NODATA_COLOR,
            box_aspect=aspect_ratio,
        )
        for index in range(panel_count + 1)
    )
    scene_axes.imshow(convert_to_rgba(scene), interpolation="nearest", aspect="auto")
    scene_axes.set_title("Scene" if len(scene.bands) == 3 else "Scene, first band")
    return figure, result_axes


def _compute_display_range(values: np.ndarray) -> tuple[float, float]:
    finite_values = values[np.isfinite(values)].astype(float)
    low, high = np.percentile(finite_values, [2, 98]) if len(finite_values) else (0, 1)
    return low, high if high > low else low + max(1, abs(low))
