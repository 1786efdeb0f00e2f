"""The entries of a labeled data set, with their labels, groups, splits and metadata."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from gputex.io.containers.base import list_container_paths
from gputex.io.entries import EntryList
from gputex.io.sources.base import EntryRun


class LabeledFiles(NamedTuple):
    """The concatenated runs of a source. See `EntryRun` for the fields."""

    entries: EntryList
    labels: list[str]
    groups: list[str] | None = None
    splits: list[str] | None = None
    metadata: Mapping[str, list[str]] = MappingProxyType({})
    positions: Mapping[str, list[int]] = MappingProxyType({})
    group_origin: str = ""
    has_annotations: bool = False

    @classmethod
    def from_runs(cls, runs: Sequence[EntryRun]) -> "LabeledFiles":
        """Concatenate `runs`. A run that lacks a column gets "", or 0 for a position."""

        def join_column(get_column: Callable[[EntryRun], Any], default: Any = "") -> list[Any]:
            return [
                item for run in runs for item in get_column(run) or [default] * len(run.entries)
            ]

        def join_columns(get_columns: Callable[[EntryRun], Any], default: Any) -> dict[str, Any]:
            names = dict.fromkeys(name for run in runs for name in get_columns(run))
            return {
                name: join_column(lambda run: get_columns(run).get(name), default)  # noqa: B023
                for name in names
            }

        groups, splits = join_column(lambda run: run.groups), join_column(lambda run: run.splits)
        return cls(
            EntryList.concatenate(run.entries for run in runs),
            join_column(lambda run: run.labels),
            groups if any(groups) else None,
            splits if any(splits) else None,
            join_columns(lambda run: run.metadata, ""),
            join_columns(lambda run: run.positions, 0),
            next((run.group_origin for run in runs if run.groups), ""),
            any(run.has_annotations for run in runs),
        )

    @property
    def paths(self) -> list[str]:
        return self.entries.names

    @property
    def input_paths(self) -> list[str]:
        """The paths that an output must not replace."""
        annotation_paths = self.labels if self.has_annotations else ()
        return [*self.paths, *list_container_paths(self.entries), *annotation_paths]

    def select_split(self, split_name: str) -> "LabeledFiles":
        return self.select_rows(
            [index for index, name in enumerate(self.splits or ()) if name == split_name]
        )

    def select_rows(self, indices: Sequence[int]) -> "LabeledFiles":
        def select_items(column: Any) -> Any:
            return column and [column[index] for index in indices]

        return self._replace(
            entries=self.entries.select(indices),
            labels=select_items(self.labels),
            groups=select_items(self.groups),
            splits=select_items(self.splits),
            metadata={name: select_items(column) for name, column in self.metadata.items()},
            positions={name: select_items(column) for name, column in self.positions.items()},
        )
