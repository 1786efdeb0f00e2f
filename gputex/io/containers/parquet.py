"""Parquet files with a column of encoded images, as Hugging Face stores data sets."""

import json
import os
from bisect import bisect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import parquet

from gputex.errors import reraise_remote_error
from gputex.io.containers.base import (
    Container,
    RowReader,
    check_member_size,
    format_cell,
    parse_row_index,
)
from gputex.io.containers.caches import BLOCK_CACHE, get_handle
from gputex.io.formats import LISTED_SUFFIXES
from gputex.io.rasters import UnreadableFileError

_BLOCK_BYTES, _MAX_ROWS_PER_BLOCK = 4 << 20, 128
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


def open_parquet(file: BinaryIO) -> parquet.ParquetFile:
    # With a buffer size and no prebuffering, a row group is read page by page.
    return parquet.ParquetFile(
        file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )


def list_image_columns(schema: pa.Schema) -> list[str]:
    return [
        field.name
        for field in schema
        if field.type in _BINARY_TYPES
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]


def read_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each ``ClassLabel`` column in Hugging Face's schema metadata."""
    with suppress(KeyError, ValueError, TypeError, AttributeError, RecursionError):
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {
            name: list(map(str, feature["names"]))
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}


def read_scalar_columns(file: parquet.ParquetFile) -> dict[str, list[str]]:
    """Return the columns that are neither nested nor binary, as text with class names."""
    schema = file.schema_arrow
    names = [
        field.name
        for field in schema
        if not (pa.types.is_nested(field.type) or field.type in _BINARY_TYPES)
    ]
    table = file.read(names)
    columns = {name: list(map(format_cell, table[name].to_pylist())) for name in names}
    for name, class_names in read_class_names(schema).items():
        if name in columns and pa.types.is_integer(schema.field(name).type):
            labels = {str(index): label for index, label in enumerate(class_names)} | {"-1": ""}
            columns[name] = [labels.get(cell, cell) for cell in columns[name]]
    return columns


@dataclass(frozen=True, eq=False)
class ParquetReader(RowReader):
    def read_entry(self, name: str) -> bytes:
        cursor = get_handle(self.container, _ColumnCursor, self.container, self.dataset_name)
        value = cursor.read_value(parse_row_index(name))
        content, path = (
            (value["bytes"], value.get("path")) if isinstance(value, dict) else (value, None)
        )
        if content is not None:
            check_member_size(len(content))
            return content
        # Dataset.to_parquet stores only the path of an image that it loaded from a file.
        if path and path.lower().endswith(LISTED_SUFFIXES) and os.path.isfile(self.container.path):
            with suppress(FileNotFoundError):
                return (Path(self.container.path).parent / path).read_bytes()
        raise UnreadableFileError(
            f"the row has no image data{f', and {path} cannot be read' if path else ''}; "
            "embed the images in the file"
        )


class _ColumnCursor:
    """Reads a column in blocks of rows. Within a row group, it can only advance or restart."""

    def __init__(self, file: BinaryIO, container: Container, column_name: str) -> None:
        self._file, self._key = open_parquet(file), (container, column_name)
        metadata = self._file.metadata
        row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        self._group_starts = [0, *accumulate(group.num_rows for group in row_groups)]
        self._row_bytes = [group.total_byte_size // max(1, group.num_rows) for group in row_groups]
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._group_index, self._next_block_index = -1, 0
        self._error_message: str | None = None  # for the next block, and all later ones

    def read_value(self, row_index: int) -> Any:
        group_index = bisect(self._group_starts, row_index) - 1
        check_member_size(row_bytes := self._row_bytes[group_index])
        block_length = min(_MAX_ROWS_PER_BLOCK, _BLOCK_BYTES // (row_bytes + 1) + 1)
        block_index, index = divmod(row_index - self._group_starts[group_index], block_length)
        block = BLOCK_CACHE.get_block((self._key, group_index, block_index))
        if block is None:
            block = self._read_block(group_index, block_index, block_length)
        return block[index].as_py()

    def _read_block(self, group_index: int, block_index: int, block_length: int) -> pa.Array:
        if group_index != self._group_index or block_index < self._next_block_index:
            self._batches = self._file.iter_batches(
                block_length, [group_index], [self._key[1]], use_threads=False
            )
            self._group_index, self._next_block_index, self._error_message = group_index, 0, None
        while not self._error_message:
            try:
                block = next(self._batches).column(0)
            except (pa.ArrowException, OSError, StopIteration) as error:
                reraise_remote_error(error)
                self._error_message = str(error).strip().partition("\n")[0] or "missing rows"
            else:
                BLOCK_CACHE.add_block((self._key, group_index, self._next_block_index), block)
                self._next_block_index += 1
                if self._next_block_index > block_index:
                    return block
        raise UnreadableFileError(
            f"its row group is corrupt ({self._error_message}); copy the file again"
        )
