// Class scores from transformed feature rows. CPU implementation: backends/numpy/classifiers.py.
//
// The summation order of an output depends on neither the row count nor the row index, so a row has
// the same scores in every batch.
//
// Macros: REAL, float or double; STAGE_DEPTH; DIRECTION_COUNT; ROWS_PER_WARP; CLASSES_PER_WARP.
#include "common/common.cuh"

constexpr int VECTOR_SIZE = 16 / sizeof(REAL);
constexpr int THREAD_TILE = 2 * VECTOR_SIZE, BLOCK_TILE = 16 * THREAD_TILE;
constexpr int VECTORS_PER_TILE_ROW = BLOCK_TILE / VECTOR_SIZE;
constexpr int VECTORS_PER_STAGE_ROW = STAGE_DEPTH / VECTOR_SIZE;
constexpr int LOADS_PER_THREAD = STAGE_DEPTH * VECTORS_PER_TILE_ROW / PRODUCT_THREAD_COUNT;
// Sums in float have two levels, with this many stages per partial sum. For 400 terms the rounding
// error is a fifth of that of a single running sum.
constexpr bool HAS_TWO_LEVELS = sizeof(REAL) == sizeof(float);
constexpr int STAGES_PER_PARTIAL_SUM = 3;

struct alignas(16) Vector {
  REAL elements[VECTOR_SIZE];
};

