"""The CUDA implementation of `HaralickKernels`."""

# ruff: noqa: F401 (the imported functions implement the protocol)
from gputex.backends.cuda.haralick.maximal_correlation import compute_maximal_correlation
from gputex.backends.cuda.haralick.pair_counts import count_pairs
from gputex.backends.cuda.haralick.tile_features import compute_haralick_features
from gputex.backends.cuda.haralick.user_features import apply_user_function
from gputex.backends.cuda.haralick.window_costs import compute_cost_maps
from gputex.backends.cuda.haralick.window_features import compute_haralick_maps
