// softmax(Q Kᵀ * scale + mask) V, without storing the scores. Scores, the softmax and all sums are fp32. The
// weights are rounded to the inputs' dtype for their product with V, as in PyTorch's fused attention.
// Few queries against many keys, where the time goes into reading K and V. A block takes 16 rows, drawn from
// all the query heads that share a key head, and one split of the keys. Each warp streams its own share of
// those. The warps' results, and then the splits', are merged in a fixed order.

// Attention by mma.sync and cp.async, after FlashAttention-2: for sm_80 and sm_89, and for what TMA cannot
// read. A tile in shared memory is D / 64 panels of swizzled 128-byte rows, with zeros past the head's size.

// Masks. Many heads read one mask, and most of it is all open or all closed. So a first kernel cuts it into
// pieces of 16 rows by 64 keys and notes which are. It stores the others as addends, in the threads' order.

// What every attention kernel shares: the problem, and the running softmax of a warp's 16 rows.
// Scores and outputs are held as mma holds them: x[i] is in row lane / 4 + 8 * half_of(i), and in column
// 2 * (lane % 4) + column_of(i).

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


constexpr float INF = __builtin_huge_valf();

// A tensor of [batch, heads, length, dim] whose elements have 16 bits.
struct Heads {
  uint16_t* data;
  int64_t batch, head, row, column;  // strides
  bool aligned;                      // each row is contiguous, and starts at a multiple of 16 bytes

  Heads() = default;
  explicit Heads(Tensor x) : data(x.data<uint16_t>()) {
    auto stride = [&](int dim) { return x.size(dim) > 1 ? x.stride(dim) : 0; };
    batch = stride(0), head = stride(1), row = stride(2), column = x.stride(3);
    aligned = is_aligned(data) && (batch | head | row) % 8 == 0 && column == 1;
  }
  __device__ uint16_t* at(int b, int h, int r) const { return data + b * batch + h * head + r * row; }
};

struct Problem {
  Heads out, q, k, v;
  int batch, heads, sharing;  // `sharing` consecutive query heads use one key head
  int queries, keys, dim;
  float scale;
  bool causal;

  // One past the last key that this query sees.
  __device__ int key_end(int query) const { return causal ? min(keys, query + 1) : keys; }
};

__device__ constexpr int half_of(int i) { return i / 2 % 2; }
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// A row with nothing to attend gives zeros.
__device__ inline float inverse_or_zero(float total) { return total == 0 ? 0 : __fdividef(1, total); }

// Hides the columns from `upper` on in this thread's upper row, and from `lower` on in the other.
template <int N>
__device__ void hide_from(float (&scores)[N], int upper, int lower) {
  int first = threadIdx.x % 4 * 2, ends[2] = {upper - first, lower - first};
#pragma unroll
  for (int i = 0; i < N; ++i) scores[i] = column_of(i) < ends[half_of(i)] ? scores[i] : -INF;
}

// For each block of keys: `raise_peak`, then `rescale` and `weigh`.
struct Softmax {
  float peak[2] = {LOWEST, LOWEST};  // finite, so that a block of -inf adds 0 and not NaN
  float total[2] = {};               // of this thread's columns alone
  float decay[2], factor, shift[2];  // a weight is exp2(score * factor - shift)

