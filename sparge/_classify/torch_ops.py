"""`forward.classify` as a torch custom op, for sources that are tensors."""

import torch
from torch import Tensor

from host_ref.geometry import count_blocks
from host_ref.token_mask import BLKK, BLKQ
from sparge._classify import forward
from sparge._classify.sources import Sources
from sparge._core.torch_ops import Flat, define_op
from sparge._masks.tables import MaskTables


def classify(sources: Sources, backend: str) -> MaskTables:
    """A traced shape cannot follow from values, so `bits` has room for every block."""
    mask, ranges = [x if x is None else torch.as_tensor(x).detach() for x in sources[3:5]]
    *made, offsets = _classify(mask, ranges, list(sources.shape), backend)
    return MaskTables(*[*made, offsets if sources.has_bias else None])


def _read_sources(flat: Flat) -> Sources:
    mask, ranges = flat["attn_mask"], flat["key_ranges"]
    place = (ranges if mask is None else mask).device
    return Sources(tuple(flat["shape"]), place, None, mask, ranges)


def _run(flat: Flat) -> tuple[Tensor, ...]:
    sources = _read_sources(flat)
    x = forward.classify(sources, flat["backend"], forward.most_stored(sources))
    return *x[:5], x.row_offsets if sources.has_bias else x.bits.new_empty(0, dtype=torch.float32)


def _fake(flat: Flat) -> tuple[Tensor, ...]:
    sources = _read_sources(flat)
    batch, heads, sq, sk = sources.shape
    rows = batch, heads, count_blocks(sq, BLKQ)
    whole = *rows, count_blocks(sk, BLKK)
    kinds = [(shape, torch.int32) for shape in (whole, (*rows, 2), whole, rows)]
    offsets = flat["attn_mask"].shape[:3] if sources.has_bias else (0,)
    bits = forward.most_stored(sources) if sources.has_bits else 1, BLKQ
    made = *kinds, (bits, torch.int64), (offsets, torch.float32)
    return tuple(torch.empty(shape, dtype=dtype, device=sources.place) for shape, dtype in made)


_PARAMETERS = "Tensor? attn_mask, Tensor? key_ranges, SymInt[] shape, str backend"
_classify = define_op("classify_mask", _PARAMETERS, 6, _run, _fake)
