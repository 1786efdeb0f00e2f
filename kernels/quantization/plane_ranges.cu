// The uniform bins between the valid minimum and maximum of each plane.
// CPU implementation: backends/numpy/plane_ranges.py.
//
// Macros: PIXEL, the pixel type; PIXEL_IS_FLOAT, 0 or 1.
// Launch: one block of full warps per plane.
#include "common/common.cuh"

// The range of a set of values. An empty set has low > high.
struct Range {
  PIXEL low, high;

  __device__ void include(Range other) {
    if (other.low > other.high) return;
    const bool is_empty = low > high;
    if (is_empty || other.low < low) low = other.low;
    if (is_empty || other.high > high) high = other.high;
  }
};

// Returns the union of the ranges of all lanes. The whole warp must call.
__device__ __forceinline__ Range reduce_range(Range range) {
#pragma unroll
  for (int step = WARP / 2; step > 0; step /= 2)  // shuffles require promotion to at least 32 bits
    range.include({static_cast<PIXEL>(__shfl_xor_sync(ALL_LANES, +range.low, step)),
                   static_cast<PIXEL>(__shfl_xor_sync(ALL_LANES, +range.high, step))});
  return range;
}

// Writes `ranges` for float pixels, and otherwise `thresholds` and `minimum_levels`.
extern "C" __global__ void __launch_bounds__(512)
    fit_uniform_bins(const PIXEL* __restrict__ pixels,
                     const u8* __restrict__ valid,  // (planes, area); may be null
                     i64 area, int level_count,
                     PIXEL* __restrict__ thresholds,   // (planes, level_count - 1)
                     u8* __restrict__ minimum_levels,  // (planes,)
                     double* __restrict__ ranges) {    // (planes, 2)
  __shared__ Range warp_ranges[WARP];
  const i64 plane = blockIdx.x;
  pixels += plane * area;
  if (valid) valid += plane * area;
  Range range = {1, 0};
#pragma unroll 8
  for (i64 i = threadIdx.x; i < area; i += blockDim.x) {
    const PIXEL value = pixels[i];
    if (!valid || valid[i]) range.include({value, value});
  }
  range = reduce_range(range);
  if (threadIdx.x % WARP == 0) warp_ranges[threadIdx.x / WARP] = range;
  __syncthreads();
  range = reduce_range(warp_ranges[threadIdx.x % WARP % (blockDim.x / WARP)]);

#if PIXEL_IS_FLOAT
  if (threadIdx.x == 0) ranges[2 * plane] = range.low, ranges[2 * plane + 1] = range.high;
#else
  if (threadIdx.x == 0) minimum_levels[plane] = 0;
  // ceil(level * (span + 1) / level_count) - 1, with the span split into quotient and remainder
  const u64 span = range.high > range.low ? u64(range.high) - u64(range.low) : 0;
  const u64 quotient = span / level_count;
  const u32 remainder = span % level_count;
  for (u32 level = threadIdx.x + 1; level < level_count; level += blockDim.x) {
    const u64 offset = level * quotient + (level * (remainder + 1) - 1) / level_count;
    thresholds[plane * (level_count - 1) + level - 1] = static_cast<PIXEL>(range.low + offset);
  }
#endif
}
