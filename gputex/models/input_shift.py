"""The input shift test, which detects that all tiles of a job differ from training in one way.

If a sample has an atypical novelty, each candidate correction is applied to it. The test fails if a
correction lowers the novelty to that of held-out training tiles.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from gputex.backends import to_numpy
from gputex.errors import InputError
from gputex.inputs.tile_sources import ArrayTileSource, ListTileSource, PixelFormat, TileSource
from gputex.inputs.validation import open_tiles
from gputex.io.blocks import Block
from gputex.io.masked_image import MaskedImage
from gputex.models.input_checks import (
    SCALE_CHECK_PIXEL_COUNT,
    Size,
    check_scale,
    get_training_range,
)
from gputex.models.model import Model
from gputex.quantization.sampling import TileSampler

MIN_SAMPLE_SIZE = 12
_MAX_SAMPLE_SIZE = 24
_MAX_TILE_AREA = 1 << 20
_SAMPLER_PIXEL_COUNT_RANGE = (1 << 18, 1 << 21)
_BLANK_INPUT_FACTOR = 16  # the size of a second sample, if the first is mostly blank
_MAX_SAMPLE_PIXELS = 1 << 19
_MAX_INSPECTED_COUNT = 512  # per batch
_MAX_CANDIDATE_COUNT = 256
_MAX_BLANK_SPREAD = 12 / 256  # 10th to 90th percentile, relative to the maximum of the tile
_MAX_NOVELTY_RATIO = 0.8  # corrected over uncorrected
_DECISIVE_NOVELTY_RATIO = 0.6  # the corrected sample may then be atypical, like a new slide
# The next two limits apply to the novelty divided by the median of the predicted class.
_MIN_SHIFTED_NOVELTY = 1.1
_MAX_CORRECTED_NOVELTY = 1.3
_MIN_SINGLE_CLASS_FRACTION = 0.8


class _Correction(NamedTuple):
    diagnosis: str
    remedy: str
    apply: Callable[[MaskedImage], MaskedImage]
    is_illumination_change: bool = False
    """Whether the correction can resemble a change of illumination. It is then not reported for
    a sample of one class whose labels it preserves."""


class _SampleResult(NamedTuple):
    novelty: float
    """The median, or NaN if most tiles have no novelty."""
    relative_novelty: float
    """The same after division by the median of each tile's predicted class."""
    class_indices: np.ndarray


def check_model_input(
    model: Model,
    pixel_format: PixelFormat,
    sampler: TileSampler,
    allow_shift: bool,
    is_scene: bool = False,
) -> None:
    """Raise InputError if the input of a job is incompatible with `model`, or shifted.

    If `is_scene`, `sampler` yields patches of one image, which are split into windows.
    """
    model.extractor.check_pixel_format(pixel_format)
    if not allow_shift and not run_shift_test(model, sampler, is_scene):
        check_scale(model.extractor, sampler(SCALE_CHECK_PIXEL_COUNT))


def run_shift_test(
    model: Model, sampler: TileSampler, is_scene: bool = False, enlarges_sample: bool = True
) -> bool:
    """Raise InputError if the input is shifted. Return False if the test is inconclusive.

    A one-class model is not tested, because a uniform change may be the defect. If
    `enlarges_sample`, a mostly blank sample is replaced by a larger one.
    """
    tile_shape = model.tile_sizes.most_common
    tile_area = math.prod(tile_shape)
    if model.novelty is None or model.is_one_class or tile_area > _MAX_TILE_AREA:
        return False
    pixel_count = int(np.clip(2 * _MAX_SAMPLE_SIZE * tile_area, *_SAMPLER_PIXEL_COUNT_RANGE))
    for factor in (1, _BLANK_INPUT_FACTOR) if enlarges_sample else (1,):
        sample = _draw_sample(sampler(factor * pixel_count), tile_shape if is_scene else None)
        if len(sample) >= MIN_SAMPLE_SIZE:
            return _check_sample(model, sample)
    return False


