// y = (x - mean) / sqrt(variance + eps) * (offset + weight) + bias

#include "norm.cuh"

namespace {

// E[x²] - E[x]² cancels when the mean is large. So each part sums squares about its own mean, and when parts
// join, each adds count * (its mean - the joint mean)².
struct Moments {
  static constexpr bool CENTRED = true;
  float count = 0, mean = 0, squares = 0;

  __device__ float squares_about(float centre) const {
    return squares + count * (mean - centre) * (mean - centre);
  }

  __device__ void add(auto& tile) {
    Moments part;
    float sum = 0;
    tile.each_element([&](float x) { sum += x; });
    part.count = tile.elements();
    part.mean = average(sum, part.count);
    tile.each_element([&](float x) { part.squares += (x - part.mean) * (x - part.mean); });
    if (count > 0) {
      float joint = mean + (part.mean - mean) * __fdividef(part.count, count + part.count);
      part = {count + part.count, joint, squares_about(joint) + part.squares_about(joint)};
    }
    *this = part;
  }

  __device__ Moments across(int lanes) const {
    float all = sum_across_lanes(count, lanes), joint = average(sum_across_lanes(count * mean, lanes), all);
    return {all, joint, sum_across_lanes(squares_about(joint), lanes)};
  }

  // A step of Newton's method makes the quick division exact where it can be, as for a constant row.
  static __device__ float average(float sum, float count) {
    float inverse = __fdividef(1, fmaxf(count, 1)), guess = sum * inverse;
    return fmaf(fmaf(-guess, count, sum), inverse, guess);
  }
};

void layernorm(Tensor out, Tensor x, Tensor residual, Tensor weight, Tensor bias, float eps, float offset,
               bool keep_sum) {
  with_type(x, [&]<class T>() {
    launch_norm<Moments, T, T>(out, x, residual, weight, bias, eps, offset, keep_sum);
  });
}

}  // namespace

EXPORT(layernorm)
