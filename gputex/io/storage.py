"""File operations on a local path or a `Url`. Local paths do not import fsspec.

`parse_path` converts the user's argument. The string value of its result is the display name,
without credentials; `str` and pickling preserve a `Url`, but `Path` and `os.path` do not.
A failed request raises `RemoteError`, which must stop the job rather than become an error row.
"""

import os
import stat
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import blake2b
from typing import BinaryIO, NamedTuple, cast
from urllib.parse import unquote

from gputex.errors import RemoteError
from gputex.io.remote import clients
from gputex.io.remote.files import RemoteFile
from gputex.io.remote.urls import FileStatus as FileStatus
from gputex.io.remote.urls import Url as Url
from gputex.io.remote.urls import is_url as is_url
from gputex.io.remote.urls import parse_path as parse_path

MAX_CONCURRENT_REQUESTS = 16  # per process


class RemoteDirectoryEntry(NamedTuple):
    """The counterpart of `os.DirEntry`."""

    name: str
    path: Url
    is_directory: bool

    def is_dir(self) -> bool:
        return self.is_directory

    def is_symlink(self) -> bool:
        return False


type DirectoryEntry = os.DirEntry[str] | RemoteDirectoryEntry


def open_file(path: str, buffering: int = -1) -> BinaryIO:
    """Open `path` as a seekable binary file. `buffering` applies to local files."""
    if isinstance(path, Url):
        return cast(BinaryIO, RemoteFile(path, stat_file(path).size))
    return open(path, "rb", buffering=buffering)


def find_file_status(path: str) -> FileStatus | None:
    """Return the status of `path`, or None if it does not exist. A `Url` caches its status."""
    if isinstance(path, Url):
        path.status = path.status or clients.request_status(path)
        return path.status
    return stat_file(path) if os.path.exists(path) else None


def find_sidecar(path: str, suffix: str) -> str | None:
    """Return `path` with `suffix` appended, or None if there is no such file."""
    if not isinstance(path, Url):
        return path + suffix if os.path.exists(path + suffix) else None
    sidecar = path.add_suffix(suffix)
    sidecar.status = clients.request_status(sidecar, is_optional=True)
    return sidecar if sidecar.status else None


def stat_file(path: str) -> FileStatus:
    """Return the status of `path`, which must exist."""
    if not isinstance(path, Url):
        status = os.stat(path)
        return FileStatus(status.st_size, str(status.st_mtime_ns), stat.S_ISDIR(status.st_mode))
    if remote_status := find_file_status(path):
        return remote_status
    raise RemoteError(f"Cannot read {path}: it does not exist. Check the URL.")


def stat_files(paths: Iterable[str]) -> bytes:
    """Pack the size and modification time or version of each of `paths`; -1 for a missing file."""
    values = array("q")
    for path in paths:
        if isinstance(path, Url):
            size, version, _ = stat_file(path)
            digest = blake2b(version.encode(), digest_size=8).digest()
            values.extend((size, int.from_bytes(digest, signed=True)))
            continue
        try:
            status = os.stat(path)
            values.extend((status.st_size, status.st_mtime_ns))
        except OSError:
            values.append(-1)
    return values.tobytes()


def scan_directory(directory: str) -> list[DirectoryEntry]:
    """Return the children of `directory` in arbitrary order."""
    if not isinstance(directory, Url):
        with os.scandir(directory) as local_children:
            return list(local_children)
    children: list[DirectoryEntry] = []
    for name, status in clients.request_listing(directory).items():
        url = directory.join_path(name)
        url.status = status
        children.append(RemoteDirectoryEntry(name, url, bool(status and status.is_directory)))
    return children


def join_path(directory: str, path: str) -> str:
    """Return `path` relative to `directory`, unless it is a URL. Either may be local."""
    if is_url(path):
        return path
    return (
        directory.join_path(path) if isinstance(directory, Url) else os.path.join(directory, path)
    )


def resolve_url(manifest: str, name: str) -> Url:
    """Return the URL of the file `name` in `manifest`. At least one of them must be a `Url`.

    A URL on the same server as `manifest` inherits its user information.
    """
    if not isinstance(name, Url):
        return cast(Url, manifest).get_parent().join_path(name)
    if isinstance(manifest, Url) and name.base.split("/")[:3] == manifest.base.split("/")[:3]:
        return Url(name, name.user_information or manifest.user_information, name.query)
    return name


def get_relative_path(directory: str, path: str) -> str:
    """Return `path`, which `scan_directory` found below `directory`, without that prefix."""
    relative_path = path[len(directory) + 1 :]
    if isinstance(path, Url):
        return (unquote(relative_path) if path.is_http else relative_path).replace("/", os.sep)
    return relative_path


def get_parent(path: str) -> str:
    return path.get_parent() if isinstance(path, Url) else os.path.dirname(path)


def get_file_name(path: str) -> str:
    """Return the last component of `path`, without the query and escapes of a URL."""
    if not isinstance(path, Url):
        return os.path.basename(path)
    name = path.base.rstrip("/").rpartition("/")[2]
    return unquote(name) if path.is_http else name


def map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield the results of `function`, which sends requests, for `items` in order."""
    executor, futures = ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS), deque[Future[Result]]()
    try:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > 2 * MAX_CONCURRENT_REQUESTS:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
