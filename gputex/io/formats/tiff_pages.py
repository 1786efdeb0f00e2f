"""Groups the pages of a TIFF into images, with their channels, pyramid levels and masks."""

import math
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from gputex.io.formats.tiff_metadata import read_ome_metadata
from gputex.io.image_metadata import NO_METADATA, ImageMetadata
from gputex.io.rasters import UnreadableFileError, check_decoded_size

_get_slide_format_flags = attrgetter(
    "is_svs", "is_ndpi", "is_scn", "is_qpi", "is_bif", "is_philips"
)
_ANCILLARY_SERIES_NAMES = ("thumbnail", "label", "macro", "overview", "map", "probability")
_MAX_PADDING_BYTES = 16
_MAX_INFERRED_BANDS = 16
TRUNCATION_REASON = "the file is truncated: it lacks some of its images; replace or remove it"


class ImagePages(NamedTuple):
    levels: list[list[Any]]  # for each pyramid level, the page of each channel; None if missing
    masks: list[Any]  # the mask pages of all levels
    metadata: ImageMetadata = NO_METADATA  # takes precedence over the tags of the pages


def list_images(file: Any, includes_sub_ifds: bool) -> list[ImagePages]:
    """Return the images of `file`, without masks or slide labels."""
    first_page = file.pages.first
    if first_page.is_ome and (all_series := file.series(kind="ome")):
        all_metadata = read_ome_metadata(file)
        if len(all_metadata) != len(all_series):  # tifffile omits images that have no pages
            all_metadata = [NO_METADATA] * len(all_series)
        return [
            image._replace(metadata=metadata)
            for series, metadata in zip(all_series, all_metadata, strict=True)
            for image in _split_series(series)
        ]
    if any(_get_slide_format_flags(first_page)):
        return [
            image
            for series in file.series
            if series.name.lower() not in _ANCILLARY_SERIES_NAMES
            for image in _split_series(series)
        ]
    if has_multi_image_page(file):
        raise UnreadableFileError(
            "the file stores multiple images in one page; save it as BigTIFF or .npy"
        )
    if _may_declare_channels(file):
        if any("C" in series.axes for series in file.series):
            return [image for series in file.series for image in _split_series(series)]
        if is_truncated(file):
            raise UnreadableFileError(TRUNCATION_REASON)
    return _list_flagged_images(file, includes_sub_ifds)


def _may_declare_channels(file: Any) -> bool:
    page = file.pages.first
    if page.is_imagej:
        return (file.imagej_metadata or {}).get("channels", 1) > 1
    has_named_axes = '"axes"' in (page.shaped_description or "")
    return has_named_axes or page.is_lsm or page.is_fluoview or page.is_scanimage


def _split_series(series: Any) -> list[ImagePages]:
    """Return one image for each index along the axes other than the channel axis."""
    levels = zip(*map(_group_channel_pages, series.levels), strict=False)
    return [ImagePages(list(pages), []) for pages in levels]


def _group_channel_pages(series: Any) -> list[list[Any]]:
    shape, page_size = series.shape, series.keyframe.size
    axis_count = next(
        axis for axis in range(len(shape) + 1) if math.prod(shape[axis:]) <= page_size
    )
    axes = series.axes[:axis_count]
    if "Y" in axes or "X" in axes or math.prod(shape[axis_count:]) != page_size:
        raise UnreadableFileError(
            f"it declares the axes {series.axes} with shape {shape}, which do not match its pages; "
            "save it with the axes in the order TZCYX"
        )
    indices = np.arange(math.prod(shape[:axis_count])).reshape(shape[:axis_count])
    indices = np.moveaxis(indices, axes.index("C"), -1) if "C" in axes else indices[..., None]
    try:
        return [[series[index] for index in row] for row in indices.reshape(-1, indices.shape[-1])]
    except IndexError:
        raise UnreadableFileError(TRUNCATION_REASON) from None


