"""A loopback server that serves a directory over HTTP, or as the buckets of an S3 endpoint."""

import base64
import os
import re
import sys
import threading
from hashlib import md5
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

_KEYS_PER_PAGE = 20


class Request(NamedTuple):
    method: str
    path: str
    query: str
    user: str  # user:password, or the access key of S3


class ObjectServer(ThreadingHTTPServer):
    """Set `get_fault` to return an HTTP status, "truncate" or "login" for a failing `Request`."""

    request_queue_size = 128

    def __init__(self, directory, is_s3=False):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.directory, self.is_s3, self.supports_ranges = Path(directory).resolve(), is_s3, True
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        self.requests, self.sent_bytes, self.get_fault = [], 0, lambda request: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(*arguments)


class _Handler(SimpleHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def __init__(self, connection, address, server):
        super().__init__(connection, address, server, directory=server.directory)

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        request = Request(self.command, unquote(url.path), url.query, self._get_user())
        self.server.requests.append(request)
        path = self.server.directory / request.path.lstrip("/")
        if isinstance(fault := self.server.get_fault(request), int):
            code = "AccessDenied" if fault == 403 else "ServiceUnavailable"
            self._send(fault, f"<Error><Code>{code}</Code></Error>".encode())
        elif fault == "login":
            self._send(302, b"", {"Location": "/"})
        elif path.is_file():
            self._send_file(path.read_bytes(), fault == "truncate")
        elif self.server.is_s3 and "list-type" in url.query and path.is_dir():
            self._send_keys(path, dict(parse_qsl(url.query)))
        elif self.server.is_s3:
            is_bucket = path.is_dir() and path.parent == self.server.directory
            self._send(200 if is_bucket else 404, b"<Error><Code>NoSuchKey</Code></Error>")
        else:
            getattr(super(), f"do_{self.command}")()  # an index page, a redirect, or status 404

    do_HEAD = do_GET

    def _get_user(self):
        authorization = self.headers.get("Authorization", "")
        if authorization.startswith("Basic "):
            return base64.b64decode(authorization[6:]).decode()
        return authorization.partition("Credential=")[2].partition("/")[0]

    def _send_file(self, content, is_truncated):
        status, headers = 200, {"ETag": f'"{md5(content).hexdigest()}"'}
        match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if match and self.server.supports_ranges:
            start, end = int(match[1]), min(len(content), int(match[2] or len(content)) + 1)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
            status, content = 206, content[start:end]
        self._send(status, content, headers, is_truncated)

    def _send_keys(self, bucket, parameters):
        """Answer ListObjectsV2, with pagination."""
        prefix, elements = parameters.get("prefix", ""), {}
        for path in filter(Path.is_file, bucket.rglob("*")):
            if not (key := path.relative_to(bucket).as_posix()).startswith(prefix):
                continue
            if "delimiter" in parameters and (end := key.find("/", len(prefix)) + 1):
                element = f"<CommonPrefixes><Prefix>{escape(key[:end])}</Prefix></CommonPrefixes>"
                elements[key[:end]] = element
            else:
                elements[key] = (
                    f"<Contents><Key>{escape(key)}</Key><Size>{os.path.getsize(path)}</Size>"
                    f'<ETag>"{md5(path.read_bytes()).hexdigest()}"</ETag></Contents>'
                )
        start = int(parameters.get("continuation-token", 0))
        page = [elements[key] for key in sorted(elements)[start : start + _KEYS_PER_PAGE]]
        if (end := start + len(page)) < len(elements):
            page += [
                f"<IsTruncated>true</IsTruncated><NextContinuationToken>{end}"
                "</NextContinuationToken>"
            ]
        self._send(200, f"<ListBucketResult>{''.join(page)}</ListBucketResult>".encode())

    def _send(self, status, content, headers=(), is_truncated=False):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.close_connection |= is_truncated
            self.server.sent_bytes += len(content)
            self.wfile.write(content[: len(content) // 2] if is_truncated else content)
