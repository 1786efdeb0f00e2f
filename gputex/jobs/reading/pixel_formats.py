"""Convert images to the dtype and channel count of a job, where that loses nothing."""

from typing import Any

import numpy as np

from gputex.inputs.tile_sources import PixelFormat
from gputex.io.image_batch import InputTraits
from gputex.io.masked_image import MaskedImage
from gputex.io.rasters import UnreadableFileError
from gputex.jobs.reading.tasks import TaskResult

_TRAITS_BY_CHANNEL_COUNT = {1: InputTraits.GRAY, 3: InputTraits.COLOR}


def convert_pixel_format(
    image: MaskedImage,
    expected_format: PixelFormat | None,
    volume_mode: Any,
    task_result: TaskResult,
) -> MaskedImage:
    """Return `image` in `expected_format`, or raise `UnreadableFileError`. Record its traits.

    A gray image is expanded to three channels, and three equal channels are reduced to gray.
    """
    channel_count = image.pixels.shape[-1]
    trait = _TRAITS_BY_CHANNEL_COUNT.get(channel_count)
    if trait is not None and trait not in task_result.traits:  # a union of flags is slow
        task_result.traits |= trait
    if expected_format is None or (
        channel_count == expected_format.channel_count
        and image.pixels.dtype == expected_format.dtype
    ):
        return image
    if volume_mode:
        image = _convert_volume_dtype(image, np.dtype(expected_format.dtype), task_result)
    pixels = image.pixels
    actual_format = PixelFormat(pixels.dtype.name, channel_count)
    if actual_format.is_compatible_with(expected_format):
        return image
    is_dtype_compatible = actual_format._replace(
        channel_count=expected_format.channel_count
    ).is_compatible_with(expected_format)
    if is_dtype_compatible and {channel_count, expected_format.channel_count} == {1, 3}:
        if channel_count == 1 or np.array_equal(pixels[..., 1:], pixels[..., :2], equal_nan=True):
            shape = (*pixels.shape[:-1], expected_format.channel_count)
            return image.map_arrays(lambda array: np.broadcast_to(array[..., :1], shape))
        task_result.traits |= InputTraits.COLOR_IN_GRAY_JOB
    raise UnreadableFileError(
        f"its pixel format is {actual_format}, but this job requires {expected_format}; "
        "convert it, or process it in a separate job"
    )


def widen_format(pixel_format: PixelFormat | None, traits: InputTraits) -> PixelFormat | None:
    """Return the format that can also represent the files with `traits`, if it must change."""
    if pixel_format and InputTraits.COLOR_IN_GRAY_JOB in traits:
        return pixel_format._replace(channel_count=3)
    if pixel_format and InputTraits.FLOAT_IN_INTEGER_JOB in traits:
        return pixel_format._replace(dtype="float64")
    return None


def is_widened_format(pixel_format: PixelFormat, volume_mode: Any) -> bool:
    """Return whether `pixel_format` can be a result of `widen_format`."""
    return pixel_format.channel_count == 3 or bool(volume_mode and pixel_format.dtype == "float64")


def _convert_volume_dtype(
    image: MaskedImage, dtype: np.dtype, task_result: TaskResult
) -> MaskedImage:
    """Convert to `dtype` if that is exact. Scans in one physical unit vary in their storage dtype.

    An 8-bit volume is not converted, because its values are probably on a display scale.
    """
    pixels = image.pixels
    if 1 in (pixels.itemsize, dtype.itemsize) or pixels.dtype.kind == dtype.kind == "f":
        return image
    with np.errstate(invalid="ignore", over="ignore"):
        converted_pixels = pixels.astype(dtype)
    if np.array_equal(converted_pixels, pixels):
        return image._replace(pixels=converted_pixels)
    if dtype.kind != "f":
        task_result.traits |= InputTraits.FLOAT_IN_INTEGER_JOB
    return image
