"""The tiles that `--cover-edges` adds, and the pixels that no tile covers.

The edge tiles are one more row and column of the tile grid. A file is partitioned as if it were
large enough to contain them, and a block that exceeds the image is shifted back when it is read.
"""

from itertools import product

from gputex.io.blocks import Block
from gputex.jobs.reading.tiling import TilingOptions


def extend_shape(tiling: TilingOptions, shape: tuple[int, int]) -> tuple[int, int]:
    """Return the shape whose regular grid has as many tiles as `tiling` yields for `shape`."""
    if not (tiling.cover_edges and tiling.tile) or min(shape) < tiling.tile:
        return shape
    stride = tiling.stride or tiling.tile
    row_count, column_count = (side + (tiling.tile - side) % stride for side in shape)
    return row_count, column_count


def split_edge_blocks(tiling: TilingOptions, block: Block, shape: tuple[int, int]) -> list[Block]:
    """Convert `block` of the extended shape to blocks of the image, each with a regular grid."""
    if not (tiling.cover_edges and (tile_size := tiling.tile)):
        return [block]

    def split_axis(start: int, end: int, side: int) -> list[tuple[int, int]]:
        if end <= side:
            return [(start, end)]
        regular_end = end - (tiling.stride or tile_size)
        return [(start, regular_end)] * (regular_end - start >= tile_size) + [
            (side - tile_size, side)
        ]

    return [
        Block(top, left, bottom, right)
        for (top, bottom), (left, right) in product(
            split_axis(block.top, block.bottom, shape[0]),
            split_axis(block.left, block.right, shape[1]),
        )
    ]


def count_covered_pixels(tiling: TilingOptions, shape: tuple[int, ...]) -> int:
    """Return the number of pixels of an image of `shape` that are in at least one tile."""
    assert tiling.tile
    tile_size, stride, pixel_count = tiling.tile, tiling.stride or tiling.tile, 1
    for side in shape[:2]:
        step_count, remainder = divmod(side - tile_size, stride)
        edge_length = min(remainder, tile_size) if tiling.cover_edges else 0
        pixel_count *= tile_size + step_count * min(stride, tile_size) + edge_length
    return pixel_count
