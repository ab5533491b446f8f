// Scores of pooled Q against pooled K, summed left to right as in host_ref/selection.py.
#pragma once
#include "arch/wave.h"
#include "attention/block_info.h"
#include "select/meansim/score_row.h"
#include "select/params.h"

namespace sparge {

constexpr int SCORE_THREADS = 128;
constexpr int LARGE_TILE_GROUPS = SHARED_KIB > 100 ? 4 : 3;  // On an SM, at 28 KiB each
// The Q blocks and the K blocks that a workgroup scores
constexpr int LARGE_TILE_Q = 64, LARGE_TILE_K = 128, SMALL_TILE_Q = 16, SMALL_TILE_K = 64;

constexpr float CDF_SIMILARITY = 0.6f;  // What simthreshd1=None means with a CDF

DEVICE float simthreshd1_of(const BlockMapParams& p, int head) {
  const float given = value_at(p.simthreshd1, head);
  return given == given ? given : value_at(p.topk, head) > 0 ? minus_infinity() : CDF_SIMILARITY;
}

// The scores lie in the LUT's memory.
DEVICE float* scores_of(const BlockMapParams& p, i64 q_block) {
  return reinterpret_cast<float*>(p.lut) + q_block * p.geometry.nk;
}

// A NaN becomes the lowest score.
DEVICE float finite(float score) { return fclamp(score, LOWEST_FLOAT, -LOWEST_FLOAT); }

// Added to a K block's scores, this takes it out of the candidates unless it is similar.
DEVICE float similarity_term(const BlockMapParams& p, i64 k_block, int head) {
  return p.pooled_k.similarity[k_block] > simthreshd1_of(p, head) ? 0 : no_candidate();
}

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

// One wave writes the scores of a short map row. Each lane later reads only its own.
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
    scores_of(p, index)[block] =
        finite(score) + similarity_term(p, first_k_block + block, q_block.head);
  }
}

// COLUMNS columns of ROWS pooled rows, in shared memory. Column d of a quad lies at d ^ SWAP.
template <int ROWS, int COLUMNS, int SWAP>
struct PooledTile {
  static constexpr int QUADS = COLUMNS / 4;
  Float4 quads[ROWS][QUADS + 1];  // Padded against bank conflicts

  // Rows from `rows` on repeat the last real one.
  template <int DIM>
  DEVICE void load(const float* first_row, int rows) {
    const u32 row = thread_index() / QUADS, quad = thread_index() % QUADS;
    const u32 own = row * (DIM / 4) + quad, last = (rows - 1) * (DIM / 4) + quad;
    UNROLL_FOR (u32 first = 0; first < ROWS; first += SCORE_THREADS / QUADS) {
      const Float4 x =
          reinterpret_cast<const Float4*>(first_row)[min(own + first * (DIM / 4), last)];
      quads[first + row][quad] = {x[SWAP], x[1 ^ SWAP], x[2 ^ SWAP], x[3 ^ SWAP]};
    }
  }
};

// One workgroup writes one tile of scores.
template <class Config, int TILE_Q, int TILE_K>
DEVICE void score_tile(const BlockMapParams& p) {
  constexpr int DIM = Config::DIM, K_THREADS = 16, EACH_K = TILE_K / K_THREADS;
  constexpr int Q_THREADS = SCORE_THREADS / K_THREADS, EACH_Q = TILE_Q / Q_THREADS;
  // Narrow enough for several workgroups to share a compute unit.
  constexpr int COLUMNS = SHARED_KIB > 64 || TILE_K < LARGE_TILE_K ? 32 : 16;
  // A quad is loaded into four consecutive registers, and NVIDIA's even and odd ones are two banks.
  // With Q's columns swapped in pairs, the factors of a product never share one.
  SHARED PooledTile<TILE_Q, COLUMNS, 1> q;
  SHARED PooledTile<TILE_K, COLUMNS, 0> k;

  const Geometry& g = p.geometry;
  const u32 q_tiles = ceil_div(g.nq, TILE_Q), k_tiles = ceil_div(g.nk, TILE_K);
  const int first_k = group_index() % k_tiles * TILE_K;
  const int first_q = group_index() / k_tiles % q_tiles * TILE_Q;
  const i64 first_index = group_index() / k_tiles / q_tiles * g.nq + first_q;
  const int q_rows = min(TILE_Q, g.nq - first_q), k_rows = g.nk - first_k;
  const QBlock q_block = QBlock::at(g, first_index);
  const BlockInfo info = BlockInfo::of_several<Config::TOKEN_MASK>(g, q_block, q_rows);
  if (first_k >= info.end_block || first_k + TILE_K <= info.first_block) return;
  const i64 first_k_block = q_block.batch_kv_head(g) * g.nk + first_k;
  const float scale = scale_of(p, q_block);
  SHARED float terms[TILE_K];
  if (const int j = thread_index(); j < TILE_K)
    terms[j] = similarity_term(p, first_k_block + min(j, k_rows - 1), q_block.head);

  const auto q_row = [](int i) { return int(thread_index() / K_THREADS) + i * Q_THREADS; };
  const auto k_row = [](int j) { return int(thread_index() % K_THREADS) + j * K_THREADS; };
  float scores[EACH_Q][EACH_K] = {};
  UNROLL_1_FOR (int column = 0; column < DIM; column += COLUMNS) {
    q.template load<DIM>(p.pooled_q.rows + first_index * DIM + column, q_rows);
    k.template load<DIM>(p.pooled_k.rows + first_k_block * DIM + column, k_rows);
    group_barrier();
    UNROLL_1_FOR (int quad = 0; quad < COLUMNS / 4; ++quad) {
      Float4 b[EACH_K];
      UNROLL_FOR (int j = 0; j < EACH_K; ++j) b[j] = k.quads[k_row(j)][quad];
      UNROLL_FOR (int i = 0; i < EACH_Q; ++i) {
        const auto a = q.quads[q_row(i)][quad];
        UNROLL_FOR (int d = 0; d < 4; ++d)
          UNROLL_FOR (int j = 0; j < EACH_K; ++j) scores[i][j] += a[d ^ 1] * b[j][d];
        sched_barrier();
      }
    }
    group_barrier();
  }

  float* to = scores_of(p, first_index + q_row(0)) + first_k + k_row(0);
  UNROLL_FOR (int i = 0; i < EACH_Q; ++i, to += Q_THREADS * g.nk) {
    UNROLL_FOR (float& score : scores[i]) score *= scale;
    if (p.softcap > 0)
      UNROLL_FOR (float& score : scores[i]) score = capped(score, p.softcap);
    UNROLL_FOR (int j = 0; j < EACH_K; ++j) {
      const float score = finite(scores[i][j]) + terms[k_row(j)];
      if (q_row(i) < q_rows && k_row(j) < k_rows) to[j * K_THREADS] = score;
    }
  }
}

}  // namespace sparge
