"""An image with an optional validity mask."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class MaskedImage(NamedTuple):
    pixels: np.ndarray  # (row_count, column_count, channel_count)
    valid: np.ndarray | None  # bool, with the shape of `pixels`; None if all are valid

    @classmethod
    def from_mask(cls, pixels: np.ndarray, valid: np.ndarray | None) -> "MaskedImage":
        """Create an image from `pixels` and the mask `valid`, which is broadcast over channels."""
        if valid is None or valid.all():
            return cls(pixels, None)
        return cls(pixels, np.broadcast_to(valid, pixels.shape))

    def map_arrays(self, transform: Callable[[np.ndarray], np.ndarray]) -> "MaskedImage":
        return MaskedImage(
            transform(self.pixels), None if self.valid is None else transform(self.valid)
        )

    def get_valid_mask(self) -> np.ndarray:
        return np.broadcast_to(True, self.pixels.shape) if self.valid is None else self.valid
