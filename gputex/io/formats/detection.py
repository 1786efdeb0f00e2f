"""Selects the format of a file by its content."""

import os
import re
import zlib
from contextlib import suppress
from typing import NamedTuple

from gputex.io.entries import InputEntry
from gputex.io.formats import jpeg2000, opencv
from gputex.io.formats.base import ImageFormat, WholeImageFormat
from gputex.io.formats.gdal import GdalFormat, is_rasterio_installed
from gputex.io.formats.jpeg import JpegFormat
from gputex.io.formats.nifti import GZIP_SIGNATURE, NiftiFormat
from gputex.io.formats.npy import NpyFormat
from gputex.io.formats.png import PngFormat
from gputex.io.formats.tiff import TiffFormat
from gputex.io.rasters import UnreadableFileError

GDAL_FORMAT, _JPEG_2000_FORMAT = GdalFormat(), jpeg2000.Jpeg2000Format()
_NIFTI_FORMAT = NiftiFormat()
FORMATS = (
    *(PngFormat(), JpegFormat(), opencv.BmpFormat(), opencv.GifFormat(), opencv.WebpFormat()),
    *(_JPEG_2000_FORMAT, opencv.PnmFormat(), opencv.OtherOpenCvFormat()),
    *(TiffFormat(), NpyFormat(), _NIFTI_FORMAT, GDAL_FORMAT),
)
ALL_SUFFIXES = tuple(suffix for image_format in FORMATS for suffix in image_format.suffixes)
LISTED_SUFFIXES = tuple(
    suffix for image_format in FORMATS if image_format.is_listed for suffix in image_format.suffixes
)
WHOLE_IMAGE_SUFFIXES = tuple(
    suffix
    for image_format in FORMATS
    if not image_format.supports_block_reads
    for suffix in image_format.suffixes
)
_SIGNATURES = re.compile(
    b"|".join(b"(%b)" % image_format.signature for image_format in FORMATS), re.DOTALL
)
_UNSUPPORTED_SIGNATURES = {
    "ZIP or .npz": rb"PK\x03\x04",
    "tar": rb".{257}ustar",
    "gzip": GZIP_SIGNATURE,
    "Parquet": rb"PAR1",
    "HDF5": rb"\x89HDF",
    "DICOM": rb".{128}DICM",
    "HEIF": rb".{4}ftyp(hei|mif1)",
    "JPEG XL": rb"\xff\x0a|.{4}JXL ",
    "PDF": rb"%PDF",
    "Photoshop": rb"8BPS",
    "OpenEXR": rb"v/1\x01",
    "CZI": rb"ZISRAWFILE",
    "NRRD": rb"NRRD",
    "HTML or XML": rb"(?i)\s*<(!doctype|html|\?xml|svg)",
    "Git LFS pointer": rb"version https://git-lfs",
}
_HEADER_BYTES = 1 << 16


class IdentifiedFile(NamedTuple):
    image_format: ImageFormat
    content: bytes  # empty unless the format is a `WholeImageFormat`


def identify_file(entry: InputEntry) -> IdentifiedFile:
    with entry.open() as file:
        # Raw pixels have no signature, so their reader declares the format.
        if declared_format := getattr(entry.reader, "image_format", None):
            return IdentifiedFile(declared_format, file.read())
        header = file.read(_HEADER_BYTES)
        image_format = _match_header(entry, header)
        if not isinstance(image_format, WholeImageFormat):
            return IdentifiedFile(image_format, b"")
        next_byte = file.read(1)  # detects the end of a small file in one system call
        return IdentifiedFile(
            image_format, header + next_byte + file.read() if next_byte else header
        )


def detect_format(entry: InputEntry) -> ImageFormat:
    if declared_format := getattr(entry.reader, "image_format", None):
        return declared_format
    with entry.open() as file:
        return _match_header(entry, file.read(_HEADER_BYTES))


def _match_header(entry: InputEntry, header: bytes) -> ImageFormat:
    name = entry.name.lower()
    has_gdal_suffix = name.endswith(GDAL_FORMAT.suffixes)
    if has_gdal_suffix and _has_raw_header_file(entry.name):
        return GDAL_FORMAT
    if match := _SIGNATURES.match(header):
        image_format = FORMATS[(match.lastindex or 0) - 1]
        if (
            image_format is _JPEG_2000_FORMAT
            and jpeg2000.has_georeference_box(header)
            and entry.reader.get_local_path(entry.name)
            and is_rasterio_installed()
        ):
            return GDAL_FORMAT  # it reads blocks, and the nodata value and band metadata
        return image_format
    if header.startswith(GZIP_SIGNATURE) and (
        name.endswith(_NIFTI_FORMAT.suffixes) or _is_compressed_nifti(header)
    ):
        return _NIFTI_FORMAT
    if has_gdal_suffix:
        return GDAL_FORMAT
    raise UnreadableFileError(_describe_unknown_content(name, header))


def _has_raw_header_file(path: str) -> bool:
    """Return whether `path` is raw ENVI data, whose first pixels can equal any signature."""
    return any(os.path.exists(stem + ".hdr") for stem in (path, os.path.splitext(path)[0]))


def _is_compressed_nifti(header: bytes) -> bool:
    with suppress(zlib.error):
        content = zlib.decompressobj(wbits=31).decompress(header, 512)
        return bool(re.match(_NIFTI_FORMAT.signature, content, re.DOTALL))
    return False


def _describe_unknown_content(name: str, header: bytes) -> str:
    if not header:
        return "the file is empty; replace or remove it"
    remedy = "extract or convert its images to PNG, TIFF or .npy"
    for format_name, signature in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            return f"the file has the unsupported format {format_name}; {remedy}"
    if name.endswith(ALL_SUFFIXES):
        return "the file is corrupt or is not an image; replace or remove it"
    return f"the file has an unsupported format; {remedy}"
