import numpy as np
import pytest

import gputex
from gputex import Haralick, InputError

TILES = np.arange(128, dtype=np.uint8).reshape(2, 8, 8)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"features": ["contrst"]}, "Unknown feature 'contrst'. Did you mean 'contrast'"),
        ({"features": []}, "features is empty"),
        ({"features": ["asm", "asm"]}, "'asm' twice"),
        ({"levels": 1}, "levels must be"),
        ({"levels": 8.5}, "levels must be"),
        ({"distances": [0]}, "distances must be"),
        ({"distances": range(1, 40)}, "at most 128"),
        ({"distances": [2], "offsets": [(0, 1)]}, "mutually exclusive"),
        ({"offsets": [(0, 1, 2, 3)]}, r"\[\(0, 1\)\]"),
        ({"directions": "average"}, "Unknown directions"),
        ({"binning": "log"}, "Unknown binning"),
        ({"binning": "quantile", "value_range": (0, 9)}, "value_range must be None"),
        ({"value_range": (9, 0)}, "low <= high"),
        ({"value_range": (0, np.inf)}, "finite"),
        ({"value_range": "all"}, "Unknown value_range"),
        ({"convention": "matlab"}, "Unknown convention"),
    ],
)
def test_invalid_haralick_parameters_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        Haralick(**options)


@pytest.mark.parametrize(
    "tiles, options, message",
    [
        (np.zeros(5), {}, r"got \(5,\)"),
        (np.zeros((1, 2, 3, 4, 5)), {}, "image shape must be"),
        (TILES[:0], {}, "no pixels"),
        ([], {}, r"got \(0,\)"),
        (["a.png"], {}, "Read the files first"),
        (TILES * 1j, {}, "complex"),
        (TILES, {"mask": np.ones((3, 8))}, r"mask has shape \(3, 8\)"),
        (list(TILES), {"mask": [None]}, "2 images but 1 masks"),
        ([TILES[0], TILES[1] / 2], {}, "Image 1 is float64"),
        (TILES, {"channel_axis": 1}, "channel_axis=1 is invalid"),
        (TILES, {"families": "contrast"}, "must be a feature family"),
        (TILES, {"families": Haralick(value_range=[(0, 9), (0, 9)])}, "2 ranges"),
        (np.broadcast_to(np.uint8(0), (40_000, 40_000)), {}, "split the image into tiles"),
    ],
)
def test_invalid_tile_arguments_raise_input_error(tiles, options, message):
    with pytest.raises(InputError, match=message):
        gputex.tile_features(tiles, **options)


def test_even_normalization_window_raises_input_error():
    with pytest.raises(InputError, match="odd, got 8"):
        gputex.normalize_locally(TILES, 8)


def test_level_count_above_256_raises_input_error():
    with pytest.raises(InputError, match="levels .* between 2 and 256, got 40000"):
        Haralick(levels=40000)


def test_zero_offset_raises_input_error():
    with pytest.raises(InputError, match=r"\(0, 0\)"):
        Haralick(offsets=[(0, 0)])


@pytest.mark.parametrize("shape", [(8, 8, 3), (8, 8, 4), (64, 64, 13), (2, 8, 8, 4), (2, 3, 8, 8)])
def test_ambiguous_shape_requires_channel_axis(shape):
    with pytest.raises(InputError, match="channel_axis"):
        gputex.tile_features(np.zeros(shape), Haralick())
