"""JPEG files and streams. A corrupt scan is an error, where libjpeg would fill it with gray."""

import re
from collections.abc import Iterator

import cv2
import imagecodecs
import numpy as np
import simplejpeg

from gputex.io.formats.base import (
    DecodedFile,
    ReadOptions,
    WholeImageFormat,
    check_lossless_labels,
    check_pixel_count,
)
from gputex.io.masked_image import MaskedImage

_EXIF_MARKER, _SCAN_MARKER, _END_MARKER = 0xE1, 0xDA, b"\xff\xd9"
_SEQUENTIAL_FRAME_MARKERS = (0xC0, 0xC1, 0xC9)
_PROGRESSIVE_FRAME_MARKERS, _LOSSLESS_FRAME_MARKERS = (0xC2, 0xCA), (0xC3, 0xCB)
_FRAME_MARKERS = {*_SEQUENTIAL_FRAME_MARKERS, *_PROGRESSIVE_FRAME_MARKERS, *_LOSSLESS_FRAME_MARKERS}
_COLOR_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}
# The libjpeg warnings that imply wrong pixels. Others concern only fields of the header.
_SCAN_ERROR = re.compile(
    r"(?i)premature end|bad (huffman|arithmetic) code|instead of RST|inconsistent progression"
    r"|(?P<count>\d+) extraneous bytes before marker 0xd(?P<marker>[0-79])"
)


class JpegFormat(WholeImageFormat):
    suffixes = (".jpg", ".jpeg", ".jfif")
    signature = rb"\xff\xd8\xff"

    def decode_content(self, content: bytes, options: ReadOptions) -> DecodedFile:
        check_lossless_labels(options, "JPEG")
        exif, marker, frame, end = b"", 0, b"", 0
        for marker, start, end in _iter_segments(content):
            if marker in _FRAME_MARKERS:
                frame = content[start:end]
                break
            if marker == _EXIF_MARKER and not exif and content.startswith(b"Exif\0", start):
                exif = content[start:end]
        if content.rfind(_END_MARKER) < end:
            raise EOFError("the JPEG data has no end marker")
        if not frame:
            return DecodedFile([_create_image(imagecodecs.jpeg8_decode(content))], exif)
        check_pixel_count(frame[1] << 8 | frame[2], frame[3] << 8 | frame[4])
        bit_depth, channel_count, pixels = frame[0], frame[5], None
        if bit_depth == 8 and marker not in _LOSSLESS_FRAME_MARKERS:
            pixels = decode_strictly(content, channel_count)
            if pixels is None:  # libjpeg reports only its first warning
                pixels = decode_strictly(_normalize_header(content), channel_count)
        if channel_count == 4:  # OpenCV converts Adobe's inverted CMYK
            flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
            if (pixels := cv2.imdecode(np.frombuffer(content, np.uint8), flags)) is None:
                raise ValueError("the CMYK data cannot be decoded")
        elif pixels is None:
            return DecodedFile([_create_image(imagecodecs.jpeg8_decode(content))], exif)
        return DecodedFile([MaskedImage(pixels, None)], exif)


def _create_image(pixels: np.ndarray) -> MaskedImage:
    return MaskedImage(np.atleast_3d(pixels), None)


def decode_strictly(
    content: bytes, channel_count: int, min_shape: tuple[int, int] = (0, 0)
) -> np.ndarray | None:
    """Decode an 8-bit JPEG stream, and raise `ValueError` if its scan is corrupt.

    Return None if it requires a more tolerant decoder, for example for a nonstandard header.
    A nonzero `min_shape` selects the smallest DCT scaling that yields at least that shape.
    """
    if channel_count not in _COLOR_SPACES:
        return None
    try:
        return simplejpeg.decode_jpeg(
            content,
            _COLOR_SPACES[channel_count],
            min_height=min_shape[0],
            min_width=min_shape[1],
            strict=True,
        )
    except ValueError as error:
        match = _SCAN_ERROR.search(str(error))
        if match and not (match["marker"] == "9" and _is_padded(content, int(match["count"]))):
            raise
    return None


def _normalize_header(content: bytes) -> bytes:
    """Return `content` without the header irregularities that cause harmless warnings."""
    header, end, is_sequential = bytearray(content[:2]), 0, False
    for marker, start, end in _iter_segments(content):
        segment = bytearray(content[start - 4 : end])
        is_sequential |= marker in _SEQUENTIAL_FRAME_MARKERS
        if segment.startswith(b"JFIF\0", 4):
            segment[9:10] = b"\1"  # the major version
        elif marker == _SCAN_MARKER and is_sequential:
            segment[-3:] = b"\0\x3f\0"  # the progression parameters, which some phones leave at 0
        header += segment
    return bytes(header) + content[end:]


def _is_padded(content: bytes, byte_count: int) -> bool:
    """Return whether zeros precede the end marker. Some cameras pad the scan in this way."""
    return bytes(byte_count) + _END_MARKER in content


def _iter_segments(content: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker and the payload's start and end for each segment up to the first scan."""
    offset, marker = 2, 0
    while marker != _SCAN_MARKER and 0 < (offset := content.find(255, offset)) < len(content) - 4:
        marker = content[offset + 1]
        if marker in (0, 255):  # padding
            offset += 1
            continue
        start, offset = offset + 4, offset + 2 + (content[offset + 2] << 8 | content[offset + 3])
        yield marker, start, offset
