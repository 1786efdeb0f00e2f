"""The metadata of a journal part. Its keys and values are those of job state format 1."""

import json
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

from gputex.io.image_batch import InputTraits

type Position = tuple[int, int]
"""A file index, and a partition index within that file."""

_TRAITS_BY_STORED_NAME = {
    "colour": InputTraits.COLOR,
    "grey": InputTraits.GRAY,
    "needs colour": InputTraits.COLOR_IN_GRAY_JOB,
    "resampled": InputTraits.RESAMPLED,
    "stack": InputTraits.STACK,
}


@dataclass
class PartMetadata:
    start: Position
    end: Position  # exclusive
    fingerprint_digest: str
    unopened_files: list[int]  # missing, or permission denied
    traits: InputTraits
    row_count: int  # without error rows
    error_count: int
    first_error: str | None = None
    empty_file_count: int = 0  # images without objects
    label_counts: dict[str, int] = field(default_factory=dict)
    pixel_count: int = 0  # see TaskResult
    covered_pixel_count: int = 0


def serialize_part(part: PartMetadata) -> str:
    stored_fields = {
        "start": part.start,
        "end": part.end,
        "unopened": part.unopened_files,
        "stamp": part.fingerprint_digest,
        "seen": [name for name, trait in _TRAITS_BY_STORED_NAME.items() if trait in part.traits],
        "rows": part.row_count,
        "unreadable": part.error_count,
    }
    optional_fields = {
        "empty": part.empty_file_count,
        "error": part.first_error,
        "labels": part.label_counts,
        "pixels": part.pixel_count,
        "covered pixels": part.covered_pixel_count,
    }
    return json.dumps(
        stored_fields | {key: value for key, value in optional_fields.items() if value}
    )


def deserialize_part(content: bytes) -> PartMetadata:
    stored_fields = json.loads(content)
    traits = (_TRAITS_BY_STORED_NAME[name] for name in stored_fields["seen"])
    return PartMetadata(
        start=tuple(stored_fields["start"]),
        end=tuple(stored_fields["end"]),
        fingerprint_digest=stored_fields["stamp"],
        unopened_files=stored_fields["unopened"],
        traits=reduce(or_, traits, InputTraits.NONE),
        row_count=stored_fields["rows"],
        error_count=stored_fields["unreadable"],
        first_error=stored_fields.get("error"),
        empty_file_count=stored_fields.get("empty", 0),
        label_counts=stored_fields.get("labels", {}),
        pixel_count=stored_fields.get("pixels", 0),
        covered_pixel_count=stored_fields.get("covered pixels", 0),
    )
