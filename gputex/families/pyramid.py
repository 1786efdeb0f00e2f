"""Region covariance and structure tensor features of channel groups, on a Gaussian pyramid."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import ClassVar

from gputex.backends import load_kernels
from gputex.backends.base import Array, Backend, QuantizedPlanes
from gputex.backends.protocols.pyramid import PyramidKernels
from gputex.backends.protocols.pyramid_config import (
    MAX_GROUP_SIZE,
    MAX_PYRAMID_LEVELS,
    MEAN_RESPONSE_INDICES,
    RESPONSE_COUNT,
    RESPONSES,
    TENSOR_FEATURES,
    ChannelLayout,
)
from gputex.families.base import Column, ColumnGroup, Family
from gputex.families.quantization_config import MAX_LEVELS, QuantizationConfig, ValueRange
from gputex.validation import validate_integer

COMPONENT_SUFFIXES = ("", "_diff1", "_diff2")


@dataclass(frozen=True)
class PyramidFamily(Family):
    """The parameters and channel groups that RegionCovariance and StructureTensor share."""

    pyramid_levels: int = 3
    _: KW_ONLY
    value_range: ValueRange = None

    bytes_per_pixel: ClassVar[int] = 7
    combines_channels: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._set_validated_fields(
            pyramid_levels=validate_integer(
                "pyramid_levels", self.pyramid_levels, 1, MAX_PYRAMID_LEVELS
            ),
            value_range=self.quantization.value_range,
        )

    @cached_property
    def quantization(self) -> QuantizationConfig:
        return QuantizationConfig.from_parameters(MAX_LEVELS, "uniform", self.value_range)

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return self._list_group_columns(1)

    def list_column_groups(self, channels: Sequence[int]) -> list[ColumnGroup]:
        layout = ChannelLayout(len(channels), len(channels))
        columns = self._list_group_columns(layout.group_size)
        return [
            ColumnGroup(tuple(channels[start : start + layout.group_size]), columns)
            for start in layout.group_starts
        ]

    def _list_group_columns(self, group_size: int) -> tuple[Column, ...]:
        level_columns = self._list_level_columns(COMPONENT_SUFFIXES[:group_size])
        return tuple(
            column._replace(suffix=f"{column.suffix}_level{level}")
            for level in range(self.pyramid_levels)
            for column in level_columns
        )

    @abstractmethod
    def _list_level_columns(self, component_suffixes: Sequence[str]) -> list[Column]: ...

    @property
    def max_offset(self) -> int:
        return 2  # at level 0; a coarser level that does not fit into a window gives NaN

    def estimate_workspace_bytes(self) -> int:
        return self._workspace_bytes

    @cached_property
    def _workspace_bytes(self) -> int:
        return 4 * len(self._list_group_columns(MAX_GROUP_SIZE))

    def compute_features(self, backend: Backend, planes: QuantizedPlanes) -> Array:
        return self.compute_tile_table(backend, planes, len(planes.pixels), channel_count=1)

    def compute_tile_table(
        self, backend: Backend, planes: QuantizedPlanes, tile_count: int, channel_count: int
    ) -> Array:
        layout = ChannelLayout(channel_count, len(planes.pixels) // tile_count)
        features = self._run_kernel(load_kernels(backend, PyramidKernels), planes, layout)
        return features.reshape(tile_count, -1)

    @abstractmethod
    def _run_kernel(
        self, kernels: PyramidKernels, planes: QuantizedPlanes, layout: ChannelLayout
    ) -> Array: ...


@dataclass(frozen=True)
class RegionCovariance(PyramidFamily):
    """The covariance of intensity, gradient and curvature responses, across channels.

    Each group of up to three adjacent channels gives one covariance matrix per pyramid level,
    encoded as a log-Cholesky vector: 21 features for one channel, and 140 for three.

    Parameters
    ----------
    pyramid_levels : int, default 3
        Number of resolutions, 1 to 6. Each has half the resolution of the previous one. The
        features of a level without 3 x 3 valid pixels are NaN.
    value_range : (low, high), sequence of (low, high), "auto" or "each", optional
        Range of the 256 uniform bins; see :class:`Haralick`.

    References
    ----------
    Tuzel, Porikli and Meer (2006), doi:10.1007/11744047_45.

    Examples
    --------
    >>> [column.feature + column.suffix for column in RegionCovariance().columns[1:3]]
    ['covariance_log_mean_anisotropy_level0', 'covariance_log_std_value_level0']
    """

    def _list_level_columns(self, component_suffixes: Sequence[str]) -> list[Column]:
        suffixes = [
            f"{component_suffix}_{response}"
            for component_suffix in component_suffixes
            for response in RESPONSES
        ]
        return [
            *(
                Column("covariance_log_mean", suffix)
                for index, suffix in enumerate(suffixes)
                if index % RESPONSE_COUNT in MEAN_RESPONSE_INDICES
            ),
            *(Column("covariance_log_std", suffix) for suffix in suffixes),
            *(
                Column("covariance_cholesky", f"_{row}_{column}")
                for row in range(1, len(suffixes))
                for column in range(row + 1)
            ),
        ]

    def _run_kernel(
        self, kernels: PyramidKernels, planes: QuantizedPlanes, layout: ChannelLayout
    ) -> Array:
        return kernels.compute_covariance_features(planes, layout, self.pyramid_levels)


@dataclass(frozen=True)
class StructureTensor(PyramidFamily):
    """Statistics of local gradient coherence, and harmonics of the gradient orientation.

    There are 12 features per channel and pyramid level. Four of them are signed and depend on the
    orientation of the texture.

    Parameters
    ----------
    pyramid_levels : int, default 3
        Number of resolutions, 1 to 6; see :class:`RegionCovariance`.
    value_range : (low, high), sequence of (low, high), "auto" or "each", optional
        Range of the 256 uniform bins; see :class:`Haralick`.

    Examples
    --------
    >>> [column.feature + column.suffix for column in StructureTensor().columns[:2]]
    ['tensor_coherence_mean_level0', 'tensor_coherence_std_level0']
    """

    def _list_level_columns(self, component_suffixes: Sequence[str]) -> list[Column]:
        return [
            Column(f"tensor_{name}", suffix, is_nonnegative=not name.startswith(("cos", "sin")))
            for suffix in component_suffixes
            for name in TENSOR_FEATURES
        ]

    def _run_kernel(
        self, kernels: PyramidKernels, planes: QuantizedPlanes, layout: ChannelLayout
    ) -> Array:
        return kernels.compute_tensor_features(planes, layout, self.pyramid_levels)
