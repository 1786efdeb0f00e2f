"""Open files and decoded blocks, which consecutive entries of a container share."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, BinaryIO

from gputex.io.storage import Url

_MAX_HANDLES_PER_THREAD = 4
_MAX_BLOCK_BYTES, _MIN_BLOCK_COUNT = 64 << 20, 2


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.handles: OrderedDict[Hashable, Any] = OrderedDict()


_thread_state = _ThreadState()


def get_handle[Handle](
    container: Any, create_handle: Callable[..., Handle], *arguments: Hashable
) -> Handle:
    """Return this thread's ``create_handle(file, *arguments)``, which owns the file."""
    path = container.path
    # A Dask worker outlives a job, which may resume with new credentials.
    credentials = (path.user_information, path.query) if isinstance(path, Url) else None
    handles, key = _thread_state.handles, (container, credentials, create_handle, arguments)
    if (handle := handles.get(key)) is None:
        file: BinaryIO = container.open()
        try:
            handle = handles[key] = create_handle(file, *arguments)
        except BaseException:
            file.close()
            raise
        weakref.finalize(handle, file.close)
        if len(handles) > _MAX_HANDLES_PER_THREAD:
            handles.popitem(last=False)
    return handle


def discard_handles() -> None:
    _thread_state.handles.clear()


class _BlockCache:
    """A thread-safe LRU cache of immutable values that have `nbytes`."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock, self._byte_count = threading.Lock(), 0

    def get_block(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._blocks:
                return None
            self._blocks.move_to_end(key)
            return self._blocks[key][0]

    def add_block(self, key: Hashable, block: Any) -> None:
        with self._lock:
            if key not in self._blocks:
                self._blocks[key] = block, block.nbytes
                self._byte_count += block.nbytes
            while self._byte_count > _MAX_BLOCK_BYTES and len(self._blocks) > _MIN_BLOCK_COUNT:
                self._byte_count -= self._blocks.popitem(last=False)[1][1]


BLOCK_CACHE = _BlockCache()
