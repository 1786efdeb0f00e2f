"""A read-only Zarr store at a URL. Unlike Zarr's own, it retries and hides credentials."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.storage import MemoryStore

from gputex.io.storage import Url, find_file_status, open_file, scan_directory


class RemoteZarrStore(MemoryStore):
    """Overrides the methods that Zarr calls to open and read arrays."""

    def __init__(self, url: Url) -> None:
        super().__init__(read_only=True)
        self._url = url

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        content = await asyncio.to_thread(self._read_range, key, byte_range)
        return None if content is None else prototype.buffer.from_bytes(content)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for child in await asyncio.to_thread(scan_directory, self._url.join_path(prefix)):
            yield child.name

    def _read_range(self, key: str, byte_range: Any) -> bytes | None:
        url = self._url.join_path(key)
        if not (status := find_file_status(url)) or status.is_directory:
            return None
        start, end = 0, status.size
        match byte_range:
            case RangeByteRequest():
                start, end = byte_range.start, byte_range.end
            case OffsetByteRequest():
                start = byte_range.offset
            case SuffixByteRequest():
                start = max(0, end - byte_range.suffix)
        with open_file(url) as file:
            file.seek(start)
            return file.read(end - start)
