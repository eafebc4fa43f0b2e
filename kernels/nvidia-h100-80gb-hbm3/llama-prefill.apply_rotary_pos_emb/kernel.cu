// Rotates pairs (a, b) of the last dimension: a' = a cos - b sin, b' = b cos + a sin, in fp32 and rounded
// once. x is read once where it lies, whatever its strides. A thread takes two vectors from each of up to
// HEADS rows that share their angles, so one read of the tables serves them all.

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

// Runs of elements that move as one access. They stay packed in registers, and are read as fp32.


template <class T>
constexpr int PER_VECTOR = 16 / sizeof(T);

template <class T, int N>
struct Vector {
  static constexpr int BYTES = sizeof(T) * N;
  alignas(BYTES < 4 ? 4 : BYTES > 16 ? 16 : BYTES) uint32_t words[ceil_div(BYTES, 4)];

  __device__ float operator[](int i) const {
    if constexpr (sizeof(T) == 4) return __uint_as_float(words[i]);
    else return unpack<T>(words[i / 2], i % 2);
  }

  // Rounds element(0) to element(N - 1).
  static __device__ Vector of(auto element) {
    Vector v;
#pragma unroll
    for (int i = 0; i < ceil_div(BYTES, 4); ++i) {
      if constexpr (sizeof(T) == 4) v.words[i] = __float_as_uint(element(i));
      else v.words[i] = pack<T>(element(2 * i), N > 1 ? element(2 * i + 1) : 0.0f);
    }
    return v;
  }

  static __device__ Vector load(const T* from) {
    if constexpr (BYTES == 2) return {*reinterpret_cast<const uint16_t*>(from)};
    else return *reinterpret_cast<const Vector*>(from);
  }

  // Whole vectors pass by L1, which is left to weights and tables.
  static __device__ Vector stream(const T* from, uint64_t policy) {
    if constexpr (BYTES == 16) {
      Vector v;
      asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])
                   : "l"(from), "l"(policy));
      return v;
    } else {
      return load(from);
    }
  }

  __device__ void store(T* to) const {
    if constexpr (BYTES == 2) *reinterpret_cast<uint16_t*>(to) = words[0];
    else *reinterpret_cast<Vector*>(to) = *this;
  }
};


namespace {

struct Strides {
  int64_t out, x, cos, sin;
};

// One of the three dimensions before the last. Along the one that shares angles, a step is HEADS rows.
struct Axis {
  unsigned size, steps;
  bool shares;
  Strides strides;
};

struct Layout {
  Axis axes[3];  // the fastest in memory first
  Strides element, head;
  int dim, rotated;
  unsigned columns, lanes;  // the pairs of vectors in a row, and the threads that take them
  bool interleaved, full_tables;
};

template <class T, class Table, int N>
__global__ void __launch_bounds__(THREADS)
    rotary_kernel(T* out, const T* x, const Table* cos, const Table* sin,
                  const __grid_constant__ Layout layout) {
  unsigned rows = THREADS / layout.lanes, row = threadIdx.x / layout.lanes;
  unsigned column = threadIdx.x - row * layout.lanes;
  if (row >= rows) return;
  row += blockIdx.x * rows;
  int heads = 1;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const Axis& axis = layout.axes[i];
    unsigned at = row;
    if (i < 2) at %= axis.steps, row /= axis.steps;
    else if (at >= axis.steps) return;
    if (axis.shares) at *= HEADS, heads = axis.size - at;
    out += at * axis.strides.out, x += at * axis.strides.x;
    cos += at * axis.strides.cos, sin += at * axis.strides.sin;
  }
  Strides element = N > 1 ? Strides{1, 1, 1, 1} : layout.element;
  int pairs = layout.rotated / 2;
  wait_for_previous_kernel();

#pragma unroll 1
  for (; column < layout.columns; column += layout.lanes) {
    // The two vectors lie half the rotated width apart, and if interleaved each holds whole pairs. The
    // columns after those copy the rest of the row.
    int first = column * N, second = first + pairs;
    bool rotates = first < pairs;
    if (!rotates) first += pairs, second = min(first + int(layout.columns) * N - pairs, layout.dim - N);
    else if (N == 1 && layout.interleaved) first *= 2, second = first + 1;

    Vector<T, N> a[HEADS], b[HEADS];
#pragma unroll
    for (int h = 0; h < HEADS; ++h) {
      a[h] = b[h] = {};
      if (h >= heads) continue;
      a[h] = Vector<T, N>::stream(x + h * layout.head.x + first * element.x, l2_policy());
      b[h] = Vector<T, N>::stream(x + h * layout.head.x + second * element.x, l2_policy());
    }

    if (rotates) {
      using Angles = Vector<Table, N>;
      auto rotate = [&](auto of_a, auto of_b) {
#pragma unroll
        for (int h = 0; h < HEADS; ++h) {
          Vector<T, N> u = a[h], v = b[h];
          a[h] = u.of([&](int i) { return of_a(u, v, i); });
          b[h] = u.of([&](int i) { return of_b(v, u, i); });
        }
      };
      if (N > 1 && layout.interleaved && !layout.full_tables) {
        using Half = Vector<Table, ceil_div(N, 2)>;
        auto by = [&](int at) {
          return [c = Half::load(cos + at / 2), s = Half::load(sin + at / 2)](auto own, auto, int i) {
            return own[i] * c[i / 2] + own[(i ^ 1) % N] * (i % 2 ? s[i / 2] : -s[i / 2]);
          };
        };
        rotate(by(first), by(second));
      } else {
        int of_a = layout.full_tables ? first : column * N, of_b = layout.full_tables ? second : of_a;
        Angles cos_a = Angles::load(cos + of_a * element.cos), cos_b = Angles::load(cos + of_b * element.cos);
        Angles sin_a = Angles::load(sin + of_a * element.sin), sin_b = Angles::load(sin + of_b * element.sin);
        if (N > 1 && layout.interleaved) {
          auto by = [](Angles c, Angles s) {
            return [=](auto own, auto, int i) {
              return own[i] * c[i] + own[(i ^ 1) % N] * (i % 2 ? s[i] : -s[i]);
            };
          };
          rotate(by(cos_a, sin_a), by(cos_b, sin_b));
        } else {
          rotate([&](auto own, auto other, int i) { return own[i] * cos_a[i] - other[i] * sin_a[i]; },
                 [&](auto own, auto other, int i) { return own[i] * cos_b[i] + other[i] * sin_b[i]; });
        }
      }
    }

#pragma unroll
    for (int h = 0; h < HEADS; ++h) {
      if (h >= heads) break;
      a[h].store(out + h * layout.head.out + first * element.out);
      b[h].store(out + h * layout.head.out + second * element.out);
    }
  }
}

