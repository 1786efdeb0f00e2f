// Local binary patterns: code images, and histograms of planes and of sliding windows.
// CPU implementation: backends/numpy/lbp.py.
//
// The taps are compile-time constants, so each distinct pixel is loaded once, and taps of weight 0
// are eliminated.
//
// Macros: those of the headers; METHOD, an enumerator of Method; POINT_COUNT; BIN_COUNT; TAP_LIST,
//         four {dy, dx, weight} per point; MARGIN_TOP, MARGIN_BOTTOM, MARGIN_LEFT, MARGIN_RIGHT;
//         WORD_COUNT, the running sums per window, with fields of WINDOW_COUNT_BITS bits.
#include "common/common.cuh"
#include "common/sliding_window.cuh"

enum Method { DEFAULT, ROR, UNIFORM, NRI_UNIFORM };
struct Tap {
  int dy, dx;
  i64 weight;
};
constexpr int TAPS_PER_POINT = 4;
__device__ constexpr Tap TAPS[TAPS_PER_POINT * POINT_COUNT] = {TAP_LIST};
constexpr int MARGIN_HEIGHT = MARGIN_TOP + MARGIN_BOTTOM, MARGIN_WIDTH = MARGIN_LEFT + MARGIN_RIGHT;

template <int POINT = 0, typename Pixel>
__device__ __forceinline__ u32 compute_pattern(const Pixel* __restrict__ center, int pitch) {
  if constexpr (POINT == POINT_COUNT) {
    return 0;
  } else {
    constexpr int FIRST = TAPS_PER_POINT * POINT;
    constexpr Tap A = TAPS[FIRST], B = TAPS[FIRST + 1], C = TAPS[FIRST + 2], D = TAPS[FIRST + 3];
    const auto subtract_center = [&](int dy, int dx) { return center[dy * pitch + dx] - *center; };
    bool is_set = subtract_center(A.dy, A.dx) >= 0;
    if constexpr (B.weight != 0 || C.weight != 0)
      is_set = A.weight * subtract_center(A.dy, A.dx) + B.weight * subtract_center(B.dy, B.dx) +
                   C.weight * subtract_center(C.dy, C.dx) +
                   D.weight * subtract_center(D.dy, D.dx) >=
               0;
    return u32(is_set) << POINT | compute_pattern<POINT + 1>(center, pitch);
  }
}

// Returns whether is_valid(offset) is true for the center, at offset 0, and for every tap.
template <int TAP = 0, typename Predicate>
__device__ __forceinline__ bool is_neighborhood_valid(int pitch, Predicate is_valid) {
  if constexpr (TAP == TAPS_PER_POINT * POINT_COUNT) {
    return is_valid(0);
  } else {
    constexpr Tap CURRENT = TAPS[TAP];
    return is_valid(CURRENT.dy * pitch + CURRENT.dx) &
           is_neighborhood_valid<TAP + 1>(pitch, is_valid);
  }
}

__device__ __forceinline__ int convert_pattern_to_bin(u32 pattern,
                                                      const int* __restrict__ rotation_bins) {
  // The first bit of each circular run of set bits. A uniform pattern has at most one.
  const u32 starts = pattern & ~(pattern << 1 | pattern >> (POINT_COUNT - 1));
  const int set_count = __popc(pattern),
            rotation = starts > 1 ? POINT_COUNT + 1 - __ffs(starts) : 0;
  const int rotated_code = set_count ? 1 + (set_count - 1) * POINT_COUNT + rotation : 0;
  return METHOD == DEFAULT       ? pattern
         : METHOD == ROR         ? rotation_bins[pattern]
         : starts & (starts - 1) ? BIN_COUNT - 1
         : METHOD == UNIFORM     ? set_count
                                 : rotated_code;
}

// Returns the bin of pixel `index`, which must be inside the margins, or BIN_COUNT if it has none.
__device__ __forceinline__ int compute_bin(const u8* __restrict__ pixels,
                                           const u8* __restrict__ valid, i64 index, int pitch,
                                           const int* __restrict__ rotation_bins) {
  const auto is_valid = [&](int offset) { return valid[index + offset] != 0; };
  if (valid && !is_neighborhood_valid(pitch, is_valid)) return BIN_COUNT;
  return convert_pattern_to_bin(compute_pattern(pixels + index, pitch), rotation_bins);
}

// Launch: one thread per pixel.
extern "C" __global__ void compute_lbp_bins(
    i64 pixel_count, const u8* __restrict__ pixels,
    const u8* __restrict__ valid,  // (planes, rows, columns); may be null
    int row_count, int column_count, const int* __restrict__ rotation_bins, int* __restrict__ out) {
  const i64 index = get_global_thread_index();
  if (index >= pixel_count) return;
  const int row = index / column_count % row_count, column = index % column_count;
  const bool is_inside = row >= MARGIN_TOP && row < row_count - MARGIN_BOTTOM &&
                         column >= MARGIN_LEFT && column < column_count - MARGIN_RIGHT;
  out[index] =
      is_inside ? compute_bin(pixels, valid, index, column_count, rotation_bins) : BIN_COUNT;
}

// `counts` has BIN_COUNT + 1 entries that sum to `total`. The whole block must call.
__device__ __forceinline__ void normalize_counts(const u32* counts, u32 total, float* out) {
  const float code_count = total - counts[BIN_COUNT];
  for (int i = threadIdx.x; i < BIN_COUNT; i += blockDim.x) out[i] = counts[i] / code_count;
}

