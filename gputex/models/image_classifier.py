"""The base class of the scikit-learn classifiers whose input is images."""

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score

from gputex.backends import to_numpy
from gputex.domains.blocks import run_blocks
from gputex.domains.dask_arrays import apply_to_tiles
from gputex.errors import InputError
from gputex.inputs.chunked_arrays import LazyTiles
from gputex.inputs.validation import open_image
from gputex.models.estimator_base import RecipeEstimator
from gputex.models.fitting import fit_model
from gputex.models.model import validate_reject_threshold
from gputex.models.scene_samples import DEFAULT_SAMPLES, DEFAULT_WINDOW, fit_samples, sample_scene
from gputex.models.segmentation import Segmenter
from gputex.models.targets import validate_groups, validate_labels, validate_sample_weight


class ImageClassifier(ClassifierMixin, RecipeEstimator):
    """Base class of the classifiers whose input is tiles, as for :func:`tile_features`."""

    reject_threshold: float | None = None

    @property
    def classes_(self) -> np.ndarray:
        """The sorted class labels."""
        return self.model_.classifier.classes_

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        groups: Any = None,
        sample_weight: Any = None,
        mask: Any = None,
        channel_axis: int | None = None,
    ) -> Self:
        """Fit the value ranges and the classifier. Tiles with too few valid pixels are excluded.

        Parameters
        ----------
        X : array or list of arrays
            Tiles, in any form that :func:`tile_features` accepts.
        y : (tile_count,) array of str or int
            Class labels. If `X` is a :class:`TileDataset`, its labels and groups are the default.
        groups : (tile_count,) array, optional
            The slide or scene of each tile. The ridge, the confidence and the novelty threshold
            are then fitted on held-out groups.
        sample_weight : (tile_count,) array, optional
            Nonnegative weight of each tile. A tile of weight 0 is excluded.
        mask : array, optional
            True where a pixel is valid; see :func:`tile_features`.
        channel_axis : int, optional
            Channel axis of the input. It overrides the constructor parameter.

        Returns
        -------
        self
        """
        self._get_reject_threshold()
        if y is None and isinstance(X, LazyTiles):
            y, dataset_groups = X.get_training_labels()
            groups = dataset_groups if groups is None else groups
        with self._open_tiles(X, mask, channel_axis) as tiles:
            self.model_ = fit_model(
                self._create_recipe(),
                tiles,
                validate_labels(y, tiles.item_count),
                validate_groups(groups, tiles.item_count),
                validate_sample_weight(sample_weight, tiles.item_count),
            )
        return self

    def fit_scene(
        self,
        image: Any,
        labels: Any,
        window: int = DEFAULT_WINDOW,
        *,
        samples: int = DEFAULT_SAMPLES,
        unlabelled: int | None = None,
        mask: Any = None,
        channel_axis: int | None = None,
    ) -> Self:
        """Fit to windows centered on a sample of an image's labeled pixels, for :meth:`segment`.

        Parameters
        ----------
        image : array
            One image of any size.
        labels : (H, W) array of int
            Class of each pixel. Negative, NaN and masked pixels are unlabeled. If there are no such
            pixels, 0 is unlabeled.
        window : int, default 25
            Side length of the training windows, in pixels.
        samples : int, default 2000
            Maximum number of windows per class.
        unlabelled : int, optional
            The value of unlabeled pixels. It overrides the rule for 0; pass -1 to make 0 a class.
        mask : array, optional
            True where a pixel is valid; see :func:`tile_features`.
        channel_axis : int, optional
            Channel axis of the input. It overrides the constructor parameter.

        Returns
        -------
        self
        """
        with (
            self._open_image(image, mask, channel_axis) as scene,
            open_image(labels) as label_source,
        ):
            shape = scene.pixels.shape[2:]
            if label_source.pixels.shape[2:] != shape:
                raise InputError(
                    f"labels must have the same shape as image, {shape}, "
                    f"got {label_source.pixels.shape[2:]}."
                )
            scene_samples = sample_scene(
                shape, scene.read, label_source.read, window, samples, unlabelled
            )
        self.model_ = fit_samples(self._create_recipe(), scene_samples)
        return self

    def predict(self, X: Any, *, mask: Any = None, channel_axis: int | None = None) -> Any:
        """Predict the class of each tile.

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
        labels : (tile_count,) array
            A tile with too few valid pixels is unlabeled: ``""``, or -1 for numeric classes. So is
            a tile whose novelty exceeds `reject_threshold`, if that is set.
        """
        with self._open_validated_tiles(X, mask, channel_axis) as tiles:
            predict = partial(self.model_.predict, reject_threshold=self._get_reject_threshold())
            return apply_to_tiles(predict, tiles, self.model_.label_spec)

    def predict_proba(self, X: Any, *, mask: Any = None, channel_axis: int | None = None) -> Any:
        """Predict the class probabilities of each tile.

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
        probabilities : (tile_count, class_count) float32 array
            The columns are in the order of ``classes_``. The row of a tile with too few valid
            pixels is NaN. `reject_threshold` has no effect.
        """
        with self._open_validated_tiles(X, mask, channel_axis) as tiles:
            return apply_to_tiles(self.model_.predict_proba, tiles, self.model_.probability_spec)

    def segment(
        self,
        image: Any,
        window: int | None = None,
        step: int | None = None,
        *,
        mask: Any = None,
        channel_axis: int | None = None,
    ) -> Any:
        """Label each pixel of `image` with the class of the window centered on it.

        Parameters
        ----------
        image : array
            One image of any size.
        window : int, optional
            Side length of the window, in pixels. The default is the size of the training tiles.
        step : int, optional
            Classify one window per `step` x `step` pixels. The default is 1 for a histogram model
            that supports sliding windows, and a quarter of `window` otherwise.
        mask : array, optional
            True where a pixel is valid; see :func:`tile_features`.
        channel_axis : int, optional
            Channel axis of the input. It overrides the constructor parameter.

        Returns
        -------
        labels : (H, W) array
        """
        with self._open_validated_scene(image, mask, channel_axis) as scene:
            segmenter = Segmenter(
                self.model_, scene.pixels.shape[2:], window, step, self._get_reject_threshold()
            )
            return self.model_.get_labels(scene.context.backend, run_blocks(segmenter, scene)[0])

    def _get_reject_threshold(self) -> float | None:
        if self.reject_threshold is None:
            return None
        return validate_reject_threshold("reject_threshold", self.reject_threshold)

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        mask: Any = None,
        channel_axis: int | None = None,
    ) -> float:
        """Compute the accuracy on `X`. An unlabeled tile counts as an error.

        Parameters
        ----------
        X : array or list of arrays
            Tiles, in any form that :func:`tile_features` accepts.
        y : (tile_count,) array
            True class labels.
        sample_weight : (tile_count,) array, optional
            Weight of each tile.
        mask : array, optional
            True where a pixel is valid; see :func:`tile_features`.
        channel_axis : int, optional
            Channel axis of the input. It overrides the constructor parameter.

        Returns
        -------
        accuracy : float
        """
        predicted_labels = to_numpy(self.predict(X, mask=mask, channel_axis=channel_axis))
        return accuracy_score(to_numpy(y), predicted_labels, sample_weight=sample_weight)
