// The kernels that run before and after any architecture's main loop for MLA.
#include "mla/epilogue.h"

using namespace sparge;

KERNEL(schedule_splits, MlaParams, WAVE) { mla::write_schedule(p); }

// A large batch has many sequences with few splits each, and a small batch the opposite.
KERNEL(combine_few_splits, MlaParams, 64) { mla::combine_row<Config::ELEMENT, 64>(p); }
KERNEL(combine_many_splits, MlaParams, 512) { mla::combine_row<Config::ELEMENT, 512>(p); }
