"""The CPU implementation of `HaralickKernels`."""

# ruff: noqa: F401 (the imported functions implement the protocol)
from gputex.backends.numpy.haralick.maximal_correlation import compute_maximal_correlation
from gputex.backends.numpy.haralick.pair_counts import count_pairs
from gputex.backends.numpy.haralick.tile_features import (
    compute_haralick_features,
)
from gputex.backends.numpy.haralick.user_features import apply_user_function
from gputex.backends.numpy.haralick.window_costs import compute_cost_maps
from gputex.backends.numpy.haralick.window_features import (
    compute_haralick_maps,
)
