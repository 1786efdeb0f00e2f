// Detects the edges of a tile of at most 64 x 64 pixels in shared memory, with 256 threads.
// CPU implementation: find_edges in backends/protocols/edges.py.
//
// Macros: those of edge_bitsets.cuh; ORIENTATION_COUNT, 8 or 4; MASK_WIDTH; SCAN_LINE_COUNT.
#include "common/common.cuh"
#include "edges/edge_maps.cuh"
#include "edges/edge_thinning.cuh"
#include "edges/edge_bitsets.cuh"

constexpr int MAP_BYTES =
    8 * (MAX_BITSET_SIDE + 2 * BORDER_WIDTH) * (MAX_BITSET_SIDE + 2 * BORDER_WIDTH);
constexpr int EDGE_WORD_COUNT = 8 * MAX_BITSET_SIDE;

// Stages with disjoint lifetimes alias the same memory.
struct alignas(16) Workspace {
  union {
    struct {
      u32 key_table[KEY_TABLE_SIZE];
      u8 levels[MAX_BITSET_SIDE * MAX_BITSET_SIDE];
    } equalization;
    u8 maps[MAP_BYTES];
    GenerationCache cache[8];
    u64 gap_buffers[2 * EDGE_WORD_COUNT];
  };
  union {
    u16 gradients[MAX_BITSET_SIDE * MAX_BITSET_SIDE];
    u8 alternate_levels[MAX_BITSET_SIDE * MAX_BITSET_SIDE];  // read while the maps are written
    u64 edges[EDGE_WORD_COUNT];
  };
};

// Writes row r of plane k to workspace.gap_buffers[k * tile.row_count + r].
__device__ __forceinline__ void find_edges(const Tile& tile, const u8* pixels,
                                           Workspace& workspace) {
  u8* levels = ORIENTATION_COUNT == 8 ? workspace.equalization.levels : workspace.alternate_levels;
  build_key_histogram(tile, pixels, workspace.equalization.key_table);
  equalize_tile(tile, pixels, workspace.equalization.key_table, levels);
  __syncthreads();
  if (ORIENTATION_COUNT == 8)
    for_each_gradient(tile, levels,
                      [&](int index, int gradient) { workspace.gradients[index] = gradient; });
  __syncthreads();
  clear_words(reinterpret_cast<u32*>(workspace.maps), (2 * tile.get_map_size() + 3) / 4 * 4);
  __syncthreads();
  if (ORIENTATION_COUNT == 8)
    smooth_tile_gradients<MASK_WIDTH>(tile, workspace.gradients, workspace.maps);
  else
    apply_tile_templates(tile, levels, reinterpret_cast<u16*>(workspace.maps));
  __syncthreads();
  clear_words(reinterpret_cast<u32*>(workspace.edges), 2 * EDGE_WORD_COUNT);
  __syncthreads();
  if (ORIENTATION_COUNT == 8)
    thin_tile_edges<8>(tile, workspace.maps, SCAN_LINE_COUNT > 1, workspace.edges);
  else
    thin_tile_edges<4>(tile, reinterpret_cast<u16*>(workspace.maps), SCAN_LINE_COUNT > 1,
                       workspace.edges);
  __syncthreads();
  // Gap filling is independent per plane, so each warp processes one plane.
  const int k = threadIdx.x / WARP;
#pragma unroll
  for (int pass = 0; pass < GAP_PASS_COUNT; ++pass) {
    for (int row = threadIdx.x % WARP; row < tile.row_count; row += WARP)
      run_gap_filling_pass(pass, {k * tile.row_count + row, row, 0, tile.row_count, 1},
                           workspace.edges, workspace.gap_buffers,
                           workspace.gap_buffers + EDGE_WORD_COUNT);
    __syncwarp();
  }
  __syncthreads();
}
