// Counts the orientations of a small tile's edge pixels, from its raw pixels, in shared memory.
// CPU implementation: backends/numpy/edges/maps.py.
//
// Launch:   one block of 256 threads per tile.
// Requires: at most 64 rows and columns; `out` zeroed.
#include "common/common.cuh"
#include "edges/edge_maps.cuh"

extern "C" __global__ void __launch_bounds__(256)
    count_small_tile_orientations(const u8* __restrict__ pixels,  // (tiles, rows, columns)
                                  int row_count, int column_count,
                                  u32* __restrict__ out) {  // (tiles, 4)
  __shared__ uint4 shared[KEY_TABLE_SIZE / 4];
  __shared__ u8 levels[64 * 64];
  u32* table = reinterpret_cast<u32*>(shared);
  const Tile tile = {row_count, column_count, {0, 1}};
  pixels += i64(blockIdx.x) * tile.get_area();
  build_key_histogram(tile, pixels, table);
  equalize_tile(tile, pixels, table, levels);
  __syncthreads();
  count_tile_orientations(tile, levels, out + 4 * i64(blockIdx.x));
}
