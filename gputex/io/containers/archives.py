"""The members of a zip or tar archive as entries. A member's name is never used as a file path."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from gputex.io.containers.base import ENTRIES_PER_RUN, Container, ContainerReader
from gputex.io.entries import EntryList
from gputex.io.rasters import UnreadableFileError
from gputex.io.storage import join_path

type Member = tuple[str, Any]
"""A name, and a location for `read_member` or else a str that says why it is unreadable.

A part of the archive that cannot be listed is a member whose name ends in CORRUPT_SUFFIX.
"""
CORRUPT_SUFFIX = " (unlisted data)"


class ArchiveFormat(NamedTuple):
    list_members: Callable[[Container], Iterator[Member]]
    read_member: Callable[[Container, Any], bytes]
    has_random_access: bool = True


@dataclass(frozen=True, eq=False)
class MemberReader(ContainerReader):
    """The reader of one run of members."""

    read_member: Callable[[Container, Any], bytes]
    locations: dict[str, Any]  # by entry name
    prefix_length: int = 0  # of the directory that `resolve_paths` adds to the entry names

    def read_entry(self, name: str) -> bytes:
        location = self.locations[name[self.prefix_length :]]
        if isinstance(location, str):
            raise UnreadableFileError(location)
        return self.read_member(self.container, location)

    def resolve_paths(self, base_directory: str) -> Self:
        path = join_path(base_directory, self.container.path)
        return replace(
            self,
            container=self.container._replace(path=path),
            prefix_length=self.prefix_length + len(path) - len(self.container.path),
        )


def create_member_entries(
    container: Container, archive_format: ArchiveFormat, members: Iterable[Member]
) -> Iterator[EntryList]:
    """Yield `members` in runs, each with a reader that has the locations of that run only."""

    def create_run() -> EntryList:
        reader = MemberReader(container, archive_format.read_member, locations)
        return EntryList.from_names(list(locations), reader)

    prefix, locations = f"{container.path}/", dict[str, Any]()
    for member_name, location in members:
        name = prefix + member_name
        if len(locations) == ENTRIES_PER_RUN or name in locations:  # names may repeat
            yield create_run()
            locations = {}
        locations[name] = location
    if locations:
        yield create_run()


def normalize_member_name(name: str) -> str | None:
    """Return `name` without "." and empty components, or None if it is hidden."""
    name = name.removeprefix("./")
    if not (name[:1] in "./" or "/." in name or "//" in name or "__MACOSX" in name):
        return name
    parts = [part for part in name.split("/") if part not in ("", ".")]
    is_hidden = any(part != ".." and part.startswith((".", "__MACOSX")) for part in parts)
    return None if is_hidden else "/".join(parts)
