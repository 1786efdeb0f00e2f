// The count tables in shared memory. backends/cuda/haralick/pair_layout.py computes their sizes.
//
// Macros: LEVEL_COUNT; OFFSET_COUNT; OFFSETS_PER_TABLE; TABLES_PER_PASS; WORDS_PER_TABLE; and, each
//         0 or 1, REQUIRES_MATRIX and what is counted here: HAS_SUMS, HAS_DIFFERENCES, HAS_MATRIX.
#include "common/common.cuh"

constexpr int TABLE_COUNT = OFFSET_COUNT / OFFSETS_PER_TABLE;
constexpr int PASS_COUNT = (TABLE_COUNT + TABLES_PER_PASS - 1) / TABLES_PER_PASS;
constexpr int BIN_COUNT = 2 * LEVEL_COUNT - 1;

// Table layout, in words:  | sums | discard bins | differences | marginal | matrix |
// The marginal is present only if REQUIRES_MATRIX, and the matrix only if HAS_MATRIX.
//
// An invalid or out-of-bounds pixel has INVALID_LEVEL. Its sums and differences map to the discard
// bins, and its matrix cell to a padding row or column, so counting is branch-free.
constexpr int INVALID_LEVEL = HAS_MATRIX ? LEVEL_COUNT : 2 * LEVEL_COUNT;
constexpr int DIFFERENCES_OFFSET = 4 * LEVEL_COUNT + 1;
constexpr int MARGINAL_OFFSET = 6 * LEVEL_COUNT;
constexpr int MATRIX_OFFSET = 7 * LEVEL_COUNT;
constexpr int MATRIX_PITCH = LEVEL_COUNT / 2 * 2 + 2;  // even: diagonals are conflict-free
static_assert(WORDS_PER_TABLE % 4 == 0 &&
                  WORDS_PER_TABLE >= (HAS_MATRIX ? MATRIX_OFFSET + (LEVEL_COUNT + 1) * MATRIX_PITCH
                                                 : MARGINAL_OFFSET + REQUIRES_MATRIX * LEVEL_COUNT),
              "WORDS_PER_TABLE from pair_layout.py must be a multiple of 4 and fit the table");

__device__ __forceinline__ int get_pass_table_count(int pass) {
  return min(TABLES_PER_PASS, TABLE_COUNT - pass * TABLES_PER_PASS);
}

// Counts one pair. `a4` and `b4` are the levels times 4, so each address requires one addition.
__device__ __forceinline__ void count_pair(u32* table, int a4, int b4) {
  const auto increment = [table](int byte_offset) {
    atomicAdd(reinterpret_cast<u32*>(reinterpret_cast<char*>(table) + byte_offset), 1u);
  };
  // Two invalid pixels would otherwise be counted as a difference of 0.
  const int minuend = a4 == 4 * INVALID_LEVEL ? -4 * LEVEL_COUNT : a4;
  if (HAS_MATRIX) increment(4 * MATRIX_OFFSET + a4 * MATRIX_PITCH + b4);
  if (HAS_SUMS) increment(a4 + b4);
  if (HAS_DIFFERENCES) increment(4 * (DIFFERENCES_OFFSET + LEVEL_COUNT - 1) + minuend - b4);
}
