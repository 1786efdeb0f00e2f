"""Opens the arrays of HDF5 files, Zarr stores and .npz files, behind one interface."""

import math
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from io import BytesIO
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from gputex.errors import InputError
from gputex.io.containers.base import Container
from gputex.io.containers.caches import get_handle
from gputex.io.containers.streams import DeflateStream, PlainStream
from gputex.io.containers.zip import DEFLATED, STORED, ZIP_FORMAT, ZipLocation, find_member_data
from gputex.io.rasters import UnreadableFileError
from gputex.io.storage import Url, get_file_name, stat_file

_MAX_ARRAY_COUNT = 1000
_MAX_HEADER_BYTES, _CHECKSUM_BLOCK_BYTES = 1 << 14, 1 << 22


@contextmanager
def open_arrays(container: Container) -> Iterator[dict[str, Any]]:
    """Yield the arrays by name. Each has `shape`, `dtype` and `chunks`, and can be sliced."""
    path, suffix = container.path, os.path.splitext(get_file_name(container.path))[1].lower()
    if suffix == ".npz":
        yield _collect_arrays(
            (name.removesuffix(".npy"), NpzArray(container, location))
            for name, location in ZIP_FORMAT.list_members(container)
            if name.endswith(".npy")
        )
    elif suffix == ".npy":
        with container.open() as file:
            yield {"": np.load(file) if isinstance(path, Url) else np.load(path, mmap_mode="r")}
    elif stat_file(path).is_directory or suffix == ".zarr":
        zarr = _import_library("zarr", "zarr", path)
        from gputex.io.containers.remote_zarr import RemoteZarrStore

        root = zarr.open(RemoteZarrStore(path) if isinstance(path, Url) else path, mode="r")
        nodes = [("", root)] if isinstance(root, zarr.Array) else root.members(max_depth=None)
        yield _collect_arrays(node for node in nodes if isinstance(node[1], zarr.Array))
    else:
        h5py = _import_library("h5py", "hdf5", path)
        # Virtual datasets and external links require the path.
        with (
            container.open() as file,
            h5py.File(file if isinstance(path, Url) else path, "r") as root,
        ):
            names: list[str] = []

            def add_name(name: str) -> bool | None:
                names.append(name)
                return len(names) > _MAX_ARRAY_COUNT or None  # any other value stops the visit

            root.visit_links(add_name)
            nodes = ((name, root.get(name)) for name in names)
            yield _collect_arrays(node for node in nodes if isinstance(node[1], h5py.Dataset))


def _collect_arrays(named_arrays: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    arrays = dict(islice(named_arrays, _MAX_ARRAY_COUNT + 1))
    if len(arrays) > _MAX_ARRAY_COUNT:
        raise UnreadableFileError(
            f"it has more than {_MAX_ARRAY_COUNT:,} arrays; store the images in one array"
        )
    return dict(sorted(arrays.items()))


def _import_library(module_name: str, extra_name: str, path: str) -> Any:
    try:
        return import_module(module_name)
    except ImportError:
        remedy = f'Install it with pip install "gputex[{extra_name}]".'
        if module_name == "h5py" and sys.version_info >= (3, 15):
            remedy = (
                "It has no build for Python 3.15: use Python 3.14, or convert the file to Zarr."
            )
        raise InputError(f"Reading {path} requires {module_name}. {remedy}") from None


def _open_npz_stream(file: BinaryIO, location: ZipLocation | str) -> PlainStream:
    if isinstance(location, str):
        raise UnreadableFileError(location)
    header_offset, _, _, method, _ = location
    if method not in (STORED, DEFLATED):
        raise UnreadableFileError("its compression is not Deflate; save it with numpy.savez")
    start = find_member_data(PlainStream(file), header_offset)
    return PlainStream(file, start) if method == STORED else DeflateStream(file, start)


class NpzArray:
    """An array of an .npz file. `numpy.load` could only read it as a whole."""

    chunks = None

    def __init__(self, container: Container, location: ZipLocation) -> None:
        self._container, self._location = container, location
        with container.open() as file:
            header = BytesIO(_open_npz_stream(file, location).read_range(0, _MAX_HEADER_BYTES))
        npy = np.lib.format
        is_version_1 = npy.read_magic(header) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        self.shape, self._is_fortran_order, self.dtype = read_header(header)
        self._offset = header.tell()

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        if self._is_fortran_order and stop - start < self.shape[0]:
            raise UnreadableFileError(
                "the array is in Fortran order; save numpy.ascontiguousarray of it"
            )
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        stream = get_handle(self._container, _open_npz_stream, self._location)
        content = stream.read_range(self._offset + start * row_bytes, (stop - start) * row_bytes)
        if len(content) < (stop - start) * row_bytes or (
            self._offset + stop * row_bytes > self._location[2]
        ):
            raise UnreadableFileError(f"{stream.error or 'the array is truncated'}; save it again")
        values, shape = np.frombuffer(content, self.dtype), (stop - start, *self.shape[1:])
        return values.reshape(shape, order="F" if self._is_fortran_order else "C")

    def verify_checksum(self) -> None:
        """Check a compressed array, in which one corrupt byte can change all later rows."""
        _, _, size, method, expected_checksum = self._location
        if method == STORED:
            return
        stream, checksum = get_handle(self._container, _open_npz_stream, self._location), 0
        for offset in range(0, size, _CHECKSUM_BLOCK_BYTES):
            if not (content := stream.read_range(offset, _CHECKSUM_BLOCK_BYTES)):
                break
            checksum = zlib.crc32(content, checksum)
        if checksum != expected_checksum:
            raise UnreadableFileError("it is corrupt (wrong CRC-32); copy it again")
