"""Georeferencing and the raster formats that require GDAL, accessed through rasterio."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gputex.io.blocks import Block
from gputex.io.entries import InputEntry, escape_file_name
from gputex.io.formats.base import (
    ImageFormat,
    ReadOptions,
    check_level_is_zero,
    check_lossless_labels,
)
from gputex.io.image_metadata import DEGREES, UNIT_LENGTHS, create_metadata
from gputex.io.masked_image import MaskedImage
from gputex.io.raster_views import AlphaBands
from gputex.io.rasters import Raster, UnreadableFileError

_CACHE_MB = 256


class GdalFormat(ImageFormat):
    suffixes = (".vrt", ".img", ".dat", ".bil", ".bip", ".bsq", ".asc", ".gpkg", ".nc", ".ntf")
    signature = rb"EHFA_HEADER_TAG|NITF0[12]|CDF[\1\2]"
    is_listed = False

    def open_rasters(
        self, entry: InputEntry, options: ReadOptions, resources: ExitStack
    ) -> Sequence[Raster]:
        check_level_is_zero(options)
        dataset = resources.enter_context(open_dataset(entry.local_path))
        _check_dataset(dataset, entry.local_path)
        if dataset.driver == "JPEG":
            check_lossless_labels(options, "JPEG")
        return [GdalRaster(dataset, options)]

    def has_embedded_georeference(self, entry: InputEntry) -> bool:
        return True


class Georeference(NamedTuple):
    crs: Any
    transform: Any
    control_points: Any
    rpcs: Any
    shape: tuple[int, int]

    def resize(self, shape: tuple[int, ...]) -> "Georeference":
        """Return the georeference of a pyramid level of `shape`, which has the same extent."""
        if self.transform.is_identity:
            return self
        scaling = self.transform.scale(self.shape[1] / shape[1], self.shape[0] / shape[0])
        return self._replace(transform=self.transform @ scaling, shape=(shape[0], shape[1]))

    def has_same_grid(self, other: "Georeference") -> bool:
        """Return whether `other` has the same grid, to within 0.01 pixels per 10,000 pixels."""
        if self._is_empty() or other._is_empty():
            return True
        if self._get_non_affine_georeference() != other._get_non_affine_georeference():
            return False
        if self.transform.is_degenerate or not _is_same_crs(self.crs, other.crs):
            return False
        transform_error = np.reshape(~self.transform @ other.transform, (3, 3)) - np.eye(3)
        return bool((abs(transform_error) @ (1e4, 1e4, 1) < 0.01).all())

    def _is_empty(self) -> bool:
        """Return whether this is only the identity transform, which is rasterio's default."""
        return self.transform.is_identity and not (self.crs or self.control_points or self.rpcs)

    def _get_non_affine_georeference(self) -> Any:
        """Return the control points and RPCs if the transform is the identity, otherwise None."""
        points = [(point.row, point.col, point.x, point.y) for point in self.control_points]
        return (points, self.rpcs and self.rpcs.to_dict()) if self.transform.is_identity else None


def _is_same_crs(crs: Any, other_crs: Any) -> bool:
    """Return whether they are equal or have one EPSG code. A missing CRS matches any."""
    if not crs or not other_crs or crs == other_crs:
        return True
    code = crs.to_epsg()
    return code is not None and code == other_crs.to_epsg()


def is_rasterio_installed() -> bool:
    return find_spec("rasterio") is not None


@contextmanager
def open_dataset(path: str | Path, mode: str = "r") -> Iterator[Any]:
    if not is_rasterio_installed():
        raise UnreadableFileError(
            "rasterio is required to read the georeference and nodata value; install gputex with "
            "the 'geo' extra"
        )
    import rasterio

    # `GdalRaster` applies both a nodata value and an alpha band.
    warnings.filterwarnings("ignore", category=rasterio.errors.NodataShadowWarning)
    path = Path(path).absolute()
    if escape_file_name(str(path)) != str(path):
        raise UnreadableFileError("GDAL requires a path in the UTF-8 encoding; rename the file")
    with rasterio.Env(
        GDAL_CACHEMAX=_CACHE_MB << 20,
        GDAL_PAM_ENABLED=mode == "r",
        GDAL_ERROR_ON_LIBJPEG_WARNING=True,
    ):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            dataset = rasterio.open(path, mode)
        with dataset:
            yield dataset


