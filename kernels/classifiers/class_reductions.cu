// Reduces each row of a table to one score per class, for the Gaussian, Fisher and nearest-neighbor
// classifiers. CPU implementation: backends/numpy/classifiers.py.
//
// Every table is (row_count, column_count), and `scores` is (row_count, class_count).
#include "common/common.cuh"

// Launch: one warp per score.
extern "C" __global__ void compute_distance_scores(
    i64 thread_count, const double* __restrict__ table, int column_count, int class_count,
    int feature_count, const double* __restrict__ means,  // (class_count, feature_count)
    const double* __restrict__ intercepts, double* __restrict__ scores) {
  if (get_global_thread_index() >= thread_count) return;
  const i64 index = get_global_thread_index() / WARP;
  const int class_index = index % class_count, lane = threadIdx.x % WARP;
  const double* row = table + index / class_count * column_count;
  double sum = 0;
  for (int i = lane; i < feature_count; i += WARP) {
    const int column = class_index * feature_count + i;
    const double difference = row[column] - means[column];
    sum += difference * difference;
  }
  sum = reduce_sum<WARP>(sum);
  if (lane == 0) scores[index] = intercepts[class_index] - sum / 2;
}

// Launch: one thread per score.
extern "C" __global__ void count_pairwise_votes(i64 score_count, const double* __restrict__ table,
                                                int column_count, int class_count,
                                                const double* __restrict__ thresholds,
                                                double* __restrict__ scores) {
  const i64 index = get_global_thread_index();
  if (index >= score_count) return;
  const int class_index = index % class_count;
  const double* row = table + index / class_count * column_count;
  int vote_count = 0;
  for (int opponent = 0; opponent < class_count; ++opponent) {
    if (opponent == class_index) continue;
    const int first = min(class_index, opponent), second = max(class_index, opponent);
    const int pair = first * (2 * class_count - first - 1) / 2 + second - first - 1;
    vote_count += (row[pair] >= thresholds[pair]) == (class_index == first);
  }
  scores[index] = log(double(vote_count));
}

// The table contains sample indices. Launch: one thread per score.
extern "C" __global__ void count_neighbor_votes(i64 score_count, const int* __restrict__ table,
                                                int column_count, int class_count,
                                                const int* __restrict__ sample_classes,
                                                const double* __restrict__ bonuses,
                                                double* __restrict__ scores) {
  const i64 index = get_global_thread_index();
  if (index >= score_count) return;
  const int class_index = index % class_count;
  const int* row = table + index / class_count * column_count;
  int vote_count = 0;
  double bonus = 0;
  for (int rank = column_count - 1; rank >= 0; --rank)
    if (sample_classes[row[rank]] == class_index) ++vote_count, bonus = bonuses[rank];
  scores[index] = log(vote_count + bonus);
}
