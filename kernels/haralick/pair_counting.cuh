// Pair counting. CPU implementation: backends/numpy/pair_counting.py.
//
// A tile of the plane is loaded into shared memory once, with a halo, and reused for every offset.
// Sum and difference images are not materialized: each pair is counted from registers. Offsets that
// exceed the maximum halo read the plane from global memory instead.
//
// Macros: USES_SHARED_TILE, 0 or 1; HALO_TOP and HALO_BOTTOM, in rows; HALO_GROUP_COUNT, per side;
//         and, if USES_SHARED_TILE, OFFSET_LIST, as {dy, dx} pairs.
#include "common/common.cuh"
#include "haralick/pair_tables.cuh"

__device__ constexpr Offset OFFSETS[OFFSET_COUNT] = {OFFSET_LIST};

struct Plane {
  const u8* __restrict__ pixels;
  const u8* __restrict__ valid;  // 0 or 1 for each pixel; null if all are valid
  int row_count, column_count, scale;

  __device__ Plane get_plane(u32 index) const {
    const i64 start = i64(index) * row_count * column_count;
    return {pixels + start, valid ? valid + start : nullptr, row_count, column_count, scale};
  }
};

// Calls visit(a, b) with the levels of this thread's pairs, read from device memory.
template <typename Visitor>
__device__ __forceinline__ void for_each_pair(const Plane& plane, Offset offset,
                                              BlockPartition partition, Visitor visit) {
  const int height = plane.row_count - abs(offset.dy), width = plane.column_count - abs(offset.dx);
  if (height <= 0 || width <= 0) return;
  const int first_pixel = max(0, -offset.dy) * plane.column_count + max(0, -offset.dx);
  const int neighbor_offset = offset.dy * plane.column_count + offset.dx;
  GridCursor cursor(partition.get_first_index(), partition.get_stride(), width);
  for (; cursor.row < height; cursor.advance()) {
    const int current = first_pixel + cursor.row * plane.column_count + cursor.column,
              neighbor = current + neighbor_offset;
    if (plane.valid && !(plane.valid[current] & plane.valid[neighbor])) continue;
    visit(plane.pixels[current] * plane.scale >> 8, plane.pixels[neighbor] * plane.scale >> 8);
  }
}

// A SharedTile contains groups of eight pixels, each stored as 4 * level in 16 bits.
typedef uint4 PixelGroup;
static_assert(sizeof(PixelGroup) == PAIR_GROUP_SIZE * sizeof(u16), "PAIR_GROUP_SIZE must be 8");

struct SharedTile {
  PixelGroup* groups;
  int height, width;              // without the halo; `width` is in groups
  int tiles_per_row, tile_count;  // of the plane

  __device__ int get_pitch() const { return width + 2 * HALO_GROUP_COUNT; }
  __device__ int get_size() const {
    return USES_SHARED_TILE ? (HALO_TOP + height + HALO_BOTTOM) * get_pitch() : 0;
  }
};

__device__ __forceinline__ int get_pixel(const PixelGroup& group, int index) {
  const u32 word = index < 2 ? group.x : index < 4 ? group.y : index < 6 ? group.z : group.w;
  return index % 2 ? word >> 16 : word & 0xffff;
}

// Returns bytes 2 * index and 2 * index + 1, each widened to 16 bits.
__device__ __forceinline__ u32 widen_byte_pair(u64 bytes, int index) {
  return __byte_perm(u32(bytes >> index / 2 * 32), 0, index % 2 ? 0x4342 : 0x4140);
}

__device__ __forceinline__ PixelGroup load_group(const Plane& plane, int row, int column) {
  constexpr u32 PACKED_INVALID_LEVELS = 4 * INVALID_LEVEL * 0x00010001u;
  if (u32(row) >= u32(plane.row_count) || u32(column) >= u32(plane.column_count))
    return make_uint4(PACKED_INVALID_LEVELS, PACKED_INVALID_LEVELS, PACKED_INVALID_LEVELS,
                      PACKED_INVALID_LEVELS);
  const int start = row * plane.column_count + column, byte_count = plane.column_count - column;
  const u64 pixels = load_bytes(plane.pixels + start, byte_count);
  u32 words[4];
#pragma unroll
  for (int k = 0; k < 4; ++k)
    words[k] = widen_byte_pair(pixels, k) * plane.scale >> 6 & 0x03fc03fcu;
  if (plane.valid || byte_count < PAIR_GROUP_SIZE) {
    const u64 valid = plane.valid ? load_bytes(plane.valid + start, byte_count)
                                  : 0x0101010101010101ull >> 8 * (PAIR_GROUP_SIZE - byte_count);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const u32 valid_mask = widen_byte_pair(valid, k) * 0xffffu;
      words[k] = (words[k] & valid_mask) | (PACKED_INVALID_LEVELS & ~valid_mask);
    }
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}

__device__ __forceinline__ void load_tile(const Plane& plane, const SharedTile& tile,
                                          u32 tile_index) {
  const int top = tile_index / tile.tiles_per_row * tile.height,
            left = tile_index % tile.tiles_per_row * tile.width * PAIR_GROUP_SIZE;
  GridCursor cursor(threadIdx.x, blockDim.x, tile.get_pitch());
  for (int i = threadIdx.x; i < tile.get_size(); i += blockDim.x, cursor.advance())
    tile.groups[i] = load_group(plane, top - HALO_TOP + cursor.row,
                                left + (cursor.column - HALO_GROUP_COUNT) * PAIR_GROUP_SIZE);
}

