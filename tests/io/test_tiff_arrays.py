"""Arrays that tifffile saves without declared axes."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import tifffile

from gputex.io.entries import InputEntry
from gputex.io.formats import open_rasters, read_volume
from gputex.io.formats.base import ReadOptions


def read_images(channel_axis):
    with ExitStack() as resources:
        options = ReadOptions(channel_axis=channel_axis)
        rasters = open_rasters(InputEntry("array.tif"), options, resources)
        return np.stack([raster.read_all().pixels for raster in rasters])


@pytest.mark.parametrize(
    "shape, channel_axis, is_one_image",
    [
        ((48, 64, 5), None, True),
        ((48, 64, 2), None, True),
        ((32, 32, 10), None, True),
        ((20, 30, 40), -1, True),
        ((20, 30, 40), None, False),
        ((16, 16, 16), None, False),
        ((50, 16, 8), None, False),
    ],
)
def test_last_axis_is_read_as_channels_unless_a_stack(rng, shape, channel_axis, is_one_image):
    array = rng.integers(0, 4000, shape, np.uint16)
    tifffile.imwrite("array.tif", array)
    expected = array[None] if is_one_image else array[..., None]
    np.testing.assert_array_equal(read_images(channel_axis), expected, strict=True)
    volume = read_volume(InputEntry("array.tif"), ReadOptions())
    np.testing.assert_array_equal(volume.image.pixels, array[..., None], strict=True)


@pytest.mark.parametrize("fraction", [0.3, 0.8, 0.95])
def test_truncated_channel_last_array_is_rejected(fraction):
    tifffile.imwrite("array.tif", np.ones((48, 64, 5), np.uint16))
    content = Path("array.tif").read_bytes()
    Path("array.tif").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(Exception, match=r"truncated|corrupt|invalid"):
        read_images(None)
