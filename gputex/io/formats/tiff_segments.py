"""Decodes blocks of a TIFF page from its strips or tiles. Incomplete data is an error."""

import logging
import math
import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import product
from typing import Any

import cv2
import imagecodecs
import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC

from gputex.arithmetic import divide_up
from gputex.io.blocks import Block
from gputex.io.formats.jpeg import decode_strictly
from gputex.io.formats.jpeg2000 import has_component_transform
from gputex.io.formats.tiff_colors import convert_ycbcr
from gputex.io.mapped_files import read_array_slice
from gputex.io.rasters import UnreadableFileError, check_decoded_size

SEGMENT_CACHE_BYTES = 128 << 20  # for decoded tiles or strips that adjacent blocks both read
_JPEG_2000_COMPRESSIONS = (33003, 33004, 33005, 34712)
_ADOBE_RGB_SEGMENT = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\0"  # declares no color transform
# The tags that determine the pixels, their validity or their position.
_PIXEL_TAGS = (258, 270, 273, 279, 282, 283, 320, 324, 325, 330, 338, 339, 347, 529, 532)
_GIS_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 42112, 42113, 50844)
_DATA_LOSS_MESSAGE = re.compile(
    r"truncated (?P<segment>strip|tile)|TiffTag (?P<tag>"
    + "|".join(map(str, _PIXEL_TAGS + _GIS_TAGS))
    + r") @\d+> invalid"
)
_is_reading = ContextVar("is_reading_tiff", default=False)


def _filter_log_record(record: logging.LogRecord) -> bool:
    """Raise where tifffile only logs that it pads a segment or omits a required tag."""
    if _is_reading.get() and (match := _DATA_LOSS_MESSAGE.search(record.getMessage())):
        raise EOFError(
            f"a {match['segment']} is incomplete"
            if match["segment"]
            else f"the value of TIFF tag {match['tag']} is missing"
        )
    return not _is_reading.get()


logging.getLogger("tifffile").addFilter(_filter_log_record)


@contextmanager
def raise_on_data_loss() -> Iterator[None]:
    """Convert tifffile's log messages about missing data to errors, and discard its others."""
    logger = logging.getLogger("tifffile")
    if not logger.isEnabledFor(logging.ERROR):
        logger.disabled = False
        logger.setLevel(logging.ERROR)
    token = _is_reading.set(True)
    try:
        yield
    finally:
        _is_reading.reset(token)


