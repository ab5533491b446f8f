// The warp, or warpgroup, that finds a worker's tiles and loads their operands.
//
// The two workgroups of a cluster take tiles side by side, and each loads half of x for both.
#pragma once
#include "arch/copy/tma.h"
#include "gemm/sm90/pipeline.h"

namespace sparge::gemm {

template <class Config>
class Producer {
  using Smem = Pipeline<Config>;
  static constexpr int CLUSTER = Config::CLUSTER, BOX = 64, BOX_BYTES = BOX * STEP_BYTES;
  static constexpr int BAND = 16;

 public:
  DEVICE Producer(const Sm90GemmParams& params, Smem& pipeline)
      : params_(params), p_(params.common), pipeline_(pipeline) {}

  DEVICE void run() {
    TileWalk<TILE_ROWS, CLUSTER * TILE_COLUMNS, BAND> walk(p_);
    for (u32 work_index = group_index() / CLUSTER;; work_index += p_.workers) {
      Tile tile = walk.find(work_index);
      tile.first_column += rank() * TILE_COLUMNS;
      const int steps = tile.rows ? tile.count_steps<Config>(p_) : 0;
      for (int step = 0; step < max(steps, 1); ++step) {
        const int stage = state_.producer_acquire(pipeline_.stages);
        const bool leads = thread_index() % WARPGROUP == 0;
        if (leads && step == 0) pipeline_.tiles[stage] = tile;
        if (steps && is_first_warp() && elect_sync()) start_tma(stage, tile, step);
        if (steps && Smem::PRODUCER_WARPS > 1) copy_tile(stage, tile, step);
        __syncwarp();
        pipeline_.stages[stage].full.arrive_if(lane_index() == 0);
      }
      if (!tile.rows) return;
    }
  }

 private:
  DEVICE static int rank() { return u32(group_index()) % CLUSTER; }
  DEVICE static bool is_first_warp() {
    return Smem::PRODUCER_WARPS == 1 || thread_index() % WARPGROUP < WAVE;
  }

  DEVICE void start_tma(int stage, const Tile& tile, int step) const {
    constexpr int WEIGHT_BOXES = Smem::WEIGHTS_BY_TMA * TILE_COLUMNS / BOX;
    Mbarrier& full = pipeline_.stages[stage].full;
    const int x_boxes = Smem::X_BY_TMA * ceil_div(tile.rows, BOX), depth = step * BOX;
    full.expect_tx((x_boxes + WEIGHT_BOXES) * BOX_BYTES);
    UNROLL_FOR (int box = 0; box < CONSUMERS; ++box) {
      const u32 to = shared_address(pipeline_.x[stage]) + box * BOX_BYTES;
      const int row = tile.first_row + box * BOX;
      if (box >= x_boxes) continue;
      if (CLUSTER == 1) tma_load(to, params_.x, 0, 0, row, depth, full);
      else if (box == rank()) tma_load_multicast(to, params_.x, row, depth, full);
    }
    UNROLL_FOR (int box = 0; box < WEIGHT_BOXES; ++box) {
      const u32 to = shared_address(pipeline_.weights[stage]) + box * BOX_BYTES;
      const int column = tile.first_column + box * BOX;
      if (Smem::WEIGHTS_ARE_TRANSPOSED)
        tma_load(to, params_.weights, 0, tile.weight, depth, column, full);
      else tma_load(to, params_.weights, 0, tile.weight, column, depth, full);
    }
  }

  DEVICE void copy_tile(int stage, const Tile& tile, int step) const {
    if constexpr (!Smem::X_BY_TMA)
      copy_tile<TILE_ROWS, Config::X_ACCESS>(x_tile<Config>(p_, tile, step), pipeline_.x[stage]);
    if constexpr (!Smem::WEIGHTS_BY_TMA)
      copy_tile<TILE_COLUMNS, Config::WEIGHT_ACCESS>(weight_tile<Config>(p_, tile, step),
                                                     pipeline_.weights[stage]);
    fence_proxy_async();
  }

  template <int ROWS, int ACCESS>
  DEVICE static void copy_tile(const GlobalTile& from, Vec128* to) {
    using Copy = TileCopy<Config, ROWS, WARPGROUP, ACCESS>;
    constexpr int AT_ONCE = ACCESS == ONE_BY_ONE ? 1 : 2;
    UNROLL_1_FOR (int first = 0; first < Copy::COPIES; first += AT_ONCE) {
      Copy copies[AT_ONCE];
      UNROLL_FOR (int i = 0; i < AT_ONCE; ++i) copies[i].load(first + i, from);
      UNROLL_FOR (int i = 0; i < AT_ONCE; ++i) copies[i].store(first + i, from, to);
    }
  }

  const Sm90GemmParams& params_;
  const GemmParams& p_;
  Smem& pipeline_;
  PipelineState<STAGES> state_;
};

}  // namespace sparge::gemm