  // The logits are scores * unit, with unit > 0.
  template <int N>
  __device__ void raise_peak(float (&scores)[N], float unit) {
    float most[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < N; ++i) most[i % 4] = fmaxf(most[i % 4], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float higher = fmaxf(most[2 * half], most[2 * half + 1]);
      higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, 1));
      higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, 2));
      higher = fmaxf(peak[half], __fmul_rn(higher, unit));
      decay[half] = fast_exp2((peak[half] - higher) * LOG2E);
      peak[half] = higher;
      shift[half] = higher * LOG2E;
    }
    factor = unit * LOG2E;
    // The rounding of a huge shift would reach the weights, or overflow them. Then subtract first.
    if (__builtin_expect(__any_sync(~0u, has_huge_peak()), false)) {
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] = __fmul_rn(scores[i], unit) - peak[half_of(i)];
      factor = LOG2E, shift[0] = shift[1] = 0;
    }
  }

  template <int N>
  __device__ void rescale(float (&out)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] *= decay[half_of(i)];
  }

  // Each four of `weights` are the left operand of a product with 16 rows of V.
  template <class T, int N>
  __device__ void weigh(const float (&scores)[N], uint32_t (&weights)[N / 2]) {
    float sums[2];
    exponentiate<T>(scores, weights, sums);
    total[0] = total[0] * decay[0] + sums[0], total[1] = total[1] * decay[1] + sums[1];
  }

  // The same with the peak left as it is, which saves the maximum and the rescaling. Any shift gives the same
  // quotient, so this is right while the weights stay in fp16's range. If not, the warp returns false.
  template <class T, int N>
  __device__ bool try_to_weigh(const float (&scores)[N], float unit, uint32_t (&weights)[N / 2]) {
    float sums[2];
    factor = unit * LOG2E;
    exponentiate<T>(scores, weights, sums);
    if (!__all_sync(~0u, sums[0] + sums[1] < 0x1p15f && !has_huge_peak())) return false;
    total[0] += sums[0], total[1] += sums[1];
    return true;
  }

  template <class T, int N>
  __device__ void exponentiate(const float (&scores)[N], uint32_t (&weights)[N / 2], float (&sums)[2]) const {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      float first = fast_exp2(fmaf(scores[i], factor, -shift[half_of(i)]));
      float second = fast_exp2(fmaf(scores[i + 1], factor, -shift[half_of(i)]));
      sums[half_of(i)] = i < 4 ? first + second : sums[half_of(i)] + (first + second);
      weights[i / 2] = pack<T>(first, second);
    }
  }

  __device__ bool has_huge_peak() const { return fmaxf(fabsf(peak[0]), fabsf(peak[1])) > 1024; }

  __device__ float row_total(int half) const {
    float sum = total[half] + __shfl_xor_sync(~0u, total[half], 1);
    return sum + __shfl_xor_sync(~0u, sum, 2);
  }
};


// The caller's mask, expanded to [batch, heads, queries, keys].
struct Mask {
  const uint8_t* data = nullptr;
  int64_t batch, head, row, column;  // strides in bytes
  bool boolean;

  explicit Mask(Tensor x) {
    if (!x) return;
    data = x.data<uint8_t>(), boolean = x.tensor->dtype.bits == 8;
    auto stride = [&](int dim) { return x.size(dim) > 1 ? x.stride(dim) * (boolean ? 1 : 2) : 0; };
    batch = stride(0), head = stride(1), row = stride(2), column = stride(3);
  }
  __device__ const uint8_t* at(int b, int h, int r) const { return data + b * batch + h * head + r * row; }

  // The bits of what is added to a score. `minus_inf` is that value in the scores' dtype.
  __device__ uint16_t addend(const uint8_t* row_start, int key, uint16_t minus_inf) const {
    const uint8_t* element = row_start + key * column;
    return boolean ? (*element ? 0 : minus_inf) : *reinterpret_cast<const uint16_t*>(element);
  }
};

template <class T>
constexpr uint16_t MINUS_INF = is_bf16<T> ? 0xff80 : 0xfc00;

// Bit 0: some addend is not 0. Bit 1: some addend is not -inf.
enum State : uint32_t { CLOSED = 1, OPEN = 2, MIXED = 3 };

struct Piece {
  uint4 addends[4][32];  // written only if it is MIXED
  uint32_t state;
};

// A contiguous [batch, heads, rows, columns] of pieces. An extent of 1 is broadcast.
struct Pieces {
  Piece* data = nullptr;
  int batch, heads, rows, columns;

  explicit Pieces(Tensor x) {
    if (!x) return;
    data = x.data<Piece>(), batch = x.size(0), heads = x.size(1), rows = x.size(2), columns = x.size(3);
  }
  __device__ const Piece* at(int b, int h, int query) const {
    int64_t head = min(b, batch - 1) * heads + min(h, heads - 1);
    return data + (head * rows + min(max(query, 0) / 16, rows - 1)) * columns;
  }

