// Segment GEMM on Hopper. Persistent workgroups take tiles round-robin.
// sparge/_gemm/plan.py chooses the fields of Config.
#include "gemm/sm90/consumer.h"
#include "gemm/sm90/producer.h"

using namespace sparge;
using Smem = gemm::Pipeline<Config>;

static_assert(sizeof(Smem) <= Config::SHARED_BYTES);
// Three warpgroups start with 168 registers a thread. The producer gets what the consumers leave.
constexpr int CONSUMER_REGISTERS = Smem::PRODUCER_WARPS > 1 ? 224 : 240;
constexpr int PRODUCER_REGISTERS = 3 * 168 - gemm::CONSUMERS * CONSUMER_REGISTERS;

ENTRY((gemm::CONSUMERS + 1) * WARPGROUP, 1)
__cluster_dims__(Config::CLUSTER, 1, 1)
    segment_gemm(const __grid_constant__ Sm90GemmParams params) {
  griddepcontrol_wait();
  extern SHARED Smem pipeline[];
  if (thread_index() == 0) pipeline->init();
  cluster_barrier();

  const int warp = shuffle(thread_index() / WAVE, 0), warpgroup = warp / (WARPGROUP / WAVE);
  if (warpgroup == gemm::CONSUMERS) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (warp % (WARPGROUP / WAVE) < Smem::PRODUCER_WARPS)
      gemm::Producer<Config>(params, *pipeline).run();
    cluster_barrier();  // A workgroup must not exit while the other still writes to it.
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    gemm::Consumer<Config>(params.common, *pipeline, warpgroup).run();
    cluster_barrier();
  }
}
