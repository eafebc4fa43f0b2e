// One layer of an MLP: activation(x wᵀ + bias), times (x w_upᵀ + b_up) if there is a w_up. Both come from one
// wide product and are joined on the chip, so only the result is written. Products accumulate in fp32.
constexpr bool GATING = true;

// Chooses the kernel and the tile for a product. The source that includes this defines GATING.

// Products by cp.async and mma.sync: those of few rows, those that TMA cannot read, and all before sm_90.
//
// With few rows the time is that of reading the right factor once, so what counts is that every SM has many
// bytes in flight. Where there are too few tiles for that, the blocks of a cluster split K, and add their
// sums in a fixed order through each other's shared memory.

// Tensor-core building blocks of sm_80 and later. Shared memory is addressed by 32-bit offsets.

// Single instructions that kernels of every family use.

// The host side of a kernel: tensors from Python, their dtypes, and launches on torch's stream.
// It uses tvm-ffi's C interface, since its C++ headers would add 5 s to each build.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <cstdint>
#include <utility>

// The build is for one architecture, and wgmma exists on sm_90 alone.
#define HOPPER (__CUDA_ARCH_LIST__ == 900)

// False where Python passed None. A negative dimension counts from the end.
struct Tensor {
  const DLTensor* tensor;

  explicit operator bool() const { return tensor; }
  int64_t size(int dim) const { return tensor->shape[dim < 0 ? dim + tensor->ndim : dim]; }
  int64_t stride(int dim) const { return tensor->strides[dim < 0 ? dim + tensor->ndim : dim]; }
  int64_t numel() const {
    int64_t count = 1;
    for (int dim = 0; dim < tensor->ndim; ++dim) count *= size(dim);
    return count;
  }
  template <class T = void>
  T* data() const {
    return tensor ? reinterpret_cast<T*>(static_cast<char*>(tensor->data) + tensor->byte_offset) : nullptr;
  }
};

// These two call `body.operator()<T>()`, where T is the tensor's element type.
void with_16_bit_type(Tensor x, auto body) {
  if (x.tensor->dtype.code == kDLBfloat) return body.template operator()<__nv_bfloat16>();
  body.template operator()<__half>();
}

void with_type(Tensor x, auto body) {
  if (x.tensor->dtype.bits == 32) return body.template operator()<float>();
  with_16_bit_type(x, body);
}

template <class A, class B>
__host__ __device__ constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

inline bool is_aligned(const void* data, int bytes = 16) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw cudaGetErrorString(status);
}

inline int current_device() {
  int device;
  check(cudaGetDevice(&device));
  return device;
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int value;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()));
  return value;
}

struct Launch {
  dim3 grid;
  int threads;
  int shared = 0;  // bytes
  int cluster = 1;
  bool early = false;  // it may start before the kernel ahead of it ends, and must run griddepcontrol.wait
};

template <class... Parameters>
void launch(void (*kernel)(Parameters...), Launch shape, auto... arguments) {
  if (shape.shared > 32 << 10) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared));
  }
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{shape.grid, dim3(shape.threads), size_t(shape.shared), nullptr, attributes, 0};
  config.stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, current_device()));
  if (shape.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {unsigned(shape.cluster), 1, 1};
  }
  if (shape.early) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

struct Argument {
  const TVMFFIAny& value;

  operator Tensor() const {
    if (value.type_index == kTVMFFINone) return {};
    if (value.type_index == kTVMFFIDLTensorPtr) return {static_cast<DLTensor*>(value.v_ptr)};
    if (value.type_index == kTVMFFITensor) return {TVMFFITensorGetDLTensorPtr(value.v_obj)};
    throw "expected a tensor";
  }
  template <class Number>
  operator Number() const {
    if (value.type_index == kTVMFFIFloat) return Number(value.v_float64);
    if (value.type_index == kTVMFFIInt || value.type_index == kTVMFFIBool) return Number(value.v_int64);
    throw "expected a number";
  }
};

// Runs `function` on the device of its first argument. Text that it throws is raised in Python.
template <class... Parameters>
int call_from_python(void (*function)(Parameters...), const TVMFFIAny* values, int count) {
  int previous = -1, status = 0;
  try {
    if (count != sizeof...(Parameters)) throw "wrong number of arguments";
    Tensor first = Argument{values[0]};
    previous = current_device();
    check(cudaSetDevice(first.tensor->device.device_id));
    [&]<size_t... i>(std::index_sequence<i...>) {
      function(Argument{values[i]}...);
    }(std::index_sequence_for<Parameters...>{});
  } catch (const char* message) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
    status = -1;
  }
  if (previous >= 0) cudaSetDevice(previous);
  return status;
}

