// Scores of pooled Q against pooled K, summed left to right as in host_ref/selection.py.
#pragma once
#include "arch/wave.h"
#include "attention/block_info.h"
#include "select/params.h"

namespace sparge {

constexpr int SCORE_THREADS = 128;
constexpr int SCORE_TILE_K = 64;                     // The K blocks that a workgroup scores
constexpr int LARGE_TILE_Q = 64, SMALL_TILE_Q = 16;  // And its Q blocks

// A score's sort key: an integer with the same order. It is never 0, which means "no candidate".
DEVICE u32 score_to_key(float score) {
  // NaN becomes the lowest score, and adding zero makes -0 tie with +0.
  const u32 bits = float_to_bits(min(fmax(score, LOWEST_FLOAT), -LOWEST_FLOAT) + 0.f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

DEVICE float key_to_score(u32 key) { return bits_to_float(key >> 31 ? key & 0x7fffffffu : ~key); }

// cap * tanh(score / cap), by a rational function that gives the same bits on every back end.
DEVICE float capped(float score, float cap) {
  const float x = fclamp(score / cap, -4.9f, 4.9f), y = x * x;
  return cap * (x * (((y + 378) * y + 17325) * y + 135135) /
                (((28 * y + 3150) * y + 62370) * y + 135135));
}

DEVICE float scale_of(const BlockMapParams& p, const QBlock& q_block) {
  const float of_k = value_at(p.scale_k, q_block.kv_head(p.geometry));
  return p.scale * float(value_at(p.scale_q, q_block.head)) * of_k;
}

// One wave writes the sort keys of a short map row. Each lane later reads only its own.
template <int DIM>
DEVICE void score_q_block(const BlockMapParams& p, int index) {
  const Geometry& g = p.geometry;
  const QBlock q_block = QBlock::at(g, index);
  const i64 first_k_block = q_block.batch_kv_head(g) * g.nk;
  const Float4* const q = reinterpret_cast<const Float4*>(p.pooled_q.rows + i64(index) * DIM);
  UNROLL_1_FOR (int block = lane_index(); block < g.nk; block += WAVE) {
    const Float4* const k =
        reinterpret_cast<const Float4*>(p.pooled_k.rows + (first_k_block + block) * DIM);
    float score = 0;
    UNROLL_8_FOR (int quad = 0; quad < DIM / 4; ++quad) {
      const Float4 a = q[quad], b = k[quad];
      UNROLL_FOR (int d = 0; d < 4; ++d) score += a[d] * b[d];
    }
    score *= scale_of(p, q_block);
    if (p.softcap > 0) score = capped(score, p.softcap);
    p.lut[i64(index) * g.nk + block] = score_to_key(score);
  }
}

// COLUMNS columns of ROWS pooled rows, in shared memory.
template <int ROWS>
struct PooledTile {
  // Narrow enough for several workgroups to share a compute unit.
  static constexpr int COLUMNS = SHARED_KIB > 64 ? 64 : 32, QUADS = COLUMNS / 4;
  Float4 quads[ROWS][QUADS + 1];  // Padded against bank conflicts

  // Rows from `rows` on repeat the last real one.
  DEVICE void load(const float* first_row, int rows, int row_stride) {
    UNROLL_FOR (int i = 0; i < ROWS * QUADS / SCORE_THREADS; ++i) {
      const int at = i * SCORE_THREADS + thread_index(), row = at / QUADS, quad = at % QUADS;
      const float* source = first_row + min(row, rows - 1) * row_stride;
      quads[row][quad] = reinterpret_cast<const Float4*>(source)[quad];
    }
  }
};

// One workgroup writes one tile of sort keys into the LUT's memory.
template <class Config, int SCORE_TILE_Q>
DEVICE void score_tile(const BlockMapParams& p) {
  constexpr int DIM = Config::DIM, EACH_K = 4, K_THREADS = SCORE_TILE_K / EACH_K;
  constexpr int Q_THREADS = SCORE_THREADS / K_THREADS, EACH_Q = SCORE_TILE_Q / Q_THREADS;
  using QTile = PooledTile<SCORE_TILE_Q>;
  SHARED QTile q;
  SHARED PooledTile<SCORE_TILE_K> k;

  const Geometry& g = p.geometry;
  const u32 q_tiles = ceil_div(g.nq, SCORE_TILE_Q), k_tiles = ceil_div(g.nk, SCORE_TILE_K);
  const int first_k = group_index() % k_tiles * SCORE_TILE_K;
  const int first_q = group_index() / k_tiles % q_tiles * SCORE_TILE_Q;
  const i64 first_index = group_index() / k_tiles / q_tiles * g.nq + first_q;
  const int q_rows = min(SCORE_TILE_Q, g.nq - first_q), k_rows = g.nk - first_k;
  const QBlock q_block = QBlock::at(g, first_index);
  const BlockInfo info = BlockInfo::of_several<Config::TOKEN_MASK>(g, q_block, q_rows);
  if (first_k >= info.end_block || first_k + SCORE_TILE_K <= info.first_block) return;
  const i64 first_k_block = q_block.batch_kv_head(g) * g.nk + first_k;
  const float scale = scale_of(p, q_block);

  const auto q_row = [](int i) { return int(thread_index() / K_THREADS) + i * Q_THREADS; };
  const auto k_row = [](int j) { return int(thread_index() % K_THREADS) + j * K_THREADS; };
  float scores[EACH_Q][EACH_K] = {};
  for (int column = 0; column < DIM; column += QTile::COLUMNS) {
    q.load(p.pooled_q.rows + first_index * DIM + column, q_rows, DIM);
    k.load(p.pooled_k.rows + first_k_block * DIM + column, k_rows, DIM);
    group_barrier();
    UNROLL_2_FOR (int quad = 0; quad < QTile::QUADS; ++quad) {
      Float4 b[EACH_K];
      UNROLL_FOR (int j = 0; j < EACH_K; ++j) b[j] = k.quads[k_row(j)][quad];
      UNROLL_FOR (int i = 0; i < EACH_Q; ++i) {
        const auto a = q.quads[q_row(i)][quad];
        UNROLL_FOR (int d = 0; d < 4; ++d)
          UNROLL_FOR (int j = 0; j < EACH_K; ++j) scores[i][j] += a[d] * b[j][d];
      }
      sched_barrier();
    }
    group_barrier();
  }

  UNROLL_FOR (auto& of_row : scores)
    UNROLL_FOR (float& score : of_row) score *= scale;
  if (p.softcap > 0) {
    UNROLL_FOR (auto& of_row : scores)
      UNROLL_FOR (float& score : of_row) score = capped(score, p.softcap);
  }
  UNROLL_FOR (int i = 0; i < EACH_Q; ++i) {
    int* keys = p.lut + (first_index + q_row(i)) * g.nk + first_k;
    UNROLL_FOR (int j = 0; j < EACH_K; ++j) {
      const u32 key = score_to_key(scores[i][j]);
      if (q_row(i) < q_rows && k_row(j) < k_rows) keys[k_row(j)] = key;
    }
  }
}

}  // namespace sparge
