"""The CPU implementation of `LawsKernels`."""

# ruff: noqa: F401 (the imported functions implement the protocol)
from gputex.backends.numpy.laws.tile_features import compute_laws_features
from gputex.backends.numpy.laws.window_features import compute_laws_maps
