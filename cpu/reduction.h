// The template of generated CPU kernels: one statistic over rows or columns, with pointwise work around it.
//
//   float prologue(b, r, j)                     returns x, and may store what it has made on the way
//   float again(b, r, j)                        if there is one, returns the same x in the second pass
//   void epilogue(b, r, j, x, first, second)    takes x and its statistic, and stores
//
// Loops along j are vectorised. In the form ROWS, r and j are reduced. In COLUMNS, r is reduced, and so is each
// group of `width` neighbours along j. With `pools`, the epilogue has no x, and runs once for each statistic.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <cfloat>
#include <vector>

#include "floats.h"

using tvm::ffi::TensorView;

inline float maximum(float x, float y) { return x > y || x != x ? x : y; }  // these keep NaN
inline float minimum(float x, float y) { return x < y || x != x ? x : y; }
inline int64_t maximum(int64_t x, int64_t y) { return std::max(x, y); }
inline int64_t minimum(int64_t x, int64_t y) { return std::min(x, y); }
inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// These two go by their series near 0, where the plain formula would cancel.
inline float hyperbolic_tangent(float x) {
  float series = x * horner(x * x, 1, -0.333333333f, 0.133333333f, -0.0539682540f, 0.0218694885f);
  return x * x < 0.09f ? series : 2 * sigmoid(2 * x) - 1;
}

inline float exp_minus_1(float x) {
  float series = x * horner(x, 1, 0.5f, 0.166666667f, 0.0416666667f, 0.00833333333f, 0.00138888889f, 1.98412698e-4f);
  return std::fabs(x) < 0.35f ? series : exponential(x) - 1;
}

struct Data {
  TensorView tensor;
  template <class T>
  operator T*() const {
    return static_cast<T*>(tensor.data_ptr());
  }
};

// MOMENTS are the mean and the sum of squared deviations. SOFTMAX has the maximum and the sum of exp(x - max).
enum Kind { NONE, SUM, MAX, MOMENTS, SOFTMAX };
enum Form { ROWS, COLUMNS };
struct Sizes {
  int64_t b, r, j, width;
};

constexpr int64_t CHUNK = 2048;  // elements along j that are worked on at a time, in L1

template <class Term, class Join>
inline float fold(const float* x, int64_t count, float start, Term term, Join join) {
  constexpr int LANES = 32;  // independent partial results fill the vector units
  float lanes[LANES];
  std::fill_n(lanes, LANES, start);
  int64_t done = 0;
  for (; done + LANES <= count; done += LANES) {
#pragma omp simd
    for (int i = 0; i < LANES; ++i) lanes[i] = join(lanes[i], term(x[done + i]));
  }
  for (int i = 0; i < count - done; ++i) lanes[i] = join(lanes[i], term(x[done + i]));
#pragma GCC unroll 5
  for (int half = LANES / 2; half; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] = join(lanes[i], lanes[i + half]);
  }
  return lanes[0];
}

template <Kind kind>
struct Statistic {
  float first = kind == MAX || kind == SOFTMAX ? -INFINITY : 0, second = 0;

  // It is of `count` elements so far, and `other` of `more`.
  void merge(float count, Statistic other, float more) {
    if constexpr (kind == MOMENTS) {
      float step = other.first - first, share = more / (count + more);
      first += step * share, second += other.second + step * share * (step * count);
    } else if constexpr (kind == SOFTMAX) {
      float peak = maximum(maximum(first, other.first), -FLT_MAX);  // so that -inf alone adds 0 and not NaN
      float decay = first == peak ? 1 : exponential(first - peak);  // any error at 0 would build up
      second = second * decay + other.second * exponential(other.first - peak);
      first = peak;
    } else {
      first = kind == MAX ? maximum(first, other.first) : first + other.first;
    }
  }

  static Statistic of(const float* x, int64_t count) {
    auto same = [](float value) { return value; };
    auto plus = [](float a, float b) { return a + b; };
    auto larger = [](float a, float b) { return maximum(a, b); };
    if constexpr (kind == MOMENTS) {
      float mean = fold(x, count, 0, same, plus) / count;
      return {mean, fold(x, count, 0, [&](float value) { return (value - mean) * (value - mean); }, plus)};
    } else if constexpr (kind == SOFTMAX) {
      float peak = fold(x, count, -FLT_MAX, same, larger);
      return {peak, fold(x, count, 0, [&](float value) { return exponential(value - peak); }, plus)};
    } else {
      return {kind == MAX ? fold(x, count, -INFINITY, same, larger) : fold(x, count, 0, same, plus)};
    }
  }
};

inline float again(const auto& graph, int64_t b, int64_t r, int64_t j) {
  if constexpr (requires { graph.again(b, r, j); }) return graph.again(b, r, j);
  else return graph.prologue(b, r, j);
}

[[gnu::flatten]] void map_chunk(const auto graph, int64_t b, int64_t start, int64_t end) {
#pragma omp simd
  for (int64_t j = start; j < end; ++j) graph.epilogue(b, 0, j, 0, 0, 0);
}

