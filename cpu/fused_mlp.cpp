// gate = activation(gate + gate_bias) * (up + up_bias), in place, in fp32 and rounded once.
// One pass over the hidden tensor, where eager PyTorch makes one for each operator.

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

namespace {

using std::bit_cast;
using tvm::ffi::Optional;
using tvm::ffi::TensorView;

// The 16-bit formats convert by integer arithmetic, which vectorises on every target. Both round to
// nearest even.
struct BFloat16 {
  uint16_t bits;
  void operator=(float value) {
    uint32_t u = bit_cast<uint32_t>(value);
    bits = (value != value ? 0x7fc00000 : u + 0x7fff + (u >> 16 & 1)) >> 16;
  }
  operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;
  void operator=(float value) {
    uint32_t u = bit_cast<uint32_t>(std::fabs(value));
    uint32_t normal = std::min((u - (112 << 23) + 0xfff + (u >> 13 & 1)) >> 13, 0x7c00u);
    uint32_t subnormal = bit_cast<uint32_t>(std::fabs(value) + 0.5f) - bit_cast<uint32_t>(0.5f);
    uint32_t magnitude = u > 0x7f800000 ? 0x7e00 : u < (113 << 23) ? subnormal : normal;
    bits = magnitude | (bit_cast<uint32_t>(value) >> 16 & 0x8000);
  }
  operator float() const {
    int32_t m = bits & 0x7fff;
    int32_t normal = (m << 13) + (m >= 0x7c00 ? 224 << 23 : 112 << 23);
    uint32_t magnitude = m < 0x400 ? bit_cast<int32_t>(m * 0x1p-24f) : normal;
    return bit_cast<float>(magnitude | (uint32_t{bits} >> 15 << 31));
  }
};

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

// c0 + x * (c1 + x * (...))
inline float horner(float x, float c0, auto... rest) {
  if constexpr (sizeof...(rest) == 0) return c0;
  else return c0 + x * horner(x, rest...);
}

// exp(x) = 2^n * exp(r), with n = round(x / ln 2) and a minimax polynomial in r: within 3 ulps.
// Below -87.7 it gives 0, and above 88.4 infinity.
inline float exponential(float x) {
  x = x < -88.0f ? -88.0f : x;
  x = x > 89.0f ? 89.0f : x;
  constexpr float round = 0x1.8p23f + 127;  // adding this leaves n + 127 in the low bits
  float shifted = x * 1.44269504f + round;
  float n = shifted - round;
  float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact in the product
  float p = horner(r, 1.00000007f, 0.999999692f, 0.499988942f, 0.16667575f, 0.0419154535f, 0.00829766218f);
  return p * bit_cast<float>(bit_cast<uint32_t>(shifted) << 23);
}

enum Activation { SILU, GELU, GELU_TANH, RELU, RELU2 };

template <Activation kind>
inline float activate(float x) {
  if constexpr (kind == SILU) {
    return x / (1 + exponential(-x));
  } else if constexpr (kind == GELU) {
    // x * Φ(x). The tail Φ(-|x|) is exp(-x²/2) times a minimax polynomial in t, good to 2e-7 relative.
    float t = 1 / (1 + 0.3125f * std::fabs(x));
    float p = horner(t, 0.124665297f, 0.124860577f, 0.109924424f, 0.104616027f, -0.00311572304f,
                     0.138904615f, -0.134998563f, 0.0351434464f);
    float tail = exponential(-0.5f * x * x) * t * p;
    return x * (x < 0 ? tail : 1 - tail);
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
