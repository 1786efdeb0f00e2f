"""Sampling of training tiles from a scene of any size and a raster of sparse labels."""

import math
import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

from gputex.classifiers.base import check_classes
from gputex.config import get_config
from gputex.errors import InputError, emit_warning
from gputex.inputs.validation import open_tiles
from gputex.io.blocks import Block
from gputex.io.masked_image import MaskedImage
from gputex.models.fitting import MAX_CLASSES, fit_model
from gputex.models.model import Model
from gputex.models.recipe import Recipe
from gputex.models.segmentation import MAX_SEGMENT_WINDOW
from gputex.validation import validate_integer

DEFAULT_WINDOW, DEFAULT_SAMPLES = 25, 2000
_BLOCK_SHAPE = (512, 8192)
_MAX_READ_GAP = 128  # columns without a labeled pixel or window that one read may span
_MARGIN_WINDOWS, _MAX_MARGIN = 3, 1024  # the labels around a block that show if a region is narrow

BlockReader = Callable[[Block], MaskedImage]


class SceneSamples(NamedTuple):
    tiles: np.ndarray  # (tile_count, row_count, column_count, channel_count)
    valid: np.ndarray | None
    labels: np.ndarray
    groups: np.ndarray  # one ID per neighborhood of overlapping tiles


class WindowCenters(NamedTuple):
    coordinates: np.ndarray  # (window_count, 2): row and column
    labels: np.ndarray
    random_keys: np.ndarray  # the lowest keys of a class are a uniform sample of it
    is_inside: np.ndarray  # whether all pixels of the window have its label

    def select_rows(self, rows: np.ndarray) -> "WindowCenters":
        return WindowCenters(*(column[rows] for column in self))

    def get_corners(self, shape: tuple[int, int], window: int) -> np.ndarray:
        """Return the top left pixels. A window that crosses the scene border is shifted inside."""
        return (self.coordinates - window // 2).clip(0, np.array(shape) - window)

    def get_neighborhood_ids(self, shape: tuple[int, int], window: int) -> np.ndarray:
        return (self.coordinates // (2 * window)) @ (shape[1], 1)


class WindowStack:
    """Windows in memory, or in a temporary file if they exceed a quarter of `memory_mb`."""

    def __init__(self, window_count: int, window: int, pixels: np.ndarray) -> None:
        """`pixels` is any block of a scene."""
        self._shape = window_count, window, window, pixels.shape[2]
        self.pixels, self._count = self._allocate_array(pixels.dtype), 0
        self.valid: np.ndarray | None = None

    def _allocate_array(self, dtype: np.dtype) -> np.ndarray:
        if math.prod(self._shape) * dtype.itemsize <= (get_config()["memory_mb"] << 20) // 4:
            return np.empty(self._shape, dtype)
        with tempfile.TemporaryFile() as file:
            return np.memmap(file, dtype, "w+", shape=self._shape)

    def append_windows(self, read_scene: BlockReader, corners: np.ndarray) -> None:
        """Read the windows at `corners`. The pixels between distant windows are not read."""
        window = self._shape[1]
        block_ids = (corners // _BLOCK_SHAPE) @ (1 << 32, 1)
        order = np.lexsort((corners[:, 1], block_ids))
        has_gap = np.diff(corners[order, 1]) > window + _MAX_READ_GAP
        for indices in np.split(order, np.flatnonzero(np.diff(block_ids[order]) | has_gap) + 1):
            minima, maxima = corners[indices].min(axis=0), corners[indices].max(axis=0)
            block = Block(*minima.tolist(), *(maxima + window).tolist())
            pixels, valid = read_scene(block)
            for index, (top, left) in zip(
                indices + self._count, corners[indices].tolist(), strict=True
            ):
                slices = Block(top, left, top + window, left + window).get_slices(block)
                self.pixels[index] = pixels[slices]
                if valid is not None and not valid[slices].all():
                    if self.valid is None:
                        self.valid = self._allocate_array(np.dtype(bool))
                        self.valid.fill(True)
                    self.valid[index] = valid[slices]
        self._count += len(corners)


def validate_window(window: int, shape: tuple[int, int]) -> int:
    return validate_integer("window", window, 2, min(MAX_SEGMENT_WINDOW, *shape))


def sample_scene(
    shape: tuple[int, int],
    read_scene: BlockReader,
    read_labels: BlockReader,
    window: int = DEFAULT_WINDOW,
    samples: int = DEFAULT_SAMPLES,
    unlabelled: int | None = None,
) -> SceneSamples:
    """Return a seeded sample of up to `samples` windows per class."""
    window = validate_window(window, shape)
    centers = sample_centers(shape, read_scene, read_labels, window, samples, unlabelled)
    check_classes(np.unique(centers.labels).tolist())
    stack = WindowStack(len(centers.labels), window, read_scene(Block(0, 0, 1, 1)).pixels)
    stack.append_windows(read_scene, centers.get_corners(shape, window))
    return SceneSamples(
        stack.pixels, stack.valid, centers.labels, centers.get_neighborhood_ids(shape, window)
    )


def fit_samples(recipe: Recipe, samples: SceneSamples, groups: np.ndarray | None = None) -> Model:
    with open_tiles(samples.tiles, samples.valid, channel_axis=-1) as tiles:
        return fit_model(recipe, tiles, samples.labels, groups, neighborhood_ids=samples.groups)


def sample_centers(
    shape: tuple[int, int],
    read_scene: BlockReader | None,
    read_labels: BlockReader,
    window: int,
    samples: int,
    unlabelled: int | None,
    allows_one_class: bool = False,
) -> WindowCenters:
    """Return up to `samples` window centers per class, in row-major order.

    A window lies inside a connected region of its class. If no window fits in a region, each of
    its pixels can be a center. Pixels that are invalid in `read_scene` are not centers. The result
    does not depend on the values that represent the classes.
    """
    samples = validate_integer("samples", samples, 1)
    blocks = Block.from_shape(shape).split(*_BLOCK_SHAPE)
    if unlabelled is not None:
        background = validate_integer("unlabelled", unlabelled, -1)
    else:
        is_complete = all(_validate_label_block(read_labels(block))[1].all() for block in blocks)
        background = 0 if is_complete else -1
    margin = max(window, min(_MARGIN_WINDOWS * window, _MAX_MARGIN))
    no_centers = WindowCenters(
        np.empty((0, 2), np.int64), np.empty(0, np.int64), np.empty(0), np.empty(0, bool)
    )
    reservoirs: dict[int, WindowCenters] = {}
    for block in blocks:
        padded_block = Block(*np.add(block, [-margin, -margin, margin, margin]).tolist())
        padded_block = padded_block.intersect(Block.from_shape(shape))
        values, is_labeled = _validate_label_block(read_labels(padded_block))
        is_labeled &= values != background
        slices = block.get_slices(padded_block)
        is_candidate = is_labeled[slices].copy()
        if read_scene:
            _exclude_invalid_pixels(is_candidate, block, read_scene)
        block_labels = set(map(int, np.unique(values[slices][is_candidate])))
        if len(reservoirs.keys() | block_labels) > MAX_CLASSES:
            raise InputError(
                f"labels has more than {MAX_CLASSES:,} distinct values. "
                "Check that it is the label raster and not the image."
            )
        for label in block_labels:
            is_center, is_inside = _find_centers(is_labeled & (values == label), window)
            pixel_indices = np.flatnonzero(is_center[slices] & is_candidate)
            keys = np.random.default_rng([*block, len(pixel_indices)]).random(len(pixel_indices))
            selected = (
                np.argpartition(keys, samples)[:samples] if len(keys) > samples else slice(None)
            )
            rows, columns = np.divmod(pixel_indices[selected], block.shape[1])
            candidates = WindowCenters(
                np.column_stack([rows + block.top, columns + block.left]),
                np.full(len(rows), label),
                keys[selected],
                is_inside[slices][rows, columns],
            )
            centers = _concatenate_centers(reservoirs.get(label, no_centers), candidates)
            reservoirs[label] = centers.select_rows(np.argsort(centers.random_keys)[:samples])
    if unlabelled is None and background == 0 and len(reservoirs) == 1 and not allows_one_class:
        raise InputError(
            "labels contains only one class besides 0. "
            f"If 0 is a class, pass {_format_unlabeled_option(-1)}."
        )
    if unlabelled is None and 0 in reservoirs:
        emit_warning(
            "0 is treated as a class, because labels contains nodata or negative values. "
            f"Pass {_format_unlabeled_option(-1)} to confirm this, "
            f"or {_format_unlabeled_option(0)} if 0 is the background."
        )
    centers = _concatenate_centers(no_centers, *reservoirs.values())
    return centers.select_rows(np.lexsort(centers.coordinates.T[::-1]))


def _concatenate_centers(*parts: WindowCenters) -> WindowCenters:
    return WindowCenters(*map(np.concatenate, zip(*parts, strict=True)))


def _find_centers(is_member: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of all window centers, and of those whose window is in `is_member`."""
    left, top, width, height = cv2.boundingRect(is_member.view(np.uint8))
    slices = Block(top, left, top + height, left + width).get_slices()
    members = np.ascontiguousarray(is_member[slices]).view(np.uint8)
    member_counts = cv2.boxFilter(
        members, cv2.CV_32S, (window, window), normalize=False, borderType=cv2.BORDER_CONSTANT
    )
    is_center, is_inside = np.zeros((2, *is_member.shape), bool)
    is_inside[slices] = member_counts == window**2
    region_count, components = cv2.connectedComponents(members)
    region_ids = np.asarray(components, np.int32)
    is_narrow = np.arange(region_count) > 0
    is_narrow[region_ids[is_inside[slices]]] = False
    is_center[slices] = is_inside[slices] | is_narrow[region_ids]
    return is_center, is_inside


def _exclude_invalid_pixels(is_selected: np.ndarray, block: Block, read_scene: BlockReader) -> None:
    for part in _iter_selected_parts(is_selected, block):
        image = read_scene(part)
        if image.valid is not None or image.pixels.dtype.kind == "f":
            is_valid = image.get_valid_mask() & np.isfinite(image.pixels)
            is_selected[part.get_slices(block)] &= is_valid.any(axis=2)


def _iter_selected_parts(is_selected: np.ndarray, block: Block) -> Iterator[Block]:
    """Yield the bounding box of each run of columns of `block` that have selected pixels."""
    if not len(columns := np.flatnonzero(is_selected.any(axis=0))):
        return
    for run in np.split(columns, np.flatnonzero(np.diff(columns) > _MAX_READ_GAP) + 1):
        left, right = int(run[0]), int(run[-1]) + 1
        rows = np.flatnonzero(is_selected[:, left:right].any(axis=1)) + block.top
        yield Block(int(rows[0]), block.left + left, int(rows[-1]) + 1, block.left + right)


def _format_unlabeled_option(value: int) -> str:
    return f"unlabelled={value} (--unlabelled {value})"


def _validate_label_block(image: MaskedImage) -> tuple[np.ndarray, np.ndarray]:
    """Return the 2-D label values of `image`, and a mask of its labeled pixels."""
    if image.pixels.shape[2] != 1:
        raise InputError(
            f"labels must have one band of integer classes, got {image.pixels.shape[2]} bands."
        )
    values = image.pixels[..., 0]
    is_labeled = values >= 0 if image.valid is None else (values >= 0) & image.valid[..., 0]
    if values.dtype.kind == "f" and len(
        non_integers := values[is_labeled & (np.floor(values) != values) | (values == np.inf)]
    ):
        raise InputError(f"labels must contain only integers, got {non_integers[0]:g}.")
    return values, is_labeled
