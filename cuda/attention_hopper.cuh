// Attention on sm_90, after FlashAttention-3. One block stays on each SM. Its first warpgroup loads by TMA,
// and each of the others owns 64 queries of a tile.
//
// In a step, a warpgroup starts Q Kᵀ for one block of keys and P V for the block before, which may be of the
// tile before. It then does the softmax, while the tensor cores serve the next warpgroup.
#pragma once

#include "attention_mask.cuh"
#include "hopper.cuh"

#if HOPPER && !PORTABLE
struct Maps {
  CUtensorMap out, q, k, v;
};

struct Tile {
  int batch, head;
  int query;       // the first; negative where a head's shortest tile is not full
  int begin, end;  // in blocks of keys; equal when no tile is left
  uint32_t masked;  // bit n: the mask touches a block whose number is n modulo 32
};

// Deals tiles out evenly, with no counter to reset. A section is some heads, with their tiles sorted from the
// longest. Sections are at first of two heads, so that K and V stay in L2, and a block takes the nth tile
// from each end, which always add up to the same. The last section is dealt back and forth, shortest last.
struct Schedule {
  int heads, tiles;  // all the heads of the batch, and the tiles of each
  bool uneven;

  __device__ bool find(int round, int& head, int& rank) const {
    int blocks = gridDim.x, block = blockIdx.x;
    if (!uneven) {
      int index = round * blocks + block;
      head = index / tiles, rank = index % tiles;
      return head < heads;
    }
    int paired = max(heads * tiles / (2 * blocks) - 1, 0), last = paired * blocks / tiles;
    int pair = round < 2 * paired ? round / 2 * blocks + block : paired * blocks;
    int section = pair / tiles, index = pair % tiles, size = section < last ? 2 : heads - 2 * last;
    int mirror = size * tiles - 1 - index;
    if (round >= 2 * paired)
      index += (round - 2 * paired) * blocks + (round % 2 ? blocks - 1 - block : block);
    else if (round % 2) index = mirror;
    head = 2 * section + index % size, rank = index / size;
    return index <= mirror || round < 2 * paired;
  }
};

// Moves a wgmma descriptor by 16-byte units, with no carry to work out.
__device__ inline uint64_t advance(uint64_t descriptor, uint32_t by) {
  return descriptor >> 32 << 32 | (uint32_t(descriptor) + by);
}

// The barriers of a ring of buffers. `n` counts the uses of the whole ring.
template <int Stages>
struct Ring {
  uint64_t filled[Stages], freed[Stages];

  __device__ void init(int readers) {
    for (int i = 0; i < Stages; ++i) {
      mbarrier_init(shared_address(filled + i), 1);
      mbarrier_init(shared_address(freed + i), readers);
    }
  }
  // Returns the barrier for the copies to complete on.
  __device__ uint32_t begin_fill(uint32_t n, int bytes) {
    mbarrier_expect(shared_address(filled + n % Stages), bytes);
    return shared_address(filled + n % Stages);
  }
  __device__ void wait_freed(uint32_t n) {
    mbarrier_wait(shared_address(freed + n % Stages), ~(n / Stages) & 1);
  }
  __device__ void wait_filled(uint32_t n) {
    mbarrier_wait(shared_address(filled + n % Stages), n / Stages & 1);
  }
  __device__ void release(uint32_t n) {
    if (elect_one()) mbarrier_arrive(shared_address(freed + n % Stages));
  }
};

template <int D>
struct HopperShared {
  static constexpr int GROUPS = D == 64 ? NARROW_GROUPS : 2, QUERIES = 64 * GROUPS, KEYS = 128;
  static constexpr int STAGES = D == 64 ? 4 : 2, PANELS = D / 64;

  uint16_t q[2][PANELS][QUERIES * 64], out[PANELS][QUERIES * 64];
  uint16_t k[STAGES][PANELS][KEYS * 64], v[STAGES][PANELS][KEYS * 64];
  Ring<2> q_ring;
  Ring<STAGES> k_ring, v_ring;
  Tile tiles[4];  // each arrives with its Q, and outlives it
};

