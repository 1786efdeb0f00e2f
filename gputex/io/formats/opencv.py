"""BMP, GIF, WebP, PNM and the other formats that OpenCV decodes."""

import re
import struct
from io import BytesIO
from typing import Any

import cv2
import numpy as np

from gputex.io.formats.base import (
    DecodedFile,
    ReadOptions,
    WholeImageFormat,
    check_lossless_labels,
    check_pixel_count,
)
from gputex.io.masked_image import MaskedImage
from gputex.io.rasters import UnreadableFileError, check_decoded_size

_BMP_FILE_HEADER_BYTES, _BMP_CORE_HEADER_BYTES = 14, 12
_ASCII_PNM_HEADER = re.compile(rb"P[23](?:(?:\s|#[^\r\n]*+)++(\d++)){3}")


class BmpFormat(WholeImageFormat):
    suffixes = (".bmp",)
    signature = rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0"

    def decode_content(self, content: bytes, options: ReadOptions) -> DecodedFile:
        if not options.converts_colors:
            content = _replace_bmp_palette(content)
        return DecodedFile([convert_to_rgb(decode_frames(content)[0], options)])


class GifFormat(WholeImageFormat):
    suffixes = (".gif",)
    signature = rb"GIF8[79]a"

    def decode_content(self, content: bytes, options: ReadOptions) -> DecodedFile:
        frame_count = _count_gif_frames(content)
        check_pixel_count(*struct.unpack_from("<HH", content, 6))
        if not options.converts_colors:
            from PIL.GifImagePlugin import GifImageFile

            return DecodedFile([read_palette_indices(GifImageFile(BytesIO(content)))])
        frames = decode_frames(content, frame_count)
        return DecodedFile([convert_to_rgb(frame, options) for frame in frames])


class WebpFormat(WholeImageFormat):
    suffixes = (".webp",)
    signature = rb"RIFF.{4}WEBP"

    def decode_content(self, content: bytes, options: ReadOptions) -> DecodedFile:
        end, offset, frame_count, exif = 8 + int.from_bytes(content[4:8], "little"), 12, 0, b""
        if end > len(content):
            raise EOFError("the WebP data is incomplete")
        while offset + 8 <= end:
            chunk_type, size = struct.unpack_from("<4sI", content, offset)
            frame_count += chunk_type == b"ANMF"
            if chunk_type == b"VP8 ":
                check_lossless_labels(options, "its WebP")
            elif chunk_type == b"EXIF":
                exif = content[offset + 8 : offset + 8 + size]
            offset += 8 + size + size % 2
        frames = decode_frames(content, frame_count)
        return DecodedFile([convert_to_rgb(frame, options) for frame in frames], exif)


class PnmFormat(WholeImageFormat):
    suffixes = (".pbm", ".pgm", ".ppm", ".pnm")
    signature = rb"P[1-7Ff]\s"

    def decode_content(self, content: bytes, options: ReadOptions) -> DecodedFile:
        # OpenCV rescales the values of an ASCII file to its maxval, but not those of a binary file.
        if (header := _ASCII_PNM_HEADER.match(content)) and int(header[1]) < 255:
            content = content[: header.start(1)] + b"255" + content[header.end(1) :]
        return DecodedFile([convert_to_rgb(decode_frames(content)[0], options)])


class OtherOpenCvFormat(WholeImageFormat):
    """AVIF, Radiance HDR and Sun raster files."""

    suffixes = ()
    signature = rb".{4}ftypavif|#\?(?:RADIANCE|RGBE)|\x59\xa6\x6a\x95"

    def decode_content(self, content: bytes, options: ReadOptions) -> DecodedFile:
        return DecodedFile([convert_to_rgb(decode_frames(content)[0], options)])


def decode_frames(content: bytes, frame_count: int = 1) -> list[np.ndarray]:
    """Return the frames of `content` in BGR order. `frame_count` is what the file declares."""
    encoded_bytes = np.frombuffer(content, np.uint8)
    frames: Any = [cv2.imdecode(encoded_bytes, cv2.IMREAD_UNCHANGED)]
    if frames[0] is None:
        raise ValueError("the pixel data is incomplete or invalid")
    if frame_count > 1:
        check_decoded_size(frames[0].nbytes * frame_count, "the image")
        frames = cv2.imdecodemulti(encoded_bytes, cv2.IMREAD_UNCHANGED)[1]
        if len(frames) < frame_count:
            raise ValueError(f"only {len(frames)} of its {frame_count} frames can be decoded")
    return list(frames)


def convert_to_rgb(frame: np.ndarray, options: ReadOptions, is_gray: bool = False) -> MaskedImage:
    """Convert a frame from `decode_frames`. Alpha is a mask unless ``options.alpha`` is "band"."""
    if frame.ndim == 2:
        return MaskedImage(frame[..., None], None)
    pixels = frame[..., :1] if is_gray else cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
    if frame.shape[2] < 4:
        return MaskedImage(pixels, None)
    if options.alpha == "band":
        return MaskedImage(np.concatenate([pixels, frame[..., 3:]], axis=2), None)
    return MaskedImage.from_mask(pixels, frame[..., 3:] > 0)


def read_palette_indices(image: Any) -> MaskedImage:
    """Return the palette indices of the Pillow `image`. OpenCV can return only the colors.

    Create `image` with its plugin class, because ``Image.open`` has a lower size limit than gputex.
    """
    with image:
        if image.n_frames > 1:
            raise UnreadableFileError(
                f"it contains {image.n_frames} frames, expected 1; save only one frame"
            )
        return MaskedImage(np.atleast_3d(np.asarray(image)), None)


def _replace_bmp_palette(content: bytes) -> bytes:
    """Return `content` with a palette whose gray value equals its index, if it has a palette."""
    pixel_offset, header_size = struct.unpack_from("<II", content, 10)
    entry_size, depth_offset = (3, 24) if header_size == _BMP_CORE_HEADER_BYTES else (4, 28)
    if (bit_depth := content[depth_offset]) > 8:
        return content
    start = _BMP_FILE_HEADER_BYTES + header_size
    entry_count = min(1 << bit_depth, (pixel_offset - start) // entry_size)
    palette = np.arange(entry_count, dtype=np.uint8).repeat(entry_size).tobytes()
    return content[:start] + palette + content[start + len(palette) :]


def _count_gif_frames(content: bytes) -> int:
    """Count the frames before the trailer. OpenCV omits those of a truncated file silently."""

    def get_palette_size(flags: int) -> int:
        return 6 << (flags & 7) if flags & 128 else 0

    try:
        frame_count, offset = 0, 13 + get_palette_size(content[10])
        while (block_type := content[offset]) != ord(";"):
            if block_type == ord(","):
                frame_count += 1
                offset += 11 + get_palette_size(content[offset + 9])
            elif block_type == ord("!"):
                offset += 2
            while size := content[offset]:
                offset += size + 1
            offset += 1
    except IndexError:
        raise EOFError("the GIF data has no trailer") from None
    return frame_count
