// The warp that takes rows from the queue, walks their LUTs and starts every load.
#pragma once
#include "hopper/pipeline.h"

namespace sparge {

template <class Config>
class Producer {
  static constexpr int SPANS = Pipeline<Config>::SPANS;

  // A tile, and the head of K and V that it comes from.
  struct Source {
    Tile<SPANS> tile;
    int batch, kv_head;
  };

 public:
  DEVICE Producer(const HopperAttentionParams& params, Pipeline<Config>& pipeline)
      : params_(params), pipeline_(pipeline) {}

  DEVICE void run() {
    const AttentionParams& p = params_.common;
    const Geometry& g = p.geometry;
    Source previous = {{NO_MORE}};
    const int rows = count_rows(g);
    for (int ticket = group_index(); ticket < rows; ticket = next_ticket(p.queue, ticket)) {
      const int index = scheduled_row(p.queue, ticket);
      const Row row = Row::at(g, index);
      const int kv_head = row.kv_head(g);
      // Q in registers frees its buffer early. Otherwise it is in use until the row before ends,
      // and K and V must not wait behind it.
      if (Config::Q_IN_REGISTERS) load_q(index, row);
      TileWalk<Config::STAND_INS, SPANS> walk(p, row);
      do {
        const Source source = {walk.next(g), row.batch, kv_head};
        load_k(source, index);
        if (!(previous.tile.flags & NO_MORE)) load_v(previous);
        if (!Config::Q_IN_REGISTERS && (source.tile.flags & FIRST_OF_ROW)) load_q(index, row);
        previous = source;
      } while (!(previous.tile.flags & LAST_OF_ROW));
    }
    announce_end();
    load_v(previous);
  }

 private:
  DEVICE int free_slot() {
    const auto at = ring_.take();
    pipeline_.slots[at.slot].released.wait(at.parity ^ 1);
    return at.slot;
  }

  // Fills `to` with runs of SPAN tokens.
  template <int DIM, int RUNS>
  DEVICE static void load(SharedMatrix<RUNS * SPAN> to, const TensorMap& from, int batch, int head,
                          const int (&first_token)[RUNS], Barrier& filled) {
    filled.arrive_expecting(RUNS * SPAN * DIM * sizeof(u16));
    UNROLL for (int run = 0; run < RUNS; ++run)
      UNROLL for (int column = 0; column < DIM; column += to.PANEL_COLUMNS)
        load_box(to.address + to.offset(run * SPAN, column), from, batch, head, first_token[run],
                 column, filled);
  }

  DEVICE void load_q(int index, const Row& row) {
    pipeline_.q.released.wait(q_.take().parity ^ 1);
    int first_query[Config::WARPGROUPS];
    UNROLL for (int i = 0; i < Config::WARPGROUPS; ++i)
      first_query[i] = row.first_query(params_.common.geometry) + i * MMA_ROWS;
    if (elected()) {
      pipeline_.q_row = index;
      load<Config::QK_DIM>(pipeline_.q_matrix(), params_.q, row.batch, row.head, first_query,
                           pipeline_.q.filled);
    }
  }

  DEVICE void load_k(const Source& source, int row) {
    const int slot = free_slot();
    if (elected()) {
      pipeline_.tiles[slot] = source.tile;
      if (Config::STAND_INS && (source.tile.flags & OF_MEANS))
        load_bytes(pipeline_.log_weights[slot], log_weights_of(params_.common, row, source.tile),
                   Config::TILE_KEYS * sizeof(u16), pipeline_.slots[slot].filled);
      load<Config::QK_DIM>(pipeline_.matrix(slot), params_.k, source.batch, source.kv_head,
                           source.tile.first_key, pipeline_.slots[slot].filled);
    }
  }

  DEVICE void load_v(const Source& source) {
    const int slot = free_slot();
    if (elected())
      load<Config::V_DIM>(pipeline_.matrix(slot), params_.v, source.batch, source.kv_head,
                          source.tile.first_key, pipeline_.slots[slot].filled);
  }

  DEVICE void announce_end() {
    const int slot = free_slot();
    if (elected()) {
      pipeline_.tiles[slot].flags = NO_MORE;
      pipeline_.slots[slot].filled.arrive();
    }
  }

  const HopperAttentionParams& params_;
  Pipeline<Config>& pipeline_;
  Cursor<Config::SLOTS> ring_;
  Cursor<1> q_;
};

}  // namespace sparge
