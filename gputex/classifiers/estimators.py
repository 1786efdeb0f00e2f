"""The scikit-learn interface of the classifiers. `gputex classify` does not import it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from gputex.backends import is_on_device, load_kernels, to_numpy
from gputex.backends.base import Array
from gputex.backends.protocols.classifiers import NO_SCALING, ClassifierKernels, PredictionFormat
from gputex.classifiers.base import TableClassifier, TableEstimator, check_classes, select_labels
from gputex.classifiers.fisher import BaseFisherClassifier
from gputex.classifiers.gaussian import BaseGaussianClassifier
from gputex.classifiers.kernel import BaseKernelClassifier
from gputex.classifiers.lookup import LookupClassifier
from gputex.classifiers.neighbors import BaseNeighborsClassifier
from gputex.classifiers.row_metadata import RowMetadata
from gputex.errors import InputError
from gputex.execution.chunk_loop import Index, MemoryEstimate, ShapeBucket, Upload, run_chunks
from gputex.execution.context import ExecutionContext, open_execution_context


class SklearnAdapter(BaseEstimator, TableEstimator):
    """Adds scikit-learn's parameter handling and input validation to a TableEstimator."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @contextmanager
    def _open_table(self, X: Any) -> Iterator["_TableSource"]:
        """Validate `X` for prediction, and activate the backend for it."""
        check_is_fitted(self)
        self.check_parameters()
        if not is_on_device(X):
            X = validate_data(self, X, reset=False, ensure_all_finite="allow-nan")
        elif tuple(X.shape[1:]) != (self.n_features_in_,) or not X.shape[0]:
            raise InputError(
                f"X must have shape (row_count, {self.n_features_in_}) with at least one row, "
                f"got {X.shape}."
            )
        with open_execution_context(X if is_on_device(X) else None) as context:
            table = context.backend.wrap_device_array(X) if is_on_device(X) else X
            source = _TableSource(context, table)
            if source.is_on_device and context.backend.xp.isinf(table).any():
                raise InputError("X contains infinity. Use NaN for missing values.")
            yield source

    def _score_rows(
        self, source: "_TableSource", convert_scores: Callable[[Array], Array]
    ) -> Array:
        """Score `source` in chunks, and concatenate the results of `convert_scores`."""
        compute_scores = self.create_scorer(source.context.backend, NO_SCALING)
        return run_chunks(
            source,
            lambda chunk: convert_scores(compute_scores(chunk)),
            MemoryEstimate(bytes_per_item=self.estimate_workspace_bytes()),
        )


