"""The rows of an array of images as entries. Each row is passed on as raw pixels."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gputex.io.containers.array_stores import open_arrays
from gputex.io.containers.base import Container, RowReader, check_member_size, parse_row_index
from gputex.io.containers.caches import BLOCK_CACHE
from gputex.io.formats.base import DecodedFile, ReadOptions, WholeImageFormat, format_read_error
from gputex.io.image_metadata import NO_METADATA
from gputex.io.masked_image import MaskedImage
from gputex.io.rasters import UnreadableFileError

_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 2 << 20, 256 << 20
_MAX_CHUNK_BYTES = 2 << 30
_MAX_ROW_COUNT = 1 << 31


@dataclass(frozen=True)
class RawPixelFormat(WholeImageFormat):
    shape: tuple[int, ...]  # of one row
    dtype: np.dtype
    three_band_metadata = NO_METADATA

    def decode_content(self, content: bytes, options: ReadOptions) -> DecodedFile:
        pixels = np.frombuffer(content, self.dtype).reshape(self.shape)
        if pixels.ndim == 2:
            pixels = pixels[..., None]
        elif self._is_channels_first(options.channel_axis):
            pixels = pixels.transpose(1, 2, 0)
        return DecodedFile([MaskedImage(pixels, None)])

    def _is_channels_first(self, channel_axis: int | None) -> bool:
        if channel_axis in (1, -3, 3, -1):
            return channel_axis in (1, -3)
        is_first, is_last = self.shape[0] in (1, 3), self.shape[2] in (1, 3)
        if channel_axis is None and is_first != is_last:
            return is_first
        raise UnreadableFileError(
            f"the channel axis of images of shape {self.shape} is ambiguous; pass --channel-axis "
            "-1 if it is the last axis, or 1 if it precedes the row axis"
        )


@dataclass(frozen=True)
class _FailedBlock:
    reason: str
    nbytes = 1024


@dataclass(frozen=True, eq=False)
class ArrayReader(RowReader):
    image_format: RawPixelFormat  # see `identify_file`
    rows_per_chunk: int

    @classmethod
    def from_array(cls, container: Container, name: str, array: Any) -> "ArrayReader":
        """Raise `UnreadableFileError` if `array` exceeds a size limit."""
        row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
        check_member_size(row_bytes)
        chunk_shape = array.chunks or (1,)
        if math.prod(chunk_shape) * array.dtype.itemsize > _MAX_CHUNK_BYTES:
            raise UnreadableFileError(
                f"its chunks of shape {chunk_shape} exceed the limit of {_MAX_CHUNK_BYTES >> 30} "
                "GB; save it with smaller chunks"
            )
        if array.shape[0] > _MAX_ROW_COUNT:
            raise UnreadableFileError("it has more than 2^31 images; split it into shards")
        image_format = RawPixelFormat(tuple(array.shape[1:]), array.dtype.newbyteorder("="))
        return cls(
            container, name, image_format, min(chunk_shape[0], _MAX_BLOCK_BYTES // row_bytes)
        )

    @cached_property
    def _rows_per_block(self) -> int:
        row_bytes = math.prod(self.image_format.shape) * self.image_format.dtype.itemsize
        return self.rows_per_chunk * max(1, _MIN_BLOCK_BYTES // (row_bytes * self.rows_per_chunk))

    def read_entry(self, name: str) -> bytes:
        row_index = parse_row_index(name)
        # If a block has a corrupt chunk, its other chunks are still readable.
        for row_count in self._rows_per_block, self.rows_per_chunk:
            block = self._read_block(row_index - row_index % row_count, row_count)
            if not isinstance(block, _FailedBlock):
                return block[row_index % row_count].tobytes()
            reason = block.reason
        raise UnreadableFileError(reason)

    def _read_block(self, start: int, row_count: int) -> np.ndarray | _FailedBlock:
        key = self.container, self.dataset_name, start, row_count
        if (block := BLOCK_CACHE.get_block(key)) is None:
            # An open HDF5 file is locked, so none is retained.
            with open_arrays(self.container) as arrays:
                try:
                    values = arrays[self.dataset_name][start : start + row_count]
                    block = np.asarray(values, self.image_format.dtype)
                except Exception as error:
                    block = _FailedBlock(format_read_error(error))
            BLOCK_CACHE.add_block(key, block)
        return block
