// The target's matrix instructions. Each target also gives one small product of the same form.
//
// A strip has WAVE / 4 rows of 32 columns. Four lanes (quarters) share a row, with 8 columns each.
//   ROW_STRIDE, QUARTER_STRIDE   the lane distance between rows, and between quarters
//   mma_strip(sums, x, y)        sums[r] += x[r] y^T, for strips x[r] and y
// A quarter gets WAVE / 16 consecutive results of its row of x[r].
#pragma once
#include "arch/platform.h"
#if defined(SPARGE_RDNA)
#include "arch/mma/wmma.h"
#elif defined(__AMDGCN__)
#include "arch/mma/mfma.h"
#elif defined(__CUDA_ARCH_FEAT_SM90_ALL)
#include "arch/mma/mma_sync.h"
#include "arch/mma/wgmma.h"
#include "arch/sm90.h"
#else
#include "arch/mma/mma_sync.h"
#endif
