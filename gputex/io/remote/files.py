"""A seekable binary file that reads a URL with range requests."""

import io
import os
from typing import Any

from gputex.errors import RemoteError
from gputex.io.remote.clients import request_range
from gputex.io.remote.urls import Url

_MIN_REQUEST_BYTES, _MAX_READ_AHEAD_BYTES = 1 << 20, 16 << 20


class RemoteFile(io.BufferedIOBase):
    """A read-only file whose read-ahead grows while the reads are sequential."""

    def __init__(self, url: Url, size: int) -> None:
        self._url, self._size, self._position = url, size, 0
        self._buffer, self._buffer_start = b"", 0
        self._sequence_start = 0  # the offset of the first of the current sequential reads
        self._error: RemoteError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = int(offset) + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"negative file position {position}")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        end = self._size if size is None or size < 0 else min(self._size, start + int(size))
        if end <= start:
            return b""
        content = self._read_buffer(start, end)
        if (missing_start := start + len(content)) < end:
            self._fill_buffer(missing_start, end)
            content += self._read_buffer(missing_start, end)
        self._position = end
        return content

    read1 = read

    def close(self) -> None:
        super().close()
        self._buffer = b""

    def __exit__(self, *_: Any) -> None:
        """Raise the error of any failed request, because a parser may have suppressed it."""
        self.close()
        if self._error:
            raise self._error from None

    def _read_buffer(self, start: int, end: int) -> bytes:
        offset = self._buffer_start
        return self._buffer[start - offset : end - offset] if start >= offset else b""

    def _fill_buffer(self, start: int, end: int) -> None:
        gap = start - self._buffer_start - len(self._buffer)
        if not 0 <= gap < _MIN_REQUEST_BYTES:
            self._sequence_start = start
        # The bytes beyond the end of a task are wasted, because another process reads the next one.
        read_ahead_bytes = (start - self._sequence_start) // 4
        byte_count = max(_MIN_REQUEST_BYTES, min(read_ahead_bytes, _MAX_READ_AHEAD_BYTES))
        end = min(self._size, max(end, start + byte_count))
        start = max(0, min(start, end - _MIN_REQUEST_BYTES))  # a footer is read backward
        try:
            self._buffer = request_range(self._url, start, end, self._size)
        except RemoteError as error:
            self._error = error
            raise
        self._buffer_start = 0 if len(self._buffer) == self._size else start
