"""The scikit-learn classifiers whose input is images."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import gputex
from gputex.classifiers import LookupClassifier, TableClassifier
from gputex.classifiers.estimators import convert_to_estimator
from gputex.families import Family, PairCounts
from gputex.families.quantization_config import ValueRange
from gputex.models.image_classifier import ImageClassifier
from gputex.models.model_file import read_model
from gputex.models.recipe import DEFAULT_MIN_VALID, Recipe
from gputex.models.scaling import ScalingConfig
from gputex.quantization.preprocessing import Preprocessing


class TextureClassifier(ImageClassifier):
    """An image classifier that computes texture features, scales them and classifies them.

    Parameters
    ----------
    features : family or sequence of families, optional
        Feature families, such as :class:`Haralick`. The default is those of `recipe`.
    classifier : estimator or str, optional
        A gputex classifier of feature tables, such as :class:`KernelClassifier`, or its ``kind``
        in a recipe. The default is that of `recipe`.
    recipe : str, path-like or dict, optional
        A built-in name such as ``"fast"``, the path of a TOML recipe, or its parsed content.
        Omitted sections default to those of ``"standard"``.
    augment : "auto", bool or sequence of str, default "auto"
        Whether to also train on perturbed copies of the tiles, or the names of the perturbations.
        "auto" follows `recipe`: "standard" and "fast" augment, unless `features` replaces their
        families.
    reject_threshold : float, optional
        If set, a tile whose :meth:`compute_novelty` exceeds it is unlabeled. 1.0 is the threshold
        fitted on held-out tiles. A model without novelty statistics rejects nothing.
    allow_shift : bool, default False
        Skip the input shift test, which raises :class:`InputError` if the channel order, polarity,
        value scale or resolution of the input differs from training.
    channel_axis : int, optional
        Default channel axis for all methods; see :func:`tile_features`.

    Attributes
    ----------
    classes_ : (class_count,) array
        Sorted class labels.

    Examples
    --------
    >>> import numpy as np
    >>> noise = np.random.default_rng(0).integers(0, 256, (40, 16, 16), np.uint8)
    >>> tiles, y = np.r_[noise[:20], np.sort(noise[20:])], ["rough"] * 20 + ["ramp"] * 20
    >>> TextureClassifier().fit(tiles[::2], y[::2]).score(tiles[1::2], y[1::2])
    1.0
    """

    def __init__(
        self,
        features: Family | Sequence[Family] | None = None,
        classifier: TableClassifier | str | None = None,
        *,
        recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        augment: str | bool | Sequence[str] | None = "auto",
        reject_threshold: float | None = None,
        allow_shift: bool = False,
        channel_axis: int | None = None,
    ) -> None:
        self.features = features
        self.classifier = classifier
        self.recipe = recipe
        self.augment = augment
        self.reject_threshold = reject_threshold
        self.allow_shift = allow_shift
        self.channel_axis = channel_axis

    def set_params(self, **parameters: Any) -> Self:
        """Set parameters, including those of the families and the classifier.

        Parameters
        ----------
        **parameters : dict
            Values by name, such as ``features__levels`` or ``classifier__ridge``. If `classifier`
            is None, the latter applies to the classifier of the recipe.

        Returns
        -------
        self
        """
        super().set_params(**{name: parameters[name] for name in parameters if "__" not in name})
        if any(name.startswith("classifier__") for name in parameters):
            self.classifier = convert_to_estimator(self._create_recipe().classifier)
        return super().set_params(**{name: parameters[name] for name in parameters if "__" in name})

    def _create_recipe(self) -> Recipe:
        return Recipe.load(self.recipe, self.features).replace_components(
            classifier=self.classifier, augment=self.augment
        )


class HistogramClassifier(ImageClassifier):
    """Unser's maximum-likelihood classifier of histograms (eq. 34 to 36).

    A tile is assigned to the class that minimizes the sum of -log P over its pixel pairs. No
    features are computed, so this is the fastest classifier.

    Parameters
    ----------
    levels : int, default 32
        Number of gray levels, 2 to 256.
    distances : sequence of int, default (1,)
        Pixel distances. Each defines four offsets, at 0, 45, 90 and 135 degrees.
    offsets : sequence of (int, int), optional
        Explicit (row, column) offsets. Mutually exclusive with `distances`.
    histograms : {"both", "sum", "difference", "cooccurrence"}, default "both"
        The sum and difference histograms, only one of them, or the directed co-occurrence matrix.
    binning : {"uniform", "quantile", "equalize"}, default "uniform"
        Quantization method; see :class:`Haralick`.
    value_range : (low, high), sequence of (low, high), "auto" or "each", optional
        Range of the uniform bins; see :class:`Haralick`.
    opponents : bool, default False
        Also count pairs in the difference of each two consecutive channels.
    shrink : int, default 1
        Downsampling factor, 1 to 16.
    normalize : int, optional
        If set, first apply :func:`normalize_locally` with this window size.
    channels : sequence of int, optional
        Indices of the channels to use; all by default.
    min_valid : float, default 0.5
        Minimum fraction of valid pixels for a tile to be labeled.
    channel_axis : int, optional
        Default channel axis for all methods; see :func:`tile_features`.

    Attributes
    ----------
    classes_ : (class_count,) array
        Sorted class labels.

    References
    ----------
    Unser (1986), doi:10.1109/TPAMI.1986.4767760.

    Examples
    --------
    >>> import numpy as np
    >>> noise = np.random.default_rng(0).integers(0, 256, (40, 16, 16), np.uint8)
    >>> tiles, y = np.r_[noise[:20], np.sort(noise[20:])], ["rough"] * 20 + ["ramp"] * 20
    >>> HistogramClassifier().fit(tiles[::2], y[::2]).score(tiles[1::2], y[1::2])
    1.0
    """

    def __init__(
        self,
        levels: int = 32,
        distances: Sequence[int] = (1,),
        *,
        offsets: Sequence[tuple[int, int]] | None = None,
        histograms: str = "both",
        binning: str = "uniform",
        value_range: ValueRange = None,
        opponents: bool = False,
        shrink: int = 1,
        normalize: int | None = None,
        channels: Sequence[int] | None = None,
        min_valid: float = DEFAULT_MIN_VALID,
        channel_axis: int | None = None,
    ) -> None:
        self.levels = levels
        self.distances = distances
        self.offsets = offsets
        self.histograms = histograms
        self.binning = binning
        self.value_range = value_range
        self.opponents = opponents
        self.shrink = shrink
        self.normalize = normalize
        self.channels = channels
        self.min_valid = min_valid
        self.channel_axis = channel_axis

    def _create_recipe(self) -> Recipe:
        family = PairCounts(**{name: getattr(self, name) for name in asdict(PairCounts())})
        preprocessing = Preprocessing(self.channels, self.normalize)
        return Recipe(preprocessing, self.min_valid, (family,), ScalingConfig(), LookupClassifier())

    @classmethod
    def _from_recipe(cls, recipe: Recipe) -> Self:
        family: Any = recipe.families[0]
        return cls(
            **asdict(family),
            normalize=recipe.preprocessing.normalize,
            channels=recipe.preprocessing.channels,
            min_valid=recipe.min_valid,
        )


def load_model(path: str | os.PathLike[str]) -> Any:
    """Load a model file. The model runs on either backend.

    Parameters
    ----------
    path : str or path-like
        A file written by :meth:`TextureClassifier.save` or ``gputex train``, or its URL (see
        :doc:`remote`).

    Returns
    -------
    estimator : TextureClassifier, HistogramClassifier or TextureAnomalyDetector
        The fitted estimator.

    Examples
    --------
    >>> import numpy as np
    >>> from tempfile import TemporaryDirectory
    >>> tiles = np.random.default_rng(0).integers(0, 256, (4, 16, 16), np.uint8)
    >>> with TemporaryDirectory() as directory:
    ...     path = os.path.join(directory, "model.npz")
    ...     HistogramClassifier().fit(tiles, list("aabb")).save(path)
    ...     load_model(path).classes_
    array(['a', 'b'], dtype='<U1')
    """
    model, channel_axis = read_model(path)
    estimator_type = getattr(gputex, model.classifier.image_estimator_name)
    estimator = estimator_type._from_recipe(model.recipe)
    if not model.is_one_class:
        model = replace(model, classifier=convert_to_estimator(model.classifier))
    estimator.model_ = model
    estimator.channel_axis = channel_axis
    return estimator
