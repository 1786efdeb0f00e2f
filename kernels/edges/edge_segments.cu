// Labels the 8-connected segments of edge planes by union-find over the list of their pixels.
// CPU implementation: backends/numpy/edges/segments.py.
//
// A parent always has a lower index than its child, so a root is its segment's first pixel
// regardless of the order of the merges.
//
// Launch: one thread per word for count_pixels and list_pixels, and otherwise per edge pixel.
#include "common/common.cuh"
#include "edges/edge_pixels.cuh"

extern "C" __global__ void count_pixels(i64 thread_count, const u64* __restrict__ edges,
                                        int* __restrict__ out) {
  const i64 word = get_global_thread_index();
  if (word < thread_count) out[word] = __popcll(edges[word]);
}

extern "C" __global__ void list_pixels(i64 thread_count, const u64* __restrict__ edges,
                                       const int* __restrict__ cumulative_counts,
                                       i64* __restrict__ positions) {
  const i64 word = get_global_thread_index();
  if (word >= thread_count) return;
  positions += count_preceding_pixels(edges, cumulative_counts, 64 * word);
  for (u64 bits = edges[word]; bits; bits &= bits - 1) *positions++ = 64 * word + __ffsll(bits) - 1;
}

// Returns the root of `pixel`, with path halving. The race is benign: each write is an ancestor.
__device__ __forceinline__ int find_root(volatile int* parents, int pixel) {
  for (int parent; (parent = parents[pixel]) != pixel;) {
    const int ancestor = parents[parent];
    if (ancestor != parent) parents[pixel] = ancestor;
    pixel = ancestor;
  }
  return pixel;
}

__device__ __forceinline__ void merge_sets(int* parents, int first, int second) {
  for (;;) {
    first = find_root(parents, first), second = find_root(parents, second);
    const int min_root = min(first, second), max_root = max(first, second);
    if (min_root == max_root || atomicCAS(parents + max_root, max_root, min_root) == max_root)
      return;
  }
}

extern "C" __global__ void merge_neighbors(i64 thread_count, const u64* __restrict__ edges,
                                           const int* __restrict__ cumulative_counts,
                                           const i64* __restrict__ positions, int row_count,
                                           int words_per_row, int* parents) {
  const i64 pixel = get_global_thread_index();
  if (pixel >= thread_count) return;
  const i64 position = positions[pixel];
  const int width = 64 * words_per_row, column = position % width,
            row = position / width % row_count;
  const auto merge_neighbor = [&](i64 neighbor_position) {
    if (edges[neighbor_position >> 6] >> (neighbor_position & 63) & 1)
      merge_sets(parents, pixel,
                 count_preceding_pixels(edges, cumulative_counts, neighbor_position));
  };
  if (column > 0) merge_neighbor(position - 1);
  for (int dx = -1; row > 0 && dx <= 1; ++dx)
    if (u32(column + dx) < u32(width)) merge_neighbor(position - width + dx);
}

extern "C" __global__ void find_roots(i64 thread_count, int* parents, int* __restrict__ roots) {
  const i64 pixel = get_global_thread_index();
  if (pixel < thread_count) roots[pixel] = find_root(parents, pixel);
}
