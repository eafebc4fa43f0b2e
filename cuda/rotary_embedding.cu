// Rotates pairs (a, b) of the last dimension: a' = a cos - b sin, b' = b cos + a sin, in fp32 and rounded
// once. x is read once where it lies, whatever its strides. A thread takes two vectors from each of up to
// HEADS rows that share their angles, so one read of the tables serves them all.

#include "device.cuh"
#include "vector.cuh"

namespace {

struct Strides {
  int64_t out, x, cos, sin;
};

// One of the three dimensions before the last. Along the one that shares angles, a step is HEADS rows.
struct Axis {
  unsigned size, steps;
  bool shares;
  Strides strides;
};

struct Layout {
  Axis axes[3];  // the fastest in memory first
  Strides element, head;
  int dim, rotated;
  unsigned columns, lanes;  // the pairs of vectors in a row, and the threads that take them
  bool interleaved, full_tables;
};

template <class T, class Table, int N>
__global__ void __launch_bounds__(THREADS)
    rotary_kernel(T* out, const T* x, const Table* cos, const Table* sin,
                  const __grid_constant__ Layout layout) {
  unsigned rows = THREADS / layout.lanes, row = threadIdx.x / layout.lanes;
  unsigned column = threadIdx.x - row * layout.lanes;
  if (row >= rows) return;
  row += blockIdx.x * rows;
  int heads = 1;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const Axis& axis = layout.axes[i];
    unsigned at = row;
    if (i < 2) at %= axis.steps, row /= axis.steps;
    else if (at >= axis.steps) return;
    if (axis.shares) at *= HEADS, heads = axis.size - at;
    out += at * axis.strides.out, x += at * axis.strides.x;
    cos += at * axis.strides.cos, sin += at * axis.strides.sin;
  }
  Strides element = N > 1 ? Strides{1, 1, 1, 1} : layout.element;
  int pairs = layout.rotated / 2;
  wait_for_previous_kernel();

#pragma unroll 1
  for (; column < layout.columns; column += layout.lanes) {
    // The two vectors lie half the rotated width apart, and if interleaved each holds whole pairs. The
    // columns after those copy the rest of the row.
    int first = column * N, second = first + pairs;
    bool rotates = first < pairs;
    if (!rotates) first += pairs, second = min(first + int(layout.columns) * N - pairs, layout.dim - N);
    else if (N == 1 && layout.interleaved) first *= 2, second = first + 1;

    Vector<T, N> a[HEADS], b[HEADS];
#pragma unroll
    for (int h = 0; h < HEADS; ++h) {
      a[h] = b[h] = {};
      if (h >= heads) continue;
      a[h] = Vector<T, N>::stream(x + h * layout.head.x + first * element.x, l2_policy());
      b[h] = Vector<T, N>::stream(x + h * layout.head.x + second * element.x, l2_policy());
    }

    if (rotates) {
      using Angles = Vector<Table, N>;
      auto rotate = [&](auto of_a, auto of_b) {
#pragma unroll
        for (int h = 0; h < HEADS; ++h) {
          Vector<T, N> u = a[h], v = b[h];
          a[h] = u.of([&](int i) { return of_a(u, v, i); });
          b[h] = u.of([&](int i) { return of_b(v, u, i); });
        }
      };
      if (N > 1 && layout.interleaved && !layout.full_tables) {
        using Half = Vector<Table, ceil_div(N, 2)>;
        auto by = [&](int at) {
          return [c = Half::load(cos + at / 2), s = Half::load(sin + at / 2)](auto own, auto, int i) {
            return own[i] * c[i / 2] + own[(i ^ 1) % N] * (i % 2 ? s[i / 2] : -s[i / 2]);
          };
        };
        rotate(by(first), by(second));
      } else {
        int of_a = layout.full_tables ? first : column * N, of_b = layout.full_tables ? second : of_a;
        Angles cos_a = Angles::load(cos + of_a * element.cos), cos_b = Angles::load(cos + of_b * element.cos);
        Angles sin_a = Angles::load(sin + of_a * element.sin), sin_b = Angles::load(sin + of_b * element.sin);
        if (N > 1 && layout.interleaved) {
          auto by = [](Angles c, Angles s) {
            return [=](auto own, auto, int i) {
              return own[i] * c[i] + own[(i ^ 1) % N] * (i % 2 ? s[i] : -s[i]);
            };
          };
          rotate(by(cos_a, sin_a), by(cos_b, sin_b));
        } else {
          rotate([&](auto own, auto other, int i) { return own[i] * cos_a[i] - other[i] * sin_a[i]; },
                 [&](auto own, auto other, int i) { return own[i] * cos_b[i] + other[i] * sin_b[i]; });
        }
      }
    }

#pragma unroll
    for (int h = 0; h < HEADS; ++h) {
      if (h >= heads) break;
      a[h].store(out + h * layout.head.out + first * element.out);
      b[h].store(out + h * layout.head.out + second * element.out);
    }
  }
}

