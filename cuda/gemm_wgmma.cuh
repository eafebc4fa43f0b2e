// Large products on sm_90. Each SM keeps one block, which loops over tiles of 128 x Width sums. One thread
// feeds a ring of stages by TMA, and two warpgroups multiply 64 rows each. The two blocks of a cluster take
// tiles one above the other, and each fetches half of the right factor for both.
//
// A finished tile is rounded into spare registers, as nn.Linear would round it. Its activation, in fp32, and
// its stores then run in the shadow of the next tile's products, one panel of 64 columns in each step.
#pragma once

#include "hopper.cuh"
#include "product.cuh"

#if HOPPER && !PORTABLE
constexpr int PANEL_BYTES = 64 * 128;  // 64 lines by 64 of K. In a gated tile, b[0] and b[1] alternate.
constexpr int OUTBOX_BYTES = 16 * 128;  // a warp's rows of one panel of the result

template <int Width>
struct Ring {
  static constexpr int PANELS = Width / 64, STAGE_BYTES = (2 + PANELS) * PANEL_BYTES;
  static constexpr int STAGES = (192 << 10) / STAGE_BYTES;
  static constexpr int BYTES = STAGES * (STAGE_BYTES + 16) + 16 * OUTBOX_BYTES;

  uint32_t base;
  int stage = 0, phase = 0;

  __device__ uint32_t a() const { return base + stage * STAGE_BYTES; }
  __device__ uint32_t b() const { return a() + 2 * PANEL_BYTES; }
  __device__ uint32_t outbox(int i) const { return base + STAGES * STAGE_BYTES + i * OUTBOX_BYTES; }
  __device__ uint32_t full() const { return outbox(16) + stage * 16; }
  __device__ uint32_t empty() const { return full() + 8; }
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

struct Maps {
  CUtensorMap a, b[2], out;
};

// The tiles of clusters.
struct Tiling {
  int cluster, width, rows, columns, band;
  Layout layout;

  __device__ int first() const { return blockIdx.x / cluster; }
  __device__ int stride() const { return gridDim.x / cluster; }
  __device__ int rank() const { return blockIdx.x & (cluster - 1); }
  __device__ int2 corner(int tile) const {
    int2 place = place_tile(tile, rows, columns, band);
    return {place.x * width, (place.y * cluster + rank()) * 128};
  }
};

__device__ inline void tma_load_for_pair(uint32_t to, const CUtensorMap& map, uint32_t barrier, int x,
                                         int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "h"(uint16_t(0b11))
      : "memory");
}

template <int Width>
__device__ void produce(Ring<Width> ring, const Maps& maps, Tiling tiling, int K, bool gated) {
  for (int tile = tiling.first(); tile < tiling.rows * tiling.columns; tile += tiling.stride()) {
    int2 corner = tiling.corner(tile);
#pragma unroll 1
    for (int k = 0; k < K; k += 64, ring.advance()) {
      mbarrier_wait(ring.empty(), ring.phase ^ 1);
      mbarrier_expect(ring.full(), ring.STAGE_BYTES);
      tma_load(ring.a(), maps.a, ring.full(), k, corner.y);
#pragma unroll 1
      for (int panel = tiling.rank(); panel < ring.PANELS; panel += tiling.cluster) {
        int n = corner.x + (panel >> gated) * 64;
        int x = tiling.layout == K_MAJOR ? k : n, y = tiling.layout == K_MAJOR ? n : k;
        uint32_t to = ring.b() + panel * PANEL_BYTES;
        if (tiling.cluster == 2) tma_load_for_pair(to, maps.b[panel & gated], ring.full(), x, y);
        else tma_load(to, maps.b[panel & gated], ring.full(), x, y);
      }
    }
  }
  // The block must outlive its partner's last arrivals at these barriers.
#pragma unroll 1
  for (int i = 0; i < ring.STAGES; ++i, ring.advance()) mbarrier_wait(ring.empty(), ring.phase ^ 1);
}

// A warp's 16 rows of a finished tile, on their way out.
template <class T, int Panels>
struct Finished {
  uint32_t pairs[Panels][16];
  int m, n, next = Panels;

