"""Writes tables as CSV or Parquet."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from gputex.errors import InputError
from gputex.io.entries import escape_file_name
from gputex.io.writers.atomic import open_atomic_file

_ROW_GROUP_BYTES = 4 << 20
_NUMPY_DTYPES = {pa.from_numpy_dtype(name): name for name in ("i8", "u8", "f4", "f8")}
# A spreadsheet evaluates text with one of these prefixes as a formula.
_FORMULA_PREFIX_PATTERN = r"^([=+\-@\t\r])"


type WriteFunction = Callable[[Path, pa.Schema, Iterable[pa.Table]], None]


def check_table_path(path: Path, other_suffixes: Iterable[str] = ()) -> None:
    suffixes = (".csv", ".parquet", *other_suffixes)
    if path.suffix.lower() not in suffixes:
        raise InputError(
            f"The name of the output table must end in {', '.join(suffixes[:-1])} or "
            f"{suffixes[-1]}, got {path}."
        )


def create_table(schema: pa.Schema, columns: Mapping[str, Any]) -> pa.Table:
    """Build a table from the `columns` that `schema` names. Its other fields are null."""
    row_count = len(next(iter(columns.values())))
    arrays = [
        create_array(columns[field.name], field.type)
        if field.name in columns
        else pa.nulls(row_count, field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(arrays, schema=schema)


def create_array(values: Any, data_type: pa.DataType) -> pa.Array:
    """Convert `values`, with NaN as null. Unlike `pyarrow.array`, this does not import pandas."""
    if isinstance(values, pa.Array):
        return values
    if pa.types.is_string(data_type):
        return create_string_array(list(map(str, values)))
    validity = None
    if values.dtype.kind == "f" and (is_null := np.isnan(values)).any():
        validity = pa.py_buffer(np.packbits(~is_null, bitorder="little"))
        values = np.where(is_null, 0, values)
    data = np.ascontiguousarray(values, _NUMPY_DTYPES[data_type])
    return pa.Array.from_buffers(data_type, len(data), [validity, pa.py_buffer(data)])


def create_string_array(texts: Sequence[str]) -> pa.Array:
    """Convert `texts`, escaping the bytes of file names that are not valid text."""
    items: Sequence[Any] = texts
    if (joined_text := "".join(texts)).isascii():
        content = joined_text.encode()
    else:
        items = [escape_file_name(text).encode() for text in texts]
        content = b"".join(items)
    offsets = np.fromiter(accumulate(map(len, items), initial=0), np.int32, len(items) + 1)
    return pa.StringArray.from_buffers(len(items), pa.py_buffer(offsets), pa.py_buffer(content))


def write_table(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    is_csv = path.suffix.lower() == ".csv"
    with open_atomic_file(path) as file, _open_writer(file, schema, is_csv) as writer:
        for table in _iter_row_groups(tables):
            writer.write_table(_escape_formulas(table) if is_csv else table)


def _open_writer(file: Any, schema: pa.Schema, is_csv: bool) -> Any:
    if is_csv:
        from pyarrow import csv

        return csv.CSVWriter(file, schema)
    from pyarrow import parquet

    # Feature values rarely repeat, and dictionary encoding them would dominate the write time.
    dictionary_columns = [field.name for field in schema if not pa.types.is_floating(field.type)]
    return parquet.ParquetWriter(file, schema, use_dictionary=dictionary_columns)


def _iter_row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    pending_tables: list[pa.Table] = []
    byte_count = 0
    for table in tables:
        pending_tables.append(table)
        byte_count += table.nbytes
        if byte_count >= _ROW_GROUP_BYTES:
            yield pa.concat_tables(pending_tables)
            pending_tables, byte_count = [], 0
    if pending_tables:
        yield pa.concat_tables(pending_tables)


def _escape_formulas(table: pa.Table) -> pa.Table:
    for index, column in enumerate(table.columns):
        if pa.types.is_string(column.type):
            escaped_column = compute.replace_substring_regex(
                column, _FORMULA_PREFIX_PATTERN, r"'\1"
            )
            table = table.set_column(index, table.field(index), escaped_column)
    return table
