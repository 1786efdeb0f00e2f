"""Open a file as an image stack, a single scene, or an image with labeled objects."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from gputex.errors import InputError
from gputex.inputs.tile_sources import AxisLayout
from gputex.inputs.validation import find_channel_axis
from gputex.io.blocks import Block
from gputex.io.cellpose import is_cellpose_segmentation, read_cellpose_labels
from gputex.io.entries import InputEntry
from gputex.io.formats import (
    has_inaccessible_georeference,
    is_georeferenced,
    open_rasters,
    read_georeference,
    read_volume,
)
from gputex.io.formats.base import (
    ReadOptions,
    Volume,
    check_level_is_zero,
    format_read_error,
    move_channels_last,
    wrap_read_errors,
)
from gputex.io.formats.detection import identify_file
from gputex.io.formats.npy import NpyArray, NpyRaster
from gputex.io.image_metadata import Grid, ImageMetadata
from gputex.io.label_images import LabelRaster, merge_label_channels
from gputex.io.masked_image import MaskedImage
from gputex.io.pixel_sizes import compute_level_scale
from gputex.io.polygons import is_polygon_file
from gputex.io.raster_views import NodataRaster
from gputex.io.rasters import ArrayRaster, MaskedRaster, Raster, UnreadableFileError
from gputex.io.resampling import align_raster
from gputex.io.storage import Url
from gputex.jobs.reading.alignment import check_same_grid, reduce_grid
from gputex.jobs.reading.remote_stack import RemoteStack

DEFAULT_READ_OPTIONS = ReadOptions()
LABEL_READ_OPTIONS = ReadOptions(converts_colors=False, alpha="mask")


class PixelConverter(Protocol):
    def __call__(self, image: MaskedImage, metadata: ImageMetadata) -> MaskedImage:
        """Check or convert `image`, given the `metadata` of its file. It must be picklable.

        Channels are the last axis; the leading axes are those of an image, a stack or a volume.
        Raising `UnreadableFileError` rejects the file.
        """


def open_stack(entry: InputEntry, options: ReadOptions, resources: ExitStack) -> np.ndarray:
    """Return the memory-mapped .npy file `entry` with axes (image, row, column, channel)."""
    array = NpyArray(entry, resources)
    layout = AxisLayout(len(array.shape), _find_channel_axis(array, options, False))
    if isinstance(entry.name, Url):
        return cast(np.ndarray, RemoteStack(array, layout))
    return layout.to_4d(array.map_memory()).transpose(0, 2, 3, 1)


def _find_channel_axis(array: NpyArray, options: ReadOptions, is_single_image: bool) -> int | None:
    check_level_is_zero(options)
    if not options.converts_colors and len(array.shape) == 3 and 1 in array.shape[::2]:
        return 2 if array.shape[2] == 1 else 0  # --channel-axis does not apply to labels or masks
    try:
        return find_channel_axis(array.shape, options.channel_axis, is_single_image)
    except InputError as error:
        raise UnreadableFileError(str(error).replace("channel_axis", "--channel-axis")) from None


def open_scene(
    entry: InputEntry, resources: ExitStack, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> Raster:
    """Return the only image of `entry`."""
    if not options.converts_colors and is_cellpose_segmentation(entry.name):
        labels = read_cellpose_labels(entry.local_path)
        if labels.ndim != 2:
            raise UnreadableFileError(f"its labels have shape {labels.shape}; pass --volume")
        return ArrayRaster(MaskedImage(labels[..., None], None))
    identified_file = identify_file(entry)
    if identified_file.image_format.is_memory_mapped:
        array = NpyArray(entry, resources)
        raster = NpyRaster(array, _find_channel_axis(array, options, True))
        return raster if options.nodata is None else NodataRaster(raster, options.nodata)
    first_page, *other_pages = open_rasters(entry, options, resources, identified_file)
    if other_pages:
        other_pages[-1].read(Block(0, 0, 1, 1))  # raises if the file is truncated
        raise UnreadableFileError(
            f"it contains {len(other_pages) + 1} images, expected 1; pass --channel-axis 0 if they "
            "are channels, or use features --labels --volume if they are slices"
        )
    return first_page


class SceneReader:
    """Reader of a single scene, with its metadata, and its georeference if the file has one.

    With `ReadOptions.pixel_size`, `shape` and `read` refer to the resampled scene, and `grid` and
    `georeference` to the file. `raster.scale` converts coordinates from the first to the second.
    """

    def __init__(
        self, path: Path, resources: ExitStack, options: ReadOptions = DEFAULT_READ_OPTIONS
    ) -> None:
        self.path, self._resources = path, resources
        self.convert_pixels: PixelConverter | None = None  # applied by `read`
        entry = InputEntry(str(path))
        with wrap_read_errors(path):
            self.raster = open_scene(entry, resources, options)
            self.georeference = read_georeference(entry)
        self.shape, self.metadata = self.raster.shape, self.raster.metadata
        self.grid = get_input_grid(self.raster)._replace(georeference=self.georeference)
        self.band_names = self.metadata.band_names

    def read(self, block: Any) -> MaskedImage:
        with wrap_read_errors(self.path):
            image = self.raster.read(block)
            return self.convert_pixels(image, self.metadata) if self.convert_pixels else image

    def open_aligned_raster(self, path: Path) -> "SceneReader":
        """Open the label raster at `path`, which must have the same grid as this scene."""
        labels = SceneReader(path, self._resources, LABEL_READ_OPTIONS)
        with wrap_read_errors(path):
            check_same_grid(self.grid, labels.grid)
        labels.raster = align_raster(LabelRaster(labels.raster), self.raster)
        labels.shape = self.shape
        return labels

    def apply_mask(self, path: Path | None) -> None:
        if path is None:
            return
        if is_polygon_file(path):
            with wrap_read_errors(path):
                polygon_mask = _open_polygon_mask(str(path), self.raster, self.georeference)
            self.raster = MaskedRaster(self.raster, polygon_mask)
            return
        mask = SceneReader(path, self._resources, LABEL_READ_OPTIONS)
        with wrap_read_errors(path):
            check_same_grid(reduce_grid(self.grid, mask.shape), mask.grid)
        self.raster = MaskedRaster(self.raster, align_raster(mask.raster, self.raster))


def get_input_grid(raster: Raster) -> Grid:
    """Return the grid of `raster` before resampling, without its georeference."""
    return Grid(raster.input_shape or raster.shape, affine=raster.affine)


def open_mask(
    mask_entry: InputEntry, entry: InputEntry, image: Raster, level: int, resources: ExitStack
) -> Raster:
    """Return `mask_entry` on the grid of `image`, which is pyramid level `level` of `entry`."""
    with name_file_in_errors("mask", mask_entry):
        if is_polygon_file(mask_entry.name):
            if has_inaccessible_georeference(entry):
                raise UnreadableFileError(
                    "polygons require the georeference of the image, which can be read only from "
                    "a local file; download or extract the image first"
                )
            options = ReadOptions(alpha="band")
            full_shape = open_rasters(entry, options, resources)[0].shape if level else None
            return _open_polygon_mask(mask_entry.name, image, read_georeference(entry), full_shape)
        mask = open_scene(mask_entry, resources, LABEL_READ_OPTIONS)
        input_grid = get_input_grid(image)
        grid = reduce_grid(input_grid, mask.shape)
        is_reduced = level > 0 or grid is not input_grid
        check_alignment(entry, grid, mask_entry, get_input_grid(mask), is_reduced)
    return align_raster(mask, image)


def _open_polygon_mask(
    path: str, image: Raster, georeference: Any, full_shape: tuple[int, int] | None = None
) -> Raster:
    """Return the polygons on the grid of `image`. A pyramid level requires level 0's shape."""
    from gputex.io.polygons.raster import PolygonRaster
    from gputex.io.polygons.repair import load_polygons

    scale = compute_level_scale(full_shape, image.shape) if full_shape else image.scale
    shape = full_shape or get_input_grid(image).shape
    geometries = load_polygons(path, shape, georeference, is_mask=True).geometries
    return PolygonRaster(geometries, np.ones(len(geometries), np.int64), image.shape, scale)


