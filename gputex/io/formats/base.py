"""The interface of an image file format."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gputex.errors import InputError, reraise_remote_error
from gputex.io.entries import InputEntry
from gputex.io.formats.sidecars import has_external_georeference
from gputex.io.image_metadata import NO_METADATA, ImageMetadata
from gputex.io.masked_image import MaskedImage
from gputex.io.pixel_sizes import TargetSize
from gputex.io.raster_views import ORIENTATIONS, orient_image
from gputex.io.rasters import Raster, UnreadableFileError

_BUFFER_BYTES, _ORIENTATION_TAG = 4096, 274
_MAX_PIXELS, _MAX_SIDE = 1 << 30, 1 << 20  # OpenCV's limits
_SIZE_LIMIT_REASON = (
    "the image exceeds 2^30 pixels, or 2^20 pixels per side; "
    "save it as TIFF or .npy, which have no such limit"
)
_OUT_OF_MEMORY_MESSAGE = re.compile(r"(?i)(out of|insufficient) memory|(cannot|failed to) allocate")
_UNSUPPORTED_MESSAGE = re.compile(
    r"(?i)unsupported(?! marker)|not supported|not a known|requires the|not recognized as"
)


class ReadOptions(NamedTuple):
    level: int = 0  # the pyramid level
    channel_axis: int | None = None  # 0 also reads the pages of a TIFF as channels
    converts_colors: bool = True  # false for labels and masks, whose stored values are needed
    nodata: float | None = None  # marks invalid pixels, in addition to what the file declares
    alpha: str | None = None  # "mask" or "band"; None decides from the values
    pixel_size: TargetSize | None = None  # resamples from the best level; requires level 0


class Volume(NamedTuple):
    image: MaskedImage  # with axes (slice, row, column, channel)
    affine: np.ndarray | None = None
    metadata: ImageMetadata = NO_METADATA


class ImageFormat:
    """An image file format. A subclass overrides the methods that its format supports."""

    signature: ClassVar[bytes]
    """A regular expression without groups that matches the start of a file in this format."""
    suffixes: ClassVar[tuple[str, ...]]
    is_listed: ClassVar[bool] = True
    """Whether directory listings include this format. If not, a file must be passed by path."""
    supports_block_reads: ClassVar[bool] = True
    """Whether a block can be read without decoding the full image."""
    is_memory_mapped: ClassVar[bool] = False
    """Whether files are arrays whose axes the caller selects, instead of `open_rasters`."""

    def open_rasters(
        self, entry: InputEntry, options: ReadOptions, resources: ExitStack
    ) -> Sequence[Raster]:
        """Return the images of `entry`, which stays open until `resources` is closed."""
        raise NotImplementedError

    def read_volume(self, entry: InputEntry, options: ReadOptions) -> Volume:
        raise UnreadableFileError("a volume must be a multi-page TIFF, .npy or NIfTI file")

    def has_embedded_georeference(self, entry: InputEntry) -> bool:
        return False


class DecodedFile(NamedTuple):
    frames: list[MaskedImage]  # in the stored orientation
    exif: bytes = b""


class WholeImageFormat(ImageFormat):
    """A format whose files are decoded completely, from bytes."""

    supports_block_reads = False
    three_band_metadata: ClassVar[ImageMetadata] = ImageMetadata(
        band_colors=("red", "green", "blue")
    )

    def get_metadata(self, image: MaskedImage) -> ImageMetadata:
        return self.three_band_metadata if image.pixels.shape[2] == 3 else NO_METADATA

    def decode_content(self, content: bytes, options: ReadOptions) -> DecodedFile:
        raise NotImplementedError

    def decode_images(
        self, entry: InputEntry, content: bytes, options: ReadOptions
    ) -> list[MaskedImage]:
        """Return the image of `entry`, or all frames if it is an animation."""
        check_level_is_zero(options)
        frames, exif = self.decode_content(content, options)
        orientation = exif and _read_exif_orientation(exif)
        # A georeference defines the orientation of the stored pixels.
        if orientation in ORIENTATIONS and not has_external_georeference(entry):
            return [orient_image(frame, orientation) for frame in frames]
        return frames


def _read_exif_orientation(exif: bytes) -> Any:
    """Return the orientation tag of the first directory of `exif`, or None if it has none."""
    # Pillow's parser takes longer than the decoding of a small tile.
    exif = exif.removeprefix(b"Exif\0\0")
    order: Any = "little" if exif.startswith(b"II") else "big"
    start = int.from_bytes(exif[4:8], order) + 2
    end = min(len(exif), start + 12 * int.from_bytes(exif[start - 2 : start], order))
    for offset in range(start, end, 12):
        if int.from_bytes(exif[offset : offset + 2], order) == _ORIENTATION_TAG:
            return int.from_bytes(exif[offset + 8 : offset + 10], order)
    return None


def open_buffered(entry: InputEntry) -> Any:
    """Open `entry` for a decoder that makes many small reads, and expects no short read."""
    file: Any = entry.open()
    return io.BufferedReader(file, _BUFFER_BYTES) if isinstance(file, io.RawIOBase) else file


def check_pixel_count(row_count: int, column_count: int) -> None:
    if row_count * column_count > _MAX_PIXELS or max(row_count, column_count) > _MAX_SIDE:
        raise UnreadableFileError(_SIZE_LIMIT_REASON)


def check_lossless_labels(options: ReadOptions, format_name: str) -> None:
    if not options.converts_colors:
        raise UnreadableFileError(
            f"{format_name} compression is lossy; save the original as PNG or a lossless TIFF"
        )


def check_level_is_zero(options: ReadOptions) -> None:
    if options.level:
        raise UnreadableFileError(
            f"the file has no supported pyramid; omit --level {options.level}"
        )


def move_channels_last(values: np.ndarray, channel_axis: int | None) -> np.ndarray:
    """Return the volume `values` with the axes (slice, row, column, channel)."""
    if values.ndim == 3 and channel_axis is not None:
        raise UnreadableFileError(
            "the array has 3 axes, including a channel axis, so it is not a volume"
        )
    if values.ndim == 3:
        return values[..., None]
    if values.ndim != 4 or channel_axis not in range(-4, 4):
        raise UnreadableFileError(
            f"the array has shape {values.shape}; a volume must have 3 axes, or 4 with "
            "--channel-axis"
        )
    return np.moveaxis(values, channel_axis or 0, -1)


def format_read_error(error: Exception) -> str:
    """Return `error` as a clause. Decoders raise many exception types for a corrupt file."""
    reraise_remote_error(error)
    if isinstance(error, UnreadableFileError | InputError):
        return str(error).rstrip(".")
    if "CV_IO_MAX_IMAGE" in str(error):
        return _SIZE_LIMIT_REASON
    detail = (
        str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    )
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY_MESSAGE.search(detail):
        return "there is not enough memory to decode it; pass --tile, or reduce --threads"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, NotImplementedError | ImportError) or _UNSUPPORTED_MESSAGE.search(detail):
        return f"its encoding is unsupported ({detail}); convert it to PNG or a standard TIFF"
    if isinstance(error, EOFError):
        return f"the file is truncated or corrupt ({detail}); replace or remove it"
    return f"the file is corrupt ({detail}); replace or remove it"


@contextmanager
def wrap_read_errors(path: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"Cannot read {path}: {format_read_error(error)}.") from None
