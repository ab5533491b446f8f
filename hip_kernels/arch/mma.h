// The target's matrix instructions. Each target also gives two products of the same form.
//
// WarpMma<QUERIES, V_ELEMENT> multiplies SIDE keys, or SIDE columns of V, by a wave's queries. Both
// sides are VECS vectors of 16 bytes deep.
//   Operand                        the keys or the columns, as they come from shared memory
//   Words, Rows, as_rows(words)    Q or P: a lane's own WORDS, and as a product takes them
//   load(address)                  Q's words. `address(row, vec)` may be null, for zeros
//   score_in_word<N>(word, i)      which of a lane's scores is number i of the N in a word of P
//   INTEGER_BIAS                   0, or the float whose bits start each int8 sum
//   multiply<A, B>(sums, operand, rows)   adds to Sums<A>. attention/softmax.h explains its Layout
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
#include "arch/mma/wgmma.h"
#include "arch/sm90.h"
#else
#include "arch/mma/mma_sync.h"
#endif

namespace sparge {

template <class Config>
using WarpMmaFor = WarpMma<Config::WAVE_QUERIES, Config::V_ELEMENT>;

}  // namespace sparge
