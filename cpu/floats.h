// fp32 arithmetic that a compiler can vectorise: the 16-bit formats, and the functions of activations.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

using std::bit_cast;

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

// Φ(x). The tail Φ(-|x|) is exp(-x²/2) times a minimax polynomial in t, good to 2e-7 relative.
inline float normal_cdf(float x) {
  float t = 1 / (1 + 0.3125f * std::fabs(x));
  float p = horner(t, 0.124665297f, 0.124860577f, 0.109924424f, 0.104616027f, -0.00311572304f, 0.138904615f,
                   -0.134998563f, 0.0351434464f);
  float tail = exponential(-0.5f * x * x) * t * p;
  return x < 0 ? tail : 1 - tail;
}
