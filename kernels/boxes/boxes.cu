// Finds the bounding boxes of labeled objects, and copies boxes into padded stacks.
// CPU implementation: backends/numpy/boxes.py.
//
// Macros: PIXEL and LABEL, unsigned types of the element sizes; HASH_MULTIPLIER.
#include "common/common.cuh"

// Fills the hash table of backends/protocols/box_hashing.py. A warp reads 32 pixels of a row per
// iteration, and only the first lane of each run of equal labels accesses the table.
//
// Launch: one warp per `columns_per_warp` columns of each row.
extern "C" __global__ void hash_runs(i64 thread_count, const LABEL* __restrict__ labels,
                                     int row_count, int column_count, int columns_per_warp,
                                     u64* keys, int* extents, u64* pixel_counts,
                                     u64* used_slot_count, i64 slot_count) {
  if (get_global_thread_index() >= thread_count) return;
  const i64 warp = get_global_thread_index() / WARP,
            warps_per_row = (column_count - 1) / columns_per_warp + 1,
            row_index = warp / warps_per_row;
  const int z = row_index / row_count, y = row_index % row_count, lane = threadIdx.x % WARP;
  const int left = warp % warps_per_row * columns_per_warp,
            right = left + min(columns_per_warp, column_count - left);
  for (int first_column = left; first_column < right; first_column += WARP) {
    const int x = first_column + lane;
    const u64 label = x < right ? labels[row_index * column_count + x] : 0;
    const u64 previous_label = __shfl_up_sync(ALL_LANES, label, 1);
    const bool is_run_start = lane == 0 || previous_label != label;
    const u32 next_run_starts = __ballot_sync(ALL_LANES, is_run_start) >> lane >> 1;
    if (!is_run_start || !label) continue;
    const int run_length = next_run_starts ? __ffs(next_run_starts) : WARP - lane;

    u64 slot = label * HASH_MULTIPLIER >> (65 - __ffsll(slot_count)), key = keys[slot];
    // Keys are immutable once set, so a stale 0 only causes a redundant atomic.
    while (key != label && 2 * *static_cast<volatile u64*>(used_slot_count) <= slot_count) {
      if (!key && !(key = atomicCAS(keys + slot, 0ull, label)))
        key = label, atomicAdd(used_slot_count, 1ull);
      if (key != label) key = keys[slot = (slot + 1) & (slot_count - 1)];
    }
    if (key != label) continue;
    // Extents increase monotonically, so a stale read only causes a redundant atomic.
    const int run_extents[] = {-z, -y, -x, z, y, x + run_length - 1};
#pragma unroll
    for (int side = 0; side < 6; ++side)
      if (run_extents[side] > extents[6 * slot + side])
        atomicMax(extents + 6 * slot + side, run_extents[side]);
    atomicAdd(pixel_counts + slot, u64(run_length));
  }
}

// Launch: `blocks_per_plane` blocks per channel of each box.
extern "C" __global__ void gather_boxes(
    const PIXEL* __restrict__ pixels,
    const u8* __restrict__ valid,      // (channels, slices, rows, columns)
    const LABEL* __restrict__ labels,  // (slices, rows, columns)
    int channel_count, int slice_count, int row_count, int column_count,
    const i64* __restrict__ boxes,  // (boxes, 7)
    int depth, int height, int width, int blocks_per_plane, PIXEL* __restrict__ out,
    u8* __restrict__ out_valid) {  // (boxes, channels, depth, ...)
  const u32 plane = blockIdx.x / blocks_per_plane;
  const i64* box = boxes + i64(plane / channel_count) * 7;
  const int box_depth = box[3], box_height = box[4], box_width = box[5];
  const i64 box_offset = (box[0] * row_count + box[1]) * column_count + box[2];
  const i64 channel_offset = i64(plane % channel_count) * slice_count * row_count * column_count;
  const LABEL label = box[6];
  const BlockPartition partition = get_block_partition(blocks_per_plane);
  for (GridCursor cursor(partition.get_first_index(), partition.get_stride(), width);
       cursor.row < depth * height; cursor.advance()) {
    const int z = depth > 1 ? cursor.row / height : 0, y = cursor.row - z * height;
    const bool is_inside = z < box_depth && y < box_height && cursor.column < box_width;
    const i64 source_index = box_offset + (i64(z) * row_count + y) * column_count + cursor.column;
    const i64 target_index = (i64(plane) * depth * height + cursor.row) * width + cursor.column;
    out[target_index] = is_inside ? pixels[channel_offset + source_index] : 0;
    out_valid[target_index] = is_inside && (!valid || valid[channel_offset + source_index]) &&
                              (!labels || labels[source_index] == label);
  }
}
