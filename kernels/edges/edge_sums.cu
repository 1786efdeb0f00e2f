// The fused edge separation kernel for a small tile, in shared memory and registers.
// CPU implementation: compute_sums_by_stages in backends/protocols/edges.py.
//
// Warp k processes orientation k. It first dilates its entire plane and caches each generation, for
// intersection tests with the segments of the other planes. A single segment is dilated only to
// reach its plane's other segments, or a distant plane. No state is stored per segment, so the
// segment count is unlimited.
//
// Macros:   those of edge_detection.cuh; POWER_COUNT.
// Launch:   one block of 256 threads per tile.
// Requires: at most 64 rows and columns.
#include "common/common.cuh"
#include "edges/edge_detection.cuh"

extern "C" __global__ void __launch_bounds__(256) compute_separation_sums(
    const u8* __restrict__ pixels,  // (tiles, rows, columns)
    int row_count, int column_count,
    double* __restrict__ out) {  // (tiles, ORIENTATION_COUNT, ORIENTATION_COUNT, POWER_COUNT + 1)
  __shared__ Workspace workspace;
  const Tile tile = {row_count, column_count, {0, 1}};
  find_edges(tile, pixels + i64(blockIdx.x) * tile.get_area(), workspace);

  const int k = threadIdx.x / WARP, target = threadIdx.x % ORIENTATION_COUNT;
  const Bitset plane = Bitset::load(workspace.gap_buffers + k * row_count, row_count);
  __syncthreads();
  grow_plane(plane, workspace.cache[k]);
  __syncthreads();
  if (k >= ORIENTATION_COUNT) return;

  u64 sums[POWER_COUNT + 1] = {};  // for this lane's `target`, with origin 0
  for (Bitset remaining = plane; remaining.has_pixels_in_warp();) {
    const Bitset segment = extract_segment(remaining);
    u32 generation = grow_segment(segment, plane & ~segment);
#pragma unroll 1
    for (int step = 1; step < ORIENTATION_COUNT; ++step) {
      const int other_orientation = k ^ step, contact_generation = find_contact_generation(
                                                  segment, workspace.cache[other_orientation]);
      if (other_orientation == target) generation = contact_generation;
    }
    u32 term = generation != NO_CONTACT;
#pragma unroll
    for (int power = 0; power < POWER_COUNT; ++power) sums[power] += term, term *= generation;
  }
  if (threadIdx.x % WARP < ORIENTATION_COUNT)
#pragma unroll
    for (int power = 0; power <= POWER_COUNT; ++power)
      out[((i64(blockIdx.x) * ORIENTATION_COUNT + k) * ORIENTATION_COUNT + target) *
              (POWER_COUNT + 1) +
          power] = sums[power];
}
