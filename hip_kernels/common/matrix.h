// The matrix unit of the architecture being compiled for, with its layouts and roundings.
#pragma once
#ifdef __AMDGCN__
#include "cdna/mfma.h"
#else
#include "hopper/wgmma.h"
#endif
