"""Convert one scene to one raster in blocks. Reading, computing and writing run concurrently."""

import math
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gputex.config import get_config, resolve_thread_count
from gputex.domains.blocks import BlockOperation, create_patch_sampler, run_blocks
from gputex.inputs.tile_sources import TileSource
from gputex.inputs.validation import open_image
from gputex.io.blocks import Block
from gputex.io.formats.base import ReadOptions
from gputex.io.masked_image import MaskedImage
from gputex.io.resampling import find_nearest_indices
from gputex.io.writers.atomic import check_figure_path, check_output
from gputex.io.writers.rasters import (
    COMPRESSIONS,
    RasterMetadata,
    ValueConverter,
    check_raster_path,
    write_raster,
)
from gputex.jobs.plotting.previews import Thumbnail
from gputex.jobs.reading.dataset_reader import ProgressCallback
from gputex.jobs.reading.scene_reader import DEFAULT_READ_OPTIONS, SceneReader
from gputex.quantization.sampling import TileSampler
from gputex.validation import validate_choice

_MAX_TILE_SIZE, _TILE_SIZE_MULTIPLE = 256, 16  # TIFF requires a multiple of 16
_MAX_TILE_BYTES = 16 << 20
_MAX_BLOCK_BYTES = 128 << 20
_BLOCKS_IN_MEMORY = 8  # two blocks, and the working copies of the backend and the tile encoders
_MIN_BLOCK_COUNT = 8  # the first read and the last write overlap with nothing


@dataclass(frozen=True)
class SceneJob:
    scene: Path
    output: Path
    mask: Path | None = None
    preview: Path | None = None
    read_options: ReadOptions = DEFAULT_READ_OPTIONS
    overwrite: bool = False
    progress: ProgressCallback | None = None
    compression: str | None = None  # None: "none" for feature maps, "deflate" for class rasters

    def check_outputs(self, *inputs: Any) -> None:
        sources = [path for path in (self.scene, self.mask, *inputs) if path]
        validate_choice("--compression", self.compression, (*COMPRESSIONS, None))
        check_raster_path(self.output)
        check_output(self.output, self.overwrite, sources)
        if self.preview:
            check_figure_path(self.preview, self.overwrite, sources)


def create_file_sampler(scene: SceneReader) -> TileSampler:
    def read_patch(block: Block) -> TileSource:
        with open_image(*scene.read(block), -1) as patch:
            return patch

    return create_patch_sampler(scene.shape, read_patch)


