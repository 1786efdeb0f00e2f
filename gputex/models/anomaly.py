"""The scikit-learn outlier detector whose input is images."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin
from sklearn.utils.validation import check_is_fitted

from gputex.domains.blocks import run_blocks
from gputex.domains.dask_arrays import OutputSpec, apply_to_tiles
from gputex.domains.extractor import Extractor
from gputex.families import Family
from gputex.inputs.tile_sources import TileSource
from gputex.models.estimator_base import RecipeEstimator
from gputex.models.fitting import compute_training_rows
from gputex.models.input_checks import TileSizes
from gputex.models.model import Model, validate_reject_threshold
from gputex.models.one_class import fit_one_class_model
from gputex.models.recipe import Recipe
from gputex.models.segmentation import NoveltyMapper
from gputex.models.targets import validate_groups


class TextureAnomalyDetector(OutlierMixin, RecipeEstimator):
    """An outlier detector that is fitted to normal tiles only.

    A tile is an anomaly if its novelty, the scaled Mahalanobis distance of its features from those
    of the training tiles, exceeds `reject_threshold`. Training never uses augmentation, because
    blur or noise may be the defect.

    Parameters
    ----------
    features : family or sequence of families, optional
        Feature families, such as :class:`Haralick`. The default is those of `recipe`.
    recipe : str, path-like or dict, optional
        As for :class:`TextureClassifier`. Its classifier and augmentation are ignored.
    reject_threshold : float, default 1.0
        The maximum novelty of a normal tile. 1.0 is the threshold fitted on held-out tiles.
    allow_shift : bool, default False
        Skip the check of the input's value scale.
    channel_axis : int, optional
        Default channel axis for all methods; see :func:`tile_features`.

    Attributes
    ----------
    offset_ : float
        ``-reject_threshold``. :meth:`decision_function` is :meth:`score_samples` minus `offset_`.

    Examples
    --------
    >>> noise = np.random.default_rng(0).integers(0, 256, (61, 16, 16), np.uint8)
    >>> detector = TextureAnomalyDetector().fit(noise[:60])
    >>> detector.predict([noise[60], np.sort(noise[60])])
    array([ 1, -1])
    """

    def __init__(
        self,
        features: Family | Sequence[Family] | None = None,
        *,
        recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        reject_threshold: float = 1.0,
        allow_shift: bool = False,
        channel_axis: int | None = None,
    ) -> None:
        self.features = features
        self.recipe = recipe
        self.reject_threshold = reject_threshold
        self.allow_shift = allow_shift
        self.channel_axis = channel_axis

    @property
    def offset_(self) -> float:
        """The score below which a tile is an anomaly."""
        check_is_fitted(self)
        return -validate_reject_threshold("reject_threshold", self.reject_threshold)

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        groups: Any = None,
        mask: Any = None,
        channel_axis: int | None = None,
    ) -> Self:
        """Fit to normal tiles. Tiles with too few valid pixels are excluded.

        Parameters
        ----------
        X : array or list of arrays
            Tiles without defects, in any form that :func:`tile_features` accepts.
        y : None
            Ignored.
        groups : (tile_count,) array, optional
            The image or part of each tile. The threshold is then fitted on held-out groups.
        mask : array, optional
            True where a pixel is valid; see :func:`tile_features`.
        channel_axis : int, optional
            Channel axis of the input. It overrides the constructor parameter.

        Returns
        -------
        self
        """
        validate_reject_threshold("reject_threshold", self.reject_threshold)
        recipe = self._create_recipe()
        recipe.scaling.validate_log_features(recipe.families)
        with self._open_tiles(X, mask, channel_axis) as tiles:
            groups = validate_groups(groups, tiles.item_count)
            extractor = Extractor.fit(
                recipe.families, tiles, recipe.preprocessing, is_training=True
            )
            table, is_valid = compute_training_rows(recipe, extractor, tiles)
            self.model_ = fit_one_class_model(
                recipe,
                extractor,
                table,
                TileSizes.from_counts(tiles.count_sizes()),
                None if groups is None else groups[is_valid],
            )
        return self

    def fit_predict(
        self,
        X: Any,
        y: Any = None,
        *,
        groups: Any = None,
        mask: Any = None,
        channel_axis: int | None = None,
    ) -> Any:
        """Fit to `X`, and predict its tiles.

        Parameters
        ----------
        X, y, groups, mask, channel_axis
            See :meth:`fit`.

        Returns
        -------
        labels : (tile_count,) int64 array
            See :meth:`predict`.
        """
        self.fit(X, groups=groups, mask=mask, channel_axis=channel_axis)
        return self.predict(X, mask=mask, channel_axis=channel_axis)

    def predict(self, X: Any, *, mask: Any = None, channel_axis: int | None = None) -> Any:
        """Predict whether each tile is normal.

        Parameters
        ----------
        X, mask, channel_axis
            See :meth:`compute_novelty`.

        Returns
        -------
        labels : (tile_count,) int64 array
            1 for a normal tile, and -1 for an anomaly or a tile with too few valid pixels.
        """
        threshold = -self.offset_
        with self._open_validated_tiles(X, mask, channel_axis) as tiles:
            predict_signs = partial(_predict_signs, self.model_, threshold)
            return apply_to_tiles(predict_signs, tiles, OutputSpec(np.int64))

    def score_samples(self, X: Any, *, mask: Any = None, channel_axis: int | None = None) -> Any:
        """Compute the negated novelty of each tile.

        Parameters
        ----------
        X, mask, channel_axis
            See :meth:`compute_novelty`.

        Returns
        -------
        scores : (tile_count,) float32 array
            Lower is more abnormal. A tile with too few valid pixels has NaN.
        """
        return -self.compute_novelty(X, mask=mask, channel_axis=channel_axis)

    def decision_function(
        self, X: Any, *, mask: Any = None, channel_axis: int | None = None
    ) -> Any:
        """Compute `reject_threshold` minus the novelty of each tile.

        Parameters
        ----------
        X, mask, channel_axis
            See :meth:`compute_novelty`.

        Returns
        -------
        scores : (tile_count,) float32 array
            Negative for an anomaly. A tile with too few valid pixels has NaN.
        """
        return self.score_samples(X, mask=mask, channel_axis=channel_axis) - self.offset_

    def segment(
        self,
        image: Any,
        window: int | None = None,
        step: int | None = None,
        *,
        mask: Any = None,
        channel_axis: int | None = None,
    ) -> Any:
        """Compute the anomaly map of `image`: the novelty of the window centered on each pixel.

        Parameters
        ----------
        image : array
            One image of any size.
        window : int, optional
            Side length of the window, in pixels. The default is the size of the training tiles,
            which the threshold is fitted to.
        step : int, optional
            Compute one window per `step` x `step` pixels. The default is a quarter of `window`.
        mask : array, optional
            True where a pixel is valid; see :func:`tile_features`.
        channel_axis : int, optional
            Channel axis of the input. It overrides the constructor parameter.

        Returns
        -------
        novelty : (H, W) float32 array
            NaN for an invalid pixel, and for a window with too few valid pixels.
        """
        with self._open_validated_scene(image, mask, channel_axis) as scene:
            mapper = NoveltyMapper(self.model_, scene.pixels.shape[2:], window, step)
            return run_blocks(mapper, scene)[0]

    def _create_recipe(self) -> Recipe:
        return Recipe.load(self.recipe, self.features)


def _predict_signs(model: Model, threshold: float, tiles: TileSource) -> Any:
    return 2 * (model.compute_novelty(tiles) <= threshold).astype(np.int64) - 1