template <Kind kind, bool pools>
[[gnu::flatten]] void reduce_row(const auto graph, int64_t b, Sizes sizes) {
  alignas(64) float x[CHUNK];
  Statistic<kind> whole;
  for (int64_t r = 0; r < sizes.r; ++r) {
    for (int64_t start = 0; start < sizes.j; start += CHUNK) {
      int64_t count = std::min(CHUNK, sizes.j - start);
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) x[i] = graph.prologue(b, r, start + i);
      whole.merge(r * sizes.j + start, Statistic<kind>::of(x, count), count);
    }
  }
  float first = whole.first, second = whole.second;
  if constexpr (pools) {
    graph.epilogue(b, 0, 0, 0, first, second);
  } else if (sizes.r == 1 && sizes.j <= CHUNK) {
#pragma omp simd
    for (int64_t j = 0; j < sizes.j; ++j) graph.epilogue(b, 0, j, x[j], first, second);
  } else {
    for (int64_t r = 0; r < sizes.r; ++r) {
#pragma omp simd
      for (int64_t j = 0; j < sizes.j; ++j) graph.epilogue(b, r, j, again(graph, b, r, j), first, second);
    }
  }
}

// Each column's statistic over the rows from `start` to `end`.
template <Kind kind>
[[gnu::flatten]] void sum_up_columns(const auto graph, int64_t b, int64_t start, int64_t end, int64_t columns,
                                     float* firsts, float* seconds) {
  std::fill_n(firsts, columns, Statistic<kind>{}.first);
  for (int64_t r = start; r < end; ++r) {
    float count = r - start;
#pragma omp simd
    for (int64_t j = 0; j < columns; ++j) {
      float first = firsts[j], second = seconds[j];
      Statistic<kind> own{first, second};
      own.merge(count, {graph.prologue(b, r, j), kind == SOFTMAX}, 1);
      firsts[j] = own.first, seconds[j] = own.second;
    }
  }
}

[[gnu::flatten]] void finish_columns(const auto graph, int64_t b, int64_t start, int64_t end, int64_t columns,
                                     const float* firsts, const float* seconds) {
  for (int64_t r = start; r < end; ++r) {
#pragma omp simd
    for (int64_t j = 0; j < columns; ++j) graph.epilogue(b, r, j, again(graph, b, r, j), firsts[j], seconds[j]);
  }
}

template <Kind kind, bool pools>
void reduce_columns(const auto& graph, Sizes sizes, bool is_parallel) {
  constexpr int64_t BAND = 512;  // rows to a task; so no running sum grows long, whatever the threads
  int64_t bands = (sizes.r + BAND - 1) / BAND, columns = sizes.j;
  std::vector<float> parts(sizes.b * bands * 2 * columns);
  auto firsts = [&](int64_t b, int64_t band) { return parts.data() + (b * bands + band) * 2 * columns; };
  auto end = [&](int64_t band) { return std::min(sizes.r, (band + 1) * BAND); };
#pragma omp parallel if (is_parallel)
  {
#pragma omp for
    for (int64_t task = 0; task < sizes.b * bands; ++task) {
      int64_t b = task / bands, band = task % bands;
      sum_up_columns<kind>(graph, b, band * BAND, end(band), columns, firsts(b, band), firsts(b, band) + columns);
    }
#pragma omp for
    for (int64_t task = 0; task < sizes.b * columns / sizes.width; ++task) {
      int64_t b = task * sizes.width / columns, left = task * sizes.width % columns, count = 0;
      Statistic<kind> whole;
      for (int64_t band = 0; band < bands; ++band) {
        for (int64_t j = left, more = end(band) - band * BAND; j < left + sizes.width; ++j, count += more) {
          whole.merge(count, {firsts(b, band)[j], firsts(b, band)[columns + j]}, more);
        }
      }
      if (pools) graph.epilogue(b, 0, left, 0, whole.first, whole.second);
      std::fill_n(firsts(b, 0) + left, sizes.width, whole.first);
      std::fill_n(firsts(b, 0) + columns + left, sizes.width, whole.second);
    }
    if constexpr (!pools) {
#pragma omp for
      for (int64_t task = 0; task < sizes.b * bands; ++task) {
        int64_t b = task / bands, band = task % bands;
        finish_columns(graph, b, band * BAND, end(band), columns, firsts(b, 0), firsts(b, 0) + columns);
      }
    }
  }
}

// Up to `grain` elements, one thread does the work.
template <Kind kind, Form form, bool pools>
void reduce(const auto& graph, Sizes sizes, int64_t grain) {
  bool is_parallel = sizes.b * sizes.r * sizes.j > grain;
  if constexpr (kind == NONE) {
    int64_t chunks = (sizes.j + CHUNK - 1) / CHUNK;
#pragma omp parallel for if (is_parallel)
    for (int64_t task = 0; task < sizes.b * chunks; ++task) {
      int64_t start = task % chunks * CHUNK;
      map_chunk(graph, task / chunks, start, std::min(sizes.j, start + CHUNK));
    }
  } else if constexpr (form == ROWS) {
#pragma omp parallel for if (is_parallel)
    for (int64_t b = 0; b < sizes.b; ++b) reduce_row<kind, pools>(graph, b, sizes);
  } else {
    reduce_columns<kind, pools>(graph, sizes, is_parallel);
  }
}
