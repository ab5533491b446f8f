// The backward pass's main loop for CDNA, RDNA and NVIDIA's mma.sync. A workgroup has one own
// block, and each of its waves WAVE_ROWS of the rows.
//
// With own operands X0, X1 and streamed operands Y0, Y1, each tile takes these products:
//   S = X0 Y0^T      dP = X1 Y1^T      dX1 += P Y1      dX0 += dS Y0
// The first two are as the forward pass's Q K^T, and the others as its P V.
#pragma once
#include "attention/warp/output.h"
#include "attention/warp/rows.h"
#include "backward/output.h"
#include "backward/scores.h"
#include "backward/warp/pipeline.h"

namespace sparge {

template <class Config>
class BackwardLoop {
  static constexpr Element ELEMENT = Config::ELEMENT;
  static constexpr bool OWNS_KEYS = Config::OWNS_KEYS;
  static constexpr bool SUMS_FIRST = Config::SUMS_FIRST, SUMS_SECOND = Config::SUMS_SECOND;
  using Mma = WarpMma<Config::WAVE_ROWS, ELEMENT>;
  using Layout = typename Mma::Layout;
  using Operand = typename Mma::Operand;
  using Sums = typename Mma::template Sums<ELEMENT>;
  using Pipeline = StreamPipeline<Config>;
  using Tiles = typename Pipeline::Tiles;
  static constexpr int SCORES = Config::COLUMNS * Config::WAVE_ROWS / WAVE;
  using Tile = TileScores<Config, Layout, SCORES>;
  using Values = typename Tile::Values;
  static constexpr int LOOKAHEAD = Pipeline::LOOKAHEAD, DEPTH = Mma::VECS * VEC_ELEMENTS;
  static constexpr int QK_STEPS = Config::QK_DIM / DEPTH;
  static constexpr int STEPS = QK_STEPS + SUMS_FIRST * Config::V_DIM / DEPTH;

 public:
  DEVICE BackwardLoop(const BackwardParams& p, const BackwardWork& work) : p_(p), work_(work) {}

  DEVICE void run() {
    BackwardWalk<Config> walk(p_, work_);
    Tiles tiles;
    UNROLL_1_FOR (int i = 0; i < LOOKAHEAD; ++i) advance(tiles, walk.next(p_));
    UNROLL_FOR (int i = 0; i < LOOKAHEAD; ++i) tiles[i] = tiles[i + 1];
    load_own(walk.own(), tiles[0].kept);
    Pipeline pipeline(p_, tiles);
    Values lse, delta;
    if (!OWNS_KEYS) lse = stats(p_.stats.lse, tiles[0]), delta = stats(p_.stats.delta, tiles[0]);

    pin_sums();
    // With no real tile it takes the empty one, since a way around the loop would make LLVM move
    // the sums between register files in each iteration.
    do {
      tiles[LOOKAHEAD] = walk.next(p_);
      const BackwardTile& tile = tiles[0];
      typename Tile::Scores scores, dp;
      typename Tile::Words p, ds;
      if (OWNS_KEYS) lse = stats(p_.stats.lse, tile);
      multiply_own<0>(scores, pipeline, tiles);
      Tile::exp(reload_params(p_), tile, tile.flags, lse, scores, p);
      if constexpr (SUMS_FIRST) {
        if (OWNS_KEYS) delta = stats(p_.stats.delta, tile);
        multiply_own<1>(dp, pipeline, tiles);
        Tile::find_ds(scores, dp, delta, ds);
      }
      if constexpr (SUMS_SECOND) accumulate<1>(second_sums_, p, pipeline, tiles);
      if constexpr (SUMS_FIRST) accumulate<0>(first_sums_, ds, pipeline, tiles);
      UNROLL_FOR (int i = 0; i < LOOKAHEAD; ++i) tiles[i] = tiles[i + 1];
    } while (!(tiles[0].flags & LAST_TILE));
    pin_sums();
    if constexpr (SUMS_FIRST) store(0, first_sums_);
    if constexpr (SUMS_SECOND) store(1, second_sums_);
  }

 private:
  DEVICE static void advance(Tiles& tiles, const BackwardTile& next) {
    UNROLL_FOR (int i = 0; i < LOOKAHEAD; ++i) tiles[i] = tiles[i + 1];
    tiles[LOOKAHEAD] = next;
  }

