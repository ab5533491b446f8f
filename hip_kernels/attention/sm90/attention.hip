// Sparse attention on Hopper. Persistent workgroups take Q blocks from the queue.
// sparge/_attention/kernels/sm90.py describes the fields of Config and chooses them.
#include "attention/sm90/consumer.h"
#include "attention/sm90/producer.h"

using namespace sparge;

static_assert(sizeof(Pipeline<Config>) <= Config::SHARED_BYTES);
using Loader = LoaderFor<Config>;
constexpr int THREADS = (Config::WARPGROUPS + 1) * WARPGROUP;

KERNEL(attention, Loader::Params, THREADS, Config::GROUPS_PER_SM) {
  extern SHARED Pipeline<Config> pipeline[];
  if (Config::KEY_LISTS && is_idle(p.common)) return;
  if (Config::PAGED && group_index() >= count_work<Config>(p.common)) return;
  if (thread_index() == 0) pipeline->init();
  group_barrier();

  // The shuffle tells the compiler that a warp's lanes agree.
  const int warp = shuffle(thread_index() / WAVE, 0), warpgroup = warp / (WARPGROUP / WAVE);
  if (warpgroup == Config::WARPGROUPS) {
    setmaxnreg_dec<Config::PRODUCER_REGISTERS>();
    if (warp % (WARPGROUP / WAVE) < Loader::WARPS) produce<Config>(p, *pipeline);
  } else {
    setmaxnreg_inc<Config::CONSUMER_REGISTERS>();
    Consumer<Config>(p.common, *pipeline, warpgroup).run();
  }
}
