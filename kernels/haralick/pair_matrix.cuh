// Computes MatrixSums by a dense reduction of a small matrix, or a sparse reduction of a large one.
#include "common/common.cuh"
#include "haralick/pair_statistics.cuh"
#include "haralick/pair_sums.cuh"
#include "haralick/pair_tables.cuh"
#include "haralick/pair_counting.cuh"

// Fills the histograms and the marginal of `table` from a directed matrix. Lanes follow the
// wrapped diagonals, which each contain two bins, so no atomics are needed. The whole warp must
// call.
template <int PITCH>
__device__ __forceinline__ void project_matrix(const u32* matrix, u32* table) {
  for (int t = threadIdx.x % WARP; t < LEVEL_COUNT; t += WARP) {
    u32 low_sum_count = 0, sum_total = 0, negative_count = 0, difference_total = 0, marginal = 0;
#pragma unroll 16
    for (int a = 0; a < LEVEL_COUNT; ++a) {
      const u32 sum_cell = matrix[a * PITCH + (a <= t ? t - a : t - a + LEVEL_COUNT)];
      const u32 difference_cell =
          matrix[a * PITCH + (a + t < LEVEL_COUNT ? a + t : a + t - LEVEL_COUNT)];
      sum_total += sum_cell, low_sum_count += a <= t ? sum_cell : 0;
      difference_total += difference_cell;
      negative_count += a + t < LEVEL_COUNT ? difference_cell : 0;
      if (REQUIRES_MARGINAL) marginal += matrix[a * PITCH + t] + matrix[t * PITCH + a];
    }
    table[t] = low_sum_count;
    table[t + LEVEL_COUNT] = sum_total - low_sum_count;
    table[DIFFERENCES_OFFSET + LEVEL_COUNT - 1 - t] = negative_count;
    if (t) table[DIFFERENCES_OFFSET + 2 * LEVEL_COUNT - 1 - t] = difference_total - negative_count;
    if (REQUIRES_MARGINAL) table[MARGINAL_OFFSET + t] = marginal;
  }
  __syncwarp();
}

// Returns the sums of the symmetric matrix. Half of the wrapped diagonals cover each cell once. The
// whole warp must call.
template <int PITCH>
__device__ __forceinline__ MatrixSums reduce_dense_matrix(const u32* matrix, u32 pair_count) {
  MatrixSums sums = {};
  for (int a = threadIdx.x % WARP; a < LEVEL_COUNT; a += WARP) {
    sums.add(matrix[a * PITCH + a], true, pair_count);
    const int max_distance = 2 * a < LEVEL_COUNT ? LEVEL_COUNT / 2 : (LEVEL_COUNT - 1) / 2;
#pragma unroll 4
    for (int distance = 1; distance <= LEVEL_COUNT / 2; ++distance) {
      const int b = a + distance < LEVEL_COUNT ? a + distance : a + distance - LEVEL_COUNT;
      sums.add(distance <= max_distance ? matrix[a * PITCH + b] + matrix[b * PITCH + a] : 0, false,
               pair_count);
    }
  }
  return sums.reduce_warp();
}

// The symmetric matrix as a triangle of 16-bit counts. If it exceeds shared memory, it is processed
// in slices of `capacity` cells.
struct TriangularMatrix {
  u32* words;
  int capacity;  // in cells, a multiple of 8
};

// Clearing the whole triangle is faster than a second pass over the pairs up to this ratio.
constexpr int MAX_CLEARED_CELLS_PER_PIXEL = 16;

// Counts one table's pairs in the zeroed `triangle`, adds their sums to `total`, and zeroes it
// again. The cells are never scanned. Usually, each pair's share of the sums follows from the count
// that its atomic returns. For small planes, and for the float64 logarithms of REQUIRES_MARGINAL,
// a second pass over the pairs clears the cells, and the thread that clears one adds its count.
//
// Requires fewer than 65,536 pairs, and that `tile` is loaded. The whole block must call.
__device__ __forceinline__ void reduce_sparse_matrix(const Plane& plane, const SharedTile& tile,
                                                     const Offset* offsets, u32 pair_count,
                                                     TriangularMatrix triangle, u32* marginal,
                                                     MatrixSums* total) {
  const bool is_single_pass =
      !REQUIRES_MARGINAL &&
      triangle.capacity / MAX_CLEARED_CELLS_PER_PIXEL <= plane.row_count * plane.column_count;
  MatrixSums sums = {};
  for (int first_cell = 0; first_cell < LEVEL_COUNT * (LEVEL_COUNT + 1) / 2;
       first_cell += triangle.capacity) {
    const auto for_each_cell = [&](auto visit) {
      // A pair with INVALID_LEVEL is beyond the last slice.
      const auto visit_pair = [&](int a, int b) {
        const u32 high = max(a, b), cell = high * (high + 1) / 2 + min(a, b) - first_cell;
        if (cell < u32(triangle.capacity)) visit(triangle.words + cell / 2, cell % 2 * 16, a, b);
      };
      for (int offset_index = 0; offset_index < OFFSETS_PER_TABLE; ++offset_index)
        if (USES_SHARED_TILE && tile.tile_count == 1)
          for_each_tile_pair(tile, offsets[offset_index], visit_pair);
        else
          for_each_pair(plane, offsets[offset_index], {0, 1}, visit_pair);
      __syncthreads();
    };
    if (is_single_pass) {
      for_each_cell([&](u32* word, int shift, int a, int b) {
        sums.increment(atomicAdd(word, 1u << shift) >> shift & 0xffffu, a == b, pair_count);
      });
      clear_words(triangle.words, triangle.capacity / 2);
      __syncthreads();
    } else {
      for_each_cell([](u32* word, int shift, int, int) { atomicAdd(word, 1u << shift); });
      for_each_cell([&](u32* word, int shift, int a, int b) {
        const u32 n = atomicAnd(word, ~(0xffffu << shift)) >> shift & 0xffffu;
        sums.add(n, a == b, pair_count);
        if (REQUIRES_MARGINAL && n) atomicAdd(marginal + a, n), atomicAdd(marginal + b, n);
      });
    }
  }
  sums = sums.reduce_warp();
  if (threadIdx.x % WARP == 0) {
    if (is_required<Sum::MATRIX_ENTROPY>) atomicAdd(&total->entropy, sums.entropy);
    if (is_required<Sum::MATRIX_ENERGY>) atomicAdd(&total->energy, sums.energy);
    if (is_required<Sum::MAX_COUNT>) atomicMax(&total->max_count, sums.max_count);
  }
}
