// Region covariance features. CPU implementation: backends/numpy/pyramid/.
//
// A thread keeps all sums and products of its neighborhoods in registers: 136 for three channels.
//
// Macros: those of pyramid.cuh; PART_WORD_COUNT; BLOCK_SIZE, the maximum.
#include "common/common.cuh"
#include "pyramid/pyramid.cuh"

constexpr int MATRIX_SIZE = 5 * COMPONENT_COUNT;

__device__ constexpr int get_triangle_index(int row, int column) {
  return row * (row + 1) / 2 + column;
}

// The sums of a part are the lower triangle of products, the responses, and the count.
constexpr int RESPONSE_OFFSET = get_triangle_index(MATRIX_SIZE, 0);
constexpr int COUNT_OFFSET = RESPONSE_OFFSET + MATRIX_SIZE;
constexpr int PADDED_SUM_COUNT = (COUNT_OFFSET / WARP + 1) * WARP;

// `origins` approximates the part's mean responses, and is subtracted to avoid cancellation.
struct CovariancePart {
  float sums[PADDED_SUM_COUNT], origins[MATRIX_SIZE];
};
static_assert(sizeof(CovariancePart) == 4 * PART_WORD_COUNT, "PART_WORD_COUNT is inconsistent");

__device__ __forceinline__ float compute_fourth_root(float value) { return rsqrtf(rsqrtf(value)); }

// Writes the responses of a neighborhood minus `origins`, and returns whether it is valid.
__device__ __forceinline__ bool compute_responses(const Level& level, int row, int column,
                                                  const float* origins, float* responses) {
  const int pitch = level.get_pitch();
  const Pixel *top = level.pixels + (row * pitch + column), *middle = top + pitch;
#pragma unroll
  for (int i = 0; i < COMPONENT_COUNT; ++i, origins += 5, responses += 5) {
    const Neighborhood p(top, middle, middle + pitch, i);
    const float laplacian = p.scale * ((p.n + p.s) + (p.e + p.w) - 4 * p.center);
    const float axial = p.scale * ((p.e + p.w) - (p.n + p.s));
    const float diagonal = p.scale / 2 * ((p.nw + p.se) - (p.ne + p.sw));
    const float anisotropy = fmaf(axial, axial, fmaf(diagonal, diagonal, float(ENERGY_OFFSET)));
    const float magnitude = fabsf(laplacian) + float(LAPLACIAN_OFFSET);
    const float inverse_root = rsqrtf(magnitude);
    responses[0] = fmaf(p.scale, p.center, -origins[0]);
    responses[1] = compute_fourth_root(p.compute_energy()) - origins[1];
    responses[2] = fmaf(laplacian, inverse_root, -origins[2]);
    responses[3] = compute_fourth_root(anisotropy) - origins[3];
    responses[4] = fmaf(magnitude, inverse_root, -origins[4]);
  }
  return Neighborhood(top, middle, middle + pitch, 0).is_valid();
}

// Sets `origins`, which must be 0, to the mean responses of the first sample of one neighborhood
// per lane that has a valid one. Each lane samples its own section of `range`.
__device__ __forceinline__ void estimate_means(const Level& level, PartRange range, u32 width,
                                               float* origins) {
  const int lane = threadIdx.x % WARP, section_size = (range.end - range.begin + WARP - 1) / WARP;
  for (int sample = 0; sample < section_size; ++sample) {
    // The offset of 7 * lane prevents the samples from aligning with a column.
    const int index = range.begin + lane * section_size + u32(sample + 7 * lane) % section_size;
    float responses[MATRIX_SIZE];
    const bool is_valid = index < range.end && compute_responses(level, index / width,
                                                                 index % width, origins, responses);
    const int count = __popcll(__ballot_sync(ALL_LANES, is_valid));
    if (count == 0) continue;
    const float weight = 1.0f / count;
#pragma unroll
    for (int i = 0; i < MATRIX_SIZE; ++i)
      origins[i] = weight * reduce_sum<WARP>(is_valid ? responses[i] : 0.0f);
    return;
  }
}

// Writes row `row` of the covariance matrix, and the mean of that response. Returns the count.
__device__ __forceinline__ double merge_parts(const Level& level, int row, float* covariances,
                                              float& mean) {
  double count = 0, sum = 0, products[MATRIX_SIZE] = {};
#pragma unroll 1
  for (int part_index = 0; part_index < level.part_count; ++part_index) {
    const CovariancePart& part = reinterpret_cast<const CovariancePart*>(level.parts)[part_index];
    const double origin = part.origins[row], part_count = part.sums[COUNT_OFFSET];
    const double part_sum = part.sums[RESPONSE_OFFSET + row] + part_count * origin;
    count += part_count, sum += part_sum;
#pragma unroll
    for (int column = 0; column < MATRIX_SIZE; ++column)
      products[column] += part.sums[get_triangle_index(max(row, column), min(row, column))] +
                          origin * part.sums[RESPONSE_OFFSET + column] +
                          part_sum * part.origins[column];
  }
  const double weight = 1 / fmax(count, 1.0), row_mean = sum * weight;
#pragma unroll
  for (int column = 0; column < MATRIX_SIZE; ++column)
    covariances[column] =
        products[column] * weight - row_mean * __shfl_sync(ALL_LANES, row_mean, column);
  mean = row_mean;
  return count;
}

