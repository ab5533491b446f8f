// MLA on Hopper, with four warpgroups: a producer, a QK warpgroup and two PV warpgroups.
#include "mla/helpers.hip"
#include "mla/sm90/producer.h"
#include "mla/sm90/pv_warpgroup.h"
#include "mla/sm90/qk_warpgroup.h"

using namespace sparge;

static_assert(sizeof(mla::Pipeline) <= Config::SHARED_BYTES);

// A PV warpgroup needs a few more to dequantize. The QK warpgroup holds Q in what remains.
constexpr int PV_REGISTERS = Config::FP8_COLUMNS ? 168 : 160, PRODUCER_REGISTERS = 32;
constexpr int QK_REGISTERS = 512 - mla::HALVES * PV_REGISTERS - PRODUCER_REGISTERS;
constexpr int REGISTER_COLUMNS = Config::FP8_COLUMNS ? 320 : 384;

KERNEL(attend_to_latents, MlaParams, (mla::HALVES + 2) * WARPGROUP, 1) {
  extern SHARED mla::Pipeline pipeline[];
  const mla::SplitIterator splits(p, u32(group_index()) / p.row_groups);
  if (thread_index() == 0) pipeline->init(mla::RowGroup::of(p, u32(group_index()) % p.row_groups));
  if (!splits.has_next()) return;
  group_barrier();

  const int warpgroup = shuffle(thread_index() / WARPGROUP, 0);
  if (warpgroup < mla::HALVES) {
    setmaxnreg_inc<PV_REGISTERS>();
    mla::PvWarpgroup<Config>(p, *pipeline, warpgroup).run();
  } else if (warpgroup == mla::HALVES) {
    setmaxnreg_inc<QK_REGISTERS>();
    mla::QkWarpgroup<Config, REGISTER_COLUMNS>(p, *pipeline).run();
  } else {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    mla::Producer<Config>(p, *pipeline).run(splits);
  }
}
