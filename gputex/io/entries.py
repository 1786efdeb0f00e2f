"""The entries of a job's input: files, or members of a container."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import BinaryIO, NamedTuple, Protocol

from gputex.io.rasters import UnreadableFileError
from gputex.io.storage import Url, find_sidecar, join_path, map_concurrently, open_file, stat_file
from gputex.io.storage import stat_files as stat_files

MASK_SIDECAR_SUFFIX, METADATA_SIDECAR_SUFFIX = SIDECAR_SUFFIXES = ".msk", ".aux.xml"
_MAX_PREFETCHED_FILE_BYTES = 4 << 20


class Fingerprint(NamedTuple):
    """Bytes that change if an entry changes. Fingerprints of consecutive entries concatenate."""

    entries: bytes
    sidecars: bytes = b""


class EntryReader(Protocol):
    """Read access to entries of a source. It is pickled with each task, so it must be small."""

    @property
    def has_sidecars(self) -> bool:
        """Whether the entries may have sidecar files with masks or nodata values."""

    @property
    def has_links(self) -> bool:
        """Whether the entries may be symbolic links, or may refer to other files."""

    def get_local_path(self, name: str) -> str | None:
        """Return the path of the entry `name`, or None if it is a container member or a URL."""

    def open_entry(self, name: str) -> BinaryIO: ...

    def get_fingerprint(self, names: Sequence[str]) -> Fingerprint: ...

    def resolve_paths(self, base_directory: str) -> "EntryReader":
        """Return a reader for the same entry names after they are joined to `base_directory`."""


class LocalFileReader(NamedTuple):
    """The reader of entries whose names are local file paths."""

    has_sidecars: bool = True
    has_links: bool = True
    dependency_digest: bytes = b""
    """For a single entry: the state of the files that it refers to, when it was listed."""

    def get_local_path(self, name: str) -> str:
        return name

    def open_entry(self, name: str) -> BinaryIO:
        return open(name, "rb", buffering=0)

    def get_fingerprint(self, names: Sequence[str]) -> Fingerprint:
        candidates = (name + suffix for name in names for suffix in SIDECAR_SUFFIXES)
        sidecars = filter(os.path.exists, candidates) if self.has_sidecars else ()
        return Fingerprint(
            stat_files(names), stat_files(sidecars) + self.dependency_digest * len(names)
        )

    def resolve_paths(self, base_directory: str) -> "LocalFileReader":
        return self


class UrlReader(NamedTuple):
    """The reader of entries whose names are instances of `Url`."""

    has_sidecars: bool = False
    has_links: bool = False
    content: bytes | None = None  # for a single entry that has been prefetched

    @classmethod
    def from_url(cls, url: Url) -> "UrlReader":
        """Return the reader of a file that no listing contains. Only a TIFF may have sidecars."""
        return cls(url.base.lower().endswith((".tif", ".tiff")) and bool(_list_sidecars(url)))

    def get_local_path(self, name: str) -> None:
        return None

    def open_entry(self, name: str) -> BinaryIO:
        return open_file(name) if self.content is None else io.BytesIO(self.content)

    def get_fingerprint(self, names: Sequence[str]) -> Fingerprint:
        def stat_entry(name: str) -> Fingerprint:
            sidecars = _list_sidecars(name) if self.has_sidecars else ()
            return Fingerprint(stat_files([name]), stat_files(sidecars))

        return concatenate_fingerprints(list(map_concurrently(stat_entry, names)))

    def resolve_paths(self, base_directory: str) -> "UrlReader":
        return self


def _list_sidecars(path: str) -> list[str]:
    return list(filter(None, (find_sidecar(path, suffix) for suffix in SIDECAR_SUFFIXES)))


class InputEntry(NamedTuple):
    name: str
    reader: EntryReader = LocalFileReader()

    @property
    def local_path(self) -> str:
        """The file path, for libraries that read only from the file system."""
        if (path := self.reader.get_local_path(self.name)) is None:
            raise UnreadableFileError(
                "its format or mask sidecar cannot be read from a URL; download the file first"
                if isinstance(self.name, Url)
                else "the format cannot be read inside a container; extract the file first"
            )
        return path

    def open(self) -> BinaryIO:
        return self.reader.open_entry(self.name)

    def is_readable(self) -> bool:
        try:
            self.open().close()
        except OSError:
            return False
        return True


@dataclass
class EntryList:
    """A sequence of entries, stored by column because a job can have millions."""

    names: list[str] = field(default_factory=list)
    readers: list[EntryReader] = field(default_factory=list)

    @classmethod
    def from_names(cls, names: list[str], reader: EntryReader) -> "EntryList":
        return cls(names, [reader] * len(names))

    @classmethod
    def concatenate(cls, entry_lists: Iterable["EntryList"]) -> "EntryList":
        result = cls()
        for entries in entry_lists:
            result.extend(entries)
        return result

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> InputEntry:
        return InputEntry(self.names[index], self.readers[index])

    def __iter__(self) -> Iterator[InputEntry]:
        return map(InputEntry, self.names, self.readers)

    def prefetch_entries(self) -> Iterator[InputEntry]:
        """Iterate over the entries, and download the next small files at URLs concurrently."""
        has_urls = len(self) > 1 and UrlReader in map(type, self.readers)
        return map_concurrently(_prefetch_entry, self) if has_urls else iter(self)

    def extend(self, entries: "EntryList") -> None:
        self.names += entries.names
        self.readers += entries.readers

    def select(self, indices: slice | Sequence[int]) -> "EntryList":
        """Return the entries at `indices`. Selecting from an empty list returns an empty list."""
        if isinstance(indices, range):
            indices = slice(indices.start, indices.stop)
        if isinstance(indices, slice):
            return EntryList(self.names[indices], self.readers[indices])
        indices = indices if self.names else ()
        return EntryList([self.names[i] for i in indices], [self.readers[i] for i in indices])

    def resolve_names(self, base_directory: str) -> "EntryList":
        """Return the entries with relative names joined to `base_directory`, unless it is empty."""
        if not base_directory:
            return self
        return EntryList(
            [join_path(base_directory, name) for name in self.names],
            [reader.resolve_paths(base_directory) for reader in self.readers],
        )

    def get_fingerprint(self) -> Fingerprint:
        fingerprints, start = [], 0
        for reader, reader_group in groupby(self.readers):
            end = start + len(list(reader_group))
            fingerprints.append(reader.get_fingerprint(self.names[start:end]))
            start = end
        return concatenate_fingerprints(fingerprints)


def _prefetch_entry(entry: InputEntry) -> InputEntry:
    name, reader = entry
    if not isinstance(reader, UrlReader) or stat_file(name).size > _MAX_PREFETCHED_FILE_BYTES:
        return entry
    with entry.open() as file:
        return InputEntry(name, reader._replace(content=file.read()))


def concatenate_fingerprints(fingerprints: Sequence[Fingerprint]) -> Fingerprint:
    return Fingerprint(
        b"".join(fingerprint.entries for fingerprint in fingerprints),
        b"".join(fingerprint.sidecars for fingerprint in fingerprints),
    )


def escape_file_name(name: str) -> str:
    """Escape the bytes of `name` that are not UTF-8, which a table cannot store."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")
