"""PNG files, including animations and palette indices."""

import struct
from io import BytesIO

import imagecodecs
import numpy as np

from gputex.io.formats.base import DecodedFile, ReadOptions, WholeImageFormat, check_pixel_count
from gputex.io.formats.opencv import convert_to_rgb, decode_frames, read_palette_indices
from gputex.io.masked_image import MaskedImage

_GRAY, _RGB, _PALETTE, _GRAY_ALPHA = 0, 2, 3, 4  # color types
_END_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"
_FILE_HEADER, _CHUNK_HEADER = struct.Struct(">16xIIBB"), struct.Struct(">I4s")
_SECOND_CHUNK_OFFSET = 33


class PngFormat(WholeImageFormat):
    suffixes = (".png",)
    signature = rb"\x89PNG\r\n"

    def decode_content(self, content: bytes, options: ReadOptions) -> DecodedFile:
        if content.rfind(_END_CHUNK) < 0:
            raise EOFError("the PNG data has no end chunk")
        width, height, bit_depth, color_type = _FILE_HEADER.unpack_from(content)
        check_pixel_count(height, width)
        chunks = _read_leading_chunks(content)
        exif = chunks.get(b"eXIf", b"")
        is_plain = not (b"tRNS" in chunks or b"acTL" in chunks)
        if is_plain and bit_depth == 8 and color_type in (_GRAY, _RGB):
            # imagecodecs returns the same pixels as OpenCV, in RGB order and in half the time.
            pixels = imagecodecs.png_decode(content)
            pixels = pixels if pixels.ndim == 3 else pixels[..., None]
            return DecodedFile([MaskedImage(pixels, None)], exif)
        if color_type == _PALETTE and not options.converts_colors:
            from PIL.PngImagePlugin import PngImageFile

            return DecodedFile([read_palette_indices(PngImageFile(BytesIO(content)))], exif)
        frames = decode_frames(content, int.from_bytes(chunks.get(b"acTL", b"\1")[:4]))
        if color_type != _GRAY or frames[0].ndim > 2:
            is_gray = color_type in (_GRAY, _GRAY_ALPHA)
            return DecodedFile([convert_to_rgb(frame, options, is_gray) for frame in frames], exif)
        return DecodedFile(
            [_convert_gray(frame, bit_depth, chunks.get(b"tRNS"), options) for frame in frames],
            exif,
        )


def _read_leading_chunks(content: bytes) -> dict[bytes, bytes]:
    """Return the payload of each chunk between the header and the pixel data, by its type."""
    chunks, offset = {}, _SECOND_CHUNK_OFFSET
    size, chunk_type = _CHUNK_HEADER.unpack_from(content, offset)
    while chunk_type != b"IDAT":
        chunks[chunk_type] = content[offset + 8 : offset + 8 + size]
        offset += size + 12
        size, chunk_type = _CHUNK_HEADER.unpack_from(content, offset)
    return chunks


def _convert_gray(
    pixels: np.ndarray, bit_depth: int, transparent_value: bytes | None, options: ReadOptions
) -> MaskedImage:
    """Convert a gray frame. OpenCV scales 1, 2 or 4 bits to 8, and ignores `transparent_value`."""
    gain, pixels = max(1, 255 // (2**bit_depth - 1)), pixels[..., None]
    valid = pixels != gain * int.from_bytes(transparent_value) if transparent_value else None
    return MaskedImage.from_mask(pixels if options.converts_colors else pixels // gain, valid)
