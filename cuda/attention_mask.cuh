// Masks. Many heads read one mask, and most of it is all open or all closed. So a first kernel cuts it into
// pieces of 16 rows by 64 keys and notes which are. It stores the others as addends, in the threads' order.
#pragma once

#include "attention_softmax.cuh"

// The caller's mask, expanded to [batch, heads, queries, keys].
struct Mask {
  const uint8_t* data = nullptr;
  int64_t batch, head, row, column;  // strides in bytes
  bool boolean;

  explicit Mask(Tensor x) {
    if (!x) return;
    data = x.data<uint8_t>(), boolean = x.tensor->dtype.bits == 8;
    auto stride = [&](int dim) { return x.size(dim) > 1 ? x.stride(dim) * (boolean ? 1 : 2) : 0; };
    batch = stride(0), head = stride(1), row = stride(2), column = stride(3);
  }
  __device__ const uint8_t* at(int b, int h, int r) const { return data + b * batch + h * head + r * row; }

  // The bits of what is added to a score. `minus_inf` is that value in the scores' dtype.
  __device__ uint16_t addend(const uint8_t* row_start, int key, uint16_t minus_inf) const {
    const uint8_t* element = row_start + key * column;
    return boolean ? (*element ? 0 : minus_inf) : *reinterpret_cast<const uint16_t*>(element);
  }
};

template <class T>
constexpr uint16_t MINUS_INF = is_bf16<T> ? 0xff80 : 0xfc00;

// Bit 0: some addend is not 0. Bit 1: some addend is not -inf.
enum State : uint32_t { CLOSED = 1, OPEN = 2, MIXED = 3 };

struct Piece {
  uint4 addends[4][32];  // written only if it is MIXED
  uint32_t state;
};

// A contiguous [batch, heads, rows, columns] of pieces. An extent of 1 is broadcast.
struct Pieces {
  Piece* data = nullptr;
  int batch, heads, rows, columns;

  explicit Pieces(Tensor x) {
    if (!x) return;
    data = x.data<Piece>(), batch = x.size(0), heads = x.size(1), rows = x.size(2), columns = x.size(3);
  }
  __device__ const Piece* at(int b, int h, int query) const {
    int64_t head = min(b, batch - 1) * heads + min(h, heads - 1);
    return data + (head * rows + min(max(query, 0) / 16, rows - 1)) * columns;
  }

  // A warp narrows [begin, end), in pieces, to leave out the closed ends of these queries. One always stays.
  // In the result, bit n says that the mask touches a run of 128 keys whose number is n modulo 32.
  template <int Queries>
  __device__ uint32_t trim(int b, int h, int query, int& begin, int& end) const {
    int first = end - 1, last = 0;
    uint32_t touched = 0;
    for (int column = threadIdx.x % 32; column < end; column += 32) {
      uint32_t states = 0;
#pragma unroll 4
      for (int row = 0; row < Queries; row += 16) states |= at(b, h, query + row)[column].state;
      if (states & OPEN) first = min(first, column), last = column;
      if (states & CLOSED) touched |= 1u << column / 2 % 32;
    }
    begin = __reduce_min_sync(~0u, first);
    end = max(begin, __reduce_max_sync(~0u, last)) + 1;
    return __reduce_or_sync(~0u, touched);
  }
};

// scores = scores * scale + mask, for the 32 scores that a thread has in a piece.
template <class T>
__device__ void add_piece(float* scores, float scale, const Piece* piece, uint32_t state) {
  uint32_t fill = state == CLOSED ? MINUS_INF<T> * 0x10001u : 0;
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    uint4 loaded = {fill, fill, fill, fill};
    if (state == MIXED) loaded = piece->addends[part][threadIdx.x % 32];
    uint32_t pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      scores[8 * part + i] = fmaf(scores[8 * part + i], scale, unpack<T>(pairs[i / 2], i % 2));
    }
  }
}

// A warp to a piece. What lies past the mask's edges has no say in the state.
__global__ void __launch_bounds__(128)
    cut_mask_kernel(Pieces pieces, Mask mask, int queries, int keys, uint16_t minus_inf) {
  let_next_kernel_start();
  int lane = threadIdx.x % 32;
  uint32_t index = blockIdx.x * 4 + threadIdx.x / 32, line = index / pieces.columns;
  int first_key = index % pieces.columns * 64, first_row = line % pieces.rows * 16;
  int head = line / pieces.rows % pieces.heads, batch = line / pieces.rows / pieces.heads;
  if (batch >= pieces.batch) return;
  auto row_at = [&](int row) { return mask.at(batch, head, min(first_row + row, queries - 1)); };
  Piece& piece = pieces.data[index];

  uint32_t state = MIXED;
  int itemsize = mask.boolean ? 1 : 2;
  if (first_key + 64 <= keys && mask.column == itemsize && (uint64_t(row_at(0)) | mask.row) % 16 == 0) {
    auto* vectors = reinterpret_cast<const uint4*>(row_at(lane / 2) + first_key * itemsize) + lane % 2;
    uint32_t open = mask.boolean ? 0x01010101 : 0, closed = mask.boolean ? 0 : minus_inf * 0x10001u;
    auto differs = [](uint4 x, uint32_t y) { return x.x != y || x.y != y || x.z != y || x.w != y; };
    state = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint4 x = vectors[2 * (i < 2 * itemsize ? i : 0)];
      state |= differs(x, open) | differs(x, closed) << 1;
    }
    state = __reduce_or_sync(~0u, state);
  }
  if (state == MIXED) {
    const uint8_t* rows[2] = {row_at(lane / 4), row_at(lane / 4 + 8)};
    state = 0;
    uint32_t pairs[16] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      int key = min(first_key + lane % 4 * 2 + column_of(i), keys - 1);
      pairs[i / 2] |= mask.addend(rows[half_of(i)], key, minus_inf) << i % 2 * 16;
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) state |= (pairs[i] != 0) | (pairs[i] != minus_inf * 0x10001u) << 1;
    state = first_key < keys ? __reduce_or_sync(~0u, state) : CLOSED;
#pragma unroll
    for (int i = 0; i < 16 && state == MIXED; i += 4) {
      piece.addends[i / 4][lane] = {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]};
    }
  }
  if (lane == 0) piece.state = state;
}
