"""Seeded, randomly perturbed copies of training tiles."""

import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from gputex.backends import to_numpy
from gputex.domains.extractor import Extractor
from gputex.inputs.tile_sources import ArrayTileSource, AxisLayout, ListTileSource, TileSource
from gputex.io.masked_image import MaskedImage
from gputex.models import perturbations
from gputex.models.augmentation_config import PERTURBATION_NAMES, AugmentationConfig

_BLOCK_VALUE_COUNT = 1 << 24
_IMAGES_PER_TASK = 32
_PERTURBATION_PROBABILITY = 0.5
_MAX_LOG_SCALE, _MAX_LOG_GAMMA, _MAX_GAIN_CHANGE = 0.16, 0.25, 0.04
_BLUR_SIGMAS, _JPEG_QUALITIES = (0.3, 0.8), (65, 100)
_MAX_NOISE_LEVELS = 3
_LAYOUT = AxisLayout(rank=4, channel_axis=3)


class Augmenter(NamedTuple):
    """Creates the copies of a tile from its pixels and the seed.

    A copy is therefore independent of the tile's index, the batch size and the thread count.
    """

    config: AugmentationConfig
    extractor: Extractor

    def create_copy(self, image: MaskedImage, copy_index: int) -> tuple[MaskedImage, int]:
        """Return a copy of `image` with the same shape and dtype, and its perturbation flags."""
        rng = create_image_rng(image, self.config.seed, copy_index)
        names = self._list_perturbations()
        selected_names: set[str] = set()
        while names and not selected_names:
            selected_names = {name for name in names if rng.random() < _PERTURBATION_PROBABILITY}
        dtype, (row_count, column_count, channel_count) = image.pixels.dtype, image.pixels.shape
        if "rotation" in selected_names:
            symmetry_count = 8 if row_count == column_count else 4
            image = perturbations.reorient_image(image, int(rng.integers(1, symmetry_count)))
        if "rescale" in selected_names:
            factor = np.exp(rng.uniform(-_MAX_LOG_SCALE, _MAX_LOG_SCALE))
            image = perturbations.rescale_image(image, factor)
            image = perturbations.crop_or_reflect(image, row_count, column_count)
        values = image.pixels
        if "blur" in selected_names:
            values = perturbations.blur_pixels(values, rng.uniform(*_BLUR_SIGMAS))
        if "gamma" in selected_names:
            gamma = np.exp(rng.uniform(-_MAX_LOG_GAMMA, _MAX_LOG_GAMMA))
            gains = 1 + rng.uniform(-_MAX_GAIN_CHANGE, _MAX_GAIN_CHANGE, channel_count)
            values = perturbations.apply_gamma(values, gamma, gains)
        if "noise" in selected_names:
            std = rng.uniform(0, _MAX_NOISE_LEVELS) * get_level_size(self.extractor, values)
            values = perturbations.add_noise(values, std, rng)
        pixels = perturbations.convert_to_dtype(values, dtype)
        if "jpeg" in selected_names:
            pixels = perturbations.compress_jpeg(pixels, int(rng.integers(*_JPEG_QUALITIES)))
        flags = sum(1 << PERTURBATION_NAMES.index(name) for name in selected_names)
        return MaskedImage(pixels, image.valid), flags

    def _list_perturbations(self) -> list[str]:
        """Return the configured perturbations that are defined for the pixel format."""
        is_8_bit = perturbations.is_8_bit_gray_or_rgb(self.extractor.pixel_format)
        return [
            name
            for name in PERTURBATION_NAMES
            if name in self.config.names and (is_8_bit or name not in ("gamma", "jpeg"))
        ]


def create_image_rng(image: MaskedImage, *seeds: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(image.pixels.tobytes()), *seeds])


def get_level_size(extractor: Extractor, pixels: np.ndarray) -> np.ndarray:
    """Return 1/256 of each channel's value range: the fitted one, or else that of `pixels`."""
    if extractor.pixel_format.dtype == "uint8":
        return np.ones(pixels.shape[2])
    level_sizes = np.ptp(perturbations.convert_to_float(pixels) / 256, axis=(0, 1))
    ranges = extractor.quantizers[0].ranges
    if ranges and not extractor.preprocessing.normalize:
        channels = list(extractor.preprocessing.get_channel_indices(extractor.pixel_format))
        level_sizes[channels] = [(high - low) / 256 for low, high in ranges]
    return level_sizes


def iter_image_blocks(tiles: TileSource) -> Iterator[list[MaskedImage]]:
    """Yield `tiles` on the host, in blocks of bounded size, with invalid pixels filled."""
    max_area = max(row_count * column_count for row_count, column_count in tiles.count_sizes())
    block_length = max(1, _BLOCK_VALUE_COUNT // (max_area * tiles.pixel_format.channel_count))
    for start in range(0, tiles.item_count, block_length):
        block_slice = slice(start, start + block_length)
        if isinstance(tiles, ListTileSource):
            stacks = tiles.images[block_slice]
        else:
            assert isinstance(tiles, ArrayTileSource)
            stacks = [tiles.take(block_slice)]
        yield [
            perturbations.fill_invalid_pixels(image)
            for stack in stacks
            for image in _split_stack(stack)
        ]


def _split_stack(stack: ArrayTileSource) -> list[MaskedImage]:
    pixels = to_numpy(stack.pixels)
    pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False).transpose(0, 2, 3, 1)
    if stack.mask is None:
        return [MaskedImage(tile, None) for tile in pixels]
    mask = to_numpy(stack.mask).view(np.uint8).transpose(0, 2, 3, 1) != 0
    return list(map(MaskedImage, pixels, np.broadcast_to(mask, pixels.shape)))


def map_images[Result](
    function: Callable[[MaskedImage], Result], images: list[MaskedImage], thread_count: int
) -> list[Result]:
    """Apply `function` in `thread_count` threads. OpenCV and NumPy release the GIL."""
    tasks = [
        images[start : start + _IMAGES_PER_TASK]
        for start in range(0, len(images), _IMAGES_PER_TASK)
    ]
    with ThreadPoolExecutor(thread_count, thread_name_prefix="gputex-augment") as pool:
        task_results = pool.map(lambda task: list(map(function, task)), tasks)
        return [result for results in task_results for result in results]


def create_tile_source(template: TileSource, images: Any) -> TileSource:
    """Return the MaskedImage objects `images` as a source with the context of `template`."""

    def stack_images(images: Any) -> ArrayTileSource:
        pixels, mask = _LAYOUT.to_4d(np.stack([image.pixels for image in images])), None
        if any(image.valid is not None for image in images):
            mask = _LAYOUT.to_4d(np.stack([image.get_valid_mask() for image in images]))
        return ArrayTileSource(template.context, pixels, mask, _LAYOUT)

    if len({image.pixels.shape for image in images}) == 1:
        return stack_images(images)
    return ListTileSource([stack_images([image]) for image in images])