// One warp finds the tiles and loads their queries.
template <int D>
__device__ void load_queries(HopperShared<D>& shared, const Maps& maps, const Problem& p,
                             const Pieces& mask) {
  using S = HopperShared<D>;
  int rows = ceil_div(p.queries, 64) * 64;
  Schedule schedule{p.batch * p.heads, ceil_div(rows, S::QUERIES), p.causal || (mask.data && mask.rows > 1)};
  for (int round = 0;; ++round) {
    Tile tile{};
    int head, rank;
    bool found = schedule.find(round, head, rank);
    if (found) {
      tile = {head / p.heads, head % p.heads, rows - (rank + 1) * S::QUERIES};
      int begin = 0, end = ceil_div(p.key_end(tile.query + S::QUERIES - 1), 64);
      if (mask.data) tile.masked = mask.trim<S::QUERIES>(tile.batch, tile.head, tile.query, begin, end);
      tile.begin = begin / (S::KEYS / 64), tile.end = ceil_div(end, S::KEYS / 64);
    }
    shared.q_ring.wait_freed(round);
    if (elect_one()) {
      shared.tiles[round % 4] = tile;
      uint32_t barrier = shared.q_ring.begin_fill(round, found ? sizeof(shared.q[0]) : 0);
      for (int panel = 0; panel < S::PANELS && found; ++panel) {
        uint32_t to = shared_address(shared.q[round % 2][panel]);
        tma_load(to, maps.q, barrier, 64 * panel, tile.query, tile.head, tile.batch);
      }
    }
    if (!found) return;
  }
}

// One warp loads the keys, and one the values.
template <int D>
__device__ void load_blocks(HopperShared<D>& shared, const CUtensorMap& map, bool values, int sharing) {
  using S = HopperShared<D>;
  auto& ring = values ? shared.v_ring : shared.k_ring;
  auto& buffers = values ? shared.v : shared.k;
  for (uint32_t round = 0, step = 0;; ++round) {
    shared.q_ring.wait_filled(round);
    Tile tile = shared.tiles[round % 4];
    __syncwarp();
    shared.q_ring.release(round);
    if (tile.begin == tile.end) return;
    int head = tile.head / sharing;
    for (int block = tile.end - 1; block >= tile.begin; --block, ++step) {
      ring.wait_freed(step);
      if (elect_one()) {
        uint32_t barrier = ring.begin_fill(step, sizeof(buffers[0]));
        for (int panel = 0; panel < S::PANELS; ++panel) {
          uint32_t to = shared_address(buffers[step % S::STAGES][panel]);
          tma_load(to, map, barrier, 64 * panel, block * S::KEYS, head, tile.batch);
        }
      }
    }
  }
}

// A warp normalises its 16 rows, which start at `row` of the tile, and has TMA store them.
template <class T, int D>
__device__ void store_rows(HopperShared<D>& shared, const CUtensorMap& map, const Tile& tile, int row,
                           const float (&out)[D / 2], const Softmax& softmax) {
  float inverse[2] = {inverse_or_zero(softmax.row_total(0)), inverse_or_zero(softmax.row_total(1))};
  int lane = threadIdx.x % 32;
  tma_store_wait<0>();
  __syncwarp();
#pragma unroll
  for (int i = 0; i < D / 16; ++i) {
    auto pair = [&](int j) {
      return pack<T>(out[8 * i + 2 * j] * inverse[j % 2], out[8 * i + 2 * j + 1] * inverse[j % 2]);
    };
    uint32_t to = shared_address(shared.out[i / 4]) + swizzled(row + lane % 16, 2 * i + lane / 16);
    stmatrix(to, pair(0), pair(1), pair(2), pair(3));
  }
  fence_async_proxy();
  __syncwarp();
  if (elect_one()) {
    for (int panel = 0; panel < D / 64; ++panel) {
      uint32_t from = shared_address(shared.out[panel] + row * 64);
      tma_store(map, from, 64 * panel, tile.query + row, tile.head, tile.batch);
    }
    tma_store_commit();
  }
}

