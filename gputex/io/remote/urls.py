"""URLs whose string value has no credentials, so that no output or message can contain them."""

import os
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from gputex.errors import InputError

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+"  # a single letter is a Windows drive
_URL_START_PATTERN = re.compile(rf"({_SCHEME}::)*{_SCHEME}://")
_URL_PATTERN = re.compile(
    rf"""(?P<scheme>(?P<s3>[sS]3[aA]?)|{_SCHEME})://
    # A password may contain an unescaped /, ? or #. Unlike a port, which a bucket cannot have, it
    # is not a number.
    (?:(?P<user_information>[^/?#]*|[^/?#:\[]*:(?(s3)|(?![0-9]{{1,5}}[/?#]))[^@]*)@)?
    (?P<path>[^?]*)(?:\?(?P<query>.*))?""",
    re.VERBOSE | re.DOTALL,
)
_URL_IN_TEXT_PATTERN = re.compile(rf"({_SCHEME}:/+)(?:[^\s/@]*@|[^\s/:]*:[^\s@]*@)?([^\s?]*)\S*")
# Any other query parameter may be a credential: signature schemes have no common parameter name.
_PUBLIC_PARAMETER_PATTERN = re.compile(
    r"(id|file|filename|name|path|versionid|generation)=", re.IGNORECASE
)
_HTTP_PREFIXES = ("http://", "https://")
_AZURE_SCHEMES = ("abfs", "abfss", "az")  # the authority is container@account


class FileStatus(NamedTuple):
    size: int
    version: str = ""  # changes if the content changes
    is_directory: bool = False


class Url(str):
    """A URL without its credentials, which are attributes. Pickling preserves them.

    String operations return a plain string, which cannot be opened: use `join_path`.
    """

    __slots__ = ("query", "status", "user_information")
    user_information: str
    query: str
    status: FileStatus | None  # cached

    def __new__(cls, name: str, user_information: str = "", query: str = "") -> "Url":
        url = super().__new__(cls, name)
        url.user_information, url.query, url.status = user_information, query, None
        return url

    def __str__(self) -> "Url":
        return self

    @property
    def is_http(self) -> bool:
        return self.startswith(_HTTP_PREFIXES)

    @property
    def base(self) -> str:
        """The URL without any query."""
        return self.rpartition("?")[0] if _get_public_query(self.query) else self[:]

    def join_path(self, relative_path: str) -> "Url":
        """Return the URL of `relative_path` in this directory, with the same credentials."""
        base = self.base.rstrip("/")
        for segment in relative_path.split("/"):
            if segment == ".." and base.count("/") > 2:
                base = base.rpartition("/")[0]
            elif segment not in ("", ".", ".."):
                base += "/" + (quote(segment, safe="!$&'()*+,;=@") if self.is_http else segment)
        return Url(base, self.user_information, _get_private_query(self.query))

    def add_suffix(self, suffix: str) -> "Url":
        return Url(self.base + suffix, self.user_information, _get_private_query(self.query))

    def get_directory_url(self) -> "Url":
        """Return this URL with a trailing slash."""
        return self.join_path("").add_suffix("/")

    def get_parent(self) -> "Url":
        return self.join_path("..")


def is_url(path: object) -> bool:
    return isinstance(path, str) and "://" in path and bool(_URL_START_PATTERN.match(path))


def parse_path(path: str | os.PathLike[str]) -> str:
    """Return a `Url` if `path` is a URL, and otherwise the local path as a string."""
    if isinstance(path := os.fspath(path), Url) or not is_url(path):
        return path
    match = _URL_PATTERN.fullmatch(path)
    if not match or re.search(rf"::{_SCHEME}://", path):
        raise InputError("Chained URLs (with '::') are not supported. Pass the URL of the file.")
    scheme, user_information = match["scheme"].lower(), match["user_information"] or ""
    location, query = match["path"], match["query"] or ""
    if scheme == "file":
        return unquote(location.removeprefix("localhost"))
    if scheme in _AZURE_SCHEMES and user_information and ":" not in user_information:
        location, user_information = f"{user_information}@{location}", ""
    if f"{scheme}://" in _HTTP_PREFIXES:
        location, has_fragment, _ = location.partition("#")
        query = "" if has_fragment else query.partition("#")[0]
    public_query = _get_public_query(query)
    name = f"{scheme}://{location}{'?' * bool(public_query)}{public_query}"
    return Url(name, user_information, query)


def remove_credentials(text: str) -> str:
    """Remove the user information and the query from each URL in `text`, written by a library."""
    return _URL_IN_TEXT_PATTERN.sub(r"\1\2", text)


def _get_public_query(query: str) -> str:
    return "&".join(filter(_PUBLIC_PARAMETER_PATTERN.match, query.split("&")))


def _get_private_query(query: str) -> str:
    return "&".join(item for item in query.split("&") if not _PUBLIC_PARAMETER_PATTERN.match(item))
