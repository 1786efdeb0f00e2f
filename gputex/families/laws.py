"""Laws' texture energy: statistics of the responses to small masks."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import ClassVar

from gputex.backends import load_kernels
from gputex.backends.base import Array, Backend, QuantizedPlanes, Vectors
from gputex.backends.protocols.edges import EdgeKernels
from gputex.backends.protocols.laws import LawsKernels
from gputex.backends.protocols.laws_statistics import LawsStatistic
from gputex.backends.protocols.sliding_window import WindowGrid
from gputex.errors import InputError
from gputex.families.base import Column, Family, VolumeMode
from gputex.families.equalization import mask_incomplete_planes, validate_tile_size
from gputex.families.quantization_config import UINT8_OR_PER_TILE, QuantizationConfig, ValueRange
from gputex.validation import as_tuple, validate_choice, validate_unique

MASK_VECTORS: dict[int, dict[str, tuple[int, ...]]] = {
    3: {"l3": (1, 2, 1), "e3": (-1, 0, 1), "s3": (-1, 2, -1)},
    5: {
        "l5": (1, 4, 6, 4, 1),
        "e5": (-1, -2, 0, 2, 1),
        "s5": (-1, 0, 2, 0, -1),
        "w5": (-1, 2, 0, -2, 1),
        "r5": (1, -4, 6, -4, 1),
    },
}
STATISTICS = tuple(member.name.lower() for member in sorted(LawsStatistic))


@dataclass(frozen=True)
class Laws(Family):
    """Laws' texture energy: statistics of the responses to separable masks.

    Each mask is the outer product of a vertical and a horizontal vector, such as ``l3e3``. The
    image is quantized to 256 levels and correlated with the mask wherever the mask covers only
    valid pixels.

    Parameters
    ----------
    size : {3, 5}, default 3
        Mask size: 9 masks of 3 x 3, or 25 masks of 5 x 5.
    statistics : sequence of {"mean", "std", "skewness", "kurtosis", "mean_abs"}, optional
        Statistics of each mask's response; all five by default. "std" is Laws' texture energy.
    value_range : (low, high), sequence of (low, high), "auto" or "each", optional
        Range of the 256 uniform bins; see :class:`Haralick`.
    opponents : bool, default False
        Also compute features of the difference of each two consecutive channels.
    shrink : int, default 1
        Downsampling factor, 1 to 16.
    flatten : bool, default False
        Equalize each tile's histogram like :class:`EdgeSeparation`, as Kjell & Dyer do.

    Examples
    --------
    >>> [column.feature + column.suffix for column in Laws(3, ["std"]).columns[:2]]
    ['laws_std_l3l3', 'laws_std_l3e3']
    """

    size: int = 3
    statistics: Sequence[str] = STATISTICS
    _: KW_ONLY
    value_range: ValueRange = None
    opponents: bool = False
    shrink: int = 1
    flatten: bool = False

    volume_modes: ClassVar[tuple[VolumeMode, ...]] = (False, "in-plane")

    def __post_init__(self) -> None:
        names = (
            validate_choice("statistic", name, STATISTICS) for name in as_tuple(self.statistics)
        )
        self._set_validated_fields(
            size=validate_choice("size", self.size, MASK_VECTORS),
            statistics=validate_unique("statistics", names),
            flatten=validate_choice("flatten", self.flatten, (True, False)),
        )
        if self.flatten and self.value_range is not None:
            raise InputError(
                f"value_range must be None when flatten=True, got {self.value_range!r}."
            )
        if not self.flatten:
            self._set_validated_fields(value_range=self.quantization.value_range)

    @cached_property
    def quantization(self) -> QuantizationConfig:
        quantization = QuantizationConfig.from_parameters(
            256, "uniform", self.value_range, self.opponents, self.shrink
        )
        return (
            quantization._replace(value_range=UINT8_OR_PER_TILE) if self.flatten else quantization
        )

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        mask_names = [
            vertical + horizontal
            for vertical in MASK_VECTORS[self.size]
            for horizontal in MASK_VECTORS[self.size]
        ]
        return tuple(
            Column(f"laws_{name}", f"_{mask_name}", is_nonnegative=name not in ("mean", "skewness"))
            for mask_name in mask_names
            for name in self.statistics
        )

    @property
    def skips_invalid_pixels(self) -> bool:
        return not self.flatten

    @property
    def supports_sliding_window(self) -> bool:
        return not self.flatten and self.shrink == 1

    @property
    def max_offset(self) -> int:
        return self.size - 1

    def get_slice_padding(self) -> int:
        return 1  # a mask is skipped if it covers any invalid pixel

    def estimate_map_bytes_per_pixel(self) -> int:
        return 16

    def compute_feature_map(
        self, backend: Backend, planes: QuantizedPlanes, windows: WindowGrid
    ) -> Array:
        kernels = load_kernels(backend, LawsKernels)
        return kernels.compute_laws_maps(planes, self._vectors, self._statistic_indices, windows)

    @cached_property
    def _vectors(self) -> Vectors:
        return tuple(MASK_VECTORS[self.size].values())

    @cached_property
    def _statistic_indices(self) -> tuple[int, ...]:
        return tuple(map(STATISTICS.index, self.statistics))

    def estimate_workspace_bytes(self) -> int:
        return 200 * self.size**2

    def compute_features(self, backend: Backend, planes: QuantizedPlanes) -> Array:
        input_planes = planes
        if self.flatten:
            validate_tile_size(*planes.pixels.shape[1:])
            input_planes = QuantizedPlanes(
                load_kernels(backend, EdgeKernels).equalize_histogram(planes.pixels), None
            )
        kernels = load_kernels(backend, LawsKernels)
        table = kernels.compute_laws_features(input_planes, self._vectors, self._statistic_indices)
        table = table.reshape(len(table), -1)
        return mask_incomplete_planes(backend.xp, planes, table) if self.flatten else table
