// Converts power sums to the feature columns of EdgeOrientation and EdgeSeparation.
// CPU implementation: backends/numpy/edges/statistics.py.
//
// `packed_statistics` contains `statistic_count` Statistic values of BITS_PER_STATISTIC bits each.
#include "common/common.cuh"

enum Statistic { MEAN, STD, SKEWNESS, KURTOSIS };
constexpr int MAX_POWER_COUNT = 5;

struct Statistics {
  double mean, std, skewness, kurtosis;

  __device__ double get_value(int packed_statistics, int index) const {
    const int statistic =
        packed_statistics >> BITS_PER_STATISTIC * index & ((1 << BITS_PER_STATISTIC) - 1);
    return statistic == MEAN       ? mean
           : statistic == STD      ? std
           : statistic == SKEWNESS ? skewness
                                   : kurtosis;
  }
};

// Converts the power sums of x to those of x - `origin`. Products are not contracted into fused
// multiply-adds, so that terms cancel as they do on the CPU.
__device__ __forceinline__ void shift_power_sums(double* sums, double origin) {
  double origin_powers[MAX_POWER_COUNT] = {1};
#pragma unroll
  for (int power = 1; power < MAX_POWER_COUNT; ++power)
    origin_powers[power] = -origin * origin_powers[power - 1];
#pragma unroll
  for (int power = MAX_POWER_COUNT - 1; power > 0; --power) {
    double total = 0;
    int binomial = 1;
#pragma unroll
    for (int lower_power = 0; lower_power <= power; ++lower_power) {
      total += __dmul_rn(binomial * origin_powers[power - lower_power], sums[lower_power]);
      binomial = binomial * (power - lower_power) / (lower_power + 1);
    }
    sums[power] = total;
  }
}

// `sums` are those of (x - origin) ** k for k < `power_count`, and are overwritten. Only the first
// `power_count` - 1 statistics are valid. A count of 0 results in NaN.
__device__ __forceinline__ Statistics compute_statistics(double* sums, double origin,
                                                         int power_count) {
  const double count = sums[0];
  if (count == 0) return {get_nan(), get_nan(), get_nan(), get_nan()};
  const double mean = (sums[1] + __dmul_rn(origin, count)) / count;
  if (power_count == 2) return {mean, 0, 0, 0};
  // With an integer pivot, sums of integers remain integers and cancel exactly.
  const double mean_from_origin = sums[1] / count, pivot = floor(mean_from_origin + 0.5);
  shift_power_sums(sums, pivot);
#pragma unroll
  for (int power = 0; power < MAX_POWER_COUNT; ++power) sums[power] /= count;
  shift_power_sums(sums, mean_from_origin - pivot);
  if (sums[2] <= 0) return {mean, 0, 0, 0};
  const double variance = sums[2], std = sqrt(variance);
  return {mean, std, sums[3] / (variance * std), sums[4] / (variance * variance)};
}

// Launch: one thread per tile.
extern "C" __global__ void compute_orientation_statistics(
    i64 tile_count, const int* __restrict__ counts,  // (tiles, 4)
    int packed_statistics, int statistic_count,
    float* __restrict__ out) {  // (tiles, statistic_count)
  constexpr int DEGREES_PER_ORIENTATION = 45;
  const i64 tile = get_global_thread_index();
  if (tile >= tile_count) return;
  double sums[MAX_POWER_COUNT] = {};
#pragma unroll
  for (int orientation = 0; orientation < 4; ++orientation) {
    double term = counts[4 * tile + orientation];
#pragma unroll
    for (int power = 0; power < MAX_POWER_COUNT; ++power) sums[power] += term, term *= orientation;
  }
  Statistics statistics = compute_statistics(sums, 0, MAX_POWER_COUNT);
  statistics.mean *= DEGREES_PER_ORIENTATION, statistics.std *= DEGREES_PER_ORIENTATION;
  for (int index = 0; index < statistic_count; ++index)
    out[tile * statistic_count + index] = statistics.get_value(packed_statistics, index);
}

// Returns the mean of get_value(i) for i < `value_count`, ignoring NaN.
template <typename Getter>
__device__ __forceinline__ double compute_nanmean(int value_count, Getter get_value) {
  double total = 0;
  int valid_count = 0;
  for (int i = 0; i < value_count; ++i) {
    const double value = get_value(i);
    if (value == value) total += value, ++valid_count;
  }
  return valid_count ? total / valid_count : get_nan();
}

// Launch: one block of 64 threads per tile. Thread i processes entry i of the matrices.
extern "C" __global__ void compute_separation_statistics(
    const double* __restrict__ power_sums,  // (tiles, orientations, orientations, power_count + 1)
    int orientation_count, int power_count, int packed_statistics, int statistic_count,
    int rotation_invariant, int scale_invariant,
    float* __restrict__ out) {  // (tiles, statistic_count, matrix entries or rotations)
  __shared__ double matrix[64];
  const int entry_count = orientation_count * orientation_count, entry = threadIdx.x;
  const int output_count = rotation_invariant ? orientation_count : entry_count;
  // Threads beyond `entry_count` duplicate an entry, so that every thread reaches the barriers.
  power_sums += (i64(blockIdx.x) * entry_count + entry % entry_count) * (power_count + 1);
  double sums[MAX_POWER_COUNT];
#pragma unroll
  for (int power = 0; power < MAX_POWER_COUNT; ++power)
    sums[power] = power < power_count ? power_sums[power] : 0;
  Statistics statistics = compute_statistics(sums, power_sums[power_count], power_count);
  if (scale_invariant) {
    matrix[entry] = statistics.mean;
    __syncthreads();
    const double mean_separation = compute_nanmean(entry_count, [&](int i) { return matrix[i]; });
    statistics.mean /= mean_separation, statistics.std /= mean_separation;
  }
  for (int index = 0; index < statistic_count; ++index) {
    double value = statistics.get_value(packed_statistics, index);
    if (rotation_invariant) {
      __syncthreads();
      matrix[entry] = value;
      __syncthreads();
      value = compute_nanmean(orientation_count, [&](int k) {
        return matrix[k * orientation_count + (k + entry) % orientation_count];
      });
    }
    if (entry < output_count)
      out[(i64(blockIdx.x) * statistic_count + index) * output_count + entry] = value;
  }
}
