"""Statistics of the responses to Laws' masks."""

from typing import Protocol

from gputex.backends.base import Array, QuantizedPlanes, Vectors
from gputex.backends.protocols.sliding_window import WindowGrid


class LawsKernels(Protocol):
    def compute_laws_features(
        self, planes: QuantizedPlanes, vectors: Vectors, statistics: tuple[int, ...]
    ) -> Array:
        """Return (planes, masks, len(statistics)) float32 statistics of the mask responses.

        The masks are the outer products of all pairs of `vectors`. `statistics` contains distinct
        indices into (mean, std, skewness, kurtosis, mean_abs).
        """

    def compute_laws_maps(
        self,
        planes: QuantizedPlanes,
        vectors: Vectors,
        statistics: tuple[int, ...],
        windows: WindowGrid,
    ) -> Array:
        """Return (planes, masks * len(statistics), rows, columns) float32 statistics per window.

        Every mask must fit into a window.
        """
