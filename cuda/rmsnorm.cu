// y = x / sqrt(mean(x²) + eps) * (offset + weight), in fp32 and rounded once.
// A block takes a row, in 16-byte vectors. The row comes from memory once; its second pass reads the cache.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/cuda/device_guard.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <cstdint>

namespace {

using tvm::ffi::TensorView;

constexpr int kUnroll = PER_THREAD;  // nvcc does not expand macros in a pragma

template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T values[N];
};

__device__ float warp_sum(float value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

__device__ float block_sum(float value) {
  __shared__ float warps[32];
  int lane = threadIdx.x % 32;
  value = warp_sum(value);
  if (lane == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / 32 ? warps[lane] : 0.0f);
}

template <class T, class W, int N>
__global__ void __launch_bounds__(MAX_THREADS)
    rmsnorm_kernel(Vector<T, N>* __restrict__ out, const Vector<T, N>* __restrict__ x,
                   const Vector<W, N>* __restrict__ weight, int vectors, float eps, float offset) {
  x += int64_t{blockIdx.x} * vectors;
  out += int64_t{blockIdx.x} * vectors;
  float squares = 0;
#pragma unroll kUnroll
  for (int i = threadIdx.x; i < vectors; i += blockDim.x) {
    Vector<T, N> v = x[i];
    for (int j = 0; j < N; ++j) squares += float(v.values[j]) * float(v.values[j]);
  }
  float inverse = rsqrtf(block_sum(squares) / (vectors * N) + eps);
#pragma unroll kUnroll
  for (int i = threadIdx.x; i < vectors; i += blockDim.x) {
    Vector<T, N> v = x[i];
    Vector<W, N> w = weight[i];
    for (int j = 0; j < N; ++j) v.values[j] = T(float(v.values[j]) * inverse * (offset + float(w.values[j])));
    out[i] = v;
  }
}

template <int N, class T, class W>
void launch(T* out, const T* x, const W* weight, int rows, int width, float eps, float offset,
            cudaStream_t stream) {
  if constexpr (N > 1) {
    auto aligned = [](auto* data) { return reinterpret_cast<uintptr_t>(data) % (N * sizeof(*data)) == 0; };
    if (width % N || !aligned(out) || !aligned(x) || !aligned(weight)) {
      return launch<1>(out, x, weight, rows, width, eps, offset, stream);
    }
  }
  int vectors = width / N;
  int threads = std::min((vectors + 32 * PER_THREAD - 1) / (32 * PER_THREAD) * 32, MAX_THREADS);
  rmsnorm_kernel<<<rows, threads, 0, stream>>>(
      reinterpret_cast<Vector<T, N>*>(out), reinterpret_cast<const Vector<T, N>*>(x),
      reinterpret_cast<const Vector<W, N>*>(weight), vectors, eps, offset);
  TVM_FFI_CHECK_CUDA_ERROR(cudaGetLastError());
}

// Calls `body` with the tensor's data as a typed pointer.
void with_data(TensorView tensor, auto body) {
  if (tensor.dtype().bits == 32) return body(static_cast<float*>(tensor.data_ptr()));
  if (tensor.dtype().code == kDLBfloat) return body(static_cast<__nv_bfloat16*>(tensor.data_ptr()));
  body(static_cast<__half*>(tensor.data_ptr()));
}

// Every tensor is contiguous, and none is empty.
void rmsnorm(TensorView out, TensorView x, TensorView weight, double eps, double offset) {
  int device = x.device().device_id, width = weight.numel(), rows = x.numel() / width;
  tvm::ffi::CUDADeviceGuard guard(device);
  auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device));
  with_data(out, [&]<class T>(T* y) {
    with_data(weight, [&](auto* w) {
      launch<16 / sizeof(T)>(y, static_cast<const T*>(x.data_ptr()), w, rows, width, eps, offset, stream);
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(rmsnorm, rmsnorm);
