"""The public functions that return the tiles of an image or slide with their coordinates."""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gputex.arithmetic import divide_up
from gputex.errors import InputError
from gputex.inputs.tile_sources import AxisLayout
from gputex.inputs.validation import find_channel_axis
from gputex.io.blocks import Block
from gputex.io.formats.base import wrap_read_errors
from gputex.io.image_batch import ImageBatch
from gputex.io.image_metadata import Grid
from gputex.io.masked_image import MaskedImage
from gputex.io.pixel_sizes import parse_pixel_size
from gputex.io.rasters import MAX_DECODED_BYTES, ArrayRaster, MaskedRaster, Raster
from gputex.io.resampling import align_raster
from gputex.io.storage import parse_path
from gputex.jobs.reading.alignment import check_same_grid, reduce_grid
from gputex.jobs.reading.edge_tiles import extend_shape, split_edge_blocks
from gputex.jobs.reading.scene_reader import (
    LABEL_READ_OPTIONS,
    SceneReader,
    get_input_grid,
)
from gputex.jobs.reading.tiling import PageGroup, TilingOptions
from gputex.validation import MAX_IMAGE_SIDE, validate_integer


@dataclass(frozen=True, eq=False)
class ImageTiles:
    """Tiles and their coordinates, from :func:`read_tiles` or :func:`iter_tiles`.

    Attributes
    ----------
    pixels : (tile_count, tile, tile) or (tile_count, tile, tile, C) array
        The tiles in row-major order. It is a masked array if any pixel is invalid.
    row, col : (tile_count,) int64 array
        The top-left pixel of each tile, as in the output of ``gputex classify``.
    extent : (float, float)
        The height and width of a tile in the units of `row` and `col`.

    Examples
    --------
    >>> tiles = read_tiles(np.zeros((8, 12), np.uint8), 4)
    >>> len(tiles), tiles.extent
    (6, (4.0, 4.0))
    """

    pixels: np.ndarray = field(repr=False)
    row: np.ndarray
    col: np.ndarray
    extent: tuple[float, float]

    def __len__(self) -> int:
        return len(self.pixels)


def read_tiles(image: Any, tile: int, **options: Any) -> ImageTiles:
    """Return the tiles of an image or slide, with their coordinates.

    Parameters
    ----------
    image, tile, **options
        See :func:`iter_tiles`, which also handles tiles that do not fit in memory.

    Returns
    -------
    tiles : ImageTiles

    Examples
    --------
    >>> tiles = read_tiles(np.zeros((4, 10), np.uint8), 4, cover_edges=True)
    >>> tiles.pixels.shape, tiles.col.tolist()
    ((3, 4, 4), [0, 4, 6])
    """
    batches, byte_count = [], 0
    for batch in _iter_batches(image, tile, **options):
        batches.append(batch)
        if (byte_count := byte_count + batch.pixels.nbytes) > MAX_DECODED_BYTES // 2:
            raise InputError(
                f"The tiles exceed {MAX_DECODED_BYTES >> 31} GB. Use iter_tiles, which yields them "
                "in batches."
            )
    return _concatenate_tiles(batches)


def iter_tiles(
    image: Any,
    tile: int,
    *,
    stride: int | None = None,
    pixel_size: float | str | None = None,
    level: int | None = None,
    mask: Any = None,
    skip_blank: bool = False,
    cover_edges: bool = False,
    channel_axis: int | None = None,
) -> Iterator[ImageTiles]:
    """Yield the tiles of an image or slide of any size, in batches of up to about 64 MB.

    Parameters
    ----------
    image : str, path-like, or (H, W) or (H, W, C) array
        A file with one image, or a host array.
    tile : int
        The side of a tile, in pixels after resampling.
    stride : int, optional
        The offset between adjacent tiles. The default is `tile`.
    pixel_size : float or str, optional
        Resample a file to this size: micrometers, the CRS unit of a scene, or a text with a unit
        such as ``"10m"``. The coordinates remain level-0 pixels.
    level : int, optional
        Read this pyramid level instead. The coordinates are pixels of that level.
    mask : str, path-like or 2-D array, optional
        Pixels where it is 0 are invalid. It may have a lower resolution than `image`.
    skip_blank : bool, default False
        Omit tiles that are uniform or less than half valid.
    cover_edges : bool, default False
        Add tiles that are aligned to the right and bottom edges.
    channel_axis : int, optional
        The channel axis of an array, if it is ambiguous.

    Yields
    ------
    tiles : ImageTiles
        At least one tile.

    Examples
    --------
    >>> for tiles in iter_tiles(np.zeros((8, 4), np.uint8), 4):
    ...     print(tiles.row, tiles.col)
    [0 4] [0 0]
    """
    batches = _iter_batches(
        image,
        tile,
        stride=stride,
        pixel_size=pixel_size,
        level=level,
        mask=mask,
        skip_blank=skip_blank,
        cover_edges=cover_edges,
        channel_axis=channel_axis,
    )
    return filter(len, batches)


