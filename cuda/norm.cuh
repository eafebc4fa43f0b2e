// What the norms share: y = normalised(s) * (offset + weight) + bias, where s is x, or x + residual rounded.
// The maths is in fp32 and rounds once. A team of threads holds a row in registers, so it is read once.
// The start of a row of more than PER_THREAD * MAX_THREADS vectors is read again, from L2.
#pragma once

#include "team.cuh"
#include "tile.cuh"

template <class T, class W>
struct Norm {
  T *out, *sum;  // sum, residual and bias may be null
  const T *x, *residual;
  const W *weight, *bias;
  int64_t stride, residual_stride;
  int width;
  float eps, offset;
};

// Moments gathers a row's statistics, and has CENTRED, add(tile), across(lanes), mean and squares.
template <class Moments, class T, class W, int N>
__global__ void __launch_bounds__(MAX_THREADS) norm_kernel(Norm<T, W> norm, Teams teams) {
  constexpr int K = N > 1 ? PER_THREAD : 8;
  Team team(teams);
  Tile<T, N, K> tile(team, team.row < teams.rows ? norm.width : 0);
  auto load = [&](uint64_t policy) {
    tile.load(norm.x + team.row * norm.stride, policy);
    if (!norm.residual) return;
    Tile other = tile;
    other.load(norm.residual + team.row * norm.residual_stride, policy);
#pragma unroll
    for (int k = 0; k < K; ++k) {
      tile.vectors[k] = Vector<T, N>::of([&](int i) { return tile.vectors[k][i] + other.vectors[k][i]; });
    }
  };

  // With few rows, the weights would otherwise be a second wait for memory.
  if (team.row == 0) {
    for (int at = tile.first; at < norm.width; at += tile.step) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(norm.weight + at));
      if (Moments::CENTRED && norm.bias) asm volatile("prefetch.global.L2 [%0];" ::"l"(norm.bias + at));
    }
  }
  wait_for_previous_kernel();

  Moments moments;
  do {
    load(l2_policy(norm.width <= K * tile.step));
    moments.add(tile);
  } while (tile.next());
  moments = team.combine(moments);

  float inverse = rsqrtf(__fdividef(moments.squares, norm.width) + norm.eps);
  int64_t start = team.row * norm.width;
  while (true) {
    tile.each([&](Vector<T, N> s, int at) {
      Vector<W, N> weight = weight.load(norm.weight + at), bias{};
      if (Moments::CENTRED && norm.bias) bias = bias.load(norm.bias + at);
      if (norm.sum) s.store(norm.sum + start + at);
      s.of([&](int i) {
         float y = (s[i] - moments.mean) * inverse * (norm.offset + weight[i]);
         return Moments::CENTRED ? y + bias[i] : y;
       }).store(norm.out + start + at);
    });
    if (!tile.previous()) break;
    load(l2_policy());
  }
}

// With keep_sum, `out` holds y and then s.
template <class Moments, class T, class W>
void launch_norm(Tensor out, Tensor x, Tensor residual, Tensor weight, Tensor bias, float eps, float offset,
                 bool keep_sum) {
  constexpr int N = PER_VECTOR<T>;
  int width = x.size(-1), rows = x.numel() / width;
  Norm<T, W> norm{out.data<T>(), keep_sum ? out.data<T>() + x.numel() : nullptr,
                  x.data<T>(), residual.data<T>(), weight.data<W>(), bias.data<W>(),
                  row_stride(x), residual ? row_stride(residual) : 0, width, eps, offset};
  bool vectors = (width | norm.stride | norm.residual_stride) % N == 0 && is_aligned(norm.out) &&
                 is_aligned(norm.x) && is_aligned(norm.residual) && is_aligned(norm.weight) &&
                 is_aligned(norm.bias);
  Teams teams = vectors ? Teams::plan(rows, width / N, PER_THREAD, MAX_THREADS)
                        : Teams::plan(rows, width, 8, MAX_THREADS);
  launch(vectors ? norm_kernel<Moments, T, W, N> : norm_kernel<Moments, T, W, 1>, teams.shape(), norm, teams);
}
