"""Requests through fsspec. A request that still fails after its retries raises `RemoteError`."""

import html
import re
import time
from collections.abc import Callable
from functools import cache
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from gputex.errors import GputexError, InputError, RemoteError
from gputex.io.remote.urls import FileStatus, Url, remove_credentials

RETRY_DELAYS_SECONDS: tuple[float, ...] = (0.25, 1, 4)
_TIMEOUT_SECONDS = 60  # to connect, and between two packets
_S3_SCHEMES = ("s3", "s3a")
_TRANSIENT_CLIENT_STATUSES = (408, 429)
_VERSION_KEYS = ("ETag", "etag", "generation", "sha256", "blob_id", "Last-Modified", "mtime")
_URL_SYNTAX_CHARACTERS = "%/:?@!$&'()*+,;=[]"
_LINK_PATTERN = re.compile(r"""<a\s[^>]{0,1000}?href=(["'])(.{0,4096}?)\1""", re.IGNORECASE)
_MAX_UNRANGED_BYTES = 256 << 20

type Listing = dict[str, FileStatus | None]  # by name; None for a file whose status is unknown


def request_status(url: Url, is_optional: bool = False) -> FileStatus | None:
    """Return the status of `url`, or None if it does not exist.

    If `is_optional` is true, a denied request also gives None: that is how an object store reports
    a missing file to a client that may not list it.
    """

    def get_status(file_system: Any, path: str) -> FileStatus | None:
        try:
            info = file_system.info(path)
        except (FileNotFoundError, PermissionError) as error:
            # The HTTP file system raises FileNotFoundError from every error.
            cause = (error.__cause__ or error) if url.is_http else error
            is_missing = isinstance(cause, FileNotFoundError) or _get_http_status(cause) == 404
            if is_missing or (is_optional and _is_access_denied(cause)):
                return None
            raise cause from None
        if url.is_http and info.get("mimetype") == "text/html":
            requested_path, final_path = urlsplit(path).path or "/", urlsplit(info["url"]).path
            if requested_path.endswith("/") or final_path == requested_path + "/":
                return FileStatus(0, is_directory=True)
            if is_optional:
                return None
            if final_path != requested_path:
                raise PermissionError("the server redirects to a web page, such as a login form")
        if info["size"] is None and info["type"] == "file":  # no Content-Length header
            info["size"] = len(file_system.cat_file(path))
        return _parse_status(info)

    return _send_request(url, get_status)


def request_listing(url: Url) -> Listing:
    """Return the children of the directory `url`."""

    def list_children(file_system: Any, path: str) -> Listing:
        if url.is_http:  # fsspec's own listing supports neither a query nor absolute links
            return _parse_index_page(file_system.cat_file(path), urlsplit(path).path)
        return {
            info["name"].rstrip("/").rpartition("/")[2]: _parse_status(info)
            for info in file_system.ls(path, detail=True)
            if info["name"].strip("/") != path.strip("/")  # the directory's marker object
        }

    return _send_request(url.get_directory_url(), list_children)


def request_range(url: Url, start: int, end: int, size: int) -> bytes:
    """Return the bytes from `start` to `end` of `url`, which has `size` bytes.

    The result is the whole file if the server does not support range requests.
    """

    def get_content(file_system: Any, path: str) -> bytes:
        if end - start == size:
            content = file_system.cat_file(path)
        elif url.is_http and size > _MAX_UNRANGED_BYTES:
            # Unlike `cat_file`, a file object does not receive the body if the range is ignored.
            with file_system.open(path, size=size, cache_type="none") as file:
                file.seek(start)
                try:
                    content = file.read(end - start)
                except ValueError:
                    raise RemoteError(
                        f"Cannot read {url}: the server does not support range requests, which a "
                        f"file of more than {_MAX_UNRANGED_BYTES >> 20} MB requires. Download it."
                    ) from None
        else:
            content = file_system.cat_file(path, start=start, end=end)
        if len(content) not in (end - start, size):
            raise OSError(f"received {len(content):,} bytes instead of {end - start:,}")
        return content

    return _send_request(url, get_content)


