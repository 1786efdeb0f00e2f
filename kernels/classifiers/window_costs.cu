// Sums each class's pair costs over sliding windows: Unser's lookup classifier, per pixel.
// CPU implementation: backends/numpy/haralick/window_costs.py.
//
// Macros: those of the headers; CLASSES_PER_BLOCK.
// Launch: one block per strip and CLASSES_PER_BLOCK classes, with one thread per column of levels
//         that a strip covers; 16 * CLASSES_PER_BLOCK bytes of shared memory per thread.
#include "common/common.cuh"
#include "common/sliding_window.cuh"

extern "C" __global__ void __launch_bounds__(512)
    compute_cost_maps(const u16* __restrict__ levels,  // (planes, span_height, pitch)
                      GRID_PARAMETERS, const Offset* __restrict__ offsets,
                      const int* __restrict__ costs,  // (classes, planes, offset_count, bins)
                      int class_count, int plane_count, int offset_count, int bin_count,
                      int level_count, int is_matrix,
                      i64* __restrict__ out) {  // (classes, rows, columns)
  extern __shared__ u64 shared[];
  const WindowGrid grid = GRID;
  const Strip strip(grid);
  const int first_class = strip.layer * CLASSES_PER_BLOCK,
            block_class_count = min(CLASSES_PER_BLOCK, class_count - first_class);
  const i64 class_stride = i64(plane_count) * offset_count * bin_count;

  BoxSums<CLASSES_PER_BLOCK> sums = {grid, strip, shared, 0};
  const int column = sums.get_window_column();
  u64 totals[CLASSES_PER_BLOCK] = {};
  for (int row = strip.top; row < strip.bottom; ++row) {
    for (int table = 0; table < plane_count * offset_count; ++table) {
      const PairBox box(grid, offsets[table % offset_count]);
      const int* table_costs = costs + first_class * class_stride + i64(table) * bin_count;
      const u16* plane = levels + i64(table / offset_count) * span_height * pitch;
      sums.advance(plane, row, box.height, box.width, totals, [&](const u16* corner, u64* words) {
        const int a = corner[box.first_offset], b = corner[box.second_offset];
#pragma unroll
        for (int k = 0; k < CLASSES_PER_BLOCK; ++k) {
          const int* class_costs = table_costs + k * class_stride;
          words[k] = a + b >= INVALID_LEVEL || k >= block_class_count ? 0
                     : is_matrix ? class_costs[a * level_count + b]
                                 : class_costs[a + b] + class_costs[3 * level_count - 2 + a - b];
        }
      });
    }
#pragma unroll
    for (int k = 0; k < CLASSES_PER_BLOCK; ++k)
      if (column >= 0 && k < block_class_count)
        out[(i64(first_class + k) * row_count + row) * column_count + column] = totals[k];
  }
}
