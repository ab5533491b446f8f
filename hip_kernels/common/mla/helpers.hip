// The kernels that run before and after any architecture's main loop for MLA.
#include "common/mla/results.h"
#include "common/mla/schedule.h"

using namespace sparge;

KERNEL(schedule_pieces, MlaParams, WAVE) { mla::write_schedule(p); }

// A large batch has many sequences in few pieces, and a small one the opposite.
KERNEL(combine_few_pieces, MlaParams, 64) { mla::combine_row<Config::ELEMENT, 64>(p); }
KERNEL(combine_many_pieces, MlaParams, 512) { mla::combine_row<Config::ELEMENT, 512>(p); }
