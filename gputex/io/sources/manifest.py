"""A manifest with the columns path and label, which may be a corrected output of `classify`."""

import os
import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from itertools import count

from gputex.errors import InputError, emit_warning
from gputex.io.entries import (
    SIDECAR_SUFFIXES,
    EntryList,
    EntryReader,
    InputEntry,
    LocalFileReader,
    UrlReader,
)
from gputex.io.sources.base import EntryRun
from gputex.io.sources.conventions import (
    find_group_column,
    has_suffix,
    is_container,
    parse_split_name,
)
from gputex.io.sources.manifest_members import find_container_prefix, select_members
from gputex.io.sources.manifest_table import ManifestTable, read_manifest_table
from gputex.io.storage import Url, find_file_status, map_concurrently, resolve_url

_POSITION_NAMES = ("index", "row", "col")
_POSITION_PATTERN = re.compile(r"([0-9]{1,12})([.,]0{1,2})?")  # pandas may write 32 as 32.0
_ESCAPED_BYTE_PATTERN = re.compile(r"\\x([89a-f][0-9a-f])")  # see escape_file_name
_ZERO_FRACTION_PATTERN = re.compile(r"(?<=[0-9])[.,]0{1,2}$")
_UNLABELED_NUMBERS = ("-1", "-1.0")


class ManifestSource:
    """A table with a row for each labeled file, page or tile. All cells are read as text."""

    def __init__(self, path: str) -> None:
        self._path = path

    def list_entries(self, needs_labels: bool) -> Iterator[EntryRun]:
        table = read_manifest_table(self._path)
        if not table.line_numbers:
            raise InputError(f"{self._path} lists no files under its header.")
        if "label" not in table.columns:
            yield _list_annotated_scenes(table)
            return
        is_classify_output = "confidence" in table.columns or "novelty" in table.columns
        if is_classify_output:
            table = _drop_unlabeled_rows(table)
        _check_cells(table, "path", "label")
        group_column = find_group_column(table.columns)
        entries, indexed_rows = _create_member_entries(table, is_classify_output)
        positions = _parse_positions(table, is_classify_output)
        if "index" in positions:
            for row_index in indexed_rows:
                positions["index"][row_index] = 0  # the entry is that image
        labels = _normalize_labels(table)
        if not positions:
            _check_label_conflicts(table, labels)
        yield EntryRun(
            entries,
            labels,
            table.columns[group_column] if group_column else None,
            _parse_splits(table),
            table.columns,
            {} if len(indexed_rows) == len(entries) and "row" not in positions else positions,
            f"the manifest's {group_column} column",
        )


def _create_member_entries(
    table: ManifestTable, is_classify_output: bool
) -> tuple[EntryList, list[int]]:
    """Return an entry for each row, and the rows whose index selects an image of a container."""
    names, base_directory = table.columns["path"], os.path.dirname(table.path)

    @cache
    def is_existing_container(prefix: str) -> bool:  # a directory may also be named a.zip
        if isinstance(table.path, Url) or isinstance(prefix, Url):
            status = find_file_status(resolve_url(table.path, prefix))
            return bool(status and (not status.is_directory or has_suffix(prefix, ".zarr")))
        paths = os.path.join(base_directory, prefix), prefix
        return any(os.path.exists(path) and is_container(path) for path in paths)

    prefixes = [
        prefix if (prefix := find_container_prefix(name)) and is_existing_container(prefix) else ""
        for name in names
    ]
    if not any(prefixes):
        return _create_entries(table, is_classify_output), []
    paths = [prefix or name for prefix, name in zip(prefixes, names, strict=True)]
    file_table = table._replace(columns=table.columns | {"path": paths})
    suffixes = [name[len(path) :] for name, path in zip(names, paths, strict=True)]
    return select_members(table, _create_entries(file_table, is_classify_output), suffixes)


def _list_annotated_scenes(table: ManifestTable) -> EntryRun:
    """Return the scenes, with the paths of their annotations as the labels."""
    _check_cells(table, "path", "annotations")
    annotation_table = table._replace(columns={"path": table.columns["annotations"]})
    group_column = find_group_column(table.columns) or "path"
    return EntryRun(
        _create_entries(table, False),
        _resolve_paths(annotation_table, False),
        table.columns[group_column],
        _parse_splits(table),
        table.columns,
        group_origin=f"the manifest's {group_column} column",
        has_annotations=True,
    )


