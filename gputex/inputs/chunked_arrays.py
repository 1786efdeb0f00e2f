"""Arrays that are read in chunks: HDF5, Zarr and Dask."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gputex.backends import is_on_device, to_numpy


class LazyTiles(ABC):
    """Tiles that are decoded on access, with their labels. See `gputex.open_dataset`."""

    @abstractmethod
    def create_chunked_array(self) -> Any:
        """Return a chunked array with the axes (tile, row, column) and, unless gray, channel."""

    @abstractmethod
    def get_training_labels(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the labels and groups. Raise `InputError` if they are not suitable for `fit`."""


def is_chunked_array(array: Any) -> bool:
    return hasattr(array, "chunks") and hasattr(array, "dtype") and not is_on_device(array)


def is_dask_array(array: Any) -> bool:
    return hasattr(array, "numblocks") and hasattr(array, "__dask_graph__")


@dataclass(frozen=True)
class ChunkedArrayView:
    """A view of `array` with permuted axes. Indexing reads the data into a NumPy array."""

    array: Any
    axes: tuple[int | None, ...]  # axes of `array`; None inserts an axis of length 1
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray

    @classmethod
    def from_array(cls, array: Any) -> "ChunkedArrayView":
        return cls(array, tuple(range(len(array.shape))))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(1 if axis is None else self.array.shape[axis] for axis in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.convert(np.empty(0, self.array.dtype)).dtype

    @property
    def storage_chunk_shape(self) -> tuple[int, ...]:
        """The shape of the storage chunks, which are fully decoded even for a partial read."""
        chunks = self.array.chunks
        return tuple(
            int(np.max(chunks[axis])) if chunks and axis is not None else 1 for axis in self.axes
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        """Read the values at `index`: slices or, for the first axis, ascending integers."""
        index_by_axis = dict(
            zip(self.axes, index if isinstance(index, tuple) else (index,), strict=False)
        )
        selection = self.array[
            tuple(index_by_axis.get(axis, slice(None)) for axis in range(self.array.ndim))
        ]
        values = self.convert(
            to_numpy(selection.compute() if is_dask_array(selection) else selection)
        )
        values = values.transpose([axis for axis in self.axes if axis is not None])
        return values[tuple(None if axis is None else slice(None) for axis in self.axes)]

    def create_view(self, **changes: Any) -> "ChunkedArrayView":
        return replace(self, **changes)