// Writes `out` if `blocks_per_plane` is 1. Otherwise, adds to the zeroed `total_counts`.
//
// Launch:   `blocks_per_plane` blocks per plane.
// Requires: row_count > MARGIN_HEIGHT and column_count > MARGIN_WIDTH.
extern "C" __global__ void count_lbp_codes(
    const u8* __restrict__ pixels, const u8* __restrict__ valid, int row_count, int column_count,
    const int* __restrict__ rotation_bins, int blocks_per_plane,
    u32* __restrict__ total_counts,  // (planes, BIN_COUNT + 1)
    float* __restrict__ out) {       // (planes, BIN_COUNT)
  __shared__ u32 counts[BIN_COUNT + 1];
  for (int i = threadIdx.x; i <= BIN_COUNT; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  const i64 plane = blockIdx.x / blocks_per_plane;
  const i64 first_center = (plane * row_count + MARGIN_TOP) * column_count + MARGIN_LEFT;
  const int height = row_count - MARGIN_HEIGHT, width = column_count - MARGIN_WIDTH;
  const BlockPartition partition = get_block_partition(blocks_per_plane);
  for (GridCursor cursor(partition.get_first_index(), partition.get_stride(), width);
       cursor.row < height; cursor.advance()) {
    const i64 index = first_center + (cursor.row * column_count + cursor.column);
    atomicAdd(counts + compute_bin(pixels, valid, index, column_count, rotation_bins), 1u);
  }
  __syncthreads();
  if (blocks_per_plane == 1)
    return normalize_counts(counts, height * width, out + plane * BIN_COUNT);
  for (int i = threadIdx.x; i <= BIN_COUNT; i += blockDim.x)
    if (counts[i]) atomicAdd(total_counts + plane * (BIN_COUNT + 1) + i, counts[i]);
}

// Launch: one block per plane.
extern "C" __global__ void normalize_lbp_counts(const u32* __restrict__ total_counts, int total,
                                                float* __restrict__ out) {
  const i64 plane = blockIdx.x;
  normalize_counts(total_counts + plane * (BIN_COUNT + 1), total, out + plane * BIN_COUNT);
}

// A block counts BINS_PER_GROUP bins, in fields 1 and above of its running sums. Field 0 counts
// all.
//
// Launch: one block per strip, group of bins and plane, with one thread per column of levels that a
//         strip covers; 16 * WORD_COUNT bytes of shared memory per thread.
extern "C" __global__ void __launch_bounds__(512)
    compute_lbp_maps(const u16* __restrict__ levels,  // (planes, span_height, pitch)
                     GRID_PARAMETERS, const int* __restrict__ rotation_bins,
                     float* __restrict__ out) {  // (planes, BIN_COUNT, rows, columns)
  constexpr int FIELDS_PER_WORD = 64 / WINDOW_COUNT_BITS;
  constexpr int BINS_PER_GROUP = WORD_COUNT * FIELDS_PER_WORD - 1;
  constexpr int GROUP_COUNT = (BIN_COUNT + BINS_PER_GROUP - 1) / BINS_PER_GROUP;
  extern __shared__ u64 shared[];
  const WindowGrid grid = GRID;
  const Strip strip(grid);
  const i64 plane_index = strip.layer / GROUP_COUNT;
  const int first_bin = strip.layer % GROUP_COUNT * BINS_PER_GROUP;
  const u16* plane = levels + plane_index * span_height * pitch;
  out += (plane_index * BIN_COUNT + first_bin) * row_count * column_count;

  const auto compute_terms = [&](const u16* corner, u64* words) {
    const u16* center = corner + MARGIN_TOP * pitch + MARGIN_LEFT;
    const bool has_code =
        is_neighborhood_valid(pitch, [&](int offset) { return center[offset] != INVALID_LEVEL; });
    const u32 index =
        convert_pattern_to_bin(compute_pattern(center, pitch), rotation_bins) - first_bin;
    const u32 field = index + 1;
    const u64 term = u64(has_code && index < BINS_PER_GROUP)
                     << field % FIELDS_PER_WORD * WINDOW_COUNT_BITS;
#pragma unroll
    for (int w = 0; w < WORD_COUNT; ++w) words[w] = field / FIELDS_PER_WORD == w ? term : 0;
    words[0] += has_code;
  };

  BoxSums<WORD_COUNT> sums = {grid, strip, shared, 0};
  const int column = sums.get_window_column();
  u64 totals[WORD_COUNT] = {};
  const auto get_count = [&](int field) {
    const u64 word = totals[field / FIELDS_PER_WORD] >> field % FIELDS_PER_WORD * WINDOW_COUNT_BITS;
    return float(u32(word) % (1u << WINDOW_COUNT_BITS));
  };
  for (int row = strip.top; row < strip.bottom; ++row) {
    sums.advance(plane, row, height - MARGIN_HEIGHT, width - MARGIN_WIDTH, totals, compute_terms);
    if (column < 0) continue;
    const float code_count = is_center_valid(grid, plane, row, column) ? get_count(0) : get_nan();
#pragma unroll
    for (int k = 0; k < BINS_PER_GROUP; ++k)
      if (first_bin + k < BIN_COUNT)
        out[(i64(k) * row_count + row) * column_count + column] = get_count(k + 1) / code_count;
  }
}
