"""A zip or tar archive as an input source, labeled by WebDataset's members or by directories."""

import json
import os
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile

from gputex.errors import InputError, emit_warning
from gputex.io.containers.archives import (
    CORRUPT_SUFFIX,
    Member,
    create_member_entries,
    normalize_member_name,
)
from gputex.io.containers.base import LABEL_NAMES, Container, NoImagesError, format_cell
from gputex.io.containers.tar import GZIP_TAR_FORMAT, TAR_FORMAT
from gputex.io.containers.zip import ZIP_FORMAT
from gputex.io.entries import EntryList, escape_file_name
from gputex.io.formats import LISTED_SUFFIXES
from gputex.io.formats.base import wrap_read_errors
from gputex.io.rasters import UnreadableFileError
from gputex.io.sources.base import EntryRun, NoLabelsError, SourceOptions
from gputex.io.sources.conventions import find_splits
from gputex.io.storage import Url, get_file_name

_ANNOTATION_SUFFIXES = (".cls", ".json", ".txt")
_MAX_ANNOTATION_BYTES = 1 << 20

type _Directory = tuple[str, ...]


class ArchiveSource:
    def __init__(self, container: Container, options: SourceOptions) -> None:
        self._container, self._options = container, options
        suffix = os.path.splitext(get_file_name(container.path))[1].lower()
        self._format = {".zip": ZIP_FORMAT, ".tar": TAR_FORMAT}.get(suffix, GZIP_TAR_FORMAT)

    def list_entries(self, needs_labels: bool) -> Iterator[EntryRun]:
        """Yield runs. They have no labels unless the archive is a WebDataset shard."""
        if not needs_labels:
            yield from map(EntryRun, self._create_entries(self._list_images(None)))
            return
        annotations: list[Member] = []
        images = list(self._list_images(annotations))
        for name, location in images:
            if name.endswith(CORRUPT_SUFFIX):
                raise UnreadableFileError(location)
        samples = self._read_samples([name for name, _ in images], annotations)
        label_names = (self._options.labels.lower(),) if self._options.labels else LABEL_NAMES
        field_names = dict.fromkeys(name for sample in samples for name in sample)
        label_name = next((name for name in label_names if name in field_names), None)
        is_local = not isinstance(self._container.path, Url)
        if label_name is None and self._format.has_random_access and is_local:
            # In the order of a directory listing, the same images give the same model.
            order = sorted(range(len(images)), key=lambda index: images[index][0].split("/"))
            images, samples = [images[i] for i in order], [samples[i] for i in order]
        remaining_samples = iter(samples)
        for entries in self._create_entries(images):
            run_samples = list(islice(remaining_samples, len(entries)))
            metadata = {
                name: [sample.get(name, "") for sample in run_samples] for name in field_names
            }
            yield EntryRun(entries, metadata[label_name] if label_name else (), metadata=metadata)

    def _create_entries(self, members: Iterable[Member]) -> Iterator[EntryList]:
        return create_member_entries(self._container, self._format, members)

    def _list_images(self, annotations: list[Member] | None) -> Iterator[Member]:
        """Yield the image members, and append WebDataset's other members to `annotations`."""
        path, selection = self._container.path, self._options.dataset_name
        suffixes = (f".{selection.lower().lstrip('.')}",) if selection else LISTED_SUFFIXES
        suffixes += (CORRUPT_SUFFIX,)
        image_count, skipped_count, skipped_name = 0, 0, ""
        for stored_name, location in self._format.list_members(self._container):
            if annotations is None and stored_name.endswith(_ANNOTATION_SUFFIXES):
                continue
            if not (name := normalize_member_name(stored_name)):
                continue
            if (lowercase_name := name.lower()).endswith(suffixes):
                image_count += 1
                yield name, location
            elif not lowercase_name.endswith(_ANNOTATION_SUFFIXES):
                skipped_count, skipped_name = skipped_count + 1, skipped_name or name
            elif annotations is not None:
                annotations.append((name, location))
        if not image_count:
            raise NoImagesError(
                f"{path} contains no images ({', '.join(suffixes[:-1])}). Check the path."
            )
        if skipped_count and not selection:
            emit_warning(
                f"Skipped the members of {path} that are not images: {skipped_count:,}, such as "
                f"{skipped_name}. Sidecar files apply only if the archive is extracted."
            )

    def _read_samples(self, names: list[str], annotations: list[Member]) -> list[dict[str, str]]:
        """Return the fields of each image in `names`, from the members that have its key."""
        keys = {key for name in names for key in _list_keys(name)}
        samples: dict[str, dict[str, str]] = {}
        for name, location in annotations:
            key, _, suffix = name.rpartition(".")
            if key in keys:
                with wrap_read_errors(f"{self._container.path}/{name}"):
                    fields = self._read_fields(suffix.lower(), location)
                samples.setdefault(key, {}).update(fields)
        names_by_key: dict[str, str] = {}
        image_samples = []
        for name in names:
            key = next((key for key in _list_keys(name) if key in samples), "")
            if key and (first_name := names_by_key.setdefault(key, name)) != name:
                raise InputError(
                    f"{self._container.path} has two images for one sample: {first_name} and "
                    f"{name}. Select one by its suffix, such as --dataset {name[len(key) + 1 :]}."
                )
            image_samples.append(samples.get(key, {}))
        return image_samples

    def _read_fields(self, suffix: str, location: object) -> dict[str, str]:
        if isinstance(location, str):
            raise UnreadableFileError(location)
        content = self._format.read_member(self._container, location)
        if len(content) > _MAX_ANNOTATION_BYTES:
            raise UnreadableFileError("it exceeds the limit of 1 MB for metadata; reduce it")
        if suffix != "json":
            return {suffix: format_cell(content.removeprefix(b"\xef\xbb\xbf"))}
        fields = json.loads(content)
        return {
            name.lower(): format_cell(value)
            for name, value in (fields.items() if isinstance(fields, dict) else ())
            if not isinstance(value, list | dict)
        }


