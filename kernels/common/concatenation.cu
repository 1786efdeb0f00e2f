// Concatenates the columns of up to eight tables.
// CPU implementation: backends/numpy/concatenation.py.
//
// The addresses are kernel parameters, so no pointer table is uploaded.
//
// Launch:   one thread per element of `out`.
// Requires: table i is (rows, width_i); an unused table has width 0; the widths sum to `out_width`.
#include "common/common.cuh"

extern "C" __global__ void concatenate_columns(i64 element_count, float* __restrict__ out,
                                               int out_width,  // (rows, out_width)
                                               const float* table0, int width0, const float* table1,
                                               int width1, const float* table2, int width2,
                                               const float* table3, int width3, const float* table4,
                                               int width4, const float* table5, int width5,
                                               const float* table6, int width6, const float* table7,
                                               int width7) {
  const i64 index = get_global_thread_index();
  if (index >= element_count) return;
  const float* tables[] = {table0, table1, table2, table3, table4, table5, table6, table7};
  const int widths[] = {width0, width1, width2, width3, width4, width5, width6, width7};
  const i64 row = index / out_width;
  int column = index - row * out_width;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (column >= 0 && column < widths[i]) out[index] = tables[i][row * widths[i] + column];
    column -= widths[i];
  }
}
