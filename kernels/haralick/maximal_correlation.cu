// The steps of the maximal correlation coefficient before and after its eigendecomposition.
// CPU implementation: backends/numpy/haralick/maximal_correlation.py.
#include "common/common.cuh"

constexpr int MAX_LEVEL_COUNT = 256;

// Writes P(i, j) / sqrt(p(i) p(j)) of the levels that occur to the top left of each matrix of
// `out`, and zeros elsewhere.
//
// Launch: one block per matrix, with at least `level_count` threads.
extern "C" __global__ void normalize_matrices(
    const int* __restrict__ counts,  // (matrices, level_count, level_count), directed
    int level_count, double* __restrict__ out, int* __restrict__ used_level_counts) {
  __shared__ double marginal_roots[MAX_LEVEL_COUNT];
  __shared__ int used_levels[MAX_LEVEL_COUNT];
  const int cell_count = level_count * level_count, level = threadIdx.x;
  counts += i64(blockIdx.x) * cell_count, out += i64(blockIdx.x) * cell_count;
  const auto get_symmetric_count = [&](int a, int b) {
    return i64(counts[a * level_count + b]) + counts[b * level_count + a];
  };
  if (level < level_count) {
    i64 marginal = 0;
    for (int other = 0; other < level_count; ++other) marginal += get_symmetric_count(level, other);
    marginal_roots[level] = sqrt(double(marginal));
  }
  __syncthreads();
  int used_count = 0;
  for (int other = 0; other < level_count; ++other) {
    if (marginal_roots[other] == 0) continue;
    if (other == level) used_levels[used_count] = level;
    ++used_count;
  }
  __syncthreads();
  for (int cell = threadIdx.x; cell < cell_count; cell += blockDim.x) {
    double value = 0;
    if (max(cell / level_count, cell % level_count) < used_count) {
      const int a = used_levels[cell / level_count], b = used_levels[cell % level_count];
      value = get_symmetric_count(a, b) / marginal_roots[a] / marginal_roots[b];
    }
    out[cell] = value;
  }
  if (level == 0) used_level_counts[blockIdx.x] = used_count;
}

// The largest eigenvalue is 1, so the second-largest magnitude is that of the smallest or the
// second-largest eigenvalue.
//
// Launch: one thread per matrix.
extern "C" __global__ void select_second_eigenvalues(
    i64 matrix_count,
    const double* __restrict__ eigenvalues,  // (matrix_count, size), ascending
    int size, const int* __restrict__ used_level_counts, double* __restrict__ out) {
  const i64 index = get_global_thread_index();
  if (index >= matrix_count) return;
  const double* row = eigenvalues + index * size;
  const double magnitude = fmax(fabs(row[0]), fabs(row[size - 2]));
  out[index] = used_level_counts[index] > 1 ? fmin(magnitude, 1.0) : 1.0;
}
