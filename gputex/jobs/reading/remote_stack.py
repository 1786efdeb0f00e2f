"""A .npy stack at a URL, which cannot be memory-mapped."""

import numpy as np

from gputex.inputs.tile_sources import AxisLayout
from gputex.io.formats.npy import NpyArray


class RemoteStack:
    """An array with axes (image, row, column, channel). Indexing reads only the selected bytes."""

    def __init__(self, array: NpyArray, layout: AxisLayout) -> None:
        self._array, self._layout = array, layout
        self.shape = self._order_axes(np.broadcast_to(0, array.shape)).shape
        self.dtype = array.read((slice(1),) * layout.rank).dtype
        self.itemsize = self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: int | tuple[slice, slice, slice]) -> np.ndarray:
        if isinstance(key, int):
            return self[slice(key, key + 1), slice(None), slice(None)][0]
        rank, channel_axis = self._layout
        slices = list(key[(channel_axis is not None) - rank :])
        if channel_axis is not None:
            slices.insert(channel_axis, slice(None))
        return self._order_axes(self._array.read(tuple(slices)))

    def _order_axes(self, values: np.ndarray) -> np.ndarray:
        return self._layout.to_4d(values).transpose(0, 2, 3, 1)
