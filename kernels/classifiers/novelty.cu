// The novelty of each row of a feature table, in one launch.
// CPU implementation: backends/numpy/classifiers.py.
//
// A block scales ROWS_PER_BLOCK rows into shared memory. Each thread multiplies them by four
// columns of the whitening matrix, and each warp then finds the nearest mean of some of the rows.
//
// Macros:   INPUT, the element type of the table; ROWS_PER_BLOCK, a multiple of 4; BLOCK_SIZE.
// Launch:   one block per ROWS_PER_BLOCK rows; ROWS_PER_BLOCK * pitch floats of shared memory.
// Requires: pitch % 4 == 0; column_count <= pitch <= 4 * BLOCK_SIZE.
#include "common/common.cuh"
#include "classifiers/feature_scaling.cuh"

struct alignas(16) Vector {
  float elements[4];
};

// Returns whether a feature exceeds its limit. The whole warp must call.
__device__ __forceinline__ bool exceeds_limits(const INPUT* __restrict__ features,
                                               const float* __restrict__ limits,
                                               int feature_count) {
  bool is_exceeded = false;
  for (int i = threadIdx.x % WARP; i < feature_count; i += WARP)
    is_exceeded |= features[i] > limits[i];
  return __any_sync(ALL_LANES, is_exceeded);
}

// Returns whether a feature is outside its bounds. The whole warp must call.
__device__ __forceinline__ bool is_outside_bounds(const INPUT* __restrict__ features,
                                                  const float* __restrict__ bounds,
                                                  int feature_count) {
  bool is_outside = false;
  for (int i = threadIdx.x % WARP; i < feature_count; i += WARP)
    is_outside |= features[i] < bounds[i] || features[i] > bounds[feature_count + i];
  return __any_sync(ALL_LANES, is_outside);
}

// Returns infinity if every distance overflows or is NaN. The whole warp must call.
__device__ __forceinline__ float compute_nearest_distance(const float* point,
                                                          const float* __restrict__ means,
                                                          int class_count, int column_count) {
  float minimum = __int_as_float(0x7f800000);
  for (int class_index = 0; class_index < class_count; ++class_index, means += column_count) {
    float sum = 0;
#pragma unroll 8
    for (int i = threadIdx.x % WARP; i < column_count; i += WARP)
      sum += (point[i] - means[i]) * (point[i] - means[i]);
    minimum = fminf(minimum, reduce_sum<WARP>(sum));
  }
  return sqrtf(minimum);
}

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2) compute_novelty(
    const INPUT* __restrict__ table,  // (row_count, feature_count)
    i64 row_count, int feature_count, SCALING_PARAMETERS, const int* __restrict__ columns,
    int column_count, int pitch,
    const Vector* __restrict__ whitening,  // (pitch, pitch), upper triangular and zero-padded
    const float* __restrict__ means,       // (class_count, column_count)
    int class_count, const float* __restrict__ constant_limits,  // may be null
    const float* __restrict__ bounds,  // (2, feature_count): lower and upper; may be null
    float outlier_novelty, float* __restrict__ out) {
  // First the scaled rows as (pitch, ROWS_PER_BLOCK), then the points as (ROWS_PER_BLOCK, pitch).
  extern __shared__ uint4 shared[];
  float* values = reinterpret_cast<float*>(shared);
  Vector* vectors = reinterpret_cast<Vector*>(shared);
  const i64 first_row = i64(blockIdx.x) * ROWS_PER_BLOCK;
  const int vectors_per_row = pitch / 4;
  const INPUT* features =
      table + min(first_row + threadIdx.x % ROWS_PER_BLOCK, row_count - 1) * feature_count;
#pragma unroll 4
  for (int i = threadIdx.x; i < pitch * ROWS_PER_BLOCK; i += BLOCK_SIZE) {
    const int column = columns[min(i / ROWS_PER_BLOCK, column_count - 1)];
    const float value = scale_feature(features[column], column, SCALING_ARGUMENTS);
    values[i] = value == value && i / ROWS_PER_BLOCK < column_count ? value : 0;
  }
  __syncthreads();

  // The matrix is zero below the last column of this warp.
  const int depth =
      threadIdx.x < vectors_per_row ? min(4 * int(threadIdx.x | (WARP - 1)) + 4, pitch) : 0;
  Vector points[ROWS_PER_BLOCK] = {};
  for (int first = 0; first < depth; first += 4) {
#pragma unroll
    for (int k = first; k < first + 4; ++k) {
      const Vector weights = whitening[k * vectors_per_row + threadIdx.x];
#pragma unroll
      for (int quad = 0; quad < ROWS_PER_BLOCK / 4; ++quad) {
        const Vector scaled = vectors[k * (ROWS_PER_BLOCK / 4) + quad];
#pragma unroll
        for (int i = 0; i < 16; ++i)
          points[4 * quad + i / 4].elements[i % 4] +=
              scaled.elements[i / 4] * weights.elements[i % 4];
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < ROWS_PER_BLOCK; ++i)
    if (threadIdx.x < vectors_per_row) vectors[i * vectors_per_row + threadIdx.x] = points[i];
  __syncthreads();

  for (int i = threadIdx.x / WARP; i < ROWS_PER_BLOCK; i += BLOCK_SIZE / WARP) {
    const i64 row = first_row + i;
    if (row >= row_count) return;
    float novelty = outlier_novelty;
    const INPUT* features = table + row * feature_count;
    if ((!constant_limits || exceeds_limits(features, constant_limits, feature_count)) &&
        !(bounds && is_outside_bounds(features, bounds, feature_count)))
      novelty = compute_nearest_distance(values + i * pitch, means, class_count, column_count);
    if (threadIdx.x % WARP == 0) out[row] = novelty;
  }
}
