// Division by a number that is fixed for a launch, which no GPU has an instruction for.
#pragma once
#include "common/params.h"

namespace sparge {

// Both are for x below 2**31.
DEVICE u32 operator/(u32 x, const Divisor& by) { return u64(x) * u32(by.multiplier) >> by.shift; }
DEVICE u32 operator%(u32 x, const Divisor& by) { return x - x / by * by.value; }

}  // namespace sparge
