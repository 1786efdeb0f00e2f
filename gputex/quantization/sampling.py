"""Sampling of pixel values: all values of a small input, or a seeded sample of a large one."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from gputex.backends.base import Array
from gputex.backends.protocols.quantization import compute_plane_extrema
from gputex.execution.chunk_loop import MemoryEstimate, run_chunks
from gputex.inputs.tile_sources import ArrayTileSource, Chunk, TileSource, get_working_dtype
from gputex.io.mapped_files import copy_from_memory_map
from gputex.quantization.preprocessing import Preprocessing

MAX_SAMPLE_SIZE = 10_000_000  # per channel; an input up to this size is not subsampled
_MAX_TOTAL_SAMPLE_SIZE = 100_000_000  # over all channels
_MAX_PIXELS_PER_IMAGE = 80_000
_PIXELS_PER_BATCH = 1 << 20
SEED = 0

type TileSampler = Callable[[float], Iterable[TileSource]]
"""Returns a seeded, unbiased sample of at least the given pixel count, or the entire input."""


def count_images_to_sample(pixel_count: float, pixels_per_image: float, image_count: int) -> int:
    """Return how many of `image_count` images to read for a sample of `pixel_count` pixels.

    `pixels_per_image` is capped, so that one or two large images never represent a dataset.
    """
    return math.ceil(min(image_count, pixel_count / min(pixels_per_image, _MAX_PIXELS_PER_IMAGE)))


def create_tile_sampler(tiles: TileSource) -> TileSampler:
    def sample_tiles(pixel_count: float) -> Iterator[TileSource]:
        mean_area = tiles.count_pixels() / tiles.item_count
        tile_indices = np.random.default_rng(SEED).choice(
            tiles.item_count,
            count_images_to_sample(pixel_count, mean_area, tiles.item_count),
            replace=False,
        )
        tile_indices.sort()
        batch_size = math.ceil(_PIXELS_PER_BATCH / mean_area)
        for start in range(0, len(tile_indices), batch_size):
            yield tiles.take(tile_indices[start : start + batch_size])

    return sample_tiles


def draw_default_sample(sampler: TileSampler) -> Iterable[TileSource]:
    return sampler(2 * MAX_SAMPLE_SIZE)


def draw_sorted_sample(sampler: TileSampler, preprocessing: Preprocessing) -> list[np.ndarray]:
    """Return a sorted sample of each channel's valid values after `preprocessing`."""
    reservoirs, pixel_count = _fill_reservoirs(draw_default_sample(sampler), preprocessing)
    if pixel_count > MAX_SAMPLE_SIZE >= min(reservoir.input_count for reservoir in reservoirs):
        # Most pixels are invalid, so read the entire input.
        reservoirs, _ = _fill_reservoirs(sampler(math.inf), preprocessing)
    return [reservoir.get_sorted_values() for reservoir in reservoirs]


