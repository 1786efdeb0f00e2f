// Haralick features of each plane, from pixels to the output row in one block.
// CPU implementation: backends/numpy/haralick/tile_features.py.
//
// A few large planes would underutilize the device. pair_counts.cu distributes those over many
// blocks, and this kernel, compiled with IS_PRECOUNTED, reads the resulting counts.
//
// Macros: those of the headers; IS_PRECOUNTED, 0 or 1.
// Launch: one block of full warps per plane; shared memory from pair_layout.py.
#include "common/common.cuh"
#include "haralick/pair_tables.cuh"
#include "haralick/pair_counting.cuh"
#include "haralick/pair_statistics.cuh"
#include "haralick/pair_sums.cuh"
#include "haralick/pair_matrix.cuh"

constexpr bool IS_SPARSE = REQUIRES_MATRIX && !HAS_MATRIX && !IS_PRECOUNTED;
constexpr int COLUMN_COUNT = TABLE_COUNT / DIRECTION_COUNT * OUTPUT_COUNT;
constexpr int VALUE_WORD_COUNT = (TABLE_COUNT * FEATURE_COUNT + 3) / 4 * 4;
constexpr int SPARSE_SUM_WORD_COUNT = IS_SPARSE ? 8 * TABLES_PER_PASS : 0;

// Writes the selected features of one table to `values`, unless that is null. The whole warp must
// call.
__device__ __forceinline__ void compute_table_features(u32* table, const u32* global_counts,
                                                       const MatrixSums* sparse_sums,
                                                       float* values) {
  constexpr int PITCH = IS_PRECOUNTED ? LEVEL_COUNT : MATRIX_PITCH;
  constexpr bool IS_DENSE = REQUIRES_MATRIX && !IS_SPARSE;
  const u32* matrix = IS_PRECOUNTED ? global_counts : table + MATRIX_OFFSET;
  const u32* sums = IS_PRECOUNTED && !IS_DENSE ? global_counts : table;
  const u32* differences =
      IS_PRECOUNTED && !IS_DENSE ? global_counts + BIN_COUNT : table + DIFFERENCES_OFFSET;
  if constexpr (IS_DENSE) project_matrix<PITCH>(matrix, table);

  const u32 pair_count = sum_histogram(HAS_SUMS ? sums : differences);
  PairSums pair_sums = reduce_histograms(sums, differences, max(pair_count, 1u));
  if constexpr (REQUIRES_MATRIX) {
    const MatrixSums matrix_sums =
        IS_DENSE ? reduce_dense_matrix<PITCH>(matrix, max(pair_count, 1u)) : *sparse_sums;
    reduce_matrix_sums(matrix_sums, table + MARGINAL_OFFSET, max(pair_count, 1u), pair_sums);
  }
  pair_sums.pair_count = pair_count;
  if (values && threadIdx.x % LANES_PER_TABLE == 0) compute_features(pair_sums, values, 1);
}

extern "C" __global__ void __launch_bounds__(512)
    compute_haralick_features(const u8* __restrict__ pixels,
                              const u8* __restrict__ valid,  // (planes, rows, columns)
                              int row_count, int column_count, int scale,
                              const Offset* __restrict__ offsets, int tile_height, int tile_width,
                              int tiles_per_row, int tile_count, int triangle_capacity,
                              const u32* __restrict__ counts,  // if IS_PRECOUNTED, from count_pairs
                              float* __restrict__ out) {       // (planes, COLUMN_COUNT)
  // Shared memory:  | tables | values | sparse_sums | tile | triangle |
  extern __shared__ uint4 shared[];
  u32* tables = reinterpret_cast<u32*>(shared);
  float* values = reinterpret_cast<float*>(tables + TABLES_PER_PASS * WORDS_PER_TABLE);
  MatrixSums* sparse_sums = reinterpret_cast<MatrixSums*>(values + VALUE_WORD_COUNT);
  const SharedTile tile = {
      reinterpret_cast<PixelGroup*>(values + VALUE_WORD_COUNT + SPARSE_SUM_WORD_COUNT), tile_height,
      tile_width, tiles_per_row, tile_count};
  const TriangularMatrix triangle = {reinterpret_cast<u32*>(tile.groups + tile.get_size()),
                                     triangle_capacity};
  const Plane plane = Plane{pixels, valid, row_count, column_count, scale}.get_plane(blockIdx.x);
  if (IS_SPARSE) clear_words(triangle.words, triangle.capacity / 2);

  for (int pass = 0; pass < PASS_COUNT; ++pass) {
    const int first_table = pass * TABLES_PER_PASS, table_count = get_pass_table_count(pass);
    if constexpr (IS_SPARSE)
      clear_words(reinterpret_cast<u32*>(sparse_sums), SPARSE_SUM_WORD_COUNT);
    if constexpr (!IS_PRECOUNTED) count_pass(plane, offsets, tile, {0, 1}, pass, tables);
    if constexpr (IS_SPARSE) {
      for (int table_index = 0; table_index < table_count; ++table_index) {
        u32* table = tables + table_index * WORDS_PER_TABLE;
        const u32 pair_count = max(sum_histogram(table + (HAS_SUMS ? 0 : DIFFERENCES_OFFSET)), 1u);
        reduce_sparse_matrix(plane, tile, offsets + (first_table + table_index) * OFFSETS_PER_TABLE,
                             pair_count, triangle, table + MARGINAL_OFFSET,
                             sparse_sums + table_index);
      }
      __syncthreads();
    }
    // Lanes beyond the last table repeat it, so that the warp stays converged for the shuffles.
    for (int warp_table = threadIdx.x / WARP * (WARP / LANES_PER_TABLE); warp_table < table_count;
         warp_table += blockDim.x / LANES_PER_TABLE) {
      const int lane_table = warp_table + threadIdx.x % WARP / LANES_PER_TABLE,
                table_index = min(lane_table, table_count - 1);
      const i64 index = i64(blockIdx.x) * TABLE_COUNT + first_table + table_index;
      compute_table_features(
          tables + table_index * WORDS_PER_TABLE,
          counts + index * (REQUIRES_MATRIX ? LEVEL_COUNT * LEVEL_COUNT : 2 * BIN_COUNT),
          sparse_sums + table_index,
          lane_table == table_index ? values + (first_table + table_index) * FEATURE_COUNT
                                    : nullptr);
    }
    __syncthreads();
  }
  for (int column = threadIdx.x; column < COLUMN_COUNT; column += blockDim.x) {
    const int group = column / OUTPUT_COUNT, output = OUTPUTS[column % OUTPUT_COUNT];
    const float* group_values = values + group * DIRECTION_COUNT * FEATURE_COUNT + output / 2;
    out[i64(blockIdx.x) * COLUMN_COUNT + column] =
        combine_directions(group_values, FEATURE_COUNT, output % 2);
  }
}