struct CovarianceStatistics {
  static constexpr int PASS_COUNT = 1;
  static constexpr int MEAN_COUNT = 2 * COMPONENT_COUNT;
  static constexpr int FEATURE_COUNT = MEAN_COUNT + MATRIX_SIZE + RESPONSE_OFFSET - 1;

  __device__ __forceinline__ static void accumulate_part(int, const Level& level, int part_index) {
    const int lane = threadIdx.x % WARP, width = max(level.width - 2, 1);
    const PartRange range(max(level.height - 2, 0) * max(level.width - 2, 0), part_index,
                          level.part_count);
    float origins[MATRIX_SIZE] = {}, sums[PADDED_SUM_COUNT] = {};
    estimate_means(level, range, width, origins);
    GridCursor cursor(range.begin + lane, WARP, width);
#pragma unroll 1
    for (int index = range.begin + lane; index < range.end; index += WARP, cursor.advance()) {
      float responses[MATRIX_SIZE];
      if (!compute_responses(level, cursor.row, cursor.column, origins, responses)) continue;
      sums[COUNT_OFFSET] += 1;
#pragma unroll
      for (int row = 0; row < MATRIX_SIZE; ++row) {
        sums[RESPONSE_OFFSET + row] += responses[row];
#pragma unroll
        for (int column = 0; column < MATRIX_SIZE; ++column)
          if (column <= row)
            sums[get_triangle_index(row, column)] += responses[row] * responses[column];
      }
    }
    CovariancePart& part = reinterpret_cast<CovariancePart*>(level.parts)[part_index];
#pragma unroll
    for (int i = 0; i < MATRIX_SIZE; ++i)
      if (lane == 0) part.origins[i] = origins[i];
#pragma unroll
    for (int first = 0; first < PADDED_SUM_COUNT; first += WARP)
      part.sums[first + lane] = reduce_transposed<WARP>(sums + first);
  }

  // Each lane has one row of the matrix. The remaining lanes repeat the last row.
  __device__ __forceinline__ static void write_features(const Level& level, float* features) {
    const int lane = threadIdx.x % WARP, row = min(lane, MATRIX_SIZE - 1);
    float values[MATRIX_SIZE], mean, variance = 0;
    if (merge_parts(level, row, values, mean) == 0) {
      for (int i = lane; i < FEATURE_COUNT; i += WARP) features[i] = get_nan();
      return;
    }
#pragma unroll
    for (int column = 0; column < MATRIX_SIZE; ++column)
      if (column == row) variance = fmaxf(values[column], 0) + float(VARIANCE_OFFSET);
    const float inverse_std = rsqrtf(variance);
#pragma unroll
    for (int column = 0; column < MATRIX_SIZE; ++column) {
      const float factor = inverse_std * __shfl_sync(ALL_LANES, inverse_std, column);
      values[column] = column == row ? 1 : float(CORRELATION_SCALE) * factor * values[column];
    }

    float* triangle_row = features + MEAN_COUNT + MATRIX_SIZE + get_triangle_index(row, 0) - 1;
    float row_pivot = 1;
#pragma unroll
    for (int column = 0; column < MATRIX_SIZE; ++column) {
      const float pivot = __shfl_sync(ALL_LANES, values[column], column);
      const float factor = values[column] * rsqrtf(pivot);
      if (column == row) row_pivot = pivot;
      if (column < row && lane == row) triangle_row[column] = factor;
#pragma unroll
      for (int next = 0; next < MATRIX_SIZE; ++next)
        if (next > column) values[next] -= factor * __shfl_sync(ALL_LANES, factor, next);
    }
    if (lane != row) return;
    if (row > 0) triangle_row[row] = logf(row_pivot) / 2;
    if (row % 5 % 2) features[row / 5 * 2 + row % 5 / 2] = logf(mean + float(MEAN_OFFSET));
    features[MEAN_COUNT + row] = logf(variance) / 2;
  }
};

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2)
    compute_region_covariance(PYRAMID_PARAMETERS) {
  run_pyramid_stages<CovarianceStatistics>(PYRAMID_ARGUMENTS);
}
