// Computes a magnitude map per orientation from pixels.
// CPU implementation: backends/numpy/edges/maps.py.
//
// Each stage processes one tile, in shared or global memory. The whole block must call. A thread
// processes a vertical strip of one column, so it loads each row of its window once. Each map is
// padded with BORDER_WIDTH rows and columns of zeros.
#include "common/common.cuh"

struct Tile {
  int row_count, column_count;
  BlockPartition partition;

  __device__ int get_area() const { return row_count * column_count; }
  __device__ int get_pitch() const { return column_count + 2 * BORDER_WIDTH; }
  __device__ int get_map_size() const { return (row_count + 2 * BORDER_WIDTH) * get_pitch(); }
  __device__ int get_map_index(int row, int column) const {
    return (row + BORDER_WIDTH) * get_pitch() + column + BORDER_WIDTH;
  }
  __device__ int get_words_per_row() const { return (column_count + 63) / 64; }
  __device__ int get_clamped_index(int row, int column) const {
    return min(max(row, 0), row_count - 1) * column_count + min(max(column, 0), column_count - 1);
  }

  template <int STRIP_HEIGHT = 16, typename Visitor>
  __device__ void for_each_strip(Visitor visit) const {
    for (GridCursor cursor(partition.get_first_index(), partition.get_stride(), column_count);
         cursor.row * STRIP_HEIGHT < row_count; cursor.advance())
      visit(cursor.row * STRIP_HEIGHT, min(cursor.row * STRIP_HEIGHT + STRIP_HEIGHT, row_count),
            cursor.column);
  }
};

struct PixelTriple {
  int west, center, east;
};

// Calls visit(index, above, middle, below) with each pixel's 3 x 3 window; the border is
// replicated.
template <typename Visitor>
__device__ __forceinline__ void for_each_window(const Tile& tile, const u8* plane, Visitor visit) {
  tile.for_each_strip([&](int top, int bottom, int column) {
    const int west = max(column - 1, 0), east = min(column + 1, tile.column_count - 1);
    const auto load_row = [&](int row) {
      const u8* row_pixels = plane + row * tile.column_count;
      return PixelTriple{row_pixels[west], row_pixels[column], row_pixels[east]};
    };
    PixelTriple above = load_row(max(top - 1, 0)), middle = load_row(top);
#pragma unroll 4
    for (int row = top; row < bottom; ++row) {
      const PixelTriple below = load_row(min(row + 1, tile.row_count - 1));
      visit(row * tile.column_count + column, above, middle, below);
      above = middle, middle = below;
    }
  });
}

// Histogram equalization ranks each pixel by a key. The table has one padding word after each
// thread's 16 keys, to avoid bank conflicts in the scan. Requires 256 threads per block.
constexpr int KEY_TABLE_SIZE = EDGE_KEY_COUNT + EDGE_KEY_COUNT / 16 + 8;

__device__ __forceinline__ int get_key_slot(int key) { return key + (key >> 4); }

template <typename Visitor>
__device__ __forceinline__ void for_each_key(const Tile& tile, const u8* pixels, Visitor visit) {
  for_each_window(
      tile, pixels, [&](int index, PixelTriple above, PixelTriple middle, PixelTriple below) {
        const auto sum_row = [](PixelTriple row) { return row.west + row.center + row.east; };
        visit(index,
              get_key_slot(sum_row(above) + sum_row(middle) + sum_row(below) + 7 * middle.center));
      });
}

__device__ __forceinline__ void build_key_histogram(const Tile& tile, const u8* pixels,
                                                    u32* table) {
  clear_words(table, KEY_TABLE_SIZE);
  __syncthreads();
  for_each_key(tile, pixels, [table](int, int slot) { atomicAdd(table + slot, 1u); });
  __syncthreads();
}

// Converts the tile's key counts in `table` to levels, and writes each pixel's level to `levels`.
__device__ __forceinline__ void equalize_tile(const Tile& tile, const u8* pixels, u32* table,
                                              u8* levels) {
  u32 *thread_keys = table + get_key_slot(16 * threadIdx.x),
      *warp_totals = table + get_key_slot(EDGE_KEY_COUNT);
  u32 counts[16], total = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) total += counts[i] = thread_keys[i];
  u32 prefix_sum = total;
  for (int step = 1; step < WARP; step *= 2) {
    const u32 preceding_sum = __shfl_up_sync(ALL_LANES, prefix_sum, step);
    prefix_sum += threadIdx.x % WARP >= step ? preceding_sum : 0;
  }
  if (threadIdx.x % WARP == WARP - 1) warp_totals[threadIdx.x / WARP] = prefix_sum;
  __syncthreads();
  prefix_sum -= total;
  for (int warp = 0; warp < threadIdx.x / WARP; ++warp) prefix_sum += warp_totals[warp];
  // The level is 64 * (2 * prefix_sum + counts[i]) / (2 * area). `estimate` is exact or 1 too low.
  const u32 area = tile.get_area();
  const float rank_scale = 31.9999f / area;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const u32 twice_rank = 2 * prefix_sum + counts[i], estimate = twice_rank * rank_scale;
    thread_keys[i] = estimate + (32 * twice_rank - estimate * area >= area);
    prefix_sum += counts[i];
  }
  __syncthreads();
  for_each_key(tile, pixels, [&](int index, int slot) { levels[index] = table[slot]; });
}

