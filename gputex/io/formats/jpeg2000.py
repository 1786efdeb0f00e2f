"""JPEG 2000 files with any number of bands."""

import struct
from collections.abc import Iterator

import imagecodecs
import numpy as np

from gputex.io.blocks import Block
from gputex.io.formats.base import DecodedFile, ReadOptions, WholeImageFormat, check_pixel_count
from gputex.io.image_metadata import NO_METADATA
from gputex.io.masked_image import MaskedImage
from gputex.io.raster_views import AlphaBands
from gputex.io.rasters import check_decoded_size

_CODESTREAM_START, _CODESTREAM_END = b"\xff\x4f\xff\x51", b"\xff\xd9"
_CODING_STYLE_MARKER = b"\xff\x52"
_ALPHA_CHANNEL_TYPES = (1, 2)
# The UUID of a GeoJP2 box, and the label of a GMLJP2 box.
_GEOREFERENCE_MARKERS = (bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03"), b"gml.data")


class Jpeg2000Format(WholeImageFormat):
    suffixes = (".jp2",)
    signature = rb"\0\0\0\x0cjP  \r\n|\xff\x4f\xff\x51"
    three_band_metadata = NO_METADATA  # the bands may be any three of a satellite image

    def decode_content(self, content: bytes, options: ReadOptions) -> DecodedFile:
        is_codestream = content.startswith(_CODESTREAM_START)
        boxes = {b"jp2c": content} if is_codestream else dict(_iter_boxes(content))
        header_boxes = dict(_iter_boxes(boxes.get(b"jp2h", b"")))
        codestream = boxes.get(b"jp2c", b"")
        if not codestream.rstrip(b"\0").endswith(_CODESTREAM_END):
            raise EOFError("the JPEG 2000 data has no end marker")
        width, height, band_count, depth = struct.unpack_from(">II24xHB", codestream, 8)
        check_pixel_count(height, width)
        check_decoded_size(height * width * band_count * (depth % 128 // 8 + 1), "the image")
        # The palette is in the container, so the codestream alone has the indices.
        has_indices = b"pclr" in header_boxes and not options.converts_colors
        pixels = np.atleast_3d(imagecodecs.jpeg2k_decode(codestream if has_indices else content))
        channels = struct.iter_unpack(">HHH", header_boxes.get(b"cdef", b"")[2:])
        alpha_indices = [
            index
            for index, channel_type, _ in channels
            if channel_type in _ALPHA_CHANNEL_TYPES and not has_indices
        ]

        def read_bands(block: Block) -> np.ndarray:
            return pixels[block.get_slices()]

        shape = pixels.shape[:2]
        alpha = AlphaBands(alpha_indices, options.alpha, shape, read_bands, depth % 128 + 1)
        return DecodedFile([alpha.convert_to_mask(MaskedImage(pixels, None))])


def has_georeference_box(header: bytes) -> bool:
    return any(marker in header for marker in _GEOREFERENCE_MARKERS)


def has_component_transform(content: bytes) -> bool:
    """Return whether the codestream in `content` converts its components to RGB when decoded."""
    offset = content.index(_CODESTREAM_START) + 2
    while offset < len(content) and not content.startswith(_CODING_STYLE_MARKER, offset):
        offset += 2 + int.from_bytes(content[offset + 2 : offset + 4])
    return any(content[offset + 8 : offset + 9])


def _iter_boxes(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and payload of each box of a JP2 file or superbox."""
    offset = 0
    while offset + 8 <= len(content):
        size, box_type = struct.unpack_from(">I4s", content, offset)
        header_size = 16 if size == 1 else 8
        if size == 1:
            size = int.from_bytes(content[offset + 8 : offset + 16])
        end = offset + max(size, header_size) if size else len(content)
        if end > len(content):
            raise EOFError("a JPEG 2000 box is incomplete")
        yield box_type, content[offset + header_size : end]
        offset = end
