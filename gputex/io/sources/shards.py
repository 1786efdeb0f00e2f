"""One container, or a directory of them, as an input source."""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

from gputex.errors import GputexError, InputError, emit_warning
from gputex.io.containers.base import Container, FailedReader, NoImagesError
from gputex.io.entries import EntryList
from gputex.io.formats.base import format_read_error
from gputex.io.sources.archive_source import ArchiveSource, label_by_directories
from gputex.io.sources.base import EntryRun, InputSource, NoLabelsError, SourceOptions
from gputex.io.sources.conventions import (
    ARCHIVE_SUFFIXES,
    find_companion_file,
    find_group_column,
    find_split_word,
    get_file_role,
    has_suffix,
    parse_split_name,
)

_MAX_DISPLAYED_PATHS = 8


class ShardSource:
    """The containers `paths`. If `directory` is set, their paths within it can name splits."""

    def __init__(self, paths: Sequence[str], options: SourceOptions, directory: str = "") -> None:
        self._paths, self._options, self._directory = paths, options, directory
        self._skipped_paths: list[str] = []

    def list_entries(self, needs_labels: bool) -> Iterator[EntryRun]:
        if needs_labels:
            yield from self._list_labeled_shards()
        else:
            for path in self._paths:
                yield from self._list_shard(path)
        if len(self._skipped_paths) == len(self._paths):
            raise InputError(
                f"The directory {self._directory} contains no images, and none of its containers "
                "has any. Pass one of them to see the cause."
            )
        if paths := [path for path in self._skipped_paths if not _is_companion_file(path)]:
            emit_warning(f"Skipped files that contain no images: {_format_paths(paths)}.")

    def _open_shard(self, path: str) -> InputSource:
        if self._directory and _is_companion_file(path):
            raise NoImagesError
        container = Container.from_path(path, self._options.dataset_name)
        if has_suffix(path, ARCHIVE_SUFFIXES):
            return ArchiveSource(container, self._options)
        if has_suffix(path, ".parquet"):
            from gputex.io.sources.parquet_source import ParquetSource

            return ParquetSource(container, self._options)
        from gputex.io.sources.array_source import ArraySource

        return ArraySource(container, self._options)

    @contextmanager
    def _skip_if_no_images(self, path: str) -> Iterator[None]:
        try:
            yield
        except NoImagesError:
            if not self._directory:
                raise
            self._skipped_paths.append(path)

    def _list_shard(self, path: str) -> Iterator[EntryRun]:
        """Yield the runs of `path`. If it is corrupt, yield one entry that cannot be read."""
        try:
            with self._skip_if_no_images(path):
                yield from self._open_shard(path).list_entries(needs_labels=False)
        except GputexError:
            raise
        except Exception as error:
            reader = FailedReader(Container.from_path(path), format_read_error(error))
            yield EntryRun(EntryList.from_names([path], reader))

    def _list_labeled_shards(self) -> Iterator[EntryRun]:
        runs_by_path: dict[str, list[EntryRun]] = {}
        for path in self._paths:
            try:
                with self._skip_if_no_images(path):
                    runs_by_path[path] = list(self._open_shard(path).list_entries(True))
            except GputexError:
                raise
            except Exception as error:
                raise InputError(f"Cannot read {path}: {format_read_error(error)}.") from None
        if not runs_by_path:
            return
        runs = [
            _apply_columns(run, split)
            for path, split in self._find_splits(list(runs_by_path)).items()
            for run in runs_by_path[path]
        ]
        if label := self._options.constant_label:
            runs = [run._replace(labels=[label] * len(run.entries)) for run in runs]
        elif not any(any(run.labels) for run in runs):
            name = self._directory or self._paths[0]
            is_archive = all(has_suffix(path, ARCHIVE_SUFFIXES) for path in runs_by_path)
            if not is_archive or self._options.labels:
                raise NoLabelsError(
                    f"{name} has no labels. Pass --labels with the name of the column, field or "
                    "array that contains them, or with the file of that array."
                )
            runs = label_by_directories(runs, name)
        yield from _drop_unlabeled_entries(runs)

    def _find_splits(self, paths: list[str]) -> dict[str, str]:
        """Return the split of each of `paths` that is to be read, or "" if there are no splits."""
        splits = {path: find_split_word(path[len(self._directory) :]) for path in paths}
        if len(set(splits.values()) - {""}) < 2:
            return dict.fromkeys(paths, "")
        if other_paths := [path for path in paths if not splits[path]]:
            emit_warning(f"Skipped shards that name no split: {_format_paths(other_paths)}.")
        return {path: split for path, split in splits.items() if split}


def _is_companion_file(path: str) -> bool:
    """Return whether `path` has the labels or masks of a PatchCamelyon file name_x.h5."""
    return get_file_role(path) in ("y", "mask") and bool(find_companion_file(path, "x"))


def _format_paths(paths: list[str]) -> str:
    return ", ".join(paths[:_MAX_DISPLAYED_PATHS] + ["..."] * (len(paths) > _MAX_DISPLAYED_PATHS))


def _apply_columns(run: EntryRun, shard_split: str) -> EntryRun:
    """Set the groups and splits of `run` from its metadata columns, and from its shard's split."""
    if not run.groups and (column := find_group_column(run.metadata)):
        run = run._replace(groups=run.metadata[column], group_origin=f"the column {column}")
    column_splits = [parse_split_name(cell) or "" for cell in run.metadata.get("split", ())]
    if shard_split and not run.splits:
        run = run._replace(splits=[shard_split] * len(run.entries))
    elif any(column_splits) and not run.splits:
        if "" in column_splits:
            index = column_splits.index("")
            raise InputError(
                f"{run.entries.names[index]} has the split {run.metadata['split'][index]!r}. Use "
                "train, valid or test, or rename the split column."
            )
        run = run._replace(splits=column_splits)
    return run._replace(labels=[unicodedata.normalize("NFC", label) for label in run.labels])


def _drop_unlabeled_entries(runs: list[EntryRun]) -> Iterator[EntryRun]:
    skipped_names: list[str] = []
    for run in runs:
        labels = run.labels or [""] * len(run.entries)
        skipped_names += compress(run.entries.names, (not label for label in labels))

        def select_items(column: Any, labels: Sequence[str] = labels) -> Any:
            return column and list(compress(column, labels))

        if any(labels):
            yield run._replace(
                entries=run.entries.select(select_items(range(len(labels)))),
                labels=select_items(labels),
                groups=select_items(run.groups),
                splits=select_items(run.splits),
                metadata={name: select_items(column) for name, column in run.metadata.items()},
            )
    if skipped_names:
        emit_warning(
            f"Skipped {len(skipped_names):,} images that have no label, such as {skipped_names[0]}."
        )
