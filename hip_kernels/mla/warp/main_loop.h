// MLA's main loop on CDNA. A workgroup computes one split for one group of rows.
//
// One wave cannot hold Q and the output for 32 rows. So two waves share the rows, with half the
// columns of both each. They add their partial S through LDS, and compute the same softmax.
#pragma once
#include "arch/amd_main_loop.h"
#include "attention/warp/output.h"
#include "mla/epilogue.h"
#include "mla/warp/staging.h"

namespace sparge::mla {

struct Layout : AccumulatorLayout {
  DEVICE static int first_row() { return uniform(thread_index() / WAVE) / 2 * MMA_SIDE; }
  DEVICE static int query(int) { return first_row() + mma_row(); }
};

template <class Config>
class MainLoop {
  static constexpr Element ELEMENT = Config::ELEMENT;
  static constexpr int QK_DIM = Config::QK_DIM, Q_STEPS = QK_DIM / 2 / MMA_DEPTH;
  using Tile = Tokens<Config>;
  using Scores = float[MMA_REGISTERS];

 public:
  DEVICE MainLoop(const MlaParams& params, const RowGroup& rows, const KeySplit& split)
      : p_(params), rows_(rows), split_(split),
        softmax_(logit_scale(params), LOG_GAIN_FOR<ELEMENT>) {}

  // While tile i is multiplied, three loads are in flight: the tokens of tile i + 1, the pages of
  // tile i + 2 and the entries of tile i + 3. So an iteration waits for memory only once.
  DEVICE void run() {
    const KeyList<CacheFormat<Config>> keys(p_, split_, rows_.list);
    const auto entry_in = [&](int first) { return keys.entry(first, Tile::lane_key()); };
    const bool has_rows = Layout::first_row() < rows_.count;
    const int start = split_.first_key, first_entry = entry_in(start);
    int entry = entry_in(start + KEYS), later = entry_in(start + 2 * KEYS);
    int page = keys.page(start + KEYS, entry);
    Tile tile;
    tile.load(keys.find(start, first_entry));
    load_queries();
    for (int first = start; first < split_.end_key; first += KEYS) {
      tile.store();
      const Token token = keys.token(first + KEYS, entry, page);
      entry = opaque(later);
      page = keys.page(first + 2 * KEYS, entry);
      later = entry_in(first + 3 * KEYS);
      tile.load(token);
      group_barrier();
      Scores scores;
      if (has_rows) qk(scores);
      group_barrier();
      if (has_rows) {
        add_partner(scores);
        softmax_and_pv(scores, keys.causal_end(first));
      }
      group_barrier();
    }
    store(reload_params(p_));
  }

 private:
  DEVICE static int half() { return uniform(thread_index() / WAVE) % 2; }
  DEVICE static int first_depth() { return half() * QK_DIM / 2; }

  DEVICE static auto& partial_scores() {
    SHARED Float4 of_threads[MMA_REGISTERS / 4][THREADS];
    return of_threads;
  }

  // A row past the group's end repeats the last.
  DEVICE void load_queries() {
    const int row = min(Layout::query(0), rows_.count - 1);
    const Fragment* const vecs =
        reinterpret_cast<const Fragment*>(query_address(p_, split_.sequence, rows_.first + row));
    UNROLL_FOR (int step = 0; step < Q_STEPS; ++step)
      q_[step] = as_global(vecs + first_depth() / VEC_ELEMENTS + mma_half())[2 * step];
    // Wait for Q here. In the loop, that wait would also cover the next tile's loads every time.
    UNROLL_FOR (Fragment& vec : q_) asm volatile("" : "+v"(vec));
  }

  DEVICE void qk(Scores& scores) const {
    constexpr int PREFETCH = 4;  // LDS reads in flight
    Accumulator sums = {};
    Fragment keys[PREFETCH];
    UNROLL_FOR (int step = -PREFETCH; step < Q_STEPS; ++step) {
      Fragment& operand = keys[(step + PREFETCH) % PREFETCH];
      if (step >= 0) mfma_32x32<ELEMENT>(sums, operand, q_[step]);
      if (step + PREFETCH < Q_STEPS) operand = Tile::keys(first_depth(), step + PREFETCH);
      sched_barrier();
    }
    UNROLL_FOR (int i = 0; i < MMA_REGISTERS; ++i)
      partial_scores()[i / 4][thread_index()][i % 4] = scores[i] = sums[i];
  }

  DEVICE static void add_partner(Scores& scores) {
    UNROLL_FOR (int i = 0; i < MMA_REGISTERS; ++i)
      scores[i] += partial_scores()[i / 4][thread_index() ^ WAVE][i % 4];
  }

  DEVICE void softmax_and_pv(Scores& scores, int causal_end) {
    if (const u32 valid = Tile::valid(); ~valid || causal_end < KEYS)
      mask<Layout>(scores, valid, causal_end, rows_.first, p_.heads);
    float tile_max[1], offset[1];
    thread_row_max<Layout>(scores, tile_max);
    max_score_ = fmax(max_score_, tile_max[0]);
    softmax_.update_max(scores, offset);
    if (softmax_.must_rescale()) rescale_accumulators<true>(out_, softmax_);
    UNROLL_FOR (int key = 0; key < KEYS; key += MMA_DEPTH) {
      Fragment values[GROUPS], p;
      Tile::read_values(values, key, half() * HALF);
      UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; i += 2) {
        float* const x = scores + key / 2 + i;
        softmax_.exp(x[0], 0, offset), softmax_.exp(x[1], 0, offset);
        p[i / 2] = pack<ELEMENT, true>(x[0], x[1]);  // row_sum keeps any NaN.
      }
      UNROLL_FOR (int group = 0; group < GROUPS; ++group)
        mfma_32x32<ELEMENT>(out_[group], values[group], p);
    }
  }

  DEVICE void store(const MlaParams& p) {
    const auto stats = softmax_.finish();
    const int row = rows_.first + Layout::query(0);
    const bool exists = Layout::query(0) < rows_.count;
    const float max_score = Layout::reduce_row<FMax>(max_score_);
    const Output to = output_of(p, split_.sequence, split_.slot, row, exists);
    float out_scale = stats.inverse_sum[0], lse = stats.lse[0];
    if (!to.is_partial) finish_row(p, row, out_scale, lse);
    if (!exists) return;
    if (half() == 0 && mma_half() == 0) {
      *to.lse = lse;
      if (float* const max_logit = max_logit_of(p, to)) *max_logit = max_score * logit_scale(p);
    }
    UNROLL_FOR (int i = 0; i < MMA_REGISTERS; ++i) {
      const int vec = half() * HALF / VEC_ELEMENTS + Layout::first_column() + Layout::column_of(i);
      Float8 values;
      UNROLL_FOR (int group = 0; group < GROUPS; ++group)
        values[group] = out_[group][i] * out_scale;
      store_columns<ELEMENT>(to, vec * VEC_ELEMENTS, values);
    }
  }

  const MlaParams& p_;
  const RowGroup rows_;
  const KeySplit split_;
  OnlineSoftmax<Layout, false> softmax_;
  float max_score_ = minus_infinity();
  Fragment q_[Q_STEPS];
  Accumulator out_[GROUPS] = {};
};

}  // namespace sparge::mla