def run_scene_job(
    job: SceneJob,
    scene: SceneReader,
    operation: BlockOperation,
    convert_values: ValueConverter = np.asarray,
    **metadata_fields: Any,
) -> tuple[Thumbnail, Thumbnail]:
    """Write `convert_values` of the result of `operation` to `job.output`.

    The calling thread computes a block while one thread reads the next and a thread pool writes
    the previous one. Return thumbnails of the scene and the result, empty without `job.preview`.

    The result for a resampled scene is written on the grid of its file, by nearest neighbor.
    """
    config = get_config()
    tile_size = _choose_tile_size(operation)
    block_bytes = min(_MAX_BLOCK_BYTES, (config["memory_mb"] << 20) // _BLOCKS_IN_MEMORY)
    input_pixel_bytes = scene.raster.nbytes / math.prod(scene.shape)
    output_shape = scene.raster.input_shape or operation.shape
    factors = [1 / scale for scale in scene.raster.scale]
    pixel_bytes = input_pixel_bytes * operation.output_stride**2 + 4 * operation.band_count
    max_pixel_count = int(block_bytes / (pixel_bytes * max(1, math.prod(factors))))
    blocks = _split_output(output_shape, tile_size, max_pixel_count)
    # At a large step, the input of a single output tile can exceed block_bytes.
    part_size = max(1, math.isqrt(max_pixel_count))
    parts_by_block = {
        block: block.split(part_size, part_size) if part_size < tile_size else [block]
        for block in blocks
    }
    scene_thumbnail, result_thumbnail = Thumbnail(scene.shape), Thumbnail(operation.shape)

    def locate_part(output_part: Block) -> tuple[Block, np.ndarray, np.ndarray]:
        return find_nearest_indices(output_part, factors, operation.shape)

    def compute_part(output_part: Block, image: MaskedImage) -> np.ndarray:
        part, rows, columns = locate_part(output_part)
        with open_image(image.pixels, image.valid, -1) as pixels:
            values = run_blocks(operation, pixels, part)
        if job.preview:
            scene_thumbnail.add_image(operation.get_input_block(part), image)
            result_thumbnail.add_block(part, values)
        return (
            values.take(columns, axis=2).take(rows, axis=1) if scene.raster.input_shape else values
        )

    def compute_blocks(images: Iterator[MaskedImage]) -> Iterator[tuple[Block, np.ndarray]]:
        pixel_count = 0
        for block, parts in parts_by_block.items():
            if len(parts) == 1:
                values = compute_part(block, next(images))
            else:
                values = np.empty((operation.band_count, *block.shape), operation.dtype)
                for part in parts:
                    values[:, *part.get_slices(block)] = compute_part(part, next(images))
            yield block, values
            pixel_count += math.prod(block.shape)
            if job.progress:
                job.progress(pixel_count / math.prod(output_shape), pixel_count)

    metadata = RasterMetadata(
        output_shape,
        tile_size=tile_size,
        georeference=scene.georeference,
        step=operation.output_stride,
        compression=job.compression or ("none" if operation.dtype.kind == "f" else "deflate"),
        pixel_size=_get_output_pixel_size(scene, operation.output_stride),
        **metadata_fields,
    )
    inputs = (
        scene.read(operation.get_input_block(locate_part(part)[0]))
        for parts in parts_by_block.values()
        for part in parts
    )
    writer_count = resolve_thread_count(config["threads"])
    with closing(_prefetch_items(inputs)) as images:
        write_raster(job.output, metadata, compute_blocks(images), writer_count, convert_values)
    return scene_thumbnail, result_thumbnail


def _get_output_pixel_size(scene: SceneReader, step: int) -> tuple[float, float] | None:
    """Return the size for the resolution tags. A georeference contains the pixel size itself."""
    if scene.georeference or not (size := scene.metadata.pixel_size):
        return None
    return size[0] * step / scene.raster.scale[0], size[1] * step / scene.raster.scale[1]


def _choose_tile_size(operation: BlockOperation) -> int:
    """Return the output tile size. It ignores the configuration, so the file is reproducible."""
    max_size = math.isqrt(_MAX_TILE_BYTES // (operation.band_count * operation.dtype.itemsize))
    size = min(_MAX_TILE_SIZE // operation.output_stride, max_size)
    return max(1, size // _TILE_SIZE_MULTIPLE) * _TILE_SIZE_MULTIPLE


def _split_output(shape: tuple[int, int], tile_size: int, max_pixel_count: int) -> list[Block]:
    """Split `shape` into complete rows of tiles or parts of one row, to keep row-major order."""
    tiles_per_block = max(1, max_pixel_count // tile_size**2)
    tile_row_count, tiles_per_row = (math.ceil(side / tile_size) for side in shape)
    height = max(1, min(tiles_per_block // tiles_per_row, tile_row_count // _MIN_BLOCK_COUNT))
    width = min(tiles_per_block, tiles_per_row)
    return Block.from_shape(shape).split(height * tile_size, width * tile_size)


def _prefetch_items[Item](items: Iterator[Item]) -> Generator[Item]:
    """Yield `items`, while a background thread produces the next one."""
    context = copy_context()

    def fetch_item() -> Item | None:
        return context.run(lambda: next(items, None))

    with ThreadPoolExecutor(1, "gputex-read") as pool:
        future = pool.submit(fetch_item)
        while (item := future.result()) is not None:
            future = pool.submit(fetch_item)
            yield item
