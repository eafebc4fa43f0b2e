// A thread's share of a stretch of a row: up to K vectors of N elements, all requested before any is used.
#pragma once

#include "vector.cuh"

// x is contiguous, or else a matrix with contiguous rows.
inline int64_t row_stride(Tensor x) {
  return x.tensor->ndim == 2 && x.size(0) > 1 ? x.stride(0) : x.size(-1);
}

template <class T, int N, int K>
struct Tile {
  int first, step, end;  // in elements: this thread's vectors start at first + k * step, below end
  Vector<T, N> vectors[K];

  __device__ Tile(const auto& team, int end) : first(team.rank * N), step(team.size * N), end(end) {}

  __device__ bool is_last() const { return first + K * step >= end; }

  __device__ int elements() const {
    int count = 0;
#pragma unroll
    for (int k = 0; k < K; ++k) count += first + k * step < end ? N : 0;
    return count;
  }

  // These move to a neighbouring stretch, if the thread has a share of it.
  __device__ bool next() { return !is_last() && (first += K * step, true); }
  __device__ bool previous() { return (first -= K * step) >= 0; }

  __device__ void load(const T* row, uint64_t policy) {
#pragma unroll
    for (int k = 0; k < K; ++k) {
      vectors[k] = {};
      if (first + k * step < end) vectors[k] = Vector<T, N>::stream(row + first + k * step, policy);
    }
  }

  // Calls body(vector, its place in the row).
  __device__ void each(auto body) {
#pragma unroll
    for (int k = 0; k < K; ++k) {
      if (first + k * step >= end) break;
      // Without this the compiler keeps the fp32 values from pass to pass, in twice the registers.
      for (uint32_t& word : vectors[k].words) asm volatile("" : "+r"(word));
      body(vectors[k], first + k * step);
    }
  }

  __device__ void each_element(auto body) {
    each([&](const Vector<T, N>& v, int) {
#pragma unroll
      for (int i = 0; i < N; ++i) body(v[i]);
    });
  }
};

// A row that may start and end anywhere, as an aligned body of whole vectors and single elements around it.
// A team that can take those at one for each thread starts its body on a cache line.
template <class T, int N>
struct Split {
  int head, body, edges;

  __device__ Split(const T* row, int width, int threads) {
    int boundary = N == 1 ? sizeof(T) : threads >= 128 ? 128 : 16;
    head = min(int(-reinterpret_cast<uintptr_t>(row) & (boundary - 1)) / int(sizeof(T)), width);
    body = (width - head) & -N;
    edges = N == 1 ? 0 : width - body;
  }

  __device__ int edge(int i) const { return i < head ? i : i + body; }
};
