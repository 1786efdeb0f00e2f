"""The interface that every feature family implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from gputex.backends.base import Array, Backend, QuantizedPlanes
from gputex.backends.protocols.sliding_window import WindowGrid
from gputex.errors import InputError
from gputex.families.quantization_config import QuantizationConfig

type VolumeMode = bool | str

VOLUME_MODES = (False, True, "in-plane")
"""Objects are 2-D, 3-D, or 3-D with features computed within each slice."""


class Column(NamedTuple):
    feature: str
    suffix: str  # the distance and direction
    is_nonnegative: bool = False  # whether a recipe may take its logarithm


class ColumnGroup(NamedTuple):
    """Consecutive columns of a tile that are computed from the same input channels."""

    channels: tuple[int, ...]
    columns: tuple[Column, ...]


class Family(ABC):
    """Families are frozen dataclasses, so they compare, hash, copy and pickle as their fields."""

    bytes_per_pixel: ClassVar[int] = 0
    """Workspace size per input pixel."""
    volume_modes: ClassVar[tuple[VolumeMode, ...]] = (False,)
    """The values of `volume_mode` that `adapt_to_objects` accepts."""
    combines_channels: ClassVar[bool] = False
    """Whether it overrides `list_column_groups` and `compute_tile_table`, and ignores opponents."""
    is_adapted_to_objects: ClassVar[bool] = False
    """Whether this is a subclass that `adapt_to_objects` returns in place of a public family."""

    @property
    def skips_invalid_pixels(self) -> bool:
        """Whether an invalid pixel is treated as outside the image, which allows padding."""
        return True

    @property
    @abstractmethod
    def quantization(self) -> QuantizationConfig: ...

    @property
    @abstractmethod
    def columns(self) -> tuple[Column, ...]:
        """The output columns of one channel."""

    def list_column_groups(self, channels: Sequence[int]) -> list[ColumnGroup]:
        """Return the columns of a tile with these `channels`. By default, one group per plane."""
        planes = self.quantization.list_plane_channels(channels)
        return [ColumnGroup(plane_channels, self.columns) for plane_channels in planes]

    @classmethod
    def list_known_columns(cls) -> tuple[Column, ...]:
        """Return at least one column per built-in feature. By default, the columns of `cls()`."""
        return cls().columns

    @abstractmethod
    def estimate_workspace_bytes(self) -> int:
        """Return the workspace size per plane, excluding `bytes_per_pixel`."""

    @abstractmethod
    def compute_features(self, backend: Backend, planes: QuantizedPlanes) -> Array:
        """Return a (plane_count, column_count) feature table on `backend`."""

    def compute_tile_table(
        self, backend: Backend, planes: QuantizedPlanes, tile_count: int, channel_count: int
    ) -> Array:
        """Return a (tile_count, column_count) table, in the order of `list_column_groups`."""
        return self.compute_features(backend, planes).reshape(tile_count, -1)

    @property
    def supports_sliding_window(self) -> bool:
        """Whether `compute_feature_map` is usable. Otherwise each window is processed as a tile."""
        return False

    def compute_feature_map(
        self, backend: Backend, planes: QuantizedPlanes, windows: WindowGrid
    ) -> Array:
        """Return a (plane_count, feature_count, row_count, column_count) array on `backend`."""
        raise NotImplementedError

    def estimate_map_bytes_per_pixel(self) -> int:
        """Return the workspace size of `compute_feature_map` per pixel."""
        return 0

    @property
    def max_offset(self) -> int:
        """The largest row or column offset between two pixels that one feature reads."""
        return 1

    def check_max_offset(self, window: int) -> None:
        """Raise InputError if `window` is smaller than the extent of the offsets or masks."""
        if (min_window := (self.max_offset + 1) * self.quantization.shrink) > window:
            raise InputError(
                f"window must be at least {min_window} to contain the offsets or masks of "
                f"{type(self).__name__}, got {window}. Increase window, or use shorter offsets."
            )

    def check_window(self, window: int) -> None:
        """Raise InputError if a feature map cannot be computed with this `window` size."""
        self.check_max_offset(window)

    def adapt_to_objects(self, volume_mode: VolumeMode) -> "Family":
        """Return the family to apply to labeled objects, or raise InputError if there is none."""
        family_name = type(self).__name__
        if not self.skips_invalid_pixels:
            raise InputError(
                f"{family_name} does not support objects, because it requires every pixel to be "
                "valid. Use a family that skips invalid pixels, such as Haralick, "
                "LocalBinaryPattern or Laws(flatten=False)."
            )
        if volume_mode not in self.volume_modes:
            remedy = "Use Haralick"
            if "in-plane" in self.volume_modes:
                remedy = "Pass volume='in-plane' (--in-plane)"
            raise InputError(f"{family_name} does not support volume={volume_mode!r}. {remedy}.")
        if volume_mode and self.quantization.shrink > 1:
            raise InputError(
                f"shrink must be 1 for a volume, got {self.quantization.shrink}. "
                "Use distances for a coarser scale."
            )
        return self

    def get_slice_padding(self) -> int:
        """Return the number of invalid rows that must separate a volume's stacked slices."""
        return self.max_offset

    def _set_validated_fields(self, **validated_fields: Any) -> None:
        """Replace frozen fields with their validated values. Call it from `__post_init__`."""
        for name, value in validated_fields.items():
            object.__setattr__(self, name, value)
