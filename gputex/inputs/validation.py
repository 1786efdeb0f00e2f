"""Validation of `images`, `mask` and `channel_axis`. Nothing is inferred from pixel values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gputex.backends import is_on_device
from gputex.backends.base import Array
from gputex.errors import InputError
from gputex.execution.context import ExecutionContext, open_execution_context
from gputex.inputs.chunked_arrays import (
    ChunkedArrayView,
    LazyTiles,
    is_chunked_array,
    is_dask_array,
)
from gputex.inputs.tile_sources import ArrayTileSource, AxisLayout, ListTileSource, TileSource
from gputex.validation import validate_integer

MAX_PIXELS = 2**30  # in one plane of one tile
MAX_CHANNELS = 1024


@contextmanager
def open_tiles(
    images: Any, mask: Any = None, channel_axis: int | None = None
) -> Iterator[TileSource]:
    """Select and activate the backend for `images`, and yield them as a TileSource."""
    if isinstance(images, LazyTiles):
        images = images.create_chunked_array()
        channel_axis = -1 if images.ndim == 4 else None
    is_list = _is_list_of_images(images)
    first_item = next(iter(images)) if is_list else images
    with open_execution_context(first_item if is_on_device(first_item) else None) as context:
        if is_list:
            yield _create_list_source(context, list(images), mask, channel_axis)
        else:
            yield _validate_tile_area(
                _create_array_source(context, images, mask, channel_axis, is_single_image=False)
            )


@contextmanager
def open_image(
    image: Any, mask: Any = None, channel_axis: int | None = None
) -> Iterator[ArrayTileSource]:
    """Select and activate the backend for one `image` of any size, and yield it as a source."""
    with open_execution_context(image if is_on_device(image) else None) as context:
        yield create_image_source(context, image, mask, channel_axis)


def create_image_source(
    context: ExecutionContext, image: Any, mask: Any, channel_axis: int | None
) -> ArrayTileSource:
    return _create_array_source(context, image, mask, channel_axis, is_single_image=True)


def _is_list_of_images(images: Any) -> bool:
    """Return whether `images` is a list of images; a list of rows of scalars is one image."""
    if getattr(images, "dtype", None) == np.dtype(object) and images.ndim == 1:
        return len(images) > 0
    if not isinstance(images, Sequence) or isinstance(images, str) or not images:
        return False
    first_item = images[0]
    if isinstance(first_item, list | tuple):
        return bool(first_item) and np.ndim(first_item[0]) > 0
    return is_on_device(first_item) or np.ndim(first_item) > 1


def _create_list_source(
    context: ExecutionContext, images: list[Any], masks: Any, channel_axis: int | None
) -> ListTileSource:
    if masks is None or getattr(masks, "ndim", None) == 2:
        masks = [masks] * len(images)
    # Index by position, as for `images`; a pandas Series would index by label.
    masks = list(masks) if np.iterable(masks) else [masks]
    if len(masks) != len(images):
        raise InputError(
            f"There are {len(images)} images but {len(masks)} masks; pass one mask per image."
        )
    sources: list[ArrayTileSource] = []
    for index, (image, mask) in enumerate(zip(images, masks, strict=True)):
        try:
            source = _validate_tile_area(create_image_source(context, image, mask, channel_axis))
            sources.append(source.take(slice(None)))
        except InputError as error:
            raise InputError(f"Image {index}: {error}") from None
    if {source.pixel_format.channel_count for source in sources} == {1, 3}:
        layout = next(source.layout for source in sources if source.pixel_format.channel_count == 3)
        sources = [source.broadcast_to_rgb(layout) for source in sources]
    expected = (sources[0].pixel_format, sources[0].is_on_device)
    for index, source in enumerate(sources):
        if (source.pixel_format, source.is_on_device) != expected:
            raise InputError(
                f"Image {index} is {_describe_source(source)} "
                f"but image 0 is {_describe_source(sources[0])}. "
                "Convert them to the same dtype, channel count and device."
            )
    return ListTileSource(sources)


def _describe_source(source: ArrayTileSource) -> str:
    return f"{source.pixel_format} on the {'GPU' if source.is_on_device else 'host'}"


def _validate_tile_area(source: ArrayTileSource) -> ArrayTileSource:
    _, _, row_count, column_count = source.pixels.shape
    if row_count * column_count > MAX_PIXELS:
        raise InputError(
            f"The image size {row_count} x {column_count} exceeds {MAX_PIXELS:,} pixels; "
            "split the image into tiles."
        )
    return source


def _create_array_source(
    context: ExecutionContext,
    images: Any,
    mask: Any,
    channel_axis: int | None,
    is_single_image: bool,
) -> ArrayTileSource:
    if is_dask_array(images) and np.ma.isMaskedArray(images._meta):
        raise InputError(
            "images must not be a masked Dask array. "
            "Pass its data as images, and its valid pixels as mask=."
        )
    pixels = validate_numeric_array(context, "images", images)
    layout = AxisLayout(pixels.ndim, find_channel_axis(pixels.shape, channel_axis, is_single_image))
    pixels_4d = layout.to_4d(pixels)
    if not pixels_4d.size:
        raise InputError(f"images has shape {pixels.shape}, which contains no pixels.")
    if (channel_count := pixels_4d.shape[1]) > MAX_CHANNELS:
        raise InputError(
            f"{channel_count} channels exceed the maximum of {MAX_CHANNELS}; check channel_axis."
        )

    valid = None
    if mask is not None:
        if is_on_device(mask) and not is_on_device(pixels):
            raise InputError("mask is on a GPU but images is not; move both to the same device.")
        mask = validate_numeric_array(context, "mask", mask)
        mask = (
            mask.create_view(convert=_convert_to_bool)
            if isinstance(mask, ChunkedArrayView)
            else _convert_to_bool(mask)
        )
        valid = _align_mask(mask, pixels.shape, layout)
    if np.ma.is_masked(images):
        is_unmasked = layout.to_4d(~np.ma.getmaskarray(images))
        valid = is_unmasked if valid is None else is_unmasked & valid[:]
    return ArrayTileSource(context, pixels_4d, valid, layout)


def _convert_to_bool(mask: Array) -> Array:
    return mask if mask.dtype == np.bool_ else (mask > 0) | (mask < 0)  # NaN becomes False


def validate_numeric_array(
    context: ExecutionContext, name: str, values: Any, load_fully: bool = False
) -> Array:
    """Return `values` as an array; unless `load_fully`, a chunked array as a ChunkedArrayView."""
    if is_dask_array(values) and np.isnan(values.size):
        raise InputError(f"The size of {name} is unknown. Call its compute_chunk_sizes().")
    try:
        if is_chunked_array(values) and not load_fully:
            array: Array = ChunkedArrayView.from_array(values)
        else:
            array = (
                context.backend.wrap_device_array(values)
                if is_on_device(values)
                else np.asarray(values)
            )
    except ValueError:
        raise InputError(f"{name} must be an array, but its rows differ in length.") from None
    if array.dtype.kind not in "biuf":
        remedy = "Read the files first" if array.dtype.kind == "U" else "Convert it first"
        raise InputError(
            f"{name} must have an integer, float or bool dtype, got {array.dtype}. {remedy}."
        )
    return array


def find_channel_axis(
    shape: tuple[int, ...], channel_axis: int | None, is_single_image: bool
) -> int | None:
    rank = len(shape)
    if not 2 <= rank <= (3 if is_single_image else 4):
        expected_shapes = (
            "(H, W) or (H, W, C)" if is_single_image else "(n, H, W), (n, H, W, 3) or one (H, W)"
        )
        raise InputError(f"The image shape must be {expected_shapes}, got {shape}.")
    # A list may contain both grayscale and color images.
    if channel_axis is not None and not (is_single_image and rank == 2):
        axis = validate_integer("channel_axis", channel_axis, -rank, rank - 1) % rank
        if rank == 2 or axis not in (rank - 3, rank - 1):
            raise InputError(
                f"channel_axis={channel_axis} is invalid for shape {shape}. "
                "The channel axis must directly precede the row axis, or be the last axis."
            )
        return axis
    if rank == (3 if is_single_image else 4):
        if shape[-1] == 3:
            return rank - 1
        raise InputError(f"The channel axis of shape {shape} is ambiguous. Pass channel_axis.")
    _, width, last_axis_size = (1, *shape)[-3:]
    if rank == 3 and (
        (last_axis_size in (3, 4) and width > 4)
        or (last_axis_size <= 16 and last_axis_size < width / 4)
    ):
        raise InputError(
            f"The shape {shape} is probably one image with {last_axis_size} channels: "
            "pass channel_axis=-1. "
            "If it is a stack of narrow tiles, pass tiles[..., None] with channel_axis=-1."
        )
    return None


def _align_mask(mask: Array, shape: tuple[int, ...], layout: AxisLayout) -> Array:
    spatial_shape = tuple(size for axis, size in enumerate(shape) if axis != layout.channel_axis)
    single_channel_shape = tuple(
        1 if axis == layout.channel_axis else size for axis, size in enumerate(shape)
    )
    if mask.shape in (shape, single_channel_shape):
        return layout.to_4d(mask)
    if mask.shape in (spatial_shape, spatial_shape[-2:]):
        return AxisLayout(mask.ndim, None).to_4d(mask)
    raise InputError(
        f"mask has shape {mask.shape} but images has shape {shape}. "
        f"Pass a mask of shape {spatial_shape}."
    )
