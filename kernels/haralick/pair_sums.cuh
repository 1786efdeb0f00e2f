// Reduces a count table to its sums. CPU implementation: backends/numpy/haralick/tile_features.py.
//
// LANES_PER_TABLE lanes reduce each table. The compiler eliminates sums that are not required.
#include "common/common.cuh"
#include "haralick/pair_statistics.cuh"
#include "haralick/pair_tables.cuh"

// A warp reduces four short histograms concurrently, which avoids most of the shuffles.
constexpr int LANES_PER_TABLE = !REQUIRES_MATRIX && LEVEL_COUNT <= 64 ? 8 : WARP;

template <Sum SUM, typename T>
__device__ __forceinline__ T reduce_if_required(T value) {
  return is_required<SUM> ? reduce_sum<LANES_PER_TABLE>(value) : T(0);
}

__device__ __forceinline__ u32 sum_histogram(const u32* histogram) {
  u32 total = 0;
  for (int i = threadIdx.x % LANES_PER_TABLE; i < BIN_COUNT; i += LANES_PER_TABLE)
    total += histogram[i];
  return reduce_sum<LANES_PER_TABLE>(total);
}

// Returns -log2(n / total) for n >= 1; exactly 0 when they are equal.
__device__ __forceinline__ float compute_self_information(float n, float total) {
  return fmaxf(__log2f(total) - __log2f(fmaxf(n, 1.f)), 0.f);
}

// Returns the sums of the two histograms in every lane. The whole warp must call.
__device__ __forceinline__ PairSums reduce_histograms(const u32* sums, const u32* differences,
                                                      u32 pair_count) {
  const int lane = threadIdx.x % LANES_PER_TABLE;
  const float total = pair_count, inverse_count = 1.f / total;

  float approximate_sum = 0;
  for (int s = lane; s < BIN_COUNT; s += LANES_PER_TABLE) approximate_sum += float(sums[s]) * s;
  const int pivot = __float2int_rn(reduce_if_required<Sum::FIRST>(approximate_sum) * inverse_count);
  float m1 = 0, m2 = 0, m3 = 0, m4 = 0, sum_entropy = 0, sum_energy = 0;
  i64 cross_products = 0;  // of (s - pivot)^2 - d^2
  for (int s = lane; s < BIN_COUNT; s += LANES_PER_TABLE) {
    const float n = sums[s], x = s - pivot;
    m1 += n * x, m2 += n * x * x, m3 += n * x * x * x, m4 += n * x * x * x * x;
    sum_entropy += n * compute_self_information(n, total), sum_energy += n * n;
    cross_products += i64(int(sums[s])) * ((s - pivot) * (s - pivot));
  }

  float absolute_differences = 0, squared_differences = 0, absolute_difference_entropy = 0,
        difference_entropy = 0, difference_energy = 0;
  float homogeneous = 0, inverse = 0, inverse_square = 0, normalized = 0, normalized_square = 0;
  const u32* zero_bin = differences + LEVEL_COUNT - 1;
  for (int magnitude = lane; magnitude < LEVEL_COUNT; magnitude += LANES_PER_TABLE) {
    const u32 positive = zero_bin[magnitude], negative = magnitude ? zero_bin[-magnitude] : 0;
    const float n = positive + negative, positive_count = positive, negative_count = negative,
                d = magnitude, scaled = d * (1.f / LEVEL_COUNT);
    absolute_differences += n * d, squared_differences += n * d * d;
    cross_products -= i64(int(positive + negative)) * (magnitude * magnitude);
    homogeneous += __fdividef(n, 1 + d * d), inverse += __fdividef(n, 1 + d);
    inverse_square += magnitude ? __fdividef(n, d * d) : 0.f;
    normalized += __fdividef(n, 1 + scaled);
    normalized_square += __fdividef(n, 1 + scaled * scaled);
    absolute_difference_entropy += n * compute_self_information(n, total);
    difference_entropy += positive_count * compute_self_information(positive_count, total) +
                          negative_count * compute_self_information(negative_count, total);
    difference_energy += positive_count * positive_count + negative_count * negative_count;
  }

  PairSums pair_sums = {total, pivot};
  pair_sums.first = reduce_if_required<Sum::FIRST>(m1);
  pair_sums.second = reduce_if_required<Sum::SECOND>(m2);
  pair_sums.third = reduce_if_required<Sum::THIRD>(m3);
  pair_sums.fourth = reduce_if_required<Sum::FOURTH>(m4);
  pair_sums.squared_differences = reduce_if_required<Sum::SQUARED_DIFFERENCES>(squared_differences);
  pair_sums.absolute_differences =
      reduce_if_required<Sum::ABSOLUTE_DIFFERENCES>(absolute_differences);
  pair_sums.homogeneous = reduce_if_required<Sum::HOMOGENEOUS>(homogeneous);
  pair_sums.inverses = reduce_if_required<Sum::INVERSES>(inverse);
  pair_sums.inverse_squares = reduce_if_required<Sum::INVERSE_SQUARES>(inverse_square);
  pair_sums.normalized = reduce_if_required<Sum::NORMALIZED>(normalized);
  pair_sums.normalized_squares = reduce_if_required<Sum::NORMALIZED_SQUARES>(normalized_square);
  pair_sums.cross_products = reduce_if_required<Sum::CROSS_PRODUCTS>(cross_products);

  float deviations = 0;
  for (int magnitude = lane; magnitude < LEVEL_COUNT; magnitude += LANES_PER_TABLE) {
    const float x = magnitude - pair_sums.absolute_differences / total;
    deviations += float(zero_bin[magnitude] + (magnitude ? zero_bin[-magnitude] : 0)) * x * x;
  }
  pair_sums.squared_deviations = reduce_if_required<Sum::SQUARED_DEVIATIONS>(deviations);
  i64 products = cross_products;
  for (int s = lane; s < BIN_COUNT; s += LANES_PER_TABLE)
    products += i64(int(sums[s])) * (pivot * (2 * s - pivot));
  pair_sums.products = reduce_if_required<Sum::PRODUCTS>(products);

  pair_sums.sum_entropy = reduce_if_required<Sum::SUM_ENTROPY>(sum_entropy);
  pair_sums.absolute_difference_entropy =
      reduce_if_required<Sum::ABSOLUTE_DIFFERENCE_ENTROPY>(absolute_difference_entropy);
  pair_sums.difference_entropy = reduce_if_required<Sum::DIFFERENCE_ENTROPY>(difference_entropy);
  pair_sums.sum_energy = reduce_if_required<Sum::SUM_ENERGY>(sum_energy);
  pair_sums.difference_energy = reduce_if_required<Sum::DIFFERENCE_ENERGY>(difference_energy);
  return pair_sums;
}

