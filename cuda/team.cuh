// The threads that share a row: part of a warp, a block, or on Hopper a cluster of blocks.
#pragma once

#include "device.cuh"

constexpr int MAX_CLUSTER = ON_HOPPER ? 8 : 1;

// Combines `value` over each aligned run of `lanes` lanes, a power of two. Every lane gets the same bits.
__device__ float across_lanes(float value, int lanes, auto combine) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    float other = __shfl_xor_sync(~0u, value, distance);
    if (distance < lanes) value = combine(value, other);
  }
  return value;
}

__device__ inline float sum_across_lanes(float value, int lanes) {
  return across_lanes(value, lanes, [](float a, float b) { return a + b; });
}

struct Teams {
  int rows;
  int threads;  // of a team in one block: a power of two up to 32, or else the whole block
  int blocks;   // of a team

  // A thread takes `per_thread` of a row's vectors at a time, or fewer if that would leave the device idle.
  static Teams plan(int rows, int vectors, int per_thread, int max_threads, int blocks = 1) {
    int64_t enough = 256 * device_attribute(cudaDevAttrMultiProcessorCount);
    while (per_thread > 1 && int64_t{rows} * vectors < enough * per_thread) per_thread /= 2;
    int wanted = min(ceil_div(vectors, per_thread * blocks), max_threads);
    if (wanted > 32 || blocks > 1) return {rows, ceil_div(wanted, 32) * 32, blocks};
    int lanes = 1;
    while (lanes < wanted || lanes < min(vectors, 8)) lanes *= 2;  // 8 lanes read a whole cache line
    return {rows, lanes, 1};
  }

  // The blocks over which to spread each of a few long rows.
  static int blocks_to_fill(int rows, int vectors) {
    int blocks = 1, processors = device_attribute(cudaDevAttrMultiProcessorCount);
    while (blocks < MAX_CLUSTER && rows < processors / blocks && vectors > 1024 * blocks) blocks *= 2;
    return blocks;
  }

  Launch shape() const {
    if (threads > 32 || blocks > 1) return {unsigned(rows) * blocks, threads, 0, blocks, ON_HOPPER};
    return {ceil_div(unsigned(rows), 128 / threads), 128, 0, 1, ON_HOPPER};
  }
};

template <bool CLUSTERS = false>
struct Team {
  int64_t row;  // past the last one in the spare teams of the last block
  int rank, size, blocks;

  __device__ explicit Team(Teams teams) : blocks(CLUSTERS && ON_HOPPER ? teams.blocks : 1) {
    size = teams.threads * blocks;
    if (size <= 32) {
      row = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> (__ffs(size) - 1);
      rank = threadIdx.x & (size - 1);
    } else {
      row = blockIdx.x >> (__ffs(blocks) - 1);
      rank = (blockIdx.x & (blocks - 1)) * blockDim.x + threadIdx.x;
    }
    if constexpr (CLUSTERS && ON_HOPPER) {
      if (blocks > 1) open_mailbox();
    }
  }

  // Every thread calls this once, and gets the team's result. `part.across(lanes)` combines the parts of a
  // warp's lanes, and Part{} is the part of no elements.
  template <class Part>
  __device__ Part combine(Part part) const {
    if (size <= 32) return part.across(size);
    __shared__ uint4 slots[32];
    Part* of_warp = reinterpret_cast<Part*>(slots);
    int lane = threadIdx.x % 32;
    part = part.across(32);
    if (lane == 0) of_warp[threadIdx.x / 32] = part;
    __syncthreads();
    part = {};
    if (lane < blockDim.x / 32) part = of_warp[lane];
    part = part.across(32);
    if constexpr (CLUSTERS && ON_HOPPER) {
      if (blocks > 1) part = exchange(part).across(MAX_CLUSTER);
    }
    return part;
  }

 private:
  // Each block sends its part to every block's mailbox. None leaves before its own is full, so no store
  // finds its target gone, and the cluster needs no fence.
  struct Mailbox {
    uint64_t barrier, parts[MAX_CLUSTER];
  };

  static __device__ Mailbox& mailbox() {
    __shared__ Mailbox box;
    return box;
  }

  __device__ void open_mailbox() const {
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1;"
          "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&mailbox().barrier)), "r"(8 * blocks)
          : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;");
  }

  // Lane i gets the part of block i % MAX_CLUSTER.
  template <class Part>
  __device__ Part exchange(Part part) const {
    static_assert(sizeof(Part) == 8);
    Mailbox& box = mailbox();
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (threadIdx.x < blocks) {
      uint64_t bits;
      memcpy(&bits, &part, 8);
      asm volatile(
          "{ .reg .b32 slot, barrier;"
          "mapa.shared::cluster.u32 slot, %0, %2;"
          "mapa.shared::cluster.u32 barrier, %1, %2;"
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [slot], %3, [barrier]; }"
          :
          : "r"(shared_address(&box.parts[blockIdx.x & (blocks - 1)])), "r"(shared_address(&box.barrier)),
            "r"(threadIdx.x), "l"(bits)
          : "memory");
    }
    for (int full = 0; !full;) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
                   : "=r"(full)
                   : "r"(shared_address(&box.barrier))
                   : "memory");
    }
    int block = threadIdx.x % MAX_CLUSTER;
    part = {};
    if (block < blocks) memcpy(&part, &box.parts[block], 8);
    return part;
  }
};
