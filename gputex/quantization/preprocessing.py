"""Preprocessing before quantization: channel selection and local normalization."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Backend
from gputex.backends.protocols.quantization import QuantizationKernels
from gputex.errors import InputError
from gputex.inputs.tile_sources import Chunk, PixelFormat
from gputex.validation import as_tuple, validate_integer, validate_unique

MAX_WINDOW = 1001


def validate_window(name: str, value: int) -> int:
    """Return `value`, the argument of parameter `name`, as a normalization window size."""
    window = validate_integer(name, value, 3, MAX_WINDOW)
    if window % 2 == 0:
        raise InputError(f"{name} must be odd, got {window}.")
    return window


@dataclass(frozen=True)
class Preprocessing:
    channels: Sequence[int] | None = None  # None selects all channels
    normalize: int | None = None  # window size in pixels

    def __post_init__(self) -> None:
        if self.channels is not None:
            channel_indices = (
                validate_integer("channels", channel, 0) for channel in as_tuple(self.channels)
            )
            object.__setattr__(self, "channels", validate_unique("channels", channel_indices))
        if self.normalize is not None:
            object.__setattr__(self, "normalize", validate_window("normalize", self.normalize))

    @property
    def bytes_per_value(self) -> int:
        return (56 if self.normalize else 0) + (9 if self.channels else 0)

    def get_channel_indices(self, pixel_format: PixelFormat) -> Sequence[int]:
        if self.channels and max(self.channels) >= pixel_format.channel_count:
            raise InputError(
                f"The selected channels require {max(self.channels) + 1} bands, but the images are "
                f"{pixel_format}. Set --bands to numbers between 1 and "
                f"{pixel_format.channel_count}, or channels to indices below that count."
            )
        return self.channels or range(pixel_format.channel_count)

    def get_output_format(self, pixel_format: PixelFormat) -> PixelFormat:
        return PixelFormat(
            "float32" if self.normalize else pixel_format.dtype,
            len(self.get_channel_indices(pixel_format)),
        )

    def apply(self, backend: Backend, chunk: Chunk) -> Chunk:
        if self.channels:
            channel_indices = list(self.channels)
            valid = (
                None
                if chunk.valid is None
                else backend.xp.ascontiguousarray(chunk.valid[:, channel_indices])
            )
            chunk = chunk._replace(pixels=chunk.pixels[:, channel_indices], valid=valid)
        return _normalize_chunk(backend, chunk, self.normalize) if self.normalize else chunk


def _normalize_chunk(backend: Backend, chunk: Chunk, window: int) -> Chunk:
    xp, shape = backend.xp, chunk.pixels.shape
    kernels = load_kernels(backend, QuantizationKernels)
    values = chunk.pixels.astype(np.float64, order="C").reshape(-1, *shape[2:])
    if chunk.valid is None:
        weights = xp.ones((1, *shape[2:]))
    else:
        valid = chunk.valid.reshape(values.shape)
        weights, values = valid.astype(np.float64), xp.where(valid, values, 0)
    valid_counts = xp.maximum(kernels.apply_box_filter(weights, window), 1)
    deviations = values - kernels.apply_box_filter(values, window) / valid_counts
    # The rounding error of float64 sums must not be amplified in a constant region.
    rounding_error = xp.abs(values) * (2 * window * np.finfo(np.float64).eps)
    deviations *= weights * (xp.abs(deviations) > rounding_error)
    std = xp.sqrt(kernels.apply_box_filter(deviations * deviations, window) / valid_counts)
    normalized = deviations / xp.where(std > 0, std, 1)
    return chunk._replace(pixels=normalized.astype(np.float32).reshape(shape))
