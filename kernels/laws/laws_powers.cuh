// Power sums of mask responses, and their statistics, for tiles and windows.

enum LawsStatistic { LAWS_STATISTIC_ENUMERATORS };

// Sums of the powers of x - `center`, and of |x|, over `count` responses x.
template <typename Real>
struct PowerSums {
  Real count, center, first, second, third, fourth, absolute_sum;

  __device__ PowerSums shift_center(Real new_center) const {
    const Real d = center - new_center;
    return {count,
            new_center,
            first + d * count,
            second + d * (2 * first + d * count),
            third + d * (3 * second + d * (3 * first + d * count)),
            fourth + d * (4 * third + d * (6 * second + d * (4 * first + d * count))),
            absolute_sum};
  }

  // Writes every statistic to `out`, indexed by LawsStatistic; all are NaN if `count` is 0.
  __device__ void compute_statistics(float* out) const {
    const Real inverse_count = 1 / count, shift = first * inverse_count;
    PowerSums zero_centered = *this;  // a large center would cause rounding error in `shift`
    zero_centered.center = 0;
    const PowerSums central = zero_centered.shift_center(shift);
    const Real variance = (central.second < 0 ? 0 : central.second) * inverse_count,
               standard_deviation = sqrt(variance);
    out[MEAN] = center + shift, out[STD] = standard_deviation;
    out[MEAN_ABS] = absolute_sum * inverse_count;
    out[SKEWNESS] =
        variance == 0 ? 0 : central.third * inverse_count / (variance * standard_deviation);
    out[KURTOSIS] = variance == 0 ? 0 : central.fourth * inverse_count / (variance * variance);
  }
};
