"""`sparge._indexer.forward` as a torch custom op, for torch.compile and autograd to see."""

import torch
from torch import Tensor

from sparge._core.torch_ops import Flat, define_op, pick, refuse_backward
from sparge._indexer import forward
from sparge._indexer.problem import Inputs, Settings, result_kind

_PARAMETERS = (
    "Tensor q, Tensor keys, Tensor weights, Tensor ends, Tensor? starts, Tensor? scales, "
    "Tensor? block_table, SymInt? max_keys, bool cleans, SymInt topk, str backend"
)


def run(inputs: Inputs, settings: Settings) -> Tensor:
    return _indexer(*inputs, *settings)


def _run(flat: Flat) -> Tensor:
    return forward.run(pick(Inputs, flat), pick(Settings, flat))


def _fake(flat: Flat) -> Tensor:
    shape, dtype = result_kind(pick(Inputs, flat), pick(Settings, flat))
    return flat["q"].new_empty(shape, dtype=getattr(torch, dtype))


_indexer = define_op("indexer", _PARAMETERS, 1, _run, _fake)
refuse_backward(_indexer, "sparge.mla's indexer", "torch.einsum")
