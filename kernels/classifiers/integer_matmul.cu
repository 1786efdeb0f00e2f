// Computes counts @ weights.T in integers, so the result is independent of the summation order.
// CPU implementation: backends/numpy/integer_matmul.py.
//
// Launch: one warp per row; the block size is a multiple of the warp size.
#include "common/common.cuh"

extern "C" __global__ void multiply_integer_matrices(
    const int* __restrict__ counts,   // (rows, bins)
    const int* __restrict__ weights,  // (columns, bins)
    i64 row_count, int bin_count, int column_count,
    i64* __restrict__ out) {  // (rows, columns)
  const i64 row = get_global_thread_index() / WARP;
  const int lane = threadIdx.x % WARP;
  if (row >= row_count) return;
  constexpr int UNROLL_FACTOR = 8;
  for (int first_column = 0; first_column < column_count; first_column += UNROLL_FACTOR) {
    i64 sums[UNROLL_FACTOR] = {};
#pragma unroll 4
    for (int bin = lane; bin < bin_count; bin += WARP) {
      const int count = counts[row * bin_count + bin];
#pragma unroll
      for (int k = 0; k < UNROLL_FACTOR; ++k)
        if (first_column + k < column_count)
          sums[k] += i64(count) * weights[i64(first_column + k) * bin_count + bin];
    }
#pragma unroll
    for (int k = 0; k < UNROLL_FACTOR; ++k) {
      if (first_column + k >= column_count) break;
      const i64 sum = reduce_sum<WARP>(sums[k]);
      if (lane == 0) out[row * column_count + first_column + k] = sum;
    }
  }
}