// products = left @ right. A block computes BLOCK_TILE x BLOCK_TILE outputs, and a thread computes
// 2 x 2 squares of VECTOR_SIZE x VECTOR_SIZE. Shared memory is double-buffered: the global loads of
// the next stage are in flight while the current stage is multiplied.
//
// Launch:   PRODUCT_THREAD_COUNT threads per block; one block per output tile, in row-major order.
// Requires: depth % STAGE_DEPTH == 0; column_count % BLOCK_TILE == 0; 16-byte aligned arrays.
extern "C" __global__ void __launch_bounds__(PRODUCT_THREAD_COUNT, HAS_TWO_LEVELS ? 1 : 2)
    multiply_matrices(const Vector* __restrict__ left,   // (row_count, depth)
                      const Vector* __restrict__ right,  // (depth, column_count)
                      i64 row_count, int depth, int column_count,
                      Vector* __restrict__ products) {  // (row_count, column_count)
  // left_tiles is transposed; its padding reduces the bank conflicts of the transposing stores.
  __shared__ Vector left_tiles[2][STAGE_DEPTH][VECTORS_PER_TILE_ROW + 1];
  __shared__ Vector right_tiles[2][STAGE_DEPTH][VECTORS_PER_TILE_ROW];
  const int column_tile_count = column_count / BLOCK_TILE, stage_count = depth / STAGE_DEPTH;
  const int vectors_per_row = column_count / VECTOR_SIZE;
  const i64 first_row = i64(blockIdx.x / column_tile_count) * BLOCK_TILE;
  const int first_vector = blockIdx.x % column_tile_count * VECTORS_PER_TILE_ROW;
  // A warp covers 4 x 8 of the 16 x 16 threads, so its shared loads are conflict-free broadcasts.
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const int thread_row = warp / 2 * 4 + lane / 16 * 2 + lane % 2;
  const int thread_column = warp % 2 * 8 + lane / 2 % 8;

  const Vector *left_pointers[LOADS_PER_THREAD], *right_pointers[LOADS_PER_THREAD];
  Vector left_prefetch[LOADS_PER_THREAD], right_prefetch[LOADS_PER_THREAD];
#pragma unroll
  for (int load = 0; load < LOADS_PER_THREAD; ++load) {
    const int index = load * PRODUCT_THREAD_COUNT + threadIdx.x;
    const i64 row = min(first_row + index / VECTORS_PER_STAGE_ROW, row_count - 1);
    left_pointers[load] = left + row * (depth / VECTOR_SIZE) + index % VECTORS_PER_STAGE_ROW;
    right_pointers[load] = right + i64(index / VECTORS_PER_TILE_ROW) * vectors_per_row +
                           first_vector + index % VECTORS_PER_TILE_ROW;
  }
  const auto prefetch_stage = [&]() {
#pragma unroll
    for (int load = 0; load < LOADS_PER_THREAD; ++load) {
      left_prefetch[load] = *left_pointers[load];
      right_prefetch[load] = *right_pointers[load];
      left_pointers[load] += VECTORS_PER_STAGE_ROW;
      right_pointers[load] += i64(STAGE_DEPTH) * vectors_per_row;
    }
  };
  const auto store_stage = [&](int buffer) {
#pragma unroll
    for (int load = 0; load < LOADS_PER_THREAD; ++load) {
      const u32 index = load * PRODUCT_THREAD_COUNT + threadIdx.x;
      const u32 row = index / VECTORS_PER_STAGE_ROW;
      const u32 first_k = index % VECTORS_PER_STAGE_ROW * VECTOR_SIZE;
#pragma unroll
      for (int k = 0; k < VECTOR_SIZE; ++k)
        left_tiles[buffer][first_k + k][row / VECTOR_SIZE].elements[row % VECTOR_SIZE] =
            left_prefetch[load].elements[k];
      right_tiles[buffer][index / VECTORS_PER_TILE_ROW][index % VECTORS_PER_TILE_ROW] =
          right_prefetch[load];
    }
  };

  REAL sums[THREAD_TILE][THREAD_TILE] = {};
  prefetch_stage();
  store_stage(0);
  __syncthreads();
  for (int stage = 0; stage < stage_count;) {
    REAL partial_sums[THREAD_TILE][THREAD_TILE] = {};
    const int end_stage = min(stage + STAGES_PER_PARTIAL_SUM, stage_count);
#pragma unroll 1
    for (; stage < end_stage; ++stage) {
      const int buffer = stage & 1;
      const bool has_next_stage = stage + 1 < stage_count;
      if (has_next_stage) prefetch_stage();
#pragma unroll
      for (int k = 0; k < STAGE_DEPTH; ++k) {
        const Vector *left_row = left_tiles[buffer][k], *right_row = right_tiles[buffer][k];
        const Vector a[2] = {left_row[thread_row], left_row[thread_row + 16]};
        const Vector b[2] = {right_row[thread_column], right_row[thread_column + 16]};
#pragma unroll
        for (int i = 0; i < THREAD_TILE; ++i)
#pragma unroll
          for (int j = 0; j < THREAD_TILE; ++j)
            (HAS_TWO_LEVELS ? partial_sums : sums)[i][j] +=
                a[i / VECTOR_SIZE].elements[i % VECTOR_SIZE] *
                b[j / VECTOR_SIZE].elements[j % VECTOR_SIZE];
      }
      if (has_next_stage) store_stage(buffer ^ 1);
      __syncthreads();
    }
    if (HAS_TWO_LEVELS) {
#pragma unroll
      for (int i = 0; i < THREAD_TILE; ++i)
#pragma unroll
        for (int j = 0; j < THREAD_TILE; ++j) sums[i][j] += partial_sums[i][j];
    }
  }

#pragma unroll
  for (int i = 0; i < THREAD_TILE; ++i) {
    const i64 row = first_row + (i / VECTOR_SIZE * 16 + thread_row) * VECTOR_SIZE + i % VECTOR_SIZE;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vector output;
#pragma unroll
      for (int j = 0; j < VECTOR_SIZE; ++j) output.elements[j] = sums[i][half * VECTOR_SIZE + j];
      if (row < row_count)
        products[row * vectors_per_row + first_vector + half * 16 + thread_column] = output;
    }
  }
}

// Returns the sum of the squares of `count` values in every lane. The whole warp must call.
__device__ __forceinline__ double sum_squares(const REAL* __restrict__ values, int count) {
  double sum = 0;
#pragma unroll 8
  for (int i = threadIdx.x % WARP; i < count; i += WARP) sum += double(values[i]) * values[i];
  return reduce_sum<WARP>(sum);
}

