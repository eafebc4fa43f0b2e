// Building blocks of sm_90a: barriers, the copy engine (TMA) and warpgroup products (wgmma).
// Elements have 16 bits. A tile in shared memory starts at a multiple of 1,024 bytes and has rows of 64
// elements, laid out by `swizzled`. A wider tile is several of those, one after another.
#pragma once

#include "ampere.cuh"

#if HOPPER && !PORTABLE
#include <cuda.h>

// True in one lane of a converged warp. Unlike a test of the lane, it lets ptxas use uniform registers.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Tells ptxas that all lanes agree.
__device__ inline int uniform(int x) { return __shfl_sync(~0u, x, 0); }

// An mbarrier is 8 bytes of shared memory. Its phase ends when all arrivals and expected bytes are in.
__device__ inline void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the same barrier of the cluster's block `rank`.
__device__ inline void mbarrier_arrive(uint32_t barrier, int rank) {
  asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
               "mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(barrier), "r"(rank) : "memory");
}

// Arrives, and makes the phase wait for `bytes` from TMA too. A box counts in full, even out of bounds.
__device__ inline void mbarrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits for the end of the phase with this parity. On a new barrier, parity 1 passes at once.
__device__ inline void mbarrier_wait(uint32_t barrier, int parity) {
  uint32_t done;
  do {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  } while (!done);
}

// Between mbarrier_init and the block's or the cluster's first synchronisation.
__device__ inline void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// After a thread's stores to shared memory that TMA or wgmma will read, and before it synchronises.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Named barriers 1 to 15. `threads` counts those that wait and those that only arrive.
__device__ inline void barrier_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ inline void barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// These move registers between whole warpgroups, in a kernel with __launch_bounds__(threads, 1).
template <int Registers>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// One dimension of a tensor and of the box that a copy moves, in elements.
struct Axis {
  int64_t size, stride;
  int box;
};

// Axes go from the innermost, whose stride is 1 and whose box is 64. `data` and the other strides are
// multiples of 16 bytes, and a box is at most 256. Loads give zeros out of bounds, and stores skip there.
// A kernel takes the map as a `const __grid_constant__` parameter.
template <int Rank>
CUtensorMap tensor_map(const void* data, const Axis (&axes)[Rank]) {
  static const auto encode = [] {
    void* function;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t sizes[Rank], strides[Rank];
  cuuint32_t box[Rank], steps[Rank];
  for (int i = 0; i < Rank; ++i) {
    sizes[i] = axes[i].size;
    strides[i] = axes[i].size == 1 ? 16 : axes[i].stride * 2;  // torch leaves such a stride arbitrary
    box[i] = axes[i].box;
    steps[i] = 1;
  }
  CUtensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, Rank, const_cast<void*>(data), sizes, strides + 1, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    throw "TMA cannot address this tensor";
  }
  return map;
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// tma_load(to, map, barrier, x, y, ...) and tma_store(map, from, x, y, ...), for one thread to call.
// The coordinates are those of the box's first element, innermost first.
#define TMA_COPIES(rank, coordinates, operands, ...)                                                      \
  __device__ inline void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, __VA_ARGS__) {   \
    asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes "     \
                 "[%0], [%1, {" coordinates "}], [%2];" ::"r"(to), "l"(&map), "r"(barrier), operands      \
                 : "memory");                                                                             \
  }                                                                                                       \
  __device__ inline void tma_store(const CUtensorMap& map, uint32_t from, __VA_ARGS__) {                  \
    asm volatile("cp.async.bulk.tensor." rank ".global.shared::cta.bulk_group "                           \
                 "[%1, {" coordinates "}], [%0];" ::"r"(from), "l"(&map), "n"(0), operands : "memory");   \
  }
#define TMA_XY "r"(x), "r"(y)
#define TMA_XYZW TMA_XY, "r"(z), "r"(w)
TMA_COPIES("2d", "%3, %4", TMA_XY, int x, int y)
TMA_COPIES("4d", "%3, %4, %5, %6", TMA_XYZW, int x, int y, int z, int w)

__device__ inline void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but `Pending` of this thread's committed groups have read their shared memory.
template <int Pending>
__device__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// The inverse of ldmatrix.
__device__ inline void stmatrix(uint32_t row, uint32_t r0, uint32_t r1, uint32_t r2, uint32_t r3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(r0),
               "r"(r1), "r"(r2), "r"(r3) : "memory");
}