// Calls visit(a, b) for this thread's pairs of a `tile` that contains its whole plane. Invalid and
// out-of-bounds pixels are passed as INVALID_LEVEL.
template <typename Visitor>
__device__ __forceinline__ void for_each_tile_pair(const SharedTile& tile, Offset offset,
                                                   Visitor visit) {
  const int pitch = tile.get_pitch() * PAIR_GROUP_SIZE;
  const u16* first =
      reinterpret_cast<const u16*>(tile.groups + HALO_GROUP_COUNT) + HALO_TOP * pitch;
  const u16* second = first + offset.dy * pitch + offset.dx;
  for (GridCursor cursor(threadIdx.x, blockDim.x, tile.width * PAIR_GROUP_SIZE);
       cursor.row < tile.height; cursor.advance()) {
    const int index = cursor.row * pitch + cursor.column;
    visit(first[index] / 4, second[index] / 4);
  }
}

// Counts one group's pairs at the offsets in [FIRST_OFFSET, END_OFFSET). Four offsets are loaded
// before any is counted, because the compiler cannot reuse a load across an atomic.
template <int FIRST_OFFSET, int END_OFFSET>
__device__ __forceinline__ void count_group(const PixelGroup* current, const PixelGroup& group,
                                            int pitch, u32* tables) {
  constexpr int BATCH_SIZE = END_OFFSET - FIRST_OFFSET < 4 ? END_OFFSET - FIRST_OFFSET : 4;
  int neighbor_levels[BATCH_SIZE][PAIR_GROUP_SIZE];
#pragma unroll
  for (int offset_index = 0; offset_index < BATCH_SIZE; ++offset_index) {
    const Offset offset = OFFSETS[FIRST_OFFSET + offset_index];
    const PixelGroup* neighbor = current + offset.dy * pitch + (offset.dx >> 3);
    const int shift = offset.dx & (PAIR_GROUP_SIZE - 1);
    const PixelGroup left = neighbor[0], right = neighbor[shift > 0];
#pragma unroll
    for (int k = 0; k < PAIR_GROUP_SIZE; ++k)
      neighbor_levels[offset_index][k] = k + shift < PAIR_GROUP_SIZE
                                             ? get_pixel(left, k + shift)
                                             : get_pixel(right, k + shift - PAIR_GROUP_SIZE);
  }
#pragma unroll
  for (int offset_index = 0; offset_index < BATCH_SIZE; ++offset_index) {
    u32* table = tables + (FIRST_OFFSET + offset_index) / OFFSETS_PER_TABLE % TABLES_PER_PASS *
                              WORDS_PER_TABLE;
#pragma unroll
    for (int k = 0; k < PAIR_GROUP_SIZE; ++k)
      count_pair(table, get_pixel(group, k), neighbor_levels[offset_index][k]);
  }
  if constexpr (FIRST_OFFSET + BATCH_SIZE < END_OFFSET)
    count_group<FIRST_OFFSET + BATCH_SIZE, END_OFFSET>(current, group, pitch, tables);
}

// Counts the pairs of `tile`. The recursion dispatches on `pass`, so its offsets are constants.
template <int PASS = 0>
__device__ __forceinline__ void count_tile(const SharedTile& tile, int pass, u32* tables) {
  if constexpr (PASS + 1 < PASS_COUNT)
    if (pass != PASS) return count_tile<PASS + 1>(tile, pass, tables);
  constexpr int FIRST_OFFSET = PASS * TABLES_PER_PASS * OFFSETS_PER_TABLE;
  constexpr int END_OFFSET =
      PASS + 1 < PASS_COUNT ? FIRST_OFFSET + TABLES_PER_PASS * OFFSETS_PER_TABLE : OFFSET_COUNT;
  for (GridCursor cursor(threadIdx.x, blockDim.x, tile.width); cursor.row < tile.height;
       cursor.advance()) {
    const PixelGroup* current =
        tile.groups + (HALO_TOP + cursor.row) * tile.get_pitch() + HALO_GROUP_COUNT + cursor.column;
    const PixelGroup group = *current;
    count_group<FIRST_OFFSET, END_OFFSET>(current, group, tile.get_pitch(), tables);
  }
}

// Counts this block's `partition` of `plane` into the tables of one pass. The whole block must
// call, for passes 0, 1, ... in order, after its last read of `tables`. No partition may be empty.
__device__ __forceinline__ void count_pass(const Plane& plane, const Offset* offsets,
                                           const SharedTile& tile, BlockPartition partition,
                                           int pass, u32* tables) {
  clear_words(tables, TABLES_PER_PASS * WORDS_PER_TABLE);
  if constexpr (USES_SHARED_TILE) {
    for (int tile_index = partition.index; tile_index < tile.tile_count;
         tile_index += partition.count) {
      if (pass == 0 || tile.tile_count > 1) load_tile(plane, tile, tile_index);
      __syncthreads();
      count_tile(tile, pass, tables);
      __syncthreads();
    }
  } else {
    __syncthreads();
    for (int offset_index = 0; offset_index < get_pass_table_count(pass) * OFFSETS_PER_TABLE;
         ++offset_index) {
      u32* table = tables + offset_index / OFFSETS_PER_TABLE * WORDS_PER_TABLE;
      for_each_pair(plane, offsets[pass * TABLES_PER_PASS * OFFSETS_PER_TABLE + offset_index],
                    partition, [table](int a, int b) { count_pair(table, 4 * a, 4 * b); });
    }
    __syncthreads();
  }
}
