"""NIfTI volumes, read with nibabel."""

import gzip
import math
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from gputex.io.entries import InputEntry
from gputex.io.formats.base import (
    ImageFormat,
    ReadOptions,
    Volume,
    check_level_is_zero,
    open_buffered,
)
from gputex.io.image_metadata import create_metadata
from gputex.io.label_images import merge_label_channels
from gputex.io.masked_image import MaskedImage
from gputex.io.raster_views import AlphaBands
from gputex.io.rasters import ArrayRaster, Raster, UnreadableFileError, check_decoded_size

GZIP_SIGNATURE = b"\x1f\x8b"
_METERS_PER_UNIT_CODE = {1: 1.0, 2: 1e-3, 3: 1e-6}
_MAX_LABEL_ROUNDING_ERROR = 0.25


class NiftiFormat(ImageFormat):
    suffixes = (".nii", ".nii.gz")
    signature = rb".{344}n\+1\0|.{4}n\+2\0"
    supports_block_reads = False

    def open_rasters(
        self, entry: InputEntry, options: ReadOptions, resources: ExitStack
    ) -> Sequence[Raster]:
        volume = self.read_volume(entry, options)
        if len(volume.image.pixels) > 1:
            raise UnreadableFileError(
                "the NIfTI file is a volume; use gputex features with --labels and --volume"
            )
        raster = ArrayRaster(volume.image.map_arrays(lambda array: array[0]))
        raster.metadata, raster.affine = volume.metadata, volume.affine
        return [raster]

    def read_volume(self, entry: InputEntry, options: ReadOptions) -> Volume:
        check_level_is_zero(options)
        file, values = _read_voxels(entry)
        is_color = bool(values.dtype.names)
        values = structured_to_unstructured(values) if is_color else values
        shape = (*file.shape, 1, 1)[:3]
        if sum(side > 1 for side in (*file.shape[3:], 1 + is_color)) > 1:
            raise UnreadableFileError(
                f"the NIfTI file has shape {file.shape}, with both time points and channels; save "
                "each time point as a separate file"
            )
        # NIfTI stores the column axis first, and any channel axis last.
        values = values.reshape(*shape, -1).swapaxes(0, 2)
        image = MaskedImage(values.astype(values.dtype.newbyteorder("="), copy=False), None)
        if is_color and values.shape[-1] == 4:
            image = _convert_alpha(values, options)
        if not options.converts_colors:
            image = merge_label_channels(_round_labels(image, file.dataobj), is_color)
        unit = _METERS_PER_UNIT_CODE.get(int(file.header["xyzt_units"]) % 8, 0)
        pixel_size = [unit * float(side) for side in file.header.get_zooms()[1::-1]]
        return Volume(image, file.affine, create_metadata(pixel_size=pixel_size))


def _read_voxels(entry: InputEntry) -> tuple[Any, np.ndarray]:
    """Return the nibabel image and its voxels, with scl_slope and scl_inter applied."""
    if not find_spec("nibabel"):
        raise UnreadableFileError("NIfTI requires nibabel; install gputex with the 'nifti' extra")
    import nibabel

    with ExitStack() as resources:
        stream: Any = resources.enter_context(open_buffered(entry))
        is_compressed = stream.read(2) == GZIP_SIGNATURE
        stream.seek(0)
        if is_compressed:
            stream = resources.enter_context(gzip.open(stream))
        image_class = nibabel.Nifti2Image if stream.read(8)[4:] == b"n+2\0" else nibabel.Nifti1Image
        file: Any = image_class.from_file_map(
            image_class.make_file_map({"image": stream}), mmap=False
        )
        check_decoded_size(math.prod(file.shape) * file.get_data_dtype().itemsize, "the volume")
        values = np.asarray(file.dataobj)
        stream.read(1)  # gzip verifies its checksum at the end of the stream
    return file, values


def _convert_alpha(values: np.ndarray, options: ReadOptions) -> MaskedImage:
    rows = values.reshape(-1, *values.shape[2:])
    alpha = AlphaBands([3], options.alpha, rows.shape[:2], lambda block: rows[block.get_slices()])
    image = alpha.convert_to_mask(MaskedImage(rows, None))
    return image.map_arrays(lambda array: array.reshape(*values.shape[:3], -1))


def _round_labels(image: MaskedImage, proxy: Any) -> MaskedImage:
    """Remove the quantization error of labels that were scaled to the range of an integer dtype."""
    if (proxy.slope, proxy.inter) == (1, 0):
        return image
    labels = np.rint(image.pixels)
    # The header stores the slope and intercept as float32.
    tolerance = min(abs(proxy.slope), _MAX_LABEL_ROUNDING_ERROR) + 1e-6 * np.abs(labels).max()
    is_integer = np.abs(image.pixels - labels).max() <= tolerance
    return image._replace(pixels=labels) if is_integer else image
