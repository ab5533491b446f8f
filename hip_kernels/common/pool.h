// Pooled rows and self-similarity. host_ref/pooling.py does the same float32 operations in the
// same order, which does not depend on the wave size. Change both or neither.
#pragma once
#include "common/geometry.h"
#include "common/wave.h"

namespace sparge {

constexpr int ROW_LANES = 8;     // Lanes that share a row
constexpr int PARTIAL_SUMS = 8;  // Interleaved partial sums over rows, or over blocks
constexpr int POOL_THREADS = ROW_LANES * PARTIAL_SUMS;

// Within two units in the last place, by Newton's method from a guess made of the exponent's bits.
// A correctly rounded root and division would branch. The result for 0 is finite.
DEVICE float inverse_root(float x) {
  float y = bits_to_float(0x5f375a86u - (float_to_bits(x) >> 1));
  UNROLL for (int step = 0; step < 3; ++step) y *= 1.5f - 0.5f * x * y * y;
  return y;
}

// One lane's share of a row: every ROW_LANES-th chunk.
template <int DIM>
struct RowShare {
  static constexpr int CHUNKS = DIM / (CHUNK * ROW_LANES);
  Vector<float, CHUNK> chunks[CHUNKS];

  DEVICE static int column(int chunk) {
    return (chunk * ROW_LANES + thread_index() % ROW_LANES) * CHUNK;
  }

  DEVICE static RowShare load(const float* row) {
    RowShare x;
    UNROLL for (int c = 0; c < CHUNKS; ++c)
      x.chunks[c] = *reinterpret_cast<const Vector<float, CHUNK>*>(row + column(c));
    return x;
  }

  DEVICE void store(float* row) const {
    UNROLL for (int c = 0; c < CHUNKS; ++c)
      *reinterpret_cast<Vector<float, CHUNK>*>(row + column(c)) = chunks[c];
  }

  // Adds `other * factor`, with the product rounded first.
  DEVICE void add(const RowShare& other, float factor = 1) {
    UNROLL for (int c = 0; c < CHUNKS; ++c)
      UNROLL for (int i = 0; i < CHUNK; ++i) chunks[c][i] += other.chunks[c][i] * factor;
  }

  DEVICE float squared_norm() const {
    float total;
    UNROLL for (int i = 0; i < CHUNK; ++i) {
      float squares = chunks[0][i] * chunks[0][i];
      UNROLL for (int c = 1; c < CHUNKS; ++c) squares += chunks[c][i] * chunks[c][i];
      total = i == 0 ? squares : total + squares;
    }
    return reduce<Sum, ROW_LANES>(total);
  }

  // Adds `x` over its norm. A zero row adds nothing.
  DEVICE void add_direction_of(const RowShare& x) {
    const float squared = x.squared_norm();
    const bool tiny = squared < 0x1p-60f, huge = squared > 0x1p100f;
    if (!any_lane(tiny || huge)) return add(x, inverse_root(squared));
    // A power of two brings rows whose squares would underflow or overflow back into range.
    RowShare boosted = {};
    boosted.add(x, tiny ? 0x1p90f : huge ? 0x1p-80f : 1.f);
    add(boosted, inverse_root(boosted.squared_norm()));
  }
};

// A RowShare as it lies in memory, so that several can be in flight in few registers.
template <class Config>
struct PackedShare {
  using Share = RowShare<Config::DIM>;
  Chunk chunks[Share::CHUNKS];

  // Columns from `dim` on are zeros, and are not read.
  DEVICE static PackedShare load(const u16* row, int dim) {
    PackedShare x = {};
    UNROLL for (int c = 0; c < Share::CHUNKS; ++c)
      if (Share::column(c) < dim)
        x.chunks[c] = *reinterpret_cast<const Chunk*>(row + Share::column(c));
    return x;
  }

  DEVICE void store(u16* row, int dim) const {
    UNROLL for (int c = 0; c < Share::CHUNKS; ++c)
      if (Share::column(c) < dim) *reinterpret_cast<Chunk*>(row + Share::column(c)) = chunks[c];
  }

