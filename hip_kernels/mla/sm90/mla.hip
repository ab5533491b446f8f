// MLA on Hopper: a gatherer, a scorer and two summers, each a warpgroup.
#include "mla/helpers.hip"
#include "mla/sm90/producer.h"
#include "mla/sm90/qk_warpgroup.h"
#include "mla/sm90/pv_warpgroup.h"
#include "arch/sm90/roles.h"

using namespace sparge;

static_assert(sizeof(mla::Pipeline) <= Config::SHARED_BYTES);

// A summer needs 154 registers. What the gatherer can spare of the rest holds queries.
constexpr int SUMMER_REGISTERS = 160, GATHERER_REGISTERS = Config::FP8_CACHE ? 56 : 32;
constexpr int SCORER_REGISTERS = 512 - mla::HALVES * SUMMER_REGISTERS - GATHERER_REGISTERS;
constexpr int HELD_COLUMNS = Config::FP8_CACHE ? 256 : 384;

KERNEL(attend_to_latents, MlaParams, (mla::HALVES + 2) * WARPGROUP, 1) {
  extern SHARED mla::Pipeline pipeline[];
  const mla::Pieces pieces(p, u32(group_index()) / p.row_groups);
  if (thread_index() == 0) pipeline->init(mla::RowGroup::of(p, u32(group_index()) % p.row_groups));
  if (!pieces.any_left()) return;
  group_barrier();

  const int warpgroup = shuffle(thread_index() / WARPGROUP, 0);
  if (warpgroup < mla::HALVES) {
    grow_registers<SUMMER_REGISTERS>();
    mla::Summer<Config>(p, *pipeline, warpgroup).run();
  } else if (warpgroup == mla::HALVES) {
    grow_registers<SCORER_REGISTERS>();
    mla::Scorer<Config, HELD_COLUMNS>(p, *pipeline).run();
  } else {
    shrink_registers<GATHERER_REGISTERS>();
    mla::Gatherer<Config>(p, *pipeline).run(pieces);
  }
}
