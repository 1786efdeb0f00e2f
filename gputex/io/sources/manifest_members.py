"""The rows of a manifest that refer to images in containers, as `classify` writes them."""

import re
from collections.abc import Sequence

from gputex.errors import InputError
from gputex.io.entries import EntryList, InputEntry, escape_file_name
from gputex.io.sources.base import DEFAULT_SOURCE_OPTIONS
from gputex.io.sources.conventions import ARCHIVE_SUFFIXES, CONTAINER_SUFFIXES, is_container
from gputex.io.sources.manifest_table import ManifestTable
from gputex.io.storage import Url

_CONTAINER_PATTERN = re.compile(
    f"({'|'.join(map(re.escape, CONTAINER_SUFFIXES))})(?=/|$)", re.IGNORECASE
)


def find_container_prefix(name: str) -> str:
    """Return `name` up to its first container suffix: "a.zip" for "a.zip/b.png". Or else ""."""
    if not isinstance(name, Url):
        return name[: match.end()] if (match := _CONTAINER_PATTERN.search(name)) else ""
    path_start = len("/".join(name.split("/")[:3]))  # a host name may also end in .zip
    match = _CONTAINER_PATTERN.search(name.base, path_start)
    if not match or name.base != name:  # a query that selects a file is not a member
        return ""
    return Url(name[: match.end()], name.user_information, name.query)


def select_members(
    table: ManifestTable, entries: EntryList, suffixes: Sequence[str]
) -> tuple[EntryList, list[int]]:
    """Replace each container among `entries`, one per row of `table`, by the image of its row.

    `suffixes` are the parts of the paths that follow the containers. Also return the indices of
    the table rows whose index column was used.
    """
    from gputex.io.sources.shards import ShardSource

    members: dict[str, InputEntry] = {}
    paths = {
        path
        for path in set(entries.names)
        if find_container_prefix(path) == path and is_container(path)
    }
    for path in paths:
        for run in ShardSource([path], DEFAULT_SOURCE_OPTIONS).list_entries(needs_labels=False):
            members |= {escape_file_name(entry.name): entry for entry in run.entries}
    result, indexed_rows = EntryList(), []
    for row_index, (entry, suffix) in enumerate(zip(entries, suffixes, strict=True)):
        name = escape_file_name(entry.name) + suffix
        if entry.name in paths:
            if not entry.name.lower().endswith(ARCHIVE_SUFFIXES):
                cell = table.columns["index"][row_index] if "index" in table.columns else ""
                name += f"[{re.sub(r'[.,]0*$', '', cell)}]"  # pandas may write 32 as 32.0
                indexed_rows.append(row_index)
            if name not in members:
                raise InputError(
                    f"{table.format_location(row_index)}: {entry.name} has no image {name}. "
                    "Correct the columns path and index."
                )
            entry = members[name]
        result.names.append(entry.name)
        result.readers.append(entry.reader)
    return result, indexed_rows
