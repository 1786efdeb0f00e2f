"""Batches of decoded images: grouping, storage in shared memory, and merging."""

from collections.abc import Iterable, Iterator
from enum import Flag, auto
from typing import Any, NamedTuple

import numpy as np

from gputex.io.masked_image import MaskedImage
from gputex.io.shared_memory import RegionWriter, concatenate_adjacent, is_adjacent

BATCH_BYTES = 16 << 20


class InputTraits(Flag):
    """Properties of the input files that were detected during decoding."""

    NONE = 0
    GRAY = auto()
    COLOR = auto()
    STACK = auto()  # a file with multiple images
    COLOR_IN_GRAY_JOB = auto()
    FLOAT_IN_INTEGER_JOB = auto()  # a volume whose values the dtype of the job cannot represent
    RESAMPLED = auto()


class ImageBatch(NamedTuple):
    """Images with the same dtype and channel count."""

    pixels: Any  # (image, row, column, channel) array, or a list if the image sizes differ
    valid: Any  # None, or masks with the layout of `pixels`; a list may contain None
    file_indices: np.ndarray  # the file index of each image
    positions: dict[str, np.ndarray]  # within the file: index and, for tiles, row and col
    labels: Any = None  # the object labels, if the batch is a single image or volume
    is_tiled: bool = False  # whether the images are already split into tiles
    scale: tuple[float, float] = (1, 1)  # see Raster; tiling applies it to row and col


def group_into_batches(
    items: Iterable[ImageBatch | tuple[int, int, MaskedImage]], writer: RegionWriter
) -> Iterator[ImageBatch]:
    """Group consecutive (file index, page index, image) `items` into batches of BATCH_BYTES.

    The last image of a batch may exceed that size. Each image is appended to `writer` on arrival,
    so that a batch needs no further copy.
    """
    pending_images: list[tuple[int, int, np.ndarray, np.ndarray | None]] = []
    byte_count, previous_format = 0, None
    for item in items:
        image = None if isinstance(item, ImageBatch) else item[2].pixels
        pixel_format = None if image is None else (image.dtype, image.shape[2])
        if pending_images and (byte_count >= BATCH_BYTES or pixel_format != previous_format):
            yield _create_batch(pending_images, writer)
            pending_images, byte_count = [], 0
        if isinstance(item, ImageBatch):
            yield item
        else:
            file_index, page_index, (pixels, valid) = item
            pending_images.append((file_index, page_index, writer.append(pixels), valid))
            byte_count, previous_format = byte_count + pixels.nbytes, pixel_format
    if pending_images:
        yield _create_batch(pending_images, writer)


def _create_batch(pending_images: list[Any], writer: RegionWriter) -> ImageBatch:
    file_indices, page_indices, images, masks = zip(*pending_images, strict=True)
    has_masks = any(mask is not None for mask in masks)
    pixels: Any = list(images)
    valid: Any = list(masks) if has_masks else None
    if len({image.shape for image in images}) == 1:
        pixels = writer.stack(images)
        if has_masks:
            valid = np.array(
                [
                    MaskedImage(*image_and_mask).get_valid_mask()
                    for image_and_mask in zip(images, masks, strict=True)
                ]
            )
    return ImageBatch(pixels, valid, np.array(file_indices), {"index": np.array(page_indices)})


def count_bytes(value: Any) -> int:
    """Return the byte count of `value`: a batch's pixels, masks and labels, or nested arrays."""
    if isinstance(value, ImageBatch):
        value = [value.pixels, value.valid, value.labels]
    if isinstance(value, list):
        return sum(map(count_bytes, value))
    return 0 if value is None else value.nbytes


def store_batch(batch: ImageBatch, writer: RegionWriter) -> ImageBatch:
    """Return `batch` with its pixels, masks and labels copied to `writer`, if they fit."""

    def store_arrays(arrays: Any) -> Any:
        if isinstance(arrays, list):
            return list(map(store_arrays, arrays))
        return None if arrays is None else writer.append(arrays)

    return batch._replace(
        pixels=store_arrays(batch.pixels),
        valid=store_arrays(batch.valid),
        labels=store_arrays(batch.labels),
    )


def merge_adjacent_batches(batches: Iterable[ImageBatch]) -> list[ImageBatch]:
    """Merge consecutive batches whose pixels are contiguous in memory. No pixel is copied."""
    runs: list[list[ImageBatch]] = []
    for batch in batches:
        if runs and _can_merge(runs[-1][-1], batch):
            runs[-1].append(batch)
        else:
            runs.append([batch])
    return [run[0] if len(run) == 1 else _merge_batches(run) for run in runs]


def _can_merge(first: ImageBatch, second: ImageBatch) -> bool:
    return all(
        batch.is_tiled and batch.valid is None and not isinstance(batch.pixels, list)
        for batch in (first, second)
    ) and is_adjacent(first.pixels, second.pixels)


def _merge_batches(batches: list[ImageBatch]) -> ImageBatch:
    return ImageBatch(
        concatenate_adjacent([batch.pixels for batch in batches]),
        None,
        np.concatenate([batch.file_indices for batch in batches]),
        concatenate_columns([batch.positions for batch in batches]),
        is_tiled=True,
    )


def concatenate_columns(tables: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
