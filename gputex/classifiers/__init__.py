"""Classifiers of feature tables. They predict on the backend."""

from gputex.classifiers.base import TableClassifier as TableClassifier
from gputex.classifiers.base import TableEstimator
from gputex.classifiers.fisher import BaseFisherClassifier
from gputex.classifiers.gaussian import BaseGaussianClassifier
from gputex.classifiers.kernel import BaseKernelClassifier
from gputex.classifiers.lookup import LookupClassifier
from gputex.classifiers.neighbors import BaseNeighborsClassifier

CLASSIFIERS: dict[str, type[TableEstimator]] = {
    "kernel": BaseKernelClassifier,
    "gaussian": BaseGaussianClassifier,
    "fisher": BaseFisherClassifier,
    "neighbors": BaseNeighborsClassifier,
    "histogram": LookupClassifier,
}
"""Classifier classes by their `kind` in a recipe. `estimators.py` has scikit-learn subclasses."""