template <class T, class Table>
void launch_rotary(Tensor out, Tensor x, Tensor cos, Tensor sin, bool interleaved, bool full_tables) {
  auto size = [](Tensor t, int dim) { return -dim > t.tensor->ndim ? 1 : t.size(dim); };
  auto strides = [&](int dim) {
    auto of = [&](Tensor t) { return size(t, dim) == 1 ? 0 : t.stride(dim); };
    return Strides{of(out), of(x), of(cos), of(sin)};
  };
  Layout layout{.element = strides(-1),
                .dim = int(x.size(-1)),
                .rotated = int(cos.size(-1)) * (full_tables ? 1 : 2),
                .interleaved = interleaved,
                .full_tables = full_tables};
  int64_t multiples = layout.dim | layout.rotated / 2;
  Axis *axes = layout.axes, *shared = nullptr;
  for (int i = 0; i < 3; ++i) {
    unsigned length = size(x, -2 - i);
    Strides s = strides(-2 - i);
    axes[i] = {length, length, false, s};
    multiples |= s.out | s.x | s.cos | s.sin;
    for (int j = i; j > 0 && axes[j].strides.out < axes[j - 1].strides.out; --j)
      std::swap(axes[j], axes[j - 1]);
  }
  for (Axis& axis : layout.axes) {
    if (axis.strides.cos == 0 && axis.strides.sin == 0 && (!shared || axis.size > shared->size))
      shared = &axis;
  }
  if (shared) {
    shared->shares = true;
    shared->steps = ceil_div(shared->size, HEADS);
    layout.head = shared->strides;
  }

  constexpr int N = PER_VECTOR<T>;
  Strides e = layout.element;
  bool vectors = multiples % N == 0 && e.out == 1 && e.x == 1 && e.cos == 1 && e.sin == 1 &&
                 is_aligned(out.data()) && is_aligned(x.data()) && is_aligned(cos.data()) &&
                 is_aligned(sin.data());
  layout.columns = ceil_div(layout.dim, vectors ? 2 * N : 2);
  layout.lanes = min(layout.columns, THREADS);
  unsigned blocks = ceil_div(axes[0].steps * axes[1].steps * axes[2].steps, THREADS / layout.lanes);
  launch(vectors ? rotary_kernel<T, Table, N> : rotary_kernel<T, Table, 1>,
         {blocks, THREADS, 0, 1, ON_HOPPER}, out.data<T>(), x.data<T>(), cos.data<Table>(), sin.data<Table>(),
         layout);
}

// Both tables have x's dtype, or both fp32.
void rotary_embedding(Tensor out, Tensor x, Tensor cos, Tensor sin, bool interleaved, bool full_tables) {
  with_type(x, [&]<class T>() {
    auto run = cos.tensor->dtype.bits == 32 ? launch_rotary<T, float> : launch_rotary<T, T>;
    run(out, x, cos, sin, interleaved, full_tables);
  });
}

}  // namespace

EXPORT(rotary_embedding)
