// One side of the backward pass on Hopper. Persistent workers take own blocks from the queue. Each
// has a producer warp and a pipeline, and a workgroup holds one or two.
// sparge/_attention/backward/sm90.py describes the fields of Config and chooses them.
#include "backward/sm90/consumer.h"
#include "backward/sm90/producer.h"

using namespace sparge;

constexpr int WORKERS = Config::WORKERS, OF_WORKER = Config::ROWS / MMA_ROWS;  // Warpgroups
constexpr int CONSUMERS = WORKERS * OF_WORKER;
static_assert(WORKERS * sizeof(BackwardPipeline<Config>) <= Config::SHARED_BYTES);

KERNEL(attention_backward, Sm90BackwardParams, (CONSUMERS + 1) * WARPGROUP, 1) {
  extern SHARED BackwardPipeline<Config> pipelines[];
  if (thread_index() < WORKERS) pipelines[thread_index()].init();
  group_barrier();

  const int warp = shuffle(thread_index() / WAVE, 0), warpgroup = warp / (WARPGROUP / WAVE);
  if (warpgroup == CONSUMERS) {
    setmaxnreg_dec<Config::PRODUCER_REGISTERS>();
    const int worker = warp % (WARPGROUP / WAVE);
    if (worker < WORKERS)
      BackwardProducer<Config>(p, pipelines[WORKERS > 1 ? worker : 0])
          .run(group_index() * WORKERS + worker);
  } else {
    setmaxnreg_inc<Config::CONSUMER_REGISTERS>();
    BackwardConsumer<Config>(p.common, pipelines[WORKERS > 1 ? warpgroup : 0],
                             WORKERS > 1 ? 0 : warpgroup)
        .run();
  }
}