#define EXPORT(name)                                                                        \
  extern "C" int __tvm_ffi_##name(void*, const TVMFFIAny* values, int32_t count, TVMFFIAny*) { \
    return call_from_python(name, values, count);                                           \
  }


#ifndef PORTABLE
#define PORTABLE 0
#endif

constexpr bool ON_HOPPER = HOPPER && !PORTABLE;

template <class T>
constexpr bool is_bf16 = std::is_same_v<T, __nv_bfloat16>;

// A kernel launched `early` is set up while the one ahead of it still runs. It calls this before it touches
// memory that the other may use.
__device__ inline void wait_for_previous_kernel() {
  if constexpr (ON_HOPPER) asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ inline void let_next_kernel_start() {
  if constexpr (ON_HOPPER) asm volatile("griddepcontrol.launch_dependents;");
}

// What L2 should do with the lines of a load. Data that is read for the last time leaves first, so that
// it displaces neither results that the next kernel wants nor dirty lines, which cost a write.
__device__ inline uint64_t l2_policy(bool last_use = true) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return last_use ? first : normal;
}

inline constexpr float LOG2E = 1.4426950408889634f;
inline constexpr float LOWEST = -3.4028234663852886e38f;

// Subnormal results are zero.
__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Rounds two neighbouring 16-bit elements into one register.
template <class T>
__device__ uint32_t pack(float first, float second) {
  uint32_t pair;
  if constexpr (is_bf16<T>) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

template <class T>
__device__ float unpack(uint32_t pair, bool second = false) {
  if constexpr (is_bf16<T>) return __uint_as_float(second ? pair & 0xffff0000 : pair << 16);
  else return __half2float(__ushort_as_half(second ? pair >> 16 : pair));
}

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }


// Where 16-byte piece `piece` of `row` lies in a tile of 128-byte rows. This is TMA's 128-byte swizzle: it
// spreads a column of 8 rows over all banks.
__device__ inline uint32_t swizzled(int row, int piece) { return row * 128 + ((piece ^ row) & 7) * 16; }

// Reads `bytes` (0 to 16) and fills the rest of the 16 with zeros. Both addresses are multiples of 16.
__device__ inline void cp_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// The same, with an L2 policy from `createpolicy`.
__device__ inline void cp_async(uint32_t to, const void* from, int bytes, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
               "r"(bytes), "l"(policy) : "memory");
}

__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
__device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Loads four 8x8 matrices. Lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
template <bool Transposed = false>
__device__ void ldmatrix(uint32_t (&r)[4], uint32_t row) {
#define LDMATRIX(layout)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row) : "memory")
  if constexpr (Transposed) LDMATRIX(".trans");
  else LDMATRIX("");
#undef LDMATRIX
}

// d[16x8] += a[16x16] b[16x8]. Lane l holds columns 2 (l % 4) and the next of d: d[0] and d[1] in row l / 4,
// d[2] and d[3] eight rows below.
template <class T>
__device__ void mma(float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
#define MMA(type)                                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "            \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"         \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                          \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_bf16<T>) MMA("bf16");
  else MMA("f16");
#undef MMA
}

// What the matrix kernels compute: activation(a b[0] + bias[0]), times (a b[1] + bias[1]) if it is gated.


// A matrix as lines of K elements: the rows of the left factor, or the columns of a right one.
template <class T>
struct Lines {
  const T* data;
  int64_t step, k_step;  // to the next line, and along one
};

enum Activation { NONE, SILU, GELU, GELU_TANH, RELU, RELU2 };  // the launcher has them in this order

template <class T>
struct Product {
  T* out;  // contiguous, M x N
  Lines<T> a, b[2];
  const T* bias[2];  // contiguous, or null
  int M, N, K;
  int activation;
  bool gated;

  __device__ T bias_at(bool second, int n) const {
    const T* values = second ? bias[1] : bias[0];
    return values && n < N ? values[n] : T{};
  }
};

// Which way the right factors' 16-byte pieces run. SCATTERED is anything else, on either side.
enum Layout { K_MAJOR, N_MAJOR, SCATTERED };

// x / (1 + 2^power)
__device__ inline float damped(float x, float power) {
  float share = 1 + fast_exp2(power);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(share));
  return x * share;
}

// x Φ(x), with a minimax polynomial for log2 Φ(-|x|). Φ is within 1e-7, at half the cost of erf.
__device__ inline float gelu(float x) {
  float a = fabsf(x);
  float p = -0.000247869768f + a * (-0.000132293961f + a * (2.63142275e-05f - a * 1.59684851e-06f));
  p = -1.15110657f + a * (-0.459191307f + a * (-0.0525632593f + a * (0.00718396298f + a * p)));
  float tail = fast_exp2(a * p - 1);
  return x * (x < 0 ? tail : 1 - tail);
}

