"""The interface of an input source: a path that a command accepts as INPUT or DATA."""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol

from gputex.errors import InputError
from gputex.io.entries import EntryList


class NoLabelsError(InputError):
    """Labels were requested from a source that has none."""


class SourceOptions(NamedTuple):
    """Selects the images and labels of a container. None selects by conventional names."""

    dataset_name: str | None = None  # an array, a column, or the suffix of archive members
    labels: str | None = None  # an array or its file, a column, or a field of WebDataset samples
    constant_label: str | None = None  # replaces the labels of all images of a container

    def check_unused(self, path: str) -> None:
        """Raise `InputError` if an option is set for `path`, which is not a container."""
        if self.dataset_name is not None or self.labels is not None:
            option_name = "--labels" if self.dataset_name is None else "--dataset"
            raise InputError(
                f"{option_name} selects data in a container, but {path} is not one. Omit it."
            )


DEFAULT_SOURCE_OPTIONS = SourceOptions()


class EntryRun(NamedTuple):
    """Consecutive entries of a source. Each sequence has one item per entry."""

    entries: EntryList
    labels: Sequence[str] = ()  # if labels were requested
    groups: Sequence[str] | None = None  # "" if ungrouped
    splits: Sequence[str] | None = None  # results of `parse_split_name`
    metadata: Mapping[str, Sequence[str]] = MappingProxyType({})  # by lowercase column name
    positions: Mapping[str, Sequence[int]] = MappingProxyType({})
    """The columns index, row and col, if an entry is a part of its file. Names may then repeat."""
    group_origin: str = "the data"  # for display
    has_annotations: bool = False  # if true, each label is the path of polygons or a label raster


class InputSource(Protocol):
    def list_entries(self, needs_labels: bool) -> Iterator[EntryRun]:
        """Yield all entries, at least one, in a fixed order. Decoding starts between runs.

        Raise `NoLabelsError` if `needs_labels` is true and the source has no labels.
        """