  // A warp narrows [begin, end), in pieces, to leave out the closed ends of these queries. One always stays.
  // In the result, bit n says that the mask touches a run of 128 keys whose number is n modulo 32.
  template <int Queries>
  __device__ uint32_t trim(int b, int h, int query, int& begin, int& end) const {
    int first = end - 1, last = 0;
    uint32_t touched = 0;
    for (int column = threadIdx.x % 32; column < end; column += 32) {
      uint32_t states = 0;
#pragma unroll 4
      for (int row = 0; row < Queries; row += 16) states |= at(b, h, query + row)[column].state;
      if (states & OPEN) first = min(first, column), last = column;
      if (states & CLOSED) touched |= 1u << column / 2 % 32;
    }
    begin = __reduce_min_sync(~0u, first);
    end = max(begin, __reduce_max_sync(~0u, last)) + 1;
    return __reduce_or_sync(~0u, touched);
  }
};

// scores = scores * scale + mask, for the 32 scores that a thread has in a piece.
template <class T>
__device__ void add_piece(float* scores, float scale, const Piece* piece, uint32_t state) {
  uint32_t fill = state == CLOSED ? MINUS_INF<T> * 0x10001u : 0;
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    uint4 loaded = {fill, fill, fill, fill};
    if (state == MIXED) loaded = piece->addends[part][threadIdx.x % 32];
    uint32_t pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      scores[8 * part + i] = fmaf(scores[8 * part + i], scale, unpack<T>(pairs[i / 2], i % 2));
    }
  }
}

// A warp to a piece. What lies past the mask's edges has no say in the state.
__global__ void __launch_bounds__(128)
    cut_mask_kernel(Pieces pieces, Mask mask, int queries, int keys, uint16_t minus_inf) {
  let_next_kernel_start();
  int lane = threadIdx.x % 32;
  uint32_t index = blockIdx.x * 4 + threadIdx.x / 32, line = index / pieces.columns;
  int first_key = index % pieces.columns * 64, first_row = line % pieces.rows * 16;
  int head = line / pieces.rows % pieces.heads, batch = line / pieces.rows / pieces.heads;
  if (batch >= pieces.batch) return;
  auto row_at = [&](int row) { return mask.at(batch, head, min(first_row + row, queries - 1)); };
  Piece& piece = pieces.data[index];

  uint32_t state = MIXED;
  int itemsize = mask.boolean ? 1 : 2;
  if (first_key + 64 <= keys && mask.column == itemsize && (uint64_t(row_at(0)) | mask.row) % 16 == 0) {
    auto* vectors = reinterpret_cast<const uint4*>(row_at(lane / 2) + first_key * itemsize) + lane % 2;
    uint32_t open = mask.boolean ? 0x01010101 : 0, closed = mask.boolean ? 0 : minus_inf * 0x10001u;
    auto differs = [](uint4 x, uint32_t y) { return x.x != y || x.y != y || x.z != y || x.w != y; };
    state = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint4 x = vectors[2 * (i < 2 * itemsize ? i : 0)];
      state |= differs(x, open) | differs(x, closed) << 1;
    }
    state = __reduce_or_sync(~0u, state);
  }
  if (state == MIXED) {
    const uint8_t* rows[2] = {row_at(lane / 4), row_at(lane / 4 + 8)};
    state = 0;
    uint32_t pairs[16] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      int key = min(first_key + lane % 4 * 2 + column_of(i), keys - 1);
      pairs[i / 2] |= mask.addend(rows[half_of(i)], key, minus_inf) << i % 2 * 16;
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) state |= (pairs[i] != 0) | (pairs[i] != minus_inf * 0x10001u) << 1;
    state = first_key < keys ? __reduce_or_sync(~0u, state) : CLOSED;
#pragma unroll
    for (int i = 0; i < 16 && state == MIXED; i += 4) {
      piece.addends[i / 4][lane] = {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]};
    }
  }
  if (lane == 0) piece.state = state;
}


