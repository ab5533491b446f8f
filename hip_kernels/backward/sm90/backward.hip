// One side of the backward pass on Hopper. Persistent workgroups take own blocks from the queue.
// sparge/_attention/backward/sm90.py describes the fields of Config and chooses them.
#include "backward/sm90/consumer.h"
#include "backward/sm90/producer.h"

using namespace sparge;

static_assert(sizeof(BackwardPipeline<Config>) <= Config::SHARED_BYTES);
constexpr int CONSUMERS = Config::ROWS / MMA_ROWS;

KERNEL(attention_backward, Sm90BackwardParams, (CONSUMERS + 1) * WARPGROUP, Config::GROUPS_PER_SM) {
  extern SHARED BackwardPipeline<Config> pipeline[];
  if (thread_index() == 0) pipeline->init();
  group_barrier();

  const int warp = shuffle(thread_index() / WAVE, 0), warpgroup = warp / (WARPGROUP / WAVE);
  if (warpgroup == CONSUMERS) {
    setmaxnreg_dec<Config::PRODUCER_REGISTERS>();
    if (warp % (WARPGROUP / WAVE) == 0) BackwardProducer<Config>(p, *pipeline).run();
  } else {
    setmaxnreg_inc<Config::CONSUMER_REGISTERS>();
    BackwardConsumer<Config>(p.common, *pipeline, warpgroup).run();
  }
}