// Calls visit(index, 8 * magnitude + 7 - orientation).
template <typename Visitor>
__device__ __forceinline__ void for_each_gradient(const Tile& tile, const u8* levels,
                                                  Visitor visit) {
  for_each_window(
      tile, levels, [&](int index, PixelTriple above, PixelTriple middle, PixelTriple below) {
        // Each template weights three of the four differences across the pixel.
        const int east = middle.east - middle.west, northeast = above.east - below.west;
        const int north = above.center - below.center, northwest = above.west - below.east;
        const int responses[4] = {northeast + 2 * north + northwest, north + 2 * northwest - east,
                                  northwest - 2 * east - northeast, -east - 2 * northeast - north};
        int gradient = 0;
#pragma unroll
        for (int k = 0; k < 4; ++k)
          gradient = max(gradient, max(8 * responses[k] + 7 - k, 3 - k - 8 * responses[k]));
        visit(index, gradient);
      });
}

// Adds to out[k] the number of pixels with a nonzero magnitude and orientation k or k + 4.
// Requires at most 255 pixels per thread, because the counters have 8 bits.
__device__ __forceinline__ void count_tile_orientations(const Tile& tile, const u8* levels,
                                                        u32* out) {
  u32 counts = 0;
  for_each_gradient(tile, levels,
                    [&](int, int gradient) { counts += u32(gradient > 7) << 8 * (~gradient & 3); });
  const u32 even = reduce_sum<WARP>(counts & 0x00ff00ffu),
            odd = reduce_sum<WARP>(counts >> 8 & 0x00ff00ffu);
  const int k = threadIdx.x % WARP;
  if (k < 4) atomicAdd(out + k, (k % 2 ? odd : even) >> k / 2 * 16 & 0xffffu);
}

// For edges at k * 45 degrees, returns 2 on the edge, 1 adjacent to it if WIDTH is 3, and else 0.
template <int WIDTH>
__device__ constexpr int get_mask_weight(int k, int dy, int dx) {
  const int distance = k == 0 ? dy : k == 1 ? dy + dx : k == 2 ? dx : dy - dx;
  return distance == 0 ? 2 : WIDTH == 3 && distance * distance == 1;
}

// Opposite orientations use the same mask, so they are smoothed in the two halves of one word. Each
// loaded row contributes to the sums of the five output rows whose masks cover it.
template <int WIDTH>
__device__ __forceinline__ void smooth_tile_gradients(const Tile& tile, const u16* gradients,
                                                      u8* maps) {
  tile.for_each_strip([&](int top, int bottom, int column) {
    u32 sums[4][5] = {};
#pragma unroll 5
    for (int row = top - 2; row < bottom + 2; ++row) {
#pragma unroll
      for (int dx = -2; dx <= 2; ++dx) {
        const bool is_inside =
            u32(row) < u32(tile.row_count) && u32(column + dx) < u32(tile.column_count);
        const u32 gradient = is_inside ? gradients[row * tile.column_count + column + dx] : 0;
        const u32 packed_magnitude = gradient >> 3 << (gradient & 4 ? 0 : 16);
#pragma unroll
        for (int k = 0; k < 4; ++k)
#pragma unroll
          for (int delay = 0; delay < 5; ++delay)
            sums[k][delay] += get_mask_weight<WIDTH>(k, 2 - delay, dx) *
                              ((gradient & 3) == 3 - k ? packed_magnitude : 0);
      }
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const u32 divisor = 4 * (WIDTH == 1 ? 10 : k % 2 ? 18 : 20);
        if (row >= top + 2) {
          u8* cell = maps + tile.get_map_index(row - 2, column);
          cell[i64(k) * tile.get_map_size()] = (sums[k][0] & 0xffff) / divisor;
          cell[i64(k + 4) * tile.get_map_size()] = (sums[k][0] >> 16) / divisor;
        }
#pragma unroll
        for (int delay = 0; delay < 5; ++delay) sums[k][delay] = delay < 4 ? sums[k][delay + 1] : 0;
      }
    }
  });
}

// The alternate method: five pixels along the edge, minus the adjacent five on its darker side.
__device__ __forceinline__ void apply_tile_templates(const Tile& tile, const u8* levels,
                                                     u16* maps) {
  for (GridCursor cursor(tile.partition.get_first_index(), tile.partition.get_stride(),
                         tile.column_count);
       cursor.row < tile.row_count; cursor.advance()) {
    int responses[4] = {};
#pragma unroll
    for (int step = -2; step <= 2; ++step) {
      const auto get_level = [&](int dy, int dx) {
        return levels[tile.get_clamped_index(cursor.row + dy, cursor.column + dx)];
      };
      responses[0] += get_level(0, step) - get_level(1, step);
      responses[1] += get_level(step, 0) - get_level(step, 1);
      responses[2] += get_level(0, step) - get_level(-1, step);
      responses[3] += get_level(step, 0) - get_level(step, -1);
    }
#pragma unroll
    for (int k = 0; k < 4; ++k)
      maps[k * tile.get_map_size() + tile.get_map_index(cursor.row, cursor.column)] =
          max(responses[k], 0);
  }
}