def _draw_sample(batches: Iterable[TileSource], window_shape: Size | None) -> list[MaskedImage]:
    """Return a seeded sample of the tiles or windows of `batches` that are not blank."""
    rng, images = np.random.default_rng(0), list[MaskedImage]()
    for batch in batches:
        tiles = islice(_iter_shuffled_tiles(batch, rng, window_shape), _MAX_INSPECTED_COUNT)
        textured_tiles = islice(filter(_has_texture, map(_read_tile, tiles)), _MAX_SAMPLE_SIZE)
        # The copies are independent of the decode buffers.
        images += (image.map_arrays(np.array) for image in textured_tiles)
        if len(images) >= _MAX_CANDIDATE_COUNT:
            break
    images = [images[index] for index in rng.permutation(len(images))[:_MAX_SAMPLE_SIZE]]
    pixel_counts = np.cumsum([image.pixels[..., 0].size for image in images])
    return images[: max(MIN_SAMPLE_SIZE, int(np.searchsorted(pixel_counts, _MAX_SAMPLE_PIXELS)))]


def _check_sample(model: Model, sample: list[MaskedImage]) -> bool:
    """Raise InputError if a correction makes `sample` typical. Return whether it is accepted."""
    novelty, relative_novelty, class_indices = _classify_sample(model, sample)
    if not relative_novelty > _MIN_SHIFTED_NOVELTY:
        return not np.isnan(relative_novelty)
    best_novelty, best_correction = _MAX_NOVELTY_RATIO * novelty, None
    for correction in _list_corrections(model):
        corrected_novelty, corrected_relative_novelty, corrected_indices = _classify_sample(
            model, list(map(correction.apply, sample))
        )
        unchanged_indices = class_indices[corrected_indices == class_indices].clip(0)
        is_single_class = np.bincount(unchanged_indices, minlength=1).max() >= (
            _MIN_SINGLE_CLASS_FRACTION * len(sample)
        )
        if correction.is_illumination_change and is_single_class:
            continue
        is_typical = corrected_relative_novelty <= min(
            _MAX_CORRECTED_NOVELTY, _MAX_NOVELTY_RATIO * relative_novelty
        )
        is_decisive = corrected_novelty <= min(1, _DECISIVE_NOVELTY_RATIO * novelty)
        if corrected_novelty < best_novelty and (is_typical or is_decisive):
            best_novelty, best_correction = corrected_novelty, correction
    if best_correction is None:
        return novelty <= 1
    raise InputError(
        f"The input differs from the training images: {best_correction.diagnosis}. Correcting that "
        f"lowers the median novelty of {len(sample)} sampled tiles from {novelty:.2f} to "
        f"{best_novelty:.2f}. {best_correction.remedy}, or pass --allow-shift (allow_shift=True) "
        "to skip this test."
    )


def _iter_shuffled_tiles(
    batch: TileSource, rng: np.random.Generator, window_shape: Size | None
) -> Iterator[ArrayTileSource]:
    if isinstance(batch, ListTileSource):
        return (batch.images[index] for index in rng.permutation(batch.item_count))
    assert isinstance(batch, ArrayTileSource)
    if window_shape is None:
        return (batch.take(slice(index, index + 1)) for index in rng.permutation(batch.item_count))
    blocks = Block.from_shape(batch.pixels.shape[2:]).split(*window_shape)
    blocks = [block for block in blocks if block.shape == window_shape]
    return (batch.crop(*blocks[index].get_slices()) for index in rng.permutation(len(blocks)))


def _read_tile(tile: ArrayTileSource) -> MaskedImage:
    return tile.read(Block.from_shape(tile.pixels.shape[2:]))


