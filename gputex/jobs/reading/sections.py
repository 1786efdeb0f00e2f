"""Regroup the partitions of a large file for reading.

Partitions are the units that the journal indexes, independently of the file layout. A TIFF is
decoded in complete segments (its tiles or strips), so consecutive partitions are merged into a band
that ends on a segment boundary, and the band is split into sections that the workers decode in
parallel.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import batched, groupby, pairwise

from gputex.io.blocks import Block
from gputex.jobs.reading.tiling import FilePartition, PageGroup, TilingOptions

_MAPPED_PARTITIONS_PER_TASK = 4
_UNALIGNED_SEGMENT_COUNT = 8  # per side; limits the number of segments that are decoded twice
_UNALIGNED_SIDE = 2048  # pixels; replaces that count where segments are large


def regroup_partitions(
    tiling: TilingOptions,
    page_groups: list[PageGroup],
    partitions: Iterable[FilePartition],
    section_bytes: int,
) -> Iterator[FilePartition]:
    """Yield partitions and sections that cover the same tiles as the consecutive `partitions`."""
    if page_groups[0].is_mapped and tiling.tile is None:
        for merged_partitions in batched(partitions, _MAPPED_PARTITIONS_PER_TASK):
            page_indices = range(
                merged_partitions[0].page_indices.start, merged_partitions[-1].page_indices.stop
            )
            yield merged_partitions[0]._replace(
                page_indices=page_indices, merged_count=len(merged_partitions)
            )
        return
    for _, page_partitions in groupby(partitions, lambda partition: partition.page_indices):
        band: list[FilePartition] = []
        for partition in page_partitions:
            page_group = partition.find_page_group(page_groups)
            if not (tiling.tile and page_group.segment_shape) or len(partition.page_indices) > 1:
                yield partition
                continue
            band.append(partition)
            if _is_band_complete(tiling, page_group, band):
                yield from _split_band(tiling, page_group, band, section_bytes)
                band = []


def _is_band_complete(
    tiling: TilingOptions, page_group: PageGroup, band: list[FilePartition]
) -> bool:
    assert tiling.tile and page_group.segment_shape
    first_block, last_block, stride = band[0].block, band[-1].block, tiling.stride or tiling.tile
    (height, width), segment_height = page_group.shape, page_group.segment_shape[0]
    next_top = last_block.bottom - tiling.tile + stride
    return last_block.right + stride > width and (
        first_block.left > 0  # a resumed job may start within a row of tiles
        or last_block.bottom + stride > height
        or next_top % segment_height == 0
        or next_top - first_block.top >= _UNALIGNED_SEGMENT_COUNT * segment_height
    )


def _split_band(
    tiling: TilingOptions, page_group: PageGroup, band: list[FilePartition], section_bytes: int
) -> Iterator[FilePartition]:
    assert tiling.tile and page_group.segment_shape
    tile_size, stride = tiling.tile, tiling.stride or tiling.tile
    first_block, last_block = band[0].block, band[-1].block
    if min(last_block.shape) < tile_size:
        yield from band  # the image is smaller than a tile; TaskReader reports the error
        return
    segment_height, segment_width = page_group.segment_shape
    tile_count = max(1, section_bytes // (max(tile_size, stride) ** 2 * page_group.pixel_bytes))
    column_count = (page_group.shape[1] - tile_size) // stride + 1
    row_count = _align_tile_count(tile_count // column_count, stride, segment_height)
    if segment_width < page_group.shape[1] and row_count * column_count > tile_count:
        column_count = _align_tile_count(tile_count // row_count, stride, segment_width)

    def split_axis(start: int, end: int, tiles_per_section: int) -> list[tuple[int, int]]:
        step = tiles_per_section * stride
        stop = start + ((end - start - tile_size) // stride + 1) * stride
        starts = [start, *range(start - start % step + step, stop, step), stop]
        return [(low, high - stride + tile_size) for low, high in pairwise(starts)]

    blocks = [
        Block(top, left, bottom, right)
        for top, bottom in split_axis(first_block.top, last_block.bottom, row_count)
        for left, right in split_axis(first_block.left, last_block.right, column_count)
    ]
    for index, block in enumerate(blocks, start=1):
        yield band[0]._replace(block=block, merged_count=len(band), is_partial=index < len(blocks))


def _align_tile_count(tile_count: int, stride: int, segment_side: int) -> int:
    """Adjust `tile_count` along one axis so that few segments are decoded by two sections."""
    period = math.lcm(segment_side, stride) // stride
    min_side = min(_UNALIGNED_SEGMENT_COUNT * segment_side, max(_UNALIGNED_SIDE, segment_side))
    unaligned_count = max(tile_count, math.ceil(min_side / stride))
    return (
        max(period, tile_count - tile_count % period)
        if period <= unaligned_count
        else unaligned_count
    )
