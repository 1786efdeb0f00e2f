"""Matches the bands of a file to those of a reference file, by their declared names or colors."""

import re

from gputex.io.image_metadata import ImageMetadata
from gputex.io.rasters import UnreadableFileError

type BandKeys = tuple[str | None, ...]

_COLORS_BY_NAME = {
    name: color
    for color, abbreviation in [("red", "r"), ("green", "g"), ("blue", "b"), ("nir", "infrared")]
    for name in (color, abbreviation)
}
_DEFAULT_NAME_PATTERN = re.compile(r"(?:band|layer|channel|ch|c)[ _:.]?(\d{1,4})")


def find_band_indices(
    actual: ImageMetadata, expected: ImageMetadata, allows_other_bands: bool
) -> tuple[int, ...] | None:
    """Return the index in `actual` of each band of `expected`, or None to keep the stored order.

    Raise `UnreadableFileError` if both declare bands that differ in more than their order. If
    `allows_other_bands`, do so only if a band that both contain would be at a different index.
    """
    actual_keys, expected_keys = _select_keys(actual, expected, allows_other_bands)
    if len(actual_keys) != len(expected_keys):
        return None
    key_pairs = zip(actual_keys, expected_keys, strict=True)
    differing_pairs = [pair for pair in key_pairs if pair[0] != pair[1]]
    if len(set(actual_keys)) == len(actual_keys) and set(actual_keys) == set(expected_keys):
        return tuple(map(actual_keys.index, expected_keys)) if differing_pairs else None
    has_moved_band = any(key and key in expected_keys for key, _ in differing_pairs)
    if has_moved_band or (not allows_other_bands and any(map(all, differing_pairs))):
        raise UnreadableFileError(
            f"it declares the bands {format_bands(actual)}, expected {format_bands(expected)}; "
            "stack the expected bands in that order, for example with rio stack"
        )
    return None


def format_bands(metadata: ImageMetadata) -> str:
    names = metadata.band_names or metadata.band_colors
    return f"({', '.join(name or 'unnamed' for name in names)})"


def _select_keys(
    actual: ImageMetadata, expected: ImageMetadata, allows_other_bands: bool
) -> tuple[BandKeys, BandKeys]:
    """Return the names of both, or else their colors.

    Names take precedence, because GDAL declares any three uint8 bands as red, green and blue.
    """
    actual_names, expected_names = _normalize_names(actual), _normalize_names(expected)
    has_common_name = any(set(actual_names) & set(expected_names))
    has_names = any(get_name_keys(actual)) and any(get_name_keys(expected))
    if (has_common_name and actual_names != expected_names) or (
        has_names and (has_common_name or not allows_other_bands)
    ):
        return actual_names, expected_names
    return _get_color_keys(actual), _get_color_keys(expected)


def get_name_keys(metadata: ImageMetadata) -> BandKeys:
    """Return the normalized band names, or () if they only number the bands in order."""
    names = _normalize_names(metadata)
    matches = (_DEFAULT_NAME_PATTERN.fullmatch(name or "") for name in names)
    numbers = [match and int(match[1]) for match in matches]
    is_default = any(numbers == list(range(start, start + len(names))) for start in (0, 1))
    return () if is_default else names


def _normalize_names(metadata: ImageMetadata) -> BandKeys:
    names = [(name or "").strip().casefold() for name in metadata.band_names]
    return tuple(_COLORS_BY_NAME.get(name, name or None) for name in names)


def _get_color_keys(metadata: ImageMetadata) -> BandKeys:
    colors = tuple(_COLORS_BY_NAME.get(name or "") for name in get_name_keys(metadata))
    return colors if colors and all(colors) else metadata.band_colors
