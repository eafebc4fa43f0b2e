// y = exp(x - max(x)) / sum(exp(x - max(x))), in fp32 and rounded once.
// A team of threads holds a row in registers, so it is read once: up to 2^19 elements of 16 bits on Hopper,
// where a team may be a cluster, and 2^16 elsewhere. The start of a longer row is read again, from L2.

#include "exp_sum.cuh"

namespace {

constexpr int HELD = 8;  // vectors that a thread has registers for

template <class T, int N>
__global__ void __launch_bounds__(1024)
    softmax_kernel(T* out, const T* x, int64_t stride, int width, Teams teams) {
  Team<true> team(teams);
  x += team.row * stride;
  out += team.row * width;
  Split<T, N> split(out, team.row < teams.rows ? width : 0, team.size);
  Tile<T, N, HELD> tile(team, split.body);
  wait_for_previous_kernel();

  bool has_edge = team.rank < split.edges;
  Vector<T, 1> edge;
  if (has_edge) edge = edge.load(x + split.edge(team.rank));
  ExpSum sum;
  do {
    tile.load(x + split.head, l2_policy(width <= HELD * tile.step));
    sum.add(tile);
  } while (tile.next());
  if (has_edge) sum.add(edge[0]);
  sum = team.combine(sum);

  float inverse = __fdividef(1, sum.total);
  auto write = [&](auto v, T* to) {
    v.of([&](int i) { return fast_exp(v[i] - sum.peak) * inverse; }).store(to);
  };
  if (has_edge) write(edge, out + split.edge(team.rank));
  while (true) {
    tile.each([&](auto v, int at) { write(v, out + split.head + at); });
    if (!tile.previous()) break;
    tile.load(x + split.head, l2_policy());
  }
}

Teams plan(int rows, int vectors) {
  int blocks = Teams::blocks_to_fill(rows, vectors);
  int per_thread = vectors > PER_THREAD * THREADS ? HELD : PER_THREAD;
  while (blocks < MAX_CLUSTER && vectors > per_thread * THREADS * blocks) blocks *= 2;
  return Teams::plan(rows, vectors, per_thread, 1024, blocks);
}

void softmax(Tensor out, Tensor x) {
  int width = x.size(-1), rows = x.numel() / width;
  int64_t stride = row_stride(x);
  with_type(x, [&]<class T>() {
    constexpr int N = PER_VECTOR<T>;
    Teams teams = plan(rows, ceil_div(width, N));
    // Vectors need each row of x to be as far off a boundary as its result, and a thread for each edge.
    bool alike = is_aligned(x.data()) && is_aligned(out.data()) && (stride - width) % N == 0;
    bool vectors = alike && (width % N == 0 || teams.threads >= 2 * N);
    if (!vectors) teams = Teams::plan(rows, width, HELD, 1024, plan(rows, width).blocks);
    launch(vectors ? softmax_kernel<T, N> : softmax_kernel<T, 1>, teams.shape(), out.data<T>(), x.data<T>(),
           stride, width, teams);
  });
}

}  // namespace

EXPORT(softmax)
