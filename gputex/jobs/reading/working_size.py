"""Select the working pixel size, to which a job resamples its files."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np

from gputex.errors import emit_warning
from gputex.io.entries import EntryList
from gputex.io.formats import open_rasters
from gputex.io.formats.base import ReadOptions
from gputex.io.formats.detection import WHOLE_IMAGE_SUFFIXES
from gputex.io.image_metadata import ImageMetadata
from gputex.io.pixel_sizes import (
    TargetSize,
    are_ratios_near_one,
    compute_size_ratios,
    find_median_size,
    format_pixel_size,
)
from gputex.jobs.reading.tiling import TilingOptions
from gputex.models.model import Model
from gputex.quantization.sampling import SEED

_MAX_PROBED_FILES = 256


def get_model_size(model: Model, allow_shift: bool) -> TargetSize | None:
    """Return the pixel size of the training files of `model`, if they declare one."""
    size = TargetSize.from_metadata(model.file_metadata)
    return size and size._replace(allows_coarser=allow_shift)


def set_training_size(tiling: TilingOptions, entries: EntryList) -> TilingOptions:
    """Return `tiling` with the median pixel size of `entries`, unless it has a size or a level."""
    if tiling.pixel_size or tiling.level is not None:
        return tiling
    size = find_median_size(_probe_metadata(entries, tiling.read_options))
    return replace(tiling, pixel_size=size)


def record_pixel_size(
    metadata: ImageMetadata, all_metadata: Iterable[ImageMetadata], target: TargetSize | None
) -> ImageMetadata:
    """Return `metadata` with the median pixel size of the files as they were read.

    If no file declares a size, they are taken to have the size `target`.
    """
    size = find_median_size(all_metadata) or target
    return size.apply_to(metadata) if size else metadata._replace(pixel_size=None)


def warn_if_pixel_sizes_differ(
    all_metadata: Iterable[ImageMetadata], model: Model | None, target: TargetSize | None
) -> None:
    """Warn if files were not read at the pixel size of `model`, or at an explicit `target`."""
    expected = model and model.file_metadata
    for metadata in all_metadata:
        if not metadata.pixel_size:
            if target:
                emit_warning("--pixel-size has no effect on files that declare no pixel size.")
                return
        elif expected and expected.pixel_size:
            ratios = compute_size_ratios(metadata, expected)
            if not (ratios and are_ratios_near_one(ratios)):
                remedy = (
                    "Omit --level and --pixel-size, and use input that is at most twice as coarse."
                    if ratios
                    else "Reproject it to the CRS of the training files, for example with rio warp."
                )
                emit_warning(
                    f"Input was read at a pixel size of {format_pixel_size(metadata)}, but the "
                    f"model was trained at {format_pixel_size(expected)}, so its labels are "
                    f"unreliable. {remedy}"
                )
                return


def _probe_metadata(entries: EntryList, options: ReadOptions) -> Iterator[ImageMetadata]:
    """Yield the metadata of a seeded sample of `entries`. This reads only their headers."""
    sample_count = min(len(entries), _MAX_PROBED_FILES)
    indices = np.random.default_rng(SEED).choice(len(entries), sample_count, replace=False)
    for entry in entries.select(np.sort(indices).tolist()):
        if not entry.name.lower().endswith(WHOLE_IMAGE_SUFFIXES):  # those declare no pixel size
            # The job reports an unreadable file when it reads it.
            with suppress(Exception), ExitStack() as resources:
                yield open_rasters(entry, options, resources)[0].metadata
