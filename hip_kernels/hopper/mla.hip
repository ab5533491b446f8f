// MLA on Hopper: a gatherer, a scorer and two summers, each a warpgroup.
// sparge/mla/plan.py describes the fields of Config and chooses them.
#include "common/mla/schedule.h"
#include "hopper/mla/gatherer.h"
#include "hopper/mla/scorer.h"
#include "hopper/mla/summer.h"

using namespace sparge;

static_assert(sizeof(mla::Pipeline) <= Config::SHARED_BYTES);

extern "C" __global__ __launch_bounds__((mla::HALVES + 2) * WARPGROUP, 1) void attend_to_latents(
    const __grid_constant__ MlaParams p) {
  extern SHARED mla::Pipeline pipeline[];
  const mla::Pieces pieces(p, u32(group_index()) / p.row_groups);
  if (thread_index() == 0) pipeline->init(mla::RowGroup::of(p, u32(group_index()) % p.row_groups));
  if (!pieces.any_left()) return;
  group_barrier();

  const int warpgroup = shuffle(thread_index() / WARPGROUP, 0);
  if (warpgroup < mla::HALVES) {
    grow_registers<Config::SUMMER_REGISTERS>();
    mla::Summer<Config>(p, *pipeline, warpgroup).run();
  } else if (warpgroup == mla::HALVES) {
    if (Config::SCORER_REGISTERS > 128) grow_registers<Config::SCORER_REGISTERS>(); else shrink_registers<Config::SCORER_REGISTERS>();
    mla::Scorer<Config>(p, *pipeline).run();
  } else {
    shrink_registers<Config::GATHERER_REGISTERS>();
    mla::Gatherer<Config>(p, *pipeline).run(pieces);
  }
}

KERNEL(WAVE) schedule_pieces(const MlaParams p) { mla::write_schedule(p); }

KERNEL(COMBINE_THREADS) combine_pieces(const MlaParams p) { mla::combine_row<Config::ELEMENT>(p); }
