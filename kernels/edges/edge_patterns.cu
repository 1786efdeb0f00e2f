// The fused kernels for diagonal, normal and Euclidean growth and for co-occurrence, for a small
// tile. Warp k processes the segments of orientation k one at a time, as bitsets.
// CPU implementation: line_search.py and cooccurrence.py in backends/numpy/edges/.
//
// Macros:   those of edge_detection.cuh. The GROW_ macros have no effect.
// Launch:   one block of 256 threads per tile.
// Requires: at most 64 rows and columns.
#include "common/common.cuh"
#include "edges/edge_detection.cuh"
#include "edges/edge_elements.cuh"

constexpr int MAX_POWER_COUNT = 5;

// Returns the bits from `first` to `last` that are within a word.
__device__ __forceinline__ u64 create_interval_mask(int first, int last) {
  first = max(first, 0), last = min(last, 63);
  return first <= last ? ~0ull << first & ~0ull >> (63 - last) : 0;
}

__device__ __forceinline__ Bitset create_tile_mask(int row_count, int column_count) {
  const int row = 2 * (threadIdx.x % WARP);
  const u64 row_mask = create_interval_mask(0, column_count - 1);
  return {row < row_count ? row_mask : 0, row + 1 < row_count ? row_mask : 0};
}

// Calls visit(row, column) in every lane for each pixel of `segment`.
template <typename Visitor>
__device__ __forceinline__ void for_each_pixel(Bitset segment, Visitor visit) {
  for (u32 lanes = __ballot_sync(ALL_LANES, segment.has_pixels_in_lane()); lanes;
       lanes &= lanes - 1) {
    const int lane = __ffs(lanes) - 1;
#pragma unroll 1
    for (int half = 0; half < 2; ++half)
      for (u64 bits = __shfl_sync(ALL_LANES, half ? segment.lower : segment.upper, lane); bits;
           bits &= bits - 1)
        visit(2 * lane + half, __ffsll(bits) - 1);
  }
}

__device__ __forceinline__ u64 shift_columns(u64 bits, int dx) {
  return bits << (dx > 0) >> (dx < 0);
}

// Dilates `bitset` by `step` and its negation. `step` must be the same in every lane.
__device__ __forceinline__ Bitset dilate_along_line(Bitset bitset, Offset step) {
  if (!step.dy) return bitset.dilate_horizontally();
  const int lane = threadIdx.x % WARP;
  const u64 above = __shfl_up_sync(ALL_LANES, bitset.lower, 1),
            below = __shfl_down_sync(ALL_LANES, bitset.upper, 1);
  return bitset | Bitset{shift_columns(lane > 0 ? above : 0, step.dx) |
                             shift_columns(bitset.lower, -step.dx),
                         shift_columns(bitset.upper, step.dx) |
                             shift_columns(lane < WARP - 1 ? below : 0, -step.dx)};
}

// Dilates `segment` and `targets` in lockstep, and returns the first generation in which they
// intersect within `tile_mask`, or NO_CONTACT.
__device__ __forceinline__ int grow_along_lines(Bitset segment, Offset segment_step, Bitset targets,
                                                Offset target_step, Bitset tile_mask,
                                                int max_generation) {
  for (int generation = 1; generation <= max_generation; ++generation) {
    segment = dilate_along_line(segment, segment_step);
    targets = dilate_along_line(targets, target_step);
    if ((segment & targets & tile_mask).has_pixels_in_warp()) return generation;
  }
  return NO_CONTACT;
}

// Returns the squared distance from (0, `column`) to the nearest of `bits` in row `dy`.
__device__ __forceinline__ u32 get_squared_distance(u64 bits, int dy, int column) {
  if (!bits) return UNREACHABLE;
  // `__ffsll(0) - 1` wraps to the largest u32, and `__clzll(0)` is 64.
  const int dx = min(u32(__ffsll(bits >> column) - 1), u32(__clzll(bits << (63 - column))));
  return dy * dy + dx * dx;
}

// Returns the squared Euclidean distance from `segment` to the non-empty `targets`.
__device__ __forceinline__ u32 find_squared_distance(Bitset segment, Bitset targets) {
  const int upper_row = 2 * (threadIdx.x % WARP);
  u32 minimum = UNREACHABLE;
  for_each_pixel(segment, [&](int row, int column) {
    minimum = min(minimum, min(get_squared_distance(targets.upper, upper_row - row, column),
                               get_squared_distance(targets.lower, upper_row + 1 - row, column)));
  });
  return ~reduce_max(~minimum);
}