template <class T, int D>
__device__ void attend_tiles(HopperShared<D>& shared, const Maps& maps, const Problem& p, const Pieces& mask,
                             int warp) {
  using S = HopperShared<D>;
  const int group = warp / 4, row = warp * 16;
  float scores[S::KEYS / 2], out[D / 2] = {};  // with these unset, CUDA 12.8 serialises the products
  uint32_t weights[S::KEYS / 4] = {};
  Softmax softmax;

  // The warpgroups start their products in turns.
  auto wait_turn = [&] { barrier_sync(1 + group, 256); };
  auto pass_turn = [&] { barrier_arrive(1 + (group + 1) % S::GROUPS, 256); };
  if (group == S::GROUPS - 1) pass_turn();

  uint32_t step = 0;
  uint64_t q;
  bool pending = false;  // `weights` await their product with V
  bool started = false;  // `out` holds a sum
  auto start_values = [&] {
    uint64_t v = mn_major(shared_address(shared.v[(step - 1) % S::STAGES]), sizeof(shared.v[0][0]));
    pin(out);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < S::KEYS / 16; ++i)
      wgmma<T, true>(out, weights + 4 * i, advance(v, 128 * i), i || started);
    wgmma_commit();
  };
  // P V runs even with nothing pending, since a branch among the products makes ptxas serialise them.
  auto start_products = [&](bool has_values) {
    uint64_t k = k_major(shared_address(shared.k[step % S::STAGES]));
    shared.k_ring.wait_filled(step);
    wait_turn();
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < D / 16; ++i) {
      int panel = i / 4 * 8, within = i % 4 * 2;
      wgmma<T>(scores, advance(q, panel * S::QUERIES + within), advance(k, panel * S::KEYS + within), i > 0);
    }
    wgmma_commit();
    if (has_values) shared.v_ring.wait_filled(step - 1);
    start_values();
    pass_turn();
    wgmma_wait<1>();
    pin(scores);
    shared.k_ring.release(step);
  };
  auto finish_values = [&](bool has_values) {
    wgmma_wait<0>();
    pin(out), pin(scores);
    if (has_values) shared.v_ring.release(step - 1);
    ++step;
  };

  for (uint32_t round = 0;; ++round) {
    shared.q_ring.wait_filled(round);
    const Tile& tile = shared.tiles[round % 4];
    const int query = uniform(tile.query), begin = uniform(tile.begin), end = uniform(tile.end);
    const uint32_t masked = uniform(tile.masked);
    const bool done = begin == end;  // then one more step drains the pipeline
    // The warpgroup skips the blocks past its own diagonal. So only its first can cross that, or the end.
    const int first_query = query + 64 * group;
    const int first = done || first_query < 0
                          ? -2
                          : min(max((p.key_end(first_query + 63) - 1) / S::KEYS, begin), end - 1);
    q = k_major(shared_address(shared.q[round % 2][0] + group * 64 * 64));
    softmax.peak[0] = softmax.peak[1] = LOWEST;

    int block = end - 1;
    do {
      float unit = p.scale;
      if (block <= first) {
        const Piece* pieces = nullptr;
        uint32_t state = OPEN;
        if (masked >> block % 32 & 1) {
          pieces = mask.at(tile.batch, tile.head, query + row) + 2 * block;
          state = pieces[threadIdx.x % 2].state;
        }
        start_products(step > 0);
        if (pieces && __any_sync(~0u, state != OPEN)) {
          add_piece<T>(scores, unit, pieces, __shfl_sync(~0u, state, 0));
          add_piece<T>(scores + 32, unit, pieces + 1, __shfl_sync(~0u, state, 1));
          unit = 1;
        }
        if (int key = block * S::KEYS; key + S::KEYS > p.key_end(query + row)) {
          int upper = query + row + threadIdx.x % 32 / 4;
          hide_from(scores, p.key_end(upper) - key, p.key_end(upper + 8) - key);
        }
        finish_values(step > 0);
      } else {
        if (!done) shared.k_ring.wait_filled(step);
        shared.k_ring.release(step);
        if (step > 0) shared.v_ring.wait_filled(step - 1);
        wait_turn();
        pass_turn();
        if (pending) {
          start_values();
          wgmma_wait<0>();
          pin(out);
        }
        if (step > 0) shared.v_ring.release(step - 1);
        ++step;
      }
      started = block < first;
      if (!started) {
        if (pending) store_rows<T, D>(shared, maps.out, shared.tiles[(round - 1) % 4], row, out, softmax);
        softmax.total[0] = softmax.total[1] = 0;
      }
      pending = block <= first;
      for (bool exact = pending; exact;) {
        softmax.raise_peak(scores, unit);
        if (started) softmax.rescale(out);
        softmax.weigh<T>(scores, weights);
        exact = false, unit = p.scale;
        // Nearly all the time goes here, in blocks with no mask that leave the peak where it is.
        while (!exact && block > begin && !(masked >> (block - 1) % 32 & 1)) {
          --block;
          start_products(true);
          finish_values(true);
          started = true;
          exact = !softmax.try_to_weigh<T>(scores, unit, weights);
        }
      }
    } while (--block >= begin);
    if (done) break;
    shared.q_ring.release(round);
  }
  tma_store_wait<0>();
}

