// Products of up to 16 rows with weights as in nn.Linear. The time is that of reading the weights once, so
// they go straight from memory into the registers of mma.sync. A sum does not care about the order of K: as
// long as both factors agree, a lane can use any 16 bytes of its line as they come.
//
// A block takes 16 lines of weights, or 8 of each if it is gated. Its warps take turns along K, and add
// their sums in a fixed order.
#pragma once

#include "ampere.cuh"
#include "product.cuh"

constexpr int IN_FLIGHT = 4;  // loads from each of a lane's two lines

__device__ inline uint4 load_streamed(const void* from, bool wanted, uint64_t policy) {
  uint4 r{};
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0;"
      "@p ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %6;}"
      : "+r"(r.x), "+r"(r.y), "+r"(r.z), "+r"(r.w)
      : "l"(from), "r"(+wanted), "l"(policy)
      : "memory");
  return r;
}

template <class T, int Groups>  // of 8 rows
__global__ void __launch_bounds__(512) gemv_kernel(const Product<T> p) {
  extern __shared__ __align__(1024) char shared[];
  auto* partial =
      reinterpret_cast<float (*)[Groups * 8][20]>(shared);  // of each warp, clear of bank conflicts
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32, line = lane / 4;
  bool gated = GATING && p.gated;
  int n0 = blockIdx.x * (gated ? 8 : 16);
  auto line_at = [&](int i) {
    Lines<T> b = gated && i >= 8 ? p.b[1] : p.b[0];
    return b.data + min(n0 + (gated ? i % 8 : i), p.N - 1) * b.step;
  };
  const T *upper = line_at(line), *lower = line_at(line + 8);
  uint64_t policy = l2_policy();
  wait_for_previous_kernel();

  int column = threadIdx.x % 16, n = n0 + (gated ? column % 8 : column);
  T bias = p.bias_at(gated && column >= 8, n);
  float sums[Groups][4] = {};
#pragma unroll 1
  for (int k = warp * 32 * IN_FLIGHT + lane % 4 * 8; k - lane % 4 * 8 < p.K; k += warps * 32 * IN_FLIGHT) {
    uint4 w[IN_FLIGHT][2], x[IN_FLIGHT][Groups];
    for (int i = 0; i < IN_FLIGHT; ++i) {
      w[i][0] = load_streamed(upper + k + 32 * i, k + 32 * i < p.K, policy);
      w[i][1] = load_streamed(lower + k + 32 * i, k + 32 * i < p.K, policy);
    }
    for (int i = 0; i < IN_FLIGHT; ++i) {
      for (int g = 0; g < Groups; ++g) {
        auto* from = reinterpret_cast<const uint4*>(p.a.data + (8 * g + line) * p.a.step + k + 32 * i);
        x[i][g] = k + 32 * i < p.K && 8 * g + line < p.M ? *from : uint4{};
      }
    }
    if (k + warps * 32 * IN_FLIGHT >= p.K) let_next_kernel_start();
    __syncwarp();  // keeps ptxas from sinking loads below the first product
    for (int i = 0; i < IN_FLIGHT; ++i) {
      uint32_t first[] = {w[i][0].x, w[i][1].x, w[i][0].y, w[i][1].y};
      uint32_t second[] = {w[i][0].z, w[i][1].z, w[i][0].w, w[i][1].w};
      for (int g = 0; g < Groups; ++g) {
        mma<T>(sums[g], first, x[i][g].x, x[i][g].y);
        mma<T>(sums[g], second, x[i][g].z, x[i][g].w);
      }
    }
  }

  for (int i = 0; i < 4 * Groups; ++i) {
    partial[warp][i / 4 * 8 + lane % 4 * 2 + i % 2][line + i % 4 / 2 * 8] = sums[i / 4][i % 4];
  }
  __syncthreads();
#pragma unroll 1
  for (int row = threadIdx.x / 16; row / 2 * 2 < p.M; row += 2 * warps) {
    float value[] = {bias};
    for (int i = 0; i < 16; ++i) value[0] += i < warps ? partial[i][row][column] : 0;
    float factor = gated ? __shfl_down_sync(~0u, value[0], 8) : 1;
    activate(value, p.activation);
    if (row < p.M && n < p.N && !(gated && column >= 8)) p.out[int64_t(row) * p.N + n] = value[0] * factor;
  }
}

template <class T>
void launch_gemv(const Product<T>& p, int processors) {
  int blocks = ceil_div(p.N, 16 >> p.gated);
  int warps = blocks <= processors ? 16 : blocks <= 2 * processors ? 8 : 4;
  Launch shape{dim3(blocks), 32 * warps, warps * ceil_div(p.M, 8) * 8 * 20 * 4, 1, ON_HOPPER};
  launch(p.M <= 8 ? gemv_kernel<T, 1> : gemv_kernel<T, 2>, shape, p);
}
