"""Parsers of arguments that may be URLs. `Path` would collapse their ``//``."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from typer import BadParameter

from gputex.io.remote.urls import Url, is_url, parse_path

_ATTACHED_VALUE_PATTERN = re.compile(r"(?:(--[\w-]+)=|(-o))(.*)", re.DOTALL)


def parse_url_arguments(arguments: Iterable[str]) -> Iterator[str]:
    """Convert each URL with credentials to a `Url`, so that even a usage error omits them."""
    for argument in arguments:
        if (match := _ATTACHED_VALUE_PATTERN.fullmatch(argument)) and is_url(match[3]):
            yield match[1] or match[2]
            argument = match[3]
        yield parse_path(argument) if "@" in argument or "?" in argument else argument


def parse_input_path(argument: str) -> Path | Url:
    """Parse a path or URL. Typer supports no unions, so its parameters are annotated as `Path`."""
    return path if isinstance(path := parse_path(argument), Url) else Path(path)


def parse_local_path(argument: str) -> Path:
    if isinstance(path := parse_input_path(argument), Url):
        raise BadParameter(
            f"{path} is a URL, but scenes, masks and outputs must be local files. Pass a path."
        )
    return path
