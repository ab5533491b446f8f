"""The NumPy reference: the block-map rule bit for bit, and every other operation.

Arrays are trusted to be valid; `sparge` checks them. Attention's are `[batch, heads, tokens, dim]`.
"""

from host_ref import budget, gemm, indexer, mla
from host_ref.attention import attention
from host_ref.backward import attention_backward
from host_ref.blockmap import blockmap
from host_ref.lut import decode_lut, encode_lut
from host_ref.mask import Mask

__all__ = [
    "Mask",
    "attention",
    "attention_backward",
    "blockmap",
    "budget",
    "decode_lut",
    "encode_lut",
    "gemm",
    "indexer",
    "mla",
]
