#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

constexpr int C = 384, VECS = C / 8;  // a row is 48 vectors of 16 bytes
constexpr int ROWS = 256 / PARTS, NT = ROWS * VECS;
constexpr int SLOTS = 14;  // vectors a thread holds in shared memory; any more are read twice
constexpr int SMEM = SLOTS * NT * 16 + (ROWS * C + C + 16) * 4;
static_assert(NT >= C, "needs a thread for each channel");

__device__ __forceinline__ void copy_async(uint4* to, const uint4* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from) : "memory");
}

__device__ __forceinline__ void add_squares(float (&acc)[8], uint4 v) {
  const unsigned u[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float lo = __uint_as_float(u[j] << 16), hi = __uint_as_float(u[j] & 0xffff0000u);
    acc[2 * j] += lo * lo;
    acc[2 * j + 1] += hi * hi;
  }
}

__device__ __forceinline__ uint4 affine(uint4 v, const float (&s)[8], const float (&b)[8]) {
  unsigned u[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float lo = fmaf(__uint_as_float(u[j] << 16), s[2 * j], b[2 * j]);
    const float hi = fmaf(__uint_as_float(u[j] & 0xffff0000u), s[2 * j + 1], b[2 * j + 1]);
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(u[j]) : "f"(hi), "f"(lo));
  }
  return make_uint4(u[0], u[1], u[2], u[3]);
}

// PARTS blocks share a sample. The launch is cooperative, so they may wait for each other.
__global__ void __launch_bounds__(NT, 768 / NT)
grn_kernel(uint4* y, float* partial, int* arrived, const uint4* x, const __nv_bfloat16* weight,
           const __nv_bfloat16* bias, int samples, int pixels) {
  extern __shared__ uint4 tile[];
  float* sums = reinterpret_cast<float*>(tile + SLOTS * NT);
  float* norms = sums + ROWS * C;
  float* warp_sums = norms + C;

  const int t = threadIdx.x, col = t % VECS * 8;
  const int part = blockIdx.x % PARTS, groups = gridDim.x / PARTS;
  const int share = (pixels + PARTS - 1) / PARTS;
  const int count = max(0, min(share, pixels - part * share)) * VECS;
  const int held = min(count, SLOTS * NT);
  const long long stride = (long long)pixels * VECS, first = (long long)part * share * VECS;

  int n = blockIdx.x / PARTS;
  for (int i = t; i < held; i += NT) copy_async(tile + i, x + n * stride + first + i);
  float w[8], b[8];
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    w[j] = __bfloat162float(weight[col + j]);
    b[j] = __bfloat162float(bias[col + j]);
  }

  for (; n < samples; n += groups) {
    const uint4* in = x + n * stride + first;
    const uint4* next = in + groups * stride;
    uint4* out = y + n * stride + first;
    const bool more = n + groups < samples;

    // A thread reads only the slots that it filled, so no barrier is needed.
    asm volatile("cp.async.wait_all;" ::: "memory");
    if (more)  // keep DRAM busy during the reduction
      for (int i = t * 4; i < min(count, PREFETCH * NT); i += NT * 4)
        asm volatile("prefetch.global.L2 [%0];" :: "l"(next + i));

    float acc[8] = {};
#pragma unroll 4
    for (int i = t; i < held; i += NT) add_squares(acc, tile[i]);
    for (int i = SLOTS * NT + t; i < count; i += NT) add_squares(acc, in[i]);
    reinterpret_cast<float4*>(sums)[2 * t] = make_float4(acc[0], acc[1], acc[2], acc[3]);
    reinterpret_cast<float4*>(sums)[2 * t + 1] = make_float4(acc[4], acc[5], acc[6], acc[7]);
    __syncthreads();

    float* mine = partial + (long long)n * PARTS * C;
    if (t < C) {
      float sum = 0.f;
#pragma unroll
      for (int r = 0; r < ROWS; ++r) sum += sums[r * C + t];
      mine[part * C + t] = sum;
    }
    __syncthreads();
    if (t == 0) {
      asm volatile("red.release.gpu.global.add.s32 [%0], 1;" :: "l"(arrived + n) : "memory");
      int seen;
      do {
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(arrived + n) : "memory");
      } while (seen < PARTS);
    }
    __syncthreads();

    if (t < C) {
      float sum = 0.f;
#pragma unroll
      for (int p = 0; p < PARTS; ++p) sum += __ldcg(mine + p * C + t);
      float norm = sqrtf(sum);
      norms[t] = norm;
#pragma unroll
      for (int d = 16; d; d /= 2) norm += __shfl_xor_sync(0xffffffffu, norm, d);
      if (t % 32 == 0) warp_sums[t / 32] = norm;
    }
    __syncthreads();

    float total = 0.f, s[8];
#pragma unroll
    for (int j = 0; j < C / 32; ++j) total += warp_sums[j];
    const float inverse = 1.f / (total / C + 1e-6f);
#pragma unroll
    for (int j = 0; j < 8; ++j) s[j] = fmaf(w[j], norms[col + j] * inverse, 1.f);

    // Write this sample, and refill each slot with the next one.
    for (int i = t; i < held; i += NT) {
      __stcs(out + i, affine(tile[i], s, b));
      if (more) copy_async(tile + i, next + i);
    }
    for (int i = SLOTS * NT + t; i < count; i += NT) __stcs(out + i, affine(in[i], s, b));
  }
}

static void check(cudaError_t status) {
  if (status != cudaSuccess) TVM_FFI_THROW(RuntimeError) << cudaGetErrorString(status);
}

void grn(tvm::ffi::TensorView buffer, tvm::ffi::TensorView x, tvm::ffi::TensorView weight,
         tvm::ffi::TensorView bias) {
  const int device = x.device().device_id;
  auto stream = (cudaStream_t)TVMFFIEnvGetStream(kDLCUDA, device);
  int samples = (int)x.size(0), pixels = (int)(x.size(1) * x.size(2)), sms = 0, resident = 0;
  uint4* y = static_cast<uint4*>(buffer.data_ptr());
  float* partial = reinterpret_cast<float*>(y + x.numel() / 8);
  int* arrived = reinterpret_cast<int*>(partial + (long long)samples * PARTS * C);
  const void *in = x.data_ptr(), *w = weight.data_ptr(), *b = bias.data_ptr();

  check(cudaFuncSetAttribute(grn_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM));
  check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device));
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, grn_kernel, NT, SMEM));
  int groups = sms * resident / PARTS;
  if (groups > samples) groups = samples;

  check(cudaMemsetAsync(arrived, 0, samples * sizeof(int), stream));
  void* args[] = {&y, &partial, &arrived, &in, &w, &b, &samples, &pixels};
  check(cudaLaunchCooperativeKernel((const void*)grn_kernel, dim3(groups * PARTS), dim3(NT), args, SMEM, stream));
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(grn, grn);