template <int Rows>
__device__ uint32_t place(uint32_t tile, int row, int vector) {
  return tile + vector / 8 * Rows * 128 + swizzled(row, vector);
}

// Starts to copy 8 elements, of which the first `count` exist. The others become zeros.
__device__ inline void load_vector(uint32_t to, const uint16_t* from, int count, bool aligned) {
  if (aligned) return cp_async(to, from, 2 * min(max(count, 0), 8));
  uint32_t pairs[4] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) pairs[i / 2] |= (i < count ? from[i] : 0) << i % 2 * 16;
  *static_cast<uint4*>(__cvta_shared_to_generic(to)) = {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// The same for a tile, of which `count` rows exist. They are rows of `x`, from `start` on.
template <int Rows, int D, int Threads>
__device__ void load_tile(uint32_t tile, const Heads& x, const uint16_t* start, int count, int dim) {
  constexpr int STRIDE = Threads / (D / 8);
  const int first = threadIdx.x % Threads / (D / 8), vector = threadIdx.x % (D / 8);
  start += first * x.row + 8 * vector;
  if (x.aligned && count >= Rows) {
#pragma unroll
    for (int i = 0; i < Rows; i += STRIDE, start += STRIDE * x.row) {
      load_vector(place<Rows>(tile, first + i, vector), start, dim - 8 * vector, true);
    }
  } else {
#pragma unroll 1
    for (int row = first; row < Rows; row += STRIDE, start += STRIDE * x.row) {
      load_vector(place<Rows>(tile, row, vector), start, row < count ? dim - 8 * vector : 0, x.aligned);
    }
  }
}

// scores = Q Kᵀ, for M times 16 queries from `row` on.
template <class T, int D, int Queries, int M, int N>
__device__ void multiply_keys(float (&scores)[M][N], uint32_t q_tile, int row, uint32_t k_tile) {
  int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < M * N; ++i) scores[i / N][i % N] = 0;
#pragma unroll
  for (int d = 0; d < D / 16; ++d) {
    uint32_t q[M][4], k[4];
#pragma unroll
    for (int m = 0; m < M; ++m)
      ldmatrix(q[m], place<Queries>(q_tile, row + 16 * m + lane % 16, 2 * d + lane / 16));
#pragma unroll
    for (int n = 0; n < N / 8; ++n) {
      ldmatrix(k, place<2 * N>(k_tile, 16 * n + lane / 16 * 8 + lane % 8, 2 * d + lane / 8 % 2));
#pragma unroll
      for (int m = 0; m < M; ++m) {
        mma<T>(scores[m] + 8 * n, q[m], k[0], k[1]);
        mma<T>(scores[m] + 8 * n + 4, q[m], k[2], k[3]);
      }
    }
  }
}

// out += weights V
template <class T, int D, int M, int N>
__device__ void multiply_values(float (&out)[M][D / 2], const uint32_t (&weights)[M][N], uint32_t v_tile) {
  int lane = threadIdx.x % 32;
#pragma unroll
  for (int n = 0; n < N / 4; ++n) {
#pragma unroll
    for (int d = 0; d < D / 16; ++d) {
      uint32_t v[4];
      ldmatrix<true>(v, place<4 * N>(v_tile, 16 * n + lane % 16, 2 * d + lane / 16));
#pragma unroll
      for (int m = 0; m < M; ++m) {
        mma<T>(out[m] + 8 * d, weights[m] + 4 * n, v[0], v[1]);
        mma<T>(out[m] + 8 * d + 4, weights[m] + 4 * n, v[2], v[3]);
      }
    }
  }
}

