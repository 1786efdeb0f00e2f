"""The estimator of a one-class model, in which the novelty alone determines the label."""

from typing import Any

import numpy as np

from gputex.backends.base import Backend
from gputex.backends.protocols.classifiers import FeatureScaling, TableFunction
from gputex.classifiers.base import ArrayReader, TableEstimator

NORMAL_LABEL, ANOMALY_LABEL = "normal", "anomaly"


class OneClassEstimator(TableEstimator):
    """Assigns every row to the class "normal". It has no fitted arrays."""

    image_estimator_name = "TextureAnomalyDetector"
    classes_ = np.array([NORMAL_LABEL, ANOMALY_LABEL])[:1]  # the dtype can represent both labels

    def check_parameters(self) -> None:
        pass

    def create_scorer(self, backend: Backend, scaling: FeatureScaling) -> TableFunction:
        return lambda table: backend.xp.zeros((len(table), 1), np.float64)

    def estimate_workspace_bytes(self) -> int:
        return np.dtype(np.float64).itemsize

    def serialize_arrays(self) -> dict[str, Any]:
        return {}

    def deserialize_arrays(self, read_array: ArrayReader) -> None:
        pass
