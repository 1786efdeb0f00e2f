// Types and warp primitives. NVRTC has no standard headers, so none is included.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

constexpr int WARP = WARP_SIZE;
constexpr u32 ALL_LANES = 0xffffffffu;

struct Offset {
  int dy, dx;
};

__device__ __forceinline__ float get_nan() { return __int_as_float(0x7fc00000); }

// Returns the sum of `value` over each group of LANE_COUNT lanes. The whole warp must call.
template <int LANE_COUNT, typename T>
__device__ __forceinline__ T reduce_sum(T value) {
#pragma unroll
  for (int step = LANE_COUNT / 2; step > 0; step /= 2)
    value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

// Sums each of COUNT `values` over each group of COUNT lanes, in COUNT - 1 shuffles. Lane i of a
// group receives the sum of values[i]. The whole warp must call; `values` is overwritten.
template <int COUNT, typename T>
__device__ __forceinline__ T reduce_transposed(T* values) {
  if constexpr (COUNT == 1) {
    return values[0];
  } else {
    const bool is_upper = threadIdx.x & COUNT / 2;
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) {
      const T lower = values[i], upper = values[i + COUNT / 2];
      values[i] = (is_upper ? upper : lower) +
                  __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, COUNT / 2);
    }
    return reduce_transposed<COUNT / 2>(values);
  }
}

__device__ __forceinline__ u32 reduce_max(u32 value) {
#pragma unroll
  for (int step = WARP / 2; step > 0; step /= 2)
    value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

__device__ __forceinline__ i64 get_global_thread_index() {
  return i64(blockIdx.x) * blockDim.x + threadIdx.x;
}

// This block's `index` among the `count` blocks that process one plane.
struct BlockPartition {
  int index, count;

  __device__ int get_first_index() const { return index * blockDim.x + threadIdx.x; }
  __device__ int get_stride() const { return count * blockDim.x; }
};

__device__ __forceinline__ BlockPartition get_block_partition(int block_count) {
  return {int(blockIdx.x % block_count), block_count};
}

// Iterates over a row-major grid of `width` columns with `stride`, without a division per step.
struct GridCursor {
  int row, column, row_step, column_step, width;

  __device__ GridCursor(u32 first_index, u32 stride, u32 width)
      : row(first_index / width),
        column(first_index % width),
        row_step(stride / width),
        column_step(stride % width),
        width(width) {}

  __device__ void advance() {
    row += row_step, column += column_step;
    if (column >= width) column -= width, ++row;
  }
};

// Returns the first `byte_count` bytes, zero-padded to eight.
__device__ __forceinline__ u64 load_bytes(const u8* bytes, int byte_count) {
  if (byte_count >= 8 && reinterpret_cast<u64>(bytes) % 8 == 0)
    return *reinterpret_cast<const u64*>(bytes);
  u64 packed = 0;
#pragma unroll
  for (int k = 0; k < 8; ++k)
    if (k < byte_count) packed |= u64(bytes[k]) << 8 * k;
  return packed;
}

// Zeroes `word_count` words of `memory`. Requires word_count % 4 == 0 and 16-byte alignment. The
// whole block must call.
__device__ __forceinline__ void clear_words(u32* memory, int word_count) {
  for (int i = threadIdx.x; i < word_count / 4; i += blockDim.x)
    reinterpret_cast<uint4*>(memory)[i] = make_uint4(0, 0, 0, 0);
}
