"""The conventional names of containers, splits, columns and report files."""

import os
import re
from collections.abc import Collection

from gputex.errors import InputError
from gputex.io.storage import find_file_status, get_file_name, get_parent, join_path
from gputex.validation import validate_choice

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
CONTAINER_SUFFIXES = (*ARCHIVE_SUFFIXES, ".parquet", ".h5", ".hdf5", ".zarr", ".npz")
IMAGE_NAMES = ("x", "image", "images", "img", "imgs", "tile", "tiles", "patches", "data")
_ZARR_METADATA_NAMES = ("zarr.json", ".zgroup", ".zarray")
SPLIT_NAMES = ("train", "valid", "test")
REPORT_FILE_NAMES = ("confusion.png", "mistakes.png", "predictions.csv")
_SPLITS_BY_ALIAS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_GROUP_COLUMN_NAMES = ("group", "patient", "slide", "scene")  # a patient can have several slides


def parse_split_name(name: str) -> str | None:
    """Return the element of SPLIT_NAMES for `name`, such as "valid" for "Val", or None."""
    return _SPLITS_BY_ALIAS.get(name.lower())


def find_splits(names: Collection[str]) -> dict[str, str]:
    """Return the split of each of the directory or shard `names` that has one.

    The result is empty if the names are classes, one of which may be "train" or "valid".
    """
    splits = {name: split for name in names if (split := parse_split_name(name))}
    if len(splits) == len(names):
        return splits
    word_splits = {name: split for name in names if (split := find_split_word(name))}
    has_common_stem = len(set(map(remove_split_words, word_splits))) == 1
    if len(word_splits) == len(names) or has_common_stem:  # such as seg_train and seg_test
        splits = word_splits
    return splits if {"train"} < set(splits.values()) else {}


def find_path_splits(paths: list[str]) -> list[str] | None:
    """Return the split of each of `paths`, if the first directories that differ are splits."""
    root = os.path.commonpath(paths)
    directories = [
        os.path.dirname(os.path.relpath(path, root or ".")).partition(os.sep)[0] for path in paths
    ]
    splits = find_splits(set(directories))
    has_splits = len(set(splits.values())) > 1
    return [splits.get(directory, "") for directory in directories] if has_splits else None


def find_group_column(column_names: Collection[str]) -> str | None:
    candidates = (name + suffix for name in _GROUP_COLUMN_NAMES for suffix in ("", "_id", " id"))
    return next((name for name in candidates if name in column_names), None)


def find_split_word(name: str) -> str:
    return next(filter(None, map(parse_split_name, re.findall("[A-Za-z]+", name))), "")


def remove_split_words(name: str) -> str:
    """Return the lowercase array `name` without its split: "x" for "x_train" or "train/x"."""
    return "_".join(word for word in re.split("[/_]", name.lower()) if not parse_split_name(word))


def is_container(path: str) -> bool:
    if not os.path.isdir(path):
        return has_suffix(path, CONTAINER_SUFFIXES)
    return any(os.path.exists(os.path.join(path, name)) for name in _ZARR_METADATA_NAMES)


def has_suffix(path: str, suffixes: str | tuple[str, ...]) -> bool:
    return get_file_name(path).lower().endswith(suffixes)


def find_companion_file(path: str, role: str, suffix: str | None = None) -> str | None:
    """Return the existing file for `role`, as PatchCamelyon names it: name_y.h5 for name_x.h5."""
    stem, own_suffix = os.path.splitext(get_file_name(path))
    name = f"{stem.rpartition('_')[0]}_{role}{suffix or own_suffix}"
    companion_path = join_path(get_parent(path), name)
    return companion_path if find_file_status(companion_path) else None


def get_file_role(path: str) -> str:
    """Return "x" for name_x.h5, or "" if the file name has no underscore."""
    _, separator, role = os.path.splitext(get_file_name(path))[0].rpartition("_")
    return role if separator else ""


def select_images(path: str, names: list[str], selection: str | None) -> str:
    """Return the array or column of the container `path` that has its images, among `names`."""
    if selection is not None:
        return validate_choice("--dataset", selection, names)
    candidates = [name for name in names if remove_split_words(name) in IMAGE_NAMES] or names
    if len(candidates) > 1:
        raise InputError(
            f"{path} has several sets of images: {', '.join(names)}. Select one with --dataset."
        )
    return candidates[0]