// Four warps, each with M times 16 queries. V loads during Q Kᵀ, and the next K during the rest.
template <class T, int D, int M>
__global__ void __launch_bounds__(128) portable_kernel(const Problem p, const Pieces mask) {
  constexpr int QUERIES = 64 * M, KEYS = 64, SECTION = 8;
  extern __shared__ __align__(1024) uint8_t memory[];
  const uint32_t q_tile = shared_address(memory), k_tile = q_tile + QUERIES * D * 2;
  const uint32_t v_tile = k_tile + KEYS * D * 2;
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 * M;

  // A few heads at a time, so that their K and V stay in L2, and their longest causal tiles first.
  const int tiles = ceil_div(p.queries, QUERIES), first_head = blockIdx.x / (SECTION * tiles) * SECTION;
  const int index = blockIdx.x - first_head * tiles, size = min(SECTION, p.batch * p.heads - first_head);
  const int batch = (first_head + index % size) / p.heads, head = (first_head + index % size) % p.heads;
  const int query = (tiles - 1 - index / size) * QUERIES;
  int begin = 0, end = ceil_div(p.key_end(query + QUERIES - 1), KEYS);
  if (mask.data) mask.trim<QUERIES>(batch, head, query, begin, end);

  const uint16_t *q = p.q.at(batch, head, query), *k = p.k.at(batch, head / p.sharing, 0);
  const uint16_t* v = p.v.at(batch, head / p.sharing, 0);
  auto load_block = [&](uint32_t tile, const Heads& x, const uint16_t* start, int block) {
    load_tile<KEYS, D, 128>(tile, x, start + block * KEYS * x.row, p.keys - block * KEYS, p.dim);
  };
  auto wait_for_loads = [] {
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
  };
  load_tile<QUERIES, D, 128>(q_tile, p.q, q, p.queries - query, p.dim);
  load_block(k_tile, p.k, k, begin);

  float out[M][D / 2] = {};
  Softmax softmax[M];
  for (int block = begin; block < end; ++block) {
    float scores[M][KEYS / 2];
    uint32_t weights[M][KEYS / 4];
    wait_for_loads();
    load_block(v_tile, p.v, v, block);
    multiply_keys<T, D, QUERIES>(scores, q_tile, row, k_tile);
    wait_for_loads();
    if (block + 1 < end) load_block(k_tile, p.k, k, block + 1);
#pragma unroll
    for (int m = 0; m < M; ++m) {
      int first = query + row + 16 * m, key = block * KEYS;
      float unit = p.scale;
      if (mask.data || unit <= 0) {
        const Piece* piece = mask.data ? mask.at(batch, head, first) + block : nullptr;
        add_piece<T>(scores[m], unit, piece, piece ? piece->state : OPEN);
        unit = 1;
      }
      if (key + KEYS > p.key_end(first)) {
        hide_from(scores[m], p.key_end(first + lane / 4) - key, p.key_end(first + lane / 4 + 8) - key);
      }
      softmax[m].raise_peak(scores[m], unit);
    }
#pragma unroll
    for (int m = 0; m < M; ++m) {
      softmax[m].rescale(out[m]);
      softmax[m].template weigh<T>(scores[m], weights[m]);
    }
    multiply_values<T, D>(out, weights, v_tile);
  }

  // The result goes through the warp's own rows of the Q tile, to be stored in whole vectors.
  auto staged = [&](int i, int column) {
    return memory + place<QUERIES>(0, row + i, column / 8) + column % 8 * 2;
  };
#pragma unroll
  for (int m = 0; m < M; ++m) {
    float inverse[2] = {inverse_or_zero(softmax[m].row_total(0)), inverse_or_zero(softmax[m].row_total(1))};
#pragma unroll
    for (int i = 0; i < D / 2; i += 2) {
      auto* to = staged(16 * m + 8 * half_of(i) + lane / 4, column_of(i)) + lane % 4 * 4;
      float by = inverse[half_of(i)];
      *reinterpret_cast<uint32_t*>(to) = pack<T>(out[m][i] * by, out[m][i + 1] * by);
    }
  }
  __syncwarp();
  const int width = p.out.aligned && p.dim % 8 == 0 ? 8 : 1, count = min(16 * M, p.queries - query - row);
#pragma unroll 1
  for (int i = lane * width; i < count * D; i += 32 * width) {
    if (i % D >= p.dim) continue;
    uint16_t* to = p.out.at(batch, head, query + row + i / D) + i % D * p.out.column;
    if (width == 8) *reinterpret_cast<uint4*>(to) = *reinterpret_cast<uint4*>(staged(i / D, i % D));
    else *to = *reinterpret_cast<uint16_t*>(staged(i / D, i % D));
  }
}

