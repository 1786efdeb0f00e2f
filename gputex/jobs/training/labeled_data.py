"""List the labeled files of DATA, and apply the options that select groups and splits."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from gputex.errors import InputError
from gputex.io.sources import (
    DEFAULT_SOURCE_OPTIONS,
    LabeledFiles,
    SourceOptions,
    list_labeled_files,
)
from gputex.io.sources.conventions import SPLIT_NAMES
from gputex.validation import validate_choice


class DataOptions(NamedTuple):
    group_pattern: str | None = None
    group_column: str | None = None
    ignores_groups: bool = False
    ignores_splits: bool = False
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS


def load_labeled_files(
    data_path: Path, options: DataOptions, min_split_count: int = 2
) -> LabeledFiles:
    """Return the files of `data_path`. Their `splits` is None if under `min_split_count` exist."""
    files = apply_group_options(list_labeled_files(data_path, options.source_options), options)
    has_splits = not options.ignores_splits and len(set(files.splits or ())) >= min_split_count
    return files if has_splits else files._replace(splits=None)


def apply_group_options(files: LabeledFiles, options: DataOptions) -> LabeledFiles:
    pattern, column = options.group_pattern, options.group_column
    if (pattern is not None) + (column is not None) + options.ignores_groups > 1:
        raise InputError("Pass only one of --group-pattern, --group-column and --no-groups.")
    if options.ignores_groups:
        return files._replace(groups=None)
    if pattern is not None:
        groups = _match_group_names(pattern, files.paths)
        origin = f"the pattern {pattern} in file names"
    elif column is not None:
        if not files.metadata:
            raise InputError(
                f"--group-column {column} requires data with columns, such as a manifest. For a "
                "directory, pass --group-pattern."
            )
        column = validate_choice("--group-column", column.strip().lower(), files.metadata)
        groups, origin = files.metadata[column], f"the column {column}"
    else:
        return files
    if len(set(groups)) == 1:
        raise InputError(
            f"With {origin}, every file is in the group {groups[0]!r}. Define at least two groups."
        )
    return files._replace(groups=groups, group_origin=origin)


def check_groups(files: LabeledFiles) -> None:
    """Raise `InputError` if only some of `files` have a group."""
    if not files.groups or "" not in files.groups:
        return
    path = files.paths[files.groups.index("")]
    if files.metadata:
        raise InputError(
            f"{path} has no value in {files.group_origin}. Add the value, or pass --no-groups."
        )
    raise InputError(
        f"{path} is not in a group directory, but other images are. Move it into one, or pass "
        "--no-groups."
    )


def select_training_files(files: LabeledFiles) -> LabeledFiles:
    """Return the train split, or all `files`. Incomplete group directories are ignored."""
    files = select_split(files, "train") if files.splits else files
    if not files.metadata and "" in (files.groups or ()):
        return files._replace(groups=None)
    check_groups(files)
    return files


def select_split(files: LabeledFiles, split_name: str) -> LabeledFiles:
    if split_name not in (files.splits or ()):
        raise InputError(
            f"The data has no {split_name} split, only {' and '.join(list_splits(files))}. Add it, "
            "or pass --no-splits to use all images."
        )
    return files.select_split(split_name)


def list_splits(files: LabeledFiles) -> list[str]:
    return sorted(set(files.splits or ()) - {""}, key=SPLIT_NAMES.index)


def _match_group_names(pattern: str, paths: list[str]) -> list[str]:
    try:
        regex = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"--group-pattern {pattern} is not a valid regular expression: {error}."
        ) from None
    group_names = []
    for path in paths:
        if not (match := regex.search(os.path.basename(path))):
            raise InputError(f"--group-pattern {pattern} does not match the name of {path}.")
        group_names.append("/".join(match.groups("")) if match.groups() else match[0])
    return group_names