  DEVICE Share to_float() const {
    Share x;
    UNROLL for (int c = 0; c < Share::CHUNKS; ++c)
      UNROLL for (int i = 0; i < CHUNK; ++i)
        x.chunks[c][i] = unpack<Config::ELEMENT>(chunks[c][i / 2])[i % 2];
    return x;
  }
};

// Q or K, cut into blocks.
struct Blocked {
  Tensor tensor;
  PooledBlocks pooled;
  const float* centre;  // [batch, heads, Config::DIM], for smoothing to subtract; or null
  int heads, tokens, block_rows, blocks;
};

DEVICE Blocked blocked_q(const BlockMapParams& p) {
  const Geometry& g = p.geometry;
  return {p.q, p.pooled_q, nullptr, g.q_heads, g.sq, g.blkq, g.nq};
}

DEVICE Blocked blocked_k(const BlockMapParams& p) {
  const Geometry& g = p.geometry;
  return {p.k, p.pooled_k, p.mean_key, g.kv_heads, g.sk, g.blkk, g.nk};
}

template <int DIM>
DEVICE auto& shared_sums() {
  SHARED Vector<float, DIM> of_rows_and_directions[2][PARTIAL_SUMS];
  return of_rows_and_directions;
}

// One workgroup pools block `index` of [batch, heads, blocks].
template <class Config, bool CENTRE>
DEVICE void pool_block(const Blocked& x, u32 index, int dim) {
  constexpr int DIM = Config::DIM;
  constexpr int ROWS_IN_FLIGHT = DIM <= 128 ? 4 : 2;
  using Share = RowShare<DIM>;
  auto& [row_sums, direction_sums] = shared_sums<DIM>();

  const u32 batch_head = index / x.blocks;
  const int first = index % x.blocks * x.block_rows;
  const int rows = lesser(x.block_rows, x.tokens - first);
  const u16* data = token_address(x.tensor, batch_head / x.heads, batch_head % x.heads, first);
  const int slot = thread_index() / ROW_LANES;
  const u16* next_row = data + slot * x.tensor.token_stride;

  Share row_sum = {}, direction_sum = {};
  UNROLL_BY(1) for (int start = 0; start < rows; start += ROWS_IN_FLIGHT * PARTIAL_SUMS) {
    const auto is_real = [&](int i) { return start + i * PARTIAL_SUMS + slot < rows; };
    PackedShare<Config> packed[ROWS_IN_FLIGHT];
    UNROLL for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
      packed[i] = PackedShare<Config>::load(next_row, is_real(i) ? dim : 0);
      next_row += PARTIAL_SUMS * x.tensor.token_stride;
    }
    UNROLL for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
      Share row = packed[i].to_float();
      if (CENTRE && is_real(i))
        row.add(Share::load(x.centre + i64(batch_head) * DIM), -1);
      row_sum.add(row);
      direction_sum.add_direction_of(row);
    }
  }
  row_sum.store(row_sums[slot].items);
  direction_sum.store(direction_sums[slot].items);
  group_barrier();

  for (int column = thread_index(); column < DIM; column += POOL_THREADS) {
    float total = 0, direction = 0;
    UNROLL for (int s = 0; s < PARTIAL_SUMS; ++s) {
      total += row_sums[s][column];
      direction += direction_sums[s][column];
    }
    x.pooled.rows[i64(index) * DIM + column] = total / float(rows);
    direction_sums[0][column] = direction;
  }
  group_barrier();

  if (thread_index() < WAVE) {
    const float cosine = Share::load(direction_sums[0].items).squared_norm() / float(rows * rows);
    if (thread_index() == 0) x.pooled.similarity[index] = lesser(cosine, 1.f);
  }
}

// The blocks of Q come first, and then those of K.
template <class Config, bool SMOOTH_K>
DEVICE void pool_q_or_k(const BlockMapParams& p) {
  const int k_index = group_index() - count_rows(p.geometry);
  if (k_index < 0) pool_block<Config, false>(blocked_q(p), group_index(), p.dim);
  else pool_block<Config, SMOOTH_K>(blocked_k(p), k_index, p.dim);
}

// One workgroup averages CHUNK columns of one head's pooled keys, weighted by their rows.
template <class Config>
DEVICE void average_keys(const BlockMapParams& p) {
  constexpr int DIM = Config::DIM;
  static_assert(POOL_THREADS == PARTIAL_SUMS * CHUNK);
  SHARED double partial_sums[PARTIAL_SUMS][CHUNK];
  const Geometry& g = p.geometry;
  const i64 batch_head = group_index() / (DIM / CHUNK);
  const int slot = thread_index() / CHUNK, i = thread_index() % CHUNK;
  const int column = group_index() % (DIM / CHUNK) * CHUNK + i;

  double sum = 0;
  for (int block = slot; block < g.nk; block += PARTIAL_SUMS) {
    const double mean = p.pooled_k.rows[(batch_head * g.nk + block) * DIM + column];
    sum += mean * lesser(g.blkk, g.sk - block * g.blkk);
  }
  partial_sums[slot][i] = sum;
  group_barrier();

  if (slot == 0) {
    for (int s = 1; s < PARTIAL_SUMS; ++s) sum += partial_sums[s][i];
    p.mean_key[batch_head * DIM + column] = float(sum / g.sk);
  }
}

}  // namespace sparge