template <int Count>
__device__ void activate(float (&values)[Count], int activation) {
  if (activation == SILU) {
#pragma unroll
    for (float& x : values) x = damped(x, x * -1.44269504f);
  } else if (activation == GELU) {
#pragma unroll
    for (float& x : values) x = gelu(x);
  } else if (activation == GELU_TANH) {
    // (1 + tanh u) / 2 = 1 / (1 + exp(-2u)), with u = sqrt(2/π) (x + 0.044715 x³).
#pragma unroll
    for (float& x : values) x = damped(x, x * (-2.30220820f - 0.102943240f * x * x));
  } else if (activation != NONE) {
#pragma unroll
    for (float& x : values) x = x < 0 ? 0 : activation == RELU2 ? x * x : x;  // keeps NaN
  }
}

// Tiles are numbered down bands of `band` row tiles, and the bands run left and right in turn. So those
// that are computed at the same time share operands in L2. Returns {column, row}.
__device__ inline int2 place_tile(int tile, int rows, int columns, int band) {
  int index = tile / (band * columns), within = tile % (band * columns);
  int height = min(band, rows - index * band), column = within / height;
  return {index % 2 ? columns - 1 - column : column, index * band + within % height};
}


// A block's tile, the depth of one stage, and how many warps share the tile along each axis.
// The tile's columns are two halves: b[0] and b[1] if the product is gated, or else neighbours.
struct Shape {
  int m, n, k, warps_m, warps_n, warps_k, stages;

  __host__ __device__ constexpr int threads() const { return 32 * warps_m * warps_n * warps_k; }
  __host__ __device__ constexpr int stage_bytes() const { return (m + n) * k * 2; }
  __host__ __device__ constexpr int pitch() const { return n + 8; }  // of the sums, clear of bank conflicts
  constexpr int shared_bytes() const {
    int ring = stages * stage_bytes(), sums = warps_k * m * pitch() * 4;
    return ring > sums ? ring : sums;
  }
};

// Where a 16-byte piece lies in a tile with rows of `Width` elements. Any 8 rows cover all banks.
template <int Width>
__device__ uint32_t piece_offset(int row, int piece) {
  constexpr int PIECES = Width / 8;
  return (row * PIECES + (piece ^ (PIECES >= 8 ? row % 8 : row % 8 * PIECES / 8))) * 16;
}

// One line of a tile, and how many lines of the matrix are left from it on.
template <class T>
struct Line {
  const T* data;
  int64_t k_step;
  int left;
};

// Starts to copy `Count` lines by `Depth` of K, from k on. What lies outside the matrix becomes zero.
template <Layout layout, int Count, int Depth, int Threads>
__device__ void copy_tile(uint32_t tile, auto line_at, int k, int K, uint64_t policy) {
  constexpr int WIDTH = layout == N_MAJOR ? Count : Depth, PIECES = Count * Depth / 8;
  static_assert(PIECES % Threads == 0 && Threads % (WIDTH / 8) == 0);
  int piece = threadIdx.x % (WIDTH / 8);
#pragma unroll(layout == SCATTERED ? 1 : PIECES / Threads)
  for (int i = 0; i < PIECES / Threads; ++i) {
    int row = threadIdx.x / (WIDTH / 8) + i * (Threads / (WIDTH / 8));
    uint32_t to = tile + piece_offset<WIDTH>(row, piece);
    if constexpr (layout == N_MAJOR) {
      auto line = line_at(8 * piece);
      int count = k + row < K ? max(0, min(line.left, 8)) : 0;
      cp_async(to, line.data + (k + row) * line.k_step, 2 * count, policy);
    } else {
      auto line = line_at(row);
      int first = k + 8 * piece, count = line.left > 0 ? max(0, min(K - first, 8)) : 0;
      if constexpr (layout == K_MAJOR) {
        cp_async(to, line.data + first, 2 * count, policy);
      } else {
        auto* from = reinterpret_cast<const uint16_t*>(line.data) + first * line.k_step;
        uint32_t r[4] = {};
        for (int j = 0; j < 8; ++j) r[j / 2] |= uint32_t(j < count ? from[j * line.k_step] : 0) << j % 2 * 16;
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(r[0]), "r"(r[1]), "r"(r[2]),
                     "r"(r[3]) : "memory");
      }
    }
  }
}

