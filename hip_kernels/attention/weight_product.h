// On NVIDIA and CDNA, the matrix unit adds a key list's log weights to S, which relieves the
// softmax.
//
// S += a b^T in float16, where b holds each key's log weight and a holds ln(2) / scale. The rest of
// a is zeros, so the rest of b may be anything finite.
#pragma once
#include "attention/logits.h"

namespace sparge {

template <class Config>
constexpr bool WEIGHS_BY_PRODUCT =
    Config::KEY_LISTS && BYTES_IN<Config::QK_ELEMENT> == 2 && IS_PLAIN_SCALING<Config>;

// ln(2) / scale as the sum of two float16 numbers. A usual scale keeps both in range.
DEVICE u32 weight_factor(float scale) {
  const float factor = LN_2 * fast_reciprocal(scale);
  const float rounded = unpack<Element::F16>(pack<Element::F16>(factor, 0))[0];
  return pack<Element::F16>(rounded, factor - rounded);
}

}  // namespace sparge
