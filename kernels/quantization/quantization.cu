// Converts interleaved or planar pixels to planes of gray levels and to their opponent planes.
// CPU implementation: backends/numpy/quantization.py.
//
// A thread processes GROUP_SIZE pixels of every selected channel, so the previous channel's levels
// are still in registers for the opponent plane. Aligned planar or three-channel input is accessed
// with vector loads and stores. Other input is accessed by element, with the pixels of a thread
// blockDim.x apart so that the accesses of a warp coalesce.
//
// Macros:   PIXEL, the pixel type; METHOD, an enumerator of Method.
// Launch:   `blocks_per_tile` blocks per tile, with a thread per GROUP_SIZE pixels of a plane.
// Requires: each row of `thresholds` is ascending; `valid` contains only 0 and 1; the outputs are
//           8-byte aligned.
#include "common/common.cuh"
#include "quantization/pixel_strides.cuh"

// Thresholds of type PIXEL give exact levels without the float64 arithmetic of UNIFORM_FORMULA.
enum Method { BYTE_SCALING, THRESHOLD_SEARCH, UNIFORM_FORMULA };
enum Access { SCALAR, PLANAR_VECTOR, RGB_VECTOR };

constexpr int GROUP_SIZE = QUANTIZATION_GROUP_SIZE, MAX_LEVEL_COUNT = 256;
// Limits the registers, which SCALAR access would otherwise raise for the vector paths too.
constexpr int MIN_RESIDENT_BLOCKS = METHOD == UNIFORM_FORMULA || sizeof(PIXEL) > 2 ? 3 : 4;

struct alignas(sizeof(PIXEL) == 1 ? 8 : 16) PixelGroup {
  PIXEL values[GROUP_SIZE];
};

// Plane p of the selected channels uses row p % row_count.
struct Quantizer {
  const PIXEL* thresholds;   // (row_count, level_count - 1), for THRESHOLD_SEARCH
  const u8* minimum_levels;  // (row_count,), for THRESHOLD_SEARCH
  const double* ranges;      // (row_count, 2), for UNIFORM_FORMULA
  int row_count, level_count;

  // The whole block must call this function.
  __device__ __forceinline__ void compute_levels(u32 plane, const PixelGroup& group,
                                                 PIXEL* shared_thresholds, int* levels) const {
    if constexpr (METHOD == BYTE_SCALING) {
#pragma unroll
      for (int k = 0; k < GROUP_SIZE; ++k) levels[k] = int(group.values[k]) * level_count >> 8;
    } else if constexpr (METHOD == UNIFORM_FORMULA) {
      const double* range = ranges + i64(plane % row_count) * 2;
      const double low = range[0], high = range[1];
#pragma unroll
      for (int k = 0; k < GROUP_SIZE; ++k) {
        const double level = high > low ? (group.values[k] - low) * level_count / (high - low) : 0;
        levels[k] = level > 0 ? int(fmin(level, level_count - 1.0)) : 0;
      }
    } else {
      const i64 row = plane % row_count;
      const int max_level = level_count - 1, min_level = minimum_levels[row];
      const int first_step = 1 << (31 - __clz(max_level));
      // Padding with the last threshold can only give a level above max_level, which is clamped.
      __syncthreads();
      for (int i = threadIdx.x; i < 2 * first_step; i += blockDim.x)
        shared_thresholds[i] = thresholds[row * max_level + min(i, max_level - 1)];
      __syncthreads();
#pragma unroll
      for (int k = 0; k < GROUP_SIZE; ++k) levels[k] = 0;
      for (int step = first_step; step > 0; step /= 2)
#pragma unroll
        for (int k = 0; k < GROUP_SIZE; ++k)
          levels[k] += shared_thresholds[levels[k] + step - 1] < group.values[k] ? step : 0;
#pragma unroll
      for (int k = 0; k < GROUP_SIZE; ++k) levels[k] = max(min(levels[k], max_level), min_level);
    }
  }
};

// Packs GROUP_SIZE values in [0, 256) into one byte each.
__device__ __forceinline__ u64 pack_bytes(const int* values) {
  const auto pack_word = [](const int* v) {
    return __byte_perm(__byte_perm(v[0], v[1], 0x40), __byte_perm(v[2], v[3], 0x40), 0x5410);
  };
  return u64(pack_word(values + 4)) << 32 | pack_word(values);
}