class ClassifierEstimator(ClassifierMixin, SklearnAdapter, TableClassifier):
    """Makes a TableClassifier a scikit-learn estimator. List it first among the base classes."""

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the classifier.

        Parameters
        ----------
        X : (row_count, feature_count) array
            Feature table. NaN is imputed with the training mean.
        y : (row_count,) array
            Class labels.

        Returns
        -------
        self
        """
        self._fit_encoded(*self.validate_training_data(X, y))
        return self

    def fit_with_metadata(self, table: np.ndarray, labels: Any, metadata: RowMetadata) -> Self:
        """Fit the classifier as a step of a recipe. Only the kernel classifier uses `metadata`.

        :meta private:
        """
        if metadata.sample_weights is not None and np.ptp(metadata.sample_weights):
            raise InputError(
                f"{type(self).__name__} does not support unequal positive values of sample_weight. "
                "Use the kernel classifier, or pass only weights of 0 and 1."
            )
        return self.fit(table, labels)

    def predict(self, X: Any) -> Any:
        """Predict the most probable class of each row. A tie is resolved to the first class.

        Parameters
        ----------
        X : (row_count, feature_count) array
            Feature table, on the host or on a GPU.

        Returns
        -------
        labels : (row_count,) array
        """
        return self._predict_rows(X, PredictionFormat.INDICES)

    def predict_proba(self, X: Any) -> Any:
        """Predict the class probabilities of each row.

        Parameters
        ----------
        X : (row_count, feature_count) array
            Feature table, on the host or on a GPU.

        Returns
        -------
        probabilities : (row_count, class_count) float64 array
            The columns are in the order of ``classes_``.
        """
        return self._predict_rows(X, PredictionFormat.FLOAT64_PROBABILITIES)

    def validate_training_data(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """Validate `X` and `y`, and set `classes_`. Return the table and the class indices."""
        self.check_parameters()
        X, y = (to_numpy(array) if is_on_device(array) else array for array in (X, y))
        table, y = validate_data(self, X, y, ensure_all_finite="allow-nan")
        check_classification_targets(y)
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        check_classes(self.classes_)
        return table, class_indices

    def _predict_rows(self, X: Any, output_format: PredictionFormat) -> Any:
        with self._open_table(X) as source:
            backend = source.context.backend
            kernels = load_kernels(backend, ClassifierKernels)
            result = self._score_rows(
                source, lambda scores: kernels.compute_predictions(scores, output_format, None)
            )
            if output_format is PredictionFormat.INDICES:
                return select_labels(backend, self.classes_, result)
            return result


class KernelClassifier(ClassifierEstimator, BaseKernelClassifier):
    """Ridge regression with a Gaussian kernel on standardized features, solved on the backend.

    Training processes the table in blocks, so its workspace is independent of the row count.
    Probabilities are calibrated on held-out rows.

    Parameters
    ----------
    landmarks : int, default 2048
        Maximum number of training rows that serve as kernel centers, balanced over the classes.
        More landmarks are slower and, on large training sets, more accurate.
    gamma : float, default 0.5
        The kernel is ``exp(-gamma * mean((x - y) ** 2))``, with the mean over features.
    ridge : float or "auto", default 0.01
        L2 regularization strength. ``"auto"`` selects it on held-out groups, and is 0.01 if
        ``fit`` receives no groups.
    metric : {"learned", "euclidean"}, default "learned"
        ``"learned"`` weights each feature by its class separability, and contracts the directions
        of largest within-class variance.
    priors : {"equal", "observed"}, default "equal"
        Whether all classes have the same total weight, or all rows have the same weight.
    random_state : int, default 0
        Seed for the selection of the landmarks and the held-out rows.

    Attributes
    ----------
    classes_ : (class_count,) array
        Sorted class labels.
    ridge_ : float
        The ridge that ``fit`` used. Model files do not store it.

    Examples
    --------
    >>> KernelClassifier().fit([[0], [1], [4], [5], [8], [9]], list("aabbaa")).predict([[2], [4]])
    array(['a', 'b'], dtype='<U1')
    """

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the classifier.

        Parameters
        ----------
        X : (row_count, feature_count) array
            Feature table. NaN is imputed with the training mean.
        y : (row_count,) array
            Class labels.
        groups : (row_count,) array, optional
            Group IDs. Calibration and ridge selection hold out the rows of a group together.

        Returns
        -------
        self
        """
        table, class_indices = self.validate_training_data(X, y)
        if groups is not None and np.shape(groups) != class_indices.shape:
            raise InputError(
                f"groups must have one entry per row of X ({len(table)}), "
                f"got shape {np.shape(groups)}."
            )
        metadata = RowMetadata(groups=None if groups is None else np.asarray(groups))
        self._fit_encoded(table, class_indices, metadata)
        return self

    def fit_with_metadata(self, table: np.ndarray, labels: Any, metadata: RowMetadata) -> Self:
        """Fit the classifier as a step of a recipe.

        :meta private:
        """
        self._fit_encoded(*self.validate_training_data(table, labels), metadata)
        return self


