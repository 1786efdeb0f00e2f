"""A directory tree of image files, or of containers, as an input source."""

import os
import re
from collections.abc import Iterator
from itertools import chain, islice
from operator import attrgetter, methodcaller

from gputex.errors import InputError, emit_warning
from gputex.io.entries import (
    SIDECAR_SUFFIXES,
    EntryList,
    LocalFileReader,
    UrlReader,
    escape_file_name,
)
from gputex.io.formats import LISTED_SUFFIXES
from gputex.io.sources.base import DEFAULT_SOURCE_OPTIONS, EntryRun, NoLabelsError, SourceOptions
from gputex.io.sources.conventions import REPORT_FILE_NAMES, find_splits, is_container
from gputex.io.storage import (
    DirectoryEntry,
    Url,
    find_file_status,
    get_relative_path,
    join_path,
    scan_directory,
)

_MAX_DISPLAYED_SUFFIXES = 8
# Sidecars, world files, file manager state, notes and text tables, none of which contains images.
_AUXILIARY_FILE_PATTERN = re.compile(
    r"(\.(msk|aux\.xml|ovr|prj|wld|rpb|(tf|tif|tiff|pg|png|jg|jpg|j2|bp|gf)w)"
    r"|\.(txt|md|rst|log|csv|tsv|json|toml|ya?ml)|^(readme|license|thumbs\.db|desktop\.ini))$",
    re.IGNORECASE,
)

type DirectoryEntries = list[DirectoryEntry]


class DirectorySource:
    """A directory tree with the levels [split/]class/[group/].

    Its containers are read only if it has no image file. Next to images, they may be models,
    earlier outputs, or the archive that the images came from.
    """

    def __init__(self, path: str, options: SourceOptions = DEFAULT_SOURCE_OPTIONS) -> None:
        self._path, self._options = path, options
        self._container_paths: list[str] = []
        self._skipped_count = 0
        self._skipped_paths_by_suffix: dict[str, str] = {}

    def list_entries(self, needs_labels: bool) -> Iterator[EntryRun]:
        runs = filter(None, self._walk_tree(self._path, ()))
        if (first_run := next(runs, None)) is None and self._container_paths:
            from gputex.io.sources.shards import ShardSource

            shards = ShardSource(self._container_paths, self._options, self._path)
            yield from shards.list_entries(needs_labels)
            return
        if first_run is None:
            raise self._create_no_images_error(self._path)
        self._options.check_unused(self._path)
        if needs_labels:
            self._skipped_count, self._skipped_paths_by_suffix = 0, {}
            yield from self._list_splits()
        else:
            yield from map(EntryRun, chain([first_run], runs))
        if self._skipped_count:
            emit_warning(self._describe_skipped_files())

    def _list_splits(self) -> Iterator[EntryRun]:
        directories = _list_subdirectories(self._path)
        splits = find_splits([directory.name for directory in directories])
        if not splits:
            yield self._list_classes(self._path)
            return
        has_labeled_split = False
        for directory in directories:
            if (split := splits.get(directory.name)) is None:
                emit_warning(f"Skipped {directory.path}: it is not a train, valid or test split.")
            elif split != "train" and not _list_subdirectories(directory.path):
                emit_warning(f"Skipped the split {directory.path}: it has no class subdirectories.")
            else:
                run, has_labeled_split = self._list_classes(directory.path), True
                yield run._replace(splits=[split] * len(run.entries))
        if not has_labeled_split:
            raise _create_no_classes_error(directories[0].path)
        for child in _scan_directory(self._path):
            if not child.is_dir():
                self._skip_file(child, self._path)

    def _list_classes(self, path: str) -> EntryRun:
        if not (class_directories := _list_subdirectories(path)):
            raise _create_no_classes_error(path)
        for child in _scan_directory(path):
            if not child.is_dir():
                self._skip_file(child, path)
        entries, labels, groups = EntryList(), list[str](), list[str]()
        for directory in class_directories:
            for run in self._list_images(directory.path):
                subdirectory = os.path.dirname(get_relative_path(directory.path, run.names[0]))
                entries.extend(run)
                labels += [escape_file_name(directory.name)] * len(run)
                groups += [subdirectory.partition(os.sep)[0]] * len(run)
        has_groups = len(set(groups) - {""}) > 1
        origin = "the subdirectories of each class"
        return EntryRun(entries, labels, groups if has_groups else None, group_origin=origin)

    def _list_images(self, directory: str) -> Iterator[EntryList]:
        """Yield the images below `directory`, sorted by name, in runs with a common parent."""
        runs = filter(None, self._walk_tree(directory, ()))
        if (first_run := next(runs, None)) is None:
            raise self._create_no_images_error(directory)
        yield first_run
        yield from runs

    def _create_no_images_error(self, directory: str) -> InputError:
        return InputError(
            f"The directory {directory} contains no images ({', '.join(LISTED_SUFFIXES)})."
            + (f" {self._describe_skipped_files()}" if self._skipped_count else "")
        )

    def _walk_tree(self, directory: str, ancestors: tuple[str, ...]) -> Iterator[EntryList]:
        real_path = os.path.realpath(directory)
        if real_path in ancestors:  # a symbolic link to an ancestor
            return
        children = _scan_directory(directory)
        is_image = [child.name.lower().endswith(LISTED_SUFFIXES) for child in children]
        reader = (UrlReader if isinstance(directory, Url) else LocalFileReader)(
            not all(is_image) and any(child.name.endswith(SIDECAR_SUFFIXES) for child in children),
            has_links=any(map(methodcaller("is_symlink"), children)),
        )
        paths: list[str] = []
        for child, has_image_suffix in zip(children, is_image, strict=True):
            if child.is_dir() and not child.name.lower().endswith(".zarr"):
                yield EntryList.from_names(paths, reader)
                paths = []
                yield from self._walk_tree(child.path, (*ancestors, real_path))
            elif has_image_suffix:
                paths.append(child.path)
            else:
                self._skip_file(child, directory)
        yield EntryList.from_names(paths, reader)

    def _skip_file(self, file: DirectoryEntry, directory: str) -> None:
        """Record `file` for the warning. An image is skipped only if it has no class: an error."""
        if file.name.lower().endswith(LISTED_SUFFIXES):
            raise InputError(
                f"{file.path} is not in a class subdirectory. Move it into a class subdirectory, "
                f"or out of {directory}."
            )
        if is_container(file.path):
            self._container_paths.append(file.path)
        if not _AUXILIARY_FILE_PATTERN.search(file.name):
            self._skipped_count += 1
            suffix = os.path.splitext(file.name)[1].lower()
            self._skipped_paths_by_suffix.setdefault(suffix, file.path)

    def _describe_skipped_files(self) -> str:
        paths = list(islice(self._skipped_paths_by_suffix.values(), _MAX_DISPLAYED_SUFFIXES))
        return (
            f"Skipped {self._skipped_count:,} file{'s' * (self._skipped_count > 1)} with a suffix "
            f"that is unsupported in a directory: {', '.join(paths)}"
            f"{', ...' if self._skipped_count > len(paths) else '.'} To read an image or a "
            "container with such a suffix, pass its path."
        )


