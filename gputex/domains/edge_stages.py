"""The intermediate results of edge separation for one image."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Array, Backend
from gputex.backends.protocols.edge_config import BORDER_WIDTH, UNREACHABLE, WORD_BITS, EdgeMethod
from gputex.backends.protocols.edges import EdgeKernels, compute_edge_maps, compute_generations
from gputex.backends.protocols.moments import compute_mean
from gputex.domains.extractor import NO_PREPROCESSING, fit_quantizers
from gputex.errors import InputError
from gputex.families.edges import EdgeSeparation
from gputex.families.equalization import validate_tile_size
from gputex.inputs.validation import open_tiles


@dataclass(frozen=True, eq=False, repr=False)
class EdgeStages:
    """The result of :func:`edge_stages`: arrays on the same device as the image.

    K is the number of orientations: 8, or 4 for the alternate method.

    Attributes
    ----------
    flattened : (H, W) uint8 array
        The image, histogram-equalized to 64 levels.
    magnitude, orientation : (H, W) uint8 array
        The maximum response of the eight templates, and its index. Orientation k points k x 45
        degrees counterclockwise from east, with the bright side on its left. The alternate method
        does not use these.
    smoothed : (K, H, W) integer array
        One magnitude map per orientation; for the alternate method, the template responses.
    thinned : (K, H, W) bool array
        The edges, thinned to a width of one pixel.
    filled : (K, H, W) bool array
        The thinned edges, with gaps filled and isolated pixels removed.
    labels : (K, H, W) int32 array
        0 for non-edge pixels. Segments are numbered from 1, by orientation, then by first pixel.
    segment_orientations : (segment_count,) int64 array
        Element i is the orientation of label i + 1.
    distances : (segment_count, K) float32 array
        Row i is the growth generation in which label i + 1 reaches each orientation, or NaN.
    separation : (K, K) float64 array
        The mean of the rows of ``distances`` for each orientation.
    """

    flattened: Array
    magnitude: Array
    orientation: Array
    smoothed: Array
    thinned: Array
    filled: Array
    labels: Array
    segment_orientations: Array
    distances: Array
    separation: Array

    def __repr__(self) -> str:
        return f"<EdgeStages of {self.flattened.shape}: {len(self.distances)} segments>"


def edge_stages(image: Any, family: EdgeSeparation = EdgeSeparation()) -> EdgeStages:  # noqa: B008
    """Detect the edges of one grayscale image, and return every intermediate result.

    Parameters
    ----------
    image : (H, W) array
        On the host or on a GPU. It must contain no invalid pixels.
    family : EdgeSeparation, default ``EdgeSeparation()``
        The edge detection method and its parameters.

    Returns
    -------
    EdgeStages
        The arrays of each stage, with the attributes ``flattened``, ``magnitude``,
        ``orientation``, ``smoothed``, ``thinned``, ``filled``, ``labels``,
        ``segment_orientations``, ``distances`` and ``separation``.

    Examples
    --------
    >>> stripes = np.tile(np.repeat(np.array([0, 255], np.uint8), 8), (32, 2))
    >>> stages = edge_stages(stripes)
    >>> stages.segment_orientations
    array([2, 6, 6])
    >>> stages.distances[:, [2, 6]]
    array([[nan,  4.],
           [ 4.,  8.],
           [ 4.,  8.]], dtype=float32)
    """
    if not isinstance(family, EdgeSeparation):
        raise InputError(f"family must be an EdgeSeparation instance, got {family!r}.")
    if len(getattr(image, "shape", (0, 0))) != 2:
        raise InputError(
            f"image must be one grayscale (H, W) image, got shape {tuple(image.shape)}."
        )
    with open_tiles(image) as tiles:
        if (tiles.item_count, tiles.pixel_format.channel_count) != (1, 1):
            raise InputError(
                "image must be one grayscale (H, W) image, got several images or channels."
            )
        validate_tile_size(*next(iter(tiles.count_sizes())))
        backend = tiles.context.backend
        pixel_format, (quantizer,) = fit_quantizers(
            [family.quantization], NO_PREPROCESSING, tiles, is_training=False
        )
        planes = quantizer.create_plane_function(backend, pixel_format)(
            tiles.load(np.zeros(1, int), backend.xp.asarray)
        )
        if planes.valid is not None and not planes.valid.all():
            raise InputError(
                "image contains invalid pixels, which edge detection does not support. "
                "Crop the image or fill them."
            )
        arrays = _compute_stages(backend, planes.pixels, family.edge_method)
        return EdgeStages(*(arrays if tiles.is_on_device else map(backend.to_host, arrays)))


def _compute_stages(backend: Backend, pixels: Array, method: EdgeMethod) -> tuple[Array, ...]:
    """Return the arrays of each stage for `pixels`, in the field order of EdgeStages."""
    xp, kernels = backend.xp, load_kernels(backend, EdgeKernels)
    _, row_count, column_count = pixels.shape
    levels = kernels.equalize_histogram(pixels)
    gradients = kernels.compute_gradients(levels)
    edge_maps = compute_edge_maps(kernels, levels, method, gradients)
    thinned = kernels.thin_edges(edge_maps, method.scan_line_count)
    filled = kernels.fill_gaps(thinned)
    segments = kernels.label_segments(filled)
    generations = compute_generations(kernels, filled, column_count, segments, method)
    power_sums = kernels.compute_power_sums(generations, segments.plane_offsets, 2)

    labels = xp.zeros(filled.size * WORD_BITS, np.int32)
    labels[segments.positions] = segments.segment_indices + 1
    labels = labels.reshape(method.orientation_count, row_count, -1)[..., :column_count]
    thinned_bits = thinned[0].view(np.uint8)[..., None] >> xp.arange(8, dtype=np.uint8) & 1
    return (
        levels[0],
        (gradients[0] >> 3).astype(np.uint8),
        (7 - (gradients[0] & 7)).astype(np.uint8),
        edge_maps[0, :, BORDER_WIDTH:-BORDER_WIDTH, BORDER_WIDTH:-BORDER_WIDTH],
        thinned_bits.reshape(method.orientation_count, row_count, -1)[..., :column_count] != 0,
        labels != 0,
        labels,
        xp.searchsorted(segments.plane_offsets, xp.arange(len(generations)), side="right") - 1,
        xp.where(generations == UNREACHABLE, np.nan, generations).astype(np.float32),
        compute_mean(xp, power_sums),
    )
