// The warp, or warpgroup, that finds a worker's tiles and loads their operands.
//
// The two workgroups of a cluster take tiles side by side, and each loads half of x for both.
#pragma once
#include "gemm/sm90/pipeline.h"
#include "arch/copy/tma.h"
#include "arch/sm90/roles.h"

namespace sparge::gemm {

template <class Config>
class Producer {
  using Ring = Pipeline<Config>;
  static constexpr int CLUSTER = Config::CLUSTER, BOX = 64, BOX_BYTES = BOX * STEP_BYTES;
  static constexpr int BAND = 16;

 public:
  DEVICE Producer(const Sm90GemmParams& params, Ring& pipeline)
      : params_(params), p_(params.common), pipeline_(pipeline) {}

  DEVICE void run() {
    TileWalk<TILE_ROWS, CLUSTER * TILE_COLUMNS, BAND> walk(p_);
    for (u32 ticket = group_index() / CLUSTER;; ticket += p_.workers) {
      Tile tile = walk.find(ticket);
      tile.first_column += rank() * TILE_COLUMNS;
      const int steps = tile.rows ? tile.count_steps<Config>(p_) : 0;
      for (int step = 0; step < greater(steps, 1); ++step) {
        const int slot = ring_.take_released(pipeline_.slots);
        const bool leads = thread_index() % WARPGROUP == 0;
        if (leads && step == 0) pipeline_.tiles[slot] = tile;
        if (steps && is_first_warp() && elected()) start_tma(slot, tile, step);
        if (steps && Ring::PRODUCER_WARPS > 1) stage(slot, tile, step);
        __syncwarp();
        pipeline_.slots[slot].filled.arrive_if(lane_index() == 0);
      }
      if (!tile.rows) return;
    }
  }

 private:
  DEVICE static int rank() { return u32(group_index()) % CLUSTER; }
  DEVICE static bool is_first_warp() {
    return Ring::PRODUCER_WARPS == 1 || thread_index() % WARPGROUP < WAVE;
  }

  DEVICE void start_tma(int slot, const Tile& tile, int step) const {
    constexpr int WEIGHT_BOXES = Ring::WEIGHTS_BY_TMA * TILE_COLUMNS / BOX;
    Barrier& filled = pipeline_.slots[slot].filled;
    const int x_boxes = Ring::X_BY_TMA * ceil_div(tile.rows, BOX), depth = step * BOX;
    filled.expect((x_boxes + WEIGHT_BOXES) * BOX_BYTES);
    UNROLL for (int box = 0; box < CONSUMERS; ++box) {
      const u32 to = shared_address(pipeline_.x[slot]) + box * BOX_BYTES;
      const int row = tile.first_row + box * BOX;
      if (box >= x_boxes) continue;
      if (CLUSTER == 1) load_box(to, params_.x, 0, 0, row, depth, filled);
      else if (box == rank()) load_box_for_pair(to, params_.x, row, depth, filled);
    }
    UNROLL for (int box = 0; box < WEIGHT_BOXES; ++box) {
      const u32 to = shared_address(pipeline_.weights[slot]) + box * BOX_BYTES;
      const int column = tile.first_column + box * BOX;
      if (Ring::WEIGHTS_ARE_TRANSPOSED)
        load_box(to, params_.weights, 0, tile.weight, depth, column, filled);
      else
        load_box(to, params_.weights, 0, tile.weight, column, depth, filled);
    }
  }

  DEVICE void stage(int slot, const Tile& tile, int step) const {
    if constexpr (!Ring::X_BY_TMA)
      stage<TILE_ROWS, Config::X_ACCESS>(slab_of_x<Config>(p_, tile, step), pipeline_.x[slot]);
    if constexpr (!Ring::WEIGHTS_BY_TMA)
      stage<TILE_COLUMNS, Config::WEIGHT_ACCESS>(slab_of_weights<Config>(p_, tile, step),
                                                  pipeline_.weights[slot]);
    fence_for_async_reads();
  }

  template <int ROWS, int READING>
  DEVICE static void stage(const Slab& from, Vec128* to) {
    using Own = Piece<Config, ROWS, WARPGROUP, READING>;
    constexpr int AT_ONCE = READING == ONE_BY_ONE ? 1 : 2;
    UNROLL_BY(1) for (int first = 0; first < Own::PIECES; first += AT_ONCE) {
      Own pieces[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; ++i) pieces[i].load(first + i, from);
      UNROLL for (int i = 0; i < AT_ONCE; ++i) pieces[i].store(first + i, from, to);
    }
  }

  const Sm90GemmParams& params_;
  const GemmParams& p_;
  Ring& pipeline_;
  Cursor<SLOTS> ring_;
};

}  // namespace sparge::gemm
