// Segment growth by bitset dilation. A warp stores a plane of 64 x 64 bits, two rows per lane. The
// whole warp must call every function.
// CPU implementation: backends/numpy/edges/bitsets.py.
//
// Macros: GROW_HORIZONTALLY, GROW_VERTICALLY and GROW_DIAGONALLY, each 0 or 1.
#include "common/common.cuh"

constexpr int MAX_GENERATION = GROW_HORIZONTALLY && GROW_VERTICALLY && !GROW_DIAGONALLY
                                   ? MAX_BITSET_SIDE - 1
                                   : MAX_BITSET_SIDE / 2;
constexpr int CACHED_GENERATION_COUNT = 8;
constexpr int NO_CONTACT = 0;

struct alignas(16) Bitset {
  u64 upper, lower;

  __device__ static Bitset load(const u64* plane, int row_count) {
    const int row = 2 * (threadIdx.x % WARP);
    return {row < row_count ? plane[row] : 0, row + 1 < row_count ? plane[row + 1] : 0};
  }
  __device__ Bitset operator|(Bitset other) const {
    return {upper | other.upper, lower | other.lower};
  }
  __device__ Bitset operator&(Bitset other) const {
    return {upper & other.upper, lower & other.lower};
  }
  __device__ Bitset operator~() const { return {~upper, ~lower}; }
  __device__ bool has_pixels_in_lane() const { return (upper | lower) != 0; }
  __device__ bool has_pixels_in_warp() const { return __any_sync(ALL_LANES, has_pixels_in_lane()); }

  // Returns a bitset with only the first pixel of this lane.
  __device__ Bitset get_first_pixel() const {
    return {upper & (0 - upper), upper ? 0 : lower & (0 - lower)};
  }

  __device__ Bitset dilate_horizontally() const {
    return {upper | upper << 1 | upper >> 1, lower | lower << 1 | lower >> 1};
  }
  __device__ Bitset dilate_vertically() const {
    // The first and last lanes receive their input value, which the result already contains.
    const u64 above = __shfl_up_sync(ALL_LANES, lower, 1),
              below = __shfl_down_sync(ALL_LANES, upper, 1);
    return {above | upper | lower, upper | lower | below};
  }

  __device__ Bitset dilate() const {
    if (GROW_DIAGONALLY) return dilate_horizontally().dilate_vertically();
    return (GROW_HORIZONTALLY ? dilate_horizontally() : *this) |
           (GROW_VERTICALLY ? dilate_vertically() : *this);
  }
  // The gap between two segments shrinks by two pixels per generation, so one is dilated twice.
  __device__ Bitset advance_generation() const { return dilate().dilate(); }
};

// The first generations of a plane's growth, cached for the segments of the other planes.
typedef Bitset GenerationCache[CACHED_GENERATION_COUNT][WARP];

__device__ __forceinline__ void grow_plane(Bitset plane, GenerationCache cache) {
  for (int generation = 0; generation < CACHED_GENERATION_COUNT; ++generation)
    cache[generation][threadIdx.x % WARP] = plane = plane.advance_generation();
}

// Removes the first segment from a non-empty `plane` by flood fill, and returns it.
__device__ __forceinline__ Bitset extract_segment(Bitset& plane) {
  const int first_lane = __ffs(__ballot_sync(ALL_LANES, plane.has_pixels_in_lane())) - 1;
  Bitset segment = threadIdx.x % WARP == first_lane ? plane.get_first_pixel() : Bitset{};
  do {
    // A second step within the lane's two rows requires neither a shuffle nor a vote.
    const u64 merged_rows = segment.upper | segment.lower;
    segment = segment | (Bitset{merged_rows, merged_rows}.dilate_horizontally() & plane);
    plane = plane & ~segment;
    segment = segment | (segment.dilate_horizontally().dilate_vertically() & plane);
  } while ((segment & plane).has_pixels_in_warp());
  return segment;
}

// Dilates only `segment`, and returns the generation of its first contact with `other_segments`.
__device__ __forceinline__ int grow_segment(Bitset segment, Bitset other_segments) {
  // With horizontal growth, a segment can only reach segments that have a row in common with it.
  const Bitset row_mask = {segment.upper ? ~0ull : 0, segment.lower ? ~0ull : 0};
  if (!(GROW_VERTICALLY ? other_segments : other_segments & row_mask).has_pixels_in_warp())
    return NO_CONTACT;
  for (int generation = 1; generation <= MAX_GENERATION; ++generation) {
    segment = segment.advance_generation();
    if ((segment & other_segments).has_pixels_in_warp()) return generation;
  }
  return NO_CONTACT;
}

// Returns the generation of the first contact between `segment` and the plane in `cache`. The
// segment is dilated only if no cached generation intersects it.
__device__ __forceinline__ int find_contact_generation(Bitset segment,
                                                       const GenerationCache cache) {
#pragma unroll
  for (int generation = 1; generation <= CACHED_GENERATION_COUNT; ++generation)
    if ((segment & cache[generation - 1][threadIdx.x % WARP]).has_pixels_in_warp())
      return generation;
  const int extra_generations =
      grow_segment(segment, cache[CACHED_GENERATION_COUNT - 1][threadIdx.x % WARP]);
  return extra_generations == NO_CONTACT ? NO_CONTACT : CACHED_GENERATION_COUNT + extra_generations;
}
