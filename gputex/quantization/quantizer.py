"""Quantizers with fitted value ranges or thresholds, and their application to chunks."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Array, Backend, QuantizedPlanes, ThresholdTable
from gputex.backends.protocols.quantization import QuantizationKernels, QuantizationParameters
from gputex.families.quantization_config import Range
from gputex.inputs.tile_sources import Chunk, PixelFormat, get_working_dtype
from gputex.quantization import thresholds

BYTE_RANGE = (0, 256)


@dataclass(frozen=True)
class Quantizer:
    """A fitted quantizer. If `ranges` and `thresholds` are None, it is fitted to each tile."""

    level_count: int
    is_equalized: bool = False
    ranges: tuple[Range, ...] | None = None  # one per channel
    thresholds: tuple[tuple[float, ...], ...] | None = None  # one row per channel

    @property
    def is_per_tile(self) -> bool:
        return self.ranges is None and self.thresholds is None

    @property
    def bytes_per_plane(self) -> int:
        return 48 * self.level_count if self.is_per_tile else 0

    def estimate_bytes_per_value(self, pixel_format: PixelFormat) -> int:
        if self._has_full_uint8_range(pixel_format) and pixel_format.channel_count == 1:
            return 0
        return 40 if self.is_per_tile else 2

    def get_threshold_table(self, pixel_format: PixelFormat) -> ThresholdTable:
        return _create_threshold_table(self, get_working_dtype(pixel_format.dtype))

    def create_plane_function(
        self, backend: Backend, pixel_format: PixelFormat
    ) -> Callable[[Chunk], QuantizedPlanes]:
        """Return a function from a chunk to its planes, ordered by tile, then by channel."""
        quantize_chunk = self.create_chunk_function(backend, pixel_format)
        return lambda chunk: quantize_chunk(chunk)[False]

    def create_chunk_function(
        self,
        backend: Backend,
        pixel_format: PixelFormat,
        channels: tuple[int, ...] | None = None,
        opponent_flags: Collection[bool] = (False,),
        allow_scale: bool = True,
    ) -> Callable[[Chunk], dict[bool, QuantizedPlanes]]:
        """Return a function from a chunk to the result of `QuantizationKernels.quantize_planes`.

        `channels` must be None if `is_per_tile`. `allow_scale` permits unquantized uint8 pixels
        with a `QuantizedPlanes.scale` below 256, and must be False for opponent planes.
        """
        scale, parameters = 256, None
        if self._has_full_uint8_range(pixel_format):
            scale = self.level_count if allow_scale else 256
            parameters = QuantizationParameters(256 if allow_scale else self.level_count)
        elif self.ranges and _should_use_formula(backend, pixel_format.dtype, self.ranges):
            parameters = QuantizationParameters(
                self.level_count, ranges=np.array(self.ranges, np.float64)
            )
        elif not self.is_per_tile:
            parameters = QuantizationParameters(
                self.level_count, self.get_threshold_table(pixel_format)
            )
        is_identity = (
            self._has_full_uint8_range(pixel_format)
            and (allow_scale or self.level_count == 256)
            and not channels
            and True not in opponent_flags
        )

        def quantize_chunk(chunk: Chunk) -> dict[bool, QuantizedPlanes]:
            pixels, valid = chunk.pixels, chunk.valid
            if is_identity and pixels.flags.c_contiguous:
                shape = (-1, *pixels.shape[2:])
                valid = None if valid is None else valid.reshape(shape)
                return {
                    False: QuantizedPlanes(pixels.reshape(shape), valid, scale, chunk.slice_height)
                }
            if parameters is None:  # the reductions over each plane require planar pixels
                pixels = backend.xp.ascontiguousarray(pixels)
            results = load_kernels(backend, QuantizationKernels).quantize_planes(
                pixels,
                valid,
                parameters or self._fit_per_tile_parameters(backend, pixels, valid),
                channels,
                opponent_flags,
            )
            return {
                has_opponents: replace(planes, scale=scale, slice_height=chunk.slice_height)
                for has_opponents, planes in results.items()
            }

        return quantize_chunk

    def _has_full_uint8_range(self, pixel_format: PixelFormat) -> bool:
        return pixel_format.dtype == "uint8" and set(self.ranges or ()) == {BYTE_RANGE}

    def _fit_per_tile_parameters(
        self, backend: Backend, pixels: Array, valid: Array | None
    ) -> QuantizationParameters:
        """Return parameters with one row for each plane of contiguous `pixels`."""
        kernels = load_kernels(backend, QuantizationKernels)
        planes = pixels.reshape(pixels.shape[0] * pixels.shape[1], -1)
        valid = None if valid is None else valid.reshape(planes.shape)
        if self.is_equalized:
            return QuantizationParameters(
                self.level_count,
                kernels.compute_equalizing_thresholds(planes, valid, self.level_count),
            )
        return kernels.fit_uniform_bins(planes, valid, self.level_count)


def _should_use_formula(backend: Backend, dtype: Any, ranges: tuple[Range, ...]) -> bool:
    """Return whether the uniform quantization formula is exact, and faster than a table search.

    It is exact if `dtype` is a float, or if `dtype` and `ranges` are integers of up to 32 bits.
    """
    has_32_bit_bounds = all(
        isinstance(bound, int) and abs(bound) <= 2**32 for bounds in ranges for bound in bounds
    )
    is_exact = np.dtype(dtype).kind == "f" or (np.dtype(dtype).itemsize <= 4 and has_32_bit_bounds)
    return backend.has_fast_float64 and is_exact


@lru_cache(maxsize=64)
def _create_threshold_table(quantizer: Quantizer, dtype: Any) -> ThresholdTable:
    if quantizer.thresholds is None:
        return thresholds.create_uniform_thresholds(quantizer.ranges, quantizer.level_count, dtype)
    return ThresholdTable(
        np.array(quantizer.thresholds, dtype), np.zeros(len(quantizer.thresholds), np.uint8)
    )