def _iter_batches(
    image: Any, tile: int, mask: Any = None, pixel_size: Any = None, **options: Any
) -> Iterator[ImageTiles]:
    """Yield an empty batch that has the dtype and shape, and then the tiles of each partition."""
    tile = validate_integer("tile", tile, 2, MAX_IMAGE_SIDE)
    tiling = TilingOptions(tile, pixel_size=parse_pixel_size(pixel_size, "pixel_size"), **options)
    with ExitStack() as resources:
        raster = _open_raster(image, mask, tiling, resources)
        if min(raster.shape) < tile:
            raise InputError(f"tile={tile} exceeds the image shape {raster.shape}. Reduce it.")
        extent = float(tile * raster.scale[0]), float(tile * raster.scale[1])
        pixels, no_corners = raster.read(Block(0, 0, 0, 0)).pixels, np.empty(0, np.int64)
        no_pixels = np.empty((0, tile, tile, pixels.shape[2]), pixels.dtype)
        yield ImageTiles(_convert_pixels(no_pixels, None), no_corners, no_corners, extent)
        pixel_bytes = divide_up(raster.nbytes, math.prod(raster.shape))
        page_group = PageGroup(range(1), extend_shape(tiling, raster.shape), pixel_bytes)
        for partition in tiling.iter_partitions([page_group], range):
            with wrap_read_errors(image) if _is_path(image) else nullcontext():
                batches = [
                    ImageTiles(_convert_pixels(*batch[:2]), **batch.positions, extent=extent)
                    for block in split_edge_blocks(tiling, partition.block, raster.shape)
                    for batch in _split_block(raster, tiling, block)
                ]
            if batches:
                yield _sort_tiles(_concatenate_tiles(batches)) if batches[1:] else batches[0]


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _open_raster(image: Any, mask: Any, tiling: TilingOptions, resources: ExitStack) -> Raster:
    image, mask = (parse_path(source) if _is_path(source) else source for source in (image, mask))
    if _is_path(image):
        scene = SceneReader(image, resources, tiling.read_options)
        if _is_path(mask) and not tiling.level:  # also compares the georeferences
            scene.apply_mask(mask)
            mask = None
        raster = scene.raster
    elif tiling.level:
        raise InputError(f"level={tiling.level} requires a file with a pyramid. Omit it.")
    else:
        raster = _wrap_array("image", image, tiling.channel_axis)
    if tiling.pixel_size and not raster.metadata.pixel_size:
        raise InputError(
            "The image declares no pixel size, so it cannot be resampled. Omit pixel_size."
        )
    if mask is None:
        return raster
    if _is_path(mask):
        mask_raster = SceneReader(mask, resources, LABEL_READ_OPTIONS).raster
    else:
        mask_raster = _wrap_array("mask", mask, None)
    with wrap_read_errors("mask"):
        grid = reduce_grid(get_input_grid(raster), mask_raster.shape)
        check_same_grid(grid, Grid(mask_raster.shape))
    return MaskedRaster(raster, align_raster(mask_raster, raster))


def _wrap_array(name: str, values: Any, channel_axis: int | None) -> Raster:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or not array.size:
        raise InputError(
            f"{name} must be a path or a non-empty numeric array, got dtype {array.dtype} and "
            f"shape {array.shape}."
        )
    layout = AxisLayout(array.ndim, find_channel_axis(array.shape, channel_axis, True))
    image = MaskedImage(array, ~values.mask if np.ma.is_masked(values) else None)
    return ArrayRaster(image.map_arrays(lambda part: layout.to_4d(part)[0].transpose(1, 2, 0)))


def _split_block(raster: Raster, tiling: TilingOptions, block: Block) -> Iterator[ImageBatch]:
    stack = raster.read(block).map_arrays(lambda array: array[None])
    corner = {"row": np.array([block.top]), "col": np.array([block.left])}
    batch = ImageBatch(*stack, np.zeros(1, int), corner, scale=raster.scale)
    return tiling.iter_tile_batches(batch, sys.maxsize, range)


def _convert_pixels(pixels: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    if valid is not None and not valid.all():
        pixels = np.ma.array(pixels, mask=~valid)
    return pixels[..., 0] if pixels.shape[3] == 1 else pixels


def _concatenate_tiles(batches: Sequence[ImageTiles]) -> ImageTiles:
    library: Any = np.ma if any(np.ma.isMaskedArray(batch.pixels) for batch in batches) else np
    return ImageTiles(
        library.concatenate([batch.pixels for batch in batches]),
        np.concatenate([batch.row for batch in batches]),
        np.concatenate([batch.col for batch in batches]),
        batches[0].extent,
    )


def _sort_tiles(tiles: ImageTiles) -> ImageTiles:
    order = np.lexsort((tiles.col, tiles.row))
    return ImageTiles(tiles.pixels[order], tiles.row[order], tiles.col[order], tiles.extent)
