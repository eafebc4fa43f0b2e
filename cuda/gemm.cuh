// Chooses the kernel and the tile for a product. The source that includes this defines GATING.
#pragma once

#include "gemm_mma.cuh"
#include "gemm_wgmma.cuh"
#include "gemv.cuh"

constexpr Shape FEW_ROWS{16, 64, 128, 1, 4, 2, 4};
constexpr Shape SOME_ROWS{64, 128, 64, 2, 4, 1, 4};
[[maybe_unused]] constexpr Shape MANY_ROWS{128, 128, 64, 2, 4, 1, 3};

// Whether it can be read in aligned pieces of 16 bytes that run the layout's way.
template <class T>
bool has_layout(Lines<T> lines, int count, int K, Layout layout) {
  auto dense = [](int64_t unit, int length, int64_t pitch, int rows) {
    return (unit == 1 || length == 1) && (rows == 1 || (pitch % 8 == 0 && pitch >= length));
  };
  return is_aligned(lines.data) && (layout == K_MAJOR ? dense(lines.k_step, K, lines.step, count)
                                                      : dense(lines.step, count, lines.k_step, K));
}

template <Layout layout, class T>
void multiply_aligned(const Product<T>& p, int processors) {
  if (layout == K_MAJOR && p.M <= 16 && p.K % 8 == 0) return launch_gemv(p, processors);
  if (p.M <= 16) return launch_mma<FEW_ROWS, layout>(p, processors);
  if (p.M <= 64) return launch_mma<SOME_ROWS, layout>(p, processors);
#if HOPPER && !PORTABLE
  int row_tiles = ceil_div(p.M, 128);
  bool one_wave = int64_t{row_tiles} * ceil_div(p.N, 256 >> p.gated) <= processors;
  int cluster = !one_wave && (row_tiles % 2 == 0 || row_tiles > 16) ? 2 : 1;
  // A wave of tiles takes as long as their width, plus what narrow ones lose to their loads.
  auto cost = [&](int width) {
    int tiles = ceil_div(row_tiles, cluster) * ceil_div(p.N, width >> p.gated);
    return int64_t(ceil_div(tiles, processors / cluster)) * (width + 32);
  };
  int width = 256;
  if (!p.gated && cost(192) < cost(width)) width = 192;
  if (cost(128) < cost(width)) width = 128;
  if (!p.gated && cost(64) < cost(width)) width = 64;
  if (width == 64) return launch_wgmma<64>(p, layout, cluster, processors);
  if (width == 128) return launch_wgmma<128>(p, layout, cluster, processors);
  if (width == 192) return launch_wgmma<192>(p, layout, cluster, processors);
  launch_wgmma<256>(p, layout, cluster, processors);
#else
  launch_mma<MANY_ROWS, layout>(p, processors);
#endif
}

template <class T>
void multiply(const Product<T>& p) {
  int processors = device_attribute(cudaDevAttrMultiProcessorCount);
  auto suits = [&](Layout layout) {
    return p.K > 0 && has_layout(p.a, p.M, p.K, K_MAJOR) && has_layout(p.b[0], p.N, p.K, layout) &&
           (!p.gated || has_layout(p.b[1], p.N, p.K, layout));
  };
  if (suits(K_MAJOR)) return multiply_aligned<K_MAJOR>(p, processors);
  if (suits(N_MAJOR)) return multiply_aligned<N_MAJOR>(p, processors);
  launch_mma<SOME_ROWS, SCATTERED>(p, processors);
}

// `along` is the dimension of K.
template <class T>
Lines<T> lines_of(Tensor x, int along) {
  return x ? Lines<T>{x.data<T>(), x.stride(1 - along), x.stride(along)} : Lines<T>{};
}
