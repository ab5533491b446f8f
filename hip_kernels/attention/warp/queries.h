// A wave's queries.
#pragma once
#include "attention/warp/kv_pipeline.h"
#include "attention/warp/rows.h"

namespace sparge {

template <class Config>
class Queries {
  using Mma = typename KvPipeline<Config>::Mma;
  using Layout = typename Mma::Layout;
  static constexpr int COLUMNS = Mma::VECS * VEC_ELEMENTS;
  static constexpr int IN_REGISTERS = Config::Q_REGISTER_STEPS * 16 / COLUMNS;
  static constexpr int STEPS = QK_COLUMNS<Config> / COLUMNS, PANEL_STEPS = 64 / COLUMNS;

 public:
  DEVICE Queries(const StridedAttentionParams& params, const QBlock& q_block,
                 const Sequence& sequence) {
    constexpr bool IN_SPANS = IN_QUANTIZED_SPANS<Config, Config::QK_ELEMENT>;
    const Geometry& g = params.common.geometry;
    const HeadRows head = query_rows<Config>(params, q_block, sequence);
    const Vec128* rows[Layout::ROWS];
    UNROLL_FOR (int row = 0; row < Layout::ROWS; ++row) {
      // A query past the end repeats the last one, and its results are dropped.
      const int query = min(Layout::query(row), sequence.sq - 1 - q_block.first_query(g));
      const u32 token = Config::KEY_LISTS
                            ? q_block.token(g, params.common.q_order, query, sequence.sq)
                            : q_block.first_query(g) + query;
      const u32 in_core_matrix = IN_SPANS ? token % CORE_ROWS : 0;
      rows[row] =
          reinterpret_cast<const Vec128*>(head.first + u64(token - in_core_matrix) * head.stride) +
          in_core_matrix;
    }
    UNROLL_FOR (int step = 0; step < STEPS; ++step) {
      const auto address = [&](int row, int in_step) {
        const int vec = step * Mma::VECS + in_step;
        const bool exists = step < STEPS - PANEL_STEPS || vec * VEC_ELEMENTS < head.columns;
        return exists ? rows[row] + vec * (IN_SPANS ? CORE_ROWS : 1) : nullptr;
      };
      rows_.keep(step, Mma::load(address));
    }
  }

  DEVICE typename Mma::Rows rows(int step) const { return rows_.rows(step); }

 private:
  WaveRows<Mma, KvPipeline<Config>, Config::WAVES, STEPS, IN_REGISTERS> rows_;
};

}  // namespace sparge
