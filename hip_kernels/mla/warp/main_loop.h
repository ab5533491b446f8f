// MLA's main loop on CDNA. A workgroup computes one piece for one group of rows.
//
// A wave could not hold the whole queries and outputs of 32 rows. So two waves share them: each has
// half of the columns of both. They add their dot products through LDS, and take the same softmax.
#pragma once
#include "arch/cdna/launch.h"
#include "mla/warp/staging.h"
#include "attention/warp/output.h"
#include "mla/epilogue.h"

namespace sparge::mla {

struct Layout : AccumulatorLayout {
  DEVICE static int first_row() { return uniform(thread_index() / WAVE) / 2 * MMA_SIDE; }
  DEVICE static int query(int) { return first_row() + mma_row(); }
};

template <class Config>
class MainLoop {
  static constexpr Element ELEMENT = Config::ELEMENT;
  static constexpr int Q_STEPS = QK_DIM / 2 / MMA_DEPTH;
  using Softmax = OnlineSoftmax<Layout, false>;
  using Tile = Tokens<Config>;
  using Scores = float[MMA_REGISTERS];

 public:
  DEVICE MainLoop(const MlaParams& params, const RowGroup& rows, const Piece& piece)
      : p_(params), rows_(rows), piece_(piece),
        softmax_(params.scale, LOG_GAIN_FOR<ELEMENT>) {}

  // While a tile is multiplied, three loads are on their way: the next tile's tokens, the pages of
  // the one after it, and the entries of the one after that. So a turn waits for memory only once.
  DEVICE void run() {
    const KeyList keys(p_, piece_, rows_.list);
    const auto entry_in = [&](int first) { return keys.entry(first + Tile::own_key()); };
    const bool has_rows = Layout::first_row() < rows_.count;
    const int first_entry = entry_in(piece_.first_key);
    int entry = entry_in(piece_.first_key + KEYS), later = entry_in(piece_.first_key + 2 * KEYS);
    int page = keys.page(entry);
    Tile tile;
    tile.load(keys.find(first_entry));
    load_queries();
    for (int first = piece_.first_key; first < piece_.end_key; first += KEYS) {
      tile.store();
      const u8* const token = keys.token(entry, page);
      entry = opaque(later);
      page = keys.page(entry);
      later = entry_in(first + 3 * KEYS);
      tile.load(token);
      group_barrier();
      Scores scores;
      if (has_rows) multiply_keys(scores);
      group_barrier();
      if (has_rows) {
        add_partner(scores);
        add_values(scores, keys.room(first));
      }
      group_barrier();
    }
    store(read_again<MlaParams>());
  }

 private:
  DEVICE static int half() { return uniform(thread_index() / WAVE) % 2; }
  DEVICE static int first_depth() { return half() * QK_DIM / 2; }

  DEVICE static auto& partial_dots() {
    SHARED Vector<float, 4> of_threads[MMA_REGISTERS / 4][THREADS];
    return of_threads;
  }

  // A row past the group's end repeats the last.
  DEVICE void load_queries() {
    const int row = lesser(Layout::query(0), rows_.count - 1);
    const Cell* const cells =
        reinterpret_cast<const Cell*>(query_address(p_, piece_.sequence, rows_.first + row));
    UNROLL for (int step = 0; step < Q_STEPS; ++step)
      q_[step] = in_memory(cells + first_depth() / CELL + mma_half())[2 * step];
    // Waited for in the loop, they would take the next tile's loads along in every turn.
    UNROLL for (Cell& cell : q_) asm volatile("" : "+v"(cell));
  }

  DEVICE void multiply_keys(Scores& scores) const {
    constexpr int AHEAD = 4;  // Operands on their way from LDS
    Accumulator sums = {};
    Cell keys[AHEAD];
    UNROLL for (int step = -AHEAD; step < Q_STEPS; ++step) {
      Cell& operand = keys[(step + AHEAD) % AHEAD];
      if (step >= 0) multiply_add<ELEMENT>(sums, operand, q_[step]);
      if (step + AHEAD < Q_STEPS) operand = Tile::keys(first_depth(), step + AHEAD);
      end_batch();
    }
    UNROLL for (int i = 0; i < MMA_REGISTERS; ++i)
      partial_dots()[i / 4][thread_index()][i % 4] = scores[i] = sums[i];
  }

  DEVICE static void add_partner(Scores& scores) {
    UNROLL for (int i = 0; i < MMA_REGISTERS; ++i)
      scores[i] += partial_dots()[i / 4][thread_index() ^ WAVE][i % 4];
  }

  DEVICE void add_values(Scores& scores, int room) {
    if (const u32 found = Tile::found(); ~found || room < KEYS)
      mask<Layout>(scores, found, room, rows_.first, p_.heads);
    float top[1], offset[1];
    find_own_maxima<Layout>(scores, top);
    top_ = max_number(top_, top[0]);
    softmax_.follow_maxima(scores, offset);
    if (softmax_.must_rescale()) rescale_accumulators<true>(out_, softmax_);
    UNROLL for (int key = 0; key < KEYS; key += MMA_DEPTH) {
      Cell values[GROUPS], weights;
      Tile::read_values(values, key, half() * HALF);
      UNROLL for (int i = 0; i < CELL; i += 2) {
        float* const x = scores + key / 2 + i;
        softmax_.weigh(x[0], 0, offset), softmax_.weigh(x[1], 0, offset);
        weights[i / 2] = pack<ELEMENT, true>(x[0], x[1]);  // The sum keeps any NaN.
      }
      UNROLL for (int group = 0; group < GROUPS; ++group)
        multiply_add<ELEMENT>(out_[group], values[group], weights);
    }
  }

  DEVICE void store(const MlaParams& p) {
    const auto totals = softmax_.finish();
    const int row = rows_.first + Layout::query(0);
    const bool exists = Layout::query(0) < rows_.count;
    const float share = store_totals(p, piece_.sequence, piece_.slot, row,
                                     exists && half() == 0 && mma_half() == 0,
                                     totals.inverse_sum[0], totals.lse[0],
                                     Layout::across_row<Top>(top_));
    const Destination to = destination(p, piece_.sequence, piece_.slot, row, exists);
    if (!exists) return;
    UNROLL for (int i = 0; i < MMA_REGISTERS; ++i) {
      const int chunk = half() * HALF / CELL + Layout::first_column() + Layout::column_of(i);
      Vector<float, CELL> values;
      UNROLL for (int group = 0; group < GROUPS; ++group) values[group] = out_[group][i] * share;
      store_columns<ELEMENT>(to, chunk * CELL, values);
    }
  }

  const MlaParams& p_;
  const RowGroup rows_;
  const Piece piece_;
  Softmax softmax_;
  float top_ = minus_infinity();
  Cell q_[Q_STEPS];
  Accumulator out_[GROUPS] = {};
};

}  // namespace sparge::mla
