// Quantiles of the gray levels of each plane. CPU implementation: backends/numpy/quantiles.py.
//
// One block counts and evaluates a plane. A few large planes would underutilize the device, so
// count_partial_histograms first distributes those over many blocks.
#include "common/common.cuh"

constexpr int BIN_COUNT = 256, BINS_PER_LANE = BIN_COUNT / WARP, LOADS_PER_ITERATION = 4;
constexpr u64 ALL_VALID_FLAGS = 0x0101010101010101ull;

// Counts this block's `partition` of a plane into `counts`, whose additional last bin receives
// invalid pixels and is never read. The whole block must call.
__device__ __forceinline__ void count_levels(const u8* __restrict__ pixels,
                                             const u8* __restrict__ valid, i64 plane, i64 area,
                                             BlockPartition partition, u32* counts) {
  for (int i = threadIdx.x; i < BIN_COUNT; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  pixels += plane * area;
  if (valid) valid += plane * area;
  // Whole words are loaded between an unaligned head and tail of at most seven pixels each.
  const int head_size = min(area, i64((8 - reinterpret_cast<u64>(pixels) % 8) % 8));
  const int word_count = (area - head_size) / 8, stride = partition.get_stride();
  const int thread_index = partition.get_first_index();
  const i64 border_index = thread_index + (thread_index < head_size ? 0 : 8ll * word_count);
  if (border_index < area && (!valid || valid[border_index]))
    atomicAdd(counts + pixels[border_index], 1u);
  for (int first = thread_index; first < word_count; first += LOADS_PER_ITERATION * stride) {
    u64 words[LOADS_PER_ITERATION];
#pragma unroll
    for (int i = 0; i < LOADS_PER_ITERATION; ++i)
      words[i] =
          reinterpret_cast<const u64*>(pixels + head_size)[min(first + i * stride, word_count - 1)];
#pragma unroll
    for (int i = 0; i < LOADS_PER_ITERATION; ++i) {
      const int index = first + i * stride;
      if (index >= word_count) break;
      const u64 flags = valid ? load_bytes(valid + head_size + 8ll * index, 8) : ALL_VALID_FLAGS;
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const u32 level = words[i] >> 8 * k & 255;
        atomicAdd(counts + (flags >> 8 * k & 1 ? level : BIN_COUNT), 1u);
      }
    }
  }
  __syncthreads();
}

// Replaces `counts` with their inclusive prefix sums. One whole warp must call.
__device__ __forceinline__ void accumulate_counts(u32* counts) {
  u32* bins = counts + threadIdx.x * BINS_PER_LANE;
  u32 prefix_sums[BINS_PER_LANE], lane_total = 0;
#pragma unroll
  for (int i = 0; i < BINS_PER_LANE; ++i) prefix_sums[i] = lane_total += bins[i];
  u32 total = lane_total;
#pragma unroll
  for (int step = 1; step < WARP; step *= 2) {
    const u32 previous = __shfl_up_sync(ALL_LANES, total, step);
    if (threadIdx.x >= step) total += previous;
  }
#pragma unroll
  for (int i = 0; i < BINS_PER_LANE; ++i) bins[i] = prefix_sums[i] + (total - lane_total);
  __syncwarp();
}

__device__ __forceinline__ double find_quantile(const u32* cumulative, double probability) {
  if (cumulative[BIN_COUNT - 1] == 0) return get_nan();
  const double rank = __dmul_rn(probability, cumulative[BIN_COUNT - 1]);
  const u32 min_count = ceil(rank);
  int level = 0;
#pragma unroll
  for (int step = BIN_COUNT / 2; step > 0; step /= 2)
    if (cumulative[level + step - 1] < min_count) level += step;
  const u32 count = cumulative[level] - (level ? cumulative[level - 1] : 0);
  return level + 0.5 - (cumulative[level] - rank) / count;
}

// Launch: blocks_per_plane blocks per plane.
extern "C" __global__ void count_partial_histograms(
    const u8* __restrict__ pixels, const u8* __restrict__ valid,  // (planes, area); may be null
    i64 area, int blocks_per_plane,
    u32* __restrict__ histograms) {  // (planes, blocks_per_plane, BIN_COUNT)
  __shared__ u32 counts[BIN_COUNT + 1];
  count_levels(pixels, valid, blockIdx.x / blocks_per_plane, area,
               get_block_partition(blocks_per_plane), counts);
  for (int i = threadIdx.x; i < BIN_COUNT; i += blockDim.x)
    histograms[i64(blockIdx.x) * BIN_COUNT + i] = counts[i];
}

// Launch: one block of full warps per plane.
extern "C" __global__ void compute_quantile_features(
    const u8* __restrict__ pixels, const u8* __restrict__ valid, i64 area, int blocks_per_plane,
    const u32* __restrict__ histograms,  // from count_partial_histograms, or null
    const double* __restrict__ probabilities, int probability_count,
    float* __restrict__ out) {  // (planes, 2 * probability_count - 1)
  __shared__ u32 counts[BIN_COUNT + 1];
  if (histograms) {
    histograms += i64(blockIdx.x) * blocks_per_plane * BIN_COUNT;
    for (int i = threadIdx.x; i < BIN_COUNT; i += blockDim.x) {
      u32 count = 0;
      for (int block = 0; block < blocks_per_plane; ++block)
        count += histograms[block * BIN_COUNT + i];
      counts[i] = count;
    }
    __syncthreads();
  } else {
    count_levels(pixels, valid, blockIdx.x, area, {0, 1}, counts);
  }
  if (threadIdx.x >= WARP) return;
  accumulate_counts(counts);
  out += i64(blockIdx.x) * (2 * probability_count - 1);
  for (int i = threadIdx.x; i < probability_count; i += WARP) {
    const double quantile = find_quantile(counts, probabilities[i]);
    out[i] = quantile;
    if (i + 1 < probability_count)
      out[probability_count + i] =
          logf(find_quantile(counts, probabilities[i + 1]) - quantile + GAP_OFFSET);
  }
}