template <class T, class Table>
void launch_rotary(Tensor out, Tensor x, Tensor cos, Tensor sin, bool interleaved, bool full_tables) {
  auto size = [](Tensor t, int dim) { return -dim > t.tensor->ndim ? 1 : t.size(dim); };
  auto strides = [&](int dim) {
    auto of = [&](Tensor t) { return size(t, dim) == 1 ? 0 : t.stride(dim); };
    return Strides{of(out), of(x), of(cos), of(sin)};
  };
  Layout layout{.element = strides(-1),
                .dim = int(x.size(-1)),
                .rotated = int(cos.size(-1)) * (full_tables ? 1 : 2),
                .interleaved = interleaved,
                .full_tables = full_tables};
  int64_t multiples = layout.dim | layout.rotated / 2;
  Axis *axes = layout.axes, *shared = nullptr;
  for (int i = 0; i < 3; ++i) {
    unsigned length = size(x, -2 - i);
    Strides s = strides(-2 - i);
    axes[i] = {length, length, false, s};
    multiples |= s.out | s.x | s.cos | s.sin;
    for (int j = i; j > 0 && axes[j].strides.out < axes[j - 1].strides.out; --j)
      std::swap(axes[j], axes[j - 1]);
  }
  for (Axis& axis : layout.axes) {
    if (axis.strides.cos == 0 && axis.strides.sin == 0 && (!shared || axis.size > shared->size))
      shared = &axis;
  }
  if (shared) {
    shared->shares = true;
    shared->steps = ceil_div(shared->size, HEADS);
    layout.head = shared->strides;
  }

  constexpr int N = PER_VECTOR<T>;
  Strides e = layout.element;
  bool vectors = multiples % N == 0 && e.out == 1 && e.x == 1 && e.cos == 1 && e.sin == 1 &&
                 is_aligned(out.data()) && is_aligned(x.data()) && is_aligned(cos.data()) &&
                 is_aligned(sin.data());
  layout.columns = ceil_div(layout.dim, vectors ? 2 * N : 2);
  layout.lanes = min(layout.columns, THREADS);
  unsigned blocks = ceil_div(axes[0].steps * axes[1].steps * axes[2].steps, THREADS / layout.lanes);
  launch(vectors ? rotary_kernel<T, Table, N> : rotary_kernel<T, Table, 1>,
         {blocks, THREADS, 0, 1, ON_HOPPER}, out.data<T>(), x.data<T>(), cos.data<Table>(), sin.data<Table>(),
         layout);
}

// Both tables have x's dtype, or both fp32.
void rotary_embedding(Tensor out, Tensor x, Tensor cos, Tensor sin, bool interleaved, bool full_tables) {
  with_type(x, [&]<class T>() {
    auto run = cos.tensor->dtype.bits == 32 ? launch_rotary<T, float> : launch_rotary<T, T>;
    run(out, x, cos, sin, interleaved, full_tables);
  });
}

}  // namespace

EXPORT(rotary_embedding)