template <class T, int D>
__global__ void __launch_bounds__(128 * (HopperShared<D>::GROUPS + 1), 1)
    hopper_kernel(const __grid_constant__ Maps maps, const Problem p, const Pieces mask) {
  using S = HopperShared<D>;
  extern __shared__ __align__(1024) uint8_t memory[];
  S& shared = *reinterpret_cast<S*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.q_ring.init(4 * S::GROUPS + 2);
    shared.k_ring.init(4 * S::GROUPS);
    shared.v_ring.init(4 * S::GROUPS);
    fence_mbarrier_init();
  }
  if (warp < 4 && elect_one()) prefetch_map((&maps.out)[warp]);
  __syncthreads();
  wait_for_previous_kernel();
  if (warp < 4) {
    shrink_registers<S::GROUPS == 3 ? 32 : 56>();
    if (warp == 1) load_queries(shared, maps, p, mask);
    else if (warp > 1) load_blocks(shared, warp == 3 ? maps.v : maps.k, warp == 3, p.sharing);
  } else {
    grow_registers<S::GROUPS == 3 ? 160 : 224>();
    attend_tiles<T>(shared, maps, p, mask, warp - 4);
  }
}

// TMA cannot repeat a row, as an expanded tensor does. The scale is folded in after the maximum.
inline bool suits_hopper(const Problem& p) {
  auto readable = [&](const Heads& x, int heads, int length) {
    return x.aligned && (x.batch || p.batch == 1) && (x.head || heads == 1) && (x.row || length == 1);
  };
  int key_heads = p.heads / p.sharing;
  return p.dim % 8 == 0 && p.scale > 0 && readable(p.out, p.heads, p.queries) &&
         readable(p.q, p.heads, p.queries) && readable(p.k, key_heads, p.keys) &&
         readable(p.v, key_heads, p.keys);
}

template <class T, int D>
void launch_hopper(const Problem& p, const Pieces& mask) {
  using S = HopperShared<D>;
  auto map = [&](const Heads& x, int heads, int length, int box) {
    return tensor_map(x.data,
                      {{p.dim, 1, 64}, {length, x.row, box}, {heads, x.head, 1}, {p.batch, x.batch, 1}});
  };
  int key_heads = p.heads / p.sharing;
  Maps maps{map(p.out, p.heads, p.queries, 16), map(p.q, p.heads, p.queries, S::QUERIES),
            map(p.k, key_heads, p.keys, S::KEYS), map(p.v, key_heads, p.keys, S::KEYS)};
  int tiles = p.batch * p.heads * ceil_div(p.queries, S::QUERIES);
  int blocks = min(tiles, device_attribute(cudaDevAttrMultiProcessorCount));
  Launch shape{dim3(blocks), 128 * (S::GROUPS + 1), sizeof(S), 1, mask.data != nullptr};
  launch(hopper_kernel<T, D>, shape, maps, p, mask);
}
#endif
