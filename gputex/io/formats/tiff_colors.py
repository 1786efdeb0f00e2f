"""Applies the photometric interpretation and the ImageJ calibration of a TIFF page."""

from typing import Any

import numpy as np
from tifffile import PHOTOMETRIC, TIFF

from gputex.io.masked_image import MaskedImage
from gputex.io.rasters import UnreadableFileError

_PHOTOMETRIC_TAG, _YCBCR_COEFFICIENTS_TAG, _REFERENCE_LEVELS_TAG = 262, 529, 532
_UNSUPPORTED_PHOTOMETRICS = ("CIELAB", "ICCLAB", "ITULAB", "LOGL", "LOGLUV")
_DEFAULT_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_POLYNOMIAL_DEGREES = {0: 1, 1: 2, 2: 3, 3: 4}  # by ImageJ's calibration function
_NO_CALIBRATION, _SIGNED_CALIBRATION = 20, [-32768, 1]


def convert_colors(page: Any, image: MaskedImage) -> MaskedImage:
    """Convert the samples of `page` to the gray or RGB values of an equivalent PNG."""
    (pixels, valid), photometric = image, page.photometric
    if (name := getattr(photometric, "name", None)) in _UNSUPPORTED_PHOTOMETRICS:
        raise UnreadableFileError(f"its color space {name} is unsupported; convert it to RGB")
    is_cmyk = photometric == PHOTOMETRIC.SEPARATED and pixels.shape[2] == 4
    is_ycbcr = photometric == PHOTOMETRIC.YCBCR and page.compression not in TIFF.IMAGE_COMPRESSIONS
    if photometric == PHOTOMETRIC.PALETTE:
        palette = page.colormap.T
        palette = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
        colors = palette.take(pixels[..., 0], axis=0)
        if pixels.shape[2] > 1:
            raise UnreadableFileError("a palette with additional bands is unsupported; save as RGB")
        return MaskedImage.from_mask(colors, valid)
    if is_ycbcr and pixels.shape[2] >= 3:
        pixels = np.concatenate([convert_ycbcr(page, pixels[..., :3]), pixels[..., 3:]], axis=2)
    if page.bitspersample in (1, 2, 4):
        pixels = pixels.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    if is_cmyk or (photometric == PHOTOMETRIC.MINISWHITE and _PHOTOMETRIC_TAG in page.tags):
        pixels = _invert_values(page, pixels)
    if is_cmyk:
        black_factor = pixels[..., 3:] / _get_white_level(page)
        pixels = np.rint(pixels[..., :3] * black_factor).astype(pixels.dtype)
    if valid is not None and (is_cmyk or is_ycbcr):
        valid = np.asarray(valid.all(axis=2, keepdims=True))
    return MaskedImage.from_mask(pixels, valid)


def _get_white_level(page: Any) -> int:
    return 2 ** max(page.bitspersample, 8) - 1


def _invert_values(page: Any, pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind == "u":
        return pixels.dtype.type(_get_white_level(page)) - pixels
    if pixels.dtype.kind == "i" and page.photometric == PHOTOMETRIC.MINISWHITE:
        return ~pixels
    name = "MinIsWhite" if page.photometric == PHOTOMETRIC.MINISWHITE else "CMYK"
    raise UnreadableFileError(
        f"its photometric interpretation {name} has no white level for {pixels.dtype}; save it as "
        "MinIsBlack or RGB"
    )


def convert_ycbcr(page: Any, pixels: np.ndarray) -> np.ndarray:
    """Convert to RGB with the coefficients and reference levels of `page` (TIFF 6, section 21)."""
    if pixels.dtype.kind != "u":
        raise UnreadableFileError(f"YCbCr is unsupported for {pixels.dtype}; convert it to RGB")
    white = _get_white_level(page)
    red, green, blue = _read_rationals(page, _YCBCR_COEFFICIENTS_TAG, _DEFAULT_LUMA_WEIGHTS)
    levels = _read_rationals(page, _REFERENCE_LEVELS_TAG, (0, white, *(white // 2 + 1, white) * 2))
    gains = np.array([white, white // 2, white // 2]) / (levels[1::2] - levels[::2])
    red_gain, blue_gain = 2 - 2 * red, 2 - 2 * blue
    matrix = gains[:, None] * np.array(
        [
            [1, 1, 1],
            [0, -blue * blue_gain / green, blue_gain],
            [red_gain, -red * red_gain / green, 0],
        ]
    )
    rgb = (pixels - levels[::2].astype(np.float32)) @ matrix.astype(np.float32)
    return np.rint(rgb).clip(0, white).astype(pixels.dtype)


def _read_rationals(page: Any, tag: int, default: tuple[float, ...]) -> np.ndarray:
    values = np.array(page.tags.valueof(tag, default), float)
    return values[::2] / values[1::2] if len(values) == 2 * len(default) else values


def read_calibration(file: Any) -> list[float] | None:
    """Return the coefficients of ImageJ's calibration polynomial, in ascending order."""
    fields = (file.imagej_metadata if file.pages.first.is_imagej else None) or {}
    if (function := fields.get("cf", _NO_CALIBRATION)) == _NO_CALIBRATION:
        return None
    if function not in _POLYNOMIAL_DEGREES:
        raise UnreadableFileError(
            f"its ImageJ calibration function {function} is unsupported; apply it in ImageJ with "
            "Image > Type > 32-bit"
        )
    degree = _POLYNOMIAL_DEGREES[function]
    coefficients = [float(fields.get(f"c{index}", index == 1)) for index in range(degree + 1)]
    return None if coefficients == [0, 1] else coefficients


def apply_calibration(pixels: np.ndarray, coefficients: list[float]) -> np.ndarray:
    if coefficients == _SIGNED_CALIBRATION and pixels.dtype == np.uint16:  # ImageJ's int16
        return (pixels ^ np.uint16(0x8000)).view(np.int16)
    if pixels.dtype.kind == "f":  # ImageJ calibrates only 8-bit and 16-bit images
        return pixels
    return np.polyval(coefficients[::-1], pixels.astype(float)).astype(np.float32)