def _list_keys(name: str) -> tuple[str, str]:
    """Return `name` up to its last dot, and WebDataset's key: up to the first dot of the file."""
    return name.rpartition(".")[0], name[: name.find(".", name.rfind("/") + 1)]


def label_by_directories(runs: list[EntryRun], source_name: str) -> list[EntryRun]:
    """Label the members of `runs` by the levels [split/]class/[group/] of their names.

    Directories that contain all members are ignored. Members outside the splits get no label.
    """
    members = [
        (split, tuple(name[len(reader.container.path) + 1 :].split("/")[:-1]))  # type: ignore[attr-defined]
        for run in runs
        for (name, reader), split in zip(
            run.entries, run.splits or [""] * len(run.entries), strict=True
        )
    ]
    levels = _parse_directories(set(members))
    if not any(directory for _, directory in levels.values()):
        raise NoLabelsError(
            f"{source_name} has no labels. Store the images of each class in a directory with the "
            "class name, or add a member key.cls for each image key.jpg."
        )
    has_groups = len({directory[1:2] for _, directory in levels.values()} - {()}) > 1
    remaining_members, labeled_runs = iter(members), []
    for run in runs:
        labels, groups, splits = [], [], []
        for name, member in zip(run.entries.names, remaining_members, strict=False):
            split, directory = levels.get(member, ("test", ()))
            if not directory and split in ("", "train"):
                raise InputError(f"{name} is not in a class directory. Move it into one.")
            label, group = (*directory, "", "")[:2]
            labels.append(unicodedata.normalize("NFC", escape_file_name(label)))
            groups.append(group)
            splits.append(split)
        run = run._replace(labels=labels, splits=splits)
        if has_groups and not run.groups:
            run = run._replace(groups=groups, group_origin="the subdirectories of each class")
        labeled_runs.append(run)
    return labeled_runs


def _parse_directories(
    members: set[tuple[str, _Directory]],
) -> dict[tuple[str, _Directory], tuple[str, _Directory]]:
    """Map each (shard split, directory) to its split and its directory from the class level."""
    levels = {member: member for member in members}
    if not any(split for split, _ in members):
        depth = _count_common_levels({directory for _, directory in members})
        splits = find_splits({path[depth] for _, path in members if len(path) > depth})
        if not splits:
            return {member: ("", member[1][depth:]) for member in members}
        levels = {
            (shard_split, path): (splits[path[depth]], path[depth + 1 :])
            for shard_split, path in members
            if len(path) > depth and path[depth] in splits
        }
    directories_by_split: dict[str, set[_Directory]] = {}
    for split, path in levels.values():
        if path:
            directories_by_split.setdefault(split, set()).add(path)
    depths = {split: _count_common_levels(paths) for split, paths in directories_by_split.items()}
    # The train split has several classes, but another split may have one class with groups.
    max_depth = depths.get("train", min(depths.values(), default=0))
    class_names = {path[max_depth:][:1] for path in directories_by_split.get("train", ())}

    def strip_levels(split: str, path: _Directory) -> _Directory:
        common_depth = depths.get(split, 0)
        class_depths = (i for i in range(common_depth + 1) if path[i : i + 1] in class_names)
        # Below a directory that contains a whole split, a single directory is not a class.
        is_flat = max_depth and len(directories_by_split.get(split, ())) == 1
        depth = next(class_depths, len(path) if is_flat else min(common_depth, max_depth))
        return path[max_depth if split == "train" else depth :]

    return {member: (split, strip_levels(split, path)) for member, (split, path) in levels.items()}


def _count_common_levels(directories: set[_Directory]) -> int:
    """Count the leading levels that all `directories` share. A single directory is a class."""
    levels = zip(*directories, strict=False)
    common_count = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return max(0, common_count - (len(directories) == 1))
