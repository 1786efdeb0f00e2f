"""Draw the classes of tiles over a thumbnail of their slide or scene."""

import math
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.protocols.classifiers import UNLABELED
from gputex.io.blocks import Block
from gputex.io.entries import InputEntry, escape_file_name
from gputex.io.formats.base import ReadOptions
from gputex.io.rasters import Raster, UnreadableFileError
from gputex.jobs.plotting import previews
from gputex.jobs.plotting.previews import MAX_THUMBNAIL_SIZE, REJECTED_COLOR, Thumbnail
from gputex.jobs.reading.tile_geometry import TileGeometry, open_first_image
from gputex.models.model import REJECTED

MAX_OVERLAYS = 12
_BLOCK_PIXELS, _BLOCK_WIDTH = 1 << 22, 2048
_OPACITY = 0.65
_HATCH_PERIOD, _HATCH_WIDTH = 10, 2  # in pixels of the overlay


class TileOverlay:
    """The thumbnail of a file, and a raster of class indices with the same extent."""

    def __init__(self, entry: InputEntry, options: ReadOptions, geometry: TileGeometry) -> None:
        self.name, self._geometry = escape_file_name(Path(entry.name).name), geometry
        with ExitStack() as resources:
            options = options._replace(level=0, pixel_size=None)
            raster = open_first_image(entry, options, resources)[0]
            self.shape = raster.shape
            with suppress(UnreadableFileError):  # raised after the last pyramid level
                for level in range(1, max(self.shape).bit_length()):
                    smaller = open_first_image(entry, options._replace(level=level), resources)[0]
                    if max(smaller.shape) < MAX_THUMBNAIL_SIZE:
                        break
                    raster = smaller
            self.thumbnail = _read_thumbnail(raster)
        overlay_shape = [
            divide_up(side * MAX_THUMBNAIL_SIZE, max(self.shape)) for side in self.shape
        ]
        self.class_indices = np.full(overlay_shape, UNLABELED)

    def add_tiles(self, rows: np.ndarray, columns: np.ndarray, class_indices: np.ndarray) -> None:
        """Draw the tiles. If they overlap, draw only their centers."""
        geometry, zoom = self._geometry, np.divide(self.class_indices.shape, self.shape)
        margin = np.subtract(geometry.tile_size, geometry.cell_size) / 2
        corners = np.c_[rows, columns] * geometry.position_scale + margin
        # The offset makes the shared edge of two tiles round to the same pixel for both.
        # Resampled tiles have rounded corners, so their size is rounded up.
        starts, stops = (
            np.floor(points * zoom + 0.5001).astype(int)
            for points in (corners, corners + np.ceil(geometry.cell_size))
        )
        is_visible = (stops > starts).all(axis=1)
        for top, left, bottom, right, class_index in np.c_[starts, stops, class_indices][
            is_visible
        ].tolist():
            self.class_indices[top:bottom, left:right] = class_index


def _read_thumbnail(raster: Raster) -> Thumbnail:
    thumbnail = Thumbnail(raster.shape)
    segment_height, segment_width = raster.segment_shape or (1, raster.shape[1])
    width = divide_up(_BLOCK_WIDTH, segment_width) * segment_width
    height = divide_up(_BLOCK_PIXELS, width * segment_height) * segment_height
    for block in Block.from_shape(raster.shape).split(height, width):
        with suppress(Exception):  # a corrupt block has error rows, and is drawn as nodata
            thumbnail.add_image(block, raster.read(block))
    if thumbnail.bands is None:
        thumbnail.bands = np.full((1, 1, 1), np.nan)
    return thumbnail


def create_overlay_figure(
    overlays: list[TileOverlay], class_names: list[str], file_count: int
) -> Any:
    """Return a figure with a panel per overlay. A single one is shown next to its thumbnail."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    panels = [(overlay, True) for overlay in overlays]
    if len(overlays) == 1:
        panels.insert(0, (overlays[0], False))
    column_count = max(1, math.ceil(math.sqrt(len(panels))))
    row_count = max(1, divide_up(len(panels), column_count))
    aspect_ratio = min(max([1 / 3, *(item.shape[0] / item.shape[1] for item in overlays)]), 3)
    width = (6 if len(panels) <= 4 else 4) / max(1, aspect_ratio)
    figure_size = column_count * width + 2.2, max(3, row_count * (width * aspect_ratio + 0.5))
    figure = Figure(figsize=figure_size, dpi=130, layout="constrained")
    colors = previews.create_class_colors(len(class_names)) / 255
    for index, (overlay, has_classes) in enumerate(panels):
        axes = figure.add_subplot(row_count, column_count, index + 1, xticks=[], yticks=[])
        axes.set_title(overlay.name[-previews.MAX_NAME_LENGTH :], parse_math=False)
        image = previews.convert_to_rgba(overlay.thumbnail)
        extent = 0, overlay.shape[1], overlay.shape[0], 0
        if has_classes:  # the colors of the image would distort those of the classes
            image[..., :3] = image[..., :3].mean(axis=2, keepdims=True)
        axes.imshow(image, extent=extent)
        if has_classes:
            axes.imshow(_colorize_classes(overlay.class_indices, colors), extent=extent)
    counts = np.zeros(len(class_names) + 2, int)  # negative class indices count from the end
    for overlay in overlays:
        counts += np.bincount(overlay.class_indices.ravel() % len(counts), minlength=len(counts))
    class_indices = np.sort(np.argsort(-counts[:-2], stable=True)[: previews.MAX_LEGEND_CLASSES])
    handles = [Patch(color=colors[index]) for index in class_indices]
    handles.append(Patch(facecolor=f"#{bytes(REJECTED_COLOR).hex()}", edgecolor="w", hatch="///"))
    labels = [class_names[index][: previews.MAX_NAME_LENGTH] for index in class_indices]
    previews.add_legend(figure, handles, [*labels, "rejected"])
    if file_count > len(overlays):
        figure.supxlabel(f"{len(overlays)} of {file_count:,} files.", fontsize="medium")
    return figure


def _colorize_classes(class_indices: np.ndarray, colors: np.ndarray) -> np.ndarray:
    table = np.zeros((len(colors) + 2, 4))
    table[: len(colors)] = np.c_[colors, np.full(len(colors), _OPACITY)]
    table[REJECTED] = *np.divide(REJECTED_COLOR, 255), 1
    image = table[class_indices]
    is_hatched = np.indices(class_indices.shape).sum(axis=0) % _HATCH_PERIOD < _HATCH_WIDTH
    image[is_hatched & (class_indices == REJECTED)] = 1
    return image
