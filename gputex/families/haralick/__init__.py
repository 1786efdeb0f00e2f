"""The Haralick family, its conventions, and the features derived from the kernels' results."""

from gputex.families.haralick.family import Haralick

__all__ = ["Haralick"]
