// Applies a FeatureScaling and an InputTransform to a feature table, and pads its rows with zeros.
// CPU implementation: backends/numpy/classifiers.py.
//
// Macros: INPUT, the element type of the table; REAL, float or double.
// Launch: one warp per row.
#include "common/common.cuh"
#include "classifiers/feature_scaling.cuh"

// Prevents overflow of sums of products in float. A Gaussian kernel is 0 far below this magnitude.
constexpr double MAX_FLOAT_MAGNITUDE = 1e30;

extern "C" __global__ void scale_features(
    i64 thread_count, const INPUT* __restrict__ table,  // (row_count, feature_count)
    int feature_count, int column_count, SCALING_PARAMETERS, const double* __restrict__ center,
    const double* __restrict__ gains, const double* __restrict__ fill_values,
    REAL* __restrict__ values) {  // (row_count, column_count)
  if (get_global_thread_index() >= thread_count) return;
  const i64 row = get_global_thread_index() / WARP;
  for (int column = threadIdx.x % WARP; column < column_count; column += WARP) {
    double value = 0;
    if (column < feature_count) {
      value = scale_feature(table[row * feature_count + column], column, SCALING_ARGUMENTS);
      value = (value - center[column]) * gains[column];
      if (value != value) value = fill_values[column];
      if (sizeof(REAL) == sizeof(float) && isfinite(value))
        value = fmin(fmax(value, -MAX_FLOAT_MAGNITUDE), MAX_FLOAT_MAGNITUDE);
    }
    values[row * column_count + column] = REAL(value);
  }
}
