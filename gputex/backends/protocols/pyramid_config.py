"""The channel groups and constants of the pyramid kernels, which pyramid.py defines."""

from typing import NamedTuple

MAX_GROUP_SIZE = 3
MAX_PYRAMID_LEVELS = 6
ENERGY_OFFSET = 1e-4
"""Bounds the derivative of a root at 0, so that float32 rounding errors are not amplified."""

RESPONSES = ("value", "gradient", "laplacian", "anisotropy", "abs_laplacian")
RESPONSE_COUNT = len(RESPONSES)
MEAN_RESPONSE_INDICES = (1, 3)
LAPLACIAN_OFFSET = 0.1
MEAN_OFFSET = 0.1
VARIANCE_OFFSET = 1e-3
CORRELATION_SCALE = 0.99
"""Keeps every eigenvalue of the correlation matrix at 0.01 or more."""

CELL_SIZE = 4
WINDOW_ENERGY_OFFSET = 0.01
HARMONIC_OFFSET = 1e-4
TENSOR_FEATURES = (
    *("coherence_mean", "coherence_std", "coherence_weighted", "log_energy_std"),
    *("harmonic2", "harmonic4", "energy_harmonic2", "energy_harmonic4"),
    *("cos2", "sin2", "cos4", "sin4"),
)
TENSOR_FEATURE_COUNT = len(TENSOR_FEATURES)


class ChannelLayout(NamedTuple):
    """The first `channel_count` of each tile's `planes_per_tile` planes are its channels."""

    channel_count: int
    planes_per_tile: int

    @property
    def group_size(self) -> int:
        return min(self.channel_count, MAX_GROUP_SIZE)

    @property
    def group_starts(self) -> tuple[int, ...]:
        """The first channel of each group. The last group may overlap the previous one."""
        return tuple(
            min(start, self.channel_count - self.group_size)
            for start in range(0, self.channel_count, self.group_size)
        )


def count_covariance_features(group_size: int) -> int:
    """Return the number of region covariance features per group and pyramid level."""
    response_count = RESPONSE_COUNT * group_size
    triangle_size = response_count * (response_count + 1) // 2
    return len(MEAN_RESPONSE_INDICES) * group_size + response_count + triangle_size - 1
