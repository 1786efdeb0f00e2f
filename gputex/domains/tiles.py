"""Texture features of tiles."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from gputex.backends import to_numpy
from gputex.backends.base import Array
from gputex.domains.dask_arrays import OutputSpec, apply_to_tiles, get_lazy_pixel_format
from gputex.domains.extractor import Extractor
from gputex.families import Family, Haralick
from gputex.inputs.validation import open_tiles

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """The result of :func:`tile_features`: feature values and their quantization parameters.

    Attributes
    ----------
    values : (tile_count, feature_count) float32 array
        On the same device as the input.
    names : list of str
        The column names, ordered by family, channel, distance, direction, then feature.
    value_ranges : list
        For each family, the (low, high) of each channel, in the format that ``value_range``
        accepts. None for rank-based binning and for per-tile ranges.
    thresholds : list
        For each family, the thresholds of each channel if its binning is ``"quantile"``;
        otherwise None.

    Examples
    --------
    >>> table = tile_features(np.zeros((2, 8, 8), np.uint8), Haralick(["contrast"]))
    >>> table.values.shape, table.names, table.value_ranges
    ((2, 1), ['contrast'], [((0, 256),)])
    """

    values: Array
    names: list[str]
    value_ranges: list[Any]
    thresholds: list[Any] = field(repr=False)

    @property
    def labels(self) -> Array:
        """(tile_count,) array: the row labels, which are the tile indices in the input."""
        return np.arange(len(self.values))

    def to_pandas(self) -> "pandas.DataFrame":
        """Convert the table to a data frame on the host.

        Returns
        -------
        pandas.DataFrame
            ``values``, with ``labels`` as the index and ``names`` as the columns.
        """
        import pandas

        return pandas.DataFrame(
            to_numpy(self.values), index=to_numpy(self.labels), columns=self.names
        )


def tile_features(
    tiles: Any,
    families: Family | Sequence[Family] = Haralick(),  # noqa: B008 (frozen)
    *,
    mask: Any = None,
    channel_axis: int | None = None,
) -> FeatureTable:
    """Compute texture features for each tile.

    Parameters
    ----------
    tiles : (n, H, W) or (n, H, W, 3) array, one (H, W) image, or a list of images of any sizes
        On the host or on a GPU. A memory map, HDF5 or Zarr array is read in chunks, and a Dask
        array produces a lazy result.
    families : family or list of families, default ``Haralick()``
        The features to compute, such as :class:`Haralick` or :class:`Laws`.
    mask : array or list of arrays, optional
        True at valid pixels: one mask per tile, or one (H, W) mask for all tiles. NaN, infinities
        and the masked elements of a masked array are also invalid.
    channel_axis : int, optional
        The channel axis of `tiles`; for a list, of each image. By default, only the last axis of
        an (n, H, W, 3) array, or of an (H, W, 3) list element, is a channel axis.

    Returns
    -------
    FeatureTable
        One row per tile, and one column per feature.

    Examples
    --------
    >>> stripes = np.array([[[0, 255, 0], [0, 255, 0]]], np.uint8)
    >>> result = tile_features(stripes, Haralick(["contrast"], levels=2, directions="each"))
    >>> result.names
    ['contrast_0deg', 'contrast_45deg', 'contrast_90deg', 'contrast_135deg']
    >>> result.values
    array([[1., 1., 0., 1.]], dtype=float32)
    """
    with open_tiles(tiles, mask, channel_axis) as source:
        extractor = Extractor.fit(families, source, lazy_pixel_format=get_lazy_pixel_format(source))
        output_spec = OutputSpec(np.float32, len(extractor.names))
        values = apply_to_tiles(extractor.compute_table, source, output_spec)
    return FeatureTable(values, *extractor.result_metadata)
