"""Writes a raster of any size from its blocks, in parallel, as a tiled TIFF or a .npy file."""

import errno
import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from io import BytesIO
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

import numpy as np
import tifffile

from gputex.errors import GputexError, InputError, emit_warning
from gputex.io.blocks import Block
from gputex.io.formats import gdal
from gputex.io.formats.npy import NPY_SUFFIX
from gputex.io.formats.sidecars import has_georeference_sidecar
from gputex.io.formats.tiff_metadata import GDAL_METADATA_TAG, GDAL_NODATA_TAG
from gputex.io.writers.atomic import create_atomic_path, list_stale_sidecars
from gputex.io.writers.georeference import add_georeference
from gputex.io.writers.parallel_file import ParallelFile, WriteTask, write_in_parallel

COMPRESSIONS = {
    "deflate": tifffile.COMPRESSION.ADOBE_DEFLATE,
    "zstd": tifffile.COMPRESSION.ZSTD,
    "none": tifffile.COMPRESSION.NONE,
}
_MAX_CLASSIC_TIFF_BYTES = 15 << 28  # 4 GiB minus a margin for tags and incompressible data
_DISK_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
_TASK_BYTES = 1 << 20  # amortizes the interpreter's cost per task
_PAGE_BYTES = 4096

type ValueConverter = Callable[[np.ndarray], np.ndarray]
"""Converts part of a block to the output dtype. Runs concurrently, once for each pixel."""


class RasterMetadata(NamedTuple):
    shape: tuple[int, int]
    dtype: np.dtype
    band_names: list[str]
    nodata: float
    tags: Mapping[str, str]
    tile_size: int
    georeference: gdal.Georeference | None
    step: int
    compression: str
    palette: np.ndarray | None = None  # (value_count, 3) uint8
    pixel_size: tuple[float, float] | None = None  # height and width, in meters


def check_raster_path(path: Path) -> None:
    if path.suffix.lower() not in (".tif", ".tiff", NPY_SUFFIX):
        raise InputError(f"The name of the output raster must end in .tif or .npy, got {path}.")


def write_raster(
    path: Path,
    metadata: RasterMetadata,
    blocks: Iterable[tuple[Block, np.ndarray]],
    thread_count: int,
    convert_values: ValueConverter = np.asarray,
) -> None:
    """Write `blocks` to `path` atomically. The bytes do not depend on `thread_count`.

    Each block has a (band_count, row_count, column_count) array, which is read while the next
    block is produced. Blocks consist of complete tiles, and cover them in row-major order.
    """
    is_npy = path.suffix.lower() == NPY_SUFFIX
    writer_class = _NpyWriter if is_npy else _TiffWriter
    try:
        with create_atomic_path(path) as temporary_path:
            writer = writer_class(temporary_path, metadata, convert_values)
            batches = (writer.create_tasks(block, values) for block, values in blocks)
            write_in_parallel(temporary_path, batches, thread_count)
            if isinstance(writer, _TiffWriter):
                writer.write_tile_index()
    except OSError as error:
        if error.errno not in _DISK_ERROR_CODES:
            raise
        size_mb = math.ceil(_compute_raster_bytes(metadata, metadata.shape) / 1e6)
        raise GputexError(
            f"Cannot write {path} ({size_mb:,} MB uncompressed): {error.strerror}. "
            "Free disk space, or set --output to a path on another disk."
        ) from error
    if is_npy:
        return
    for sidecar_path in list_stale_sidecars(path):
        sidecar_path.unlink(missing_ok=True)
    if not metadata.georeference and has_georeference_sidecar(str(path)):
        emit_warning(
            f"An existing world file would georeference {path} incorrectly. Delete that file."
        )


