"""Writes the summary of a command as JSON. docs/json.md defines the keys."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gputex.errors import InputError
from gputex.io.writers.atomic import check_output, open_atomic_file

FORMAT_VERSION = 1


def check_json_path(path: Path | None, overwrite: bool, inputs: Iterable[str | Path]) -> None:
    if path is None:
        return
    if path.suffix.lower() != ".json":
        raise InputError(f"The path of --json must end in .json, got {path}.")
    check_output(path, overwrite, inputs)


def write_json_summary(path: Path, command_name: str, summary: Mapping[str, Any]) -> None:
    content = _convert_value({"format": FORMAT_VERSION, "command": command_name, **summary})
    with open_atomic_file(path) as file:
        file.write(f"{json.dumps(content, indent=2, allow_nan=False)}\n".encode())


def _convert_value(value: Any) -> Any:
    """Convert NumPy scalars to Python's, and NaN to None."""
    if isinstance(value, Mapping):
        return {key: _convert_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_convert_value, value))
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and math.isnan(value) else value
