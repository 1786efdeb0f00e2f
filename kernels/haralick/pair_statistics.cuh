// Computes features from sums over pairs, for tiles and windows.
// CPU implementation: backends/numpy/haralick/pair_statistics.py.
//
// float32 suffices because moments are centered on an integer near the mean, and the caller
// subtracts terms that would cancel. The compiler eliminates what no selected feature requires.
//
// Macros: FEATURE_LIST, the selected features; REQUIRED_SUMS, a mask with one bit per Sum that they
//         read; DIRECTION_COUNT, the number of tables that are combined into each value; and
//         OUTPUT_LIST: twice an index into FEATURE_LIST, plus 1 for a range instead of a mean.
#include "common/common.cuh"

enum Feature { FEATURE_ENUMERATORS, TOTAL_FEATURE_COUNT };
__device__ constexpr Feature FEATURES[] = {FEATURE_LIST};
constexpr int FEATURE_COUNT = sizeof(FEATURES) / sizeof(Feature);

enum class Sum { SUM_ENUMERATORS };
template <Sum SUM>
constexpr bool is_required = (REQUIRED_SUMS >> int(SUM) & 1) != 0;

constexpr bool REQUIRES_MARGINAL = is_required<Sum::MARGINAL>;

__device__ constexpr int OUTPUTS[] = {OUTPUT_LIST};
constexpr int OUTPUT_COUNT = sizeof(OUTPUTS) / sizeof(int);

struct PairSums {
  float pair_count;
  int pivot;
  float first, second, third, fourth;  // of the powers of s - pivot
  float absolute_differences, squared_differences, inverse_squares, homogeneous, inverses,
      normalized, normalized_squares;
  float cross_products, products;  // of (s - pivot)^2 - d^2, and of s^2 - d^2
  float squared_deviations;        // of |d| from its mean
  // Per histogram: the entropy in bits times `pair_count`, and the sum of the squared counts.
  float sum_entropy, sum_energy, absolute_difference_entropy, difference_entropy, difference_energy;
  // Of the symmetric matrix, whose diagonal has weight 2 in `matrix_energy` and `max_count`.
  float matrix_entropy, matrix_energy, max_count, marginal_entropy, mutual_information;
};

// Writes the selected features to `values` with `stride`; all are NaN if there are no pairs.
__device__ __forceinline__ void compute_features(const PairSums& pair_sums, float* values,
                                                 int stride) {
  const float inverse_count = __fdividef(1.f, pair_sums.pair_count);
  const float m1 = pair_sums.first * inverse_count, m2 = pair_sums.second * inverse_count,
              m3 = pair_sums.third * inverse_count;
  const float sum_moment2 = fmaxf(m2 - m1 * m1, 0.f),
              inverse_moment2 = sum_moment2 > 0 ? __fdividef(1.f, sum_moment2) : 0;
  float features[TOTAL_FEATURE_COUNT];
  features[sum_average] = pair_sums.pivot + m1;
  features[mean] = features[sum_average] / 2;
  features[sum_variance] = sum_moment2;
  features[cluster_shade] = m3 - m1 * (3 * m2 - 2 * m1 * m1);
  features[cluster_prominence] =
      pair_sums.fourth * inverse_count - m1 * (4 * m3 - m1 * (6 * m2 - 3 * m1 * m1));
  features[sum_skewness] = features[cluster_shade] * inverse_moment2 * sqrtf(inverse_moment2);
  features[sum_kurtosis] = features[cluster_prominence] * inverse_moment2 * inverse_moment2;

  // A mean that must be exact, such as a constant region's homogeneity of 1, requires a division.
  features[contrast] = pair_sums.squared_differences / pair_sums.pair_count;
  features[dissimilarity] = pair_sums.absolute_differences / pair_sums.pair_count;
  features[homogeneity] = pair_sums.homogeneous / pair_sums.pair_count;
  features[inverse_difference] = pair_sums.inverses / pair_sums.pair_count;
  features[inverse_variance] = pair_sums.inverse_squares / pair_sums.pair_count;
  features[idn] = pair_sums.normalized / pair_sums.pair_count;
  features[idmn] = pair_sums.normalized_squares / pair_sums.pair_count;
  features[difference_variance] = pair_sums.squared_deviations * inverse_count;

  features[variance] = (sum_moment2 + features[contrast]) / 4;
  features[covariance] = (pair_sums.cross_products * inverse_count - m1 * m1) / 4;
  features[correlation] = features[variance] > 0
                              ? fminf(fmaxf(features[covariance] / features[variance], -1.f), 1.f)
                              : 1.f;
  features[autocorrelation] = pair_sums.products * inverse_count / 4;

  const float squared_count = pair_sums.pair_count * pair_sums.pair_count,
              mutual_information = fmaxf(pair_sums.mutual_information, 0.f);
  features[sum_entropy] = pair_sums.sum_entropy * inverse_count;
  features[difference_entropy] = pair_sums.absolute_difference_entropy * inverse_count;
  features[sdh_entropy] = (pair_sums.sum_entropy + pair_sums.difference_entropy) * inverse_count;
  features[sdh_asm] =
      pair_sums.sum_energy / squared_count * (pair_sums.difference_energy / squared_count);
  features[entropy] = pair_sums.matrix_entropy;
  features[asm_] = pair_sums.matrix_energy / (2 * squared_count);
  features[energy] = sqrtf(features[asm_]);
  features[max_probability] = pair_sums.max_count / (2 * pair_sums.pair_count);
  features[imc1] = mutual_information > 0 ? -mutual_information / pair_sums.marginal_entropy : 0.f;
  features[imc2] = sqrtf(-expm1f(-2 * mutual_information));
#pragma unroll
  for (int k = 0; k < FEATURE_COUNT; ++k)
    values[k * stride] = pair_sums.pair_count > 0 ? features[FEATURES[k]] : get_nan();
}

// Returns the mean or the range of one feature over the directions whose value is not NaN.
__device__ __forceinline__ float combine_directions(const float* values, int stride,
                                                    bool is_range) {
  float count = 0, sum = 0, minimum = get_nan(), maximum = get_nan();
#pragma unroll 4
  for (int direction = 0; direction < DIRECTION_COUNT; ++direction) {
    const float value = values[direction * stride];
    if (value == value) count += 1, sum += value;
    minimum = fminf(minimum, value), maximum = fmaxf(maximum, value);
  }
  return is_range                   ? maximum - minimum
         : count == DIRECTION_COUNT ? sum / DIRECTION_COUNT
                                    : sum / count;
}
