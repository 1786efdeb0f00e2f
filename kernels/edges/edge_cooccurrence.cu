// Counts the pixels that two dilated segments cover, for tiles of any size.
// CPU implementation: backends/numpy/edges/cooccurrence.py.
//
// A structuring element is symmetric, so the segments that cover a pixel are those within the
// element centered on it. Each row of the element is a contiguous range of the edge pixel list.
//
// Macros:   ORIENTATION_COUNT, 8 or 4.
// Launch:   `blocks_per_tile` blocks per tile and generation.
// Requires: `out` zeroed.
#include "common/common.cuh"
#include "edges/edge_elements.cuh"
#include "edges/edge_pixels.cuh"

extern "C" __global__ void count_cooccurrences(
    const u64* __restrict__ edges, const int* __restrict__ cumulative_counts,
    const int* __restrict__ segment_indices, int row_count, int column_count, int blocks_per_tile,
    const ColumnInterval* __restrict__ elements,  // (generations, orientations, 2 * radius + 1)
    int generation_count, int radius,
    int* out) {  // (tiles, generations, orientation pairs)
  const BlockPartition partition = get_block_partition(blocks_per_tile);
  const i64 matrix_index = blockIdx.x / blocks_per_tile, tile = matrix_index / generation_count;
  const int generation_index = matrix_index % generation_count;
  const int width = (column_count + 63) / 64 * 64;

  // Returns the number of segments of orientation k that cover a pixel, up to 2.
  const auto count_covering_segments = [&](int k, int row, int column) {
    const ColumnInterval* element = get_element(elements, generation_index, k, radius);
    int first_segment = -1;
    for (int dy = max(-radius, -row); dy <= min(radius, row_count - 1 - row); ++dy) {
      const int first = max(column + element[dy].first, 0),
                last = min(column + element[dy].last, column_count - 1);
      if (first > last) continue;
      const i64 row_start = ((tile * ORIENTATION_COUNT + k) * row_count + row + dy) * width;
      const int end = count_preceding_pixels(edges, cumulative_counts, row_start + last) +
                      is_edge_pixel(edges, row_start + last);
      for (int pixel = count_preceding_pixels(edges, cumulative_counts, row_start + first);
           pixel < end; ++pixel) {
        if (first_segment >= 0 && segment_indices[pixel] != first_segment) return 2;
        first_segment = segment_indices[pixel];
      }
    }
    return int(first_segment >= 0);
  };

  int counts[PAIR_COUNT] = {};
  for (GridCursor cursor(partition.get_first_index(), partition.get_stride(), column_count);
       cursor.row < row_count; cursor.advance()) {
    u32 covered_once = 0, covered_twice = 0;  // one bit per orientation
#pragma unroll 1
    for (int k = 0; k < ORIENTATION_COUNT; ++k) {
      const int segment_count = count_covering_segments(k, cursor.row, cursor.column);
      covered_once |= u32(segment_count > 0) << k, covered_twice |= u32(segment_count > 1) << k;
    }
#pragma unroll
    for (int k = 0; k < ORIENTATION_COUNT; ++k)
#pragma unroll
      for (int j = k; j < ORIENTATION_COUNT; ++j)
        counts[get_pair_index(k, j)] +=
            (j == k ? covered_twice : covered_once) >> j & covered_once >> k & 1;
  }
#pragma unroll
  for (int pair = 0; pair < PAIR_COUNT; ++pair) {
    const int count = reduce_sum<WARP>(counts[pair]);
    if (threadIdx.x % WARP == 0 && count) atomicAdd(out + matrix_index * PAIR_COUNT + pair, count);
  }
}
