"""Input sources: the types of path that a command accepts as INPUT or DATA."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path

from gputex.errors import InputError
from gputex.io.containers.base import ContainerReader
from gputex.io.entries import EntryList
from gputex.io.formats import ALL_SUFFIXES
from gputex.io.sources.base import DEFAULT_SOURCE_OPTIONS, InputSource, SourceOptions
from gputex.io.sources.conventions import find_path_splits, has_suffix, is_container
from gputex.io.sources.directory import DirectorySource
from gputex.io.sources.image_file import ImageFileSource
from gputex.io.sources.labeled_files import LabeledFiles
from gputex.io.sources.manifest import ManifestSource
from gputex.io.sources.spilled_entries import SpilledEntryList
from gputex.io.storage import find_file_status, parse_path

SOURCES_BY_SUFFIX: dict[tuple[str, ...], Callable[[str], InputSource]] = {
    ALL_SUFFIXES: ImageFileSource,
}


def open_source(
    path: str | Path,
    create_default: Callable[[str], InputSource],
    options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
) -> InputSource:
    """Return the source for `path`. A file with an unknown suffix uses `create_default`."""
    path = parse_path(path)
    if not (status := find_file_status(path)):
        raise InputError(f"The file or directory {path} does not exist. Check the path.")
    if is_container(path) and not (create_default is ManifestSource and _is_table(path)):
        from gputex.io.sources.shards import ShardSource

        return ShardSource([path], options)
    if status.is_directory:
        return DirectorySource(path, options)
    options.check_unused(path)
    for suffixes, create_source in SOURCES_BY_SUFFIX.items():
        if path.lower().endswith(suffixes):
            return create_source(path)
    return create_default(path)


def _is_table(path: str) -> bool:
    """Return whether `path` is a Parquet file without images, which can be a manifest."""
    if not has_suffix(path, ".parquet"):
        return False
    from gputex.io.sources.parquet_source import has_image_column

    return not has_image_column(path)


def is_scene(path: str | Path) -> bool:
    """Return whether `path` can be a single image, as opposed to a directory or a container."""
    status = find_file_status(path := parse_path(path))
    return not ((status and status.is_directory) or is_container(path))


class FileListing:
    """A lazy listing of the entries of `inputs`. `entries` contains those listed so far."""

    def __init__(
        self,
        inputs: Sequence[str | Path] = (),
        entries: EntryList | None = None,
        options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    ) -> None:
        self.entries = EntryList() if entries is None else entries
        self.is_complete = False
        sources = [open_source(path, ImageFileSource, options) for path in inputs]
        self._runs = chain.from_iterable(source.list_entries(False) for source in sources)

    def list_until(self, entry_count: float = math.inf) -> EntryList:
        """Extend `entries` to at least `entry_count` entries, or to the end, and return it."""
        while len(self.entries) < entry_count and not self.is_complete:
            if (run := next(self._runs, None)) is None:
                self.is_complete = True
            else:
                if not self.entries and isinstance(run.entries.readers[0], ContainerReader):
                    self.entries = SpilledEntryList()
                self.entries.extend(run.entries)
        return self.entries


def list_files(inputs: Sequence[str | Path]) -> list[str]:
    return list(FileListing(inputs).list_until().names)


def list_labeled_files(
    data_path: str | Path, options: SourceOptions = DEFAULT_SOURCE_OPTIONS
) -> LabeledFiles:
    source = open_source(data_path, ManifestSource, options)
    return LabeledFiles.from_runs(list(source.list_entries(needs_labels=True)))


def list_unlabeled_files(data_path: str | Path, options: SourceOptions, label: str) -> LabeledFiles:
    """Return all images of `data_path` with their splits and metadata, and the same `label`."""
    listing = FileListing([data_path], options=options)
    if isinstance(listing.list_until(1), SpilledEntryList):  # the entries are in containers
        files = list_labeled_files(data_path, options._replace(constant_label=label))
    else:
        entries = listing.list_until()
        files = LabeledFiles(entries, [label] * len(entries))
    return files._replace(splits=files.splits or find_path_splits(files.paths))
