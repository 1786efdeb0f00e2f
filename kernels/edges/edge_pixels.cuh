// Indexing of the edge pixel list. A position is a pixel's bit index over all edge planes.
// cumulative_counts[i] is the number of edge pixels in words 0 to i.
#include "common/common.cuh"

// Returns the number of edge pixels before `position`.
__device__ __forceinline__ int count_preceding_pixels(const u64* edges,
                                                      const int* cumulative_counts, i64 position) {
  return cumulative_counts[position >> 6] - __popcll(edges[position >> 6] >> (position & 63));
}

__device__ __forceinline__ bool is_edge_pixel(const u64* edges, i64 position) {
  return edges[position >> 6] >> (position & 63) & 1;
}
