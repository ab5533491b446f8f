// Segment GEMM on Hopper. Workgroups stay on the chip and take tiles in turn.
// sparge/_gemm/plan.py chooses the fields of Config.
#include "gemm/sm90/consumer.h"
#include "gemm/sm90/producer.h"

using namespace sparge;
using Ring = gemm::Pipeline<Config>;

static_assert(sizeof(Ring) <= Config::SHARED_BYTES);
// Three warpgroups start with 168 registers a thread. The producer gets what the consumers leave.
constexpr int CONSUMER_REGISTERS = Ring::PRODUCER_WARPS > 1 ? 224 : 240;
constexpr int PRODUCER_REGISTERS = 3 * 168 - gemm::CONSUMERS * CONSUMER_REGISTERS;

ENTRY((gemm::CONSUMERS + 1) * WARPGROUP, 1) __cluster_dims__(Config::CLUSTER, 1, 1)
segment_gemm(const __grid_constant__ Sm90GemmParams params) {
  await_earlier_kernels();
  extern SHARED Ring pipeline[];
  if (thread_index() == 0) pipeline->init();
  cluster_barrier();

  const int warp = shuffle(thread_index() / WAVE, 0), warpgroup = warp / (WARPGROUP / WAVE);
  if (warpgroup == gemm::CONSUMERS) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp % (WARPGROUP / WAVE) < Ring::PRODUCER_WARPS)
      gemm::Producer<Config>(params, *pipeline).run();
    cluster_barrier();  // Neither may leave while the other still writes to it.
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    gemm::Consumer<Config>(params.common, *pipeline, warpgroup).run();
    cluster_barrier();
  }
}