template <class T, int D>
void launch_portable(const Problem& p, const Pieces& mask) {
  constexpr int M = D <= 128 ? 2 : 1;
  dim3 grid(p.batch * p.heads * ceil_div(p.queries, 64 * M));
  launch(portable_kernel<T, D, M>, {grid, 128, (64 * M + 128) * D * 2}, p, mask);
}


// One column of a row's output before it is normalised, with the row's softmax over the same keys.
struct Partial {
  float value = 0, peak = LOWEST, total = 0;

  __device__ void merge(const Partial& other) {
    float higher = fmaxf(peak, other.peak);
    float mine = fast_exp2((peak - higher) * LOG2E), theirs = fast_exp2((other.peak - higher) * LOG2E);
    *this = {value * mine + other.value * theirs, higher, total * mine + other.total * theirs};
  }
  template <class T>
  __device__ uint16_t result() const {
    return pack<T>(value * inverse_or_zero(total), 0);
  }
};

template <int D>
struct DecodeShared {
  static constexpr int WARPS = D <= 128 ? 4 : 2, KEYS = D == 64 ? 32 : 16, STAGES = 2;

  uint16_t q[16 * D];
  union {
    uint16_t blocks[STAGES][2][KEYS * D];  // of K and of V
    float rows[16][D + 8];                 // at the end: the sums, the peak and the total
  } warps[WARPS];
};

// With several splits it writes `partials`, of [batch, heads, queries, splits, dim + 2], and else `p.out`.
template <class T, int D>
__global__ void __launch_bounds__(32 * DecodeShared<D>::WARPS)
    decode_kernel(const Problem p, const Mask mask, float* partials, int splits) {
  using S = DecodeShared<D>;
  constexpr int KEYS = S::KEYS, STRIDE = S::WARPS * KEYS, THREADS = 32 * S::WARPS;
  extern __shared__ __align__(1024) uint8_t memory[];
  S& shared = *reinterpret_cast<S*>(memory);
  let_next_kernel_start();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const uint32_t rows = p.sharing * p.queries, tiles = ceil_div(rows, 16), key_heads = p.heads / p.sharing;
  const uint32_t split = blockIdx.x / tiles % splits, group = blockIdx.x / tiles / splits;
  const int first_row = blockIdx.x % tiles * 16, count = min(16, rows - first_row);
  const int batch = group / key_heads, key_head = group % key_heads;
  auto head_of = [&](uint32_t i) { return key_head * p.sharing + (first_row + i) / p.queries; };
  auto query_of = [&](uint32_t i) { return (first_row + i) % p.queries; };

  // The splits take turns at runs of STRIDE keys.
  const int begin = split * STRIDE + warp * KEYS, hop = splits * STRIDE, end = p.key_end(p.queries - 1);
  auto load_block = [&](int stage, int key) {
#pragma unroll 1
    for (int values = 0; values < 2 && key < end; ++values) {
      const Heads x = values ? p.v : p.k;
      uint32_t tile = shared_address(shared.warps[warp].blocks[stage][values]);
      load_tile<KEYS, D, 32>(tile, x, x.at(batch, key_head, key), end - key, p.dim);
    }
    cp_async_commit();
  };
  const int q_row = threadIdx.x / (THREADS / 16);
  const uint16_t* q = p.q.at(batch, head_of(q_row), query_of(q_row));
#pragma unroll 1
  for (int vector = threadIdx.x % (THREADS / 16); vector < D / 8; vector += THREADS / 16) {
    uint32_t to = place<16>(shared_address(shared.q), q_row, vector);
    load_vector(to, q + 8 * vector, q_row < count ? p.dim - 8 * vector : 0, p.q.aligned);
  }
  cp_async_commit();
#pragma unroll 1
  for (int stage = 0; stage < S::STAGES; ++stage) load_block(stage, begin + stage * hop);

  int ends[2];
  const uint8_t* mask_rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int row = min(lane / 4 + 8 * half, count - 1);
    ends[half] = p.key_end(query_of(row));
    mask_rows[half] = mask.at(batch, head_of(row), query_of(row));
  }
  uint16_t addends[KEYS / 2] = {};
  auto load_addends = [&](int key) {
#pragma unroll
    for (int i = 0; i < KEYS / 2 && mask.data; ++i) {
      int column = min(key + lane % 4 * 2 + column_of(i), end - 1);
      addends[i] = mask.addend(mask_rows[half_of(i)], column, MINUS_INF<T>);
    }
  };

  float out[1][D / 2] = {};
  Softmax softmax;
  load_addends(begin);
  cp_async_wait<S::STAGES>();
  __syncthreads();
  for (int key = begin, stage = 0; key < end; key += hop, stage = (stage + 1) % S::STAGES) {
    float scores[1][KEYS / 2];
    uint32_t weights[1][KEYS / 4];
    auto& blocks = shared.warps[warp].blocks[stage];
    cp_async_wait<S::STAGES - 1>();
    __syncwarp();
    multiply_keys<T, D, 16>(scores, shared_address(shared.q), 0, shared_address(blocks[0]));
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) scores[0][i] = fmaf(scores[0][i], p.scale, unpack<T>(addends[i]));
    hide_from(scores[0], ends[0] - key, ends[1] - key);
    softmax.raise_peak(scores[0], 1);
    softmax.rescale(out[0]);
    softmax.weigh<T>(scores[0], weights[0]);
    multiply_values<T, D>(out, weights, shared_address(blocks[1]));
    __syncwarp();
    load_block(stage, key + S::STAGES * hop);
    if (key + hop < end) load_addends(key + hop);
  }

  auto& mine = shared.warps[warp].rows;
