// y = (x - mean) / sqrt(variance + eps) * weight + bias, in fp32 and rounded once.
// The variance is taken about the mean, since E[x²] - E[x]² cancels when the mean is large.
// A row comes from memory once; its later passes read the cache.

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "floats.h"

namespace {

using tvm::ffi::Optional;
using tvm::ffi::TensorView;

// Calls `body` with the tensor's data as a typed pointer.
void with_data(TensorView tensor, auto body) {
  if (tensor.dtype().bits == 32) return body(static_cast<float*>(tensor.data_ptr()));
  if (tensor.dtype().code == kDLBfloat) return body(static_cast<BFloat16*>(tensor.data_ptr()));
  body(static_cast<Float16*>(tensor.data_ptr()));
}

// The vector in fp32, or zeros if it is missing.
std::vector<float> widen(Optional<TensorView> vector, int64_t width) {
  std::vector<float> values(width);
  if (vector.has_value()) {
    with_data(vector.value(), [&](auto* data) {
      for (int64_t i = 0; i < width; ++i) values[i] = data[i];
    });
  }
  return values;
}

// Adds N values as a tree, one vector operation a level.
template <int N>
inline float fold(const float* values) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    float halves[N / 2];
#pragma omp simd
    for (int i = 0; i < N / 2; ++i) halves[i] = values[i] + values[i + N / 2];
    return fold<N / 2>(halves);
  }
}

// The sum of term(i). LANES independent partial sums fill the vector units.
inline float sum(int64_t width, auto term) {
  float partial[LANES] = {};
  int64_t start = 0;
  for (; start + LANES <= width; start += LANES) {
#pragma omp simd
    for (int i = 0; i < LANES; ++i) partial[i] += term(start + i);
  }
  float total = fold<LANES>(partial);
  for (; start < width; ++start) total += term(start);
  return total;
}

template <class T>
void normalize(T* y, const T* x, const float* weight, const float* bias, int64_t width, float eps) {
  float mean = sum(width, [&](int64_t i) { return float(x[i]); }) / width;
  float squares = sum(width, [&](int64_t i) { return (x[i] - mean) * (x[i] - mean); });
  float inverse = 1 / std::sqrt(squares / width + eps);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) y[i] = (x[i] - mean) * inverse * weight[i] + bias[i];
}

// Every tensor is contiguous, and none is empty.
void layernorm(TensorView out, TensorView x, TensorView weight, Optional<TensorView> bias, double eps,
               int64_t grain) {
  int64_t width = weight.numel(), rows = x.numel() / width;
  std::vector<float> scale = widen(weight, width), shift = widen(bias, width);
  with_data(out, [&]<class T>(T* y) {
    const T* in = static_cast<const T*>(x.data_ptr());
#pragma omp parallel for if (rows * width > grain)
    for (int64_t row = 0; row < rows; ++row) {
      normalize(y + row * width, in + row * width, scale.data(), shift.data(), width, eps);
    }
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(layernorm, layernorm);