__device__ inline void sync_splits(int splits) {
  if (!ON_HOPPER || splits == 1) return __syncthreads();
#if CUDART_VERSION >= 12080  // it can order shared memory alone, which saves a trip to L2
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::
                   : "memory");
#else
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

__device__ inline float2 read_split(const float* sums, int split) {
#if HOPPER && !PORTABLE
  sums = static_cast<const float*>(__cluster_map_shared_rank(sums, split));
#endif
  return *reinterpret_cast<const float2*>(sums);
}

struct Plan {
  int rows, columns, log_splits, depth;  // tiles, and the blocks and the part of K for each
};

template <class T, Shape S, Layout layout>
__global__ void __launch_bounds__(S.threads()) mma_kernel(const Product<T> p, const Plan plan) {
  constexpr int THREADS = S.threads(), HALF = S.n / 2;
  constexpr int WARP_M = S.m / S.warps_m, WARP_N = S.n / S.warps_n;
  extern __shared__ __align__(1024) char shared[];
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int warp_n = warp % S.warps_n * WARP_N, warp_m = warp / S.warps_n % S.warps_m * WARP_M;
  int warp_k = warp / (S.warps_n * S.warps_m);
  int splits = 1 << plan.log_splits, split = blockIdx.x & (splits - 1), tile = blockIdx.x >> plan.log_splits;
  int2 place = plan.rows == 1 ? int2{tile, 0} : place_tile(tile, plan.rows, plan.columns, BAND);
  int width = S.n >> p.gated, m0 = place.y * S.m, n0 = place.x * width;
  int begin = split * plan.depth, end = min(begin + plan.depth, p.K);

  auto a_line = [&](int i) { return Line<T>{p.a.data + (m0 + i) * p.a.step, p.a.k_step, p.M - m0 - i}; };
  auto b_line = [&](int i) {
    bool second = GATING && p.gated && i >= HALF;
    Lines<T> b = second ? p.b[1] : p.b[0];
    int n = n0 + i - second * HALF;
    return Line<T>{b.data + n * b.step, b.k_step, p.N - n};
  };
  uint64_t a_policy = l2_policy(false), b_policy = l2_policy(plan.rows == 1);
  wait_for_previous_kernel();

  // Each thread will finish the same two columns of several rows.
  int column = 2 * threadIdx.x & (width - 1), n = n0 + column;
  T bias[2][2];
  for (int i = 0; i < 4; ++i) bias[i / 2][i % 2] = p.bias_at(i / 2, n + i % 2);

  float sums[WARP_M / 16][WARP_N / 8][4] = {};
  int stage = 0;
#pragma unroll 1
  for (int k = begin - (S.stages - 1) * S.k; k < end; k += S.k) {
    if (k >= begin) {
      cp_async_wait<S.stages - 2>();
      __syncthreads();
    }
    if (int ahead = k + (S.stages - 1) * S.k; ahead < end) {
      uint32_t a = shared_address(shared) + stage * S.stage_bytes(), b = a + S.m * S.k * 2;
      copy_tile<layout, S.n, S.k, THREADS>(b, b_line, ahead, end, b_policy);
      copy_tile<layout == SCATTERED ? SCATTERED : K_MAJOR, S.m, S.k, THREADS>(a, a_line, ahead, end,
                                                                              a_policy);
    }
    cp_async_commit();
    if (k + S.stages * S.k >= end) let_next_kernel_start();
    stage = stage + 1 == S.stages ? 0 : stage + 1;
    if (k < begin) continue;

    uint32_t a_tile = shared_address(shared) + stage * S.stage_bytes(), b_tile = a_tile + S.m * S.k * 2;
#pragma unroll
    for (int step = 0; step < S.k / 16; step += S.warps_k) {
      int piece = 2 * (step + warp_k);
      uint32_t a[WARP_M / 16][4], b[4];
      for (int i = 0; i < WARP_M / 16; ++i) {
        ldmatrix(a[i], a_tile + piece_offset<S.k>(warp_m + lane % 16, piece + lane / 16) + i * 32 * S.k);
      }
      for (int j = 0; j < WARP_N / 16; ++j) {
        if constexpr (layout == N_MAJOR) {
          ldmatrix<true>(b,
                         b_tile + piece_offset<S.n>(8 * piece + lane % 16, warp_n / 8 + 2 * j + lane / 16));
        } else {
          int row = warp_n + lane / 16 * 8 + lane % 8;
          ldmatrix(b, b_tile + piece_offset<S.k>(row, piece + lane / 8 % 2) + j * 32 * S.k);
        }
        for (int i = 0; i < WARP_M / 16; ++i) {
          mma<T>(sums[i][2 * j], a[i], b[0], b[1]);
          mma<T>(sums[i][2 * j + 1], a[i], b[2], b[3]);
        }
      }
    }
  }

  __syncthreads();
  auto* partial = reinterpret_cast<float*>(shared);  // [warps_k][m][pitch]
  float* own = partial + (warp_k * S.m + warp_m + lane / 4) * S.pitch() + warp_n + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < WARP_M / 8; ++i) {
    for (int j = 0; j < WARP_N / 8; ++j) {
      const float* two = sums[i / 2][j] + i % 2 * 2;
      *reinterpret_cast<float2*>(own + 8 * i * S.pitch() + 8 * j) = {two[0], two[1]};
    }
  }
  sync_splits(splits);

  int rows_at_once = 2 * THREADS / S.n << p.gated;
