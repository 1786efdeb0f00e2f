// FeatureScaling.scale_table of backends/protocols/classifiers.py, for one value.
#include "common/common.cuh"

// is_logarithmic may be null; mean and std may both be null.
#define SCALING_PARAMETERS                                                                     \
  const bool *__restrict__ is_logarithmic, double log_offset, const double *__restrict__ mean, \
      const double *__restrict__ std, int is_compressed
#define SCALING_ARGUMENTS is_logarithmic, log_offset, mean, std, is_compressed

// The logarithm and the standardized value are float, as in the training table.
template <typename Input>
__device__ __forceinline__ double scale_feature(Input feature, int column, SCALING_PARAMETERS) {
  double value = feature;
  if (is_logarithmic && is_logarithmic[column])
    value = logf(fabsf(float(feature)) + float(log_offset));
  if (!mean) return value;
  const float standardized = value != value ? 0.0f : float((value - mean[column]) / std[column]);
  return is_compressed ? tanhf(standardized / 2) : standardized;
}
