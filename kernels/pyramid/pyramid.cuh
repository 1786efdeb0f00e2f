// The Gaussian pyramid of one channel group, and the stage loop that both of its families use.
// Definitions: backends/protocols/pyramid.py. Workspace layout: backends/cuda/pyramid.py.
//
// The stages find the bounding box, load level 0, downsample each further level, and then compute
// a family's statistics. One block runs all stages of a group, or many blocks run one stage per
// launch. Sums are accumulated in parts, each by one warp, and merged in order without atomics, so
// the result does not depend on the launch configuration.
//
// Macros: COMPONENT_COUNT, 1 to 3; HAS_MASK and USES_SHARED_WORKSPACE, 0 or 1.
// Launch: blocks_per_group blocks of full warps per channel group of each tile.
#include "common/common.cuh"

// If blocks_per_group > 1, a launch runs one stage and the workspace is in device memory.
#define PYRAMID_PARAMETERS                                                                      \
  const u8 *__restrict__ pixels, const u8 *__restrict__ valid, int row_count, int column_count, \
      int planes_per_tile, int channel_count, int level_count,                                  \
      const LevelLayout *__restrict__ layouts, int blocks_per_group, int first_stage,           \
      int end_stage, float *workspaces, i64 workspace_word_count, float *__restrict__ out
#define PYRAMID_ARGUMENTS                                                                       \
  pixels, valid, row_count, column_count, planes_per_tile, channel_count, level_count, layouts, \
      blocks_per_group, first_stage, end_stage, workspaces, workspace_word_count, out

enum PyramidStage { FIND_BOUNDS, LOAD_COMPONENTS };  // stage 1 + i writes level i
constexpr int QUADS_PER_ITERATION = 4, DOWNSAMPLING_STRIP_HEIGHT = 4;

// Component 0 is the sum of the channels instead of their mean, so that level 0 is exact. Every
// component of an invalid pixel is NaN.
struct Pixel {
  float components[COMPONENT_COUNT];
};

struct alignas(16) PixelQuad {
  Pixel pixels[4];
};

struct alignas(16) Bounds {
  int top, left, bottom, right;  // bottom and right are exclusive

  __device__ void include(const Bounds& other) {
    top = min(top, other.top), left = min(left, other.left);
    bottom = max(bottom, other.bottom), right = max(right, other.right);
  }
};

// Offsets are in words from the start of a workspace, which begins with one Bounds per warp.
struct LevelLayout {
  i64 pixel_offset, cell_offset, part_offset, part_count;
};

struct Level {
  Pixel* pixels;
  int height, width;
  float *cells, *parts;
  int part_count;

  __device__ int get_pitch() const { return (width + 3) & ~3; }
};

// The indices [begin, end) of one part. Only the last part has a partially filled warp iteration.
struct PartRange {
  int begin, end;

  __device__ PartRange(int index_count, int part_index, int part_count) {
    const u32 size = (index_count + u32(part_count * WARP - 1)) / (part_count * WARP) * WARP;
    begin = min(part_index * size, u32(index_count));
    end = min(begin + size, u32(index_count));
  }
};

// One component of 3 x 3 pixels. Multiply a linear response by `scale`.
struct Neighborhood {
  float nw, n, ne, w, center, e, sw, s, se, scale;

  __device__ Neighborhood(const Pixel* top, const Pixel* middle, const Pixel* bottom, int component)
      : nw(top[0].components[component]),
        n(top[1].components[component]),
        ne(top[2].components[component]),
        w(middle[0].components[component]),
        center(middle[1].components[component]),
        e(middle[2].components[component]),
        sw(bottom[0].components[component]),
        s(bottom[1].components[component]),
        se(bottom[2].components[component]),
        scale(component == 0 ? 1.0f / COMPONENT_COUNT : 1.0f) {}

  __device__ bool is_valid() const {
    const float sum = (n + s) + (e + w) + center + (ne - sw) + (nw - se);
    return !HAS_MASK || sum == sum;
  }
  __device__ float compute_gx() const {
    return 3 * scale / 32 * ((ne - sw) - (nw - se)) + 10 * scale / 32 * (e - w);
  }
  __device__ float compute_gy() const {
    return 3 * scale / 32 * ((ne - sw) + (nw - se)) + 10 * scale / 32 * (n - s);
  }
  __device__ float compute_energy() const {
    const float gx = compute_gx(), gy = compute_gy();
    return fmaf(gx, gx, fmaf(gy, gy, float(ENERGY_OFFSET)));
  }
};

// The input planes of a channel group.
struct GroupPlanes {
  const u8* __restrict__ pixels;
  const u8* __restrict__ valid;  // 0 or 1 for each pixel
  int row_count, column_count;

  __device__ i64 get_area() const { return i64(row_count) * column_count; }

