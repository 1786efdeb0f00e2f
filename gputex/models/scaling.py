"""Feature scaling before classification: a logarithm, standardization, then compression."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gputex.backends.protocols.classifiers import FeatureScaling
from gputex.classifiers.moments import compute_mean_and_std, iter_row_blocks
from gputex.errors import InputError
from gputex.families import FAMILIES, Family
from gputex.families.base import Column
from gputex.validation import as_tuple, validate_float


@dataclass(frozen=True)
class ScalingConfig:
    log: Sequence[str] = ()
    log_offset: float = 0.1
    standardize: bool = True
    compress: bool = False
    """Whether a standardized value z becomes ``tanh(z / 2)``, which bounds outliers."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "log", as_tuple(self.log))
        if not all(isinstance(name, str) for name in self.log):
            raise InputError(f"log must be a list of feature names, got {self.log!r}.")
        validate_float("log_offset", self.log_offset, 1e-30)
        if not isinstance(self.standardize, bool):
            raise InputError(f"standardize must be true or false, got {self.standardize!r}.")
        if not isinstance(self.compress, bool):
            raise InputError(f"compress must be true or false, got {self.compress!r}.")
        if self.compress and not self.standardize:
            raise InputError("compress = true requires standardize = true. Change one of them.")

    def validate_log_features(self, families: Sequence[Family]) -> None:
        """Raise InputError if `log` contains an unknown feature, or one that can be negative.

        A built-in feature that `families` do not compute is accepted and has no effect, because
        a recipe's families can be replaced while its `log` is retained.
        """
        is_nonnegative = _get_feature_signs(
            column for family in FAMILIES.values() for column in family.list_known_columns()
        ) | _get_feature_signs(column for family in families for column in family.columns)
        for name in self.log:
            if name not in is_nonnegative:
                matches = difflib.get_close_matches(name.lower(), is_nonnegative, n=1)
                remedy = f"Did you mean {matches[0]!r}?" if matches else "Remove it from log."
                raise InputError(f"Unknown feature {name!r} in [scale] log. {remedy}")
            if not is_nonnegative[name]:
                raise InputError(f"{name} can be negative. Remove it from [scale] log.")


def _get_feature_signs(columns: Iterable[Column]) -> dict[str, bool]:
    """Return, for each feature in `columns`, whether all of its columns are nonnegative."""
    is_nonnegative: dict[str, bool] = {}
    for column in columns:
        is_nonnegative[column.feature] = (
            is_nonnegative.get(column.feature, True) and column.is_nonnegative
        )
    return is_nonnegative


@dataclass(frozen=True, eq=False)
class Scaler:
    """A ScalingConfig fitted to a feature table."""

    config: ScalingConfig
    is_logarithmic: np.ndarray  # bool, for each column
    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def create_identity(cls, config: ScalingConfig, features: Sequence[str]) -> "Scaler":
        is_logarithmic = np.array([name in config.log for name in features])
        return cls(config, is_logarithmic, np.zeros(len(features)), np.ones(len(features)))

    @classmethod
    def fit(cls, config: ScalingConfig, features: Sequence[str], table: np.ndarray) -> "Scaler":
        identity = cls.create_identity(config, features)
        if not config.standardize:
            return identity
        apply_logarithm = identity.parameters._replace(mean=None, std=None).scale_table
        return cls(config, identity.is_logarithmic, *compute_mean_and_std(table, apply_logarithm))

    def estimate_workspace_bytes(self) -> int:
        return len(self.is_logarithmic) * (
            24 if self.config.standardize else (12 if self.is_logarithmic.any() else 0)
        )

    def transform(self, table: np.ndarray, in_place: bool = False) -> np.ndarray:
        if not (self.config.standardize or self.is_logarithmic.any()):
            return table
        scale_table = self.parameters.scale_table
        result = (
            table if in_place and table.dtype == np.float32 else np.empty(table.shape, np.float32)
        )
        for row_slice in iter_row_blocks(*table.shape):
            result[row_slice] = scale_table(table[row_slice])
        return result

    @property
    def parameters(self) -> FeatureScaling:
        scaling = FeatureScaling(
            self.is_logarithmic if self.is_logarithmic.any() else None, self.config.log_offset
        )
        if self.config.standardize:
            return scaling._replace(
                mean=self.mean, std=self.std, is_compressed=self.config.compress
            )
        return scaling
