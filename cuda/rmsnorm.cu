// y = x / sqrt(mean(x²) + eps) * (offset + weight)

#include "norm.cuh"

namespace {

struct Squares {
  static constexpr bool CENTRED = false;
  static constexpr float mean = 0;
  float squares = 0;

  __device__ void add(auto& tile) {
    float sum = 0;
    tile.each_element([&](float x) { sum += x * x; });
    squares += sum;
  }

  __device__ Squares across(int lanes) const { return {sum_across_lanes(squares, lanes)}; }
};

// The weight has x's dtype, or fp32.
void rmsnorm(Tensor out, Tensor x, Tensor residual, Tensor weight, float eps, float offset, bool keep_sum) {
  with_type(x, [&]<class T>() {
    auto run = weight.tensor->dtype.bits == 32 ? launch_norm<Squares, T, float> : launch_norm<Squares, T, T>;
    run(out, x, residual, weight, {}, eps, offset, keep_sum);
  });
}

}  // namespace

EXPORT(rmsnorm)
