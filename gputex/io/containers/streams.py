"""Reads byte ranges of a plain file, or of the decompressed content of a Deflate stream."""

import zlib
from bisect import bisect
from operator import attrgetter
from typing import Any, BinaryIO, NamedTuple

GZIP_SIGNATURE = b"\x1f\x8b"
_GZIP_WINDOW_BITS, _RAW_WINDOW_BITS = 31, -15
_INPUT_BYTES, _MAX_OUTPUT_BYTES = 1 << 15, 1 << 20
_MAX_CHECKPOINT_COUNT = 128  # of about 50 kB each


class PlainStream:
    """The bytes of `file` from `start`."""

    error: str | None = None
    """Why a read returned fewer bytes than requested, unless the content simply ended."""

    def __init__(self, file: BinaryIO, start: int = 0) -> None:
        self._file, self._start = file, start

    def read_range(self, offset: int, byte_count: int) -> bytes:
        self._file.seek(self._start + offset)
        return self._file.read(byte_count)


class _Checkpoint(NamedTuple):
    output_offset: int
    input_offset: int
    decompressor: Any


class DeflateStream(PlainStream):
    """The content of a gzip file, or of the raw Deflate stream at `start`.

    Deflate has no random access, so a read resumes from the nearest copy of the decompressor.
    """

    def __init__(self, file: BinaryIO, start: int = 0, is_gzip: bool = False) -> None:
        super().__init__(file, start)
        self._is_gzip, self._checkpoint_spacing = is_gzip, _MAX_OUTPUT_BYTES
        decompressor = zlib.decompressobj(_GZIP_WINDOW_BITS if is_gzip else _RAW_WINDOW_BITS)
        self._checkpoints = [_Checkpoint(0, 0, decompressor)]
        self._restore_checkpoint(self._checkpoints[0])

    def read_range(self, offset: int, byte_count: int) -> bytes:
        index = bisect(self._checkpoints, offset, key=attrgetter("output_offset")) - 1
        checkpoint = self._checkpoints[index]
        if offset < self._buffer_offset or checkpoint.output_offset > self._buffer_end:
            self._restore_checkpoint(checkpoint)
        parts, end = [], offset + byte_count
        while True:
            if self._buffer_end > offset:
                start = max(0, offset - self._buffer_offset)
                parts.append(self._buffer[start : end - self._buffer_offset])
            if self._buffer_end >= end or not self._refill_buffer():
                return b"".join(parts)

    @property
    def _buffer_end(self) -> int:
        return self._buffer_offset + len(self._buffer)

    def _restore_checkpoint(self, checkpoint: _Checkpoint) -> None:
        self._buffer_offset, self._input_offset, decompressor = checkpoint
        self._decompressor, self._buffer, self.error = decompressor.copy(), b"", None

    def _add_checkpoint(self) -> None:
        checkpoint = _Checkpoint(self._buffer_end, self._input_offset, self._decompressor.copy())
        self._checkpoints.append(checkpoint)
        if len(self._checkpoints) > _MAX_CHECKPOINT_COUNT:
            del self._checkpoints[1::2]
            self._checkpoint_spacing *= 2

    def _refill_buffer(self) -> bool:
        """Decompress the next bytes. Return False at the end of the content, or after an error."""
        if self.error:
            return False
        content = super().read_range(self._input_offset, _INPUT_BYTES)
        if self._decompressor.eof:
            if not (self._is_gzip and content.startswith(GZIP_SIGNATURE)):
                return False
            self._decompressor = zlib.decompressobj(_GZIP_WINDOW_BITS)  # a concatenated stream
        if self._buffer_end >= self._checkpoints[-1].output_offset + self._checkpoint_spacing:
            self._add_checkpoint()
        decompressor = self._decompressor
        try:
            output = decompressor.decompress(content, _MAX_OUTPUT_BYTES)
        except zlib.error as error:
            self.error = f"the compressed data is corrupt ({error})"
            return False
        if not (content or output or decompressor.eof):
            self.error = "the compressed data is truncated"
            return False
        remainder = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
        self._input_offset += len(content) - len(remainder)
        self._buffer_offset, self._buffer = self._buffer_end, output
        return True