// A wgmma operand whose rows run along M or N, `panel_bytes` apart for each 64 of M or N. The next 16 of K
// are 16 rows on, at 2,048 bytes. Adding bytes / 16 to a descriptor moves it.
__device__ inline uint64_t mn_major(uint32_t tile, uint32_t panel_bytes) {
  constexpr uint64_t swizzle_128 = 1ull << 62, eight_rows = uint64_t(1024 / 16) << 32;
  return swizzle_128 | eight_rows | (panel_bytes / 16 << 16 | (tile & 0x3ffff) / 16);
}

// A wgmma operand whose rows run along K. The next 16 of K are 32 bytes on.
__device__ inline uint64_t k_major(uint32_t tile) { return mn_major(tile, 16); }

// Before the first wgmma that uses registers which other instructions have touched.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of an accumulator up past wgmma_wait, or down past wgmma_fence.
template <int Count>
__device__ void pin(float (&d)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// wgmma<T, MnMajorB>(d, a, b, accumulate): d[64xN] = a[64x16] b[16xN] + (accumulate ? d : 0), where d is
// N / 2 floats. Warp w holds rows 16w to 16w + 15, and d[4j] to d[4j + 3] are as in `mma`, from column 8j.
// `a` is a descriptor, or four registers as in `mma`.
#define WGMMA_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                   "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define WGMMA_32(i) WGMMA_8(i), WGMMA_8(i + 8), WGMMA_8(i + 16), WGMMA_8(i + 24)
#define WGMMA_TEN(t) \
  ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define WGMMA_TO_9 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define WGMMA_TO_29 WGMMA_TO_9 WGMMA_TEN(1) WGMMA_TEN(2)
#define WGMMA_TO_59 WGMMA_TO_29 WGMMA_TEN(3) WGMMA_TEN(4) WGMMA_TEN(5)
#define WGMMA_TO_89 WGMMA_TO_59 WGMMA_TEN(6) WGMMA_TEN(7) WGMMA_TEN(8)
#define WGMMA_TO_119 WGMMA_TO_89 WGMMA_TEN(9) WGMMA_TEN(10) WGMMA_TEN(11)
#define WGMMA_TYPED(n, flag, operands, ...)                                                            \
  if constexpr (is_bf16<T>) {                                                                          \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n   \
                 "k16.f32.bf16.bf16 " operands ";}" : __VA_ARGS__);                                    \
  } else {                                                                                             \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n   \
                 "k16.f32.f16.f16 " operands ";}" : __VA_ARGS__);                                      \
  }
// i0 to i6 are the numbers of the operands that follow the accumulators.
#define WGMMA(n, names, i0, i1, i2, i3, i4, i5, i6, ...)                                                   \
  template <class T, bool MnMajorB = false>                                                                \
  __device__ void wgmma(float (&d)[n / 2], uint64_t a, uint64_t b, bool accumulate = true) {               \
    WGMMA_TYPED(n, i0, "{" names "}, %" #i1 ", %" #i2 ", p, 1, 1, 0, %" #i3,                               \
                __VA_ARGS__ : "r"(+accumulate), "l"(a), "l"(b), "n"(+MnMajorB))                            \
  }                                                                                                        \
  template <class T, bool MnMajorB = false>                                                                \
  __device__ void wgmma(float (&d)[n / 2], const uint32_t* a, uint64_t b, bool accumulate = true) {        \
    WGMMA_TYPED(n, i0, "{" names "}, {%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", p, 1, 1, %" #i6,  \
                __VA_ARGS__ : "r"(+accumulate), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),        \
                "n"(+MnMajorB))                                                                            \
  }
WGMMA(64, WGMMA_TO_29 ",%30,%31", 32, 33, 34, 35, 36, 37, 38, WGMMA_32(0))
WGMMA(128, WGMMA_TO_59 ",%60,%61,%62,%63", 64, 65, 66, 67, 68, 69, 70, WGMMA_32(0), WGMMA_32(32))
WGMMA(192, WGMMA_TO_89 ",%90,%91,%92,%93,%94,%95", 96, 97, 98, 99, 100, 101, 102, WGMMA_32(0), WGMMA_32(32),
      WGMMA_32(64))
WGMMA(256, WGMMA_TO_119 ",%120,%121,%122,%123,%124,%125,%126,%127", 128, 129, 130, 131, 132, 133, 134,
      WGMMA_32(0), WGMMA_32(32), WGMMA_32(64), WGMMA_32(96))
#endif
