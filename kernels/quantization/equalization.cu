// The thresholds that equalize each plane. CPU implementation: backends/protocols/equalization.py.
//
// Thread i finds pivot i, the value of rank i * valid_count / level_count, by radix selection. Each
// pass counts the next digit of the pixels that share a pivot's prefix, so the plane is never
// sorted or copied. 8-bit pixels take one pass.
//
// Macros: PIXEL, the pixel type; KEY, the unsigned type of the same size; PIXEL_IS_FLOAT and
//         PIXEL_IS_SIGNED, 0 or 1.
// Launch: one block per plane, with at least `level_count` threads.
#include "common/common.cuh"

typedef KEY Key;
constexpr int KEY_BITS = 8 * sizeof(Key), DIGIT_BITS = KEY_BITS == 8 ? 8 : 4;
constexpr int DIGIT_COUNT = 1 << DIGIT_BITS, MAX_LEVEL_COUNT = 256;
constexpr bool IS_SINGLE_PASS = KEY_BITS == DIGIT_BITS;
constexpr bool IS_FLOAT = PIXEL_IS_FLOAT, IS_SIGNED = PIXEL_IS_SIGNED;
constexpr Key SIGN_BIT = Key(1) << (KEY_BITS - 1);

// Keys have the order of their values, and equal values have equal keys.
__device__ __forceinline__ Key convert_to_key(PIXEL value) {
  Key bits;
  memcpy(&bits, &value, sizeof bits);
  if (IS_FLOAT && value == 0) return SIGN_BIT;
  return IS_FLOAT && bits & SIGN_BIT ? ~bits : IS_SIGNED ? bits ^ SIGN_BIT : bits;
}

__device__ __forceinline__ PIXEL convert_to_value(Key key) {
  const Key bits = IS_FLOAT && !(key & SIGN_BIT) ? ~key : IS_SIGNED ? key ^ SIGN_BIT : key;
  PIXEL value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Returns the first index whose prefix is at least `prefix`, or the last index if there is none.
__device__ __forceinline__ int find_group(const Key* prefixes, int group_count, Key prefix) {
  int index = 0;
  for (int step = group_count > 1 ? 1 << (31 - __clz(group_count - 1)) : 0; step > 0; step /= 2)
    if (index + step < group_count && prefixes[index + step - 1] < prefix) index += step;
  return index;
}

extern "C" __global__ void __launch_bounds__(512)
    compute_equalizing_thresholds(const PIXEL* __restrict__ pixels,
                                  const u8* __restrict__ valid,  // (planes, area); may be null
                                  int area, int level_count,
                                  PIXEL* __restrict__ thresholds,     // (planes, level_count - 1)
                                  u8* __restrict__ minimum_levels) {  // (planes,)
  __shared__ u32 counts[DIGIT_COUNT * (IS_SINGLE_PASS ? 1 : MAX_LEVEL_COUNT)];  // (digits, groups)
  __shared__ Key prefixes[MAX_LEVEL_COUNT];                                     // ascending
  // A device may flush subnormal values, so the key before that of 0 is not a usable threshold.
  __shared__ u64 max_negative_key;
  const i64 plane = blockIdx.x;
  pixels += plane * area;
  if (valid) valid += plane * area;
  const int level = threadIdx.x;
  const bool has_pivot = level < level_count;
  if (level == 0) max_negative_key = 0;

  Key pivot = 0, thread_max_negative_key = 0;
  u32 valid_count = area, less_count = 0, equal_count = 0;
  for (int shift = KEY_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    const bool is_first_pass = IS_SINGLE_PASS || shift == KEY_BITS - DIGIT_BITS;
    const int group_count = is_first_pass ? 1 : level_count;
    if (has_pivot) prefixes[level] = pivot;
    for (int i = threadIdx.x; i < DIGIT_COUNT * group_count; i += blockDim.x) counts[i] = 0;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < area; i += blockDim.x) {
      const Key key = convert_to_key(pixels[i]), prefix = key >> shift >> DIGIT_BITS;
      if (valid && !valid[i]) continue;
      const int group = find_group(prefixes, group_count, prefix);
      if (is_first_pass || prefixes[group] == prefix)
        atomicAdd(counts + int(key >> shift & (DIGIT_COUNT - 1)) * group_count + group, 1u);
      if (IS_FLOAT && key < SIGN_BIT && key > thread_max_negative_key)
        thread_max_negative_key = key;
    }
    if (is_first_pass && thread_max_negative_key)
      atomicMax(&max_negative_key, u64(thread_max_negative_key));
    __syncthreads();
    if (has_pivot) {
      if (is_first_pass && valid) {
        valid_count = 0;
        for (int digit = 0; digit < DIGIT_COUNT; ++digit) valid_count += counts[digit];
      }
      const u32 rank = u64(level) * valid_count / level_count;
      const u32* group_counts = counts + find_group(prefixes, group_count, pivot);
      int digit = 0;
      for (; digit < DIGIT_COUNT - 1; ++digit) {
        if (less_count + group_counts[digit * group_count] > rank) break;
        less_count += group_counts[digit * group_count];
      }
      equal_count = group_counts[digit * group_count];
      pivot = pivot << DIGIT_BITS | digit;
    }
    __syncthreads();
  }
  if (!has_pivot) return;

  // Level i starts at pivot i, or at the next greater value.
  const int pivot_level =
      level_count * (2ull * less_count + equal_count) / (2ull * max(valid_count, 1u));
  const Key predecessor = IS_FLOAT && pivot == SIGN_BIT ? max_negative_key : pivot - 1;
  if (level == 0)
    minimum_levels[plane] = pivot_level;
  else
    thresholds[plane * (level_count - 1) + level - 1] =
        convert_to_value(pivot_level >= level && less_count ? predecessor : pivot);
}
