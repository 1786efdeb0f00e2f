// Normal and Euclidean growth for tiles of any size. Each edge pixel searches along a line for the
// nearest contact with each orientation, and stops at its segment's current minimum.
// CPU implementation: backends/numpy/edges/line_search.py.
//
// Launch:   as documented for each kernel.
// Requires: `out`, (segments, orientations), filled with UNREACHABLE.
#include "common/common.cuh"
#include "edges/edge_pixels.cuh"

// An edge pixel and a target orientation.
struct SearchTask {
  int pixel, row, column, orientation, target;
  i64 plane, target_plane;

  __device__ SearchTask(i64 index, const i64* positions, int row_count, int width,
                        int orientation_count) {
    pixel = index / orientation_count, target = index % orientation_count;
    const i64 global_row = positions[pixel] / width;
    column = positions[pixel] % width, row = global_row % row_count, plane = global_row / row_count;
    orientation = plane % orientation_count, target_plane = plane - orientation + target;
  }
};

__device__ __forceinline__ void record_minimum(int* minimum, int value) {
  if (value < *minimum) atomicMin(minimum, value);  // a stale read is harmless
}

// Writes each pixel's number of steps to the nearest edge pixel on its line, or NO_LINE_DISTANCE.
// Launch: max(row_count, column_count) threads per plane. Diagonal lines wrap at the sides.
extern "C" __global__ void compute_line_distances(
    i64 thread_count, const u64* __restrict__ edges, int row_count, int column_count,
    int orientation_count, const Offset* __restrict__ line_steps,
    u16* __restrict__ fields) {  // (planes, rows, columns)
  const i64 index = get_global_thread_index();
  if (index >= thread_count) return;
  const i64 plane = index / max(row_count, column_count);
  const int line = index % max(row_count, column_count), width = (column_count + 63) / 64 * 64;
  const Offset step = line_steps[plane % orientation_count];
  if (line >= (step.dy ? column_count : row_count)) return;
  int row = step.dy ? 0 : line, column = step.dy ? line : 0;
  for (int sign = 1; sign >= -1; sign -= 2) {
    int distance = NO_LINE_DISTANCE;
    for (int remaining = step.dy ? row_count : column_count;;) {
      const i64 global_row = plane * row_count + row;
      u16& value = fields[global_row * column_count + column];
      const int initial = sign < 0                                            ? value
                          : is_edge_pixel(edges, global_row * width + column) ? 0
                                                                              : NO_LINE_DISTANCE;
      value = distance = min(initial, distance + 1);
      if (!--remaining) break;
      row += sign * step.dy, column += sign * step.dx;
      if (u32(column) >= u32(column_count))
        column += column < 0 ? column_count : -column_count, distance = NO_LINE_DISTANCE;
    }
  }
}

// Launch: one thread per edge pixel and orientation.
extern "C" __global__ void search_normal_contacts(
    i64 thread_count, const u64* __restrict__ edges, const int* __restrict__ cumulative_counts,
    const i64* __restrict__ positions, const int* __restrict__ segment_indices, int row_count,
    int column_count, int orientation_count, const i64* __restrict__ plane_offsets,
    const Offset* __restrict__ line_steps, const u16* __restrict__ fields, int* out) {
  const i64 index = get_global_thread_index();
  if (index >= thread_count) return;
  const int width = (column_count + 63) / 64 * 64;
  const SearchTask task(index, positions, row_count, width, orientation_count);
  if (plane_offsets[task.target_plane] == plane_offsets[task.target_plane + 1]) return;
  const Offset step = line_steps[task.orientation], target_step = line_steps[task.target];
  const u16* field = fields + task.target_plane * row_count * column_count;
  int* generation = out + i64(segment_indices[task.pixel]) * orientation_count + task.target;
  const auto is_inside = [&](int step_count) {
    return u32(task.row + step_count * step.dy) < u32(row_count) &&
           u32(task.column + step_count * step.dx) < u32(column_count);
  };
  const auto get_distance = [&](int step_count) -> int {
    return field[(task.row + step_count * step.dy) * column_count + task.column +
                 step_count * step.dx];
  };

  if (task.target == task.orientation) {
    // Only consecutive edge pixels on a line can be the closest pair of two segments.
    int step_count = 1;
    while (is_inside(step_count) && get_distance(step_count))
      step_count += get_distance(step_count);
    if (!is_inside(step_count)) return;
    const i64 position = positions[task.pixel] + step_count * (i64(step.dy) * width + step.dx);
    const int other = segment_indices[count_preceding_pixels(edges, cumulative_counts, position)];
    if (other == segment_indices[task.pixel]) return;
    record_minimum(generation, (step_count + 1) / 2);
    record_minimum(out + i64(other) * orientation_count + task.target, (step_count + 1) / 2);
  } else if (step.dy == target_step.dy && step.dx == target_step.dx) {
    if (get_distance(0) < NO_LINE_DISTANCE)
      record_minimum(generation, max(1, (get_distance(0) + 1) / 2));
  } else {
    int minimum = min(*generation, NO_LINE_DISTANCE);
    for (int step_count = 0;
         step_count < minimum && (is_inside(step_count) || is_inside(-step_count)); ++step_count)
      for (int sign = 1; sign >= -1; sign -= 2)
        if (is_inside(sign * step_count))
          minimum = min(minimum, max(step_count, get_distance(sign * step_count)));
    if (minimum < NO_LINE_DISTANCE) record_minimum(generation, max(1, minimum));
  }
}

// Searches the rows in order of distance. The candidates in a row are the nearest edge pixels on
// the left and right. If one belongs to the searching segment, it is itself closer to every pixel
// beyond it, so those need no test.
// Launch: one thread per edge pixel and orientation.
extern "C" __global__ void search_squared_distances(
    i64 thread_count, const u64* __restrict__ edges, const int* __restrict__ cumulative_counts,
    const i64* __restrict__ positions, const int* __restrict__ segment_indices, int row_count,
    int column_count, int orientation_count, const i64* __restrict__ plane_offsets, int* out) {
  const i64 index = get_global_thread_index();
  if (index >= thread_count) return;
  const int width = (column_count + 63) / 64 * 64;
  const SearchTask task(index, positions, row_count, width, orientation_count);
  const bool is_source_plane = task.target == task.orientation;
  if (plane_offsets[task.target_plane + 1] - plane_offsets[task.target_plane] <= is_source_plane)
    return;
  const int segment = segment_indices[task.pixel];
  const i64 pixel_count = thread_count / orientation_count;
  int* squared_distance = out + i64(segment) * orientation_count + task.target;
  int minimum = *squared_distance;
  const int max_dy = max(task.row, row_count - 1 - task.row);
  for (int dy = 0; abs(dy) <= max_dy && dy * dy < minimum; dy = (dy <= 0) - dy) {
    if (u32(task.row + dy) >= u32(row_count)) continue;
    const i64 row_start = (task.target_plane * row_count + task.row + dy) * width;
    const int next = count_preceding_pixels(edges, cumulative_counts, row_start + task.column);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int pixel = side ? next + (next == task.pixel) : next - 1;
      if (pixel < 0 || pixel >= pixel_count) continue;
      const i64 column = positions[pixel] - row_start;
      if (u64(column) >= u64(column_count) || segment_indices[pixel] == segment) continue;
      const int dx = int(column) - task.column;
      minimum = min(minimum, dy * dy + dx * dx);
    }
  }
  record_minimum(squared_distance, minimum);
}
