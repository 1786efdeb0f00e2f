// The linear sums of a window, packed into 64-bit words by backends/protocols/sliding_window.py.
//
// Macros: LEVEL_COUNT; TABLE_COUNT; OFFSETS_PER_TABLE; FIELD_LIST; WEIGHT_BITS; WORD_COUNT, of
//         which the first SUM_WORD_COUNT are indexed by a + b and the rest by |a - b|.
#include "common/common.cuh"
#include "common/sliding_window.cuh"
#include "haralick/pair_statistics.cuh"

enum Term { COUNT, TERM_ENUMERATORS };
struct Field {
  int word, shift, bit_count;
};
__device__ constexpr Field FIELDS[] = {FIELD_LIST};
constexpr int GROUP_COUNT = TABLE_COUNT / DIRECTION_COUNT, DISCARD_BIN = 2 * LEVEL_COUNT - 1;

__device__ __forceinline__ void load_terms(const u64* __restrict__ terms, int a, int b,
                                           u64* words) {
  const u32 sum = min(a + b, DISCARD_BIN),
            absolute_difference = sum == DISCARD_BIN ? DISCARD_BIN : max(a, b) - min(a, b);
#pragma unroll
  for (int w = 0; w < WORD_COUNT; ++w)
    words[w] = (terms + (w < SUM_WORD_COUNT ? sum : absolute_difference))[w * 2 * LEVEL_COUNT];
}

template <Term TERM>
__device__ __forceinline__ auto extract_field(const u64* words) {
  constexpr Field FIELD = FIELDS[TERM];
  const u64 value = words[FIELD.word] >> FIELD.shift & ((1ull << FIELD.bit_count) - 1);
  if constexpr (FIELD.bit_count < 32)
    return int(value);  // avoids 64-bit arithmetic
  else
    return i64(value);
}

__device__ __forceinline__ PairSums unpack_pair_sums(const u64* words) {
  constexpr float WEIGHT_SCALE = 1.f / (1 << WEIGHT_BITS);
  const int n = extract_field<COUNT>(words);
  const i64 absolute_differences = extract_field<ABSOLUTE_DIFFERENCES>(words),
            squared_differences = extract_field<SQUARED_DIFFERENCES>(words);
  const u32 pivot = __float2uint_rn(__fdividef(extract_field<FIRST>(words), max(n, 1)));
  const CentralPowerSums central(n, extract_field<FIRST>(words), extract_field<SECOND>(words),
                                 extract_field<THIRD>(words), extract_field<FOURTH>(words), pivot);
  PairSums pair_sums = {float(n), int(pivot)};
  pair_sums.first = int(central.first), pair_sums.second = central.second;
  pair_sums.third = central.third, pair_sums.fourth = central.fourth;
  pair_sums.absolute_differences = extract_field<ABSOLUTE_DIFFERENCES>(words);
  pair_sums.squared_differences = extract_field<SQUARED_DIFFERENCES>(words);
  pair_sums.inverse_squares = extract_field<INVERSE_SQUARES>(words) * WEIGHT_SCALE;
  pair_sums.homogeneous = extract_field<HOMOGENEOUS>(words) * WEIGHT_SCALE;
  pair_sums.inverses = extract_field<INVERSES>(words) * WEIGHT_SCALE;
  pair_sums.normalized = extract_field<NORMALIZED>(words) * WEIGHT_SCALE;
  pair_sums.normalized_squares = extract_field<NORMALIZED_SQUARES>(words) * WEIGHT_SCALE;
  pair_sums.cross_products = central.second - squared_differences;
  pair_sums.products = extract_field<SECOND>(words) - squared_differences;
  pair_sums.squared_deviations =
      __fdividef(squared_differences * n - absolute_differences * absolute_differences, n);
  return pair_sums;
}
