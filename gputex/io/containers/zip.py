"""Zip archives, including Zip64.

`zipfile` loads the entire central directory in every process that opens an archive, at about 500
bytes per member. This module streams the directory once, and a worker reads only its members.
"""

import bz2
import struct
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

from gputex.io.containers.archives import CORRUPT_SUFFIX, ArchiveFormat, Member
from gputex.io.containers.base import Container, check_member_size
from gputex.io.containers.caches import get_handle
from gputex.io.containers.streams import PlainStream
from gputex.io.rasters import UnreadableFileError

STORED, DEFLATED = 0, 8
_DECOMPRESSORS: dict[int, Any] = {
    DEFLATED: partial(zlib.decompressobj, -15),
    12: bz2.BZ2Decompressor,
}
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_CENTRAL_HEADER = struct.Struct("<4s4xHH4xIIIHHH8xI")
_END_RECORD, _ZIP64_END_RECORD = struct.Struct("<12xII2x"), struct.Struct("<4s36xQQ20x")
_ZIP64_MARKER, _ENCRYPTED_FLAG = 0xFFFFFFFF, 1
_MAX_HEADER_BYTES, _BLOCK_BYTES = _CENTRAL_HEADER.size + (3 << 16), 1 << 20

type ZipLocation = tuple[int, int, int, int, int]
"""The offset of the local header, the compressed size, the size, the method and the CRC-32."""


def find_member_data(stream: PlainStream, header_offset: int) -> int:
    header = stream.read_range(header_offset, _LOCAL_HEADER.size)
    if len(header) < _LOCAL_HEADER.size or not header.startswith(b"PK\3\4"):
        raise UnreadableFileError("its header in the archive is corrupt; copy the archive again")
    return header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(header)[1:])


def _read_member(container: Container, location: ZipLocation) -> bytes:
    header_offset, compressed_size, size, method, checksum = location
    check_member_size(max(size, compressed_size))
    stream = get_handle(container, PlainStream)
    content = stream.read_range(find_member_data(stream, header_offset), compressed_size)
    if method != STORED:
        content = _DECOMPRESSORS[method]().decompress(content, size + 1)
    if len(content) != size or zlib.crc32(content) != checksum:
        raise UnreadableFileError("it is corrupt (wrong size or CRC-32); copy the archive again")
    return content


def _list_members(container: Container) -> Iterator[Member]:
    with container.open() as file:
        offset, end, archive_offset = _find_central_directory(file)
        block, position = b"", 0
        while offset + position < end:
            if len(block) - position < _MAX_HEADER_BYTES and offset + len(block) < end:
                offset, position = offset + position, 0
                block = PlainStream(file).read_range(offset, min(_BLOCK_BYTES, end - offset))
            try:
                name, location, position = _parse_header(block, position, archive_offset)
            except struct.error:
                reason = "the central directory is corrupt; copy or create the archive again"
                yield f"byte {offset + position}{CORRUPT_SUFFIX}", reason
                if (next_position := block.find(b"PK\1\2", position + 1)) < 0:
                    return
                position = next_position
            else:
                if not name.endswith("/"):
                    yield name, location


def _parse_header(
    block: bytes, position: int, archive_offset: int
) -> tuple[str, ZipLocation | str, int]:
    """Return the name and location of the member at `position`, and the next position."""
    (
        signature, flags, method, checksum, compressed_size, size,
        name_length, extra_length, comment_length, header_offset,
    ) = _CENTRAL_HEADER.unpack_from(block, position)  # fmt: skip
    if signature != b"PK\1\2":
        raise struct.error
    name_end = position + _CENTRAL_HEADER.size + name_length
    encoded_name = block[name_end - name_length : name_end]
    try:
        name = encoded_name.decode()  # many tools write UTF-8 without the flag that declares it
    except UnicodeDecodeError:
        name = encoded_name.decode("cp437")
    if _ZIP64_MARKER in (size, compressed_size, header_offset):
        size, compressed_size, header_offset = _read_zip64_fields(
            block[name_end : name_end + extra_length], [size, compressed_size, header_offset]
        )
    location: ZipLocation | str
    if flags & _ENCRYPTED_FLAG:
        location = "it is encrypted; extract the archive"
    elif method != STORED and method not in _DECOMPRESSORS:
        location = f"its compression method {method} is unsupported; use Deflate, or extract it"
    else:
        location = archive_offset + header_offset, compressed_size, size, method, checksum
    name = name.replace("\\", "/").partition("\0")[0]
    return name, location, name_end + extra_length + comment_length


def _read_zip64_fields(extra: bytes, values: list[int]) -> list[int]:
    position = 0
    while (field := struct.unpack_from("<HH", extra, position))[0] != 1:
        position += 4 + field[1]
    fields = iter(struct.unpack_from(f"<{values.count(_ZIP64_MARKER)}Q", extra, position + 4))
    return [next(fields) if value == _ZIP64_MARKER else value for value in values]


def _find_central_directory(file: BinaryIO) -> tuple[int, int, int]:
    """Return its start and end, and the size of any data that precedes the archive."""
    file_size = file.seek(0, 2)
    tail_offset = max(0, file_size - (1 << 16) - _END_RECORD.size - _ZIP64_END_RECORD.size)
    tail = PlainStream(file).read_range(tail_offset, file_size - tail_offset)
    position = tail.rfind(b"PK\5\6", 0, max(0, len(tail) - _END_RECORD.size + 4))
    if position >= 0:
        size, stored_offset = _END_RECORD.unpack_from(tail, position)
        zip64_position = position - _ZIP64_END_RECORD.size  # includes the Zip64 locator
        if zip64_position >= 0 and tail.startswith(b"PK\6\6", zip64_position):
            position = zip64_position
            _, size, stored_offset = _ZIP64_END_RECORD.unpack_from(tail, position)
        if (start := tail_offset + position - size) >= stored_offset:
            return start, start + size, start - stored_offset
    raise UnreadableFileError("it is truncated, or is not a zip archive; copy it again")


ZIP_FORMAT = ArchiveFormat(_list_members, _read_member)
