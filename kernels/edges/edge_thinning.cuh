// Converts magnitude maps to bit planes of thinned edges, and fills their gaps.
// CPU implementation: backends/numpy/edges/thinning.py.
#include "common/common.cuh"
#include "edges/edge_maps.cuh"

// The step of the scan lines that cross edges of angle_index * 45 degrees, and the step along those
// edges.
__device__ __forceinline__ int get_scan_dy(int angle_index) { return angle_index != 2; }
__device__ __forceinline__ int get_scan_dx(int angle_index) {
  return angle_index == 3 ? -1 : angle_index != 0;
}
__device__ __forceinline__ int get_edge_step(int angle_index, int pitch) {
  return angle_index == 0 ? 1 : angle_index == 1 ? 1 - pitch : angle_index == 2 ? pitch : pitch + 1;
}

// Returns the weighted centroid of the run that starts at `cell`, in steps, rounded half up.
template <typename Cell>
__device__ __forceinline__ int find_run_center(const Cell* cell, int step, int edge_step,
                                               bool is_wide) {
  u32 length = 0, weight_sum = 0;
  u64 moment = 0;
  for (u32 weight; (weight = *cell) != 0; cell += step, ++length) {
    if (is_wide) weight += cell[edge_step] + cell[-edge_step];
    weight_sum += weight, moment += u64(length) * weight;
  }
  // `estimate` is exact or 1 too low, and much faster than an integer division.
  const u32 estimate = __fdividef(float(moment), float(weight_sum)) + 0.25f;
  return estimate + (2 * moment >= u64(2 * estimate + 1) * weight_sum);
}

// A thread finds the runs that start in eight pixels of a column, and then their centers, which
// balances the number of runs per lane. Requires `edges` zeroed.
template <int MAP_COUNT, typename Cell>
__device__ __forceinline__ void thin_tile_edges(const Tile& tile, const Cell* maps, bool is_wide,
                                                u64* edges) {
  const int pitch = tile.get_pitch();
  tile.for_each_strip<8>([&](int top, int bottom, int column) {
    u64 run_starts = 0;
    for (int row = top; row < bottom; ++row) {
      u32 row_starts = 0;
#pragma unroll
      for (int k = 0; k < MAP_COUNT; ++k) {
        const int angle_index = k * (8 / MAP_COUNT) % 4;
        const Cell* cell = maps + i64(k) * tile.get_map_size() + tile.get_map_index(row, column);
        row_starts |= u32(*cell != 0 &
                          cell[-get_scan_dy(angle_index) * pitch - get_scan_dx(angle_index)] == 0)
                      << k;
      }
      // Diagonal scan lines visit only the pixels with an even row + column.
      if (MAP_COUNT == 8 && (row + column) % 2) row_starts &= 0x55;
      run_starts |= u64(row_starts) << 8 * (row - top);
    }
    for (; run_starts; run_starts &= run_starts - 1) {
      const int bit = __ffsll(run_starts) - 1, row = top + (bit >> 3), k = bit & 7,
                angle_index = k * (8 / MAP_COUNT) & 3;
      const int dy = get_scan_dy(angle_index), dx = get_scan_dx(angle_index);
      const Cell* start = maps + i64(k) * tile.get_map_size() + tile.get_map_index(row, column);
      const int step_count =
          find_run_center(start, dy * pitch + dx, get_edge_step(angle_index, pitch), is_wide);
      u32* row_words = reinterpret_cast<u32*>(edges + (k * tile.row_count + row + step_count * dy) *
                                                          tile.get_words_per_row());
      atomicOr(row_words + (column + step_count * dx >> 5), 1u << (column + step_count * dx & 31));
    }
  });
}

// The position of one word of an edge plane. `index` is its flat index over all planes.
struct WordPosition {
  i64 index;
  int row, word, row_count, words_per_row;
};

// The eight neighbors of each pixel in a word, and masks of the pixels that have at least one, two
// or three neighbors set.
struct Neighborhood {
  u64 east, northeast, north, northwest, west, southwest, south, southeast;
  u64 at_least_one = 0, at_least_two = 0, at_least_three = 0;

  __device__ Neighborhood(const u64* plane, const WordPosition& position) {
    u64 center;
    load_row(plane, position, -1, northwest, north, northeast);
    load_row(plane, position, 0, west, center, east);
    load_row(plane, position, 1, southwest, south, southeast);
    const u64 neighbors[] = {east, northeast, north, northwest, west, southwest, south, southeast};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      at_least_three |= at_least_two & neighbors[i], at_least_two |= at_least_one & neighbors[i],
          at_least_one |= neighbors[i];
  }

  __device__ static void load_row(const u64* plane, const WordPosition& position, int dy, u64& west,
                                  u64& center, u64& east) {
    west = center = east = 0;
    if (u32(position.row + dy) >= u32(position.row_count)) return;
    const u64* word = plane + position.index + dy * position.words_per_row;
    center = *word;
    west = center << 1 | (position.word > 0 ? word[-1] >> 63 : 0);
    east = center >> 1 | (position.word + 1 < position.words_per_row ? word[1] << 63 : 0);
  }
};

// Runs one of GAP_PASS_COUNT passes. Each must complete for all words before the next starts. The
// last writes the result to `first_buffer`.
__device__ __forceinline__ void run_gap_filling_pass(int pass, const WordPosition& position,
                                                     const u64* edges, u64* first_buffer,
                                                     u64* second_buffer) {
  const i64 i = position.index;
  if (pass == 0) {  // find endpoints
    first_buffer[i] = edges[i] & ~Neighborhood(edges, position).at_least_two;
  } else if (pass == 1) {  // fill all candidate gaps
    const Neighborhood endpoints(first_buffer, position);
    const u64 collinear_gaps = (endpoints.east & endpoints.west) |
                               (endpoints.northeast & endpoints.southwest) |
                               (endpoints.northwest & endpoints.southeast);
    const u64 downward_gaps =
        endpoints.north & (endpoints.south | endpoints.southwest | endpoints.southeast);
    const u64 gaps = collinear_gaps | downward_gaps |
                     (endpoints.west & (endpoints.northeast | endpoints.southeast));
    second_buffer[i] = edges[i] | (gaps & ~Neighborhood(edges, position).at_least_three);
  } else if (pass == 2) {  // find branch points
    first_buffer[i] = second_buffer[i] & Neighborhood(second_buffer, position).at_least_three;
  } else if (pass == 3) {  // revert gaps at or adjacent to a branch point
    second_buffer[i] =
        edges[i] |
        (second_buffer[i] & ~(first_buffer[i] | Neighborhood(first_buffer, position).at_least_one));
  } else {  // remove isolated pixels
    first_buffer[i] = second_buffer[i] & Neighborhood(second_buffer, position).at_least_one;
  }
}
