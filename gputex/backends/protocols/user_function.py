"""The error that both backends raise if Numba cannot compile a user-defined feature."""

import re
from collections.abc import Callable
from typing import Any

from gputex.errors import InputError

_IGNORED_TEXT = re.compile(r"\x1b\[[0-9;]*m|Failed in .* pipeline.*")


def create_compilation_error(
    function: Callable[..., Any], target: str, error: Exception
) -> InputError:
    cause = next(filter(None, map(str.strip, _IGNORED_TEXT.sub("", str(error)).splitlines())), "")
    return InputError(
        f"The feature {function.__name__!r} cannot be compiled for the {target}: {cause[:200]}. "
        "It must accept (sums, differences) and return a number, using only loops, indexing, "
        "arithmetic and the math module."
    )
