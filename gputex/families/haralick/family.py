"""Haralick's features, computed from Unser's sum and difference histograms where that is exact."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property, partial
from types import FunctionType
from typing import Any, ClassVar

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Array, Backend, QuantizedPlanes
from gputex.backends.protocols.haralick import HaralickKernels
from gputex.backends.protocols.pair_config import FEATURES, FeaturePlan, PairConfig
from gputex.backends.protocols.sliding_window import MAX_WINDOW_PAIRS, WindowGrid, count_max_pairs
from gputex.errors import InputError
from gputex.families.base import VOLUME_MODES, Column, Family, VolumeMode
from gputex.families.haralick.conventions import CONVENTIONS, HARALICK_FEATURES
from gputex.families.haralick.derived_features import (
    DerivedFeature,
    FeatureContext,
    combine_directions,
    wrap_user_function,
)
from gputex.families.offsets import (
    OffsetGroup,
    check_offsets_2d,
    create_offset_groups,
    flatten_offset_groups,
    get_direction_suffixes,
    get_max_offset,
    resolve_offsets,
    validate_offset_fields,
)
from gputex.families.quantization_config import QuantizationConfig, ValueRange
from gputex.validation import as_tuple, validate_choice, validate_unique

DIRECTION_MODES = ("mean", "range", "each", "merged")


class _DefaultFeatures(tuple[str, ...]):
    """Distinguishes the default of `features` from an equal list that the caller passes."""


DEFAULT_FEATURES = _DefaultFeatures(
    (
        *("mean", "variance", "correlation", "contrast"),
        *("dissimilarity", "homogeneity", "asm", "entropy"),
    )
)

type Feature = str | Callable[[Any, Any], float]


@dataclass(frozen=True)
class Haralick(Family):
    """Statistics of the gray levels of pixel pairs that are separated by a fixed offset.

    Parameters
    ----------
    features : sequence of str or callable, "all" or "thirteen", optional
        The features to compute; docs/features.md lists the names. The default is mean, variance,
        correlation, contrast, dissimilarity, homogeneity, asm and entropy. A user-defined function
        accepts the normalized sum and difference histograms and returns a number. Numba
        compiles it.
    levels : int, default 32
        Number of gray levels, 2 to 256.
    distances : sequence of int, default (1,)
        Each distance d defines the offsets (0, d), (-d, d), (-d, 0) and (-d, -d), at 0, 45, 90 and
        135 degrees.
    directions : {"mean", "range", "each", "merged"}, default "mean"
        How the directions of a distance are combined: the mean of each feature, its maximum minus
        its minimum, one column per direction, or features of the summed pair counts.
    with_range : sequence of str, default ()
        Features whose range over the directions is appended to the means, without recounting.
    offsets : sequence of (int, int), optional
        Explicit (row, column) offsets, or (slice, row, column) for a volume. They are treated as
        the directions of one distance. Mutually exclusive with `distances`.
    binning : {"uniform", "quantile", "equalize"}, default "uniform"
        Bins of equal width, of equal frequency in the entire input, or of equal frequency per tile.
    value_range : (low, high), sequence of (low, high), "auto" or "each", optional
        Range of the uniform bins: for all channels, per channel, estimated from the input, or
        computed per tile. It is not required for uint8 and bool images.
    opponents : bool, default False
        Also compute features of the level difference of each two consecutive channels: R - G and
        G - B for RGB images.
    shrink : int, default 1
        Downsampling factor, 1 to 16. Levels are first averaged over square blocks of this size.
    convention : {None, "skimage", "mahotas", "ibsi"}, default None
        Use the directions and formulas of that library or standard; see docs/other-tools.md.

    References
    ----------
    Haralick, Shanmugam and Dinstein (1973), doi:10.1109/TSMC.1973.4309314.

    Unser (1986), doi:10.1109/TPAMI.1986.4767760.

    Examples
    --------
    >>> family = Haralick(["contrast"], distances=[1, 2])
    >>> [column.feature + column.suffix for column in family.columns]
    ['contrast_d1', 'contrast_d2']
    """

    features: Sequence[Feature] = DEFAULT_FEATURES
    levels: int = 32
    distances: Sequence[int] = (1,)
    directions: str = "mean"
    _: KW_ONLY
    with_range: Sequence[Feature] = ()
    offsets: Sequence[tuple[int, ...]] | None = None
    binning: str = "uniform"
    value_range: ValueRange = None
    opponents: bool = False
    shrink: int = 1
    convention: str | None = None

    volume_modes: ClassVar[tuple[VolumeMode, ...]] = VOLUME_MODES

    def __post_init__(self) -> None:
        if self.convention is not None:
            validate_choice("convention", self.convention, [name for name in CONVENTIONS if name])
        valid_names, requested_features = (
            CONVENTIONS[self.convention].features,
            as_tuple(self.features),
        )
        is_default = isinstance(self.features, _DefaultFeatures)
        if is_default and not set(requested_features) <= set(valid_names):
            requested_features, is_default = valid_names, False
        feature_sets: dict[Any, Any] = {"all": valid_names, "thirteen": HARALICK_FEATURES}
        expanded_features = [
            feature
            for item in requested_features
            for feature in (feature_sets.get(item, [item]) if isinstance(item, str) else [item])
        ]
        validate_choice("directions", self.directions, DIRECTION_MODES)
        range_features = tuple(
            dict.fromkeys(map(self._validate_feature, as_tuple(self.with_range)))
        )
        if range_features and self.directions != "mean":
            raise InputError(
                f"with_range requires directions='mean', got directions={self.directions!r}."
            )
        features = validate_unique("features", map(self._validate_feature, expanded_features))
        validate_unique(
            "features", map(_get_feature_name, dict.fromkeys((*features, *range_features)))
        )
        self._set_validated_fields(
            with_range=range_features,
            features=DEFAULT_FEATURES if is_default else features,
            **validate_offset_fields(self.distances, self.offsets),
            **self.quantization._asdict(),
        )

    def _validate_feature(self, feature: Any) -> Feature:
        valid_names = CONVENTIONS[self.convention].features
        if not callable(feature):
            parameter_name = f"{self.convention} feature" if self.convention else "feature"
            return validate_choice(parameter_name, feature, valid_names)
        feature = getattr(feature, "py_func", feature)  # each backend compiles it separately
        if not isinstance(feature, FunctionType) or not feature.__name__.isidentifier():
            raise InputError(
                f"A function in features must be defined with def, because its name is the column "
                f"name; got {feature!r}."
            )
        if feature.__name__ in (*valid_names, *FEATURES, "pixels", "label"):
            raise InputError(
                f"The function name {feature.__name__!r} in features is a reserved column name. "
                "Rename the function."
            )
        return feature

    @cached_property
    def quantization(self) -> QuantizationConfig:
        return QuantizationConfig.from_parameters(
            self.levels, self.binning, self.value_range, self.opponents, self.shrink
        )

    @cached_property
    def offset_groups(self) -> list[OffsetGroup]:
        direction_set = CONVENTIONS[self.convention].direction_set
        return create_offset_groups(self.distances, self.offsets, direction_set)

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        mode_suffix = "_merged" if self.directions == "merged" else ""
        group_suffixes = [group.suffix + mode_suffix for group in self.offset_groups]
        suffixes = (
            get_direction_suffixes(self.offset_groups)
            if self.directions == "each"
            else group_suffixes
        )
        return tuple(
            Column(
                name, f"{suffix}_range" if is_range else suffix, is_range or _is_nonnegative(name)
            )
            for suffix in suffixes
            for name, is_range in self._plan.outputs
        )

    @classmethod
    def list_known_columns(cls) -> tuple[Column, ...]:
        families = (cls("all", convention=convention) for convention in CONVENTIONS)
        return tuple(column for family in families for column in family.columns)

    @property
    def user_functions(self) -> list[Any]:
        return [feature for feature in (*self.features, *self.with_range) if callable(feature)]

    @cached_property
    def _plan(self) -> FeaturePlan:
        direction_count = len(self.offset_groups[0].offsets)
        offsets_per_table = direction_count if self.directions == "merged" else 1
        return FeaturePlan(
            PairConfig(self.levels, flatten_offset_groups(self.offset_groups), offsets_per_table),
            (
                *(
                    (_get_feature_name(feature), self.directions == "range")
                    for feature in self.features
                ),
                *((_get_feature_name(feature), True) for feature in self.with_range),
            ),
            tables_per_output=1 if self.directions in ("each", "merged") else direction_count,
        )

    @property
    def _derived_features(self) -> dict[str, DerivedFeature]:
        """The selected features that the kernels do not compute directly, by name."""
        convention_features = CONVENTIONS[self.convention].derived_features
        user_features = {
            function.__name__: wrap_user_function(function) for function in self.user_functions
        }
        return {
            name: convention_features[name]
            for name in self._plan.features
            if name in convention_features
        } | user_features

    def estimate_workspace_bytes(self) -> int:
        bin_count = self.levels**2 if "mcc" in self._derived_features else 2 * self.levels
        derived_bytes = self._plan.pairs.table_count * 40 * (bin_count + len(self._plan.outputs))
        return 4 * self._plan.column_count + (derived_bytes if self._derived_features else 0)

    def compute_features(self, backend: Backend, planes: QuantizedPlanes) -> Array:
        plan, pair_config = self._plan, resolve_offsets(planes, self._plan.pairs)
        plan = plan if pair_config is plan.pairs else replace(plan, pairs=pair_config)
        run_kernel = partial(
            load_kernels(backend, HaralickKernels).compute_haralick_features, planes
        )
        return self._compute_columns(backend, planes, plan, run_kernel)

    @property
    def supports_sliding_window(self) -> bool:
        return self.shrink == 1 and all(
            derived_feature.input_features for derived_feature in self._derived_features.values()
        )

    @property
    def max_offset(self) -> int:
        return get_max_offset(self._plan.pairs.offsets)

    def estimate_map_bytes_per_pixel(self) -> int:
        derived_bytes = 16 * self._plan.pairs.table_count * len(self._plan.outputs)
        return 2 + (derived_bytes if self._derived_features else 0)

    def check_window(self, window: int) -> None:
        if "mcc" in self._plan.features:
            raise InputError(
                "Feature maps do not support 'mcc', which requires a co-occurrence matrix per "
                "pixel. Remove it from features."
            )
        check_offsets_2d(self._plan.pairs.offsets)
        self.check_max_offset(window)
        if count_max_pairs(self._plan, window, window) > MAX_WINDOW_PAIRS:
            raise InputError(
                f"window={window} has more than {MAX_WINDOW_PAIRS:,} pairs with "
                "directions='merged'. Reduce window, or set directions='mean'."
            )

    def compute_feature_map(
        self, backend: Backend, planes: QuantizedPlanes, windows: WindowGrid
    ) -> Array:
        kernels = load_kernels(backend, HaralickKernels)
        run_kernel = partial(kernels.compute_haralick_maps, planes, windows=windows)
        return self._compute_columns(backend, planes, self._plan, run_kernel)

    def adapt_to_objects(self, volume_mode: VolumeMode) -> Family:
        super().adapt_to_objects(volume_mode)
        is_3d, direction_set = volume_mode is True, CONVENTIONS[self.convention].direction_set
        if is_3d and self.offsets is None and not direction_set.offsets_3d:
            raise InputError(
                f"convention={self.convention!r} has no directions for a volume. "
                "Pass volume='in-plane' (--in-plane)."
            )
        parameters = {field.name: getattr(self, field.name) for field in fields(Haralick)}
        return ObjectHaralick(**parameters, is_3d=is_3d)

    def get_slice_padding(self) -> int:
        return max(abs(offset[-2]) for offset in self._plan.pairs.offsets)

    def _compute_columns(
        self,
        backend: Backend,
        planes: QuantizedPlanes,
        plan: FeaturePlan,
        run_kernel: Callable[..., Array],
    ) -> Array:
        """Call `run_kernel`, and evaluate the derived features on its result.

        Derived features require per-direction values, so directions are then combined here.
        """
        if not (derived_features := self._derived_features):
            return run_kernel(plan)
        inputs_by_feature = (
            derived_features[name].input_features if name in derived_features else (name,)
            for name in plan.features
        )
        input_names = list(
            dict.fromkeys(name for inputs in inputs_by_feature for name in inputs)
        ) or ["contrast"]
        direction_values = run_kernel(
            FeaturePlan(plan.pairs, tuple((name, False) for name in input_names))
        )
        xp, plane_count, map_shape = backend.xp, len(direction_values), direction_values.shape[2:]
        direction_values = direction_values.reshape(
            plane_count, plan.pairs.table_count, len(input_names), *map_shape
        )
        values_by_name = {
            name: direction_values[:, :, index] for index, name in enumerate(input_names)
        }
        context, is_empty = (
            FeatureContext(backend, planes, plan.pairs, values_by_name),
            xp.isnan(direction_values[:, :, 0]),
        )
        values_by_name = values_by_name | {
            name: xp.where(is_empty, np.nan, derived_feature.compute(context))
            for name, derived_feature in derived_features.items()
        }
        columns = [
            combine_directions(
                xp,
                values_by_name[name].reshape(plane_count, -1, plan.tables_per_output, *map_shape),
                is_range,
            )
            if plan.tables_per_output > 1 or is_range
            else values_by_name[name]
            for name, is_range in plan.outputs
        ]
        table = xp.stack([column.astype(np.float32) for column in columns], axis=2)
        return table.reshape(plane_count, -1, *map_shape)


@dataclass(frozen=True)
class ObjectHaralick(Haralick):
    """Haralick for labeled objects. If `is_3d` is true, each distance has the 3-D directions."""

    is_3d: bool = False

    is_adapted_to_objects: ClassVar[bool] = True

    @cached_property
    def offset_groups(self) -> list[OffsetGroup]:
        direction_set = CONVENTIONS[self.convention].direction_set
        return create_offset_groups(self.distances, self.offsets, direction_set, self.is_3d)

    def compute_features(self, backend: Backend, planes: QuantizedPlanes) -> Array:
        if CONVENTIONS[self.convention].excludes_level_0_from_objects:
            is_above_level_0 = planes.pixels >= math.ceil(256 / planes.scale)
            valid = is_above_level_0 if planes.valid is None else is_above_level_0 & planes.valid
            planes = replace(planes, valid=valid)
        return super().compute_features(backend, planes)


def _is_nonnegative(name: str) -> bool:
    """Names outside FEATURES are mcc, std, and user functions, which are assumed nonnegative."""
    return name not in FEATURES or FEATURES[name].is_nonnegative


def _get_feature_name(feature: Feature) -> str:
    return feature if isinstance(feature, str) else feature.__name__
