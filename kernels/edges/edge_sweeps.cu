// Computes the contact generations of segments from a distance transform of each edge plane, for
// tiles of any size.
// CPU implementation: backends/numpy/edges/growth.py.
//
// Each pixel of `field` contains `distance << shift | segment` for its nearest segment. Segments of
// other planes read their distances from it. Segments of the same plane are nearest at a boundary
// between their Voronoi cells, so the cost is independent of the number of generations.
//
// Macros:   FIELD, u32 or u64.
// Launch:   as documented for each kernel, in the order of definition.
// Requires: `generations`, (segments, orientations), filled with INT_MAX.
#include "common/common.cuh"
#include "edges/edge_pixels.cuh"

__device__ __forceinline__ FIELD get_unreachable_value(int shift) {
  return FIELD(0) - (FIELD(2) << shift);
}

__device__ __forceinline__ void record_contact(int* generation, int distance) {
  const int contact_generation = max(1, (distance + 1) / 2);
  if (contact_generation < *generation)
    atomicMin(generation, contact_generation);  // a stale read is harmless
}

// Initializes `field` at the edge pixels and, if `grows_horizontally`, with each row's nearest one.
// Launch: `blocks_per_plane` blocks per plane.
extern "C" __global__ void initialize_distances(
    FIELD* __restrict__ field, int row_count, int column_count, int shift, int blocks_per_plane,
    const u64* __restrict__ edges, const int* __restrict__ cumulative_counts,
    const i64* __restrict__ positions, const int* __restrict__ segment_indices, i64 pixel_count,
    const i64* __restrict__ plane_offsets, int grows_horizontally) {
  const BlockPartition partition = get_block_partition(blocks_per_plane);
  const i64 plane = blockIdx.x / blocks_per_plane;
  const int first_segment = plane_offsets[plane], width = (column_count + 63) / 64 * 64;
  for (GridCursor cursor(partition.get_first_index(), partition.get_stride(), column_count);
       cursor.row < row_count; cursor.advance()) {
    const i64 row = plane * row_count + cursor.row, row_start = row * width;
    const int next_pixel =
        count_preceding_pixels(edges, cumulative_counts, row_start + cursor.column);
    FIELD nearest = get_unreachable_value(shift);
#pragma unroll
    for (int pixel = next_pixel - 1; pixel <= next_pixel; ++pixel) {
      if (pixel < 0 || pixel >= pixel_count) continue;
      const i64 column = positions[pixel] - row_start;
      const int distance = abs(int(column) - cursor.column);
      if (u64(column) < u64(column_count) && (grows_horizontally || distance == 0))
        nearest =
            min(nearest, FIELD(distance) << shift | FIELD(segment_indices[pixel] - first_segment));
    }
    field[row * column_count + cursor.column] = nearest;
  }
}

// Propagates distances down and then up the lines with step (1, dx), which wrap at the sides.
// Launch: one thread per column of each plane.
extern "C" __global__ void propagate_distances(i64 thread_count, FIELD* field, int row_count,
                                               int column_count, int shift, int dx) {
  const i64 line = get_global_thread_index();
  if (line >= thread_count) return;
  field += line / column_count * row_count * column_count;
  constexpr int UNROLL_FACTOR = 8;  // loads in flight
  int row = 0, column = line % column_count;
  for (int dy = 1; dy >= -1; dy -= 2) {
    FIELD propagated = field[row * column_count + column];
    for (int remaining_rows = row_count - 1; remaining_rows > 0; remaining_rows -= UNROLL_FACTOR) {
      int indices[UNROLL_FACTOR];
      FIELD values[UNROLL_FACTOR];
      bool is_wrapped[UNROLL_FACTOR];
#pragma unroll
      for (int i = 0; i < UNROLL_FACTOR; ++i) {
        if (i >= remaining_rows) break;
        row += dy, column += dy * dx;
        is_wrapped[i] = u32(column) >= u32(column_count);
        column += column < 0 ? column_count : column == column_count ? -column_count : 0;
        values[i] = field[indices[i] = row * column_count + column];
      }
#pragma unroll
      for (int i = 0; i < UNROLL_FACTOR; ++i) {
        if (i >= remaining_rows) break;
        propagated = is_wrapped[i] ? values[i] : min(values[i], propagated + (FIELD(1) << shift));
        if (propagated != values[i]) field[indices[i]] = propagated;
      }
    }
  }
}

// Launch: one thread per edge pixel and orientation.
extern "C" __global__ void gather_distances(i64 thread_count, const FIELD* __restrict__ field,
                                            int row_count, int column_count, int shift,
                                            const i64* __restrict__ positions,
                                            const int* __restrict__ segment_indices,
                                            int orientation_count, int* generations) {
  const i64 index = get_global_thread_index();
  if (index >= thread_count) return;
  const int target = index & (orientation_count - 1),
            pixel = index >> (orientation_count == 8 ? 3 : 2);
  const u32 words_per_row = (column_count + 63) / 64, word = positions[pixel] >> 6,
            global_row = word / words_per_row;
  const u32 plane = global_row / row_count, row = global_row % row_count,
            column = word % words_per_row * 64 + (positions[pixel] & 63);
  const u32 target_plane = (plane & ~(orientation_count - 1)) + target;
  if (target_plane == plane) return;
  const FIELD nearest = field[(i64(target_plane) * row_count + row) * column_count + column];
  if (nearest < get_unreachable_value(shift))
    record_contact(generations + i64(segment_indices[pixel]) * orientation_count + target,
                   nearest >> shift);
}

// `direction_mask` has bit 3 * dy + dx + 1 set for each growth direction.
// Launch: `blocks_per_plane` blocks per plane.
extern "C" __global__ void find_boundary_contacts(const FIELD* __restrict__ field, int row_count,
                                                  int column_count, int shift, int blocks_per_plane,
                                                  int direction_mask,
                                                  const i64* __restrict__ plane_offsets,
                                                  int orientation_count, int* generations) {
  const BlockPartition partition = get_block_partition(blocks_per_plane);
  const i64 plane = blockIdx.x / blocks_per_plane;
  const FIELD segment_mask = (FIELD(1) << shift) - 1;
  field += plane * row_count * column_count;
  generations += plane_offsets[plane] * orientation_count + (plane & (orientation_count - 1));
  for (GridCursor cursor(partition.get_first_index(), partition.get_stride(), column_count);
       cursor.row < row_count; cursor.advance()) {
    const FIELD current = field[cursor.row * column_count + cursor.column];
#pragma unroll
    for (int direction = 2; direction < 6; ++direction) {
      const int row = cursor.row + direction / 3, column = cursor.column + direction % 3 - 1;
      if (!(direction_mask >> direction & 1) || row >= row_count ||
          u32(column) >= u32(column_count))
        continue;
      const FIELD neighbor = field[row * column_count + column];
      if (!((current ^ neighbor) & segment_mask)) continue;
      const int distance = (current >> shift) + (neighbor >> shift) + 1;
      record_contact(generations + i64(current & segment_mask) * orientation_count, distance);
      record_contact(generations + i64(neighbor & segment_mask) * orientation_count, distance);
    }
  }
}
