"""Converts pixels to the band order, scale and offset of a model or of the other files of a job."""

from contextlib import suppress
from dataclasses import dataclass
from enum import Flag, auto
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gputex.io.band_order import find_band_indices
from gputex.io.image_metadata import ImageMetadata
from gputex.io.masked_image import MaskedImage
from gputex.io.rasters import UnreadableFileError

_MAX_FIXED_POINT_SCALE = 0.01
_MAX_CLIPPED_FRACTION = 0.05  # of the dtype's range; admits slightly negative reflectance
_SCALE_TOLERANCE = 1e-6  # some formats store the scale as float32
_ALLOW_SHIFT_REMEDY = ", or pass --allow-shift to use the file as it is"


class MetadataChecks(Flag):
    """The differences from the expected metadata for which a file is rejected."""

    NONE = 0
    MOVED_BAND = auto()  # a common band is at another index, and reordering cannot correct that
    OTHER_BAND = auto()
    UNDECLARED_SCALE = auto()  # only one of the two declares a scale and offset
    CLIPPING = auto()

    TRAINING = MOVED_BAND | UNDECLARED_SCALE | CLIPPING
    PREDICTION = MOVED_BAND | OTHER_BAND | UNDECLARED_SCALE


class Conversion(NamedTuple):
    band_indices: tuple[int, ...] | None = None
    gains: tuple[float, ...] = ()  # per output band; empty if the stored values are retained
    offsets: tuple[float, ...] = ()


@dataclass(frozen=True)
class MetadataConverter:
    """Called with an image and the metadata of its file, returns the image as `expected` stores it.

    It raises `UnreadableFileError` if one of `checks` fails. Channels are the last axis.
    """

    expected: ImageMetadata
    dtype: str
    channel_count: int
    checks: MetadataChecks

    def __call__(self, image: MaskedImage, metadata: ImageMetadata) -> MaskedImage:
        # Another channel count is reported by the check of the pixel format.
        if metadata == self.expected or image.pixels.shape[-1] != self.channel_count:
            return image
        band_indices, gains, offsets = get_conversion(self, metadata)
        if band_indices:
            image = image.map_arrays(lambda array: array.take(band_indices, axis=-1))
        if not gains:
            return image
        pixels = np.empty(image.pixels.shape, self.dtype)
        for band, (gain, offset) in enumerate(zip(gains, offsets, strict=True)):
            values = image.pixels[..., band].astype(np.float64)
            is_valid = image.get_valid_mask()[..., band] & np.isfinite(values)
            with np.errstate(over="ignore"):  # a nodata value may be the minimum of the dtype
                values *= gain
                values += offset
                if pixels.dtype.kind != "f":
                    values = self._round_values(np.where(is_valid, values, 0), metadata)
                pixels[..., band] = values
        valid = image.valid
        if image.pixels.dtype.kind == "f" and pixels.dtype.kind != "f":
            valid = image.get_valid_mask() & np.isfinite(image.pixels)
        return MaskedImage.from_mask(pixels, valid)

    def _round_values(self, values: np.ndarray, metadata: ImageMetadata) -> np.ndarray:
        limits = np.iinfo(self.dtype)
        margin = _MAX_CLIPPED_FRACTION * (limits.max - limits.min)
        if MetadataChecks.CLIPPING in self.checks and (
            values.min() < limits.min - margin or values.max() > limits.max + margin
        ):
            raise UnreadableFileError(
                f"it declares {format_scale(metadata)}, and its values exceed the range of "
                f"{self.dtype} with {format_scale(self.expected)}; convert all files to one "
                "scale, for example with gdal_translate -unscale -ot Float32"
            )
        return np.rint(values, out=values).clip(limits.min, limits.max, out=values)


def format_scale(metadata: ImageMetadata) -> str:
    if not metadata.scales:
        return "no scale or offset"
    scales, offsets = (
        ",".join(f"{value:g}" for value in (values if len(set(values)) > 1 else values[:1]))
        for values in (metadata.scales, metadata.offsets)
    )
    return f"scale {scales} and offset {offsets}"


@lru_cache(maxsize=64)
def get_conversion(converter: MetadataConverter, actual: ImageMetadata) -> Conversion:
    """Return what `converter` applies to a file, or raise `UnreadableFileError`."""
    expected, checks, band_indices = converter.expected, converter.checks, None
    try:
        with suppress(*(() if MetadataChecks.MOVED_BAND in checks else [UnreadableFileError])):
            allows_other_bands = MetadataChecks.OTHER_BAND not in checks
            band_indices = find_band_indices(actual, expected, allows_other_bands)
        if MetadataChecks.UNDECLARED_SCALE in checks:
            _check_scale_is_declared(actual, expected, converter.dtype)
    except UnreadableFileError as error:
        remedy = _ALLOW_SHIFT_REMEDY if checks == MetadataChecks.PREDICTION else ""
        raise UnreadableFileError(f"{error}{remedy}") from None
    if not len(actual.scales) == len(expected.scales) == converter.channel_count:
        return Conversion(band_indices)
    for metadata in (actual, expected):
        if not (all(metadata.scales) and np.isfinite([metadata.scales, metadata.offsets]).all()):
            raise UnreadableFileError(
                f"the job has a file with {format_scale(metadata)}; declare a finite, nonzero "
                "scale and a finite offset"
            )
    bands = list(band_indices or range(converter.channel_count))
    gains = np.take(actual.scales, bands) / expected.scales
    actual_offsets = np.take(actual.offsets, bands)
    if np.allclose(gains, 1, _SCALE_TOLERANCE, 0) and np.allclose(
        actual_offsets, expected.offsets, _SCALE_TOLERANCE, 0
    ):
        return Conversion(band_indices)
    offsets = (actual_offsets - expected.offsets) / expected.scales
    return Conversion(band_indices, tuple(gains), tuple(offsets))


def _check_scale_is_declared(actual: ImageMetadata, expected: ImageMetadata, dtype: str) -> None:
    """Raise `UnreadableFileError` if only one of the two declares a scale, and that is ambiguous.

    Integers cannot represent the physical values of a fixed-point scale such as 0.0001, so the
    file without a scale contains stored values. Many tools drop the scale when they cut tiles.
    """
    if bool(actual.scales) == bool(expected.scales):
        return
    declared = actual if actual.scales else expected
    is_fixed_point = "int" in dtype and max(declared.scales) <= _MAX_FIXED_POINT_SCALE
    if any(declared.offsets) or not is_fixed_point:
        raise UnreadableFileError(
            f"it declares {format_scale(actual)}, but the training images declare "
            f"{format_scale(expected)}; declare the scale and offset in all files, for example "
            "with gdal_edit"
        )
