// Sums over a sliding window along one axis, clipped at both ends.
// CPU implementation: backends/numpy/box_filter.py.
//
// Each window is summed independently and in ascending order, as on the CPU, so the results are
// bitwise equal and no rounding error accumulates in constant regions. Cost is linear in `radius`.
//
// Launch: one thread per element of `values`.
#include "common/common.cuh"

extern "C" __global__ void apply_box_filter(
    i64 element_count,
    const double* __restrict__ values,  // (..., length, stride)
    int length, int stride, int radius, double* __restrict__ out) {
  const i64 index = get_global_thread_index();
  if (index >= element_count) return;
  const int position = index / stride % length;
  double sum = 0;
  for (int k = max(-radius, -position); k <= min(radius, length - 1 - position); ++k)
    sum += values[index + i64(k) * stride];
  out[index] = sum;
}
