// Strides, in elements, of a contiguous stack of tiles.
#include "common/common.cuh"
struct PixelStrides {
  i64 tile, channel;
  int pixel;
};

// `pixel_stride` is 1 for (tiles, channel_count, area), and `channel_count` for
// (tiles, area, channel_count).
__device__ __forceinline__ PixelStrides get_pixel_strides(int area, int channel_count,
                                                          int pixel_stride) {
  return {i64(area) * channel_count, pixel_stride == 1 ? area : 1, pixel_stride};
}