#pragma unroll
  for (int i = 0; i < D / 2; ++i) mine[lane / 4 + 8 * half_of(i)][lane % 4 * 2 + column_of(i)] = out[0][i];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float total = softmax.row_total(half), *row = mine[lane / 4 + 8 * half];
    if (lane % 4 == 0) row[D] = softmax.peak[half], row[D + 1] = total;
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < count * D; i += THREADS) {
    int row = i / D, column = i % D;
    if (column >= p.dim) continue;
    Partial sum;
#pragma unroll
    for (auto& other : shared.warps)
      sum.merge({other.rows[row][column], other.rows[row][D], other.rows[row][D + 1]});
    if (partials) {
      float* to = partials + ((int64_t(group) * rows + first_row + row) * splits + split) * (p.dim + 2);
      to[column] = sum.value;
      if (column == 0) to[p.dim] = sum.peak, to[p.dim + 1] = sum.total;
    } else {
      p.out.at(batch, head_of(row), query_of(row))[column * p.out.column] = sum.result<T>();
    }
  }
}

// A block merges 32 columns of one row. Its warps share the splits out.
constexpr int MERGE_WARPS = 8;

__global__ void __launch_bounds__(32 * MERGE_WARPS)
    merge_kernel(Heads out, const float* partials, int heads, int queries, int splits, int dim, bool bf16) {
  __shared__ float sums[MERGE_WARPS][32][3];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, column = blockIdx.y * 32 + lane;
  const uint32_t row = blockIdx.x, head = row / queries;
  uint16_t* to = out.at(head / heads, head % heads, row % queries) + column * out.column;
  wait_for_previous_kernel();
  Partial sum;
#pragma unroll 4
  for (int split = warp; split < splits; split += MERGE_WARPS) {
    const float* from = partials + (int64_t(row) * splits + split) * (dim + 2);
    sum.merge({from[min(column, dim - 1)], from[dim], from[dim + 1]});
  }
  sums[warp][lane][0] = sum.value, sums[warp][lane][1] = sum.peak, sums[warp][lane][2] = sum.total;
  __syncthreads();
  if (warp > 0 || column >= dim) return;
#pragma unroll
  for (int i = 1; i < MERGE_WARPS; ++i) sum.merge({sums[i][lane][0], sums[i][lane][1], sums[i][lane][2]});
  *to = bf16 ? sum.result<__nv_bfloat16>() : sum.result<__half>();
}

