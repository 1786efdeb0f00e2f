// Computes the Haralick features of sliding windows if any of them requires a count table.
// CPU implementation: backends/numpy/haralick/window_features.py and window_counts.py.
//
// A thread processes one direction of one column of windows, and updates its table incrementally.
// The table is never scanned: each count update changes the sums by a delta that depends on the old
// count. The cost is two updates per column of the box. The table is private to the thread. In
// device memory, updates are nevertheless atomics, because independent atomics are pipelined.
//
// Macros: those of the headers; BLOCK_SIZE; WINDOW_WIDTH; MIN_BOX_WIDTH, over all offsets;
//         COUNT_TYPE, u8, u16 or u32; SQUARE_SUM_TYPE, int or i64; LOG_BITS; WORDS_PER_TABLE;
//         USES_SHARED_TABLES; and the first cell of each table section, or -1: SUMS_OFFSET,
//         ABSOLUTE_DIFFERENCES_OFFSET, DIFFERENCES_OFFSET, MATRIX_OFFSET, MARGINAL_OFFSET, and
//         COUNT_HISTOGRAM_OFFSET for the number of matrix cells with each count.
// Launch: as compute_moment_maps, but with one thread per direction and window column of a strip;
//         FEATURE_COUNT words of shared memory per thread, plus WORDS_PER_TABLE if
//         USES_SHARED_TABLES.
#include "common/common.cuh"
#include "common/sliding_window.cuh"
#include "haralick/pair_statistics.cuh"
#include "haralick/window_terms.cuh"

struct EntropySums {
  i64 n_log_n_sum;
  SQUARE_SUM_TYPE square_sum;
};

struct CountTable {
  typedef COUNT_TYPE Count;
  static constexpr u32 COUNT_BITS = 8 * sizeof(Count), CELLS_PER_WORD = 32 / COUNT_BITS;
  u32* words;                              // stride BLOCK_SIZE, so each thread uses one bank
  const i64* __restrict__ n_log_n_deltas;  // from n - 1 to n; 0 for n = 0
  EntropySums sums, absolute_differences, differences, matrix, marginal;
  int max_count;

  __device__ Count& get_count(u32 cell) const {
    constexpr u32 SKIPPED_CELLS = (BLOCK_SIZE - 1) * CELLS_PER_WORD;  // of the other threads
    return reinterpret_cast<Count*>(words)[cell + cell / CELLS_PER_WORD * SKIPPED_CELLS];
  }

  // Adds `delta` to `cell`, and returns the old count.
  __device__ int increment_cell(u32 cell, int delta) {
    if constexpr (USES_SHARED_TABLES) {
      const int old_count = get_count(cell);
      get_count(cell) = old_count + delta;
      return old_count;
    } else {
      const u32 shift = cell % CELLS_PER_WORD * COUNT_BITS;
      return Count(atomicAdd(words + cell / CELLS_PER_WORD * BLOCK_SIZE, u32(delta) << shift) >>
                   shift);
    }
  }

  // `sign` is the constant 1 or -1. Returns the maximum of the old and new counts, or 0 if the
  // pair is invalid.
  __device__ int update_count(EntropySums& entropy_sums, int cell, int sign, bool is_valid,
                              int weight = 1) {
    const int old_count = increment_cell(is_valid ? cell : 0, is_valid ? sign : 0),
              n = is_valid ? old_count + (sign > 0) : 0;
    entropy_sums.n_log_n_sum += sign > 0 ? n_log_n_deltas[n] : -n_log_n_deltas[n];
    entropy_sums.square_sum += sign * weight * (2 * n - is_valid);
    return n;
  }

  __device__ void update_pair(int a, int b, int sign) {
    const bool is_valid = a + b < INVALID_LEVEL;
    const int high = max(a, b), low = min(a, b);
    if constexpr (SUMS_OFFSET >= 0) update_count(sums, SUMS_OFFSET + a + b, sign, is_valid);
    if constexpr (ABSOLUTE_DIFFERENCES_OFFSET >= 0)
      update_count(absolute_differences, ABSOLUTE_DIFFERENCES_OFFSET + high - low, sign, is_valid);
    if constexpr (DIFFERENCES_OFFSET >= 0)
      update_count(differences, DIFFERENCES_OFFSET + LEVEL_COUNT - 1 + a - b, sign, is_valid);
    if constexpr (MARGINAL_OFFSET >= 0) {
      update_count(marginal, MARGINAL_OFFSET + a, sign, is_valid);
      update_count(marginal, MARGINAL_OFFSET + b, sign, is_valid);
    }
    if constexpr (MATRIX_OFFSET >= 0) {
      const int weight = 1 + (a == b);
      const int n =
          update_count(matrix, MATRIX_OFFSET + high * (high + 1) / 2 + low, sign, is_valid, weight);
      if (COUNT_HISTOGRAM_OFFSET >= 0 && is_valid) {
        increment_cell(COUNT_HISTOGRAM_OFFSET + weight * n, sign);
        if (n > 1) increment_cell(COUNT_HISTOGRAM_OFFSET + weight * (n - 1), -sign);
        max_count = max(max_count, weight * n);
      }
    }
  }

