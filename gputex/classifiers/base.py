"""Base classes of the estimators of feature tables."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, Self, cast

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Array, Backend
from gputex.backends.protocols.classifiers import (
    ClassifierKernels,
    FeatureScaling,
    TableFunction,
)
from gputex.errors import InputError
from gputex.families import Family

type ArrayReader = Callable[[str, tuple[int, ...]], Any]
"""Returns the stored array for a key, after checking that it is finite and has the given shape."""

ANY_LENGTH = -1
"""In the shape passed to an ArrayReader, matches any nonzero length."""


class TableEstimator(ABC):
    """An estimator's parameters, fitted arrays and scoring, without scikit-learn.

    Importing scikit-learn or SciPy would dominate the start-up time of prediction, so subclasses
    import them only inside training functions. `estimators.py` adds the scikit-learn interface.

    The keys in the `serialize_*` and `deserialize_*` methods are part of the model file format.
    They must not change when an attribute is renamed.
    """

    image_estimator_name: ClassVar[str]
    """The public class that :func:`gputex.load_model` returns for a model with this estimator."""
    is_size_invariant: ClassVar[bool] = False
    """Whether the scores of a texture are independent of the tile size."""
    accepts_scaling: ClassVar[bool] = True
    """If False, the recipe's [scale] section is ignored."""

    n_features_in_: int

    @abstractmethod
    def check_parameters(self) -> None: ...

    @abstractmethod
    def create_scorer(self, backend: Backend, scaling: FeatureScaling) -> TableFunction:
        """Return a function from unscaled rows to float64 scores."""

    @abstractmethod
    def estimate_workspace_bytes(self) -> int:
        """Return the workspace size for scoring one row."""

    @abstractmethod
    def serialize_arrays(self) -> dict[str, Any]:
        """Return the fitted arrays by stored key."""

    @abstractmethod
    def deserialize_arrays(self, read_array: ArrayReader) -> None:
        """Set the fitted arrays. `n_features_in_` and the targets are already set."""

    def serialize_targets(self) -> dict[str, Any]:
        """Return the top-level model file entries that describe `y`; none if unsupervised."""
        return {}

    def deserialize_targets(self, entries: Mapping[str, Any]) -> None:  # noqa: B027 (optional)
        """Set the attributes that `serialize_targets` stored."""

    def get_parameters(self) -> dict[str, Any]:
        """Return the constructor arguments, sorted by name."""
        parameter_names = sorted(inspect.signature(type(self)).parameters)
        return {name: getattr(self, name) for name in parameter_names}

    def serialize_parameters(self) -> dict[str, Any]:
        """Return the parameters by recipe key. Override if the constructor is not public API."""
        return self.get_parameters()

    @classmethod
    def deserialize_parameters(cls, section: Mapping[str, Any]) -> Self:
        """Return an unfitted estimator. `section` has every key of `serialize_parameters`."""
        return cls(**section)

    def adapt_to_families(self, families: Sequence[Family]) -> "TableEstimator":
        """Return the unfitted estimator for `families`. Raise InputError if it is incompatible."""
        return self


class TableClassifier(TableEstimator):
    """An estimator whose scores are class log-probabilities, up to a constant for each row."""

    image_estimator_name = "TextureClassifier"

    classes_: np.ndarray

    @abstractmethod
    def _fit_encoded(self, table: np.ndarray, class_indices: np.ndarray) -> None:
        """Set the fitted arrays. `class_indices` contains each row's index into `classes_`."""

    def serialize_targets(self) -> dict[str, Any]:
        classes = self.classes_
        return {"classes": np.array(classes.tolist()) if classes.dtype == object else classes}

    def deserialize_targets(self, entries: Mapping[str, Any]) -> None:
        self.classes_ = entries["classes"].ravel()
        check_classes(self.classes_)

    def get_pair_costs(self) -> np.ndarray | None:
        """Return the cost matrix if the scores are sums of a cost per pixel pair, otherwise None.

        It is int32, with one row per class and a last row of ones that counts the pairs.
        """
        return None


SetPredictor = Callable[[np.ndarray], Array]
"""Maps (set_count, set_size) column indices to (set_count, query_count) predicted class indices."""


def check_classes(classes: Any) -> None:
    if len(classes) < 2:
        description = f"only one class, {str(classes[0])!r}" if len(classes) else "no class"
        raise InputError(
            f"The training set contains {description}. Pass samples of at least two classes."
        )


def select_labels(backend: Backend, labels: np.ndarray, class_indices: Array) -> Any:
    """Return ``labels[class_indices]``, on the device for device indices and numeric labels."""
    if isinstance(class_indices, np.ndarray):
        return labels[class_indices]
    if labels.dtype.kind in "biuf":
        return _upload_labels(cast(Hashable, backend), labels.tobytes(), labels.dtype)[
            class_indices
        ]
    return labels[backend.to_host(class_indices)]


@lru_cache(maxsize=64)
def _upload_labels(backend: Backend, label_bytes: bytes, dtype: np.dtype) -> Array:
    kernels = load_kernels(backend, ClassifierKernels)
    return kernels.upload_parameters(np.frombuffer(label_bytes, dtype))[0]
