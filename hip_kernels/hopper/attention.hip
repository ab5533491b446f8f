// Sparse attention on Hopper. Workgroups stay on the chip and take rows from the queue.
// sparge/_plans/hopper.py describes the fields of Config and chooses them.
#include "hopper/consumer.h"
#include "hopper/producer.h"

using namespace sparge;

static_assert(sizeof(Pipeline<Config>) <= Config::SHARED_BYTES);
constexpr int THREADS = (Config::WARPGROUPS + 1) * WARPGROUP;

extern "C" __global__ __launch_bounds__(THREADS, Config::GROUPS_PER_SM) void attention(
    const __grid_constant__ HopperAttentionParams params) {
  extern SHARED Pipeline<Config> pipeline[];
  if (thread_index() == 0) pipeline->init();
  group_barrier();

  // The shuffle tells the compiler that a warp's lanes agree.
  const int warp = shuffle(thread_index() / WAVE, 0), warpgroup = warp / (WARPGROUP / WAVE);
  if (warpgroup == Config::WARPGROUPS) {
    shrink_registers<Config::PRODUCER_REGISTERS>();
    if (warp % (WARPGROUP / WAVE) == 0) Producer<Config>(params, *pipeline).run();
  } else {
    grow_registers<Config::CONSUMER_REGISTERS>();
    Consumer<Config>(params.common, *pipeline, warpgroup).run();
  }
}
