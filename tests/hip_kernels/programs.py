"""The programs that every GPU runs, and the variants of a main loop."""

from dataclasses import replace

import numpy as np
import pytest

from sparge._attention.kernels.features import Features
from sparge._classify.plan import classify_program
from sparge._score_mod import ScoreMod, trace_mask_mod
from sparge._select.budget.order import order_program
from sparge._select.budget.plan import budget_program
from sparge._select.keys.launches import keys_program
from sparge._select.meansim.plan import blockmap_program

DIMS = [64, 128, 192, 256]
# For kernels that compile slowly
FEWER_DIMS = [pytest.param(x, marks=[pytest.mark.full("is slow")] * (x % 128 > 0)) for x in DIMS]
DTYPES = dict(zip(DIMS, ["float16", "bfloat16"] * 2, strict=True))

SLOPES = np.ones(16, np.float32)
ALIBI = ScoreMod(lambda score, b, h, q, k: score - SLOPES[h] * abs(q - k))._program
BIASES = np.ones((16, 81), np.float32)
RELATIVE = ScoreMod(
    lambda score, b, h, q, k: score + BIASES[h, (k - q).clamp(-40, 40) + 40]
)._program
INT8_FP8 = {"qk_element": "int8", "v_element": "float8_e4m3"}
VARIANTS = {
    "masked": Features(masked=True),
    "softcap": Features(options=("softcap",)),
    "score_mod": Features(score_mod=ALIBI),
    "score_mod with a table": Features(score_mod=RELATIVE),
    "pvthreshd": Features(options=("pvthreshd",)),
    "int8": Features(**INT8_FP8),
    "pvthreshd in int8": Features(options=("pvthreshd",), **INT8_FP8),
    "e4m3": Features(qk_element="float8_e4m3", v_element="float8_e4m3"),
    "e5m2": Features(qk_element="float8_e5m2", v_element="float8_e5m2"),
    "masked int8 with block means": Features(masked=True, block_means=True, **INT8_FP8),
    "masked int8 with 16-bit V": Features(masked=True, qk_element="int8"),
    "all in 16 bits": Features(masked=True, options=("softcap", "pvthreshd"), score_mod=ALIBI),
}
TOKEN_MASKS = {
    "plain": Features(token_mask=True),
    "padded": Features(masked=True, token_mask=True),
    "block means": Features(block_means=True, token_mask=True),
    "key lists": Features(key_lists=True, token_mask=True),
    "additive": Features(token_mask=True, bias_dtype="bfloat16"),
    "additive with key lists": Features(key_lists=True, token_mask=True, bias_dtype="float32"),
}
KEY_LISTS = {
    "plain": Features(key_lists=True),
    "masked": Features(masked=True, key_lists=True),
    "softcap": Features(scale_is_usual=False, options=("softcap",), key_lists=True),
    "int8": Features(masked=True, qk_element="int8", key_lists=True),
}
VARIANTS["all in 8 bits"] = replace(VARIANTS["all in 16 bits"], **INT8_FP8)


def portable_programs(dim):
    dtype = DTYPES[dim]
    return blockmap_program(dtype, dim), order_program(dtype, dim), budget_program(dtype, dim, dim)


def token_mask_programs(dim):
    function = trace_mask_mod(lambda b, h, q, k: BIASES[h, k] > q // 3)._program
    sources = (None, None), (function, "bool"), (None, "float16"), (None, "float32")
    keys = [keys_program(file, DTYPES[dim], dim, dim, True, True) for file in ("keys", "within")]
    blocks = blockmap_program(DTYPES[dim], dim, True), budget_program(DTYPES[dim], dim, dim, True)
    return [*(classify_program(*x) for x in sources), *keys, *blocks]


def key_programs(dim):
    files, masks = ("keys", "within"), (False, True)
    return [keys_program(file, DTYPES[dim], dim, dim, x) for file in files for x in masks]
