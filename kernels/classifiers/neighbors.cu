// Finds the nearest samples to each query. CPU implementation: backends/numpy/neighbors.py.
//
// Distances are sums of squared differences, rounded as on the CPU, so both backends find the same
// ties. A warp reads each sample once for its 32 queries.
//
// Launch:   one thread per query of each set.
// Requires: no initialization of `best_distances` (workspace) or `out`.
#include "common/common.cuh"

extern "C" __global__ void find_nearest_neighbors(
    i64 thread_count,
    const double* __restrict__ queries,  // (sets, features, queries)
    int query_count,
    const double* __restrict__ samples,  // (sets, features, samples)
    int feature_count, int sample_count, int neighbor_count,
    double* __restrict__ best_distances,  // (sets, queries, neighbors)
    int* __restrict__ out) {              // (sets, queries, neighbors)
  const i64 query = get_global_thread_index();
  if (query >= thread_count) return;
  best_distances += query * neighbor_count, out += query * neighbor_count;
  queries += query / query_count * feature_count * query_count + query % query_count;
  samples += query / query_count * feature_count * sample_count;
  constexpr int UNROLL_FACTOR = 16;
  double max_distance = __int_as_float(0x7f800000);  // infinity
  for (int rank = 0; rank < neighbor_count; ++rank)
    best_distances[rank] = max_distance, out[rank] = 0;
  for (int first_sample = 0; first_sample < sample_count; first_sample += UNROLL_FACTOR) {
    double distances[UNROLL_FACTOR] = {};
    for (int feature = 0; feature < feature_count; ++feature) {
      const double query_value = queries[i64(feature) * query_count];
      const double* sample_values = samples + i64(feature) * sample_count;
#pragma unroll
      for (int i = 0; i < UNROLL_FACTOR; ++i) {
        const double difference =
            sample_values[min(first_sample + i, sample_count - 1)] - query_value;
        distances[i] += __dmul_rn(difference, difference);
      }
    }
#pragma unroll
    for (int i = 0; i < UNROLL_FACTOR; ++i) {
      if (first_sample + i >= sample_count || !(distances[i] < max_distance)) continue;
      int insertion_index = neighbor_count - 1;
      for (; insertion_index > 0 && distances[i] < best_distances[insertion_index - 1];
           --insertion_index)
        best_distances[insertion_index] = best_distances[insertion_index - 1],
        out[insertion_index] = out[insertion_index - 1];
      best_distances[insertion_index] = distances[i], out[insertion_index] = first_sample + i;
      max_distance = best_distances[neighbor_count - 1];
    }
  }
}
