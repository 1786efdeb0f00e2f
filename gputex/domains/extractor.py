"""The pipeline from tiles to a feature table: preprocessing, quantization and features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Array, Backend, QuantizedPlanes
from gputex.backends.protocols.concatenation import ConcatenationKernels
from gputex.errors import InputError
from gputex.execution.chunk_loop import MemoryEstimate, run_chunks
from gputex.families import Family
from gputex.families.quantization_config import QuantizationConfig
from gputex.inputs.tile_sources import Chunk, PixelFormat, TileSource
from gputex.quantization import sampling, value_ranges
from gputex.quantization.derived_planes import downsample_planes
from gputex.quantization.preprocessing import Preprocessing
from gputex.quantization.quantizer import Quantizer
from gputex.validation import as_tuple

NO_PREPROCESSING = Preprocessing()

type PlaneFunction = Callable[[Chunk], list[QuantizedPlanes]]


class ColumnInfo(NamedTuple):
    """Identifies one column of a feature table."""

    family_index: int
    channels: tuple[int, ...]  # one input channel, the two of an opponent plane, or a group
    feature: str
    suffix: str  # the distance, direction and shrink factor


class _PlaneRequest(NamedTuple):
    """Identifies quantized planes. Families with equal requests reuse the same planes."""

    quantizer_index: int
    has_opponents: bool
    shrink: int


def validate_families(families: Any) -> tuple[Family, ...]:
    family_tuple = as_tuple(families)
    if not family_tuple or not all(isinstance(family, Family) for family in family_tuple):
        raise InputError(
            f"families must be a feature family or a list of them, got {families!r}. "
            "Pass, for example, gputex.Haralick(features=['contrast'])."
        )
    return family_tuple


def fit_quantizers(
    quantizations: Sequence[QuantizationConfig],
    preprocessing: Preprocessing,
    source: TileSource | sampling.TileSampler,
    is_training: bool,
    lazy_pixel_format: PixelFormat | None = None,
) -> tuple[PixelFormat, tuple[Quantizer, ...]]:
    """Return the pixel format of `source`, and a quantizer fitted to it for each configuration.

    `source` is a tile source or a sampler of files. `lazy_pixel_format` is set for lazy input,
    which is then read only if a value range or thresholds must be estimated from it.
    """
    sampler = sampling.create_tile_sampler(source) if isinstance(source, TileSource) else source
    if lazy_pixel_format:
        pixel_format = lazy_pixel_format
    else:
        pixel_format = (
            source if isinstance(source, TileSource) else next(iter(sampler(1)))
        ).pixel_format
    get_sample = cache(lambda: sampling.draw_sorted_sample(sampler, preprocessing))
    quantizers = {
        quantization: value_ranges.fit_quantizer(
            quantization, preprocessing.get_output_format(pixel_format), get_sample, is_training
        )
        for quantization in quantizations
    }
    for quantizer in dict.fromkeys(quantizers.values()):
        if not lazy_pixel_format and not quantizer.is_per_tile:
            batches = (
                [source]
                if isinstance(source, TileSource)
                else sampling.draw_default_sample(sampler)
            )
            value_ranges.warn_if_single_level(quantizer, preprocessing, batches)
    return pixel_format, tuple(quantizers[quantization] for quantization in quantizations)


@dataclass(frozen=True)
class Extractor:
    """Feature families with quantizers that are fitted for one pixel format."""

    families: tuple[Family, ...]
    preprocessing: Preprocessing
    pixel_format: PixelFormat
    quantizers: tuple[Quantizer, ...]

    @classmethod
    def fit(
        cls,
        families: Any,
        source: TileSource | sampling.TileSampler,
        preprocessing: Preprocessing = NO_PREPROCESSING,
        is_training: bool = False,
        lazy_pixel_format: PixelFormat | None = None,
    ) -> "Extractor":
        families = validate_families(families)
        quantizations = [family.quantization for family in families]
        pixel_format, quantizers = fit_quantizers(
            quantizations, preprocessing, source, is_training, lazy_pixel_format
        )
        return cls(families, preprocessing, pixel_format, quantizers)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties, which include closures."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def filter_families(
        self, predicate: Callable[[Family], bool], max_count: int | None = None
    ) -> "Extractor":
        indices = [index for index, family in enumerate(self.families) if predicate(family)]
        indices = indices[:max_count]
        return replace(
            self,
            families=tuple(self.families[index] for index in indices),
            quantizers=tuple(self.quantizers[index] for index in indices),
        )

    @property
    def result_metadata(self) -> tuple[list[str], list[Any], list[Any]]:
        """The result metadata: column names, and each family's value ranges and thresholds."""
        ranges = [quantizer.ranges for quantizer in self.quantizers]
        return self.names, ranges, [quantizer.thresholds for quantizer in self.quantizers]

    @cached_property
    def columns(self) -> list[ColumnInfo]:
        channels = self.preprocessing.get_channel_indices(self.pixel_format)
        columns = []
        for index, family in enumerate(self.families):
            shrink = family.quantization.shrink
            shrink_suffix = f"_shrink{shrink}" if shrink > 1 else ""
            columns += [
                ColumnInfo(index, group.channels, column.feature, column.suffix + shrink_suffix)
                for group in family.list_column_groups(channels)
                for column in group.columns
            ]
        return columns

    @cached_property
    def features(self) -> list[str]:
        """The feature name of each column, without its channel or direction."""
        return [column.feature for column in self.columns]

    @cached_property
    def names(self) -> list[str]:
        return self.format_names()

    def format_names(self, channel_names: Sequence[str] | None = None) -> list[str]:
        """Return each column's name: ``[f<family_index>_][<channels>_]<feature><suffix>``.

        The family index is included if two names would otherwise be equal, and the channels if
        the input has several. They appear as ``ch0`` or ``ch0-1`` if `channel_names` is None.
        """

        @cache
        def format_channels(channels: tuple[int, ...]) -> str:
            if self.pixel_format.channel_count == 1:
                return ""
            if channel_names is None:
                return "ch" + "-".join(map(str, channels)) + "_"
            return "-".join(channel_names[channel] for channel in channels) + "_"

        names = [
            format_channels(column.channels) + column.feature + column.suffix
            for column in self.columns
        ]
        if len(set(names)) == len(names):
            return names
        return [
            f"f{column.family_index}_{name}"
            for column, name in zip(self.columns, names, strict=True)
        ]

    @property
    def _derived_quantizations(self) -> set[QuantizationConfig]:
        quantizations = (family.quantization for family in self.families)
        return {
            quantization
            for quantization in quantizations
            if quantization.opponents or quantization.shrink > 1
        }

    @cached_property
    def memory_estimate(self) -> MemoryEstimate:
        pixel_format = self.preprocessing.get_output_format(self.pixel_format)
        quantizers = set(self.quantizers)
        bytes_per_pixel = sum(
            quantizer.estimate_bytes_per_value(pixel_format) for quantizer in quantizers
        )
        bytes_per_plane = sum(quantizer.bytes_per_plane for quantizer in quantizers)
        for family in self.families:
            plane_count = 1 + family.quantization.opponents
            bytes_per_pixel += family.bytes_per_pixel * plane_count
            bytes_per_plane += family.estimate_workspace_bytes() * plane_count
        bytes_per_pixel += 4 * len(self._derived_quantizations) + (
            3 if pixel_format.dtype.startswith("float") else 1
        )
        allows_padding = all(family.skips_invalid_pixels for family in self.families)
        return MemoryEstimate(
            self.preprocessing.bytes_per_value + bytes_per_pixel,
            2 * bytes_per_plane * pixel_format.channel_count,
            allows_padding,
        )

    @property
    def map_bytes_per_pixel(self) -> int:
        """The working memory of a feature map, in bytes per scene pixel."""
        family_bytes = sum(
            family.estimate_map_bytes_per_pixel() * (1 + family.quantization.opponents)
            for family in self.families
        )
        bytes_per_value = (
            np.dtype(self.pixel_format.dtype).itemsize + 2 + 2 * len(self.families) + family_bytes
        )
        return bytes_per_value * self.pixel_format.channel_count

    def check_pixel_format(self, pixel_format: PixelFormat) -> None:
        """Raise InputError if the fitted ranges and columns are invalid for `pixel_format`."""
        if not pixel_format.is_compatible_with(self.pixel_format):
            raise InputError(
                f"The images are {pixel_format}, but the model was fitted to {self.pixel_format}. "
                "Convert them to that dtype and scale, or fit a model to images of their format."
            )

    def create_plane_function(self, tiles: TileSource) -> PlaneFunction:
        """Return a function from a chunk of `tiles` to the planes of each family."""
        key = (tiles.context.backend, tiles.pixel_format)
        if key not in self._plane_functions:
            self.check_pixel_format(tiles.pixel_format)
            self._plane_functions[key] = self._create_plane_function(*key)
        return self._plane_functions[key]

    @cached_property
    def _plane_functions(self) -> dict[tuple[Backend, PixelFormat], PlaneFunction]:
        return {}

    def _create_plane_function(self, backend: Backend, input_format: PixelFormat) -> PlaneFunction:
        preprocessing = self.preprocessing
        pixel_format = preprocessing.get_output_format(input_format)
        quantizers, channels = list(dict.fromkeys(self.quantizers)), None
        if not preprocessing.normalize and not any(
            quantizer.is_per_tile for quantizer in quantizers
        ):
            # The quantization kernel selects the channels, which saves a copy.
            selected_channels = tuple(preprocessing.get_channel_indices(input_format))
            if selected_channels != tuple(range(input_format.channel_count)):
                channels = selected_channels
            preprocessing = NO_PREPROCESSING
        opponent_quantizers = [
            quantizer
            for family, quantizer in zip(self.families, self.quantizers, strict=True)
            if family.quantization.opponents and pixel_format.channel_count > 1
        ]
        # A family that combines channels reuses planes with opponents, which saves a second copy.
        requests = [
            _PlaneRequest(
                quantizers.index(quantizer),
                quantizer in opponent_quantizers
                and (family.quantization.opponents or family.combines_channels),
                family.quantization.shrink,
            )
            for family, quantizer in zip(self.families, self.quantizers, strict=True)
        ]
        quantize_functions = [
            quantizer.create_chunk_function(
                backend,
                pixel_format,
                channels,
                {request.has_opponents for request in requests if request.quantizer_index == index},
                allow_scale=not self._derived_quantizations,
            )
            for index, quantizer in enumerate(quantizers)
        ]

        def compute_planes(chunk: Chunk) -> list[QuantizedPlanes]:
            chunk = preprocessing.apply(backend, chunk)
            quantized = [quantize_chunk(chunk) for quantize_chunk in quantize_functions]
            results = {}
            for request in dict.fromkeys(requests):
                planes = quantized[request.quantizer_index][request.has_opponents]
                if request.shrink > 1:
                    planes = downsample_planes(backend.xp, planes, request.shrink)
                results[request] = planes
            return [results[request] for request in requests]

        return compute_planes

    def create_chunk_function(self, tiles: TileSource) -> Callable[[Chunk], Array]:
        """Return a function from a chunk of `tiles` to its feature table.

        The table is float32, except that a single family of counts keeps its integer dtype.
        """
        backend, compute_planes = tiles.context.backend, self.create_plane_function(tiles)
        channel_count = self.preprocessing.get_output_format(self.pixel_format).channel_count

        def compute_table(chunk: Chunk) -> Array:
            tables = [
                family.compute_tile_table(backend, planes, len(chunk.pixels), channel_count)
                for family, planes in zip(self.families, compute_planes(chunk), strict=True)
            ]
            if len(tables) == 1:
                return tables[0]
            return load_kernels(backend, ConcatenationKernels).concatenate_columns(tables)

        return compute_table

    def compute_raw_table(self, tiles: TileSource) -> Array:
        """Return the feature table, on the same device as `tiles`, without converting its dtype."""
        return run_chunks(tiles, self.create_chunk_function(tiles), self.memory_estimate)

    def compute_table(self, tiles: TileSource) -> Array:
        return self.compute_raw_table(tiles).astype(np.float32, copy=False)