def check_alignment(
    entry: InputEntry,
    grid: Grid,
    other_entry: InputEntry,
    other_grid: Grid,
    is_reduced: bool = False,
) -> None:
    """Compare the grids of an image and of its mask or labels.

    `is_reduced` means that `grid` has a lower resolution than the file `entry`.
    The georeferences are read only if both files have one, because that requires GDAL.
    """
    if is_georeferenced(other_entry) and is_georeferenced(entry):
        georeference: Any = read_georeference(entry)
        other_grid = other_grid._replace(georeference=read_georeference(other_entry))
        grid = grid._replace(
            georeference=georeference.resize(grid.shape) if is_reduced else georeference
        )
    check_same_grid(grid, other_grid)


@contextmanager
def name_file_in_errors(description: str, entry: InputEntry) -> Iterator[None]:
    """Attribute errors to `entry`, a mask or label file, instead of to the image."""
    try:
        yield
    except Exception as error:
        raise UnreadableFileError(
            f"its {description} {Path(entry.name).name}: {format_read_error(error)}"
        ) from None


class LabeledImage(NamedTuple):
    image: MaskedImage  # an image or a volume
    labels: np.ndarray  # has no channel axis
    metadata: ImageMetadata


def read_objects(
    entry: InputEntry, label_entry: InputEntry, options: ReadOptions, volume_mode: Any
) -> LabeledImage:
    if volume_mode:
        image, affine, metadata = read_volume(entry, options)
    else:
        with ExitStack() as resources:
            raster = open_scene(entry, resources, options)
            image, affine, metadata = raster.read_all(), raster.affine, raster.metadata
    with name_file_in_errors("label file", label_entry):
        (labels, is_valid), label_affine, _ = _read_labels(label_entry, volume_mode)
        grid = Grid(image.pixels.shape[:-1], affine=affine)
        label_grid = Grid(labels.shape[:-1], affine=label_affine)
        check_alignment(entry, grid, label_entry, label_grid, options.level > 0)
    if is_valid is not None:
        labels = np.where(is_valid, labels, labels.dtype.type(0))
    return LabeledImage(image, labels[..., 0], metadata)


def _read_labels(entry: InputEntry, volume_mode: Any) -> Volume:
    if not volume_mode:
        with ExitStack() as resources:
            raster = open_scene(entry, resources, LABEL_READ_OPTIONS)
            return Volume(merge_label_channels(raster.read_all()), raster.affine)
    if is_cellpose_segmentation(entry.name):
        labels = move_channels_last(read_cellpose_labels(entry.local_path), None)
        return Volume(MaskedImage(labels, None))
    volume = read_volume(entry, LABEL_READ_OPTIONS)
    return volume._replace(image=merge_label_channels(volume.image))
