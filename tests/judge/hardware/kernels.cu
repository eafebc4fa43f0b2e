// Kernels with known faults. On an H100, `nvcc -O3 -arch=sm_90a -Xptxas=-v` gave ptxas.txt, and
// running the program under ncu with `counters.OPTIONS` gave ncu.csv.
#include <cuda_runtime.h>

extern "C" cudaError_t cudaProfilerStart();

template <int STRIDE>
__global__ void copy(float* out, const float* x) {
  size_t at = (size_t{blockIdx.x} * blockDim.x + threadIdx.x) * STRIDE;
  out[at] = x[at];
}

__global__ void conflicted(float* out) {
  __shared__ volatile float tile[32][32];
  float sum = 0;
  tile[threadIdx.x % 32][threadIdx.x / 32] = threadIdx.x;
  __syncthreads();
  for (int i = 0; i < 32; ++i) sum += tile[threadIdx.x % 32][i];
  out[blockIdx.x * blockDim.x + threadIdx.x] = sum;
}

__global__ void __launch_bounds__(1024, 2) spilling(volatile float* x) {
  float held[64];
  for (int i = 0; i < 64; ++i) held[i] = x[i * 1024 + threadIdx.x];
  for (int i = 0; i < 64; ++i) x[i * 1024 + threadIdx.x] = held[63 - i];
}

int main() {
  float *x, *out;
  cudaMalloc(&x, 1 << 28);
  cudaMalloc(&out, 1 << 28);
  cudaProfilerStart();
  copy<1><<<1 << 18, 256>>>(out, x);
  copy<8><<<1 << 15, 256>>>(out, x);
  conflicted<<<2048, 1024>>>(out);
  spilling<<<1, 1024>>>(x);
  return cudaDeviceSynchronize();
}