extern "C" __global__ void __launch_bounds__(256) compute_pattern_sums(
    const u8* __restrict__ pixels,  // (tiles, rows, columns)
    int row_count, int column_count,
    const Offset* __restrict__ line_steps,  // (ORIENTATION_COUNT,), or null for Euclidean growth
    int power_count,
    double* __restrict__ out) {  // (tiles, ORIENTATION_COUNT, ORIENTATION_COUNT, power_count + 1)
  __shared__ Workspace workspace;
  const Tile tile = {row_count, column_count, {0, 1}};
  find_edges(tile, pixels + i64(blockIdx.x) * tile.get_area(), workspace);
  const int k = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  if (k >= ORIENTATION_COUNT) return;

  const Bitset tile_mask = create_tile_mask(row_count, column_count);
  double sums[MAX_POWER_COUNT] = {}, origin = 0;  // for the target orientation `lane`
  for (Bitset remaining = Bitset::load(workspace.gap_buffers + k * row_count, row_count);
       remaining.has_pixels_in_warp();) {
    const Bitset segment = extract_segment(remaining);
    u32 contact = NO_CONTACT;  // a generation, or a squared distance of at least 4
#pragma unroll 1
    for (int j = 0; j < ORIENTATION_COUNT; ++j) {
      Bitset targets = Bitset::load(workspace.gap_buffers + j * row_count, row_count);
      if (j == k) targets = targets & ~segment;
      if (!targets.has_pixels_in_warp()) continue;
      const u32 result = line_steps
                             ? grow_along_lines(segment, line_steps[k], targets, line_steps[j],
                                                tile_mask, max(row_count, column_count) - 1)
                             : max(4u, find_squared_distance(segment, targets));
      if (j == lane) contact = result;
    }
    if (contact != NO_CONTACT) {
      const double generation = line_steps ? double(contact) : sqrt(double(contact)) / 2;
      if (origin == 0) origin = generation;  // equal generations then have a variance of exactly 0
      double term = 1;
#pragma unroll
      for (int power = 0; power < MAX_POWER_COUNT; ++power)
        sums[power] += term, term *= generation - origin;
    }
  }
  if (lane >= ORIENTATION_COUNT) return;
  out += ((i64(blockIdx.x) * ORIENTATION_COUNT + k) * ORIENTATION_COUNT + lane) * (power_count + 1);
#pragma unroll
  for (int power = 0; power < MAX_POWER_COUNT; ++power)
    if (power < power_count) out[power] = sums[power];
  out[power_count] = origin;
}

// Dilates `segment` by the structuring element whose rows are element[-radius] to element[radius].
__device__ __forceinline__ Bitset dilate_by_element(Bitset segment, const ColumnInterval* element,
                                                    int radius) {
  const int upper_row = 2 * (threadIdx.x % WARP);
  Bitset dilated = {};
  for_each_pixel(segment, [&](int row, int column) {
    const auto create_row_mask = [&](int dy) {
      if (abs(dy) > radius) return 0ull;
      return create_interval_mask(column + element[dy].first, column + element[dy].last);
    };
    dilated =
        dilated | Bitset{create_row_mask(upper_row - row), create_row_mask(upper_row + 1 - row)};
  });
  return dilated;
}

extern "C" __global__ void __launch_bounds__(256) count_small_tile_cooccurrences(
    const u8* __restrict__ pixels,  // (tiles, rows, columns)
    int row_count, int column_count,
    const ColumnInterval* __restrict__ elements,  // (generations, orientations, 2 * radius + 1)
    int generation_count, int radius,
    int* __restrict__ out) {  // (tiles, generations, orientation pairs)
  __shared__ Workspace workspace;
  const Tile tile = {row_count, column_count, {0, 1}};
  find_edges(tile, pixels + i64(blockIdx.x) * tile.get_area(), workspace);
  const int k = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const Bitset tile_mask = create_tile_mask(row_count, column_count);
  const Bitset plane =
      Bitset::load(workspace.gap_buffers + k * row_count, k < ORIENTATION_COUNT ? row_count : 0);

  for (int index = 0; index < generation_count; ++index) {
    Bitset covered_once = {}, covered_twice = {};
    for (Bitset remaining = plane; remaining.has_pixels_in_warp();) {
      const ColumnInterval* element = get_element(elements, index, k, radius);
      const Bitset dilated =
          dilate_by_element(extract_segment(remaining), element, radius) & tile_mask;
      covered_twice = covered_twice | (covered_once & dilated);
      covered_once = covered_once | dilated;
    }
    __syncthreads();  // the cache aliases the planes and the previous generation's coverage
    workspace.cache[k][0][lane] = covered_once;
    __syncthreads();
    for (int j = k; j < ORIENTATION_COUNT; ++j) {
      const Bitset overlap = j == k ? covered_twice : covered_once & workspace.cache[j][0][lane];
      const int count = reduce_sum<WARP>(__popcll(overlap.upper) + __popcll(overlap.lower));
      if (lane == 0)
        out[(i64(blockIdx.x) * generation_count + index) * PAIR_COUNT + get_pair_index(k, j)] =
            count;
    }
  }
}
