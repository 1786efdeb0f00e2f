"""Decode the files of a task into batches, in any process. Errors become `ReadFailure` records."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from operator import methodcaller
from typing import Any

import numpy as np

from gputex.arithmetic import divide_up
from gputex.inputs.tile_sources import PixelFormat
from gputex.io.blocks import Block
from gputex.io.entries import InputEntry
from gputex.io.formats import open_rasters
from gputex.io.formats.base import ReadOptions, WholeImageFormat, format_read_error
from gputex.io.formats.detection import IdentifiedFile, identify_file
from gputex.io.image_batch import (
    ImageBatch,
    InputTraits,
    count_bytes,
    group_into_batches,
    store_batch,
)
from gputex.io.image_metadata import NO_METADATA
from gputex.io.masked_image import MaskedImage
from gputex.io.raster_views import exclude_nodata
from gputex.io.rasters import (
    ArrayRaster,
    MaskedRaster,
    Raster,
    UnreadableFileError,
    check_decoded_size,
)
from gputex.io.shared_memory import RegionWriter
from gputex.jobs.reading.edge_tiles import count_covered_pixels, extend_shape, split_edge_blocks
from gputex.jobs.reading.page_cache import PageCache
from gputex.jobs.reading.pixel_formats import convert_pixel_format
from gputex.jobs.reading.scene_reader import (
    PixelConverter,
    open_mask,
    open_stack,
    read_objects,
)
from gputex.jobs.reading.tasks import ReadFailure, Task, TaskFingerprint, TaskResult
from gputex.jobs.reading.tiling import PageGroup, TilingOptions

_MAX_OVERFLOW_BYTES = 8 << 20  # task output allowed beyond its shared memory region


@dataclass(frozen=True)
class TaskReader:
    tiling: TilingOptions
    volume_mode: Any = False
    pixel_format: PixelFormat | None = None  # required of every file
    base_directory: str = ""  # for relative paths
    convert_pixels: PixelConverter | None = None  # applied before pixel_format is checked

    @cached_property
    def read_options(self) -> ReadOptions:
        return self.tiling.read_options

    def read_task(
        self,
        task: Task,
        process_batch: Callable[[ImageBatch], Iterable[Any]] = lambda batch: [batch],
    ) -> TaskResult:
        """Read `task` in this process, and collect the outputs of `process_batch`."""
        return self._read_task(task, process_batch, RegionWriter(), None, lambda: False)

    def read_into_shared_memory(
        self, task: Task, writer: RegionWriter, page_cache: PageCache
    ) -> TaskResult:
        """Read `task` into shared memory via `writer`; stop early if far over its size estimate."""
        is_untiled = task.is_sample or bool(task.label_entries)

        def write_batch(batch: ImageBatch) -> Iterable[ImageBatch]:
            return (
                [store_batch(batch, writer)]
                if is_untiled
                else self.tiling.write_tiles(batch, writer)
            )

        def should_stop() -> bool:
            return writer.overflow_bytes > _MAX_OVERFLOW_BYTES and not task.is_sample

        is_filtered = not is_untiled and (self.tiling.tile or self.tiling.skip_blank)
        image_writer = RegionWriter() if is_filtered else writer
        return self._read_task(task, write_batch, image_writer, page_cache, should_stop)

    def _read_task(
        self,
        task: Task,
        process_batch: Callable[[ImageBatch], Iterable[Any]],
        writer: RegionWriter,
        page_cache: PageCache | None,
        should_stop: Callable[[], bool],
    ) -> TaskResult:
        """Read `task`, stopping before the first file that must be read in partitions."""
        local_task = task._replace(
            entries=task.entries.resolve_names(self.base_directory),
            label_entries=task.label_entries.resolve_names(self.base_directory),
        )
        task_result = TaskResult(task, TaskFingerprint.from_task(local_task))
        items = self._read_files(task_result, local_task, page_cache, should_stop)
        for batch in group_into_batches(items, writer):
            task_result.byte_count += count_bytes(batch)
            task_result.outputs.extend(process_batch(batch))
        if task_result.task is not task:
            task_result.fingerprint = TaskFingerprint.from_task(
                local_task.select_files(slice(len(task_result.task.file_indices)))
            )
        return task_result

    def _read_files(
        self,
        task_result: TaskResult,
        task: Task,
        page_cache: PageCache | None,
        should_stop: Callable[[], bool],
    ) -> Iterator:
        for index, (file_index, entry) in enumerate(
            zip(task.file_indices, task.entries.prefetch_entries(), strict=True)
        ):
            if should_stop():
                task_result.task = task_result.task.select_files(slice(index))
                return
            file_reader = _FileReader(self, task_result, file_index, entry)
            try:
                if task.label_entries:
                    yield from file_reader.iter_objects(task.label_entries[index])
                else:
                    yield from file_reader.iter_images(page_cache)
            except Exception as error:
                page_index, block = (
                    (task.partition.page_indices[0], task.partition.block)
                    if task.partition
                    else (0, None)
                )
                file_reader.record_failure(error, page_index, block)
            if task_result.large_file_pages:
                task_result.task = task_result.task.select_files(slice(index))
                return


class _FileReader:
    """Reader of one file, which records failures and traits in `task_result`.

    It yields batches, or (file_index, page_index, image) tuples for complete images.
    """

    def __init__(
        self, task_reader: TaskReader, task_result: TaskResult, file_index: int, entry: InputEntry
    ) -> None:
        self._task_reader = task_reader
        self._task_result = task_result
        self._file_index = file_index
        self._entry = entry
        self._tiling, self._partition = task_reader.tiling, task_result.task.partition
        self._options = task_reader.read_options
        self._metadata = NO_METADATA  # of the current page
        self._scale: tuple[float, float] = (1, 1)  # likewise

    def record_failure(
        self, error: Exception, page_index: int, block: Block | None, is_tile_error: bool = False
    ) -> None:
        block = block and block.scale(self._scale)
        self._task_result.failures.append(
            ReadFailure(
                self._file_index, page_index, format_read_error(error), block, is_tile_error
            )
        )
        if isinstance(error, FileNotFoundError | PermissionError):
            self._task_result.unopened_files.add(self._file_index)

    def iter_objects(self, label_entry: InputEntry) -> Iterator[ImageBatch]:
        image, labels, self._metadata = read_objects(
            self._entry, label_entry, self._options, self._task_reader.volume_mode
        )
        yield ImageBatch(*self._convert_image(image), np.array([self._file_index]), {}, labels)

    def iter_images(self, page_cache: PageCache | None) -> Iterator:
        entry, tiling = self._entry, self._tiling
        image_format, content = identified_file = identify_file(entry)
        if isinstance(image_format, WholeImageFormat) and not (
            tiling.mask or tiling.cover_edges or entry.reader.has_sidecars
        ):
            # The result is that of `open_rasters`, whose overhead is significant for small tiles.
            images = image_format.decode_images(entry, content, self._options)
            for page_index, image in enumerate(images):
                if page_index:
                    self._task_result.traits |= InputTraits.STACK
                tiling.check_image_size(image.pixels.shape)
                if tiling.tile:
                    self._count_pixels(image.pixels.shape)
                if tiling.nodata is not None:
                    image = exclude_nodata(image, tiling.nodata)
                self._metadata = image_format.get_metadata(image)
                yield self._file_index, page_index, self._convert_image(image)
            return
        open_pages = partial(self._open_pages, identified_file)
        with ExitStack() as resources:
            if image_format.is_memory_mapped:
                stack = open_stack(entry, self._options, resources)
                # The mask needs only the shape of a page, so no pixel is read.
                page = ArrayRaster(MaskedImage(np.broadcast_to(True, stack.shape[1:]), None))
                yield from self._iter_stack(stack, self._apply_mask([page], resources)[0])
            elif page_cache and self._partition:
                pages = page_cache.get_pages(entry.name, open_pages)
                yield from self._iter_pages(pages, page_cache.release_page)
            else:
                pages = open_pages(resources)
                if not (
                    self._partition is None
                    and image_format.supports_block_reads
                    and self._needs_partitioning(_group_pages(pages, tiling))
                ):
                    yield from self._iter_pages(pages, methodcaller("clear_cache"))

    def _apply_mask(self, pages: Sequence[Raster], resources: ExitStack) -> Sequence[Raster]:
        if not self._tiling.mask:
            return pages
        entry = InputEntry(os.path.join(self._task_reader.base_directory, self._tiling.mask))
        mask = open_mask(entry, self._entry, pages[0], self._options.level, resources)
        return [MaskedRaster(page, mask) for page in pages]

    def _open_pages(
        self, identified_file: IdentifiedFile, resources: ExitStack
    ) -> Sequence[Raster]:
        pages = open_rasters(self._entry, self._options, resources, identified_file)
        return self._apply_mask(pages, resources)

    def _iter_stack(self, stack: np.ndarray, page: Raster) -> Iterator[ImageBatch]:
        self._task_result.traits |= InputTraits.STACK
        page_indices, shape = range(len(stack)), page.shape
        self._tiling.check_image_size(shape)
        pixel_bytes = stack.shape[3] * stack.itemsize
        page_group = PageGroup(
            page_indices, extend_shape(self._tiling, shape), pixel_bytes, is_mapped=True
        )
        if self._partition:
            page_indices = self._partition.page_indices
        elif self._needs_partitioning([page_group]):
            return
        for block in self._start_pages(shape, len(page_indices)):
            pixels = stack[(slice(page_indices.start, page_indices.stop), *block.get_slices())]
            valid = None
            if isinstance(page, MaskedRaster):
                valid = np.broadcast_to(page.read_selection(block)[..., None], pixels.shape)
            images = exclude_nodata(MaskedImage(pixels, valid), self._tiling.nodata)
            yield self._create_batch(images, page_indices, block)

    def _iter_pages(
        self, pages: Sequence[Raster], release_page: Callable[[Raster], None]
    ) -> Iterator:
        if len(pages) > 1:
            self._task_result.traits |= InputTraits.STACK
        for page_index in self._partition.page_indices if self._partition else range(len(pages)):
            page, block = pages[page_index], self._partition.block if self._partition else None
            self._metadata, self._scale = page.metadata, page.scale
            if page.scale != (1, 1):
                self._task_result.traits |= InputTraits.RESAMPLED
            try:
                self._tiling.check_image_size(page.shape)
                for page_block in self._start_pages(page.shape):
                    if not self._is_skipped(page, page_block):
                        yield from self._iter_block(page, page_index, page_block)
            except Exception as error:
                self.record_failure(error, page_index, block)
            release_page(page)

    def _start_pages(self, shape: tuple[int, int], page_count: int = 1) -> list[Block]:
        """Count the pixels of pages of `shape`, and return the blocks to read from each."""
        block = Block.from_shape(extend_shape(self._tiling, shape))
        if self._partition:
            block = self._partition.block
        if self._tiling.tile and not (block.top or block.left):
            self._count_pixels(shape, page_count)
        return split_edge_blocks(self._tiling, block, shape)

    def _count_pixels(self, shape: tuple[int, ...], page_count: int = 1) -> None:
        task_result = self._task_result
        task_result.pixel_count += page_count * shape[0] * shape[1]
        task_result.covered_pixel_count += page_count * count_covered_pixels(self._tiling, shape)

    def _is_skipped(self, page: Raster, block: Block) -> bool:
        """Return whether `skip_blank` would drop all tiles of `block` because of the mask."""
        return (
            self._tiling.skip_blank
            and not self._task_result.task.is_sample
            and isinstance(page, MaskedRaster)
            and not page.read_selection(block).any()
        )

    def _iter_block(self, page: Raster, page_index: int, block: Block) -> Iterator:
        is_full_image = block.shape == page.shape
        try:
            image = page.read_all() if is_full_image else page.read(block)
        except UnreadableFileError:
            raise
        except Exception as error:
            if self._tiling.tile is None:
                raise
            tile_blocks = self._tiling.list_tile_blocks(block)
            if len(tile_blocks) == 1:
                self.record_failure(error, page_index, tile_blocks[0], is_tile_error=True)
            else:  # retry per tile, so that only the corrupt tiles fail
                yield from (
                    item
                    for tile_block in tile_blocks
                    for item in self._iter_block(page, page_index, tile_block)
                )
            return
        if is_full_image and page.scale == (1, 1):
            yield self._file_index, page_index, self._convert_image(image)
        else:
            yield self._create_batch(
                image.map_arrays(lambda array: array[None]), [page_index], block
            )

    def _needs_partitioning(self, page_groups: list[PageGroup]) -> bool:
        if self._tiling.tile is None:
            check_decoded_size(
                max(math.prod(group.shape) * group.pixel_bytes for group in page_groups), "it"
            )
        if self._tiling.is_large(page_groups):
            self._task_result.large_file_pages = page_groups
        return self._task_result.large_file_pages is not None

    def _create_batch(
        self, stack: MaskedImage, page_indices: Sequence[int], block: Block
    ) -> ImageBatch:
        image_count, positions = len(page_indices), {"index": np.array(page_indices)}
        if block.top or block.left:
            positions |= {
                "row": np.full(image_count, block.top),
                "col": np.full(image_count, block.left),
            }
        return ImageBatch(
            *self._convert_image(stack),
            np.full(image_count, self._file_index),
            positions,
            scale=self._scale,
        )

    def _convert_image(self, image: MaskedImage) -> MaskedImage:
        self._task_result.file_metadata.setdefault(self._metadata, self._file_index)
        if convert_pixels := self._task_reader.convert_pixels:
            image = convert_pixels(image, self._metadata)
        return convert_pixel_format(
            image, self._task_reader.pixel_format, self._task_reader.volume_mode, self._task_result
        )


def _group_pages(pages: Sequence[Raster], tiling: TilingOptions) -> list[PageGroup]:
    page_groups, start = [], 0
    for (shape, byte_count), equal_pages in groupby((page.shape, page.nbytes) for page in pages):
        page_indices = range(start, start := start + len(list(equal_pages)))
        pixel_bytes = max(1, divide_up(byte_count, math.prod(shape)))
        page = pages[page_indices.start]
        page_groups.append(
            PageGroup(
                page_indices,
                extend_shape(tiling, shape),
                pixel_bytes,
                page.segment_shape,
                scale=page.scale,
            )
        )
    return page_groups
