"""Matches each image to its label file by name."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from gputex.errors import InputError, emit_warning
from gputex.io.cellpose import is_cellpose_segmentation
from gputex.io.entries import EntryList
from gputex.io.sources import FileListing

_LABEL_STEM_SUFFIXES = ("_mask", "_masks", "_cp_masks", "_label", "_labels", "_seg")
_CELLPOSE_MASK_DIRECTORY = "masks"  # created by its --in_folders option
# Recent versions of Cellpose append the stem suffix of the masks to each auxiliary file.
_CELLPOSE_STEM_PATTERN = re.compile(
    r"(?P<auxiliary>(?P<image>.+?)(_cp_masks|_masks)?"
    r"_(cp_output|cp|flows(_[012])?|dp|cellprob|outlines))(_cp_masks)?"
)
# The last component of a stem is a channel name unless it is a number, as in "A01_DAPI".
_CHANNEL_SUFFIX_PATTERN = re.compile(r"(?<=.)[-_. ](?!\d+$)[^-_. ]+$")


def pair_with_labels(
    images: EntryList, labels_path: Path, channel_names: Sequence[str] = ()
) -> tuple[EntryList, EntryList]:
    """Return the `images` that are not label files, and the file in `labels_path` for each."""
    label_files = FileListing([labels_path]).list_until()
    readers = dict(entry for entries in (images, label_files) for entry in entries)
    image_names, label_names = images.names, label_files.names
    if labels_path.is_dir():
        image_names, label_names = _exclude_cellpose_files(image_names, label_names)
    image_names, label_names = _pair_names(image_names, label_names, labels_path, channel_names)
    return (
        EntryList(image_names, [readers[name] for name in image_names]),
        EntryList(label_names, [readers[name] for name in label_names]),
    )


def _exclude_cellpose_files(
    images: list[str], label_files: list[str]
) -> tuple[list[str], list[str]]:
    """Return `images` and `label_files` without Cellpose's flows, outlines and figures."""
    stems = {path: _split_normalized_path(path)[-1] for path in (*images, *label_files)}
    image_stems = {stems[image] for image in images}
    label_stems = {stems[label_file] for label_file in label_files}

    def is_auxiliary_file(stem: str) -> bool:
        match = _CELLPOSE_STEM_PATTERN.fullmatch(stem)
        if not match or match["image"] not in image_stems:
            return False
        # An image with such a stem is retained if it has a label file of its own.
        return match["auxiliary"] not in image_stems or not any(
            match["auxiliary"] + stem_suffix in label_stems for stem_suffix in _LABEL_STEM_SUFFIXES
        )

    excluded_paths = {path for path, stem in stems.items() if is_auxiliary_file(stem)}
    # A pickled _seg.npy file is the label file only if Cellpose saved no mask image.
    mask_keys = {
        _get_image_key(path, stem_suffix)
        for path, stem in stems.items()
        for stem_suffix in ("_cp_masks", "_masks")
        if stem.endswith(stem_suffix) and path not in excluded_paths
    }
    excluded_paths |= {
        path
        for path, stem in stems.items()
        if stem.endswith("_seg")
        and _get_image_key(path, "_seg") in mask_keys
        and is_cellpose_segmentation(path)
    }
    if excluded_paths:
        file_count = len(set(map(os.path.abspath, excluded_paths)))
        emit_warning(
            f"Skipped Cellpose output other than mask images: {min(excluded_paths)}"
            + (f" and {file_count - 1:,} more." if file_count > 1 else ".")
        )
    return (
        [image for image in images if image not in excluded_paths],
        [label_file for label_file in label_files if label_file not in excluded_paths],
    )


def _get_image_key(label_file: str, stem_suffix: str) -> tuple[str, ...]:
    """Return the normalized path of the image for which Cellpose saved `label_file`."""
    *directories, stem = _split_normalized_path(os.path.abspath(label_file))
    if directories[-1] == _CELLPOSE_MASK_DIRECTORY:
        directories.pop()
    return (*directories, stem.removesuffix(stem_suffix))


