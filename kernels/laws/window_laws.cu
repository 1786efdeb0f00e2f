// Laws' statistics of sliding windows. CPU implementation: backends/numpy/laws/window_features.py.
//
// Let x be the response to the levels minus 128. The 64-bit running sums are: the count, with the
// absolute responses in the upper bits; x, x^2, x^3; x^4, which may overflow; and x^4 >>
// COARSE_BITS, which cannot. The fourth moment uses the exact sum unless it is too large.
//
// Macros: those of the headers; MASK_SIZE; STATISTIC_LIST, values of LawsStatistic; WORD_COUNT,
//         the number of running sums that they require; COUNT_BITS; COARSE_BITS.
// Launch: one block per strip, mask and plane, with one thread per column of levels that a strip
//         covers; 16 * WORD_COUNT bytes of shared memory per thread.
#include "common/common.cuh"
#include "common/sliding_window.cuh"
#include "laws/laws_powers.cuh"

__device__ constexpr int STATISTICS[] = {STATISTIC_LIST};
constexpr int STATISTIC_COUNT = sizeof(STATISTICS) / sizeof(int),
              MASK_COUNT = MASK_SIZE * MASK_SIZE;

__device__ __forceinline__ PowerSums<float> unpack_power_sums(const u64* totals, int bias) {
  const int n = totals[0] & ((1 << COUNT_BITS) - 1);
  const i64 s1 = totals[1], s2 = totals[2], s3 = totals[3];
  const int pivot = __float2int_rn(__fdividef(s1, max(n, 1)));
  const CentralPowerSums central(n, s1, s2, s3, totals[4], pivot);
  float fourth = central.fourth;
  if (WORD_COUNT == 6 && central.second > 1ll << 30) {  // otherwise `fourth` is below 2^60
    const double p = pivot,
                 lower_order_terms = p * (4.0 * s3 - p * (6.0 * s2 - p * (4.0 * s1 - p * n)));
    const double coarse_fourth = totals[5] * double(1 << COARSE_BITS) - lower_order_terms;
    if (coarse_fourth > 1ll << 62) fourth = coarse_fourth;
  }
  return {float(n),
          float(pivot + bias),
          float(central.first),
          float(central.second),
          float(central.third),
          fourth,
          float(totals[0] >> COUNT_BITS)};
}

extern "C" __global__ void __launch_bounds__(512) compute_laws_maps(
    const u16* __restrict__ levels,  // (planes, span_height, pitch)
    GRID_PARAMETERS,
    const int* __restrict__ vectors,  // (MASK_SIZE, MASK_SIZE)
    float* __restrict__ out) {        // (planes, MASK_COUNT, STATISTIC_COUNT, rows, columns)
  extern __shared__ u64 shared[];
  const WindowGrid grid = GRID;
  const Strip strip(grid);
  const u16* plane = levels + i64(strip.layer / MASK_COUNT) * span_height * pitch;
  out += i64(strip.layer) * STATISTIC_COUNT * row_count * column_count;
  int vertical[MASK_SIZE], horizontal[MASK_SIZE], vertical_sum = 0, horizontal_sum = 0;
#pragma unroll
  for (int i = 0; i < MASK_SIZE; ++i) {
    vertical_sum += vertical[i] = vectors[strip.layer % MASK_COUNT / MASK_SIZE * MASK_SIZE + i];
    horizontal_sum += horizontal[i] = vectors[strip.layer % MASK_SIZE * MASK_SIZE + i];
  }
  const int bias = 128 * vertical_sum * horizontal_sum;

  const auto compute_terms = [&](const u16* corner, u64* words) {
    int response = 0, level_bits = 0;
#pragma unroll
    for (int y = 0; y < MASK_SIZE; ++y) {
      int row_response = 0;
#pragma unroll
      for (int x = 0; x < MASK_SIZE; ++x)
        row_response += horizontal[x] * corner[y * pitch + x], level_bits |= corner[y * pitch + x];
      response += vertical[y] * row_response;
    }
    const int x = level_bits & INVALID_LEVEL ? 0 : response - bias;
    const i64 square = x * x,
              count_word = level_bits & INVALID_LEVEL ? 0 : 1 + (i64(abs(response)) << COUNT_BITS);
    const i64 terms[] = {
        count_word, x, square, square * x, square * square, square * square >> COARSE_BITS};
#pragma unroll
    for (int w = 0; w < WORD_COUNT; ++w) words[w] = terms[w];
  };

  BoxSums<WORD_COUNT> sums = {grid, strip, shared, 0};
  const int column = sums.get_window_column();
  u64 totals[6] = {};
  for (int row = strip.top; row < strip.bottom; ++row) {
    sums.advance(plane, row, height - MASK_SIZE + 1, width - MASK_SIZE + 1, totals, compute_terms);
    if (column < 0) continue;
    float statistics[LAWS_STATISTIC_COUNT];
    unpack_power_sums(totals, bias).compute_statistics(statistics);
    const bool is_valid = is_center_valid(grid, plane, row, column);
#pragma unroll
    for (int k = 0; k < STATISTIC_COUNT; ++k)
      out[(i64(k) * row_count + row) * column_count + column] =
          is_valid ? statistics[STATISTICS[k]] : get_nan();
  }
}
