// Statistics of the responses to all of Laws' masks, in one pass.
// CPU implementation: backends/numpy/laws/tile_features.py.
//
// A thread processes a vertical strip of one column. It filters each row once per vector and
// retains the last MASK_SIZE results, so each mask response is a sum of MASK_SIZE terms. float32
// suffices because a thread centers its powers on its first response. They are then shifted to a
// center near the mean of the warp, and in compute_laws_statistics to that of the plane.
//
// Macros: MASK_SIZE, 3 or 5; VECTOR_LIST.
#include "common/common.cuh"
#include "laws/laws_powers.cuh"

__device__ constexpr float VECTORS[MASK_SIZE][MASK_SIZE] = {VECTOR_LIST};
constexpr int MASK_COUNT = MASK_SIZE * MASK_SIZE;

__device__ __forceinline__ float apply_filter(int vector, const float* values) {
  float sum = VECTORS[vector][0] * values[0];
#pragma unroll
  for (int i = 1; i < MASK_SIZE; ++i)
    if (VECTORS[vector][i] != 0) sum += VECTORS[vector][i] * values[i];
  return sum;
}

// Launch:   `warps_per_plane` warps per plane, with at least one thread per strip of each column.
// Requires: at least MASK_SIZE rows and columns.
extern "C" __global__ void __launch_bounds__(256) compute_laws_power_sums(
    i64 thread_count, const u8* __restrict__ pixels,
    const u8* __restrict__ valid,  // (planes, rows, columns)
    int row_count, int column_count, int warps_per_plane,
    PowerSums<float>* __restrict__ out) {  // (planes, warps_per_plane, MASK_COUNT)
  if (get_global_thread_index() >= thread_count) return;
  const u32 warp = get_global_thread_index() / WARP,
            strip = warp % warps_per_plane * WARP + threadIdx.x % WARP;
  const int width = column_count - MASK_SIZE + 1, top = strip / width * LAWS_STRIP_HEIGHT,
            bottom = min(top + LAWS_STRIP_HEIGHT + MASK_SIZE - 1, row_count);
  const i64 start = i64(warp / warps_per_plane) * row_count * column_count + strip % width;

  PowerSums<float> thread_sums[MASK_COUNT] = {};
  float response_count = 0, filtered_rows[MASK_SIZE][MASK_SIZE] = {};  // the last rows, per vector
  int valid_row_count = 0;                                             // consecutive, up to `row`
#pragma unroll(MASK_SIZE == 3 ? 3 : 1)
  for (int row = top; row < bottom; ++row) {
    const i64 pixel_offset = start + row * column_count;
    float row_values[MASK_SIZE];
    bool is_row_valid = true;
#pragma unroll
    for (int i = 0; i < MASK_SIZE; ++i)
      row_values[i] = pixels[pixel_offset + i], is_row_valid &= !valid || valid[pixel_offset + i];
#pragma unroll
    for (int vector = 0; vector < MASK_SIZE; ++vector) {
#pragma unroll
      for (int i = 0; i + 1 < MASK_SIZE; ++i)
        filtered_rows[vector][i] = filtered_rows[vector][i + 1];
      filtered_rows[vector][MASK_SIZE - 1] = apply_filter(vector, row_values);
    }
    valid_row_count = is_row_valid ? valid_row_count + 1 : 0;
    if (valid_row_count < MASK_SIZE) continue;
    if (response_count == 0)
#pragma unroll
      for (int mask = 0; mask < MASK_COUNT; ++mask)
        thread_sums[mask].center = apply_filter(mask / MASK_SIZE, filtered_rows[mask % MASK_SIZE]);
    response_count += 1;
#pragma unroll
    for (int mask = 0; mask < MASK_COUNT; ++mask) {
      const float response = apply_filter(mask / MASK_SIZE, filtered_rows[mask % MASK_SIZE]);
      const float x = response - thread_sums[mask].center, square = x * x;
      thread_sums[mask].first += x, thread_sums[mask].second += square;
      thread_sums[mask].absolute_sum += fabsf(response);
      thread_sums[mask].third += square * x, thread_sums[mask].fourth += square * square;
    }
  }

  const float warp_response_count = reduce_sum<WARP>(response_count);
#pragma unroll
  for (int mask = 0; mask < MASK_COUNT; ++mask) {
    thread_sums[mask].count = response_count;
    const float center = rintf(__fdividef(
        reduce_sum<WARP>(thread_sums[mask].first + response_count * thread_sums[mask].center),
        fmaxf(warp_response_count, 1.f)));
    const PowerSums<float> shifted = thread_sums[mask].shift_center(center);
    const PowerSums<float> combined = {warp_response_count,
                                       center,
                                       reduce_sum<WARP>(shifted.first),
                                       reduce_sum<WARP>(shifted.second),
                                       reduce_sum<WARP>(shifted.third),
                                       reduce_sum<WARP>(shifted.fourth),
                                       reduce_sum<WARP>(shifted.absolute_sum)};
    if (threadIdx.x % WARP == 0) out[i64(warp) * MASK_COUNT + mask] = combined;
  }
}

// Field i of `packed_statistics`, BITS_PER_STATISTIC wide, is the LawsStatistic of column i.
//
// Launch: one thread per mask of each plane.
extern "C" __global__ void compute_laws_statistics(
    i64 thread_count, const PowerSums<float>* __restrict__ power_sums, int warps_per_plane,
    int packed_statistics, int statistic_count,
    float* __restrict__ out) {  // (planes, MASK_COUNT, statistic_count)
  const i64 index = get_global_thread_index();
  if (index >= thread_count) return;
  power_sums += index / MASK_COUNT * warps_per_plane * MASK_COUNT + index % MASK_COUNT;
  PowerSums<double> combined = {};
#pragma unroll 4
  for (int warp = 0; warp < warps_per_plane; ++warp) {
    const PowerSums<float> partial = power_sums[i64(warp) * MASK_COUNT];
    if (combined.count == 0) combined.center = partial.center;
    const PowerSums<double> shifted =
        PowerSums<double>{partial.count, partial.center, partial.first,       partial.second,
                          partial.third, partial.fourth, partial.absolute_sum}
            .shift_center(combined.center);
    combined.count += shifted.count, combined.first += shifted.first;
    combined.second += shifted.second;
    combined.third += shifted.third, combined.fourth += shifted.fourth;
    combined.absolute_sum += shifted.absolute_sum;
  }
  constexpr int STATISTIC_MASK = (1 << BITS_PER_STATISTIC) - 1;
  float statistics[LAWS_STATISTIC_COUNT];
  combined.compute_statistics(statistics);
  for (int column = 0; column < statistic_count; ++column)
    out[index * statistic_count + column] =
        statistics[packed_statistics >> BITS_PER_STATISTIC * column & STATISTIC_MASK];
}
