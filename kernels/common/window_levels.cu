// Writes the gray levels of the region that a window grid covers, with INVALID_LEVEL for invalid
// and out-of-bounds pixels.
// CPU implementation: backends/numpy/sliding_window.py.
//
// Macros: INVALID_LEVEL.
// Launch: `blocks_per_row` blocks per row of `out`.
#include "common/common.cuh"

extern "C" __global__ void pad_levels(const u8* __restrict__ pixels,
                                      const u8* __restrict__ valid,  // (planes, rows, columns)
                                      int row_count, int column_count, int scale, int top, int left,
                                      int span_height, int pitch, int blocks_per_row,
                                      unsigned short* __restrict__ out) {
  const u32 output_row = blockIdx.x / blocks_per_row, row = top + output_row % span_height;
  const i64 row_start = (i64(output_row / span_height) * row_count + row) * column_count;
  const BlockPartition partition = get_block_partition(blocks_per_row);
#pragma unroll 4
  for (int i = partition.get_first_index(); i < pitch; i += partition.get_stride()) {
    const u32 column = left + i;
    const bool is_valid =
        row < u32(row_count) && column < u32(column_count) && (!valid || valid[row_start + column]);
    out[i64(output_row) * pitch + i] =
        is_valid ? pixels[row_start + column] * scale >> 8 : INVALID_LEVEL;
  }
}
