// What every attention kernel shares: the problem, and the running softmax of a warp's 16 rows.
// Scores and outputs are held as mma holds them: x[i] is in row lane / 4 + 8 * half_of(i), and in column
// 2 * (lane % 4) + column_of(i).
#pragma once

#include "ampere.cuh"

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