def _create_entries(table: ManifestTable, is_classify_output: bool) -> EntryList:
    is_remote = [
        isinstance(table.path, Url) or isinstance(name, Url) for name in table.columns["path"]
    ]
    if not any(is_remote):
        return _create_local_entries(table, is_classify_output)
    local_table = table.select_rows([index for index, flag in enumerate(is_remote) if not flag])
    url_table = table.select_rows([index for index, flag in enumerate(is_remote) if flag])
    entries = _create_url_entries(url_table)
    if local_table.line_numbers:
        entries.extend(_create_local_entries(local_table, is_classify_output))
    url_indices, local_indices = count(), count(len(url_table.line_numbers))
    return entries.select([next(url_indices if flag else local_indices) for flag in is_remote])


def _create_local_entries(table: ManifestTable, is_classify_output: bool) -> EntryList:
    paths, create_reader = _resolve_paths(table, is_classify_output), cache(_create_reader)
    return EntryList(paths, [create_reader(path[: path.rfind(os.sep) + 1]) for path in paths])


def _create_url_entries(table: ManifestTable) -> EntryList:
    """Check the files of `table` concurrently, each once."""

    def create_entry(row_index: int) -> InputEntry:
        url = resolve_url(table.path, names[row_index])
        status = find_file_status(url)
        if not status or (status.is_directory and not has_suffix(url, ".zarr")):
            raise InputError(
                f"{table.format_location(row_index)}: the file {url} does not exist. Paths are "
                "relative to the directory of the manifest."
            )
        return InputEntry(url, UrlReader.from_url(url))

    names = table.columns["path"]
    # Equal names may have different queries, which select different files.
    keys = [(name, name.query if isinstance(name, Url) else "") for name in names]
    row_indices = {key: row_index for row_index, key in enumerate(keys)}
    entries = dict(
        zip(row_indices, map_concurrently(create_entry, row_indices.values()), strict=True)
    )
    return EntryList([entries[key].name for key in keys], [entries[key].reader for key in keys])


def _create_reader(directory: str) -> EntryReader:
    """List `directory` once, which is cheaper than two lookups for sidecars per file."""
    try:
        names = os.listdir(directory or ".")
    except OSError:
        return LocalFileReader()
    return LocalFileReader(any(name.endswith(SIDECAR_SUFFIXES) for name in names))


def _check_cells(table: ManifestTable, *column_names: str) -> None:
    for name in column_names:
        if "" in (column := table.columns[name]):
            raise InputError(
                f"{table.format_location(column.index(''))} has no {name}. Add the value, or "
                "delete the line."
            )


def _drop_unlabeled_rows(table: ManifestTable) -> ManifestTable:
    """Drop the rows of rejected, invalid and unreadable tiles, unless they were given a label."""
    labels = table.columns["label"]
    confidences = table.columns.get("confidence", labels)
    # For numeric classes, classify writes the label -1 and no confidence, unless -1 is a class.
    is_negative_class = any(
        label in _UNLABELED_NUMBERS and confidence
        for label, confidence in zip(labels, confidences, strict=True)
    )
    empty_labels = ("",) if is_negative_class else ("", *_UNLABELED_NUMBERS)
    row_indices = [index for index, label in enumerate(labels) if label not in empty_labels]
    if not row_indices:
        raise InputError(f"No row of {table.path} has a label. Fill in the label column.")
    if skipped_count := len(labels) - len(row_indices):
        emit_warning(f"Skipped the rows of {table.path} that have no label: {skipped_count:,}.")
    return table.select_rows(row_indices)


