"""The completed rows of a job, stored in parts in the output directory. See docs/large-jobs.md.

Each part is written atomically and records the input that it covers. A job resumes by processing
the input that no part covers.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import pyarrow as pa

from gputex.io.writers.atomic import open_atomic_file
from gputex.io.writers.output_lock import hold_lock
from gputex.io.writers.part_metadata import PartMetadata, deserialize_part, serialize_part
from gputex.io.writers.tables import WriteFunction

_METADATA_KEY = b"note"


class PendingRange(NamedTuple):
    """Files that no part covers."""

    file_indices: range
    first_partition: int  # of the first file


def get_journal_directory(output: Path) -> Path:
    real_path = Path(os.path.realpath(output))
    return real_path.with_name(f".{real_path.name}.gputex")


class Journal:
    def __init__(self, output: Path) -> None:
        self._output, self._directory = output, get_journal_directory(output)
        self._state_path = self._directory / "job.json"
        self._commit_marker = self._directory / "joined"
        self._result_path = self._directory / f"result{output.suffix}"
        self.parts: dict[Path, PartMetadata] = {}

    def read_job_state(self) -> dict[str, Any]:
        """Return the `job_state` of an earlier run, or an empty dict if that run stored no rows."""
        if self._state_path.exists() and any(self._directory.glob("*.arrow")):
            with suppress(ValueError):
                return json.loads(self._state_path.read_bytes())
        return {}

    @property
    def is_committed(self) -> bool:
        """Whether an earlier run wrote the output, and stopped before deleting the journal."""
        has_marker = self._commit_marker.exists()
        return has_marker and not self._result_path.exists() and self._output.exists()

    def begin(self, job_state: dict[str, Any], is_current: Callable[[PartMetadata], bool]) -> None:
        """Store `job_state`, and delete the parts that are corrupt or fail `is_current`."""
        self.parts = dict(self._read_valid_parts(is_current)) if self.read_job_state() else {}
        kept_paths = {self._directory / "lock", self._state_path, *self.parts}
        if self.parts and self.is_committed:
            kept_paths.add(self._commit_marker)
        for path in sorted(set(self._directory.iterdir()) - kept_paths):
            path.unlink()
        self.store_job_state(job_state)

    def store_job_state(self, job_state: dict[str, Any]) -> None:
        """Replace the stored state. While it is empty, a later run discards the parts."""
        with open_atomic_file(self._state_path) as file:
            file.write(json.dumps(job_state, indent=1).encode())

    def find_pending_ranges(self, file_count: int) -> list[PendingRange]:
        """Return the files that the parts kept by `begin` do not cover."""
        starts = [(0, 0), *(part.end for part in self.parts.values())]
        stops = [*(part.start[0] for part in self.parts.values()), file_count]
        return [
            PendingRange(range(file_index, stop), partition_index)
            for (file_index, partition_index), stop in zip(starts, stops, strict=True)
            if file_index < stop
        ]

    def add_part(self, rows: pa.Table, metadata: PartMetadata) -> None:
        """Write a part without fsync. After a power failure, its checksum detects data loss."""
        schema = rows.schema.with_metadata({_METADATA_KEY: serialize_part(metadata)})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, schema) as writer:
            writer.write_table(rows)
        content = sink.getvalue()
        path = self._directory / "{:010}-{:08}-{:08x}.arrow".format(*metadata.start, crc32(content))
        with open_atomic_file(path, is_durable=False) as file:
            file.write(content)
        self.parts[path] = metadata

    def iter_tables(self) -> Iterator[pa.Table]:
        """Yield the rows of each part, in input order."""
        for path in sorted(self.parts, key=lambda path: self.parts[path].start):
            yield pa.ipc.open_file(path.read_bytes()).read_all()

    def commit(self, schema: pa.Schema, write_output: WriteFunction) -> None:
        """Concatenate the parts' columns that `schema` names into the output."""
        self._commit_marker.unlink(missing_ok=True)
        tables = (table.select(schema.names) for table in self.iter_tables())
        write_output(self._result_path, schema, tables)
        self._commit_marker.touch()
        self._result_path.replace(os.path.realpath(self._output))
        self.discard()

    def discard(self) -> None:
        self._state_path.unlink(missing_ok=True)

    def _read_valid_parts(
        self, is_current: Callable[[PartMetadata], bool]
    ) -> Iterator[tuple[Path, PartMetadata]]:
        end = (0, 0)
        for path in sorted(self._directory.glob("*.arrow")):
            with suppress(OSError):
                content = path.read_bytes()
                if not path.stem.endswith(f"{crc32(content):08x}"):
                    continue
                part = deserialize_part(pa.ipc.open_file(content).schema.metadata[_METADATA_KEY])
                # A pending range extends to the end of a file, so it includes later partitions.
                is_reachable = part.start == end or (part.start > end and part.start[1] == 0)
                if is_reachable and is_current(part):
                    end = part.end
                    yield path, part


@contextmanager
def open_journal(output: Path) -> Iterator[Journal]:
    """Lock the journal of `output`. Its directory is deleted unless it has uncommitted rows."""
    directory, journal = get_journal_directory(output), Journal(output)
    directory.mkdir(exist_ok=True)
    with hold_lock(directory / "lock", output):
        try:
            yield journal
        finally:
            if not journal.read_job_state():
                shutil.rmtree(directory, ignore_errors=True)
