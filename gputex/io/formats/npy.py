"""NumPy's .npy files. Stacks are memory-mapped, and scenes are read block by block."""

import math
from contextlib import ExitStack

import numpy as np

from gputex.io.blocks import Block
from gputex.io.entries import InputEntry
from gputex.io.formats.base import (
    ImageFormat,
    ReadOptions,
    Volume,
    move_channels_last,
    open_buffered,
)
from gputex.io.mapped_files import read_array_slice
from gputex.io.masked_image import MaskedImage
from gputex.io.rasters import Raster, UnreadableFileError, check_decoded_size

NPY_SUFFIX = ".npy"


class NpyFormat(ImageFormat):
    suffixes = (NPY_SUFFIX,)
    signature = rb"\x93NUMPY"
    is_memory_mapped = True

    def read_volume(self, entry: InputEntry, options: ReadOptions) -> Volume:
        with ExitStack() as resources:
            array = NpyArray(entry, resources)
            check_decoded_size(array.nbytes, "the volume")
            values = array.read((slice(None),) * len(array.shape))
        return Volume(MaskedImage(move_channels_last(values, options.channel_axis), None))


class NpyArray:
    """The array of a .npy file, which stays open until `resources` is closed."""

    def __init__(self, entry: InputEntry, resources: ExitStack) -> None:
        self._entry, self._file = entry, resources.enter_context(open_buffered(entry))
        npy = np.lib.format
        is_version_1 = npy.read_magic(self._file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        self.shape, self._is_fortran_order, self._dtype = read_header(self._file)
        self._offset = self._file.tell()
        if self._dtype.kind not in "biuf" or min(self.shape, default=0) < 1:
            raise UnreadableFileError(
                f"the array has dtype {self._dtype} and shape {self.shape}; an image must be a "
                "non-empty numeric array of real numbers"
            )
        self.nbytes = math.prod(self.shape) * self._dtype.itemsize
        if self._file.seek(0, 2) < self._offset + self.nbytes:
            raise UnreadableFileError("the file is truncated; copy or save it again")

    def map_memory(self) -> np.ndarray:
        """Return the array as a memory map, or in memory if it is a member of a container."""
        if (path := self._entry.reader.get_local_path(self._entry.name)) is None:
            return self.read((slice(None),) * len(self.shape))
        order = "F" if self._is_fortran_order else "C"
        return np.memmap(path, self._dtype, "r", self._offset, self.shape, order).view(np.ndarray)  # type: ignore[call-overload]

    def read(self, slices: tuple[slice, ...]) -> np.ndarray:
        step = -1 if self._is_fortran_order else 1
        values = read_array_slice(
            self._file, self._offset, self.shape[::step], self._dtype, slices[::step]
        )
        return values.T if self._is_fortran_order else values


class NpyRaster(Raster):
    def __init__(self, array: NpyArray, channel_axis: int | None) -> None:
        """`channel_axis` is None if `array` has two axes, and otherwise 0 or 2."""
        self._array, self._channel_axis, self.nbytes = array, channel_axis, array.nbytes
        row_axis = int(channel_axis == 0)
        self.shape = array.shape[row_axis], array.shape[row_axis + 1]

    def read(self, block: Block) -> MaskedImage:
        slices = list(block.get_slices())
        if self._channel_axis is None:
            return MaskedImage(self._array.read(tuple(slices))[..., None], None)
        slices.insert(self._channel_axis, slice(None))
        pixels = np.moveaxis(self._array.read(tuple(slices)), self._channel_axis, 2)
        return MaskedImage(pixels, None)