#pragma unroll 1
  for (int row = (2 * threadIdx.x << p.gated) / S.n * splits + split; row < min(S.m, p.M - m0) && n < p.N;
       row += rows_at_once * splits) {
    auto total = [&](int half, float (&values)[2]) {
      values[0] = bias[half][0], values[1] = bias[half][1];
#pragma unroll 2
      for (int from = 0; from < splits; ++from) {
        for (int i = 0; i < S.warps_k; ++i) {
          float2 part = read_split(partial + (i * S.m + row) * S.pitch() + half * HALF + column, from);
          values[0] += part.x, values[1] += part.y;
        }
      }
    };
    float values[2], factors[2] = {1, 1};
    total(0, values);
    if (GATING && p.gated) total(1, factors);
    activate(values, p.activation);
    uint32_t pair = pack<T>(values[0] * factors[0], values[1] * factors[1]);
    auto* to = reinterpret_cast<uint16_t*>(p.out) + int64_t(m0 + row) * p.N + n;
    if (p.N % 2 == 0) {
      *reinterpret_cast<uint32_t*>(to) = pair;
    } else {
      to[0] = pair;
      if (n + 1 < p.N) to[1] = pair >> 16;
    }
  }
  // A block's sums must outlive their readers.
  if (ON_HOPPER && splits > 1)
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

template <Shape S, Layout layout, class T>
void launch_mma(const Product<T>& p, int processors) {
  Plan plan{ceil_div(p.M, S.m), ceil_div(p.N, S.n >> p.gated)};
  int tiles = plan.rows * plan.columns, steps = ceil_div(p.K, S.k);
  while (ON_HOPPER && plan.log_splits < 3 && tiles <= processors >> (plan.log_splits + 1) &&
         steps >> plan.log_splits >= 4) {
    ++plan.log_splits;
  }
  int splits = 1 << plan.log_splits;
  plan.depth = ceil_div(steps, splits) * S.k;
  Launch shape{dim3(tiles * splits), S.threads(), S.shared_bytes(), splits, ON_HOPPER};
  launch(mma_kernel<T, S, layout>, shape, p, plan);
}

// Large products on sm_90. Each SM keeps one block, which loops over tiles of 128 x Width sums. One thread
// feeds a ring of stages by TMA, and two warpgroups multiply 64 rows each. The two blocks of a cluster take
// tiles one above the other, and each fetches half of the right factor for both.
//
// A finished tile is rounded into spare registers, as nn.Linear would round it. Its activation, in fp32, and
// its stores then run in the shadow of the next tile's products, one panel of 64 columns in each step.

// Building blocks of sm_90a: barriers, the copy engine (TMA) and warpgroup products (wgmma).
// Elements have 16 bits. A tile in shared memory starts at a multiple of 1,024 bytes and has rows of 64
// elements, laid out by `swizzled`. A wider tile is several of those, one after another.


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

// Products of up to 16 rows with weights as in nn.Linear. The time is that of reading the weights once, so
// they go straight from memory into the registers of mma.sync. A sum does not care about the order of K: as
// long as both factors agree, a lane can use any 16 bytes of its line as they come.
//
// A block takes 16 lines of weights, or 8 of each if it is gated. Its warps take turns along K, and add
// their sums in a fixed order.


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


void layer(Tensor out, Tensor x, Tensor w, Tensor bias, Tensor w_up, Tensor b_up, int activation) {
  with_16_bit_type(out, [&]<class T>() {
    int M = x.size(0), N = w.size(0), K = x.size(1);
    multiply<T>({out.data<T>(), lines_of<T>(x, 1), {lines_of<T>(w, 1), lines_of<T>(w_up, 1)},
                 {bias.data<T>(), b_up.data<T>()}, M, N, K, activation, bool(w_up)});
  });
}

EXPORT(layer)
