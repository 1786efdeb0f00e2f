"""Texture features as a step of a scikit-learn Pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from gputex.domains.extractor import validate_families
from gputex.errors import InputError
from gputex.families import Family, Haralick, replace_parameters
from gputex.inputs.tile_sources import TileSource
from gputex.inputs.validation import open_tiles
from gputex.models.feature_pipeline import FeaturePipeline
from gputex.quantization.preprocessing import Preprocessing


class ImageEstimator(BaseEstimator, ABC):
    """An estimator whose `X` is any input that :func:`tile_features` accepts."""

    channel_axis: int | None

    def set_params(self, **parameters: Any) -> Self:
        """Set parameters, including those of the families.

        Parameters
        ----------
        **parameters : dict
            Values by name. ``features__levels`` applies to each family that has ``levels``.
            ``features__0__levels`` applies to the first family, and takes precedence. Argument
            order has no effect.

        Returns
        -------
        self
        """
        family_parameters = {
            name: value for name, value in parameters.items() if name.startswith("features__")
        }
        super().set_params(
            **{name: parameters[name] for name in parameters.keys() - family_parameters}
        )
        if family_parameters:
            super().set_params(
                features=_replace_family_parameters(self._get_families(), family_parameters)
            )
        return self

    @abstractmethod
    def _get_families(self) -> list[Family]: ...

    def _open_tiles(
        self, X: Any, mask: Any, channel_axis: int | None
    ) -> AbstractContextManager[TileSource]:
        return open_tiles(X, mask, self.channel_axis if channel_axis is None else channel_axis)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        return tags


class TextureFeatures(TransformerMixin, ImageEstimator):
    """A scikit-learn transformer from images to a float32 table of texture features.

    Parameters
    ----------
    features : family or sequence of families, optional
        Feature families. The default is ``Haralick()``.
    normalize : int, optional
        If set, first apply :func:`normalize_locally` with this window size.
    channel_axis : int, optional
        Default channel axis for all methods; see :func:`tile_features`.

    Attributes
    ----------
    value_ranges_ : list
        For each family, the fitted (low, high) of each channel, or None.

    Examples
    --------
    >>> stripes = np.array([[[0, 255, 0], [0, 255, 0]]], np.uint8)
    >>> TextureFeatures(Haralick(["contrast"], levels=2)).fit_transform(stripes)
    array([[0.75]], dtype=float32)
    """

    def __init__(
        self,
        features: Family | Sequence[Family] | None = None,
        *,
        normalize: int | None = None,
        channel_axis: int | None = None,
    ) -> None:
        self.features = features
        self.normalize = normalize
        self.channel_axis = channel_axis

    def fit(
        self, X: Any, y: Any = None, *, mask: Any = None, channel_axis: int | None = None
    ) -> Self:
        """Fit the value ranges to `X`.

        Parameters
        ----------
        X : array or list of arrays
            Tiles, in any form that :func:`tile_features` accepts.
        y : None
            Ignored.
        mask : array, optional
            True where a pixel is valid; see :func:`tile_features`.
        channel_axis : int, optional
            Channel axis of the input. It overrides the constructor parameter.

        Returns
        -------
        self
        """
        with self._open_tiles(X, mask, channel_axis) as tiles:
            preprocessing = Preprocessing(normalize=self.normalize)
            self.pipeline_ = FeaturePipeline.fit(self._get_families(), preprocessing, tiles)
        self.value_ranges_ = [quantizer.ranges for quantizer in self.pipeline_.extractor.quantizers]
        return self

    def transform(self, X: Any, *, mask: Any = None, channel_axis: int | None = None) -> Any:
        """Compute the features of each tile, with the fitted value ranges.

        Parameters
        ----------
        X : array or list of arrays
            Tiles, in any form that :func:`tile_features` accepts.
        mask : array, optional
            True where a pixel is valid; see :func:`tile_features`.
        channel_axis : int, optional
            Channel axis of the input. It overrides the constructor parameter.

        Returns
        -------
        table : (tile_count, feature_count) float32 array
        """
        check_is_fitted(self)
        with self._open_tiles(X, mask, channel_axis) as tiles:
            self.pipeline_.check_input(tiles, [tiles])
            return self.pipeline_.extractor.compute_table(tiles)

    def fit_transform(
        self, X: Any, y: Any = None, *, mask: Any = None, channel_axis: int | None = None
    ) -> Any:
        """Fit the value ranges to `X`, and compute its features.

        Parameters
        ----------
        X : array or list of arrays
            Tiles, in any form that :func:`tile_features` accepts.
        y : None
            Ignored.
        mask : array, optional
            True where a pixel is valid; see :func:`tile_features`.
        channel_axis : int, optional
            Channel axis of the input. It overrides the constructor parameter.

        Returns
        -------
        table : (tile_count, feature_count) float32 array
        """
        self.fit(X, y, mask=mask, channel_axis=channel_axis)
        return self.transform(X, mask=mask, channel_axis=channel_axis)

    def _get_families(self) -> list[Family]:
        return list(validate_families(Haralick() if self.features is None else self.features))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the output columns.

        Parameters
        ----------
        input_features : None
            Ignored.

        Returns
        -------
        names : (feature_count,) object array of str
        """
        check_is_fitted(self)
        return np.array(self.pipeline_.extractor.names, dtype=object)


def _replace_family_parameters(
    families: Sequence[Any], parameters: Mapping[str, Any]
) -> list[Family]:
    """Apply ``features__*`` parameters in one step per family, as they are validated together."""
    shared_changes: list[dict[str, Any]] = [{} for _ in families]
    indexed_changes: dict[str, dict[str, Any]] = {str(index): {} for index in range(len(families))}
    for name, value in parameters.items():
        index, has_index, key = name.removeprefix("features__").rpartition("__")
        if has_index:
            if index not in indexed_changes:
                raise InputError(
                    f"The family index in {name} must be between 0 and {len(families) - 1}."
                )
            indexed_changes[index][key] = value
            continue
        for family, changes in zip(families, shared_changes, strict=True):
            if key in (field.name for field in fields(family)):
                changes[key] = value
        if not any(key in changes for changes in shared_changes):
            family_names = ", ".join(type(family).__name__ for family in families)
            raise InputError(f"Invalid parameter {name}: {key!r} is not in any of {family_names}.")
    return [
        replace_parameters([family], shared_changes[index] | indexed_changes[str(index)])[0]
        for index, family in enumerate(families)
    ]
