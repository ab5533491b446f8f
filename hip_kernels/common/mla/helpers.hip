// The kernels that run before and after any architecture's main loop for MLA.
#include "common/mla/results.h"
#include "common/mla/schedule.h"

using namespace sparge;

KERNEL(WAVE) schedule_pieces(const MlaParams p) { mla::write_schedule(p); }

// A large batch has many sequences in few pieces, and a small one the opposite.
KERNEL(64) combine_few_pieces(const MlaParams p) { mla::combine_row<Config::ELEMENT, 64>(p); }
KERNEL(512) combine_many_pieces(const MlaParams p) { mla::combine_row<Config::ELEMENT, 512>(p); }
