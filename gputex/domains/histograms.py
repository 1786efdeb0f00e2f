"""Pair histograms and co-occurrence matrices, and Unser's statistics of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gputex.backends import to_numpy
from gputex.backends.base import Array
from gputex.domains.extractor import Extractor
from gputex.errors import InputError
from gputex.execution.chunk_loop import run_chunks
from gputex.families import PairCounts
from gputex.families.quantization_config import ValueRange
from gputex.inputs.validation import open_tiles
from gputex.validation import as_tuple, validate_choice, validate_integer

Offsets = Sequence[tuple[int, int]] | None
_MAX_ORDER = 32


def sum_difference_histograms(
    tiles: Any,
    levels: int = 32,
    offsets: Offsets = None,
    *,
    binning: str = "uniform",
    value_range: ValueRange = None,
    mask: Any = None,
    channel_axis: int | None = None,
) -> tuple[Array, Array]:
    """Count the sums and the differences of the gray levels of pixel pairs (Unser's eq. 24, 25).

    Parameters
    ----------
    tiles : array or list of arrays
        One image or a batch of images, in any shape that :func:`tile_features` accepts.
    levels : int, default 32
        Number of gray levels, 2 to 256.
    offsets : sequence of (int, int), optional
        Row and column displacements. The default is the four directions at distance 1.
    binning : {"uniform", "quantile", "equalize"}, default "uniform"
        The quantization method, as in :class:`Haralick`.
    value_range : (low, high), one (low, high) per channel, "auto" or "each", optional
        The range of the uniform bins. Required for them unless the dtype is uint8 or bool.
    mask : array or list of arrays, optional
        True at valid pixels, as in :func:`tile_features`.
    channel_axis : int, optional
        The channel axis, as in :func:`tile_features`.

    Returns
    -------
    sums, differences : (n, offset_count, 2 * levels - 1) int32 arrays
        Bin 0 counts the sum 0, and the difference ``-(levels - 1)``. If `tiles` has a channel
        axis, the shape is (n, channel_count, offset_count, 2 * levels - 1).

    Examples
    --------
    >>> sum_difference_histograms([[0, 1, 1]], 2, [(0, 1)], value_range=(0, 2))
    (array([[[0, 1, 1]]], dtype=int32), array([[[1, 1, 0]]], dtype=int32))
    """
    family = PairCounts("both", levels, offsets=offsets, binning=binning, value_range=value_range)
    counts = _count_pairs(family, tiles, mask, channel_axis)
    return counts[..., 0, :], counts[..., 1, :]


def cooccurrence(
    tiles: Any,
    levels: int = 32,
    offsets: Offsets = None,
    *,
    binning: str = "uniform",
    value_range: ValueRange = None,
    mask: Any = None,
    channel_axis: int | None = None,
) -> Array:
    """Compute the directed gray-level co-occurrence matrices of each tile.

    Parameters
    ----------
    tiles : array or list of arrays
        One image or a batch of images, in any shape that :func:`tile_features` accepts.
    levels : int, default 32
        Number of gray levels, 2 to 256.
    offsets : sequence of (int, int), optional
        Row and column displacements. The default is the four directions at distance 1.
    binning : {"uniform", "quantile", "equalize"}, default "uniform"
        The quantization method, as in :class:`Haralick`.
    value_range : (low, high), one (low, high) per channel, "auto" or "each", optional
        The range of the uniform bins. Required for them unless the dtype is uint8 or bool.
    mask : array or list of arrays, optional
        True at valid pixels, as in :func:`tile_features`.
    channel_axis : int, optional
        The channel axis, as in :func:`tile_features`.

    Returns
    -------
    counts : (n, offset_count, levels, levels) int32 array
        ``counts[..., i, j]`` is the number of pixels of level ``i`` with level ``j`` at the offset.
        With a channel axis, the shape is (n, channel_count, offset_count, levels, levels).

    Examples
    --------
    >>> cooccurrence([[0, 1, 1]], 2, [(0, 1)], value_range=(0, 2))[0, 0]
    array([[0, 1],
           [0, 1]], dtype=int32)
    """
    family = _create_cooccurrence_family(levels, offsets, binning, value_range)
    return _count_pairs(family, tiles, mask, channel_axis)


def interdependence(
    tiles: Any,
    levels: int = 32,
    offsets: Offsets = None,
    *,
    binning: str = "uniform",
    value_range: ValueRange = None,
    mask: Any = None,
    channel_axis: int | None = None,
) -> Array:
    """Compute the information that the sum and difference histograms lose (Unser's eq. 20).

    Parameters
    ----------
    tiles : array or list of arrays
        One image or a batch of images, in any shape that :func:`tile_features` accepts.
    levels : int, default 32
        Number of gray levels, 2 to 256.
    offsets : sequence of (int, int), optional
        Row and column displacements. The default is the four directions at distance 1.
    binning : {"uniform", "quantile", "equalize"}, default "uniform"
        The quantization method, as in :class:`Haralick`.
    value_range : (low, high), one (low, high) per channel, "auto" or "each", optional
        The range of the uniform bins. Required for them unless the dtype is uint8 or bool.
    mask : array or list of arrays, optional
        True at valid pixels, as in :func:`tile_features`.
    channel_axis : int, optional
        The channel axis, as in :func:`tile_features`.

    Returns
    -------
    information_loss : (n, offset_count) float32 array
        The loss in bits, relative to the directed co-occurrence matrix: 0 if sum and difference
        are independent, and NaN if there are no pairs. If `tiles` has a channel axis, the shape
        is (n, channel_count, offset_count).

    Examples
    --------
    >>> interdependence([[1, 1, 1]], 2, [(0, 1), (1, 0)], value_range=(0, 2))
    array([[ 0., nan]], dtype=float32)
    """
    family = _create_cooccurrence_family(levels, offsets, binning, value_range)
    return _count_pairs(family, tiles, mask, channel_axis, _compute_interdependence)


class HistogramStatistics(NamedTuple):
    """The statistics of Unser's Table I, with the shape of the histograms minus the last axis."""

    mean: np.ndarray
    variance: np.ndarray
    moments: dict[int, np.ndarray]
    """The central moments, keyed by order."""
    entropy: np.ndarray
    """The entropy in bits."""


def histogram_statistics(
    histograms: Any, kind: str, orders: Sequence[int] = (3, 4)
) -> HistogramStatistics:
    """Compute the mean, variance, central moments and entropy of histograms, on the host.

    Parameters
    ----------
    histograms : (..., 2 * levels - 1) array
        Either result of :func:`sum_difference_histograms`. An empty histogram produces NaN.
    kind : {"sum", "difference"}
        The histogram type, which determines the value of bin 0.
    orders : sequence of int, default (3, 4)
        The orders of the central moments to compute, 1 to 32.

    Returns
    -------
    HistogramStatistics
        A named tuple of ``mean``, ``variance``, ``moments`` (a dict keyed by order) and
        ``entropy`` (in bits). Each array has the shape ``histograms.shape[:-1]``.

    Examples
    --------
    >>> float(histogram_statistics([1, 1, 0], "difference").mean)
    -0.5
    """
    validate_choice("kind", kind, ("sum", "difference"))
    powers = [validate_integer("orders", order, 1, _MAX_ORDER) for order in as_tuple(orders)]
    counts = to_numpy(histograms)
    if counts.dtype.kind not in "iuf" or not counts.ndim or counts.shape[-1] % 2 == 0:
        raise InputError(
            "histograms must be numeric counts with 2 * levels - 1 bins on the last axis, "
            f"got dtype {counts.dtype} and shape {counts.shape}."
        )
    if (counts < 0).any():
        raise InputError(f"histograms must not contain negative counts, got {counts.min()}.")
    bin_count = counts.shape[-1]
    probabilities = _normalize_counts(np, counts)
    values = np.arange(bin_count) - (bin_count // 2 if kind == "difference" else 0)
    mean = probabilities @ values
    deviations = values - mean[..., None]
    moments = {power: (probabilities * deviations**power).sum(axis=-1) for power in {2, *powers}}
    requested_moments = {power: moments[power] for power in powers}
    return HistogramStatistics(
        mean, moments[2], requested_moments, _compute_entropy(np, probabilities)
    )


def _create_cooccurrence_family(
    levels: int, offsets: Offsets, binning: str, value_range: Any
) -> PairCounts:
    return PairCounts(
        "cooccurrence", levels, offsets=offsets, binning=binning, value_range=value_range
    )


def _count_pairs(
    family: PairCounts,
    tiles: Any,
    mask: Any,
    channel_axis: int | None,
    reduce_counts: Callable[[Any, Array], Array] | None = None,
) -> Array:
    with open_tiles(tiles, mask, channel_axis) as source:
        extractor = Extractor.fit(family, source)
        count_chunk_pairs, xp = extractor.create_chunk_function(source), source.context.backend.xp
        channel_shape = (
            () if source.layout.channel_axis is None else (source.pixel_format.channel_count,)
        )
        table_shape = family.pair_config.get_table_shape(family.histograms == "cooccurrence")

        def process_chunk(chunk: Any) -> Array:
            counts = count_chunk_pairs(chunk).reshape(
                -1, *channel_shape, family.pair_config.table_count, *table_shape
            )
            return reduce_counts(xp, counts) if reduce_counts else counts

        memory_estimate = extractor.memory_estimate
        reduction_bytes = 3 * memory_estimate.bytes_per_item if reduce_counts else 0
        return run_chunks(source, process_chunk, memory_estimate.add_item_bytes(reduction_bytes))


def _compute_interdependence(xp: Any, counts: Array) -> Array:
    level_count = counts.shape[-1]
    joint_probabilities = _normalize_counts(xp, counts.reshape(*counts.shape[:-2], -1))
    matrix = joint_probabilities.reshape(counts.shape)
    sums = _sum_antidiagonals(xp, matrix)
    differences = _sum_antidiagonals(xp, matrix[..., ::-1])
    a, b = xp.arange(level_count)[:, None], xp.arange(level_count)
    inverse_c0 = (sums[..., a + b] * differences[..., a - b + (level_count - 1)]).sum(axis=(-2, -1))
    information_loss = (
        _compute_entropy(xp, sums)
        + _compute_entropy(xp, differences)
        - _compute_entropy(xp, joint_probabilities)
        + xp.log2(inverse_c0)
    )
    return xp.where(information_loss < 0, 0, information_loss).astype(np.float32)


def _sum_antidiagonals(xp: Any, matrix: Array) -> Array:
    """Return the sum of each antidiagonal of `matrix`.

    Reshaping zero-padded rows to one element fewer shears the antidiagonals into columns.
    """
    *batch_shape, level_count, _ = matrix.shape
    padded_rows = xp.concatenate([matrix, xp.zeros(matrix.shape)], axis=-1).reshape(
        *batch_shape, -1
    )
    return (
        padded_rows[..., :-level_count]
        .reshape(*batch_shape, level_count, 2 * level_count - 1)
        .sum(axis=-2)
    )


def _normalize_counts(xp: Any, counts: Array) -> Array:
    total = counts.sum(axis=-1, dtype=np.float64)[..., None]
    return counts / xp.where(total > 0, total, np.nan)


def _compute_entropy(xp: Any, probabilities: Array) -> Array:
    return (probabilities * xp.log2(1 / xp.where(probabilities > 0, probabilities, 1))).sum(axis=-1)
