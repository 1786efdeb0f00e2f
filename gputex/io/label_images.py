"""Converts label images with multiple channels to one channel of integer labels."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gputex.io.blocks import Block
from gputex.io.masked_image import MaskedImage
from gputex.io.rasters import Raster, RasterView, UnreadableFileError

_SCAN_SIDE = 2048
_MIN_CONTINUOUS_COLOR_COUNT, _MAX_CONTINUOUS_COLOR_AREA = 16, 2


class _ChannelSummary(NamedTuple):
    has_equal_channels: bool
    has_white_background: bool


class LabelRaster(RasterView):
    """The labels of `raster`, as one channel."""

    def __init__(self, raster: Raster) -> None:
        super().__init__(raster)
        self._summary: _ChannelSummary | None = None

    def read(self, block: Block) -> MaskedImage:
        image = self._raster.read(block)
        if image.pixels.shape[2] == 1:
            return image
        if self._summary is None:  # all blocks must use the same conversion
            blocks = Block.from_shape(self.shape).split(_SCAN_SIDE, _SCAN_SIDE)
            self._summary = _summarize_channels(map(self._raster.read, blocks))
        return _merge_channels(image, self._summary, is_color=_is_color(image.pixels))


def merge_label_channels(image: MaskedImage, may_be_color: bool = True) -> MaskedImage:
    """Return the labels of a complete image or volume, as one channel."""
    if image.pixels.shape[-1] == 1:
        return image
    is_color = may_be_color and _is_color(image.pixels)
    return _merge_channels(image, _summarize_channels([image]), is_color)


def _summarize_channels(blocks: Iterable[MaskedImage]) -> _ChannelSummary:
    """White is the background if it covers most of `blocks`, and no pixel is black or invalid."""
    has_equal_channels, has_black, white_count, pixel_count = True, False, 0, 0
    for block in blocks:
        has_equal_channels = has_equal_channels and _check_channels(block)
        if not has_black and _is_color(pixels := _fill_invalid(block)):
            has_black = not pixels.any(axis=-1).all()
            white_count += int(_find_white_pixels(pixels).sum())
            pixel_count += pixels[..., 0].size
    return _ChannelSummary(has_equal_channels, not has_black and 2 * white_count > pixel_count)


def _find_white_pixels(pixels: np.ndarray) -> np.ndarray:
    return pixels.min(axis=-1) == np.iinfo(pixels.dtype).max


def _is_color(pixels: np.ndarray) -> bool:
    return pixels.shape[-1] == 3 and pixels.dtype in (np.uint8, np.uint16)


def _check_channels(image: MaskedImage) -> bool:
    """Return whether all channels of `image` are equal. Raise an error if its colors blend."""
    pixels = _fill_invalid(image)
    if (pixels == pixels[..., :1]).all():
        return True
    if _is_color(pixels):
        areas = np.unique_counts(_pack_colors(pixels)).counts
        if (
            len(areas) > _MIN_CONTINUOUS_COLOR_COUNT
            and np.median(areas) <= _MAX_CONTINUOUS_COLOR_AREA
        ):
            raise UnreadableFileError(
                "it is a color image in which most colors cover only one or two pixels; save the "
                "labels with one color per object or class, without antialiasing"
            )
    return False


def _merge_channels(image: MaskedImage, summary: _ChannelSummary, is_color: bool) -> MaskedImage:
    if summary.has_equal_channels:
        return image.map_arrays(lambda array: array[..., :1])
    labels = (_pack_colors if is_color else _number_segments)(_fill_invalid(image))
    if is_color and summary.has_white_background:
        labels[_find_white_pixels(image.pixels)] = 0
    valid: Any = None if image.valid is None else image.valid.any(axis=-1, keepdims=True)
    return MaskedImage.from_mask(labels[..., None], valid)


def _fill_invalid(image: MaskedImage) -> np.ndarray:
    pixels, valid = image
    return pixels if valid is None else np.where(valid, pixels, pixels.dtype.type(0))


def _pack_colors(pixels: np.ndarray) -> np.ndarray:
    """Return each color as the integer 0xRRGGBB, so that black is the background label 0."""
    shift, dtype = (8, np.int32) if pixels.dtype == np.uint8 else (16, np.int64)
    red, green, blue = (pixels[..., channel].astype(dtype) for channel in range(3))
    return np.left_shift(red, 2 * shift) | np.left_shift(green, shift) | blue


def _number_segments(segments: np.ndarray) -> np.ndarray:
    """Return the 1-based index of the nonzero channel of each pixel, or 0 if there is none."""
    is_member = segments != 0
    maxima = segments.max(axis=tuple(range(segments.ndim - 1)))
    if (is_member.sum(axis=-1) > 1).any() or (is_member & (segments != maxima)).any():
        raise UnreadableFileError(
            f"its {segments.shape[-1]} channels are neither RGB colors nor binary masks without "
            "overlap; save the labels as one channel of integers"
        )
    return ((is_member.argmax(axis=-1) + 1) * is_member.any(axis=-1)).astype(np.int32)