class PageReader:
    """Reads the samples of one page as a (row_count, column_count, sample_count) array."""

    def __init__(self, page: Any, cache_bytes: int = SEGMENT_CACHE_BYTES) -> None:
        self._page, self._cache_bytes = page, cache_bytes
        self._keyframe = keyframe = page.keyframe
        self._plane_count, depth, row_count, column_count, self._sample_count = keyframe.shaped
        self.shape = row_count, column_count
        if depth > 1:
            raise UnreadableFileError("the page is a volume; save the file with one page per slice")
        if keyframe.dtype is None or keyframe.dtype.kind == "c":
            raise UnreadableFileError(
                f"its sample format ({keyframe.dtype or keyframe.sampleformat}, "
                f"{keyframe.bitspersample} bits) is unsupported; save it as integers or floats"
            )
        if not row_count * column_count or len(page.dataoffsets) < math.prod(keyframe.chunked):
            raise UnreadableFileError(
                f"the header declares {row_count:,} x {column_count:,} pixels, but the pixel data "
                "is missing"
            )
        self.segment_shape: tuple[int, int] = (
            (keyframe.tilelength, keyframe.tilewidth)
            if keyframe.is_tiled
            else (keyframe.rowsperstrip, column_count)
        )
        self._grid_shape = tuple(map(divide_up, self.shape, self.segment_shape))
        self.is_raw = bool(
            keyframe.is_final
            and page.dataoffsets[0]
            and sum(page.databytecounts) >= keyframe.nbytes
        )
        """Whether any block can be read directly, without decoding segments."""
        self.fill_value: Any = 0  # for the segments that a sparse file omits
        self._segment_cache: OrderedDict[int, np.ndarray] = OrderedDict()
        self._segment_errors: dict[int, Exception] = {}
        self._decoded_shape = 0, 0  # of a JPEG segment; 0 is the stored size

    def clear_cache(self) -> None:
        self._segment_cache.clear()

    def read(self, block: Block) -> np.ndarray:
        channel_count = self._plane_count * self._sample_count
        if not math.prod(block.shape):
            return np.empty((*block.shape, channel_count), self._keyframe.dtype)
        if self.is_raw:
            file = self._page.parent
            planes = read_array_slice(
                file.filehandle,
                self._page.dataoffsets[0],
                (self._plane_count, *self.shape, self._sample_count),
                self._keyframe.dtype.newbyteorder(file.byteorder),
                (slice(None), *block.get_slices(), slice(None)),
            )
        else:
            with raise_on_data_loss():
                planes = self._assemble_segments(block)
        return planes.transpose(1, 2, 0, 3).reshape(*block.shape, channel_count)

    def _assemble_segments(self, block: Block) -> np.ndarray:
        dtype, (height, width) = self._keyframe.dtype, self.segment_shape
        check_decoded_size(height * width * self._sample_count * dtype.itemsize, "each strip")
        grid_height, grid_width = self._grid_shape
        planes = np.empty((self._plane_count, *block.shape, self._sample_count), dtype)
        # A block that is aligned to segments has no segment in common with adjacent blocks.
        is_cached = block.shape != self.shape and any(
            edge % side for edge, side in zip(block, self.segment_shape * 2, strict=True)
        )
        for plane_index, (row, target_rows, rows), (column, target_columns, columns) in product(
            range(self._plane_count),
            _list_overlaps(block.top, block.bottom, height),
            _list_overlaps(block.left, block.right, width),
        ):
            segment_index = (plane_index * grid_height + row) * grid_width + column
            segment = self._get_segment(segment_index, is_cached)
            planes[plane_index, target_rows, target_columns] = (
                self.fill_value if segment is None else segment[rows, columns]
            )
        return planes

    def _get_segment(self, segment_index: int, is_cached: bool) -> np.ndarray | None:
        if segment_index in self._segment_errors:  # many output tiles can overlap one large strip
            raise self._segment_errors[segment_index].with_traceback(None)
        if segment_index in self._segment_cache:
            self._segment_cache.move_to_end(segment_index)
            return self._segment_cache[segment_index]
        try:
            segment = self._read_segment(segment_index)
        except Exception as error:
            self._segment_errors[segment_index] = error
            raise
        if is_cached and segment is not None:
            self._segment_cache[segment_index] = segment
            # A block can overlap two strips of each plane, however large they are.
            capacity = max(2 * self._plane_count, self._cache_bytes // segment.nbytes)
            if len(self._segment_cache) > capacity:
                self._segment_cache.popitem(last=False)
        return segment

    def _read_segment(self, segment_index: int) -> np.ndarray | None:
        """Return the decoded segment, or None if a sparse file omits it."""
        page, keyframe, file = self._page, self._keyframe, self._page.parent.filehandle
        offset, byte_count = page.dataoffsets[segment_index], page.databytecounts[segment_index]
        if not byte_count and (keyframe.is_tiled or not offset):
            return None
        if not (offset and byte_count) or offset + byte_count > file.size:
            raise EOFError("the pixel data is incomplete")
        file.seek(offset)
        content, segment = file.read(byte_count), None
        if keyframe.compression == COMPRESSION.JPEG:
            segment = self._decode_jpeg(content)
        elif keyframe.compression in _JPEG_2000_COMPRESSIONS:
            segment = self._decode_ycbcr_jpeg_2000(content)
        if segment is not None:
            return segment
        jpeg_arguments = {"jpegtables": page.jpegtables, "jpegheader": keyframe.jpegheader}
        return keyframe.decode(content, segment_index, **jpeg_arguments)[0][0]

    def _decode_jpeg(self, content: bytes) -> np.ndarray | None:
        """Decode an 8-bit gray or color segment, with the check for a corrupt scan."""
        keyframe, tables = self._keyframe, self._page.jpegtables or b""
        if keyframe.bitspersample != 8 or keyframe.jpegheader:
            return None
        is_rgb = keyframe.photometric == PHOTOMETRIC.RGB and not keyframe.is_jfif
        stream = content[:2] + _ADOBE_RGB_SEGMENT * is_rgb + tables[2:-2] + content[2:]
        segment = decode_strictly(stream, self._sample_count, self._decoded_shape)
        has_expected_width = segment is not None and segment.shape[1] == self.segment_shape[1]
        return segment if has_expected_width and self._sample_count < 4 else None

    def _decode_ycbcr_jpeg_2000(self, content: bytes) -> np.ndarray | None:
        """Decode a segment whose color space only the TIFF tags declare, as in Aperio slides."""
        keyframe = self._keyframe
        is_ycbcr = keyframe.photometric == PHOTOMETRIC.YCBCR or (
            keyframe.compression == COMPRESSION.APERIO_JP2000_YCBC and content.startswith(b"\xff")
        )
        if not is_ycbcr or self._sample_count != 3 or has_component_transform(content):
            return None
        return convert_ycbcr(keyframe, imagecodecs.jpeg2k_decode(content, keepcolorspace=True))


class ReducedJpegReader(PageReader):
    """Reads a page of JPEG tiles at 1 / `factor` of its size, by DCT scaling."""

    def __init__(self, page: Any, cache_bytes: int, factor: int) -> None:
        super().__init__(page, cache_bytes)
        self.shape = self.shape[0] // factor, self.shape[1] // factor
        height, width = self.segment_shape
        self._decoded_shape = self.segment_shape = height // factor, width // factor
        self._factor = factor

    def _read_segment(self, segment_index: int) -> np.ndarray | None:
        segment = super()._read_segment(segment_index)
        if segment is None or segment.shape[:2] == self.segment_shape:
            return segment
        scale = 1 / self._factor  # the tolerant decoder returned the stored size
        return np.atleast_3d(
            cv2.resize(segment, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        )


def _list_overlaps(start: int, stop: int, side: int) -> list[tuple[int, slice, slice]]:
    """Return each segment's index, and its overlap relative to `start` and to the segment."""
    overlaps = []
    for index in range(start // side, divide_up(stop, side)):
        origin = index * side
        low, high = max(start, origin), min(stop, origin + side)
        overlaps.append(
            (index, slice(low - start, high - start), slice(low - origin, high - origin))
        )
    return overlaps