// The pixels of one thread. Indices are relative to `block_start`, the block's first pixel in a
// plane. Loads beyond the end of the plane are clamped, and stores are skipped.
template <Access ACCESS>
struct GroupAccessor {
  int area, block_start;

  __device__ int get_index(int k) const {
    return ACCESS == SCALAR ? k * blockDim.x + threadIdx.x : GROUP_SIZE * threadIdx.x + k;
  }
  __device__ int get_clamped_index(int k) const {
    return min(get_index(k), area - block_start - (ACCESS == SCALAR ? 1 : GROUP_SIZE));
  }

  __device__ u64 load_bytes(const u8* planes, i64 plane) const {
    const u8* source = planes + plane * area + block_start;
    if constexpr (ACCESS == SCALAR) {
      int values[GROUP_SIZE];
#pragma unroll
      for (int k = 0; k < GROUP_SIZE; ++k) values[k] = source[get_clamped_index(k)];
      return pack_bytes(values);
    } else {
      return *reinterpret_cast<const u64*>(source + get_clamped_index(0));
    }
  }

  // Does nothing if `planes` is null.
  __device__ void store_bytes(u8* planes, i64 plane, u64 bytes) const {
    if (!planes) return;
    u8* target = planes + plane * area + block_start;
    if constexpr (ACCESS == SCALAR) {
#pragma unroll
      for (int k = 0; k < GROUP_SIZE; ++k)
        if (get_index(k) < area - block_start) target[get_index(k)] = bytes >> 8 * k;
    } else if (get_index(0) < area - block_start) {
      *reinterpret_cast<u64*>(target + get_index(0)) = bytes;
    }
  }
};

template <int CHANNEL>
__device__ __forceinline__ PixelGroup extract_channel(const PixelGroup* rgb) {
  PixelGroup group;
#pragma unroll
  for (int k = 0; k < GROUP_SIZE; ++k)
    group.values[k] = rgb[(3 * k + CHANNEL) / GROUP_SIZE].values[(3 * k + CHANNEL) % GROUP_SIZE];
  return group;
}

// One load instruction per 8 or 16 bytes; a plain copy of the struct may be split by element.
__device__ __forceinline__ PixelGroup load_pixel_group(const PIXEL* source) {
  PixelGroup group;
  if constexpr (sizeof(PIXEL) == 1) {
    const u64 bytes = *reinterpret_cast<const u64*>(source);
    memcpy(&group, &bytes, sizeof group);
  } else {
    uint4 vectors[(sizeof group + 15) / 16];
#pragma unroll
    for (int i = 0; i < int(sizeof group / 16); ++i)
      vectors[i] = reinterpret_cast<const uint4*>(source)[i];
    memcpy(&group, vectors, sizeof group);
  }
  return group;
}

struct Input {
  const PIXEL* pixels;
  PixelStrides strides;
  const u8* valid;
  const int* channels;
  int area, channel_count, selected_count, blocks_per_tile;
};

struct Output {
  u8 *levels, *valid;
};

