// A wave's queries. It keeps the first Q_REGISTER_STEPS of their depth in registers, and each
// thread keeps its own words of the others in shared memory.
#pragma once
#include "attention/warp/kv_pipeline.h"

namespace sparge {

template <class Config>
class Queries {
  using Mma = WarpMmaFor<Config>;
  using Layout = typename Mma::Layout;
  static constexpr int THREADS = Config::WAVES * WAVE, COLUMNS = Mma::VECS * VEC_ELEMENTS;
  static constexpr int IN_REGISTERS = Config::Q_REGISTER_STEPS * 16 / COLUMNS;
  static constexpr int STEPS = QK_COLUMNS<Config> / COLUMNS, PANEL_STEPS = 64 / COLUMNS;
  static constexpr int VECS = Mma::WORDS / 4;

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
      keep(step, Mma::load(address));
    }
  }

  DEVICE typename Mma::Rows rows(int step) const {
    if (step < IN_REGISTERS) return registers_[step];
    typename Mma::Words words;
    UNROLL_FOR (int i = 0; i < VECS; ++i) {
      const Vec128 vec = shared(step, i);
      UNROLL_FOR (int j = 0; j < 4; ++j) words[4 * i + j] = vec[j];
    }
    return Mma::as_rows(words);
  }

 private:
  DEVICE void keep(int step, const typename Mma::Words& words) {
    if (step < IN_REGISTERS) registers_[step] = Mma::as_rows(words);
    else
      UNROLL_FOR (int i = 0; i < Mma::WORDS; i += 4)
        shared(step, i / 4) = {words[i], words[i + 1], words[i + 2], words[i + 3]};
  }

  DEVICE static Vec128& shared(int step, int vec) {
    constexpr int COUNT = max((STEPS - IN_REGISTERS) * VECS * THREADS, 1);
    Vec128* const all = KvPipeline<Config>::template spare<Vec128, COUNT>();
    return all[((step - IN_REGISTERS) * VECS + vec) * THREADS + thread_index()];
  }

  typename Mma::Rows registers_[max(IN_REGISTERS, 1)];
};

}  // namespace sparge