class _NpyWriter:
    """Creates the header, then writes each band's rows at their fixed offsets."""

    def __init__(
        self, path: Path, metadata: RasterMetadata, convert_values: ValueConverter
    ) -> None:
        self._metadata, self._convert_values = metadata, convert_values
        band_axis = () if metadata.palette is not None else (len(metadata.band_names),)
        shape = (*band_axis, *metadata.shape)
        with path.open("wb") as file:
            header = {"descr": metadata.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            self._data_offset = file.tell()

    def create_tasks(self, block: Block, values: np.ndarray) -> list[WriteTask]:
        column_count = block.shape[1]
        row_count = math.ceil(_TASK_BYTES / (column_count * values.itemsize))
        return [
            partial(self._write_strip, strip, values[:, *strip.get_slices(block)])
            for strip in block.split(row_count, column_count)
        ]

    def _write_strip(self, strip: Block, values: np.ndarray, file: ParallelFile) -> None:
        (height, width), values = self._metadata.shape, self._convert_values(values)
        if strip.shape[1] == width:  # the rows of a band are adjacent in the file
            values = values.reshape(len(values), 1, -1)
        file.write_segments(
            (
                self._data_offset + (row_index * width + strip.left) * values.itemsize,
                np.ascontiguousarray(row).data,
            )
            for band_index, band in enumerate(values)
            for row_index, row in enumerate(band, start=band_index * height + strip.top)
        )


class _TiffWriter:
    """Creates the header, then appends pixel-interleaved tiles in row-major order.

    A task encodes adjacent tiles, waits for the end offset of the preceding task, and publishes
    its end offset before it writes. Only that addition is sequential.
    """

    def __init__(
        self, path: Path, metadata: RasterMetadata, convert_values: ValueConverter
    ) -> None:
        self._path, self._metadata, self._convert_values = path, metadata, convert_values
        header = _create_empty_tiff(metadata)
        if metadata.georeference:
            header = add_georeference(header, metadata.georeference, metadata.step)
        path.write_bytes(header)
        # Page-aligned tiles do not modify pages that are already under writeback.
        self._data_offset = math.ceil(len(header) / _PAGE_BYTES) * _PAGE_BYTES
        self._byte_counts: list[int] = []
        self._end_offset: Future[int] = Future()
        self._end_offset.set_result(self._data_offset)

    def create_tasks(self, block: Block, values: np.ndarray) -> list[WriteTask]:
        tile_size = self._metadata.tile_size
        tiles_per_task = math.ceil(_TASK_BYTES / (tile_size**2 * len(values) * values.itemsize))
        tasks: list[WriteTask] = []
        for strip in block.split(tile_size, tiles_per_task * tile_size):
            start_offset, self._end_offset = self._end_offset, Future()
            strip_values = values[:, *strip.get_slices(block)]
            tasks.append(partial(self._write_strip, strip_values, start_offset, self._end_offset))
        return tasks

    def write_tile_index(self) -> None:
        offsets = list(accumulate(self._byte_counts[:-1], initial=self._data_offset))
        with tifffile.TiffFile(self._path, mode="r+") as file:
            tags = file.pages.first.tags
            tags["TileOffsets"].overwrite(offsets, dtype="Q" if file.is_bigtiff else "I")
            tags["TileByteCounts"].overwrite(self._byte_counts, dtype="I")

    def _write_strip(
        self,
        values: np.ndarray,
        start_offset: Future[int],
        end_offset: Future[int],
        file: ParallelFile,
    ) -> None:
        try:
            values, tile_size = self._convert_values(values), self._metadata.tile_size
            segments = [
                _encode_tile(values[..., left : left + tile_size], self._metadata)
                for left in range(0, values.shape[2], tile_size)
            ]
            byte_counts = [segment.nbytes for segment in segments]
            offsets = list(accumulate(byte_counts, initial=start_offset.result()))
            self._byte_counts.extend(byte_counts)
        except BaseException as error:
            end_offset.set_exception(error)  # unblocks the following task
            raise
        end_offset.set_result(offsets.pop())
        file.write_segments(zip(offsets, segments, strict=True))


def _encode_tile(values: np.ndarray, metadata: RasterMetadata) -> memoryview:
    """Interleave the bands of `values`, pad them with zeros to a complete tile, and compress it."""
    band_count, row_count, column_count = values.shape
    tile_size = metadata.tile_size
    allocate_array: Any = np.empty if row_count == column_count == tile_size else np.zeros
    tile = allocate_array((tile_size, tile_size, band_count), metadata.dtype)
    tile[:row_count, :column_count] = values.transpose(1, 2, 0)
    if _uses_float_predictor(metadata):
        tile = tifffile.TIFF.PREDICTORS[tifffile.PREDICTOR.FLOATINGPOINT](tile, axis=-2)
    if metadata.compression == "none":
        return tile.data
    compress_tile = tifffile.TIFF.COMPRESSORS[COMPRESSIONS[metadata.compression]]
    return memoryview(compress_tile(tile, level=1))


def _uses_float_predictor(metadata: RasterMetadata) -> bool:
    return metadata.compression != "none" and metadata.dtype.kind == "f"


def _compute_raster_bytes(metadata: RasterMetadata, shape: Iterable[int]) -> int:
    return math.prod(shape) * len(metadata.band_names) * metadata.dtype.itemsize


def _create_empty_tiff(metadata: RasterMetadata) -> bytes:
    """Return the header and the tags of a TIFF whose tiles all have a byte count of 0."""
    band_count, palette, pixel_size = (
        len(metadata.band_names),
        metadata.palette,
        metadata.pixel_size,
    )
    padded_shape = [side + -side % metadata.tile_size for side in metadata.shape]
    is_compressed = metadata.compression != "none"
    buffer = BytesIO()
    tifffile.imwrite(
        buffer,
        repeat(b""),
        shape=(*metadata.shape, band_count) if band_count > 1 else metadata.shape,
        dtype=metadata.dtype,
        photometric="minisblack" if palette is None else "palette",
        colormap=None if palette is None else palette.T * np.uint16(257),
        planarconfig="contig" if band_count > 1 else None,
        tile=(metadata.tile_size, metadata.tile_size),
        # tifffile rejects an empty uncompressed tile that has the shape of the image.
        compression=COMPRESSIONS[metadata.compression if is_compressed else "deflate"],
        predictor=_uses_float_predictor(metadata),
        bigtiff=_compute_raster_bytes(metadata, padded_shape) > _MAX_CLASSIC_TIFF_BYTES,
        extratags=[
            (GDAL_NODATA_TAG, "s", 0, f"{metadata.nodata:g}", True),
            (GDAL_METADATA_TAG, "s", 0, _format_gdal_metadata(metadata), True),
        ],
        resolution=pixel_size and (0.01 / pixel_size[1], 0.01 / pixel_size[0]),
        resolutionunit=pixel_size and "centimeter",
        metadata=None,
        software="gputex",
    )
    if not is_compressed:
        with tifffile.TiffFile(buffer, offset=0) as file:
            file.pages.first.tags["Compression"].overwrite(COMPRESSIONS["none"])
    return buffer.getvalue()


def _format_gdal_metadata(metadata: RasterMetadata) -> bytes:
    items = [(f'name="{name}"', text) for name, text in metadata.tags.items()]
    items += [
        (f'name="DESCRIPTION" sample="{band_index}" role="description"', name)
        for band_index, name in enumerate(metadata.band_names)
    ]
    # GDAL unescapes the text twice.
    elements = "".join(
        f"<Item {attributes}>{escape(escape(text))}</Item>" for attributes, text in items
    )
    return f"<GDALMetadata>{elements}</GDALMetadata>".encode(errors="backslashreplace")