def _parse_index_page(content: bytes, directory_path: str) -> Listing:
    """Return the links of an HTML page that refer to children of `directory_path`."""
    listing: Listing = {}
    for _, link in _LINK_PATTERN.findall(content.decode(errors="replace")):
        link = html.unescape(link)
        if not re.match(r"[a-zA-Z]+:|//", link):
            path = unquote(urlsplit(urljoin(directory_path, link)).path)
            parent, _, name = path.rstrip("/").rpartition("/")
            if name and parent == unquote(directory_path).rstrip("/"):
                listing[name] = FileStatus(0, is_directory=True) if path.endswith("/") else None
    return listing


def _get_http_status(error: BaseException) -> int | None:
    return getattr(error, "status", None)


def _is_access_denied(error: BaseException) -> bool:
    return isinstance(error, PermissionError) or _get_http_status(error) in (401, 403)


def _parse_status(info: dict[str, Any]) -> FileStatus:
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return FileStatus(info["size"] or 0, version, info["type"] == "directory")


def _send_request[Result](url: Url, request: Callable[[Any, str], Result]) -> Result:
    for attempt_count, delay in enumerate((*RETRY_DELAYS_SECONDS, None), start=1):  # noqa: B007
        try:
            return request(*_resolve_url(url))
        except GputexError:
            raise
        except Exception as error:
            reason, remedy = _describe_error(url, error)
        if remedy or delay is None:
            break
        time.sleep(delay)
    # This is outside the except clause, because the library's exception contains the credentials.
    attempts = f" after {attempt_count} attempts" if attempt_count > 1 else ""
    raise RemoteError(
        f"Cannot read {url}{attempts}: {reason}. {remedy or 'Check the connection and the server.'}"
    )


def _describe_error(url: Url, error: BaseException) -> tuple[str, str]:
    """Return the reason for `error`, and a remedy, which is empty if a retry may succeed."""
    status = _get_http_status(error)
    reason = f"HTTP status {status}" if status else remove_credentials(str(error))
    for secret in filter(None, (url.query, *url.user_information.split(":", 1))):
        reason = reason.replace(secret, "***").replace(unquote(secret), "***")
    reason = reason.partition("\n")[0].rstrip(".") or type(error).__name__
    if isinstance(error, FileNotFoundError):
        return "it does not exist", "Check the URL."
    if _is_access_denied(error):
        return reason, "Check that the credentials are valid and have not expired."
    if type(error).__name__ == "NoCredentialsError":
        return reason, "Set AWS_PROFILE, or FSSPEC_S3_ANON=true for a public bucket."
    is_permanent = status and 400 <= status < 500 and status not in _TRANSIENT_CLIENT_STATUSES
    return reason, "Check the URL." if is_permanent else ""


def _resolve_url(url: Url) -> tuple[Any, str]:
    """Return the file system of `url`, and the path within it."""
    scheme, _, location = url.base.partition("://")
    user, _, password = map(unquote, url.user_information.partition(":"))
    options: dict[str, Any] = {"use_listings_cache": False}
    user_prefix = f"{quote(user, safe='')}:{quote(password, safe='')}@" if user or password else ""
    if scheme in _S3_SCHEMES and user_prefix:
        options, user_prefix = options | {"key": user, "secret": password}, ""
    full_url = f"{scheme}://{user_prefix}{location}{'?' * bool(url.query)}{url.query}"
    try:
        import fsspec

        if url.is_http:
            options |= _create_http_options()
            return fsspec.filesystem(scheme, **options), quote(full_url, _URL_SYNTAX_CHARACTERS)
        if scheme not in fsspec.available_protocols() and scheme not in fsspec.registry:
            raise InputError(f"{url} has the unknown protocol {scheme!r}. Check the URL.")
        if scheme in _S3_SCHEMES and "versionId=" in url.query:
            options["version_aware"] = True
        return fsspec.url_to_fs(full_url, **options)
    except ImportError as error:
        remedy = "Install gputex with its 'remote' extra"
        if not url.is_http and scheme not in _S3_SCHEMES:
            remedy += f", and the fsspec package for {scheme}://"
        raise InputError(f"Cannot read {url}: {str(error).rstrip('.')}. {remedy}.") from None


@cache
def _create_http_options() -> dict[str, Any]:
    from aiohttp import ClientTimeout

    return {
        "encoded": True,  # normalizing the escapes of a signed URL would invalidate its signature
        "skip_auto_headers": ("Accept-Encoding",),  # a range must refer to the stored bytes
        # The default timeout limits the total time, which a large download may exceed.
        "timeout": ClientTimeout(sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS),
    }
