// Computes the Haralick features of sliding windows that are means over pairs.
// CPU implementation: backends/numpy/haralick/window_features.py.
//
// Macros: those of the headers.
// Launch: one block per strip, direction group and plane, with one thread per column of levels that
//         a strip covers; 16 * WORD_COUNT bytes of shared memory per thread.
#include "common/common.cuh"
#include "common/sliding_window.cuh"
#include "haralick/pair_statistics.cuh"
#include "haralick/window_terms.cuh"

extern "C" __global__ void __launch_bounds__(512) compute_moment_maps(
    const u16* __restrict__ levels,  // (planes, span_height, pitch)
    GRID_PARAMETERS, const Offset* __restrict__ offsets,
    const u64* __restrict__ terms,  // (WORD_COUNT, 2 * LEVEL_COUNT)
    float* __restrict__ out) {      // (planes, GROUP_COUNT, OUTPUT_COUNT, rows, columns)
  extern __shared__ u64 shared[];
  const WindowGrid grid = GRID;
  const Strip strip(grid);
  const u16* plane = levels + i64(strip.layer / GROUP_COUNT) * span_height * pitch;
  offsets += strip.layer % GROUP_COUNT * DIRECTION_COUNT * OFFSETS_PER_TABLE;
  out += i64(strip.layer) * OUTPUT_COUNT * row_count * column_count;

  BoxSums<WORD_COUNT> sums = {grid, strip, shared, 0};
  const int column = sums.get_window_column();
  u64 totals[DIRECTION_COUNT][WORD_COUNT] = {};
  for (int row = strip.top; row < strip.bottom; ++row) {
    float values[DIRECTION_COUNT * FEATURE_COUNT];
#pragma unroll(DIRECTION_COUNT <= 4 ? DIRECTION_COUNT : 1)
    for (int direction = 0; direction < DIRECTION_COUNT; ++direction) {
#pragma unroll 1
      for (int offset_index = 0; offset_index < OFFSETS_PER_TABLE; ++offset_index) {
        const PairBox box(grid, offsets[direction * OFFSETS_PER_TABLE + offset_index]);
        sums.advance(plane, row, box.height, box.width, totals[direction],
                     [&](const u16* corner, u64* words) {
                       load_terms(terms, corner[box.first_offset], corner[box.second_offset],
                                  words);
                     });
      }
      if (column >= 0)
        compute_features(unpack_pair_sums(totals[direction]), values + direction * FEATURE_COUNT,
                         1);
    }
    if (column < 0) continue;
    const bool is_valid = is_center_valid(grid, plane, row, column);
#pragma unroll
    for (int k = 0; k < OUTPUT_COUNT; ++k) {
      const float value =
          combine_directions(values + OUTPUTS[k] / 2, FEATURE_COUNT, OUTPUTS[k] % 2);
      out[(i64(k) * row_count + row) * column_count + column] = is_valid ? value : get_nan();
    }
  }
}
