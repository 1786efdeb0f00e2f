"""Conversion of pixels to planes of gray levels, and their validity."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import numpy as np

from gputex.backends.base import Array, QuantizedPlanes, ThresholdTable


class QuantizationParameters(NamedTuple):
    """Maps pixels to levels by `threshold_table`, by `ranges`, or, if both are None, by scaling.

    Scaling requires uint8 pixels, and computes ``value * level_count >> 8``. `ranges` has float64
    rows of (low, high) for the uniform formula, which are assigned to planes like the rows of a
    ThresholdTable. Host arrays are constants: a GPU backend uploads them once and caches them.
    """

    level_count: int
    threshold_table: ThresholdTable | None = None
    ranges: Array | None = None


class QuantizationKernels(Protocol):
    """`pixels` is (tiles, channels, rows, columns), with a planar or interleaved memory layout."""

    def quantize_planes(
        self,
        pixels: Array,
        valid: Array | None,
        quantizer: QuantizationParameters,
        channels: tuple[int, ...] | None,
        opponent_flags: Collection[bool],
    ) -> dict[bool, QuantizedPlanes]:
        """Quantize `channels` (None for all), and return planes for each of `opponent_flags`.

        `valid` is contiguous bool with the shape of `pixels`. Planes are ordered by tile, then by
        channel. For the flag True, the channels of a tile are followed by an opponent plane for
        each adjacent pair (a, b): ``clip(a - b + level_count // 2, 0, level_count - 1)``, valid
        where both are.
        """

    def compute_equalizing_thresholds(
        self, planes: Array, valid: Array | None, level_count: int
    ) -> ThresholdTable:
        """Return one row of thresholds for each of the contiguous (planes, area) `planes`.

        They map a valid value to its midrank in its plane, scaled to `level_count`.
        """

    def fit_uniform_bins(
        self, planes: Array, valid: Array | None, level_count: int
    ) -> QuantizationParameters:
        """Return parameters with one row for each of the contiguous (planes, area) `planes`.

        The bins extend from a plane's valid minimum to its valid maximum, plus 1 for integers.
        """

    def compute_validity(self, pixels: Array, mask: Array | None) -> Array | None:
        """Return contiguous ``isfinite(pixels) & (mask != 0)``.

        `mask` is uint8, and may have length 1 along axes 0 and 1. A backend that can detect without
        synchronization that every pixel is valid returns None instead.
        """

    def apply_box_filter(self, planes: Array, window: int) -> Array:
        """Return the sums of (planes, rows, columns) float64 over `window` x `window` pixels.

        Windows are clipped at the border. Both backends add down the columns, then along the rows.
        """


def get_dtype_limits(dtype: np.dtype) -> tuple[Any, Any]:
    """Return the minimum and maximum of `dtype`, which are infinite for floats."""
    if dtype.kind == "f":
        return dtype.type(-np.inf), dtype.type(np.inf)
    return dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max)


def compute_plane_extrema(xp: Any, planes: Array, valid: Array | None) -> tuple[Array, Array]:
    """Return the valid minimum and maximum along the last axis of `planes`.

    The minimum exceeds the maximum if a plane has no valid value.
    """
    if valid is None:
        return planes.min(axis=-1), planes.max(axis=-1)
    dtype_min, dtype_max = get_dtype_limits(planes.dtype)
    minima = xp.where(valid, planes, dtype_max).min(axis=-1)
    return minima, xp.where(valid, planes, dtype_min).max(axis=-1)


def is_channels_last(pixels: Array) -> bool:
    """Return whether the channels of (tiles, channels, rows, columns) `pixels` are interleaved."""
    return pixels.shape[1] > 1 and abs(pixels.strides[1]) < abs(pixels.strides[3])


def flatten_pixels(xp: Any, pixels: Array) -> Array:
    """Return `pixels` as contiguous (images, area, pixel_stride), preserving the channel layout.

    An image is a tile if the channels are interleaved, and otherwise one channel of a tile.
    """
    _, channel_count, row_count, column_count = pixels.shape
    area = row_count * column_count
    if is_channels_last(pixels):
        return xp.ascontiguousarray(pixels.transpose(0, 2, 3, 1)).reshape(-1, area, channel_count)
    return xp.ascontiguousarray(pixels).reshape(-1, area, 1)
