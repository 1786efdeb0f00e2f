"""A rectangular region of an image."""

from typing import NamedTuple


class Block(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> "Block":
        return cls(0, 0, *shape[:2])

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    def get_slices(self, origin: "Block | None" = None) -> tuple[slice, slice]:
        """Return the row and column slices, relative to `origin` if it is passed."""
        top, left = (origin.top, origin.left) if origin else (0, 0)
        return slice(self.top - top, self.bottom - top), slice(self.left - left, self.right - left)

    def split(self, row_count: int, column_count: int) -> list["Block"]:
        """Split into blocks of at most `row_count` x `column_count` pixels, in row-major order."""
        return [
            Block(
                top, left, min(top + row_count, self.bottom), min(left + column_count, self.right)
            )
            for top in range(self.top, self.bottom, row_count)
            for left in range(self.left, self.right, column_count)
        ]

    def scale(self, factors: tuple[float, float]) -> "Block":
        """Multiply the rows and the columns by `factors`, and round them."""
        return Block(
            *(round(edge * factor) for edge, factor in zip(self, factors * 2, strict=True))
        )

    def intersect(self, other: "Block") -> "Block":
        top, left = max(self.top, other.top), max(self.left, other.left)
        return Block(top, left, min(self.bottom, other.bottom), min(self.right, other.right))