class GaussianClassifier(ClassifierEstimator, BaseGaussianClassifier):
    """A multivariate normal distribution per class, with a separate mean and covariance.

    Parameters
    ----------
    ridge : float, default 1e-4
        Added to each variance of the standardized features, to regularize a singular covariance.
        With 0, this is Unser's decision rule.
    pooling : float, default 0
        Weight of the pooled covariance in each class covariance, 0 to 1. Increase it if a class
        has few samples relative to the feature count. 1 is linear discriminant analysis.
    priors : sequence of float, optional
        Prior probability of each class, in the order of ``classes_``. Equal by default.

    Attributes
    ----------
    classes_ : (class_count,) array
        Sorted class labels.

    Examples
    --------
    >>> GaussianClassifier().fit([[0], [1], [8], [9]], list("aabb")).predict([[2], [7]])
    array(['a', 'b'], dtype='<U1')
    """

    def leave_one_out(self, X: Any, y: Any) -> np.ndarray:
        """Fit the classifier, and predict each row from a fit to all other rows.

        Removing a row is a rank-one update of each covariance, so nothing is refitted. The scale
        of the ridge and the means that replace NaN are computed from all rows.

        Parameters
        ----------
        X : (row_count, feature_count) array
            Feature table.
        y : (row_count,) array
            Class labels. Each class requires at least two rows.

        Returns
        -------
        labels : (row_count,) array
        """
        return self._predict_leave_one_out(*self.validate_training_data(X, y))


class FisherClassifier(ClassifierEstimator, BaseFisherClassifier):
    """One Fisher discriminant per class pair, thresholded at the midpoint of the class means.

    ``predict`` returns the class with the most votes, and ``predict_proba`` the vote fractions.

    Parameters
    ----------
    ridge : float, default 1e-6
        Added to each variance of the standardized features, so that constant or duplicate features
        do not make the covariance singular.

    Attributes
    ----------
    classes_ : (class_count,) array
        Sorted class labels.

    Examples
    --------
    >>> FisherClassifier().fit([[0], [1], [8], [9]], list("aabb")).predict([[4], [5]])
    array(['a', 'b'], dtype='<U1')
    """


class NeighborsClassifier(ClassifierEstimator, BaseNeighborsClassifier):
    """A majority vote of the nearest training samples, by Euclidean distance.

    Among equidistant samples, the lowest index takes precedence. A tied vote is resolved to the
    tied class with the nearest sample. Features are not scaled; a recipe standardizes them first.
    ``predict_proba`` returns the vote fractions. The full distance matrix is never stored.

    Parameters
    ----------
    n_neighbors : int, default 3
        Number of neighbors, 1 to 1000.

    Attributes
    ----------
    classes_ : (class_count,) array
        Sorted class labels.

    Examples
    --------
    >>> NeighborsClassifier().fit([[0], [1], [2], [9]], list("aabb")).predict([[2], [6]])
    array(['a', 'b'], dtype='<U1')
    """


class LookupEstimator(ClassifierEstimator, LookupClassifier):
    """The estimator with which :class:`gputex.HistogramClassifier` is trained."""


def convert_to_estimator(estimator: TableEstimator) -> SklearnAdapter:
    """Return `estimator` if it is a scikit-learn estimator, otherwise a copy that is one."""
    if isinstance(estimator, SklearnAdapter):
        return estimator
    adapter_type: Any = next(
        subclass
        for subclass in type(estimator).__subclasses__()
        if issubclass(subclass, SklearnAdapter)
    )
    adapter = adapter_type()
    vars(adapter).update(vars(estimator))
    return adapter


class _TableSource:
    """A feature table as a source for the chunk loop."""

    def __init__(self, context: ExecutionContext, table: Array) -> None:
        self.context, self._table = context, table
        self.item_count, self.is_on_device = len(table), not isinstance(table, np.ndarray)

    def list_buckets(self, allow_padding: bool = True) -> list[ShapeBucket]:
        column_count = self._table.shape[1]
        return [
            ShapeBucket(range(self.item_count), column_count, column_count * self._table.itemsize)
        ]

    def load(self, index: Index, upload: Upload) -> Array:
        return upload(self._table[index])
