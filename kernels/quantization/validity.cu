// Marks the pixels that are finite and nonzero in the mask.
// CPU implementation: backends/numpy/quantization.py.
//
// Macros: PIXEL, float or double.
// Launch: `blocks_per_tile` blocks per tile, with a thread for every GROUP_SIZE pixels of a plane.
#include "common/common.cuh"
#include "quantization/pixel_strides.cuh"

constexpr int GROUP_SIZE = QUANTIZATION_GROUP_SIZE;

// `pixels` or `mask` may be null. A mask with one tile or one channel is broadcast along that axis.
extern "C" __global__ void compute_validity(
    const PIXEL* __restrict__ pixels, int pixel_stride,  // see get_pixel_strides
    const u8* __restrict__ mask, int mask_pixel_stride, int mask_tile_count, int mask_channel_count,
    int area, int channel_count, int blocks_per_tile,
    u8* __restrict__ valid) {  // (tiles, channel_count, area)
  const PixelStrides strides = get_pixel_strides(area, channel_count, pixel_stride);
  PixelStrides mask_strides = get_pixel_strides(area, mask_channel_count, mask_pixel_stride);
  if (mask_tile_count == 1) mask_strides.tile = 0;
  if (mask_channel_count == 1) mask_strides.channel = 0;
  const i64 tile = blockIdx.x / blocks_per_tile;
  const int start = blockIdx.x % blocks_per_tile * blockDim.x * GROUP_SIZE + threadIdx.x;

#pragma unroll 1
  for (int channel = 0; channel < channel_count; ++channel) {
    const i64 pixel_offset = tile * strides.tile + channel * strides.channel;
    const i64 mask_offset = tile * mask_strides.tile + channel * mask_strides.channel;
    // All loads precede the stores, so that their latencies overlap.
    PIXEL values[GROUP_SIZE];
    u8 mask_values[GROUP_SIZE];
#pragma unroll
    for (int k = 0; k < GROUP_SIZE; ++k) {
      const int index = min(start + k * int(blockDim.x), area - 1);
      values[k] = pixels ? pixels[pixel_offset + i64(index) * strides.pixel] : 0;
      mask_values[k] = mask ? mask[mask_offset + i64(index) * mask_strides.pixel] : 1;
    }
    u8* target = valid + (tile * channel_count + channel) * area;
#pragma unroll
    for (int k = 0; k < GROUP_SIZE; ++k)
      if (const int index = start + k * blockDim.x; index < area)
        target[index] = isfinite(values[k]) && mask_values[k];
  }
}