def _has_texture(image: MaskedImage) -> bool:
    """Return whether `image` is mostly valid, and not blank in a subsample of its pixels.

    The border is ignored, because it has JPEG artifacts from the adjacent tiles of a slide.
    """
    side = min(image.pixels.shape[:2])
    interior = slice(side // 8, -(side // 8) or None, max(1, side // 16))
    subsample = image.map_arrays(lambda array: array[interior, interior])
    values = subsample.pixels[subsample.get_valid_mask().all(axis=2)].astype(np.float64)
    values = values[np.isfinite(values).all(axis=1)]
    if 2 * values.size < subsample.pixels.size:
        return False
    values.sort(axis=0)
    spreads = values[-1 - len(values) // 10] - values[len(values) // 10]  # ignores small particles
    return bool(spreads.max() > _MAX_BLANK_SPREAD * np.abs(values).max())


def _classify_sample(model: Model, sample: list[MaskedImage]) -> _SampleResult:
    assert model.novelty
    masks = None
    if any(image.valid is not None for image in sample):
        masks = [image.get_valid_mask() for image in sample]
    with open_tiles([image.pixels for image in sample], masks, channel_axis=-1) as tiles:
        class_indices, _, novelty = map(to_numpy, model.predict_with_novelty(tiles))
    is_valid = ~np.isnan(novelty)
    if 2 * is_valid.sum() < len(sample):
        return _SampleResult(np.nan, np.nan, class_indices)
    relative_novelty = novelty / model.novelty.class_medians[class_indices]
    return _SampleResult(
        float(np.median(novelty[is_valid])),
        float(np.median(relative_novelty[is_valid])),
        class_indices,
    )


def _list_corrections(model: Model) -> list[_Correction]:
    dtype, channel_count = model.extractor.pixel_format
    # The opposite change is not tested: a tile at twice the resolution covers too small an area.
    corrections = [
        _Correction(
            "its resolution is about half the training resolution",
            "Resize the images by a factor of 2",
            _upsample,
        )
    ]
    if channel_count > 1:
        corrections.append(
            _Correction(
                "its channel order is reversed" + (" (BGR and RGB)" if channel_count == 3 else ""),
                "Reverse the channels",
                lambda image: image.map_arrays(lambda array: array[..., ::-1]),
            )
        )
    if dtype == "bool" or not (training_range := get_training_range(model.extractor)):
        return corrections
    low, high = training_range
    max_value = 2 ** max(1, int(high - 1).bit_length()) - 1 if dtype[0] == "u" else low + high
    corrections.append(
        _Correction(
            "its values are inverted",
            f"Subtract the values from {max_value:g}",
            partial(_convert_values, -1, max_value),
            is_illumination_change=True,
        )
    )
    # A factor of 2 is within the brightness variation between scenes of one class.
    for factor in (4,) if dtype == "uint8" else (4, 16, 256):
        corrections += [
            _Correction(
                f"its value scale is about {description} the training scale",
                f"{verb} the values by {factor}",
                partial(_convert_values, gain, 0),
            )
            for description, verb, gain in [
                (f"1/{factor} of", "Multiply", factor),
                (f"{factor} times", "Divide", 1 / factor),
            ]
        ]
    return corrections


def _convert_values(gain: float, offset: float, image: MaskedImage) -> MaskedImage:
    values = gain * image.pixels.astype(np.float64) + offset
    return image._replace(pixels=_convert_dtype(values, image.pixels.dtype))


def _upsample(image: MaskedImage) -> MaskedImage:
    """Enlarge the upper left quarter of `image` to its full size."""
    import cv2  # Imported here because the test of a typical sample does not need it.

    row_count, column_count, _ = image.pixels.shape
    channels = [
        cv2.resize(channel.astype(np.float64), None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
        for channel in np.moveaxis(image.pixels, 2, 0)
    ]
    valid = None if image.valid is None else image.valid.repeat(2, axis=0).repeat(2, axis=1)
    enlarged = MaskedImage(_convert_dtype(np.stack(channels, axis=2), image.pixels.dtype), valid)
    return enlarged.map_arrays(lambda array: array[:row_count, :column_count])


def _convert_dtype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "iu":
        values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(over="ignore", invalid="ignore"):
        return (values > 0.5 if dtype.kind == "b" else values).astype(dtype)