constexpr double UNITS_PER_BIT = REQUIRES_MARGINAL ? 1LL << 58 : 1 << 27;

// Sums over the symmetric matrix, whose cell {a, b} counts both (a, b) and (b, a). They are
// integers, with `entropy` in fixed point, so they are independent of the summation order.
// Unless REQUIRES_MARGINAL, `entropy` is modulo 2^32: a partial sum may be negative.
struct MatrixSums {
  u64 entropy, energy, max_count;

  // Adds a cell with `n` pairs.
  __device__ void add(u32 n, bool is_diagonal, u32 pair_count) {
    const u32 weighted_count = is_diagonal ? 2 * n : n;  // the cell's probability times 2 * pairs
    energy += u64(n) * weighted_count;
    max_count = max(u32(max_count), weighted_count);
    entropy += compute_cell_entropy(n, weighted_count, pair_count);
  }

  // Adds one pair to a cell that had `old_count`. Over a cell's pairs, this telescopes to `add`.
  __device__ void increment(u32 old_count, bool is_diagonal, u32 pair_count) {
    const u32 weight = 1 + is_diagonal, n = old_count + 1;
    energy += (n + old_count) * weight;
    max_count = max(u32(max_count), n * weight);
    entropy += compute_cell_entropy(n, n * weight, pair_count) -
               compute_cell_entropy(old_count, old_count * weight, pair_count);
  }

  __device__ static u64 compute_cell_entropy(u32 n, u32 weighted_count, u32 pair_count) {
    if constexpr (REQUIRES_MARGINAL) {
      return n ? u64(n * (UNITS_PER_BIT / pair_count) * log2(2.0 * pair_count / weighted_count))
               : 0;
    } else {
      const float units_per_pair = float(UNITS_PER_BIT) / pair_count;
      return __float2uint_rn(n * units_per_pair *
                             compute_self_information(weighted_count, 2.f * pair_count));
    }
  }

  __device__ MatrixSums reduce_warp() const {
    const u64 total_entropy = REQUIRES_MARGINAL
                                  ? reduce_sum<WARP>(entropy)
                                  : reduce_if_required<Sum::MATRIX_ENTROPY>(u32(entropy));
    return {total_entropy, reduce_if_required<Sum::MATRIX_ENERGY>(energy),
            is_required<Sum::MAX_COUNT> ? reduce_max(max_count) : 0};
  }
};

// Sets the matrix fields of `pair_sums` in every lane. The whole warp must call.
__device__ __forceinline__ void reduce_matrix_sums(const MatrixSums& matrix, const u32* marginal,
                                                   u32 pair_count, PairSums& pair_sums) {
  const u64 entropy = REQUIRES_MARGINAL ? matrix.entropy : u32(matrix.entropy);
  pair_sums.matrix_entropy = float(entropy) * float(1 / UNITS_PER_BIT);
  pair_sums.matrix_energy = matrix.energy, pair_sums.max_count = u32(matrix.max_count);
  if constexpr (REQUIRES_MARGINAL) {
    double marginal_entropy = 0;
    for (int level = threadIdx.x % WARP; level < LEVEL_COUNT; level += WARP)
      if (marginal[level])
        marginal_entropy += marginal[level] * log2(2.0 * pair_count / marginal[level]);
    marginal_entropy = reduce_sum<WARP>(marginal_entropy) / (2.0 * pair_count);
    pair_sums.marginal_entropy = marginal_entropy;
    pair_sums.mutual_information = 2 * marginal_entropy - matrix.entropy / UNITS_PER_BIT;
  }
}