template <Access ACCESS>
__device__ __forceinline__ void quantize_group(const Input& input, const Quantizer& quantizer,
                                               PIXEL* shared_thresholds, Output plain,
                                               Output extended) {
  const u32 tile = blockIdx.x / input.blocks_per_tile;
  const int block_start = blockIdx.x % input.blocks_per_tile * blockDim.x * GROUP_SIZE;
  const GroupAccessor<ACCESS> accessor = {input.area, block_start};
  const PIXEL* pixels =
      input.pixels + tile * input.strides.tile + i64(block_start) * input.strides.pixel;

  PixelGroup rgb[3];
  if (ACCESS == RGB_VECTOR)
#pragma unroll
    for (int i = 0; i < 3; ++i)
      rgb[i] = load_pixel_group(pixels + 3 * accessor.get_clamped_index(0) + i * GROUP_SIZE);

  int previous_levels[GROUP_SIZE] = {};
  u64 previous_valid = 0;
#pragma unroll 1
  for (int index = 0; index < input.selected_count; ++index) {
    const int channel = input.channels ? input.channels[index] : index;
    const PIXEL* source = pixels + channel * input.strides.channel;
    PixelGroup group;
    if (ACCESS == RGB_VECTOR) {
      group = channel == 0   ? extract_channel<0>(rgb)
              : channel == 1 ? extract_channel<1>(rgb)
                             : extract_channel<2>(rgb);
    } else if (ACCESS == PLANAR_VECTOR) {
      group = load_pixel_group(source + accessor.get_clamped_index(0));
    } else {
#pragma unroll
      for (int k = 0; k < GROUP_SIZE; ++k)
        group.values[k] = source[accessor.get_clamped_index(k) * input.strides.pixel];
    }
    const i64 input_plane = i64(tile) * input.channel_count + channel;
    const u64 valid = input.valid ? accessor.load_bytes(input.valid, input_plane) : 0;

    const u32 plane = tile * input.selected_count + index;
    int levels[GROUP_SIZE];
    quantizer.compute_levels(plane, group, shared_thresholds, levels);
    const u64 packed_levels = pack_bytes(levels);
    accessor.store_bytes(plain.levels, plane, packed_levels);
    accessor.store_bytes(plain.valid, plane, valid);
    if (!extended.levels) continue;

    const i64 extended_plane = i64(tile) * (2 * input.selected_count - 1) + index;
    accessor.store_bytes(extended.levels, extended_plane, packed_levels);
    accessor.store_bytes(extended.valid, extended_plane, valid);
    if (index > 0) {
      int differences[GROUP_SIZE];
#pragma unroll
      for (int k = 0; k < GROUP_SIZE; ++k)
        differences[k] = max(min(previous_levels[k] - levels[k] + quantizer.level_count / 2,
                                 quantizer.level_count - 1),
                             0);
      const i64 opponent_plane = extended_plane + input.selected_count - 1;
      accessor.store_bytes(extended.levels, opponent_plane, pack_bytes(differences));
      accessor.store_bytes(extended.valid, opponent_plane, previous_valid & valid);
    }
#pragma unroll
    for (int k = 0; k < GROUP_SIZE; ++k) previous_levels[k] = levels[k];
    previous_valid = valid;
  }
}

// `channels`, `valid` and each output may be null.
extern "C" __global__ void __launch_bounds__(256, MIN_RESIDENT_BLOCKS) quantize_planes(
    const PIXEL* __restrict__ pixels, int pixel_stride,  // see get_pixel_strides
    const u8* __restrict__ valid,                        // (tiles, channel_count, area)
    int area, int channel_count, int blocks_per_tile, const int* __restrict__ channels,
    int selected_count,  // (selected_count,)
    const PIXEL* __restrict__ thresholds, const u8* __restrict__ minimum_levels,
    const double* __restrict__ ranges, int row_count, int level_count,
    u8* __restrict__ plain_levels,  // (tiles, selected_count, area)
    u8* __restrict__ plain_valid,
    u8* __restrict__ extended_levels,  // (tiles, 2 * selected_count - 1, area), opponents last
    u8* __restrict__ extended_valid) {
  __shared__ PIXEL shared_thresholds[MAX_LEVEL_COUNT];
  const PixelStrides strides = get_pixel_strides(area, channel_count, pixel_stride);
  const Input input = {pixels, strides,       valid,          channels,
                       area,   channel_count, selected_count, blocks_per_tile};
  const Quantizer quantizer = {thresholds, minimum_levels, ranges, row_count, level_count};
  const Output plain = {plain_levels, plain_valid}, extended = {extended_levels, extended_valid};
  const bool is_aligned = area % GROUP_SIZE == 0 &&
                          reinterpret_cast<u64>(pixels) % alignof(PixelGroup) == 0 &&
                          reinterpret_cast<u64>(valid) % GROUP_SIZE == 0;
  // Three groups of 8-byte pixels would require too many registers.
  const bool is_rgb = pixel_stride == 3 && sizeof(PIXEL) <= 4;
  if (is_aligned && pixel_stride == 1)
    quantize_group<PLANAR_VECTOR>(input, quantizer, shared_thresholds, plain, extended);
  else if (is_aligned && is_rgb)
    quantize_group<RGB_VECTOR>(input, quantizer, shared_thresholds, plain, extended);
  else
    quantize_group<SCALAR>(input, quantizer, shared_thresholds, plain, extended);
}
