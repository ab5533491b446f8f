"""The helpers of `spas_sage_attn.utils` that do not belong to its kernels' own formats."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from sparge._core.arrays import is_gpu
from sparge._select.results import BlockMap
from sparge.compat._translate import as_rule, map_of, to_16_bits

__all__ = [
    "block_map_lut",
    "block_map_lut_triton",
    "block_map_to_mask",
    "get_block_map_meansim",
    "hyperparameter_check",
    "precision_metric",
]


def precision_metric(
    quant_o: Tensor, fa2_o: Tensor, verbose: bool = True, round_num: int = 4
) -> dict[str, float]:
    """The cosine, the relative L1 error and the RMS error of `quant_o` against `fa2_o`."""
    ours, truth = quant_o.float().flatten(), fa2_o.float().flatten()
    figures = {
        "Cossim": torch.cosine_similarity(ours, truth, dim=0),
        "L1": (ours - truth).abs().sum() / truth.abs().sum(),
        "RMSE": (ours - truth).square().mean().sqrt(),
    }
    rounded = {name: round(x.item(), round_num) for name, x in figures.items()}
    if verbose:
        print(", ".join(f"{name}: {x:.6f}" for name, x in rounded.items()))
    return rounded


def hyperparameter_check(hyper: Any, H: int, device: Any) -> Tensor:
    """A number or a tensor as a tensor with one value for each of `H` heads."""
    if not isinstance(hyper, (Real, Tensor)):
        raise ValueError(f"A threshold must be a number or a tensor, not {type(hyper).__name__}.")
    values = torch.as_tensor(hyper if isinstance(hyper, Tensor) else float(hyper), device=device)
    if values.shape not in ((), (H,)):
        raise ValueError(
            f"A threshold has shape {list(values.shape)}, but needs a value for each of {H} heads."
        )
    return values.expand(H).contiguous()


def get_block_map_meansim(
    q: Tensor,
    k: Tensor,
    is_causal: bool = False,
    BLKQ: int = 128,
    BLKK: int = 64,
    simthreshd1: Any = 0.1,
    cdfthreshd: Any = 0.9,
    topk: Any = None,
    is_sparse: bool = True,
    return_lut: bool = False,
    attention_sink: bool = False,
) -> Any:
    """The bool `[B, H, nq, nk]` map, or with `return_lut` the LUT and the counts.

    `is_sparse` has no effect, as in SpargeAttn.
    """
    q, k = to_16_bits(q, k) if is_gpu(q.device) else (q, k)
    rule = as_rule(q, (BLKQ, BLKK), simthreshd1, cdfthreshd, topk, attention_sink, False)
    blocks = map_of(q, k, rule, is_causal=is_causal)
    return (blocks.lut, blocks.valid_block_num) if return_lut else blocks.block_map.bool()


def block_map_lut(block_map: Tensor) -> tuple[Tensor, Tensor]:
    """The LUT and the counts of a map."""
    blocks = BlockMap.from_mask(block_map, blkq=128, blkk=64)
    return blocks.lut, blocks.valid_block_num


block_map_lut_triton = block_map_lut


def block_map_to_mask(block_map: Tensor, BLKQ: int = 128, BLKK: int = 64) -> Tensor:
    """The block map expanded to a bool mask of tokens."""
    return block_map.bool().repeat_interleave(BLKQ, -2).repeat_interleave(BLKK, -1)