  __device__ bool is_valid(int index) const {
    u32 flag = 1;
#pragma unroll
    for (int channel = 0; channel < COMPONENT_COUNT; ++channel)
      if (HAS_MASK) flag &= valid[channel * get_area() + index];
    return flag;
  }

  __device__ Pixel load_components(int index) const {
    float previous = is_valid(index) ? 0.0f : get_nan();
    Pixel result;
    result.components[0] = previous += pixels[index];
#pragma unroll
    for (int channel = 1; channel < COMPONENT_COUNT; ++channel) {
      const float value = pixels[channel * get_area() + index];
      result.components[0] += value;
      result.components[channel] = previous - value;
      previous -= result.components[channel];  // `value`, or NaN
    }
    return result;
  }
};

__device__ __forceinline__ Bounds reduce_bounds(Bounds bounds) {
#pragma unroll
  for (int step = WARP / 2; step > 0; step /= 2)
    bounds.include({__shfl_xor_sync(ALL_LANES, bounds.top, step),
                    __shfl_xor_sync(ALL_LANES, bounds.left, step),
                    __shfl_xor_sync(ALL_LANES, bounds.bottom, step),
                    __shfl_xor_sync(ALL_LANES, bounds.right, step)});
  return bounds;
}

// Writes the bounding box of the valid pixels that each warp reads.
__device__ __forceinline__ void find_bounds(const GroupPlanes& planes, BlockPartition partition,
                                            Bounds* warp_bounds) {
  Bounds bounds = {planes.row_count, planes.column_count, 0, 0};
  GridCursor cursor(partition.get_first_index(), partition.get_stride(), planes.column_count);
#pragma unroll 8
  for (i64 i = partition.get_first_index(); i < planes.get_area(); i += partition.get_stride()) {
    if (planes.is_valid(i))
      bounds.include({cursor.row, cursor.column, cursor.row + 1, cursor.column + 1});
    cursor.advance();
  }
  bounds = reduce_bounds(bounds);
  if (threadIdx.x % WARP == 0) warp_bounds[partition.get_first_index() / WARP] = bounds;
}

// Returns the bounding box of the group. It has a negative size if no pixel is valid.
__device__ __forceinline__ Bounds merge_bounds(const Bounds* warp_bounds, int warp_count) {
  Bounds bounds = warp_bounds[0];
  for (int i = threadIdx.x % WARP; i < warp_count; i += WARP) bounds.include(warp_bounds[i]);
  return reduce_bounds(bounds);
}

// Writes level 0. A thread issues the loads of several quads before it stores any.
__device__ __forceinline__ void load_level(const GroupPlanes& planes, const Bounds& bounds,
                                           BlockPartition partition, const Level& level) {
  const u32 quads_per_row = level.get_pitch() / 4, quad_count = level.height * quads_per_row;
  const u32 stride = partition.get_stride();
  for (u32 first = partition.get_first_index(); first < quad_count;
       first += QUADS_PER_ITERATION * stride) {
    PixelQuad quads[QUADS_PER_ITERATION];
#pragma unroll
    for (int i = 0; i < QUADS_PER_ITERATION; ++i) {
      const u32 index = min(first + i * stride, quad_count - 1);
      const int row = index / quads_per_row, column = index % quads_per_row * 4;
      const int row_start = (bounds.top + row) * planes.column_count + bounds.left;
#pragma unroll
      for (int x = 0; x < 4; ++x)
        quads[i].pixels[x] = planes.load_components(row_start + min(column + x, level.width - 1));
    }
#pragma unroll
    for (int i = 0; i < QUADS_PER_ITERATION; ++i)
      if (first + i * stride < quad_count)
        reinterpret_cast<PixelQuad*>(level.pixels)[first + i * stride] = quads[i];
  }
}

struct WeightedSum {
  Pixel sum;
  float weight;

  __device__ void add(const Pixel& pixel, float pixel_weight, float factor) {
#pragma unroll
    for (int i = 0; i < COMPONENT_COUNT; ++i)
      sum.components[i] = fmaf(factor, pixel.components[i], sum.components[i]);
    weight = fmaf(factor, pixel_weight, weight);
  }
};

// Returns the weight of tap 0 to 4 around `center`, which is 0 outside [0, size).
__device__ __forceinline__ float get_tap_weight(int center, int tap, int size) {
  return u32(center + tap - 2) >= u32(size) ? 0 : tap == 2 ? 6 : tap % 2 ? 4 : 1;
}

