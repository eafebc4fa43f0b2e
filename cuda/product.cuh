// What the matrix kernels compute: activation(a b[0] + bias[0]), times (a b[1] + bias[1]) if it is gated.
#pragma once

#include "device.cuh"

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
