"""Summarize the predictions of each tiled image: its class areas, and its overlay."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from gputex.backends.protocols.classifiers import UNLABELED
from gputex.io.formats.base import wrap_read_errors
from gputex.jobs.plotting.overlays import MAX_OVERLAYS, TileOverlay, create_overlay_figure
from gputex.jobs.reading.tile_geometry import TileGeometry
from gputex.jobs.tables.coordinates import GeometryIndex, get_positions, split_by_file
from gputex.jobs.tables.row_builders import PredictionRowBuilder
from gputex.models.model import REJECTED


def compute_class_areas(
    index: GeometryIndex, predictions: PredictionRowBuilder, tables: Iterable[pa.Table]
) -> list[dict[str, Any]]:
    """Return the value of the key `slides` in docs/json.md."""
    if not index.tiling.tile:
        return []
    class_names = predictions.class_names
    slides = []
    for path, runs in groupby(_iter_class_indices(predictions, tables), itemgetter(0)):
        counts = np.zeros(len(class_names) + 2, int)  # negative class indices count from the end
        pixel_counts = np.zeros(len(counts))
        first_runs = list(islice(runs, 2))
        if sum(len(table) for _, table, _ in first_runs) < 2:
            continue
        if not (geometry := index.get_geometry(path)):
            continue
        for _, table, class_indices in chain(first_runs, runs):
            weights = _count_new_pixels(geometry, table, index.tiling.cover_edges)
            counts += np.bincount(class_indices % len(counts), minlength=len(counts))
            pixel_counts += np.bincount(class_indices % len(counts), weights, len(counts))
        pixel_area, unit = geometry.get_pixel_area()
        areas = pixel_counts * pixel_area
        valid_area = np.delete(areas, UNLABELED).sum()
        classes = [
            {
                "name": name,
                "tile_count": count,
                "area": area,
                "fraction": area / valid_area if valid_area else None,
            }
            for name, count, area in zip(class_names, counts, areas, strict=False)
        ]
        slides.append(
            {
                "path": path,
                "area_unit": unit,
                "classes": classes,
                "rejected_count": counts[REJECTED],
                "rejected_area": areas[REJECTED],
            }
        )
    return slides


def _count_new_pixels(geometry: TileGeometry, table: pa.Table, has_edge_tiles: bool) -> np.ndarray:
    """Return the level-0 pixels that each tile adds to those of the preceding tiles."""
    sizes = np.full((len(table), 2), geometry.cell_size, float)
    if has_edge_tiles:
        offsets = np.transpose(get_positions(table)) * geometry.position_scale % geometry.stride
        # Positions are rounded to level-0 pixels.
        is_off_grid = np.minimum(offsets, np.subtract(geometry.stride, offsets)) > 0.501
        sizes[is_off_grid] = np.minimum(sizes, offsets)[is_off_grid]
    return sizes.prod(axis=1)


def create_preview(
    index: GeometryIndex, predictions: PredictionRowBuilder, tables: Iterable[pa.Table]
) -> Any:
    """Return a figure with the classes of the first readable images."""
    overlays: list[TileOverlay] = []
    for path, runs in groupby(_iter_class_indices(predictions, tables), itemgetter(0)):
        entry, geometry = index.get_entry(path), index.get_geometry(path)
        if entry is None or geometry is None:
            continue
        with wrap_read_errors(path):
            overlays.append(overlay := TileOverlay(entry, index.tiling.read_options, geometry))
        for _, table, class_indices in runs:
            is_drawn = class_indices != UNLABELED
            if "index" in table.column_names:
                is_drawn &= table["index"].fill_null(0).to_numpy() == 0
            rows, columns = get_positions(table)
            overlay.add_tiles(rows[is_drawn], columns[is_drawn], class_indices[is_drawn])
        if len(overlays) == MAX_OVERLAYS:
            break
    return create_overlay_figure(overlays, predictions.class_names, len(index.entries))


def _iter_class_indices(
    predictions: PredictionRowBuilder, tables: Iterable[pa.Table]
) -> Iterator[tuple[str, pa.Table, np.ndarray]]:
    for table in tables:
        class_indices, start = predictions.find_class_indices(table), 0
        for path, run in split_by_file([table]):
            yield path, run, class_indices[start : (start := start + len(run))]
