"""Reads the cells of a manifest as text: CSV in the dialects of spreadsheets, or Parquet."""

import csv
import io
import re
from itertools import islice
from typing import NamedTuple

from gputex.errors import InputError
from gputex.io.storage import get_file_name, open_file, parse_path, stat_file

MAX_MANIFEST_BYTES = 4 << 30
_SEPARATORS = ",;\t|"
_MAX_HEADER_LINE = 50
_ESCAPED_FORMULA_PATTERN = re.compile(r"^'(?=[=+\-@\t\r])")  # see writers/tables.py


class ManifestTable(NamedTuple):
    path: str
    columns: dict[str, list[str]]  # by lowercase name
    line_numbers: list[int]

    def format_location(self, row_index: int) -> str:
        return f"{self.path}, line {self.line_numbers[row_index]}"

    def select_rows(self, row_indices: list[int]) -> "ManifestTable":
        columns = {
            name: [column[index] for index in row_indices] for name, column in self.columns.items()
        }
        line_numbers = [self.line_numbers[index] for index in row_indices]
        return ManifestTable(self.path, columns, line_numbers)


def read_manifest_table(manifest: str) -> ManifestTable:
    """Return the non-empty rows of `manifest`, which must have the columns path and label."""
    if stat_file(manifest).size > MAX_MANIFEST_BYTES:
        raise InputError(f"{manifest} exceeds the manifest size limit of 4 GB. Check the path.")
    is_parquet = get_file_name(manifest).lower().endswith(".parquet")
    table = _read_parquet(manifest) if is_parquet else _read_text(manifest)
    # Any column can be written to an output, as --group-column is, so remove URL credentials.
    for column in table.columns.values():
        column[:] = [parse_path(cell) if "://" in cell else cell for cell in column]
    return table


def _read_text(manifest: str) -> ManifestTable:
    try:
        with open_file(manifest) as file, io.TextIOWrapper(file, "utf-8-sig", newline="") as text:
            return _read_csv(manifest, text)
    except UnicodeDecodeError:
        raise InputError(
            f"{manifest} is not UTF-8 text. Pass a directory of class subdirectories, or a "
            "manifest with the columns path and label, saved as 'CSV UTF-8'."
        ) from None
    except csv.Error as error:
        raise InputError(f"{manifest} is not valid CSV ({error}). Check the quoting.") from None


def _read_parquet(manifest: str) -> ManifestTable:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        with open_file(manifest) as file, parquet.ParquetFile(file) as parquet_file:
            column_names = _normalize_fields(parquet_file.schema_arrow.names)
            if not _is_header(manifest, column_names):
                raise InputError(f"{manifest} does not have the columns path and label. Add them.")
            table = parquet_file.read()
    except pa.ArrowException as error:
        raise InputError(f"{manifest} is not valid Parquet ({error}). Save it again.") from None
    columns = {
        name: ["" if value is None else str(value) for value in column.to_pylist()]
        for name, column in zip(column_names, table.columns, strict=True)
    }
    return ManifestTable(manifest, columns, list(range(1, len(table) + 1)))


def _read_csv(manifest: str, file: io.TextIOBase) -> ManifestTable:
    separator, header_line, column_names = _find_header(manifest, file)
    columns: list[list[str]] = [[] for _ in column_names]
    line_numbers, path_index = [], column_names.index("path")
    rows = csv.reader(file, delimiter=separator, skipinitialspace=True)
    for row in rows:
        fields = [field.strip().rstrip("\0") for field in row] + [""] * (len(columns) - len(row))
        is_header = fields[path_index].lower() == "path" and _is_header(
            manifest, _normalize_fields(fields)
        )
        if is_header and _normalize_fields(fields) != column_names:
            raise InputError(
                f"{manifest}, line {header_line + rows.line_num} is a second header with other "
                "columns. Use the same columns in all rows."
            )
        if is_header or not any(fields):
            continue
        line_numbers.append(header_line + rows.line_num)
        if any(fields[len(columns) :]):
            raise InputError(
                f"{manifest}, line {line_numbers[-1]} has more fields than the header. Quote "
                f"fields that contain {separator!r}."
            )
        for column, field in zip(columns, fields, strict=False):
            column.append(_ESCAPED_FORMULA_PATTERN.sub("", field) if field[:1] == "'" else field)
    named_columns = {
        name: column for name, column in zip(column_names, columns, strict=True) if name
    }
    return ManifestTable(manifest, named_columns, line_numbers)


def _find_header(manifest: str, file: io.TextIOBase) -> tuple[str, int, list[str]]:
    for line_number, line in enumerate(islice(file, _MAX_HEADER_LINE), start=1):
        for separator in _SEPARATORS:
            column_names = _normalize_fields(
                next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            )
            if _is_header(manifest, column_names):
                return separator, line_number, column_names
    raise InputError(
        f"{manifest} has no header with the columns path and label, or path and annotations. "
        "Add a header row."
    )


def _is_header(manifest: str, names: list[str]) -> bool:
    if "path" not in names or not {"label", "annotations"} & set(names):
        return False
    if names.count("path") + names.count("label") > 2:
        raise InputError(f"{manifest} has a duplicate path or label column. Remove the duplicate.")
    return True


def _normalize_fields(fields: list[str]) -> list[str]:
    return [field.strip().lower() for field in fields]