  __device__ bool waiting() const { return next < Panels; }

  __device__ void store_panel(const Product<T>& p, const CUtensorMap& map, uint32_t outboxes) {
    int lane = threadIdx.x % 32;
    uint32_t outbox = outboxes + turn * OUTBOX_BYTES;
    tma_store_wait<1>();
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t r[8];
      select(r, half, next, 0, 1);
      if (p.activation != NONE) {
        float values[16];
        for (int i = 0; i < 16; ++i) values[i] = unpack<T>(r[i / 2], i % 2);
        activate(values, p.activation);
        if (GATING && Panels % 2 == 0 && p.gated) {
          select(r, half, next + 1, 1, 2);
          for (int i = 0; i < 16; ++i) values[i] *= unpack<T>(r[i / 2], i % 2);
        }
        for (int i = 0; i < 8; ++i) r[i] = pack<T>(values[2 * i], values[2 * i + 1]);
      }
      stmatrix(outbox + swizzled(lane % 16, 4 * half + lane / 16), r[0], r[1], r[2], r[3]);
      stmatrix(outbox + swizzled(lane % 16, 4 * half + 2 + lane / 16), r[4], r[5], r[6], r[7]);
    }
    fence_async_proxy();
    __syncwarp();
    if (p.N % 8) {
      store_unaligned(p, outbox, lane);
    } else if (lane == 0) {
      tma_store(map, outbox, n, m);
      tma_store_commit();
    }
    n += 64, next += 1 + p.gated, turn ^= 1;
  }

 private:
  int turn = 0;

  // Registers have no addresses, so an index that is known only at run time becomes a choice.
  __device__ void select(uint32_t (&r)[8], int half, int index, int first, int step) const {
    for (int j = first; j < Panels; j += step) {
      for (int i = 0; i < 8; ++i) r[i] = j == first || j == index ? pairs[j][8 * half + i] : r[i];
    }
  }

  // TMA cannot write rows that start off a multiple of 16 bytes.
  __device__ void store_unaligned(const Product<T>& p, uint32_t outbox, int lane) const {
    auto* to = reinterpret_cast<uint16_t*>(p.out) + int64_t(m) * p.N + n + lane;
#pragma unroll 1
    for (int top = 0; top < 16; top += 8) {
      uint16_t values[8][2];
      for (int i = 0; i < 16; ++i) {
        uint32_t from = outbox + top * 128 + swizzled(i / 2, i % 2 * 4 + lane / 8) + lane % 8 * 2;
        asm volatile("ld.shared.u16 %0, [%1];" : "=h"(values[i / 2][i % 2]) : "r"(from) : "memory");
      }
      for (int row = 0; row < 8; ++row, to += p.N) {
        for (int half = 0; half < 2; ++half) {
          if (m + top + row < p.M && n + lane + 32 * half < p.N) to[32 * half] = values[row][half];
        }
      }
    }
  }
};

