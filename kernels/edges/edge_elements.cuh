// Indexing of the structuring elements and the output of edge co-occurrence. The elements are from
// create_structuring_elements in backends/protocols/edge_config.py.
//
// Macros: ORIENTATION_COUNT, 8 or 4.
#include "common/common.cuh"

constexpr int PAIR_COUNT = ORIENTATION_COUNT * (ORIENTATION_COUNT + 1) / 2;

// The inclusive column offsets of one row of a structuring element. Empty if first > last.
struct ColumnInterval {
  int first, last;
};

// Returns a pointer to the central row of an element.
__device__ __forceinline__ const ColumnInterval* get_element(const ColumnInterval* elements,
                                                             int generation_index, int orientation,
                                                             int radius) {
  return elements + (generation_index * ORIENTATION_COUNT + orientation) * (2 * radius + 1) +
         radius;
}

// Returns the row-major index of (k, j) in the upper triangle.
__device__ __forceinline__ int get_pair_index(int k, int j) {
  return k * ORIENTATION_COUNT - k * (k + 1) / 2 + j;
}