// The scores of RbfParameters, in double. A warp computes ROWS_PER_WARP x CLASSES_PER_WARP scores,
// and its lanes divide the landmarks. The warps of a block read the same weights.
//
// Launch: 128 threads per block; one block per (row group, class group), in row-major order.
extern "C" __global__ void __launch_bounds__(128, 3) compute_rbf_scores(
    const REAL* __restrict__ values,    // (row_count, depth)
    const REAL* __restrict__ products,  // (row_count, column_count): landmarks, directions, axes
    i64 row_count, int depth, int column_count, int landmark_count, int axis_count, int class_count,
    const double* __restrict__ coordinates, const double* __restrict__ offsets,
    const double* __restrict__ weights,  // (classes, landmark_count), padded to full class groups
    const double* __restrict__ intercepts,
    double* __restrict__ scores) {  // (row_count, class_count)
  const int group_count = (class_count + CLASSES_PER_WARP - 1) / CLASSES_PER_WARP;
  const int first_class = blockIdx.x % group_count * CLASSES_PER_WARP, lane = threadIdx.x % WARP;
  const i64 first_row =
      (i64(blockIdx.x / group_count) * blockDim.x + threadIdx.x) / WARP * ROWS_PER_WARP;
  if (first_row >= row_count) return;
  weights += i64(first_class) * landmark_count;

  const REAL* product_rows[ROWS_PER_WARP];
  REAL prefetch[ROWS_PER_WARP];
  double squared_norms[ROWS_PER_WARP], projections[ROWS_PER_WARP][DIRECTION_COUNT];
  double sums[ROWS_PER_WARP][CLASSES_PER_WARP] = {};
#pragma unroll
  for (int i = 0; i < ROWS_PER_WARP; ++i) {
    const i64 row = min(first_row + i, row_count - 1);
    product_rows[i] = products + row * column_count;
    prefetch[i] = product_rows[i][lane];
    squared_norms[i] = sum_squares(values + row * depth, depth) -
                       sum_squares(product_rows[i] + landmark_count + DIRECTION_COUNT, axis_count);
#pragma unroll
    for (int d = 0; d < DIRECTION_COUNT; ++d)
      projections[i][d] = product_rows[i][landmark_count + d];
  }
#pragma unroll 1
  for (int landmark = lane; landmark < landmark_count; landmark += WARP) {
    double similarities[ROWS_PER_WARP];
#pragma unroll
    for (int i = 0; i < ROWS_PER_WARP; ++i) {
      similarities[i] = prefetch[i] + offsets[landmark] - squared_norms[i];
#pragma unroll
      for (int d = 0; d < DIRECTION_COUNT; ++d)
        similarities[i] =
            fma(projections[i][d], coordinates[d * landmark_count + landmark], similarities[i]);
      prefetch[i] = product_rows[i][min(landmark + WARP, landmark_count - 1)];
    }
#pragma unroll
    for (int i = 0; i < ROWS_PER_WARP; ++i) similarities[i] = exp(similarities[i]);
#pragma unroll
    for (int j = 0; j < CLASSES_PER_WARP; ++j) {
      const double weight = weights[j * landmark_count + landmark];
#pragma unroll
      for (int i = 0; i < ROWS_PER_WARP; ++i) sums[i][j] = fma(similarities[i], weight, sums[i][j]);
    }
  }
#pragma unroll
  for (int i = 0; i < ROWS_PER_WARP; ++i)
#pragma unroll
    for (int j = 0; j < CLASSES_PER_WARP; ++j) {
      if (first_row + i >= row_count || first_class + j >= class_count) continue;
      const double sum = reduce_sum<WARP>(sums[i][j]);
      if (lane == 0)
        scores[(first_row + i) * class_count + first_class + j] = sum + intercepts[first_class + j];
    }
}