template <class T, int D>
void launch_decode(const Problem& p, const Mask& mask, float* partials, int splits) {
  using S = DecodeShared<D>;
  dim3 grid(p.batch * (p.heads / p.sharing) * ceil_div(p.sharing * p.queries, 16) * splits);
  launch(decode_kernel<T, D>, {grid, 32 * S::WARPS, sizeof(S)}, p, mask, partials, splits);
}

// Attention on sm_90, after FlashAttention-3. One block stays on each SM. Its first warpgroup loads by TMA,
// and each of the others owns 64 queries of a tile.
//
// In a step, a warpgroup starts Q Kᵀ for one block of keys and P V for the block before, which may be of the
// tile before. It then does the softmax, while the tensor cores serve the next warpgroup.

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


static Problem problem(Tensor q, Tensor k, Tensor v, bool causal, float scale) {
  int heads = q.size(1);
  return {Heads(), Heads(q), Heads(k), Heads(v), int(q.size(0)), heads, heads / int(k.size(1)),
          int(q.size(2)), int(k.size(2)), int(q.size(3)), scale, causal};
}

// Calls `body.operator()<T, D>()`, where D is the head's size after padding.
static void with_head_type(Tensor q, auto body) {
  with_16_bit_type(q, [&]<class T>() {
    if (q.size(3) <= 64) body.template operator()<T, 64>();
    else if (q.size(3) <= 128) body.template operator()<T, 128>();
    else body.template operator()<T, 256>();
  });
}

void cut_mask(Tensor pieces, Tensor mask) {
  uint16_t minus_inf = pieces.tensor->dtype.code == kDLBfloat ? MINUS_INF<__nv_bfloat16> : MINUS_INF<__half>;
  dim3 grid(ceil_div(pieces.numel() / pieces.size(4), 4));
  launch(cut_mask_kernel, {grid, 128}, Pieces(pieces), Mask(mask), int(mask.size(2)), int(mask.size(3)),
         minus_inf);
}

void attend(Tensor out, Tensor q, Tensor k, Tensor v, Tensor pieces, bool causal, float scale) {
  Problem p = problem(q, k, v, causal, scale);
  p.out = Heads(out);
  with_head_type(q, [&]<class T, int D>() {
#if HOPPER && !PORTABLE
    if constexpr (D <= 128) {
      if (suits_hopper(p)) return launch_hopper<T, D>(p, Pieces(pieces));
    }
    launch_portable<T, 256>(p, Pieces(pieces));  // the one size for these rare calls keeps the build short
#else
    launch_portable<T, D>(p, Pieces(pieces));
#endif
  });
}

// `out` is the result, or with five dimensions the splits' partial results.
void decode(Tensor out, Tensor q, Tensor k, Tensor v, Tensor mask, bool causal, float scale) {
  Problem p = problem(q, k, v, causal, scale);
  bool split = out.tensor->ndim == 5;
  if (!split) p.out = Heads(out);
  with_head_type(q, [&]<class T, int D>() {
    launch_decode<T, D>(p, Mask(mask), split ? out.data<float>() : nullptr, split ? out.size(3) : 1);
  });
}

void merge(Tensor out, Tensor partials) {
  int dim = out.size(3);
  Launch shape{dim3(out.numel() / dim, ceil_div(dim, 32)), 32 * MERGE_WARPS, 0, 1, ON_HOPPER};
  launch(merge_kernel, shape, Heads(out), partials.data<const float>(), int(out.size(1)), int(out.size(2)),
         int(partials.size(3)), dim, out.tensor->dtype.code == kDLBfloat);
}

EXPORT(cut_mask)
EXPORT(attend)
EXPORT(decode)
EXPORT(merge)
