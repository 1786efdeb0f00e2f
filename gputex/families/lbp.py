"""Local binary patterns (Ojala, Pietikäinen and Mäenpää, 2002)."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import ClassVar

from gputex.backends import load_kernels
from gputex.backends.base import Array, Backend, QuantizedPlanes
from gputex.backends.protocols.lbp import METHODS, LbpConfig, LbpKernels
from gputex.backends.protocols.sliding_window import WindowGrid
from gputex.errors import InputError
from gputex.families.base import Column, Family, VolumeMode
from gputex.families.quantization_config import MAX_LEVELS, QuantizationConfig, ValueRange
from gputex.validation import validate_choice, validate_float, validate_integer

_MAX_POINTS = 32
_MAX_POINTS_BY_METHOD = {"default": 12, "ror": 16}  # about 4,000 bins, which fit in shared memory
_MIN_RADIUS, _MAX_RADIUS = 0.5, 64


@dataclass(frozen=True)
class LocalBinaryPattern(Family):
    """The normalized histogram of local binary patterns, with scikit-image's codes.

    The image is quantized to 256 levels. Each pixel is compared with `points` bilinearly
    interpolated values on a circle around it. It is counted if it and all pixels that those values
    depend on are valid. :func:`local_binary_pattern` returns the codes as an image.

    Parameters
    ----------
    points : int, default 8
        Number of points on the circle, 2 to 32; at most 12 for "default" and 16 for "ror".
    radius : float, default 1
        Radius of the circle in pixels, 0.5 to 64.
    method : {"default", "ror", "uniform", "nri_uniform"}, default "uniform"
        The mapping from patterns to codes. "ror" and "uniform" are rotation invariant.
    value_range : (low, high), sequence of (low, high), "auto" or "each", optional
        Range of the 256 uniform bins; see :class:`Haralick`.
    opponents : bool, default False
        Also compute features of the difference of each two consecutive channels.
    shrink : int, default 1
        Downsampling factor, 1 to 16.

    Examples
    --------
    >>> [column.feature + column.suffix for column in LocalBinaryPattern(3, method="ror").columns]
    ['lbp_0', 'lbp_1', 'lbp_3', 'lbp_7']
    """

    points: int = 8
    radius: float = 1
    method: str = "uniform"
    _: KW_ONLY
    value_range: ValueRange = None
    opponents: bool = False
    shrink: int = 1

    volume_modes: ClassVar[tuple[VolumeMode, ...]] = (False, "in-plane")

    def __post_init__(self) -> None:
        self._set_validated_fields(
            points=validate_integer("points", self.points, 2, _MAX_POINTS),
            radius=validate_float("radius", self.radius, _MIN_RADIUS, _MAX_RADIUS),
            method=validate_choice("method", self.method, METHODS),
            value_range=self.quantization.value_range,
            opponents=self.quantization.opponents,
            shrink=self.quantization.shrink,
        )
        if self.points > (max_points := _MAX_POINTS_BY_METHOD.get(self.method, _MAX_POINTS)):
            raise InputError(
                f"points must be at most {max_points} when method={self.method!r}, got "
                f"{self.points}. Use method='uniform' or 'nri_uniform', which have fewer codes."
            )

    @cached_property
    def config(self) -> LbpConfig:
        return LbpConfig(self.points, self.radius, self.method)

    @cached_property
    def quantization(self) -> QuantizationConfig:
        return QuantizationConfig.from_parameters(
            MAX_LEVELS, "uniform", self.value_range, self.opponents, self.shrink
        )

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return tuple(Column("lbp", f"_{code}", is_nonnegative=True) for code in self.config.codes)

    @property
    def max_offset(self) -> int:
        top, bottom, left, right = self.config.margins
        return max(top + bottom, left + right)

    def estimate_workspace_bytes(self) -> int:
        return 8 * (len(self.columns) + 1)

    def compute_features(self, backend: Backend, planes: QuantizedPlanes) -> Array:
        return load_kernels(backend, LbpKernels).compute_lbp_features(planes, self.config)

    @property
    def supports_sliding_window(self) -> bool:
        return self.shrink == 1

    def estimate_map_bytes_per_pixel(self) -> int:
        return 8

    def compute_feature_map(
        self, backend: Backend, planes: QuantizedPlanes, windows: WindowGrid
    ) -> Array:
        return load_kernels(backend, LbpKernels).compute_lbp_maps(planes, self.config, windows)
