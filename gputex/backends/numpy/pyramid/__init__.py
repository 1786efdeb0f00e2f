"""Region covariance and structure tensor features."""

from gputex.backends.numpy.pyramid.covariance import compute_covariance_features
from gputex.backends.numpy.pyramid.tensor import compute_tensor_features

__all__ = ["compute_covariance_features", "compute_tensor_features"]