def _pair_names(
    images: list[str], label_files: list[str], labels_path: Path, channel_names: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the paths in `images` that are not label files, and the label file of each.

    A label file has the stem of its image, optionally followed by one of _LABEL_STEM_SUFFIXES, and
    any extension. If multiple files match, the longest common path suffix takes precedence. Images
    share a label file only if their paths differ in `channel_names` or in a channel suffix.
    """
    if not labels_path.is_dir():
        images = [image for image in images if not _is_same_file(image, labels_path)]
        if not images:
            raise InputError(
                f"--labels {labels_path} is the input image. Pass the label image instead."
            )
        return images, label_files * len(images)
    label_paths = set(map(os.path.abspath, label_files))
    # In the directory of the images, only a stem suffix distinguishes labels from other channels.
    is_image_directory = label_paths.issuperset(map(os.path.abspath, images))
    shareable_files = {
        label_file
        for label_file in label_files
        if not is_image_directory
        or _split_normalized_path(label_file)[-1].endswith(_LABEL_STEM_SUFFIXES)
    }
    labels_by_key = _index_label_files(
        sorted(shareable_files) if channel_names else label_files, labels_path, channel_names
    )
    keys = {
        image: _remove_channel_names(_split_normalized_path(os.path.abspath(image)), channel_names)
        for image in images
    }
    candidates = {
        image: _find_label_candidates(image, keys[image], labels_by_key) for image in images
    }
    shareable_paths = set(map(os.path.abspath, shareable_files))
    # A label file with the stem of one image is not shared: another image may lack its own.
    shareable_files.difference_update(*candidates.values())
    for image in images:
        if not candidates[image] and os.path.abspath(image) not in shareable_paths:
            keys[image] = *keys[image][:-1], _CHANNEL_SUFFIX_PATTERN.sub("", keys[image][-1])
            matches = _find_label_candidates(image, keys[image], labels_by_key)
            candidates[image] = [match for match in matches if match in shareable_files]
    matched_labels = {
        os.path.abspath(label_file) for matches in candidates.values() for label_file in matches
    }
    for image in images:
        if os.path.abspath(image) in matched_labels and candidates[image]:
            raise InputError(
                f"Cannot determine whether {image} or {candidates[image][0]} is the label file. "
                "Append _mask to the stem of the label file."
            )
    images = [image for image in images if os.path.abspath(image) not in matched_labels]
    image_by_label: dict[str, str] = {}
    for image in images:
        if not candidates[image]:
            raise InputError(
                f"{image} has no label file in {labels_path}. Add a file with the same stem, "
                f"optionally followed by {', '.join(_LABEL_STEM_SUFFIXES)}. If it is one of "
                "several channel files, pass their names to --channel-files."
            )
        if len(candidates[image]) > 1:
            raise InputError(
                f"{image} matches multiple label files: {' and '.join(candidates[image])}. Keep "
                "only one."
            )
        first_image = image_by_label.setdefault(candidates[image][0], image)
        is_same_stem = len({_split_normalized_path(name) for name in (first_image, image)}) == 1
        if first_image != image and (keys[first_image] != keys[image] or is_same_stem):
            raise InputError(
                f"{first_image} and {image} both match the label file {candidates[image][0]}. Use "
                "the same subdirectories for label files as for images, rename the files, or pass "
                "the channel names to --channel-files."
            )
    return images, [candidates[image][0] for image in images]


def _index_label_files(
    label_files: list[str], labels_path: Path, channel_names: Sequence[str]
) -> dict[tuple[str, ...], list[str]]:
    """Return `label_files` by the end of the normalized path of an image that they match."""
    labels_by_key = defaultdict(list)
    for label_file in label_files:
        *directories, stem = _split_normalized_path(os.path.relpath(label_file, labels_path))
        for stem_suffix in ("", *_LABEL_STEM_SUFFIXES):
            if stem.endswith(stem_suffix):
                image_stem = stem.removesuffix(stem_suffix)
                key = _remove_channel_names((*directories, image_stem), channel_names)
                labels_by_key[key].append(label_file)
                if stem_suffix and directories[-1:] == [_CELLPOSE_MASK_DIRECTORY]:
                    labels_by_key[(*key[:-2], key[-1])].append(label_file)
    return labels_by_key


def _split_normalized_path(path: str) -> tuple[str, ...]:
    name = path.casefold().removesuffix(".gz")
    return Path(os.path.splitext(name)[0].removesuffix(".ome")).parts


def _is_same_file(image: str, labels_path: Path) -> bool:
    return os.path.exists(image) and labels_path.samefile(image)


def _remove_channel_names(key: tuple[str, ...], channel_names: Sequence[str]) -> tuple[str, ...]:
    """Remove `channel_names` and their separators from each component of a normalized path."""
    if not channel_names:
        return key
    names = sorted((name.casefold() for name in channel_names), key=len, reverse=True)
    pattern = f"[-_. ]*(?:{'|'.join(map(re.escape, names))})"
    *directories, stem = (re.sub(pattern, "", component).lstrip("-_. ") for component in key)
    return (*filter(None, directories), stem)


def _find_label_candidates(
    image: str, components: tuple[str, ...], labels_by_key: dict[tuple[str, ...], list[str]]
) -> list[str]:
    image_path = os.path.abspath(image)
    for start in range(len(components)):
        if matches := [
            label_file
            for label_file in labels_by_key.get(components[start:], ())
            if os.path.abspath(label_file) != image_path
        ]:
            return matches
    return []
