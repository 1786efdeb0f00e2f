"""An array of images in an HDF5 file, a Zarr store or an .npz file as an input source."""

import csv
import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gputex.errors import InputError
from gputex.io.containers.array_rows import ArrayReader
from gputex.io.containers.array_stores import NpzArray, open_arrays
from gputex.io.containers.base import LABEL_NAMES, Container, NoImagesError, format_cell
from gputex.io.entries import EntryList
from gputex.io.formats.base import wrap_read_errors
from gputex.io.sources.base import EntryRun, SourceOptions
from gputex.io.sources.conventions import (
    IMAGE_NAMES,
    find_companion_file,
    find_split_word,
    get_file_role,
    remove_split_words,
    select_images,
)
from gputex.io.storage import find_file_status, parse_path

_MODEL_KEY = "gputex_format"
_MAX_LABEL_BYTES_PER_ROW = 1 << 15


class ArraySource:
    def __init__(self, container: Container, options: SourceOptions) -> None:
        self._container, self._options = container, options

    def list_entries(self, needs_labels: bool) -> Iterator[EntryRun]:
        path, reads_labels = self._container.path, self._options.constant_label is None
        with open_arrays(self._container) as arrays:
            names = self._select_arrays(arrays)
            for name in names:
                array, has_splits = arrays[name], len(names) > 1
                reader = ArrayReader.from_array(self._container, name, array)
                if isinstance(array, NpzArray):
                    array.verify_checksum()
                row_count = array.shape[0]
                runs = reader.list_rows(f"{path}/{name}" if has_splits else path, row_count)
                if not needs_labels:
                    yield from map(EntryRun, runs)
                    continue
                split = find_split_word(name)
                metadata = _read_columns(arrays, split, row_count) | self._read_table(row_count)
                yield EntryRun(
                    EntryList.concatenate(runs),
                    self._read_labels(arrays, split, row_count) if reads_labels else (),
                    metadata.get("wsi"),
                    [split] * row_count if has_splits else None,
                    metadata,
                    group_origin="the column wsi",
                )

    def _select_arrays(self, arrays: dict[str, Any]) -> list[str]:
        """Return the name of the image array, or one name per split, as in x_train and x_test."""
        path, selection = self._container.path, self._options.dataset_name
        names = [name for name, array in arrays.items() if _is_image_array(array)]
        if not names or _MODEL_KEY in arrays:
            raise NoImagesError(
                f"{path} has no numeric array of shape (image, row, column) or (image, row, "
                "column, channel). Check the path."
            )
        split_names = [name for name in names if remove_split_words(name) in IMAGE_NAMES] or names
        splits = set(map(find_split_word, split_names)) - {""}
        if selection is None and len(splits) == len(split_names) > 1:
            return split_names
        return [select_images(path, names, selection and selection.strip("/"))]

    def _find_companion_file(self, role: str, suffix: str | None = None) -> str | None:
        """Return the path of name_y.h5 or name_meta.csv, if this is PatchCamelyon's name_x.h5."""
        path = self._container.path
        return find_companion_file(path, role, suffix) if get_file_role(path) == "x" else None

    def _read_table(self, row_count: int) -> dict[str, list[str]]:
        if not (path := self._find_companion_file("meta", ".csv")):
            return {}
        with wrap_read_errors(path), Container(path, b"").open() as file:
            header, *rows = filter(
                None, csv.reader(io.TextIOWrapper(file, "utf-8-sig", newline=""))
            )
            columns = dict(zip(header, zip(*rows, strict=True), strict=True))
        if len(rows) != row_count:
            raise InputError(
                f"{path} has {len(rows):,} rows, but there are {row_count:,} images. Correct or "
                "remove it."
            )
        return {name.lower(): list(column) for name, column in columns.items() if name}

    def _read_labels(self, arrays: dict[str, Any], split: str, row_count: int) -> list[str]:
        path, selection = self._container.path, self._options.labels
        if selection and selection.strip("/") in arrays:
            array = arrays[selection.strip("/")]
            if split and find_split_word(selection) not in ("", split):
                raise InputError(
                    f"--labels {selection} does not label the {split} split of {path}. Omit it, "
                    "or also pass --dataset."
                )
            return _convert_labels(array, row_count, f"The array {selection} of {path}")
        if label_path := (selection and parse_path(selection)) or self._find_companion_file("y"):
            if not find_file_status(label_path):
                raise InputError(
                    f"--labels {label_path} is neither a file nor an array of {path} "
                    f"({', '.join(arrays)}). Check the name."
                )
            with wrap_read_errors(label_path), open_arrays(Container.from_path(label_path)) as file:
                array = _find_labels(file, split) if len(file) != 1 else next(iter(file.values()))
                return _convert_labels(array, row_count, "the label array")
        return _convert_labels(_find_labels(arrays, split), row_count, f"The label array of {path}")


def _is_image_array(array: Any) -> bool:
    shape = array.shape or ()
    return (
        len(shape) in (3, 4)
        and array.dtype.kind in "biuf"
        and min(shape) > 0
        and sum(side > 1 for side in shape[1:]) >= 2
    )


def _find_labels(arrays: dict[str, Any], split: str) -> Any:
    arrays_by_role = {
        remove_split_words(name): array
        for name, array in arrays.items()
        if find_split_word(name) == split
    }
    has_coordinates = "x" in arrays_by_role and not _is_image_array(arrays_by_role["x"])
    names = LABEL_NAMES if has_coordinates else (*LABEL_NAMES, "y")
    return next((arrays_by_role[name] for name in names if name in arrays_by_role), None)


def _is_readable_column(array: Any, row_count: int) -> bool:
    shape = array.shape or ()
    return (
        shape[:1] == (row_count,)
        and math.prod(shape[1:]) * array.dtype.itemsize <= _MAX_LABEL_BYTES_PER_ROW
        and not (isinstance(array, NpzArray) and array.dtype.hasobject)  # requires unpickling
    )


def _read_columns(arrays: dict[str, Any], split: str, row_count: int) -> dict[str, list[str]]:
    return {
        remove_split_words(name) or name: list(map(format_cell, array[:].ravel().tolist()))
        for name, array in arrays.items()
        if find_split_word(name) == split
        and _is_readable_column(array, row_count)
        and math.prod(array.shape) == row_count
    }


def _convert_labels(array: Any, row_count: int, description: str) -> list[str]:
    """Return a label for each row of `array`, which has one value per row or is one-hot."""
    if array is None:
        return []
    if _is_readable_column(array, row_count):
        values = np.asarray(array[:]).reshape(row_count, -1)
        if values.shape[1] == 1:
            return list(map(format_cell, values[:, 0].tolist()))
        if values.dtype.kind in "biuf":
            is_one = values == 1
            if (is_one == (values != 0)).all() and (is_one.sum(axis=1) == 1).all():
                return list(map(str, is_one.argmax(axis=1).tolist()))
    raise InputError(
        f"{description} has shape {array.shape} and dtype {array.dtype}. Store one number, string "
        f"or one-hot row for each of the {row_count:,} images."
    )
