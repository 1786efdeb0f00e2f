// The valid-tile rule, and the conversion of class scores to indices and probabilities.
// CPU implementation: backends/numpy/classifiers.py.
//
// Launch, for kernels with VALIDITY_PARAMETERS: threads_per_tile threads per tile. That is either
// one warp, in blocks of any number of warps, or one block.
#include "common/common.cuh"

// The fields of TileValidity. A null float_table or mask skips that test; if areas is null, every
// tile has `area` pixels. mask is (tile_count, channel_count, plane_size), with bytes of 0 or 1.
#define VALIDITY_PARAMETERS                                                                       \
  i64 tile_count, int threads_per_tile, const float *__restrict__ float_table, int feature_count, \
      const u8 *__restrict__ mask, int channel_count, i64 plane_size,                             \
      const int *__restrict__ channels, int selected_count, const i64 *__restrict__ areas,        \
      i64 area, double min_valid
#define VALIDITY_ARGUMENTS                                                                   \
  tile_count, threads_per_tile, float_table, feature_count, mask, channel_count, plane_size, \
      channels, selected_count, areas, area, min_valid

struct alignas(16) MaskVector {
  u64 low, high;
};

// Returns this thread's partial count of nonzero bytes in `plane`, which may be unaligned.
__device__ i64 count_valid_pixels(const u8* plane, i64 size, int thread_index, int thread_count) {
  const i64 head_size = min(size, i64((16 - reinterpret_cast<u64>(plane) % 16) % 16));
  const i64 vector_count = (size - head_size) / 16, tail_start = head_size + vector_count * 16;
  const MaskVector* vectors = reinterpret_cast<const MaskVector*>(plane + head_size);
  i64 count = thread_index < head_size ? plane[thread_index] : 0;
  if (tail_start + thread_index < size) count += plane[tail_start + thread_index];
#pragma unroll 4
  for (i64 i = thread_index; i < vector_count; i += thread_count) {
    const MaskVector vector = vectors[i];
    count += __popcll(vector.low | vector.high << 1);
  }
  return count;
}

// All threads of the tile must call, and all receive the result.
__device__ bool is_valid_tile(i64 tile, VALIDITY_PARAMETERS) {
  __shared__ i64 warp_counts[WARP];
  const int lane = threadIdx.x % WARP;
  bool has_features = !float_table;
  for (int start = 0; start < feature_count && !has_features; start += WARP) {
    const float feature = float_table[tile * feature_count + min(start + lane, feature_count - 1)];
    has_features = __any_sync(ALL_LANES, feature == feature);
  }
  if (!mask) return has_features;
  i64 count = 0;
  for (int i = 0; i < selected_count; ++i)
    count += count_valid_pixels(mask + (tile * channel_count + channels[i]) * plane_size,
                                plane_size, threadIdx.x % threads_per_tile, threads_per_tile);
  count = reduce_sum<WARP>(count);
  if (threads_per_tile > WARP) {
    if (lane == 0) warp_counts[threadIdx.x / WARP] = count;
    __syncthreads();
    count = reduce_sum<WARP>(lane < threads_per_tile / WARP ? warp_counts[lane] : 0);
  }
  return has_features && count >= (areas ? areas[tile] : area) * selected_count * min_valid;
}

__device__ __forceinline__ i64 get_tile_index(int threads_per_tile) {
  return threads_per_tile == WARP ? get_global_thread_index() / WARP : i64(blockIdx.x);
}

// Exactly one of indices, float32_output and float64_output is not null.
extern "C" __global__ void __launch_bounds__(512) compute_predictions(
    VALIDITY_PARAMETERS, const double* __restrict__ scores,  // (tile_count, class_count)
    int class_count, const float* __restrict__ novelty,      // may be null; adds an output column
    i64* __restrict__ indices,
    float* __restrict__ float32_output,  // (tile_count, has_index_column + class_count)
    int has_index_column, double* __restrict__ float64_output) {  // (tile_count, class_count)
  const i64 tile = get_tile_index(threads_per_tile);
  if (tile >= tile_count) return;
  scores += tile * class_count;
  const bool is_valid = is_valid_tile(tile, VALIDITY_ARGUMENTS) && scores[0] == scores[0];
  if (threads_per_tile > WARP && threadIdx.x >= WARP) return;
  const int lane = threadIdx.x % WARP;

  double max_score = scores[0];
  int best_index = 0;
  for (int i = lane; i < class_count; i += WARP)
    if (scores[i] > max_score) max_score = scores[i], best_index = i;
#pragma unroll
  for (int step = WARP / 2; step > 0; step /= 2) {
    const double score = __shfl_xor_sync(ALL_LANES, max_score, step);
    const int index = __shfl_xor_sync(ALL_LANES, best_index, step);
    if (score > max_score || (score == max_score && index < best_index))
      max_score = score, best_index = index;
  }
  if (!is_valid) best_index = UNLABELED;
  if (indices) {
    if (lane == 0) indices[tile] = best_index;
    return;
  }

  double sum = 0;
  for (int i = lane; i < class_count; i += WARP) sum += exp(scores[i] - max_score);
  sum = reduce_sum<WARP>(sum);
  const i64 row_start = tile * (has_index_column + class_count + (novelty != nullptr));
  if (has_index_column && lane == 0) float32_output[row_start] = best_index;
  if (novelty && lane == 0)
    float32_output[row_start + has_index_column + class_count] =
        is_valid ? novelty[tile] : get_nan();
  for (int i = lane; i < class_count; i += WARP) {
    const double probability = is_valid ? exp(scores[i] - max_score) / sum : get_nan();
    if (float64_output)
      float64_output[row_start + i] = probability;
    else
      float32_output[row_start + has_index_column + i] = float(probability);
  }
}

// Copies a table of 32-bit elements. The additional column is nonzero both as float and as int.
extern "C" __global__ void __launch_bounds__(512) append_validity_column(
    VALIDITY_PARAMETERS, const u32* __restrict__ table,  // (tile_count, feature_count)
    u32* __restrict__ output) {                          // (tile_count, feature_count + 1)
  constexpr u32 FLOAT_ONE_BITS = 0x3f800000;
  const i64 tile = get_tile_index(threads_per_tile);
  if (tile >= tile_count) return;
  const u32 flag = is_valid_tile(tile, VALIDITY_ARGUMENTS) ? FLOAT_ONE_BITS : 0;
  for (int i = threadIdx.x % threads_per_tile; i <= feature_count; i += threads_per_tile)
    output[tile * (feature_count + 1) + i] =
        i < feature_count ? table[tile * feature_count + i] : flag;
}

// Launch: one thread per score.
extern "C" __global__ void compute_mean_costs(
    i64 score_count, const i64* __restrict__ sums,                   // (row_count, class_count + 1)
    int class_count, double divisor, double* __restrict__ scores) {  // (row_count, class_count)
  const i64 index = get_global_thread_index();
  if (index >= score_count) return;
  const i64 row = index / class_count, pair_count = sums[row * (class_count + 1) + class_count];
  scores[index] = pair_count > 0 ? sums[index + row] / (pair_count * divisor) : get_nan();
}
