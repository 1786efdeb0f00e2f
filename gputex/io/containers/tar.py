"""Tar archives in the ustar, GNU and PAX formats, uncompressed or with gzip.

`tarfile` takes longer to parse a header than a worker takes to decode a tile, and retains every
header. This module finds and checks the headers of a block with NumPy.
"""

import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gputex.io.containers.archives import CORRUPT_SUFFIX, ArchiveFormat, Member
from gputex.io.containers.base import Container, check_member_size
from gputex.io.containers.caches import get_handle
from gputex.io.containers.streams import GZIP_SIGNATURE, DeflateStream, PlainStream
from gputex.io.rasters import UnreadableFileError

_RECORD_BYTES = 512
_BLOCK_BYTES = 4 << 20
# After a larger member, reading only the next headers is faster than reading a block.
_LARGE_MEMBER_BYTES, _SMALL_BLOCK_BYTES = 64 << 10, 8 << 10
_MAX_EXTENSION_BYTES = 1 << 20
_FILE_TYPES, _LINK_TYPES, _PAX_TYPE, _LONG_NAME_TYPE, _SPARSE_TYPE = b"\x0007", b"12", *b"xLS"
_PAX_RECORD = re.compile(rb"^\d+ (path|size|GNU\.sparse\.name)=(.*)$", re.MULTILINE)
_PAX_KEYS, _SHORT_PAX_BYTES = (b"path=", b"size="), 128
_LINK_REASON = "it is a link; create the archive with tar --dereference --hard-dereference"
_SPARSE_REASON = "it is a sparse file; create the archive without --sparse"


def _open_stream(file: BinaryIO) -> PlainStream:
    is_gzip = file.read(len(GZIP_SIGNATURE)) == GZIP_SIGNATURE
    return DeflateStream(file, is_gzip=True) if is_gzip else PlainStream(file)


def _read_member(container: Container, location: tuple[int, int]) -> bytes:
    offset, byte_count = location
    check_member_size(byte_count)
    stream = get_handle(container, _open_stream)
    if len(content := stream.read_range(offset, byte_count)) < byte_count:
        raise UnreadableFileError(f"{stream.error or 'the archive is truncated'}; copy it again")
    return content


class _Headers(NamedTuple):
    """The headers of a block, by column."""

    offsets: np.ndarray  # in the archive
    types: np.ndarray
    sizes: np.ndarray
    names: np.ndarray  # of bytes


def _list_members(container: Container) -> Iterator[Member]:
    """Yield the files of the archive. After a corrupt header, continue at the next valid one."""
    with container.open() as file:
        stream = _open_stream(file)
        parser, block_offset, block_bytes = _MemberParser(stream), 0, _BLOCK_BYTES
        has_end_marker = has_trailing_data = False
        while block := stream.read_range(block_offset, block_bytes):
            previous_offset = parser.next_offset
            yield from parser.parse_members(block, block_offset)
            remainder = block[max(0, parser.next_offset - block_offset) :]
            has_trailing_data &= parser.next_offset == previous_offset
            has_trailing_data |= remainder.count(0) < len(remainder)
            block_end = block_offset + len(block)
            has_end_marker = block_end >= parser.next_offset + _RECORD_BYTES
            is_large_member = parser.next_offset > block_end + _LARGE_MEMBER_BYTES
            block_bytes = _SMALL_BLOCK_BYTES if is_large_member else _BLOCK_BYTES
            block_offset = max(parser.next_offset, block_end)
        if not parser.next_offset:
            raise UnreadableFileError("it is not a tar archive; replace or remove it")
        if stream.error or has_trailing_data or not has_end_marker:
            reason = stream.error or "the end of the archive is truncated or corrupt"
            yield _create_corrupt_member(parser.next_offset, reason)


