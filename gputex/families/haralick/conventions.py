"""The directions and formulas of other libraries and standards, where they differ from gputex."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gputex.backends.base import Array
from gputex.backends.protocols.pair_config import FEATURES
from gputex.families.haralick.derived_features import MCC, DerivedFeature, FeatureContext
from gputex.families.offsets import DEFAULT_DIRECTIONS, DirectionSet

HARALICK_FEATURES = (
    *("asm", "contrast", "correlation", "variance", "homogeneity", "sum_average", "sum_variance"),
    *("sum_entropy", "entropy", "difference_variance", "difference_entropy", "imc1", "imc2"),
)
"""The 13 features of Haralick et al. (1973), in the order of the paper."""
UNSER_FEATURES = (
    *("mean", "variance", "sdh_asm", "covariance", "sdh_entropy"),
    *("contrast", "homogeneity", "cluster_shade", "cluster_prominence"),
)


class Convention(NamedTuple):
    features: tuple[str, ...] = (*FEATURES, "mcc")
    derived_features: Mapping[str, DerivedFeature] = {"mcc": MCC}
    direction_set: DirectionSet = DEFAULT_DIRECTIONS
    excludes_level_0_from_objects: bool = False


def _create_shifted_feature(name: str, shift: float) -> DerivedFeature:
    return DerivedFeature(lambda context: context.features[name] + shift, (name,))


def _compute_probability_variance(context: FeatureContext) -> Array:
    """Return the variance of the probabilities of |a - b|, over bins 0 to the plane's max level.

    This is the `difference_variance` of mahotas.
    """
    planes, xp, zero_bin = context.planes, context.backend.xp, context.pair_config.level_count - 1
    pixels = planes.pixels if planes.valid is None else planes.pixels * planes.valid
    max_level = pixels.reshape(len(pixels), -1).max(axis=1).astype(np.int32) * planes.scale >> 8
    signed_counts, mean_probability = context.counts[:, :, 1], 1 / (max_level[:, None] + 1)
    absolute_counts = signed_counts[..., zero_bin:].astype(np.float64)
    absolute_counts[..., 1:] += signed_counts[..., zero_bin - 1 :: -1]
    squared_probability_sum = (absolute_counts * absolute_counts).sum(axis=-1) / xp.maximum(
        absolute_counts.sum(axis=-1), 1
    ) ** 2
    return xp.maximum((squared_probability_sum - mean_probability) * mean_probability, 0)


_DOWNWARD_OFFSETS = ((0, 1), (1, 1), (1, 0), (1, -1))

CONVENTIONS: dict[str | None, Convention] = {
    None: Convention(),
    "skimage": Convention(
        (
            *("contrast", "dissimilarity", "homogeneity", "energy", "correlation"),
            *("asm", "mean", "variance", "std", "entropy"),
        ),
        {
            "std": DerivedFeature(
                lambda context: context.features["variance"] ** 0.5, ("variance",)
            ),
            "entropy": DerivedFeature(
                lambda context: context.features["entropy"] * math.log(2), ("entropy",)
            ),
        },
        DirectionSet(_DOWNWARD_OFFSETS, (), lambda distance: round(distance / math.sqrt(2))),
    ),
    "mahotas": Convention(
        HARALICK_FEATURES,
        {"difference_variance": DerivedFeature(_compute_probability_variance)},
        DirectionSet(
            _DOWNWARD_OFFSETS,
            (
                *((1, 0, 0), (1, 1, 0), (0, 1, 0), (1, -1, 0), (0, 0, 1), (1, 0, 1), (0, 1, 1)),
                *((1, 1, 1), (1, -1, 1), (1, 0, -1), (0, 1, -1), (1, 1, -1), (1, -1, -1)),
            ),
        ),
        excludes_level_0_from_objects=True,
    ),
    "ibsi": Convention(
        derived_features={
            "mcc": MCC,
            "mean": _create_shifted_feature("mean", 1),
            "sum_average": _create_shifted_feature("sum_average", 2),
            "autocorrelation": DerivedFeature(
                lambda context: (
                    context.features["autocorrelation"] + context.features["sum_average"] + 1
                ),
                ("autocorrelation", "sum_average"),
            ),
        }
    ),
}