def _create_no_classes_error(directory: str) -> InputError:
    return NoLabelsError(
        f"The directory {directory} contains no class subdirectories. Move the images of each "
        "class into a subdirectory with the class name, or pass a CSV manifest with the columns "
        "path and label."
    )


def _list_subdirectories(directory: str) -> DirectoryEntries:
    """Return the subdirectories of `directory`, except those that contain only a report."""
    return [
        child
        for child in _scan_directory(directory)
        if child.is_dir()
        and not child.name.lower().endswith(".zarr")
        and not _is_report_directory(child.path)
    ]


def _is_report_directory(directory: str) -> bool:
    """Return whether `directory` has a report, and no image or subdirectory besides it."""
    return _has_report(directory) and not any(
        child.is_dir() or child.name.lower().endswith(LISTED_SUFFIXES)
        for child in _scan_directory(directory)
    )


def _has_report(directory: str) -> bool:
    return all(find_file_status(join_path(directory, name)) for name in REPORT_FILE_NAMES[:2])


def _scan_directory(directory: str) -> DirectoryEntries:
    """Return the entries of `directory` sorted by name, without hidden files and reports."""
    visible_children = [
        child for child in scan_directory(directory) if not child.name.startswith((".", "__MACOSX"))
    ]
    if REPORT_FILE_NAMES[0] in map(attrgetter("name"), visible_children) and _has_report(directory):
        visible_children = [
            child for child in visible_children if child.name not in REPORT_FILE_NAMES
        ]
    return sorted(visible_children, key=attrgetter("name"))