def read_georeference(path: str) -> Georeference:
    with open_dataset(path) as dataset:
        points, points_crs = dataset.gcps
        return Georeference(
            dataset.crs or points_crs, dataset.transform, points, dataset.rpcs, dataset.shape
        )


class GdalRaster(Raster):
    def __init__(self, dataset: Any, options: ReadOptions) -> None:
        self._dataset, self.shape = dataset, dataset.shape
        self.nbytes = math.prod(self.shape) * dataset.count * np.dtype(dataset.dtypes[0]).itemsize
        self.segment_shape = dataset.block_shapes[0]
        colors = [interpretation.name for interpretation in dataset.colorinterp]
        self._alpha = AlphaBands(
            [index for index, color in enumerate(colors) if color == "alpha" and index],
            options.alpha,
            self.shape,
            lambda block: _read_block(dataset.read, block),
            int(dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 0)),
        )
        # `_alpha` decides whether an alpha band is a mask.
        self._has_mask = any(
            {flag.name for flag in flags}.isdisjoint({"all_valid", "alpha"})
            for flags in dataset.mask_flag_enums
        )
        band_indices = sorted(set(range(dataset.count)) - set(self._alpha.band_indices))
        self._palette = None
        if options.converts_colors and [colors[index] for index in band_indices] == ["palette"]:
            colormap, band_indices = dataset.colormap(1), []
            self._palette = np.array([colormap[value][:3] for value in sorted(colormap)], np.uint8)
        names, colors, scales, offsets = (
            [values[index] for index in band_indices]
            for values in (dataset.descriptions, colors, dataset.scales, dataset.offsets)
        )
        self.metadata = create_metadata(names, colors, scales, offsets, *_read_pixel_size(dataset))

    def read(self, block: Block) -> MaskedImage:
        pixels, valid = _read_block(self._dataset.read, block), None
        if self._has_mask:
            valid = _read_block(self._dataset.read_masks, block) != 0
        pixels, valid = self._alpha.convert_to_mask(MaskedImage(pixels, valid))
        if self._palette is not None:
            pixels = self._palette.take(pixels[..., 0], axis=0, mode="clip")
        return MaskedImage.from_mask(pixels, valid)


def _read_pixel_size(dataset: Any) -> tuple[Sequence[float], str]:
    """Return `pixel_size` and `pixel_unit`; see `ImageMetadata`."""
    crs = dataset.crs
    if not crs or dataset.transform.is_identity or not (crs.is_projected or crs.is_geographic):
        return (), DEGREES
    if crs.is_geographic:
        return dataset.res[::-1], DEGREES
    length = crs.linear_units_factor[1]
    is_in_feet = math.isclose(length, UNIT_LENGTHS["ft"], rel_tol=1e-4)
    return [side * length for side in dataset.res[::-1]], "ft" if is_in_feet else "m"


def _read_block(read_bands: Callable[..., np.ndarray], block: Block) -> np.ndarray:
    window = (block.top, block.bottom), (block.left, block.right)
    return np.moveaxis(read_bands(window=window), 0, 2)


def _check_dataset(dataset: Any, path: str) -> None:
    """Raise an error if GDAL would omit images of `dataset`, or fill missing data with zeros."""
    if dataset.subdatasets:
        raise UnreadableFileError(
            f"it contains {len(dataset.subdatasets)} images or variables, and GDAL can read only "
            "one; extract one with gdal_translate"
        )
    if dataset.driver == "ENVI" and dataset.tags(ns="ENVI").get("file_compression", "0") == "0":
        value_count = math.prod(dataset.shape) * dataset.count
        byte_count = value_count * np.dtype(dataset.dtypes[0]).itemsize
        if (
            os.path.getsize(path)
            < int(dataset.tags(ns="ENVI").get("header_offset", 0)) + byte_count
        ):
            raise EOFError("the pixel data is incomplete")