template <class T, int Width>
__device__ void consume(Ring<Width> ring, const Maps& maps, Tiling tiling, const Product<T>& p, int warp) {
  constexpr int PANELS = Width / 64;
  int lane = threadIdx.x % 32;
  bool gated = GATING && p.gated, biased = p.bias[0] || p.bias[1];
  auto release = [&](uint32_t barrier) {
    if (lane < tiling.cluster) mbarrier_arrive(barrier, lane);
  };
  float sums[Width / 2] = {};
  Finished<T, PANELS> finished;

  for (int tile = tiling.first();; tile += tiling.stride()) {
    int K = tile < tiling.rows * tiling.columns ? p.K : 0, k = 0;  // a last pass only stores
    uint32_t previous;
#pragma unroll 1
    do {
      if (k < K) {
        uint64_t a = k_major(ring.a() + warp / 4 * PANEL_BYTES);
        mbarrier_wait(ring.full(), ring.phase);
        if (tiling.layout == K_MAJOR) {
          wgmma_fence();
          for (int i = 0; i < 4; ++i) wgmma<T>(sums, a + 2 * i, k_major(ring.b()) + 2 * i, k || i);
          wgmma_commit();
        } else {
          wgmma_fence();
          for (int i = 0; i < 4; ++i) {
            wgmma<T, true>(sums, a + 2 * i, mn_major(ring.b(), PANEL_BYTES) + 128 * i, k || i);
          }
          wgmma_commit();
        }
        wgmma_wait<1>();
        if (k) release(previous);
        previous = ring.empty();
        ring.advance();
        k += 64;
      }
      if (finished.waiting()) finished.store_panel(p, maps.out, ring.outbox(2 * warp));
    } while (k < K || finished.waiting());

    int2 corner = K ? tiling.corner(tile) : int2{};
    T bias[PANELS][2] = {};  // lane l has columns 2l and 2l + 1 of each panel
    for (int i = 0; biased && i < 2 * PANELS; ++i) {
      bias[i / 2][i % 2] = p.bias_at(i / 2 & gated, corner.x + (i / 2 >> gated) * 64 + 2 * lane + i % 2);
    }
    wgmma_wait<0>();
    pin(sums);
    if (!K) break;
    release(previous);

    if (biased) {
      for (int j = 0; j < Width / 8; ++j) {
        uint32_t pair;
        memcpy(&pair, bias[j / 8], 4);
        pair = __shfl_sync(~0u, pair, j % 8 * 4 + lane % 4);
        for (int i = 0; i < 4; ++i) sums[4 * j + i] += unpack<T>(pair, i % 2);
      }
    }
    for (int i = 0; i < Width / 4; ++i)
      finished.pairs[i / 16][i % 16] = pack<T>(sums[2 * i], sums[2 * i + 1]);
    finished.m = corner.y + 16 * warp, finished.n = corner.x, finished.next = 0;
  }
  tma_store_wait<0>();
}

template <class T, int Width>
__global__ void __launch_bounds__(384, 1) wgmma_kernel(const __grid_constant__ Maps maps, const Tiling tiling,
                                                       const __grid_constant__ Product<T> p) {
  extern __shared__ __align__(1024) char shared[];
  Ring<Width> ring{shared_address(shared)};
  int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x < ring.STAGES) {
    Ring<Width> own{ring.base, int(threadIdx.x)};
    mbarrier_init(own.full(), 1);
    mbarrier_init(own.empty(), 8 * tiling.cluster);
    fence_mbarrier_init();
  } else if (threadIdx.x == 256) {
    prefetch_map(maps.a);
    prefetch_map(maps.b[0]);
    prefetch_map(maps.b[p.gated]);
  }
  __syncthreads();
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (warp >= 8) {
    shrink_registers<40>();
    if (warp == 8 && elect_one()) produce<Width>(ring, maps, tiling, p.K, p.gated);
  } else {
    grow_registers<232>();
    consume<T, Width>(ring, maps, tiling, p, warp);
  }
}

template <int Width, class T>
void launch_wgmma(const Product<T>& p, Layout layout, int cluster, int processors) {
  Maps maps{tensor_map(p.a.data, {{p.K, 1, 64}, {p.M, p.a.step, 128}})};
  for (int i = 0; i <= p.gated; ++i) {
    Axis k{p.K, p.b[i].k_step, 64}, n{p.N, p.b[i].step, 64};
    maps.b[i] = layout == K_MAJOR ? tensor_map(p.b[i].data, {k, n}) : tensor_map(p.b[i].data, {n, k});
  }
  if (p.N % 8 == 0) maps.out = tensor_map(p.out, {{p.N, 1, 64}, {p.M, p.N, 16}});
  int width = Width >> p.gated;
  Tiling tiling{cluster, width, ceil_div(p.M, 128 * cluster), ceil_div(p.N, width), BAND / cluster, layout};
  // No more clusters start than that number of waves needs.
  int tiles = tiling.rows * tiling.columns, waves = ceil_div(tiles, processors / cluster);
  Launch shape{dim3(ceil_div(tiles, waves) * cluster), 384, Ring<Width>::BYTES, cluster, true};
  launch(wgmma_kernel<T, Width>, shape, maps, tiling, p);
}
#endif
