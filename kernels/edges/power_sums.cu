// Computes the power sums of the contact generations of a plane's segments, per target orientation.
// CPU implementation: backends/numpy/edges/growth.py.
//
// Macros:   GENERATION, int or double.
// Launch:   one block of at most 512 threads per plane.
// Requires: 4 or 8 orientations; at most 5 powers.
#include "common/common.cuh"

extern "C" __global__ void __launch_bounds__(512) compute_power_sums(
    const GENERATION* __restrict__ generations,  // (segments, orientations)
    const i64* __restrict__ plane_offsets,       // (planes + 1,)
    int orientation_count, int power_count,
    double* __restrict__ out) {  // (planes, orientations, powers + 1)
  constexpr int MAX_POWER_COUNT = 5;
  __shared__ double partial_sums[512];
  double sums[MAX_POWER_COUNT] = {}, origin = 0;
  const int target = threadIdx.x % orientation_count;
  const i64 end = plane_offsets[blockIdx.x + 1] * orientation_count;
  // Powers are centered on the first generation, to avoid cancellation for distant edges.
  for (i64 i = plane_offsets[blockIdx.x] * orientation_count + target; i < end && origin == 0;
       i += orientation_count)
    origin = generations[i] == UNREACHABLE ? 0 : generations[i];
  out += (i64(blockIdx.x) * orientation_count + target) * (power_count + 1);
  if (threadIdx.x < orientation_count) out[power_count] = origin;
#pragma unroll 4
  for (i64 i = plane_offsets[blockIdx.x] * orientation_count + threadIdx.x; i < end;
       i += blockDim.x) {
    double term = generations[i] != UNREACHABLE;
#pragma unroll
    for (int power = 0; power < MAX_POWER_COUNT; ++power)
      sums[power] += term, term *= generations[i] - origin;
  }
#pragma unroll
  for (int power = 0; power < MAX_POWER_COUNT; ++power) {
    if (power >= power_count) break;
    partial_sums[threadIdx.x] = sums[power];
    __syncthreads();
    if (threadIdx.x < orientation_count) {
      double total = 0;
      for (int i = threadIdx.x; i < blockDim.x; i += orientation_count) total += partial_sums[i];
      out[power] = total;
    }
    __syncthreads();
  }
}
