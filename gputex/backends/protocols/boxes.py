"""Bounding boxes of labeled objects, and copies of boxes into padded stacks."""

from typing import Protocol

from gputex.backends.base import Array, GatherSource


class BoxKernels(Protocol):
    def gather_boxes(
        self, source: GatherSource, boxes: Array, shape: tuple[int, int, int]
    ) -> tuple[Array, ...]:
        """Copy `boxes` of `source` into a (boxes, channels, *shape) stack; return it and a mask.

        A row of `boxes` is int64: a corner, a size that fits `shape`, and the label to keep.
        """

    def find_boxes(self, labels: Array) -> Array:
        """Return (objects, 8) int64 rows, in any order, for (slices, rows, columns) `labels`.

        A row is a box for `gather_boxes`, then the object's pixel count. Label 0 is omitted.
        """
