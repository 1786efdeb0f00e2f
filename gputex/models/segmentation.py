"""Per-pixel classification of a scene."""

import math
from typing import Any

import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends import load_kernels
from gputex.backends.base import Array
from gputex.backends.protocols.classifiers import UNLABELED
from gputex.backends.protocols.haralick import HaralickKernels
from gputex.backends.protocols.sliding_window import MAX_WINDOW, WindowGrid
from gputex.classifiers.novelty import OUTLIER_NOVELTY
from gputex.domains.blocks import BlockFunction, SceneGrid, create_window_source
from gputex.errors import InputError
from gputex.inputs.tile_sources import ArrayTileSource, Chunk, TileSource
from gputex.io.blocks import Block
from gputex.models.model import Model
from gputex.validation import validate_integer

MAX_SEGMENT_WINDOW = 4096
_DEFAULT_STEPS_PER_WINDOW = 4


class Segmenter:
    """Assigns each cell of `step` x `step` pixels the class of the window centered on it."""

    band_count, output_stride = 1, 1
    dtype: np.dtype = np.dtype(np.int16)
    fill_value: float = UNLABELED

    def __init__(
        self,
        model: Model,
        scene_shape: tuple[int, int],
        window: int | None,
        step: int | None,
        reject_threshold: float | None = None,
    ) -> None:
        window_shape = model.tile_sizes.most_common
        if window is not None:
            window_shape = (validate_integer("window", window, 2, MAX_SEGMENT_WINDOW),) * 2
        for family in model.extractor.families:
            family.check_max_offset(min(window_shape))
        if reject_threshold is not None and math.prod(window_shape) < model.tile_sizes.min_area:
            # The fitted threshold would reject clean windows, so only the outlier rules apply.
            reject_threshold = max(reject_threshold, OUTLIER_NOVELTY / 2)
        self.reject_threshold = reject_threshold
        self.model, self.shape, self.uses_sliding_window = (
            model,
            scene_shape,
            _supports_cost_maps(model, window_shape),
        )
        if step is None:
            step = (
                1
                if self.uses_sliding_window
                else max(1, min(window_shape) // _DEFAULT_STEPS_PER_WINDOW)
            )
        step = validate_integer("step", step, 1)
        if step > min(window_shape):
            raise InputError(
                f"step must be an integer between 1 and window={min(window_shape)}, got {step}."
            )
        self.grid = SceneGrid(scene_shape, window_shape, step)
        class_count = len(model.classifier.classes_) if self.uses_sliding_window else 0
        self.bytes_per_pixel = (
            model.extractor.map_bytes_per_pixel + 32 + (8 * class_count + 256) // step**2
        )
        model.warn_if_sizes_differ([tuple(map(min, window_shape, scene_shape))])

    def get_input_block(self, block: Block) -> Block:
        return self.grid.get_input_block(self._get_cell_block(block))

    def create_block_function(self, scene: ArrayTileSource) -> BlockFunction:
        xp, step = scene.context.backend.xp, self.grid.step
        self.model.get_scorer(scene.context.backend)
        if self.model.novelty:
            self.model.get_novelty_scorer(scene.context.backend)
        classify_windows = (
            self._create_window_classifier(scene) if self.uses_sliding_window else None
        )
        channels = list(self.model.recipe.preprocessing.get_channel_indices(scene.pixel_format))

        def segment_block(chunk: Chunk, block: Block) -> Array:
            cell_block = self._get_cell_block(block)
            windows = self.grid.get_windows(cell_block)
            valid = None if chunk.valid is None else chunk.valid[0, channels]
            if valid is not None and not valid.any():
                return xp.full((1, *block.shape), self.fill_value, self.dtype)
            if classify_windows:
                values = classify_windows(chunk, windows, valid)
            else:
                values = self._compute_window_values(
                    create_window_source(scene, chunk, windows, should_shift_inside=True)
                )
            values = values.reshape(cell_block.shape).astype(self.dtype)
            if step > 1:
                values = values[xp.arange(block.top, block.bottom) // step - cell_block.top]
                values = values[:, xp.arange(block.left, block.right) // step - cell_block.left]
            if valid is not None:
                is_pixel_valid = valid.any(axis=0)[block.get_slices(self.get_input_block(block))]
                values = xp.where(is_pixel_valid, values, self.dtype.type(self.fill_value))
            return xp.ascontiguousarray(values[None])

        return segment_block

    def _compute_window_values(self, windows: TileSource) -> Array:
        return self.model.predict_indices(windows, self.reject_threshold)

    def _get_cell_block(self, block: Block) -> Block:
        top, left, bottom, right = block
        step = self.grid.step
        return Block(top // step, left // step, divide_up(bottom, step), divide_up(right, step))

    def _create_window_classifier(self, scene: ArrayTileSource) -> Any:
        backend, xp, model = scene.context.backend, scene.context.backend.xp, self.model
        family: Any = model.extractor.families[0]
        costs = xp.asarray(family.reshape_by_bin(model.classifier.get_pair_costs()))
        compute_planes, is_cooccurrence = (
            model.extractor.create_plane_function(scene),
            family.histograms == "cooccurrence",
        )
        kernels = load_kernels(backend, HaralickKernels)

        def classify_windows(chunk: Chunk, windows: WindowGrid, valid: Array) -> Array:
            (planes,) = compute_planes(chunk)
            cost_sums = kernels.compute_cost_maps(
                planes, family.pair_config, is_cooccurrence, costs, windows
            )
            is_window_valid = cost_sums[-1] > 0
            if valid is not None:
                valid_counts, area = _compute_window_sums(xp, valid.sum(axis=0), windows)
                is_window_valid &= valid_counts >= area * len(valid) * model.recipe.min_valid
            return xp.where(is_window_valid, cost_sums[:-1].argmin(axis=0), UNLABELED)

        return classify_windows


class NoveltyMapper(Segmenter):
    """Assigns each cell the novelty of the window centered on it."""

    dtype = np.dtype(np.float32)
    fill_value = np.nan

    def _compute_window_values(self, windows: TileSource) -> Array:
        return self.model.compute_novelty(windows)


def _supports_cost_maps(model: Model, window_shape: tuple[int, int]) -> bool:
    """Return whether pair costs are independent of the window, so that window sums are exact."""
    (quantizer, *_), (family, *_) = model.extractor.quantizers, model.extractor.families
    is_window_dependent = (
        quantizer.is_per_tile
        or model.recipe.preprocessing.normalize
        or family.quantization.shrink > 1
    )
    return (
        not is_window_dependent
        and not model.is_one_class
        and max(window_shape) <= MAX_WINDOW
        and model.classifier.get_pair_costs() is not None
    )


def _compute_window_sums(xp: Any, values: Array, windows: WindowGrid) -> tuple[Array, Array]:
    """Return the sum of `values` over each of `windows`, and its area clipped to the image."""
    area: Any = 1
    for axis, window_length in enumerate((windows.height, windows.width)):  # each pass transposes
        starts = windows.get_starts(xp, axis)
        clipped_starts, clipped_ends = (
            xp.clip(starts + offset, 0, len(values)) for offset in (0, window_length)
        )
        cumulative_sums = xp.concatenate(
            [xp.zeros(values[:1].shape, np.int64), xp.cumsum(values, axis=0)]
        )
        values = (cumulative_sums[clipped_ends] - cumulative_sums[clipped_starts]).T
        area = area * (clipped_ends - clipped_starts).reshape((-1, 1) if axis == 0 else -1)
    return values, area
