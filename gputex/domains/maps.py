"""Texture features of sliding windows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from gputex.backends import to_numpy
from gputex.backends.base import Array
from gputex.backends.protocols.sliding_window import MAX_WINDOW, WindowGrid
from gputex.domains.blocks import (
    BlockFunction,
    SceneGrid,
    create_scene_sampler,
    create_window_source,
)
from gputex.domains.dask_arrays import apply_to_scene, get_lazy_pixel_format
from gputex.domains.extractor import Extractor, validate_families
from gputex.errors import InputError
from gputex.families import Family, Haralick
from gputex.inputs.tile_sources import ArrayTileSource, Chunk, PixelFormat
from gputex.inputs.validation import open_image
from gputex.io.blocks import Block
from gputex.quantization.sampling import TileSampler
from gputex.validation import validate_integer

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """The result of :func:`texture_map`: features of the window centered on each pixel.

    Attributes
    ----------
    values : (feature_count, row_count, column_count) float32 array
        On the same device as the input.
    names : list of str
        The feature names, ordered as in :class:`FeatureTable`.
    value_ranges : list
        For each family, the (low, high) of each channel, in the format that ``value_range``
        accepts. None for rank-based binning.
    thresholds : list
        For each family, the thresholds of each channel if its binning is ``"quantile"``;
        otherwise None.
    step : int
        ``values[:, i, j]`` belongs to the pixel ``(i * step + step // 2, j * step + step // 2)``.

    Examples
    --------
    >>> result = texture_map(np.zeros((8, 12), np.uint8), Haralick(["contrast"]), step=4)
    >>> result.names, result.values.shape
    (['contrast'], (1, 2, 3))
    """

    values: Array
    names: list[str]
    value_ranges: list[Any]
    thresholds: list[Any] = field(repr=False)
    step: int

    def to_pandas(self) -> "pandas.DataFrame":
        """Convert the map to a data frame on the host.

        Returns
        -------
        pandas.DataFrame
            One row per window, indexed by the ``row`` and ``col`` of its center pixel.
        """
        import pandas

        centers = [np.arange(side) * self.step + self.step // 2 for side in self.values.shape[1:]]
        index = pandas.MultiIndex.from_product(centers, names=["row", "col"])
        table = to_numpy(self.values).reshape(len(self.names), -1).T
        return pandas.DataFrame(table, index=index, columns=self.names)


def texture_map(
    image: Any,
    families: Family | Sequence[Family] = Haralick(),  # noqa: B008 (frozen)
    window: int = 7,
    step: int = 1,
    *,
    mask: Any = None,
    channel_axis: int | None = None,
) -> FeatureMap:
    """Compute the :func:`tile_features` of the window centered on each pixel.

    Windows are clipped at the border. The features of an invalid center pixel are NaN.

    Parameters
    ----------
    image : (H, W) or (H, W, 3) array, or a 3-D array with `channel_axis`
        On the host or on a GPU. A Dask array produces a lazy result.
    families : family or list of families, default ``Haralick()``
        The features to compute. ``value_range`` defaults to ``"auto"`` unless `image` is uint8
        or bool.
    window : int, default 7
        The window size in pixels: odd, 3 to 255.
    step : int, default 1
        Compute every `step`-th row and column, starting at ``step // 2``.
    mask : array, optional
        True at valid pixels, as in :func:`tile_features`.
    channel_axis : int, optional
        The channel axis, as in :func:`tile_features`.

    Returns
    -------
    FeatureMap
        One image per feature.

    Examples
    --------
    >>> image = np.array([[0, 0, 0, 255, 0]], np.uint8)
    >>> texture_map(image, Haralick(["contrast"], levels=2), window=3).values
    array([[[0. , 0. , 0.5, 1. , 1. ]]], dtype=float32)
    """
    with open_image(image, mask, channel_axis) as scene:
        shape, lazy_pixel_format = scene.pixels.shape[2:], get_lazy_pixel_format(scene)
        mapper = FeatureMapper(
            families, window, step, shape, create_scene_sampler(scene), lazy_pixel_format
        )
        values = apply_to_scene(mapper, scene)
    return FeatureMap(values, *mapper.extractor.result_metadata, mapper.output_stride)


class FeatureMapper:
    """The block operation of a feature map, with quantizers that are fitted to one scene."""

    dtype = np.dtype(np.float32)

    def __init__(
        self,
        families: Any,
        window: int,
        step: int,
        scene_shape: tuple[int, int],
        sampler: TileSampler,
        lazy_pixel_format: PixelFormat | None = None,
    ) -> None:
        window = validate_integer("window", window, 3, MAX_WINDOW)
        step = validate_integer("step", step, 1)
        if window % 2 == 0:
            raise InputError(
                f"window must be odd, to have a center pixel, got {window}. Pass {window + 1}."
            )
        row_count, column_count = (len(range(step // 2, side, step)) for side in scene_shape)
        if not row_count * column_count:
            raise InputError(
                f"step={step} selects no pixel of a {scene_shape[0]} x {scene_shape[1]} image. "
                "Reduce step."
            )
        for family in validate_families(families):
            _check_map_support(family, window)
        self.extractor = Extractor.fit(
            families, sampler, is_training=True, lazy_pixel_format=lazy_pixel_format
        )
        self.grid = SceneGrid(scene_shape, (window, window), step)
        self.shape, self.output_stride = (row_count, column_count), step
        self.band_count = len(self.extractor.names)
        self.uses_sliding_window = all(
            family.supports_sliding_window for family in self.extractor.families
        )
        self.bytes_per_pixel = self.extractor.map_bytes_per_pixel

    def get_input_block(self, block: Block) -> Block:
        return self.grid.get_input_block(block)

    def create_block_function(self, scene: ArrayTileSource) -> BlockFunction:
        backend, extractor = scene.context.backend, self.extractor
        sliding_extractor = extractor.filter_families(lambda family: family.supports_sliding_window)
        compute_planes = sliding_extractor.create_plane_function(scene)

        def compute_block(chunk: Chunk, block: Block) -> Array:
            windows, planes = self.grid.get_windows(block), iter(compute_planes(chunk))
            maps = [
                family.compute_feature_map(backend, next(planes), windows).reshape(-1, *block.shape)
                if family.supports_sliding_window
                else self._compute_map_from_tiles(family, scene, chunk, windows)
                for family in extractor.families
            ]
            return maps[0] if len(maps) == 1 else backend.xp.concatenate(maps)

        return compute_block

    def _compute_map_from_tiles(
        self, family: Family, scene: ArrayTileSource, chunk: Chunk, windows: WindowGrid
    ) -> Array:
        xp = scene.context.backend.xp
        family_extractor = self.extractor.filter_families(
            lambda other: other is family, max_count=1
        )
        tiles = create_window_source(scene, chunk, windows, should_shift_inside=False)
        table = family_extractor.compute_table(tiles)
        groups = family.list_column_groups(range(chunk.pixels.shape[1]))
        maps = xp.ascontiguousarray(table.T)
        maps = maps.reshape(len(groups), -1, windows.row_count, windows.column_count)
        if chunk.valid is not None:
            top, left = windows.top + windows.height // 2, windows.left + windows.width // 2
            is_center_valid = chunk.valid[0, :, top :: windows.step, left :: windows.step]
            is_center_valid = is_center_valid[:, : windows.row_count, : windows.column_count]
            is_center_valid = xp.stack(
                [
                    is_center_valid[group.channels[0] : group.channels[-1] + 1].all(axis=0)
                    for group in groups
                ]
            )
            maps = xp.where(is_center_valid[:, None], maps, np.float32("nan"))
        return maps.reshape(-1, windows.row_count, windows.column_count)


def _check_map_support(family: Family, window: int) -> None:
    quantization = family.quantization
    if quantization.value_range == "each" or quantization.binning == "equalize":
        raise InputError(
            "A feature map uses the same gray levels for every window. Pass value_range='auto' "
            "instead of 'each', or binning='quantile' instead of 'equalize'."
        )
    family.check_window(window)
