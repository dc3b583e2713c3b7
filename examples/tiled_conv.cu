// A convolution that stages its input in shared memory: a prototype to start from. NCHW, any stride, padding and
// dilation, one group. It sums in float, which is too coarse for float64.
//
//   python -m gpuconv prototype examples/tiled_conv.cu --shape 'conv2d n=2 c=8 h=32 k=8 kh=3 ph=1 bias=1' \
//       --grid 'ceil_div(q, 16), ceil_div(p, 16), n * ceil_div(k, 4)' --block '16, 16' \
//       --shared '4 * (15 * sh + (r - 1) * dh + 1) * (15 * sw + (s - 1) * dw + 1)'
//
// A block owns a 16x16 tile of the output, for four filters of one image; a thread owns one pixel of it. Channel by
// channel, the block copies the patch of the input under its tile, so that each value is fetched once, not once per
// tap.

using T = GPUCONV_ELEMENT;
using gpuconv::narrow, gpuconv::widen;

constexpr int kTile = 16, kFilters = 4;

extern "C" __global__ void tiled_conv(const T* input, const T* weight, const T* bias, T* output, int c, int h, int w,
                                      int k, int r, int s, int p, int q, int sh, int sw, int ph, int pw, int dh,
                                      int dw) {
  extern __shared__ float patch[];
  const int patch_h = (kTile - 1) * sh + (r - 1) * dh + 1, patch_w = (kTile - 1) * sw + (s - 1) * dw + 1;
  const int top = blockIdx.y * kTile * sh - ph, left = blockIdx.x * kTile * sw - pw;
  const int filter_blocks = (k + kFilters - 1) / kFilters;
  const int image = blockIdx.z / filter_blocks, first_filter = blockIdx.z % filter_blocks * kFilters;
  const int filters = min(kFilters, k - first_filter);

  float sums[kFilters] = {};
  for (int channel = 0; channel < c; ++channel) {
    const T* plane = input + (1LL * image * c + channel) * h * w;
    for (int y = threadIdx.y; y < patch_h; y += kTile) {
      for (int x = threadIdx.x; x < patch_w; x += kTile) {
        const bool inside = top + y >= 0 && top + y < h && left + x >= 0 && left + x < w;
        patch[y * patch_w + x] = inside ? widen(plane[(top + y) * w + left + x]) : 0;
      }
    }
    __syncthreads();  // The patch is whole before anyone reads it.

    for (int i = 0; i < r; ++i) {
      for (int j = 0; j < s; ++j) {
        const float value = patch[(threadIdx.y * sh + i * dh) * patch_w + threadIdx.x * sw + j * dw];
#pragma unroll
        for (int f = 0; f < kFilters; ++f) {
          if (f < filters) sums[f] += value * widen(weight[(((first_filter + f) * c + channel) * r + i) * s + j]);
        }
      }
    }
    __syncthreads();  // Everyone is done with the patch before the next channel replaces it.
  }

  const int row = blockIdx.y * kTile + threadIdx.y, column = blockIdx.x * kTile + threadIdx.x;
  if (row >= p || column >= q) return;
#pragma unroll
  for (int f = 0; f < kFilters; ++f) {
    if (f >= filters) break;
    const int filter = first_filter + f;
    output[((1LL * image * k + filter) * p + row) * q + column] = narrow<T>(sums[f] + (bias ? widen(bias[filter]) : 0));
  }
}