class _MemberParser:
    def __init__(self, stream: PlainStream) -> None:
        self._stream, self.next_offset = stream, 0  # where the next header is expected
        self._extension: dict[bytes, bytes] = {}  # PAX fields that apply to the next member

    def parse_members(self, block: bytes, block_offset: int) -> Iterator[Member]:
        content = np.frombuffer(block, np.uint8, len(block) // _RECORD_BYTES * _RECORD_BYTES)
        records = content.reshape(-1, _RECORD_BYTES)
        headers = _parse_headers(records, block_offset)
        count = self._count_simple_headers(headers, records, block_offset)
        if count:  # a Python loop over four headers per WebDataset sample would limit the rate
            offsets, types, sizes, names = (column[:count] for column in headers)
            self.next_offset = int(_get_next_offset(offsets[-1], sizes[-1]))
            is_file = types != _PAX_TYPE
            data_offsets = (offsets[is_file] + _RECORD_BYTES).tolist()
            locations = zip(data_offsets, sizes[is_file].tolist(), strict=True)
            texts = b"\0".join(names[is_file].tolist()).decode(errors="surrogateescape")
            yield from zip(texts.split("\0"), locations, strict=False)
        for offset, *fields in zip(*(column[count:].tolist() for column in headers), strict=True):
            if offset > self.next_offset:
                reason = f"the archive has no valid header before byte {offset}"
                yield _create_corrupt_member(self.next_offset, reason)
                self._extension = {}
            if offset >= self.next_offset:  # otherwise a member's content is itself an archive
                yield from self._parse_member(block, block_offset, offset, *fields)

    def _count_simple_headers(
        self, headers: _Headers, records: np.ndarray, block_offset: int
    ) -> int:
        """Count the leading, consecutive headers of files, and of PAX data that has no effect."""
        offsets, types, sizes, names = headers
        expected_offsets = np.append(self.next_offset, _get_next_offset(offsets, sizes))[:-1]
        data_indices = (offsets - block_offset) // _RECORD_BYTES + 1
        is_simple = (types == ord("0")) & (np.strings.str_len(names) == _count_nonzero_bytes(names))
        is_pax = (types == _PAX_TYPE) & (sizes <= _SHORT_PAX_BYTES) & (data_indices < len(records))
        content = _view_text(records[data_indices[is_pax], :_SHORT_PAX_BYTES])
        is_simple[is_pax] = np.logical_and(
            *(np.strings.find(content, key) < 0 for key in _PAX_KEYS)
        )
        is_simple &= (offsets == expected_offsets) & (not self._extension)
        return int(np.append(is_simple, False).argmin())

    def _parse_member(
        self, block: bytes, block_offset: int, offset: int, member_type: int, size: int, name: bytes
    ) -> Iterator[Member]:
        data_offset, extension = offset + _RECORD_BYTES, self._extension
        if member_type in (_PAX_TYPE, _LONG_NAME_TYPE):
            byte_count = min(size, _MAX_EXTENSION_BYTES)
            content = block[data_offset - block_offset : data_offset - block_offset + byte_count]
            if len(content) < byte_count:
                content = self._stream.read_range(data_offset, byte_count)
            is_pax = member_type == _PAX_TYPE
            extension.update(_PAX_RECORD.findall(content) if is_pax else [(b"path", content)])
        else:
            self._extension = {}
            name = extension.get(b"GNU.sparse.name", extension.get(b"path", name))
            if (digits := extension.get(b"size", b"")[:18]).isdigit():
                size = int(digits)
            text = name.decode(errors="surrogateescape").partition("\0")[0]
            if member_type == _SPARSE_TYPE or b"GNU.sparse.name" in extension:
                yield text, _SPARSE_REASON
            elif member_type in _LINK_TYPES:
                yield text, _LINK_REASON
            elif member_type in _FILE_TYPES:
                yield text, (data_offset, size)
        self.next_offset = _get_next_offset(offset, size)


def _get_next_offset(offset: Any, size: Any) -> Any:
    return offset + _RECORD_BYTES + size + -size % _RECORD_BYTES


def _create_corrupt_member(offset: int, reason: str) -> Member:
    return f"byte {offset}{CORRUPT_SUFFIX}", f"{reason}; copy or create the archive again"


def _parse_headers(records: np.ndarray, block_offset: int) -> _Headers:
    """Return the `records` that have the signature and the checksum of a header."""
    indices = np.flatnonzero(records[:, 257] == ord("u"))
    headers = records[indices]
    stored_checksums = _parse_octal(headers[:, 148:156])
    headers[:, 148:156] = ord(" ")
    # The sum of 256 bytes fits in 16 bits, which is faster than a wider dtype.
    checksums = headers.reshape(-1, 2, 256).sum(axis=2, dtype=np.uint16).sum(axis=1)
    is_valid = (checksums == stored_checksums) & (_view_text(headers[:, 257:262]) == b"ustar")
    sizes = _parse_octal(headers[:, 124:136])
    for index in np.flatnonzero(headers[:, 124] == 0x80):  # GNU tar's base 256, from 8 GB
        sizes[index] = int.from_bytes(headers[index, 129:136].tobytes())
    names = _view_text(headers[:, :100])
    if (has_prefix := (headers[:, 262] == 0) & (headers[:, 345] != 0)).any():  # only in ustar
        names = np.where(has_prefix, _view_text(headers[:, 345:500]) + b"/" + names, names)
    columns = block_offset + indices * _RECORD_BYTES, headers[:, 156], sizes, names
    return _Headers(*(column[is_valid] for column in columns))


def _count_nonzero_bytes(texts: np.ndarray) -> np.ndarray:
    return (texts.view(np.uint8).reshape(-1, texts.itemsize) != 0).sum(axis=1, dtype=np.uint16)


def _view_text(fields: np.ndarray) -> np.ndarray:
    return fields.view(f"S{fields.shape[1]}")[:, 0]


def _parse_octal(fields: np.ndarray) -> np.ndarray:
    values = np.zeros(len(fields), np.int64)
    for digits in np.ascontiguousarray(fields.T) - np.uint8(ord("0")):
        values = np.where(digits < 8, values * 8 + digits, values)
    return values


TAR_FORMAT = ArchiveFormat(_list_members, _read_member)
GZIP_TAR_FORMAT = TAR_FORMAT._replace(has_random_access=False)
