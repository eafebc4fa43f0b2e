// gate = activation(gate + gate_bias) * (up + up_bias), in place, in fp32 and rounded once.
// One pass over the hidden tensor, where eager PyTorch makes one for each operator.

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <array>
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

enum Activation { SILU, GELU, GELU_TANH, RELU, RELU2 };

template <Activation kind>
inline float activate(float x) {
  if constexpr (kind == SILU) {
    return x / (1 + exponential(-x));
  } else if constexpr (kind == GELU) {
    return x * normal_cdf(x);
  } else if constexpr (kind == GELU_TANH) {
    // (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), with u = sqrt(2/π) * (x + 0.044715 x³).
    return x / (1 + exponential(x * (-1.59576912f - 0.0713548163f * x * x)));
  } else {
    float positive = x < 0 ? 0 : x;  // keeps NaN
    return kind == RELU2 ? positive * positive : positive;
  }
}

template <Activation kind, class T>
[[gnu::flatten]] void activate_row(T* gate, const T* up, const float* gate_bias, const float* up_bias,
                                   int64_t width) {
  if (up) {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      gate[i] = activate<kind>(gate[i] + gate_bias[i]) * (up[i] + up_bias[i]);
    }
  } else {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) gate[i] = activate<kind>(gate[i] + gate_bias[i]);
  }
}

// gate and up are [rows, width]. Every tensor is contiguous.
void bias_activation(TensorView gate, Optional<TensorView> up, Optional<TensorView> b_gate,
                     Optional<TensorView> b_up, int64_t activation, int64_t grain) {
  int64_t rows = gate.size(0), width = gate.size(1);
  std::vector<float> gate_bias = widen(b_gate, width), up_bias = widen(b_up, width);
  with_data(gate, [&]<class T>(T* g) {
    const T* u = up.has_value() ? static_cast<const T*>(up.value().data_ptr()) : nullptr;
    constexpr std::array kernels = {activate_row<SILU, T>, activate_row<GELU, T>, activate_row<GELU_TANH, T>,
                                    activate_row<RELU, T>, activate_row<RELU2, T>};
    auto kernel = kernels.at(activation);
#pragma omp parallel for if (rows * width > grain)
    for (int64_t row = 0; row < rows; ++row) {
      kernel(g + row * width, u ? u + row * width : nullptr, gate_bias.data(), up_bias.data(), width);
    }
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(bias_activation, bias_activation);
