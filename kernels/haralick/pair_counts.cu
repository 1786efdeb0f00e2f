// Sum and difference histograms, or directed co-occurrence matrices, written to device memory.
// CPU implementation: backends/numpy/haralick/pair_counts.py.
//
// Each block counts in shared memory and adds its tables to `out` once. A matrix that exceeds
// shared memory is counted directly in `out`; constant images then contend for one cell.
//
// Macros:   those of the headers. REQUIRES_MATRIX selects the output.
// Launch:   `blocks_per_plane` blocks of full warps per plane; shared memory from pair_layout.py.
// Requires: `out` zeroed, unless `blocks_per_plane` is 1 and the tables are in shared memory.
#include "common/common.cuh"
#include "haralick/pair_tables.cuh"
#include "haralick/pair_counting.cuh"

constexpr int OUTPUT_TABLE_SIZE = REQUIRES_MATRIX ? LEVEL_COUNT * LEVEL_COUNT : 2 * BIN_COUNT;

__device__ __forceinline__ int get_table_word_index(int index) {
  if (REQUIRES_MATRIX)
    return MATRIX_OFFSET + index / LEVEL_COUNT * MATRIX_PITCH + index % LEVEL_COUNT;
  return index < BIN_COUNT ? index : DIFFERENCES_OFFSET + index - BIN_COUNT;
}

extern "C" __global__ void __launch_bounds__(512)
    count_pairs(const u8* __restrict__ pixels,
                const u8* __restrict__ valid,  // (planes, rows, columns)
                int row_count, int column_count, int scale, const Offset* __restrict__ offsets,
                int tile_height, int tile_width, int tiles_per_row, int tile_count,
                int blocks_per_plane,
                u32* __restrict__ out) {  // (planes, TABLE_COUNT, OUTPUT_TABLE_SIZE)
  extern __shared__ uint4 shared[];
  const Plane plane =
      Plane{pixels, valid, row_count, column_count, scale}.get_plane(blockIdx.x / blocks_per_plane);
  const BlockPartition partition = get_block_partition(blocks_per_plane);
  out += i64(blockIdx.x / blocks_per_plane) * TABLE_COUNT * OUTPUT_TABLE_SIZE;

  if constexpr (REQUIRES_MATRIX && !HAS_MATRIX) {
    for (int offset_index = 0; offset_index < OFFSET_COUNT; ++offset_index) {
      u32* matrix = out + offset_index / OFFSETS_PER_TABLE * OUTPUT_TABLE_SIZE;
      for_each_pair(plane, offsets[offset_index], partition,
                    [matrix](int a, int b) { atomicAdd(matrix + a * LEVEL_COUNT + b, 1u); });
    }
  } else {
    u32* tables = reinterpret_cast<u32*>(shared);
    const SharedTile tile = {shared + TABLES_PER_PASS * WORDS_PER_TABLE / 4, tile_height,
                             tile_width, tiles_per_row, tile_count};
    for (int pass = 0; pass < PASS_COUNT; ++pass) {
      if (pass) __syncthreads();
      count_pass(plane, offsets, tile, partition, pass, tables);
      u32* target = out + pass * TABLES_PER_PASS * OUTPUT_TABLE_SIZE;
      for (int i = threadIdx.x; i < get_pass_table_count(pass) * OUTPUT_TABLE_SIZE;
           i += blockDim.x) {
        const u32 count = tables[i / OUTPUT_TABLE_SIZE * WORDS_PER_TABLE +
                                 get_table_word_index(i % OUTPUT_TABLE_SIZE)];
        if (blocks_per_plane == 1)
          target[i] = count;
        else if (count)
          atomicAdd(target + i, count);
      }
    }
  }
}