  // Before and after the loop, or LLVM would keep them in other registers than the products do.
  DEVICE void pin_sums() {
    if constexpr (SUMS_FIRST)
      UNROLL_FOR (Sums& sums : first_sums_) pin_accumulator<Config::WAVES_PER_SIMD == 1>(sums);
    if constexpr (SUMS_SECOND)
      UNROLL_FOR (Sums& sums : second_sums_) pin_accumulator<Config::WAVES_PER_SIMD == 1>(sums);
  }

  // A row past the end repeats the last one, and its sums are dropped. With no tile, all are zeros.
  DEVICE void load_own(const OwnBlock<OWNS_KEYS>& own, bool has_tiles) {
    const Geometry& g = p_.geometry;
    const Sequence sequence = sequence_of<Config::MASKED>(g, own.batch);
    const int start = OWNS_KEYS ? sequence.k_start : sequence.q_start;
    const int end = OWNS_KEYS ? KvLayout::end_key<Config>(g, sequence) : sequence.sq;
    UNROLL_FOR (int step = 0; step < STEPS; ++step) {
      const int operand = step >= QK_STEPS, first_vec = (step - operand * QK_STEPS) * Mma::VECS;
      const int full_columns = (operand ? Config::V_DIM : Config::QK_DIM) - 64;
      const auto address = [&](int row, int in_step) {
        const int token = min(own.first + Layout::query(row), end - 1);
        const int column = (first_vec + in_step) * VEC_ELEMENTS;
        const bool exists = first_vec * VEC_ELEMENTS < full_columns || column < p_.dims[operand];
        return exists ? token_address(p_.own[operand], own.batch, own.head, token, start) + column
                      : nullptr;
      };
      own_.keep(step, has_tiles ? Mma::load(address) : typename Mma::Words{});
    }
  }

  DEVICE Values stats(const float* all, const BackwardTile& tile) const {
    return Values(
        as_global(all + first_query_stat(p_, tile.batch, tile.q_head) + tile.first_query));
  }

  // scores = X Y^T
  template <int OPERAND>
  DEVICE void multiply_own(float (&scores)[SCORES], Pipeline& pipeline, const Tiles& tiles) const {
    constexpr int GROUPS = Config::COLUMNS / Mma::SIDE;
    Sums sums[GROUPS] = {};
    typename Mma::Rows x;
    pipeline.template for_each_row_operand<OPERAND>(tiles, [&](int step, const Operand& y) {
      if (step % GROUPS == 0) x = own_.rows(OPERAND * QK_STEPS + step / GROUPS);
      Mma::template multiply<ELEMENT, ELEMENT>(sums[step % GROUPS], y, x);
    });
    UNROLL_FOR (int i = 0; i < SCORES; ++i) scores[i] = element(sums, i);
  }

  // sums += weights Y
  template <int OPERAND, int GROUPS>
  DEVICE static void accumulate(Sums (&sums)[GROUPS], const typename Tile::Words& weights,
                                Pipeline& pipeline, const Tiles& tiles) {
    typename Mma::Rows x;
    pipeline.template for_each_column_operand<OPERAND>(tiles, [&](int step, const Operand& y) {
      if (step % GROUPS == 0) {
        typename Mma::Words words;
        UNROLL_FOR (int i = 0; i < Mma::WORDS; ++i)
          words[i] = weights[step / GROUPS * Mma::WORDS + i];
        x = Mma::as_rows(words);
      }
      Mma::template multiply<ELEMENT, ELEMENT>(sums[step % GROUPS], y, x);
    });
  }

  template <int GROUPS>
  DEVICE void store(int operand, const Sums (&sums)[GROUPS]) const {
    using Run = Vector<float, Pipeline::Columns::CONTIGUOUS>;
    const BackwardParams& p = reload_params(p_);
    UNROLL_FOR (int row = 0; row < Layout::ROWS; ++row) {
      const auto result = GradientRow::of_work<Config>(p, work_, operand, Layout::query(row));
      store_row<ELEMENT, Layout, typename Pipeline::Columns>(result.to, p.dims[operand], sums, row,
                                                             result.factor, [](u32, Run&) {});
    }
  }

  const BackwardParams& p_;
  const BackwardWork work_;
  WaveRows<Mma, Pipeline, Config::WAVES, STEPS, Config::REGISTER_STEPS> own_;
  Sums first_sums_[SUMS_FIRST ? Config::QK_DIM / Mma::SIDE : 1] = {};
  Sums second_sums_[SUMS_SECOND ? Config::V_DIM / Mma::SIDE : 1] = {};
};

}  // namespace sparge