def _resolve_paths(table: ManifestTable, is_classify_output: bool) -> list[str]:
    names, base_directory = table.columns["path"], os.path.dirname(table.path) or "."
    # The paths that classify writes are relative to its working directory.
    if is_classify_output and (working_path := _find_file("", names[0])):
        manifest_path = _find_file(base_directory, names[0])
        if manifest_path and not os.path.samefile(manifest_path, working_path):
            raise InputError(
                f"{table.format_location(0)} may refer to {working_path} or to {manifest_path}. "
                "Move the manifest to the directory in which classify ran, and run this command "
                "there."
            )
        base_directory = base_directory if manifest_path else ""
    paths_by_name = {name: _find_file(base_directory, name) for name in dict.fromkeys(names)}
    paths = [paths_by_name[name] for name in names]
    if "" in paths:
        row_index = paths.index("")
        raise InputError(
            f"{table.format_location(row_index)}: the file "
            f"{os.path.join(base_directory, names[row_index])} does not exist. Paths are relative "
            "to the directory of the manifest."
        )
    return paths


def _find_file(base_directory: str, name: str) -> str:
    """Return the path of `name`, or "" if there is no such file.

    `name` may have escaped bytes, Windows separators, or invisible characters from a web page.
    """
    path = os.path.join(base_directory, name)
    if os.path.isfile(path) or (os.path.isdir(path) and is_container(path)):
        return path
    unescaped_name = _ESCAPED_BYTE_PATTERN.sub(lambda match: chr(0xDC00 + int(match[1], 16)), name)
    visible_name = "".join(
        character for character in name if unicodedata.category(character) != "Cf"
    )
    names = unescaped_name, visible_name.replace("\\", "/")
    return next(filter(os.path.isfile, (os.path.join(base_directory, name) for name in names)), "")


def _normalize_labels(table: ManifestTable) -> list[str]:
    # NFC unifies the encodings of accents.
    labels = [unicodedata.normalize("NFC", label) for label in table.columns["label"]]
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        key = _ZERO_FRACTION_PATTERN.sub("", label.casefold())
        if (first_spelling := spellings.setdefault(key, label)) != label:
            raise InputError(
                f"{table.path} has the labels {first_spelling!r} and {label!r}, which differ only "
                "in case or number format. Use the same spelling if they are the same class; "
                "otherwise rename one."
            )
    return labels


def _check_label_conflicts(table: ManifestTable, labels: list[str]) -> None:
    """Raise InputError if two rows give different `labels` to the same file."""
    names = table.columns["path"]
    paths = [
        (name, name.query) if isinstance(name, Url) else os.path.normpath(name) for name in names
    ]
    first_rows: dict[object, int] = {}
    for row_index, key in enumerate(paths):
        if labels[first_row := first_rows.setdefault(key, row_index)] != labels[row_index]:
            raise InputError(
                f"{table.format_location(row_index)} labels {names[row_index]} as "
                f"{labels[row_index]!r}, but {table.format_location(first_row)} as "
                f"{labels[first_row]!r}. Delete one of the lines."
            )


def _parse_splits(table: ManifestTable) -> list[str] | None:
    """Return the split column, or None if it names no split, as a column of fold numbers does."""
    cells = table.columns.get("split", [])
    splits = [parse_split_name(cell) or "" for cell in cells]
    if not any(splits):
        return None
    if "" in splits:
        row_index = splits.index("")
        raise InputError(
            f"{table.format_location(row_index)} has the split {cells[row_index]!r}. Use train, "
            "valid or test, or rename the split column."
        )
    return splits


def _parse_positions(table: ManifestTable, is_classify_output: bool) -> dict[str, list[int]]:
    """Return the columns that select a page or tile of each file.

    In another manifest that lists each file once, they are metadata, such as the well of a plate.
    """
    columns = table.columns
    names = [name for name in _POSITION_NAMES if name in columns]
    if not {"row", "col"} <= set(names):
        names = [name for name in names if name == "index"]
    tile_count = len(set(zip(columns["path"], *(columns[name] for name in names), strict=True)))
    if not is_classify_output and tile_count == len(set(columns["path"])):
        return {}
    positions: dict[str, list[int]] = {name: [] for name in names}
    for name, values in positions.items():
        for row_index, cell in enumerate(columns[name]):
            if not (match := _POSITION_PATTERN.fullmatch(cell)):
                raise InputError(
                    f"{table.format_location(row_index)}: {name} must be a nonnegative integer "
                    f"without separators, got {cell!r}. Correct it, or rename the column if it "
                    "does not select a tile."
                )
            values.append(int(match[1]))
    return positions
