"""A container file, and the entry readers that all container formats share."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from io import BytesIO
from itertools import groupby
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from gputex.errors import InputError
from gputex.io.containers.caches import discard_handles
from gputex.io.entries import EntryList, Fingerprint
from gputex.io.rasters import UnreadableFileError
from gputex.io.storage import Url, join_path, open_file, stat_files

MAX_MEMBER_BYTES = 256 << 20
ENTRIES_PER_RUN = 512
LABEL_NAMES = ("label", "labels", "cls", "class", "classes", "target", "targets")
_BUFFER_BYTES = 1 << 16


class NoImagesError(InputError):
    """A container has no images. In a directory of shards, it is skipped."""


class Container(NamedTuple):
    path: str
    digest: bytes
    """The state of the file when it was listed, and the selection of its images."""

    @classmethod
    def from_path(cls, path: str, selection: str | None = None) -> "Container":
        digest = blake2b(repr(selection).encode() + stat_files([path]), digest_size=8)
        for directory, subdirectories, names in os.walk(path):  # a Zarr store is a directory
            subdirectories.sort()
            digest.update(stat_files(os.path.join(directory, name) for name in sorted(names)))
        return cls(path, digest.digest())

    def open(self) -> BinaryIO:
        return open_file(self.path, _BUFFER_BYTES)


@dataclass(frozen=True, eq=False)
class ContainerReader:
    """The base class of an `EntryReader` for images in `container`."""

    container: Container
    has_sidecars = has_links = False

    def get_local_path(self, name: str) -> None:
        return None

    def open_entry(self, name: str) -> BinaryIO:
        try:
            return BytesIO(self.read_entry(name))
        except Exception:
            if isinstance(self.container.path, Url):
                discard_handles()  # a failed request leaves a parser in an invalid state
            raise

    def read_entry(self, name: str) -> bytes:
        raise NotImplementedError

    def get_fingerprint(self, names: Sequence[str]) -> Fingerprint:
        return Fingerprint(self.container.digest * len(names))

    def resolve_paths(self, base_directory: str) -> Self:
        path = join_path(base_directory, self.container.path)
        return replace(self, container=self.container._replace(path=path))


@dataclass(frozen=True, eq=False)
class FailedReader(ContainerReader):
    """The reader of one entry that represents a part of `container` that cannot be listed."""

    reason: str

    def read_entry(self, name: str) -> bytes:
        raise UnreadableFileError(self.reason)


@dataclass(frozen=True, eq=False)
class RowReader(ContainerReader):
    """The reader of a column or array. The entry of row 7 has the name ``path[7]``."""

    dataset_name: str

    def list_rows(self, path: str, row_count: int) -> Iterator[EntryList]:
        for start in range(0, row_count, ENTRIES_PER_RUN):
            row_indices = range(start, min(start + ENTRIES_PER_RUN, row_count))
            yield EntryList.from_names([f"{path}[{index}]" for index in row_indices], self)


def parse_row_index(name: str) -> int:
    return int(name[name.rindex("[") + 1 : -1])


class SourceColumns(NamedTuple):
    """The values of the output columns path and index for each entry."""

    paths: list[str]
    indices: np.ndarray | None  # -1 unless the entry is a row; None if no entry is a row

    def merge_indices(self, entry_indices: np.ndarray, page_indices: Any) -> np.ndarray:
        """Return the row index of each of `entry_indices`, or else its page index."""
        assert self.indices is not None
        row_indices = self.indices[entry_indices]
        return np.where(row_indices < 0, page_indices, row_indices)


def split_row_names(entries: EntryList) -> SourceColumns:
    if not any(
        issubclass(reader_type, RowReader) for reader_type in set(map(type, entries.readers))
    ):
        return SourceColumns(entries.names, None)
    paths, row_indices = [], []
    for name, reader in zip(entries.names, entries.readers, strict=True):
        path, _, index = (
            name.rpartition("[") if isinstance(reader, RowReader) else (name, "", "-1]")
        )
        paths.append(path)
        row_indices.append(int(index[:-1]))
    return SourceColumns(paths, np.array(row_indices))


def list_container_paths(entries: EntryList) -> Iterator[str]:
    """Yield the files that contain `entries`, which an output must not replace."""
    for reader, _ in groupby(entries.readers):
        if isinstance(reader, ContainerReader):
            yield reader.container.path


def check_member_size(byte_count: int) -> None:
    if byte_count > MAX_MEMBER_BYTES:
        raise UnreadableFileError(
            f"its size of {byte_count >> 20:,} MB exceeds the limit of {MAX_MEMBER_BYTES >> 20} MB "
            "for an image in a container; extract it"
        )


def format_cell(value: object) -> str:
    """Return a label or metadata `value` as text, or "" if it is missing."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace").strip()
    if isinstance(value, float) and (value != value or value.is_integer()):
        return "" if value != value else str(int(value))
    return "" if value is None else str(value).strip()
