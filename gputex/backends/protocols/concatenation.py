"""Concatenation of feature tables."""

from collections.abc import Sequence
from typing import Protocol

from gputex.backends.base import Array


class ConcatenationKernels(Protocol):
    def concatenate_columns(self, tables: Sequence[Array]) -> Array:
        """Concatenate 2-D `tables` of any dtype along axis 1, and return float32."""