def _list_flagged_images(file: Any, includes_sub_ifds: bool) -> list[ImagePages]:
    """Group the pages of `file` into images by their subfile type flags.

    tifffile's generic series are not used: they infer levels from page sizes.
    """
    images: list[ImagePages] = []
    for page_or_frame in file.pages:
        page = page_or_frame.aspage()
        if images and page.is_mask:
            images[-1].masks.append(page)
        elif images and page.is_reduced:
            images[-1].levels.append([page])
        else:
            sub_pages = list(page.pages) if includes_sub_ifds and page.subifds else []
            levels = [[sub_page] for sub_page in sub_pages if not sub_page.is_mask]
            images.append(ImagePages([[page], *levels], []))
    image_count, last_levels = len(images), images[-1].levels
    if image_count > 1 and len(images[0].levels) == 1 and (len(last_levels) - 1) % image_count == 0:
        reduced_pages, last_levels[1:] = last_levels[1:], []  # reduced levels follow the full stack
        for image_index, image in enumerate(images):
            image.levels.extend(reduced_pages[image_index::image_count])
    for image in images:
        image.levels[1:] = sorted(image.levels[1:], key=lambda pages: -pages[0].imagewidth)
    return images


def read_unaligned_array(file: Any) -> np.ndarray | None:
    """Return (image, row, column, channel) values, if the pages of `file` are not its images.

    tifffile stores the last axes of an array as pages, whichever axes it declares for them.
    """
    page = file.pages.first
    if '"axes"' not in (page.shaped_description or "") or len(file.series) > 1:
        return None
    series = file.series[0]
    axes = series.axes.replace("C", "S")
    if axes.endswith(page.axes) or axes.count("S") > 1 or not {"Y", "X"} <= set(axes):
        return None
    values = _read_series(file)
    values, axes = (values, axes) if "S" in axes else (values[..., None], axes + "S")
    values = np.moveaxis(values, [axes.index(axis) for axis in "YXS"], [-3, -2, -1])
    return values.reshape(-1, *values.shape[-3:])


def read_channel_last_array(file: Any, channel_axis: int | None) -> np.ndarray | None:
    """Return the (row, column, channel) array that tifffile stored as one page per row, if any.

    tifffile does that by default, unless the array has 3 or 4 channels.
    """
    page, is_requested = file.pages.first, channel_axis in (2, -1)
    is_possible = is_requested or (channel_axis is None and page.imagewidth <= _MAX_INFERRED_BANDS)
    description = page.shaped_description if is_possible and page.ndim == 2 else None
    if not description or '"axes"' in description:
        return None
    if len(file.series) > 1 or file.series[0].ndim != 3:
        return None
    row_count, column_count, band_count = file.series[0].shape
    is_narrow = band_count < column_count / 4 or band_count < column_count == row_count
    return _read_series(file) if is_requested or is_narrow else None


def _read_series(file: Any) -> np.ndarray:
    if is_truncated(file):
        raise UnreadableFileError(TRUNCATION_REASON)
    check_decoded_size(file.series[0].nbytes, "the image")
    return file.series[0].asarray(maxworkers=1)


def has_multi_image_page(file: Any) -> bool:
    """Return whether `file` has one page, followed by the raw data of further images."""
    page = file.pages.first
    if not (page.is_imagej or page.is_stk or "trunc" in page.description):
        return False
    if file.pages.is_multipage or is_truncated(file):
        return False
    if file.series[0].is_truncated:
        return True
    data_end = page.dataoffsets[-1] + page.databytecounts[-1]
    has_trailing_data = page.offset < data_end < file.filehandle.size - _MAX_PADDING_BYTES
    declares_images = page.is_imagej and file.imagej_metadata.get("images", 1) > 1
    if has_trailing_data and (declares_images or '"truncated"' in page.description):
        raise UnreadableFileError(TRUNCATION_REASON)
    return False


def is_truncated(file: Any) -> bool:
    """Return whether the last valid page of `file` lacks the zero that ends the page chain."""
    file.filehandle.seek(file.pages.next_page_offset)
    return file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize)
