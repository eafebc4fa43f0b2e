// For each row of logits: logsumexp(row) - row[target], and in the row's place softmax(row) - onehot(target).
// The product has just left the rows in the cache, and a row's later passes read the nearest one.

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <stdexcept>

namespace {

using std::bit_cast;
using tvm::ffi::TensorView;

constexpr int64_t IGNORED = -100;
constexpr int64_t LANES = 64;     // maxima kept in registers
constexpr int64_t BLOCK = 1024;   // terms summed in fp32
constexpr int64_t GRAIN = 16384;  // up to this many logits, one thread does the work

// exp(x) for x <= 0, as 2^n * exp(r) with n = round(x / ln 2) and a minimax polynomial in r: within 3 ulps.
// Below -64 it gives 0, since subnormal gradients would slow the products that follow.
inline float exponential(float x) {
  constexpr float round = 0x1.8p23f + 127;  // adding this leaves n + 127 in the low bits
  float shifted = x * 1.44269504f + round;
  float n = shifted - round;
  float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact in the product
  float p = 0.499988942f + r * (0.16667575f + r * (0.0419154535f + r * 0.00829766218f));
  p = 1 + r * (0.999999692f + r * p);
  return x < -64 ? 0 : p * bit_cast<float>(bit_cast<uint32_t>(shifted) << 23);
}

// It skips NaN, which comes back in the sum.
inline float maximum(const float* z, int64_t classes) {
  float peaks[LANES], peak = -INFINITY;
  std::fill_n(peaks, LANES, peak);
  int64_t start = 0;
  for (; start + LANES <= classes; start += LANES) {
#pragma omp simd
    for (int i = 0; i < LANES; ++i) peaks[i] = z[start + i] > peaks[i] ? z[start + i] : peaks[i];
  }
  for (; start < classes; ++start) peak = std::max(peak, z[start]);
  for (float lane : peaks) peak = std::max(peak, lane);
  return peak;
}

template <bool gradient>
float row_loss(float* z, int64_t classes, int64_t target) {
  bool counted = target != IGNORED;
  if (!counted && !gradient) return 0;
  float peak = maximum(z, classes), chosen = counted ? z[target] : 0;
  double total = 0;
  for (int64_t start = 0; start < classes; start += BLOCK) {
    int64_t end = std::min(start + BLOCK, classes);
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = start; i < end; ++i) {
      float e = exponential(z[i] - peak);
      if constexpr (gradient) z[i] = e;
      sum += e;
    }
    total += sum;
  }
  if constexpr (gradient) {
    // As in PyTorch, an ignored row's gradient is NaN where its softmax is, else 0.
    float scale = counted / total, own = counted ? z[target] / total - 1 : 0;
#pragma omp simd
    for (int64_t i = 0; i < classes; ++i) z[i] *= scale;
    if (counted) z[target] = own;
  }
  return counted ? (double{peak} - chosen) + std::log(total) : 0;
}

// Both tensors are contiguous. A row of `chunk` holds its logits, and then room for its loss.
void losses(TensorView chunk, TensorView targets, int64_t classes, bool gradient) {
  int64_t rows = chunk.size(0), pitch = chunk.size(1);
  float* data = static_cast<float*>(chunk.data_ptr());
  const int64_t* labels = static_cast<const int64_t*>(targets.data_ptr());
  auto is_outside = [&](int64_t target) { return target != IGNORED && (target < 0 || target >= classes); };
  if (std::any_of(labels, labels + rows, is_outside)) throw std::out_of_range("a target is out of bounds");
  auto kernel = gradient ? row_loss<true> : row_loss<false>;
#pragma omp parallel for if (rows * classes > GRAIN)
  for (int64_t row = 0; row < rows; ++row) {
    float* z = data + row * pitch;
    z[classes] = kernel(z, classes, labels[row]);
  }
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(losses, losses);
