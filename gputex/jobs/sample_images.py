"""Load the three sample images that ship with gputex, and split them into labeled tiles."""

from importlib.resources import as_file, files

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gputex.io.formats import decode_file

SAMPLE_IMAGE_NAMES = ("brick", "grass", "gravel")


def load_sample_images() -> np.ndarray:
    """Return a (3, 512, 512) uint8 array, in the order of `SAMPLE_IMAGE_NAMES`."""
    with as_file(files("gputex") / "photographs") as directory:
        return np.stack(
            [decode_file(str(directory / f"{name}.png"))[..., 0] for name in SAMPLE_IMAGE_NAMES]
        )


def create_labeled_tiles(
    images: np.ndarray, tile_size: int, stride: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tiles of `images`, and the index of each tile's image as its label."""
    windows = sliding_window_view(images, (tile_size, tile_size), axis=(1, 2))[
        :, ::stride, ::stride
    ]
    tiles = windows.reshape(-1, tile_size, tile_size)
    return tiles, np.repeat(np.arange(len(images)), len(tiles) // len(images))
