// The mean of logsumexp(row) - row[target], over the rows whose target is not -100.
// The logits are read once, in their own dtype, and an ignored row is not read. The maths is in fp32.
// A target out of range gives NaN, since raising would need the host to wait for the device.

#include "exp_sum.cuh"

namespace {

constexpr int64_t IGNORED = -100;

template <class T>
__global__ void __launch_bounds__(1024)
    row_loss_kernel(float* losses, const T* logits, const int64_t* targets, int64_t stride, int width,
                    Teams teams) {
  constexpr int N = PER_VECTOR<T>;
  Team<true> team(teams);
  wait_for_previous_kernel();
  let_next_kernel_start();
  int64_t target = team.row < teams.rows ? targets[team.row] : IGNORED;
  logits += team.row * stride;
  ExpSum sum;
  T chosen = NAN;
  if (target != IGNORED) {
    if (team.rank == 0 && target >= 0 && target < width) chosen = logits[target];
    Split<T, N> split(logits, width, team.size);
    T edge = team.rank < split.edges ? logits[split.edge(team.rank)] : T(-INFINITY);
    Tile<T, N, PER_THREAD> tile(team, split.body);
    do {
      tile.load(logits + split.head, l2_policy());
      sum.add(tile);
    } while (tile.next());
    sum.add(float(edge));
#pragma unroll 1
    for (int i = team.rank + team.size; i < split.edges; i += team.size)
      sum.add(float(logits[split.edge(i)]));
  }
  sum = team.combine(sum);
  if (team.rank == 0 && team.row < teams.rows) {
    losses[team.row] = target == IGNORED ? 0 : (sum.peak - float(chosen)) + logf(sum.total);
  }
}

struct Mean {
  float total = 0, count = 0;

  __device__ Mean across(int lanes) const {
    return {sum_across_lanes(total, lanes), sum_across_lanes(count, lanes)};
  }
};

// One block. It counts the targets while the last rows are still being read.
template <class T>
__global__ void __launch_bounds__(1024)
    mean_kernel(T* out, const float* losses, const int64_t* targets, int rows) {
  Team team({1, int(blockDim.x), 1});
  Mean mean;
#pragma unroll 4
  for (int row = team.rank; row < rows; row += team.size) mean.count += targets[row] != IGNORED;
  wait_for_previous_kernel();
  Tile<float, 1, 8> tile(team, rows);
  do {
    tile.load(losses, l2_policy());
    tile.each_element([&](float loss) { mean.total += loss; });
  } while (tile.next());
  mean = team.combine(mean);
  if (team.rank == 0) *out = mean.total / mean.count;
}

// The first element of `out` is the result. From its fifth byte on, it has room for an fp32 loss for each
// row.
void cross_entropy(Tensor out, Tensor logits, Tensor targets) {
  int rows = logits.size(0), width = logits.size(1);
  float* losses = out.data<float>() + 1;
  with_type(logits, [&]<class T>() {
    int vectors = ceil_div(width, PER_VECTOR<T>);
    Teams teams = Teams::plan(rows, vectors, PER_THREAD, THREADS, Teams::blocks_to_fill(rows, vectors));
    launch(row_loss_kernel<T>, teams.shape(), losses, logits.data<T>(), targets.data<int64_t>(),
           logits.stride(0), width, teams);
  });
  with_type(out, [&]<class T>() {
    Launch shape{.grid = 1, .threads = min(ceil_div(rows, 256) * 32, 1024), .early = ON_HOPPER};
    launch(mean_kernel<T>, shape, out.data<T>(), losses, targets.data<int64_t>(), rows);
  });
}

}  // namespace

EXPORT(cross_entropy)
