"""Intermediate results as images: normalized pixels, gray levels, sums, differences and codes.

Each function returns images with the input shape: an array for an array, a list for a list.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.protocols.lbp import LbpKernels
from gputex.domains.extractor import NO_PREPROCESSING, fit_quantizers
from gputex.execution.chunk_loop import MemoryEstimate, run_chunks
from gputex.families.lbp import LocalBinaryPattern
from gputex.families.offsets import validate_offset
from gputex.families.quantization_config import QuantizationConfig, ValueRange
from gputex.inputs.tile_sources import Chunk, ListTileSource, TileSource
from gputex.inputs.validation import open_tiles
from gputex.quantization.preprocessing import Preprocessing, validate_window

_MEMORY_ESTIMATE = MemoryEstimate(bytes_per_value=64, bytes_per_item=48 * 256, allows_padding=False)
_INVALID_LEVEL = _INVALID_CODE = -1


def normalize_locally(
    images: Any, window: int = 9, *, mask: Any = None, channel_axis: int | None = None
) -> Any:
    """Normalize local brightness and contrast, as in Unser's preprocessing.

    Subtract the window mean from each pixel, then divide by the root mean square of that
    difference over the window. Windows are clipped at the border and exclude invalid pixels.

    Parameters
    ----------
    images : array or list of arrays
        One image or a batch of images, in any shape that :func:`tile_features` accepts.
    window : int, default 9
        The window size in pixels: odd, 3 to 1001.
    mask : array or list of arrays, optional
        True at valid pixels, as in :func:`tile_features`.
    channel_axis : int, optional
        The channel axis, as in :func:`tile_features`.

    Returns
    -------
    normalized : float32 array or list of arrays, with the shape of `images`
        NaN at invalid pixels, and exactly 0 in constant regions.

    Examples
    --------
    >>> normalize_locally([[10, 30], [30, 10]], window=3)
    array([[-1.,  1.],
           [ 1., -1.]], dtype=float32)
    """
    preprocessing = Preprocessing(normalize=validate_window("window", window))
    with open_tiles(images, mask, channel_axis) as tiles:
        backend = tiles.context.backend

        def normalize_chunk(chunk: Chunk) -> Array:
            chunk = preprocessing.apply(backend, chunk)
            pixels, valid = chunk.pixels, chunk.valid
            return pixels if valid is None else backend.xp.where(valid, pixels, np.float32("nan"))

        return _map_images(tiles, normalize_chunk)


def quantize(
    images: Any,
    levels: int = 32,
    *,
    binning: str = "uniform",
    value_range: ValueRange = None,
    mask: Any = None,
    channel_axis: int | None = None,
) -> Any:
    """Convert pixel values to the gray levels that :class:`Haralick` uses.

    Parameters
    ----------
    images : array or list of arrays
        One image or a batch of images, in any shape that :func:`tile_features` accepts.
    levels : int, default 32
        Number of gray levels, 2 to 256.
    binning : {"uniform", "quantile", "equalize"}, default "uniform"
        The quantization method, as in :class:`Haralick`.
    value_range : (low, high), one (low, high) per channel, "auto" or "each", optional
        The range of the uniform bins. Required for them unless the dtype is uint8 or bool.
    mask : array or list of arrays, optional
        True at valid pixels, as in :func:`tile_features`.
    channel_axis : int, optional
        The channel axis, as in :func:`tile_features`.

    Returns
    -------
    quantized : int16 array or list of arrays, with the shape of `images`
        Gray levels from 0 to ``levels - 1``, and -1 at invalid pixels.

    Examples
    --------
    >>> quantize([[0.1, 0.3, np.nan, 0.9]], 4, value_range=(0, 1))
    array([[ 0,  1, -1,  3]], dtype=int16)
    """
    quantization = QuantizationConfig.from_parameters(levels, binning, value_range)
    with open_tiles(images, mask, channel_axis) as tiles:
        return _map_images(tiles, _create_level_function(quantization, tiles))


def sum_difference_images(
    images: Any,
    levels: int = 32,
    offset: tuple[int, int] = (0, 1),
    *,
    binning: str = "uniform",
    value_range: ValueRange = None,
    mask: Any = None,
    channel_axis: int | None = None,
) -> tuple[Any, Any]:
    """Compute each pixel's gray level plus, and minus, the level at `offset` (Unser's eq. 23).

    Parameters
    ----------
    images : array or list of arrays
        One image or a batch of images, in any shape that :func:`tile_features` accepts.
    levels : int, default 32
        Number of gray levels, 2 to 256.
    offset : (int, int), default (0, 1)
        Row and column displacement from a pixel to the second pixel of its pair.
    binning : {"uniform", "quantile", "equalize"}, default "uniform"
        The quantization method, as in :class:`Haralick`.
    value_range : (low, high), one (low, high) per channel, "auto" or "each", optional
        The range of the uniform bins. Required for them unless the dtype is uint8 or bool.
    mask : array or list of arrays, optional
        True at valid pixels, as in :func:`tile_features`.
    channel_axis : int, optional
        The channel axis, as in :func:`tile_features`.

    Returns
    -------
    sums, differences : float32 arrays or lists of arrays, with the shape of `images`
        NaN where either pixel of the pair is invalid or outside the image.

    Examples
    --------
    >>> sum_difference_images([[0, 3, 1]], 4, value_range=(0, 4))
    (array([[ 3.,  4., nan]], dtype=float32), array([[-3.,  2., nan]], dtype=float32))
    """
    quantization = QuantizationConfig.from_parameters(levels, binning, value_range)
    displacements = validate_offset(offset)
    with open_tiles(images, mask, channel_axis) as tiles:
        xp, compute_levels = tiles.context.backend.xp, _create_level_function(quantization, tiles)

        def combine_levels(chunk: Chunk, sign: int) -> Array:
            pixel_levels = compute_levels(chunk)
            neighbor_levels = xp.full(pixel_levels.shape, _INVALID_LEVEL, np.int16)
            source_index = _get_overlap_index(pixel_levels.shape, displacements, 1)
            target_index = _get_overlap_index(pixel_levels.shape, displacements, -1)
            neighbor_levels[target_index] = pixel_levels[source_index]
            is_paired = (pixel_levels != _INVALID_LEVEL) & (neighbor_levels != _INVALID_LEVEL)
            return xp.where(
                is_paired,
                (pixel_levels + sign * neighbor_levels).astype(np.float32),
                np.float32("nan"),
            )

        sums = _map_images(tiles, lambda chunk: combine_levels(chunk, 1))
        return sums, _map_images(tiles, lambda chunk: combine_levels(chunk, -1))


def local_binary_pattern(
    images: Any,
    points: int = 8,
    radius: float = 1,
    method: str = "uniform",
    *,
    value_range: ValueRange = None,
    mask: Any = None,
    channel_axis: int | None = None,
) -> Any:
    """Compute the code of each pixel that :class:`LocalBinaryPattern` counts.

    Parameters
    ----------
    images : array or list of arrays
        One image or a batch of images, in any shape that :func:`tile_features` accepts.
    points : int, default 8
        Number of points on the circle, as in :class:`LocalBinaryPattern`.
    radius : float, default 1
        Radius of the circle in pixels, 0.5 to 64.
    method : {"default", "ror", "uniform", "nri_uniform"}, default "uniform"
        The mapping from patterns to codes, as in scikit-image.
    value_range : (low, high), one (low, high) per channel, "auto" or "each", optional
        The range of the 256 uniform bins. Required unless the dtype is uint8 or bool.
    mask : array or list of arrays, optional
        True at valid pixels, as in :func:`tile_features`.
    channel_axis : int, optional
        The channel axis, as in :func:`tile_features`.

    Returns
    -------
    codes : int32 array or list of arrays, with the shape of `images`
        -1 where the code depends on a pixel that is invalid or outside the image.

    Examples
    --------
    >>> image = np.array([[0, 9, 0], [0, 5, 7], [0, 0, 0]], np.uint8)
    >>> local_binary_pattern(image, points=4, method="default")[1]
    array([-1,  3, -1], dtype=int32)
    """
    family = LocalBinaryPattern(points, radius, method, value_range=value_range)
    with open_tiles(images, mask, channel_axis) as tiles:
        backend = tiles.context.backend
        compute_planes = _create_plane_function(family.quantization, tiles)
        kernels = load_kernels(backend, LbpKernels)
        codes = np.append(family.config.codes, np.int32(_INVALID_CODE))

        def compute_codes(chunk: Chunk) -> Array:
            bins = kernels.compute_lbp_bins(compute_planes(chunk), family.config)
            return backend.xp.asarray(codes)[bins].reshape(chunk.pixels.shape)

        return _map_images(tiles, compute_codes)


def _get_overlap_index(
    shape: tuple[int, ...], offset: tuple[int, ...], sign: int
) -> tuple[Any, ...]:
    """Return the index of the second pixels of all pairs, or of the first if `sign` is -1."""
    axis_shifts = zip(shape[2:], (sign * shift for shift in offset), strict=True)
    return ..., *(slice(max(0, shift), max(0, side + min(0, shift))) for side, shift in axis_shifts)


def _create_plane_function(
    quantization: QuantizationConfig, tiles: TileSource
) -> Callable[[Chunk], QuantizedPlanes]:
    pixel_format, (quantizer,) = fit_quantizers(
        [quantization], NO_PREPROCESSING, tiles, is_training=False
    )
    return quantizer.create_plane_function(tiles.context.backend, pixel_format)


def _create_level_function(
    quantization: QuantizationConfig, tiles: TileSource
) -> Callable[[Chunk], Array]:
    backend, compute_planes = tiles.context.backend, _create_plane_function(quantization, tiles)

    def compute_levels(chunk: Chunk) -> Array:
        planes = compute_planes(chunk)
        levels = (planes.pixels.astype(np.uint16) * planes.scale >> 8).astype(np.int16)
        if planes.valid is not None:
            levels = backend.xp.where(planes.valid, levels, np.int16(_INVALID_LEVEL))
        return levels.reshape(chunk.pixels.shape)

    return compute_levels


def _map_images(tiles: TileSource, chunk_function: Callable[[Chunk], Array]) -> Any:
    if not isinstance(tiles, ListTileSource):
        return tiles.layout.restore_axes(run_chunks(tiles, chunk_function, _MEMORY_ESTIMATE))
    images: list[Array] = [None] * tiles.item_count
    for bucket in tiles.list_buckets(allow_padding=False):
        results = run_chunks(tiles.take(np.array(bucket.indices)), chunk_function, _MEMORY_ESTIMATE)
        for position, image_index in enumerate(bucket.indices):
            images[image_index] = tiles.layout.restore_axes(results[position : position + 1])
    return images