def _fill_reservoirs(
    batches: Iterable[TileSource], preprocessing: Preprocessing
) -> tuple[list["_Reservoir"], int]:
    rng, pixel_count = np.random.default_rng(SEED), 0
    reservoirs: list[_Reservoir] = []
    for batch in batches:
        values = get_valid_values(batch, preprocessing)
        pixel_count += batch.count_pixels()
        capacity = min(MAX_SAMPLE_SIZE, _MAX_TOTAL_SAMPLE_SIZE // len(values))
        reservoirs = reservoirs or [_Reservoir(capacity, rng) for _ in values]
        for reservoir, channel_values in zip(reservoirs, values, strict=True):
            reservoir.add_values(channel_values)
    return reservoirs, pixel_count


def get_valid_values(tiles: TileSource, preprocessing: Preprocessing) -> list[np.ndarray]:
    """Return each channel's valid values after `preprocessing`, on the host."""
    if isinstance(tiles, ArrayTileSource) and not (tiles.is_on_device or preprocessing.normalize):
        return _select_host_values(tiles.take(slice(None)), preprocessing)
    backend, bucket_values = tiles.context.backend, []
    for bucket in tiles.list_buckets():
        indices = bucket.indices
        index = slice(None) if isinstance(indices, range) else np.array(indices)
        chunk = tiles.load(index, lambda array: backend.xp.asarray(copy_from_memory_map(array)))
        chunk = preprocessing.apply(backend, chunk)
        pixels = backend.to_host(chunk.pixels).swapaxes(0, 1)
        if chunk.valid is None:
            bucket_values.append([channel.ravel() for channel in pixels])
        else:
            valid = backend.to_host(chunk.valid).swapaxes(0, 1)
            bucket_values.append(
                [channel[is_valid] for channel, is_valid in zip(pixels, valid, strict=True)]
            )
    return [np.concatenate(channel) for channel in zip(*bucket_values, strict=True)]


def _select_host_values(tiles: ArrayTileSource, preprocessing: Preprocessing) -> list[np.ndarray]:
    """Return the result of `get_valid_values` without a round trip to the device."""
    pixels = copy_from_memory_map(tiles.pixels).astype(
        get_working_dtype(tiles.pixels.dtype), copy=False
    )
    if tiles.mask is None and pixels.dtype.kind != "f":
        return [
            pixels[:, channel].ravel()
            for channel in preprocessing.get_channel_indices(tiles.pixel_format)
        ]
    is_valid = np.isfinite(pixels) & (
        True if tiles.mask is None else tiles.mask.view(np.uint8) != 0
    )
    channels = preprocessing.get_channel_indices(tiles.pixel_format)
    return [pixels[:, channel][is_valid[:, channel]] for channel in channels]


def compute_extrema(tiles: TileSource, preprocessing: Preprocessing) -> list[np.ndarray]:
    """Return the valid minimum and maximum of each channel of `tiles` after `preprocessing`.

    A channel without a valid value gets an empty array.
    """
    backend = tiles.context.backend

    def compute_chunk_extrema(chunk: Chunk) -> Array:
        chunk = preprocessing.apply(backend, chunk)
        pixels, valid = chunk.pixels, chunk.valid
        shape = (*pixels.shape[:2], -1)
        planes = backend.xp.ascontiguousarray(pixels).reshape(shape)
        extrema = compute_plane_extrema(
            backend.xp, planes, None if valid is None else valid.reshape(shape)
        )
        return backend.xp.stack(extrema, axis=1)

    extrema = run_chunks(
        tiles, compute_chunk_extrema, MemoryEstimate(preprocessing.bytes_per_value + 18)
    )
    extrema = backend.to_host(extrema) if tiles.is_on_device else extrema
    channel_extrema = zip(extrema[:, 0].min(axis=0), extrema[:, 1].max(axis=0), strict=True)
    return [np.array([low, high])[: 2 if low <= high else 0] for low, high in channel_extrema]


class _Reservoir:
    """Retains every value up to `capacity`, and then a uniform, decreasing fraction of them."""

    def __init__(self, capacity: int, rng: np.random.Generator) -> None:
        self._capacity, self._rng = capacity, rng
        self._samples: list[np.ndarray] = []
        self._fraction, self._retained_count, self.input_count = 1.0, 0, 0

    def add_values(self, values: np.ndarray) -> None:
        self.input_count += len(values)
        self._samples.append(self._subsample_values(values, self._fraction))
        self._retained_count += len(self._samples[-1])
        if self._retained_count > self._capacity:
            fraction = self._capacity / self._retained_count / 4
            self._samples = [self._subsample_values(sample, fraction) for sample in self._samples]
            self._fraction *= fraction
            self._retained_count = sum(map(len, self._samples))

    def get_sorted_values(self) -> np.ndarray:
        values = np.concatenate(self._samples)
        values.sort(kind="stable" if values.itemsize == 1 else None)
        return values

    def _subsample_values(self, values: np.ndarray, fraction: float) -> np.ndarray:
        if fraction == 1 or not len(values):
            return values
        return values[self._rng.integers(len(values), size=round(fraction * len(values)))]
