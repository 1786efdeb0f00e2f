// The stages from pixels to edge planes, one launch each, for tiles of any size.
// CPU implementation: backends/numpy/edges/maps.py and thinning.py.
//
// Launch:   `blocks_per_tile` blocks of 256 threads per tile, with at most 32,768 pixels per block;
//           for fill_gaps, one thread per word.
// Requires: histograms, counts, maps and thinned planes zeroed.
#include "common/common.cuh"
#include "edges/edge_maps.cuh"
#include "edges/edge_thinning.cuh"

// Returns a pointer to this block's tile in `stack`, which has `tile_size` elements per tile.
template <typename T>
__device__ __forceinline__ T* get_tile_data(T* stack, const Tile& tile, i64 tile_size) {
  return stack + blockIdx.x / tile.partition.count * tile_size;
}

extern "C" __global__ void count_smoothed_values(int row_count, int column_count,
                                                 int blocks_per_tile, const u8* __restrict__ pixels,
                                                 u32* __restrict__ histograms) {
  __shared__ uint4 shared[KEY_TABLE_SIZE / 4];
  u32* table = reinterpret_cast<u32*>(shared);
  const Tile tile = {row_count, column_count, get_block_partition(blocks_per_tile)};
  build_key_histogram(tile, get_tile_data(pixels, tile, tile.get_area()), table);
  for (int key = threadIdx.x; key < EDGE_KEY_COUNT; key += blockDim.x)
    if (const u32 count = table[get_key_slot(key)])
      atomicAdd(get_tile_data(histograms, tile, EDGE_KEY_COUNT) + key, count);
}

extern "C" __global__ void equalize_histogram(int row_count, int column_count, int blocks_per_tile,
                                              const u8* __restrict__ pixels,
                                              const u32* __restrict__ histograms,
                                              u8* __restrict__ levels) {
  __shared__ u32 table[KEY_TABLE_SIZE];
  const Tile tile = {row_count, column_count, get_block_partition(blocks_per_tile)};
  for (int key = threadIdx.x; key < EDGE_KEY_COUNT; key += blockDim.x)
    table[get_key_slot(key)] = get_tile_data(histograms, tile, EDGE_KEY_COUNT)[key];
  __syncthreads();
  equalize_tile(tile, get_tile_data(pixels, tile, tile.get_area()), table,
                get_tile_data(levels, tile, tile.get_area()));
}

extern "C" __global__ void compute_gradients(int row_count, int column_count, int blocks_per_tile,
                                             const u8* __restrict__ levels, u16* __restrict__ out) {
  const Tile tile = {row_count, column_count, get_block_partition(blocks_per_tile)};
  out = get_tile_data(out, tile, tile.get_area());
  for_each_gradient(tile, get_tile_data(levels, tile, tile.get_area()),
                    [out](int index, int gradient) { out[index] = gradient; });
}

extern "C" __global__ void count_orientations(int row_count, int column_count, int blocks_per_tile,
                                              const u8* __restrict__ levels,
                                              u32* __restrict__ counts) {
  const Tile tile = {row_count, column_count, get_block_partition(blocks_per_tile)};
  count_tile_orientations(tile, get_tile_data(levels, tile, tile.get_area()),
                          get_tile_data(counts, tile, 4));
}

extern "C" __global__ void smooth_gradients(int row_count, int column_count, int blocks_per_tile,
                                            const u16* __restrict__ gradients, int mask_width,
                                            u8* __restrict__ maps) {
  const Tile tile = {row_count, column_count, get_block_partition(blocks_per_tile)};
  gradients = get_tile_data(gradients, tile, tile.get_area());
  maps = get_tile_data(maps, tile, 8LL * tile.get_map_size());
  if (mask_width == 3)
    smooth_tile_gradients<3>(tile, gradients, maps);
  else
    smooth_tile_gradients<1>(tile, gradients, maps);
}

extern "C" __global__ void apply_5x2_templates(int row_count, int column_count, int blocks_per_tile,
                                               const u8* __restrict__ levels,
                                               u16* __restrict__ maps) {
  const Tile tile = {row_count, column_count, get_block_partition(blocks_per_tile)};
  apply_tile_templates(tile, get_tile_data(levels, tile, tile.get_area()),
                       get_tile_data(maps, tile, 4LL * tile.get_map_size()));
}

extern "C" __global__ void thin_edges(int row_count, int column_count, int blocks_per_tile,
                                      const u8* __restrict__ maps, int orientation_count,
                                      int scan_line_count, u64* __restrict__ edges) {
  const Tile tile = {row_count, column_count, get_block_partition(blocks_per_tile)};
  // Eight maps of bytes, or four of 16 bits.
  maps = get_tile_data(maps, tile, 8LL * tile.get_map_size());
  edges = get_tile_data(edges, tile, orientation_count * row_count * tile.get_words_per_row());
  if (orientation_count == 8)
    thin_tile_edges<8>(tile, maps, scan_line_count > 1, edges);
  else
    thin_tile_edges<4>(tile, reinterpret_cast<const u16*>(maps), scan_line_count > 1, edges);
}

extern "C" __global__ void fill_gaps(i64 word_count, int pass, int row_count, int words_per_row,
                                     const u64* edges, u64* first_buffer, u64* second_buffer) {
  const i64 index = get_global_thread_index();
  if (index < word_count)
    run_gap_filling_pass(pass,
                         {index, int(index / words_per_row % row_count), int(index % words_per_row),
                          row_count, words_per_row},
                         edges, first_buffer, second_buffer);
}
