// Sliding-window iteration. CPU implementation: backends/numpy/sliding_window.py.
//
// A pair or a mask response is anchored at the top-left corner of the pixels that it covers, so the
// anchors of a window form a box slightly smaller than the window. A block processes one strip of
// windows from top to bottom. window_levels.cu pads the levels, so no bounds checks are required.
//
// Macros: INVALID_LEVEL, the level of an invalid or out-of-bounds pixel.
#include "common/common.cuh"

struct WindowGrid {
  int height, width, step;      // of the windows
  int row_count, column_count;  // of the window grid
  int span_height, pitch;       // of a padded plane of levels
  int strip_height, strip_width;
};
#define GRID_PARAMETERS                                                                         \
  int height, int width, int step, int row_count, int column_count, int span_height, int pitch, \
      int strip_height, int strip_width
#define GRID \
  {height, width, step, row_count, column_count, span_height, pitch, strip_height, strip_width}

// The windows of one block. Blocks are ordered by layer, then by strip row, then by strip column.
struct Strip {
  int layer, top, bottom, left;

  __device__ explicit Strip(const WindowGrid& grid, int first_block = 0) {
    const u32 block = first_block + blockIdx.x;
    const u32 horizontal_strip_count = (grid.column_count - 1) / grid.strip_width + 1;
    const u32 vertical_strip_count = (grid.row_count - 1) / grid.strip_height + 1;
    left = block % horizontal_strip_count * grid.strip_width;
    top = block / horizontal_strip_count % vertical_strip_count * grid.strip_height;
    bottom = min(top + grid.strip_height, grid.row_count);
    layer = block / horizontal_strip_count / vertical_strip_count;
  }
};

// The box of pair anchors for one offset, and the displacement of both pixels from an anchor.
struct PairBox {
  int first_offset, second_offset, height, width;

  __device__ PairBox(const WindowGrid& grid, Offset offset)
      : first_offset(max(0, -offset.dy) * grid.pitch + max(0, -offset.dx)),
        second_offset(max(0, offset.dy) * grid.pitch + max(0, offset.dx)),
        height(grid.height - abs(offset.dy)),
        width(grid.width - abs(offset.dx)) {}
};

// Calls visit(level_row, sign) for each row that leaves (-1) or enters (1) a box of `height` rows
// when it advances to the window row `row`.
template <typename Visitor>
__device__ __forceinline__ void for_each_changed_row(const WindowGrid& grid, const Strip& strip,
                                                     int row, int height, Visitor visit) {
  const int top = row * grid.step,
            changed_row_count = row == strip.top ? height : min(grid.step, height);
#pragma unroll 1
  for (int k = 0; k < changed_row_count; ++k) {
    if (row > strip.top) visit(top - grid.step + k, -1);
    visit(top + height - changed_row_count + k, 1);
  }
}

// Running sums over boxes, at a cost that is independent of the box size. Each thread reads one
// column of levels and accumulates the sums of the box that starts there. Intermediate sums may
// overflow, because their differences are exact.
template <int SUM_COUNT>
struct BoxSums {
  const WindowGrid& grid;
  const Strip& strip;
  u64* shared;  // 2 * SUM_COUNT * blockDim.x
  int buffer_index;

  __device__ int get_level_column() const { return strip.left * grid.step + threadIdx.x; }

  // The column of this thread's window, or -1 if it has none.
  __device__ int get_window_column() const {
    const int index = threadIdx.x / grid.step;
    const bool has_window = threadIdx.x % grid.step == 0 && index < grid.strip_width;
    return has_window && strip.left + index < grid.column_count ? strip.left + index : -1;
  }

  // Advances `totals` to `row`. compute_terms(corner, words) must write the terms of one anchor to
  // `words`. The whole block must call.
  template <typename TermFunction>
  __device__ void advance(const u16* plane, int row, int height, int width, u64* totals,
                          TermFunction compute_terms) {
    u64 deltas[SUM_COUNT] = {};
    if (get_level_column() < (grid.column_count - 1) * grid.step + width)
      for_each_changed_row(grid, strip, row, height, [&](int level_row, int sign) {
        u64 words[SUM_COUNT];
        compute_terms(plane + i64(level_row) * grid.pitch + get_level_column(), words);
#pragma unroll
        for (int w = 0; w < SUM_COUNT; ++w) deltas[w] += sign > 0 ? words[w] : -words[w];
      });

    // Double buffering avoids a second barrier.
    u64* prefix_sums = shared + (buffer_index ^= 1) * SUM_COUNT * blockDim.x;
    const int thread_index = threadIdx.x, lane = thread_index % WARP,
              last_thread = min(thread_index + width, int(blockDim.x)) - 1;
#pragma unroll
    for (int w = 0; w < SUM_COUNT; ++w) {
      u64 sum = deltas[w];
#pragma unroll
      for (int distance = 1; distance < WARP; distance *= 2) {
        const u64 preceding_sum = __shfl_up_sync(ALL_LANES, sum, distance);
        if (lane >= distance) sum += preceding_sum;
      }
      prefix_sums[w * blockDim.x + thread_index] = sum;
      totals[w] -= sum - deltas[w];
    }
    __syncthreads();
#pragma unroll
    for (int w = 0; w < SUM_COUNT; ++w) totals[w] += prefix_sums[w * blockDim.x + last_thread];
#pragma unroll 1
    for (int warp_end = thread_index | (WARP - 1); warp_end < last_thread; warp_end += WARP)
#pragma unroll
      for (int w = 0; w < SUM_COUNT; ++w) totals[w] += prefix_sums[w * blockDim.x + warp_end];
  }
};

__device__ __forceinline__ bool is_center_valid(const WindowGrid& grid, const u16* plane, int row,
                                                int column) {
  const i64 level_row = row * grid.step + grid.height / 2;
  return plane[level_row * grid.pitch + column * grid.step + grid.width / 2] != INVALID_LEVEL;
}

// Sums of the powers of x - `pivot`, an integer. They are exact if the results fit in 64 bits.
struct CentralPowerSums {
  i64 first, second, third, fourth;

  __device__ CentralPowerSums(u64 n, u64 s1, u64 s2, u64 s3, u64 s4, u64 pivot)
      : first(s1 - pivot * n),
        second(s2 - pivot * (2 * s1 - pivot * n)),
        third(s3 - pivot * (3 * s2 - pivot * (3 * s1 - pivot * n))),
        fourth(s4 - pivot * (4 * s3 - pivot * (6 * s2 - pivot * (4 * s1 - pivot * n)))) {}
};
