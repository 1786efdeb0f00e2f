"""Changes to an image that imitate another camera, scanner or file format.

Pixels have shape (row_count, column_count, channel_count). The functions that filter or resample
take floating-point values, and the others uint8 gray or RGB pixels.
"""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from gputex.inputs.tile_sources import PixelFormat
from gputex.io.masked_image import MaskedImage

_MAX_OPENCV_CHANNELS = 4
_MAX_SIDES = {".jpg": 65500, ".webp": 16383}


def is_8_bit_gray_or_rgb(pixel_format: PixelFormat) -> bool:
    """Return whether `pixel_format` is 8-bit gray or RGB, for which gamma and JPEG are defined."""
    return pixel_format.dtype == "uint8" and pixel_format.channel_count in (1, 3)


def fill_invalid_pixels(image: MaskedImage) -> MaskedImage:
    """Mask non-finite pixels, and replace invalid pixels with the valid mean of their channel."""
    pixels, valid = image
    if pixels.dtype.kind == "f":
        valid = image.get_valid_mask() & np.isfinite(pixels)
    if valid is None or valid.all():
        return MaskedImage(pixels, None)
    valid_counts = np.maximum(valid.sum(axis=(0, 1)), 1)
    means = (np.where(valid, pixels, 0) / valid_counts).sum(axis=(0, 1))
    return MaskedImage(np.where(valid, pixels, convert_to_dtype(means, pixels.dtype)), valid)


def convert_to_float(pixels: np.ndarray) -> np.ndarray:
    return pixels.astype(np.result_type(pixels.dtype, np.float32), copy=False)


def convert_to_dtype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round and clip `values` to `dtype`."""
    if values.dtype == dtype:
        return values
    if dtype.kind == "b":
        return values >= 0.5
    if dtype.kind == "f":
        return values.clip(np.finfo(dtype).min, np.finfo(dtype).max).astype(dtype)
    limits = np.iinfo(dtype)
    # The largest 64-bit integers round up to a float that is out of range.
    maximum = limits.max if dtype.itemsize < 8 else np.nextafter(float(limits.max), 0)
    return np.rint(values).clip(limits.min, maximum).astype(dtype)


def reorient_image(image: MaskedImage, symmetry_index: int) -> MaskedImage:
    """Apply a symmetry of the square. Bits 0 and 1 flip the two axes, and bit 2 transposes."""
    row_step, column_step = (-1 if symmetry_index & bit else 1 for bit in (1, 2))
    image = image.map_arrays(lambda array: array[::row_step, ::column_step])
    return image.map_arrays(lambda array: array.swapaxes(0, 1)) if symmetry_index & 4 else image


def rescale_image(image: MaskedImage, factor: float) -> MaskedImage:
    """Resample `image` by `factor`. An output pixel is valid if the nearest input pixel is."""
    height, width = (max(1, round(side * factor)) for side in image.pixels.shape[:2])

    def resize_array(array: np.ndarray, interpolation: int) -> np.ndarray:
        return _apply_to_channels(cv2.resize, array, (width, height), interpolation=interpolation)

    interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC
    values = resize_array(convert_to_float(image.pixels), interpolation)
    if image.valid is None:
        return MaskedImage(values, None)
    valid = resize_array(image.valid.astype(np.uint8), cv2.INTER_NEAREST_EXACT)
    return MaskedImage(values, valid != 0)


def crop_or_reflect(image: MaskedImage, row_count: int, column_count: int) -> MaskedImage:
    """Return `image` with the given size. Missing rows and columns are reflected at the border."""

    def index_axis(length: int, output_length: int) -> np.ndarray:
        indices = (np.arange(output_length) + (length - output_length) // 2) % (2 * length)
        return np.minimum(indices, 2 * length - 1 - indices)

    rows, columns = map(index_axis, image.pixels.shape, (row_count, column_count))
    return image.map_arrays(lambda array: array.take(rows, axis=0).take(columns, axis=1))


def blur_pixels(pixels: np.ndarray, sigma: float) -> np.ndarray:
    return _apply_to_channels(cv2.GaussianBlur, convert_to_float(pixels), (0, 0), sigma)


def add_noise(pixels: np.ndarray, std: Any, rng: np.random.Generator) -> np.ndarray:
    """Add Gaussian noise. `std` is a scalar, or has one value per channel."""
    values = convert_to_float(pixels)
    return values + rng.standard_normal(values.shape, np.float32) * np.asarray(std, values.dtype)


def apply_gamma(pixels: np.ndarray, gamma: float, gains: Any = 1) -> np.ndarray:
    """Apply ``255 * (pixels / 255) ** gamma * gains``. `gains` may have one value per channel."""
    values = (convert_to_float(pixels) / 255).clip(0)
    return values ** float(gamma) * np.asarray(255 * gains, np.float32)


def compress_jpeg(pixels: np.ndarray, quality: int) -> np.ndarray:
    """Encode and decode `pixels`, with 4:2:0 chroma subsampling."""
    return recode_image(pixels, ".jpg", [cv2.IMWRITE_JPEG_QUALITY, quality])


def recode_image(pixels: np.ndarray, suffix: str, parameters: list[int]) -> np.ndarray:
    """Encode and decode `pixels` in the format of `suffix`, with OpenCV's `parameters`.

    An image that exceeds the size limit of the format is returned unchanged.
    """
    if max(pixels.shape) > _MAX_SIDES[suffix]:
        return pixels
    is_gray = pixels.shape[2] == 1
    bgr_pixels = pixels if is_gray else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    content = cv2.imencode(suffix, bgr_pixels, parameters)[1]
    decoded: Any = cv2.imdecode(content, cv2.IMREAD_GRAYSCALE if is_gray else cv2.IMREAD_COLOR_RGB)
    return decoded.reshape(pixels.shape)


def _apply_to_channels(
    function: Callable[..., np.ndarray], array: np.ndarray, *arguments: Any, **options: Any
) -> np.ndarray:
    """Apply an OpenCV `function` to an array with any number of channels."""
    results = (
        function(array[..., start : start + _MAX_OPENCV_CHANNELS], *arguments, **options)
        for start in range(0, array.shape[2], _MAX_OPENCV_CHANNELS)
    )
    return np.concatenate([np.atleast_3d(result) for result in results], axis=2)
