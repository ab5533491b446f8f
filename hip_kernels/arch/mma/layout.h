// The register layout of the tuned main loop's matrix unit, which decides the order of an 8-bit V.
#pragma once
#ifdef __AMDGCN__
#include "arch/mma/mfma.h"
#else
#include "arch/mma/wgmma_layout.h"
#endif
