"""Folds a kernel classifier's metric into its landmarks, and selects float32 or float64."""

import numpy as np

from gputex.backends.protocols.classifiers import DIRECTION_COUNT, InputTransform, RbfParameters

MAX_FLOAT32_ERROR = 5e-5
"""The largest estimated error of a probability for which float32 products are allowed."""
_FLOAT32_ROUNDOFF = 2.0**-24
# The estimates are not bounds. With these factors they exceed the largest error measured on EuroSAT
# with 8 to 415 features, 20 to 3,000 rows, gamma from 0.001 to 8 and ridge from 1e-8 to 0.01.
_PRODUCT_ERROR_FACTOR = 0.35 * _FLOAT32_ROUNDOFF
_NORM_ERROR_FACTOR = 1.5 * _FLOAT32_ROUNDOFF
_SUBSPACE_ITERATION_COUNT = 5


def create_rbf_parameters(
    center: np.ndarray,
    gains: np.ndarray,
    axes: np.ndarray,
    landmarks: np.ndarray,
    weights: np.ndarray,
    intercepts: np.ndarray,
) -> RbfParameters:
    """Convert the fitted arrays of a kernel classifier to the form that the backends evaluate.

    With ``P = I - axes @ axes.T``, the kernel of a row x and a landmark l is exp(-|x P - l|^2).
    Its exponent is ``x . (2 l P) - |l|^2 - |x|^2 + |x B|^2``, where ``B B' = I - P P``.

    The leading principal components of the landmarks form a separate term. The remaining products
    are smaller, which reduces their float32 rounding error by a factor of about three.
    """
    axes, landmarks, weights, intercepts = (
        np.asarray(array, np.float64) for array in (axes, landmarks, weights, intercepts)
    )
    directions = _find_principal_directions(landmarks)
    coordinates, axis_products = landmarks @ directions, landmarks @ axes
    residuals = landmarks - coordinates @ directions.T
    error = _estimate_product_error(residuals, weights)
    error += _estimate_norm_error(axis_products, axes, intercepts)
    residuals -= (axis_products - coordinates @ (directions.T @ axes)) @ axes.T
    return RbfParameters(
        InputTransform(center, gains, np.zeros(len(center))),
        landmarks=2 * residuals,
        directions=directions - axes @ (axes.T @ directions),
        coordinates=2 * coordinates.T,
        offsets=-np.vecdot(landmarks, landmarks),
        axes=axes @ np.linalg.cholesky(2 * np.eye(axes.shape[1]) - axes.T @ axes),
        weights=weights,
        intercepts=intercepts,
        allows_float32=bool(error <= MAX_FLOAT32_ERROR),
    )


def _find_principal_directions(landmarks: np.ndarray) -> np.ndarray:
    """Approximate the leading right singular vectors. Missing directions are zero columns."""
    directions = landmarks[:DIRECTION_COUNT].T
    for _ in range(_SUBSPACE_ITERATION_COUNT):
        directions = np.linalg.qr(landmarks.T @ (landmarks @ directions)).Q
    return np.pad(directions, [(0, 0), (0, DIRECTION_COUNT - directions.shape[1])])


def _estimate_product_error(residuals: np.ndarray, weights: np.ndarray) -> float:
    """Estimate the largest probability error that float32 products with `residuals` cause.

    For a residual of norm r, a row at distance d has a product of at most 2 r (r + d) and a kernel
    value of exp(-d^2), so their product is below 2 r (r + 0.43) for every row. Rounding errors are
    independent between landmarks and add in quadrature.
    """
    norms = np.sqrt(np.vecdot(residuals, residuals))
    magnitudes = 2 * norms * (norms + 0.43)
    score_error = float(np.linalg.norm(weights * magnitudes[:, None], axis=0).max())
    # The two-level summation of the CUDA kernel takes effect above about 100 features.
    summation_factor = np.clip((100 / residuals.shape[1]) ** 0.5, 0.5, 1)
    return _PRODUCT_ERROR_FACTOR * summation_factor * score_error


def _estimate_norm_error(
    axis_products: np.ndarray, axes: np.ndarray, intercepts: np.ndarray
) -> float:
    """Estimate the largest probability error that float32 rounding of ``|x B|^2`` causes.

    That error scales all kernel values of a row equally, so the weights do not amplify it. Rows
    farther than about 1 from every landmark have negligible kernel values.
    """
    contractions = np.maximum(1 - np.vecdot(axes.T, axes.T), _FLOAT32_ROUNDOFF)
    squared_norms = axis_products**2 @ ((1 + contractions) / contractions**2)
    max_norm = np.sqrt(squared_norms.max()) + 1 / contractions.min(initial=1)
    sensitivity = (np.log(len(intercepts)) + np.ptp(intercepts)) / 2
    return _NORM_ERROR_FACTOR * float(max_norm**2 * sensitivity)
