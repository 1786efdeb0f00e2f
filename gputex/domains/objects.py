"""Texture features of labeled objects, in images and volumes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gputex.backends import is_on_device, load_kernels, to_numpy
from gputex.backends.base import Array, GatherSource
from gputex.backends.protocols.boxes import BoxKernels
from gputex.domains.extractor import Extractor, validate_families
from gputex.domains.tiles import FeatureTable
from gputex.errors import InputError
from gputex.execution.chunk_loop import create_direct_upload
from gputex.execution.context import ExecutionContext, open_execution_context
from gputex.families import Family, Haralick
from gputex.families.base import VOLUME_MODES
from gputex.inputs.box_source import BoxTileSource
from gputex.inputs.tile_sources import ArrayTileSource
from gputex.inputs.validation import MAX_PIXELS, create_image_source, validate_numeric_array
from gputex.validation import validate_choice, validate_integer

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False)
class RegionTable(FeatureTable):
    """The result of :func:`region_features`: a :class:`FeatureTable` with one row per label.

    Attributes
    ----------
    pixel_counts : (object_count,) integer array
        The number of pixels with each label, including invalid pixels. On the same device as the
        input.

    Examples
    --------
    >>> table = region_features(np.zeros((1, 3), np.uint8), [[7, 7, 2]])
    >>> table.labels, table.pixel_counts
    (array([2, 7]), array([1, 2]))
    """

    _labels: Array = field(repr=False)
    pixel_counts: Array = field(repr=False)

    @property
    def labels(self) -> Array:
        """(object_count,) array: the object labels, ascending, on the same device as the input."""
        return self._labels

    def to_pandas(self) -> "pandas.DataFrame":
        """Convert the table to a data frame on the host.

        Returns
        -------
        pandas.DataFrame
            Indexed by ``label``. The column ``pixels`` contains ``pixel_counts``, and is followed
            by the features.
        """
        frame = super().to_pandas().rename_axis("label")
        frame.insert(0, "pixels", to_numpy(self.pixel_counts))
        return frame


def region_features(
    image: Any,
    labels: Any,
    families: Family | Sequence[Family] = Haralick(),  # noqa: B008 (frozen)
    *,
    volume: bool | str = False,
    mask: Any = None,
    channel_axis: int | None = None,
) -> RegionTable:
    """Compute texture features for each labeled object.

    A pixel pair is counted only if both pixels have the object's label.

    Parameters
    ----------
    image : (H, W) or (H, W, 3) array, or an array with `channel_axis`
        On the host or on a GPU.
    labels : (H, W) array of integers, or of bools for one object
        0 is the background. Labels need not be consecutive.
    families : family or list of families, default ``Haralick()``
        The features to compute. Value ranges and thresholds that are estimated from the data use
        only labeled pixels.
    volume : {False, True, "in-plane"}, default False
        Whether `image` and `labels` have a slice axis before the row axis. True uses thirteen
        directions, and ``"in-plane"`` uses the four within each slice.
    mask : array, optional
        True at valid pixels, as in :func:`tile_features`.
    channel_axis : int, optional
        The channel axis, as in :func:`tile_features`.

    Returns
    -------
    RegionTable
        One row per label, in ascending order.

    Examples
    --------
    >>> family = Haralick(["contrast"], levels=8, value_range=(0, 8))
    >>> result = region_features([[0, 1, 5, 5]], [[1, 1, 900, 900]], family)
    >>> result.labels, result.values.ravel()
    (array([  1, 900]), array([1., 0.], dtype=float32))
    """
    families = adapt_families_to_objects(families, volume)
    with open_objects(image, labels, families, volume, mask, channel_axis) as objects:
        source = objects.boxes if objects.boxes.item_count else objects.image
        return objects.compute_features(Extractor.fit(families, source))


def adapt_families_to_objects(families: Any, volume: Any) -> tuple[Family, ...]:
    volume = validate_choice("volume", volume, VOLUME_MODES)
    return tuple(family.adapt_to_objects(volume) for family in validate_families(families))


class LabeledObjects(NamedTuple):
    image: ArrayTileSource
    boxes: BoxTileSource
    labels: Array  # on the backend
    pixel_counts: Array

    def compute_features(self, extractor: Extractor) -> RegionTable:
        backend, is_device_input = self.boxes.context.backend, self.boxes.is_on_device
        values = (backend.xp if is_device_input else np).empty(
            (0, len(extractor.names)), np.float32
        )
        if self.boxes.item_count:
            values = extractor.compute_table(self.boxes)
        label_arrays = (
            array if is_device_input else backend.to_host(array)
            for array in (self.labels, self.pixel_counts)
        )
        return RegionTable(values, *extractor.result_metadata, *label_arrays)


@contextmanager
def open_objects(
    image: Any,
    labels: Any,
    families: Sequence[Family],
    volume: Any,
    mask: Any = None,
    channel_axis: int | None = None,
) -> Iterator[LabeledObjects]:
    with open_execution_context(image if is_on_device(image) else None) as context:
        xp, backend = context.backend.xp, context.backend
        if is_on_device(labels) and not is_on_device(image):
            raise InputError("labels is on a GPU but image is not; move both to the same device.")
        labels = _validate_labels(context, labels, volume)
        image_source = _create_2d_source(context, image, mask, channel_axis, labels.shape)
        volume_shape = (-1, *labels.shape[-2:])
        unsigned_labels = labels.view(f"u{labels.itemsize}").reshape(volume_shape)
        object_rows = load_kernels(backend, BoxKernels).find_boxes(unsigned_labels)
        object_rows = object_rows[xp.ascontiguousarray(object_rows[:, 6]).view(np.uint64).argsort()]
        label_values = object_rows[:, 6].astype(labels.dtype)
        if labels.dtype.kind == "i" and len(label_values) and label_values[-1] < 0:
            raise InputError(_format_label_error(f"the negative value {int(label_values[-1])}"))

        box_sizes = backend.to_host(xp.ascontiguousarray(object_rows[:, 3:6].T, np.int32)).T
        if len(box_sizes) and box_sizes.prod(axis=1, dtype=np.int64).max() > MAX_PIXELS:
            raise InputError(
                f"The bounding box of an object exceeds {MAX_PIXELS:,} pixels. "
                "Split the image into tiles."
            )
        chunk = image_source.load(slice(None), create_direct_upload(backend))
        pixels, valid = (
            None
            if array is None
            else xp.ascontiguousarray(array).reshape(-1, *unsigned_labels.shape)
            for array in (chunk.pixels, chunk.valid)
        )
        slice_padding = max(family.get_slice_padding() for family in families) if volume else None
        gather_source = GatherSource(pixels, valid, unsigned_labels)
        boxes = BoxTileSource(
            context,
            image_source.is_on_device,
            image_source.pixel_format,
            gather_source,
            object_rows[:, :7],
            box_sizes,
            slice_padding,
        )
        yield LabeledObjects(image_source, boxes, label_values, object_rows[:, 7])


def _validate_labels(context: ExecutionContext, labels: Any, volume: Any) -> Array:
    """Return `labels` as a contiguous integer array on the backend."""
    labels = labels.filled(0) if np.ma.isMaskedArray(labels) else labels
    xp = context.backend.xp
    labels = validate_numeric_array(context, "labels", labels, load_fully=True)
    if labels.ndim != (3 if volume else 2) or not labels.size:
        remedy = "(slices, H, W) for a volume" if volume else "(H, W), or volume=True for a volume"
        raise InputError(f"labels has shape {labels.shape}. Pass {remedy}.")
    labels = xp.asarray(labels.astype(labels.dtype.newbyteorder("="), copy=False))
    if labels.dtype.kind == "f":
        is_integer = (xp.floor(labels) == labels) & (xp.abs(labels) < np.float64(2**63))
        if not is_integer.all():
            raise InputError(_format_label_error(f"the value {float(labels[~is_integer][0]):g}"))
        labels = labels.astype(np.int64)
    return xp.ascontiguousarray(labels.astype(np.uint8) if labels.dtype.kind == "b" else labels)


def _format_label_error(invalid_value: str) -> str:
    return (
        f"labels contains {invalid_value}. Labels must be integers, with 0 for the background; "
        "resample labels only by nearest-neighbor interpolation."
    )


def _create_2d_source(
    context: ExecutionContext,
    image: Any,
    mask: Any,
    channel_axis: int | None,
    label_shape: tuple[int, ...],
) -> ArrayTileSource:
    """Return `image` as one tile, with a volume's slices concatenated along the row axis."""
    pixels = validate_numeric_array(context, "image", image, load_fully=True)
    rank, spatial_shape = pixels.ndim, tuple(pixels.shape)
    if channel_axis is None and spatial_shape == (*label_shape, 3):
        channel_axis = -1
    if channel_axis is not None and rank > len(label_shape):
        channel_axis = validate_integer("channel_axis", channel_axis, -rank, rank - 1) % rank
        spatial_shape = spatial_shape[:channel_axis] + spatial_shape[channel_axis + 1 :]
    if spatial_shape != label_shape:
        remedy = "Pass channel_axis" if len(spatial_shape) > len(label_shape) else "They must match"
        raise InputError(
            f"labels has shape {label_shape} but image has shape {tuple(pixels.shape)}. {remedy}."
        )
    if len(label_shape) == 2:
        return create_image_source(
            context, image if np.ma.is_masked(image) else pixels, mask, channel_axis
        )

    def concatenate_slices(array: Array) -> Array:
        if array.ndim == 4:
            array = array.transpose(
                channel_axis, *(axis for axis in range(4) if axis != channel_axis)
            )
        return array.reshape(-1, label_shape[0] * label_shape[1], label_shape[2])

    if mask is not None:
        mask = validate_numeric_array(context, "mask", mask, load_fully=True)
        if mask.shape not in (label_shape, pixels.shape):
            raise InputError(f"mask has shape {mask.shape}; pass a mask of shape {label_shape}.")
        mask = concatenate_slices(mask)
    return create_image_source(
        context, concatenate_slices(image if np.ma.is_masked(image) else pixels), mask, 0
    )