// A thread computes a vertical strip of `target`, and filters each source row once.
__device__ __forceinline__ void downsample_level(const Level& source, BlockPartition partition,
                                                 const Level& target) {
  constexpr int HEIGHT = DOWNSAMPLING_STRIP_HEIGHT;
  const u32 strip_count = (target.height + HEIGHT - 1) / HEIGHT * target.width;
  for (u32 strip = partition.get_first_index(); strip < strip_count;
       strip += partition.get_stride()) {
    const int top = strip / target.width * HEIGHT, column = strip % target.width;
    WeightedSum row_sums[2 * HEIGHT + 3] = {};
#pragma unroll
    for (int y = 0; y < 2 * HEIGHT + 3; ++y) {
      const Pixel* row =
          source.pixels + min(max(2 * top + y - 2, 0), source.height - 1) * source.get_pitch();
#pragma unroll
      for (int tap = 0; tap < 5; ++tap) {
        const Pixel pixel = row[min(max(2 * column + tap - 2, 0), source.width - 1)];
        if (!HAS_MASK || pixel.components[0] == pixel.components[0])
          row_sums[y].add(pixel, 1, get_tap_weight(2 * column, tap, source.width));
      }
    }
#pragma unroll
    for (int y = 0; y < HEIGHT; ++y) {
      const int row = top + y;
      if (row >= target.height) break;
      WeightedSum total = {};
#pragma unroll
      for (int tap = 0; tap < 5; ++tap)
        total.add(row_sums[2 * y + tap].sum, row_sums[2 * y + tap].weight,
                  get_tap_weight(2 * row, tap, source.height));
      const float center = source.pixels[2 * (row * source.get_pitch() + column)].components[0];
      if (HAS_MASK && center != center) total.weight = center;
      // Unlike a multiplication by the reciprocal, the division preserves a constant exactly.
#pragma unroll
      for (int i = 0; i < COMPONENT_COUNT; ++i)
        target.pixels[row * target.get_pitch() + column].components[i] =
            total.sum.components[i] / total.weight;
    }
  }
}

// Runs stages [first_stage, end_stage). Statistics provides, for whole warps to call:
//   PASS_COUNT, the number of stages that call accumulate_part(pass, level, part_index);
//   write_features(level, features), for the last stage, which writes FEATURE_COUNT values.
template <typename Statistics>
__device__ __forceinline__ void run_pyramid_stages(PYRAMID_PARAMETERS) {
  extern __shared__ uint4 shared[];
  const BlockPartition partition =
      get_block_partition(USES_SHARED_WORKSPACE ? 1 : blocks_per_group);
  const u32 group = blockIdx.x / partition.count;
  const int warp_index = partition.get_first_index() / WARP;
  const int warp_count = partition.get_stride() / WARP;
  float* workspace = USES_SHARED_WORKSPACE ? reinterpret_cast<float*>(shared)
                                           : workspaces + group * workspace_word_count;
  Bounds* warp_bounds = reinterpret_cast<Bounds*>(workspace);

  const u32 groups_per_tile = (channel_count + COMPONENT_COUNT - 1) / COMPONENT_COUNT;
  const int first_channel =
      min(int(group % groups_per_tile) * COMPONENT_COUNT, channel_count - COMPONENT_COUNT);
  const i64 start =
      (i64(group / groups_per_tile) * planes_per_tile + first_channel) * row_count * column_count;
  const GroupPlanes planes = {pixels + start, HAS_MASK ? valid + start : nullptr, row_count,
                              column_count};

  int stage = first_stage;
  Bounds bounds = {0, 0, row_count, column_count};
  if constexpr (HAS_MASK) {
    if (stage == FIND_BOUNDS) {
      find_bounds(planes, partition, warp_bounds);
      if (++stage == end_stage) return;
      __syncthreads();
    }
    bounds = merge_bounds(warp_bounds, warp_count);
  }
  const int height = max(bounds.bottom - bounds.top, 0), width = max(bounds.right - bounds.left, 0);
  const auto get_level = [&](int index) -> Level {
    const LevelLayout layout = layouts[index];
    return {reinterpret_cast<Pixel*>(workspace + layout.pixel_offset),
            ((height - 1) >> index) + 1,
            ((width - 1) >> index) + 1,
            workspace + layout.cell_offset,
            workspace + layout.part_offset,
            int(layout.part_count)};
  };

  if (stage == LOAD_COMPONENTS) {
    load_level(planes, bounds, partition, get_level(0));
    ++stage;
    __syncthreads();
  }
  for (; stage <= level_count && stage < end_stage; ++stage) {
    downsample_level(get_level(stage - 2), partition, get_level(stage - 1));
    __syncthreads();
  }
  for (; stage <= level_count + Statistics::PASS_COUNT && stage < end_stage; ++stage) {
    // The parts of all levels are assigned to the warps in round-robin order.
    for (int level_index = 0, part_index = warp_index; level_index < level_count; ++level_index) {
      const Level level = get_level(level_index);
      for (; part_index < level.part_count; part_index += warp_count)
        Statistics::accumulate_part(stage - level_count - 1, level, part_index);
      part_index -= level.part_count;
    }
    __syncthreads();
  }
  if (stage == end_stage) return;
  for (int level_index = warp_index; level_index < level_count; level_index += warp_count)
    Statistics::write_features(
        get_level(level_index),
        out + (i64(group) * level_count + level_index) * Statistics::FEATURE_COUNT);
}
