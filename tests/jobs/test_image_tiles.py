"""read_tiles and iter_tiles."""

import cv2
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import gputex


@pytest.mark.parametrize("partition_bytes", [1 << 26, 500])
@pytest.mark.parametrize("channel_shape", [(), (3,)])
def test_tiles_are_the_pixels_at_their_coordinates(
    rng, monkeypatch, channel_shape, partition_bytes
):
    monkeypatch.setattr("gputex.jobs.reading.tiling.PARTITION_BYTES", partition_bytes)
    image = rng.integers(0, 256, (21, 30, *channel_shape), np.uint8)
    tifffile.imwrite("image.tif", image)
    corners = [(row, col) for row in (0, 6, 12, 13) for col in (0, 6, 12, 18, 22)]
    for source in (image, "image.tif"):
        tiles = gputex.read_tiles(source, 8, stride=6, cover_edges=True)
        assert list(zip(tiles.row, tiles.col, strict=True)) == corners
        assert_array_equal(tiles.pixels, [image[r : r + 8, c : c + 8] for r, c in corners])
        batches = list(gputex.iter_tiles(source, 8, stride=6, cover_edges=True))
        assert (len(batches) == 1) == (partition_bytes > 500)
        assert_array_equal(np.concatenate([batch.pixels for batch in batches]), tiles.pixels)


def test_resampled_tiles_with_a_mask_of_lower_resolution(rng):
    image = rng.integers(0, 256, (16, 24), np.uint8)
    resolution = {"resolution": (40000, 40000), "resolutionunit": "centimeter"}
    tifffile.imwrite("slide.tif", image.repeat(2, 0).repeat(2, 1), **resolution)
    mask = np.zeros((4, 6), np.uint8)
    mask[2:, 2:5] = 1
    cv2.imwrite("mask.png", mask)
    for source in (mask, "mask.png"):
        tiles = gputex.read_tiles("slide.tif", 8, pixel_size=0.5, mask=source, skip_blank=True)
        assert (tiles.row.tolist(), tiles.col.tolist()) == ([16, 16], [16, 32])
        assert tiles.extent == (16, 16)
        assert_array_equal(tiles.pixels[0], image[8:, 8:16])
        assert tiles.pixels.count(axis=(1, 2)).tolist() == [64, 32]


def test_blank_image_has_no_tiles():
    image = np.zeros((4, 16, 16), np.uint16)
    assert gputex.read_tiles(image, 8, skip_blank=True, channel_axis=0).pixels.shape == (0, 8, 8, 4)
    assert not list(gputex.iter_tiles(image[0], 8, skip_blank=True))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"tile": 17}, "tile=17 exceeds the image shape"),
        ({"pixel_size": 0.5}, "declares no pixel size"),
        ({"level": 1}, "requires a file"),
        ({"mask": np.ones((4, 8))}, "its size is 4 x 8, expected 16 x 16"),
        ({"image": "missing.svs"}, "Cannot read missing.svs"),
        ({"image": None}, "must be a path or a non-empty numeric array"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(gputex.InputError, match=message):
        gputex.read_tiles(**{"image": np.zeros((16, 16)), "tile": 8} | arguments)