  __device__ void write_histogram_sums(PairSums& pair_sums, int diagonal_count,
                                       const i64* __restrict__ n_log_n) {
    constexpr float LOG_SCALE = 1.f / (1ll << LOG_BITS);
    const int pair_count = pair_sums.pair_count;
    const i64 total_n_log_n = n_log_n[pair_count];
    pair_sums.sum_entropy = max(total_n_log_n - sums.n_log_n_sum, 0ll) * LOG_SCALE;
    pair_sums.sum_energy = sums.square_sum;
    pair_sums.absolute_difference_entropy =
        max(total_n_log_n - absolute_differences.n_log_n_sum, 0ll) * LOG_SCALE;
    pair_sums.difference_entropy = max(total_n_log_n - differences.n_log_n_sum, 0ll) * LOG_SCALE;
    pair_sums.difference_energy = differences.square_sum;
    // An off-diagonal cell represents two cells of half its count, which adds one bit per pair.
    const i64 matrix_bits = max(total_n_log_n - matrix.n_log_n_sum, 0ll) +
                            (i64(pair_count - diagonal_count) << LOG_BITS);
    pair_sums.matrix_entropy = __fdividef(matrix_bits * LOG_SCALE, pair_sums.pair_count);
    pair_sums.matrix_energy = matrix.square_sum;
    if constexpr (MARGINAL_OFFSET >= 0) {
      const i64 marginal_bits = n_log_n[2 * pair_count] - marginal.n_log_n_sum;
      pair_sums.marginal_entropy = marginal_bits * LOG_SCALE / (2 * pair_sums.pair_count);
      pair_sums.mutual_information =
          (marginal_bits - matrix_bits) * LOG_SCALE / pair_sums.pair_count;
    }
    if constexpr (COUNT_HISTOGRAM_OFFSET >= 0)
      while (max_count && !get_count(COUNT_HISTOGRAM_OFFSET + max_count)) --max_count;
    pair_sums.max_count = max_count;
  }
};

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE) compute_histogram_maps(
    const u16* __restrict__ levels,  // (planes, span_height, pitch)
    GRID_PARAMETERS, const Offset* __restrict__ offsets,
    const u64* __restrict__ terms,  // (WORD_COUNT, 2 * LEVEL_COUNT)
    const i64* __restrict__ n_log_n, const i64* __restrict__ n_log_n_deltas,
    u32* __restrict__ workspace,  // (blocks, WORDS_PER_TABLE, threads), or null
    int first_block,
    float* __restrict__ out) {  // (planes, GROUP_COUNT, OUTPUT_COUNT, rows, columns)
  extern __shared__ u32 shared[];
  const WindowGrid grid = GRID;
  const Strip strip(grid, first_block);
  const u16* plane = levels + i64(strip.layer / GROUP_COUNT) * span_height * pitch;
  out += i64(strip.layer) * OUTPUT_COUNT * row_count * column_count;
  // Threads beyond the last direction or column repeat it, and write nothing.
  const int strip_column = threadIdx.x % strip_width, thread_direction = threadIdx.x / strip_width;
  const int direction = min(thread_direction, DIRECTION_COUNT - 1),
            column = min(strip.left + strip_column, column_count - 1);
  offsets += (strip.layer % GROUP_COUNT * DIRECTION_COUNT + direction) * OFFSETS_PER_TABLE;

  float* values = reinterpret_cast<float*>(shared);
  u32* tables = USES_SHARED_TABLES ? shared + FEATURE_COUNT * BLOCK_SIZE
                                   : workspace + i64(blockIdx.x) * WORDS_PER_TABLE * BLOCK_SIZE;
  CountTable table = {tables + threadIdx.x, n_log_n_deltas};
  for (int word = 0; word < WORDS_PER_TABLE; ++word) table.words[word * BLOCK_SIZE] = 0;

  u64 totals[WORD_COUNT] = {};
  for (int row = strip.top; row < strip.bottom; ++row) {
#pragma unroll 1
    for (int offset_index = 0; offset_index < OFFSETS_PER_TABLE; ++offset_index) {
      const PairBox box(grid, offsets[offset_index]);
      for_each_changed_row(grid, strip, row, box.height, [&](int level_row, int sign) {
        const u16* first_levels = plane + i64(level_row) * pitch + column * step + box.first_offset;
        const u16* second_levels = first_levels + (box.second_offset - box.first_offset);
        const auto update_pair = [&](int a, int b) {
          u64 words[WORD_COUNT];
          load_terms(terms, a, b, words);
#pragma unroll
          for (int w = 0; w < WORD_COUNT; ++w) totals[w] += sign > 0 ? words[w] : -words[w];
          table.update_pair(a, b, sign);
        };
#pragma unroll(MIN_BOX_WIDTH <= 16 ? MIN_BOX_WIDTH : 8)
        for (int k = 0; k < MIN_BOX_WIDTH; ++k) update_pair(first_levels[k], second_levels[k]);
        // A box narrower than the window runs the same branch-free iterations.
#pragma unroll(WINDOW_WIDTH - MIN_BOX_WIDTH <= 2 ? 2 : 4)
        for (int k = MIN_BOX_WIDTH; k < WINDOW_WIDTH; ++k)
          update_pair(k < box.width ? first_levels[k] : INVALID_LEVEL,
                      k < box.width ? second_levels[k] : 0);
      });
    }
    PairSums pair_sums = unpack_pair_sums(totals);
    table.write_histogram_sums(pair_sums, extract_field<EQUAL>(totals), n_log_n);
    compute_features(pair_sums, values + threadIdx.x, BLOCK_SIZE);
    __syncthreads();
    if (thread_direction < DIRECTION_COUNT && strip.left + strip_column < column_count) {
      const bool is_valid = is_center_valid(grid, plane, row, column);
      for (int k = direction; k < OUTPUT_COUNT; k += DIRECTION_COUNT) {
        const float* feature_values = values + OUTPUTS[k] / 2 * BLOCK_SIZE + strip_column;
        const float value = combine_directions(feature_values, strip_width, OUTPUTS[k] % 2);
        out[(i64(k) * row_count + row) * column_count + column] = is_valid ? value : get_nan();
      }
    }
    __syncthreads();
  }
}
