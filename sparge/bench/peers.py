"""Other libraries' attention kernels, ready to be timed. Tensors are BHSD."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from sparge._core.arrays import dtype_name
from sparge._select.api import blockmap
from sparge._select.results import BlockMap
from sparge.bench.timing import Call

VSA_BLOCK = 128
_GPU_KERNELS = {
    "cuDNN SDPA": SDPBackend.CUDNN_ATTENTION,
    "flash SDPA": SDPBackend.FLASH_ATTENTION,
    "efficient SDPA": SDPBackend.EFFICIENT_ATTENTION,
}


def sdpa(
    qkv: Sequence[Tensor], kernel: SDPBackend, dtype: Any, is_causal: bool, scale: float | None
) -> Tensor:
    q, k, v = (x.to(dtype) for x in qkv)
    with sdpa_kernel(kernel):
        return scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )


def dense_peers(qkv: Sequence[Tensor], is_causal: bool, scale: float | None) -> dict[str, Call]:
    """The fused dense kernels that accept these tensors."""
    if qkv[0].is_cuda:
        kernels = {name: (kernel, qkv[0].dtype) for name, kernel in _GPU_KERNELS.items()}
    else:  # Many CPUs are faster in float32, even with the casts.
        flash, dtypes = SDPBackend.FLASH_ATTENTION, (qkv[0].dtype, torch.float32)
        kernels = {f"torch SDPA, {dtype_name(x)}": (flash, x) for x in dtypes}
    calls = {name: partial(sdpa, qkv, *x, is_causal, scale) for name, x in kernels.items()}
    return {name: call for name, call in calls.items() if _accepts(call)}


def aiter_attention(qkv: Sequence[Tensor], is_causal: bool, scale: float | None) -> Call:
    """AMD's dense kernel, which takes BSHD."""
    import aiter

    q, k, v = (x.transpose(1, 2) for x in qkv)
    if is_causal and q.shape[1] != k.shape[1]:
        raise ValueError("its causal mask ends at the last key, where ours starts at the first.")
    attend = partial(aiter.flash_attn_func, q, k, v, softmax_scale=scale, causal=is_causal)
    return lambda: attend().transpose(1, 2)


def aiter_vsa(
    qkv: Sequence[Tensor], blocks: BlockMap, density: float, is_causal: bool, scale: float | None
) -> Call:
    """AMD's sparse kernel. Unless `blocks` has its block size, it gets top-k at this density."""
    import aiter

    if is_causal:
        raise ValueError("it has no causal mask.")
    q, k, v = (x.contiguous() for x in qkv)
    if scale is not None:  # It takes none.
        q = q * (scale * q.shape[3] ** 0.5)
    if (blocks.blkq, blocks.blkk) != (VSA_BLOCK, VSA_BLOCK):
        blocks = blockmap(q, k, topk=density, blkq=VSA_BLOCK, blkk=VSA_BLOCK)
    return partial(aiter.vsa_sparse_attention, q, k, v, blocks.lut, blocks.valid_block_num)


def flex_attention(
    qkv: Sequence[Tensor],
    blocks: BlockMap,
    is_causal: bool = False,
    scale: float | None = None,
    score_mod: Callable[..., Tensor] | None = None,
) -> Call:
    """FlexAttention on the same map. Only partial blocks evaluate the causal mask."""
    from torch.nn.attention import flex_attention as flex

    q, k, v = qkv
    kept = blocks.block_map.bool()
    masked = torch.zeros_like(kept)
    if is_causal:
        first_query = blocks.blkq * torch.arange(kept.shape[2], device=q.device)[:, None]
        last_key = blocks.blkk * torch.arange(1, kept.shape[3] + 1, device=q.device) - 1
        masked = kept & (last_key > first_query)
    mask = flex.BlockMask.from_kv_blocks(
        *_index_lists(masked),
        *_index_lists(kept & ~masked),
        BLOCK_SIZE=(blocks.blkq, blocks.blkk),
        mask_mod=_causal if is_causal else None,
        seq_lengths=(q.shape[2], k.shape[2]),
    )
    options: dict[str, Any] = {"scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
    if (blocks.blkq, blocks.blkk) != (128, 128):  # Its own tiles may not divide smaller blocks.
        options["kernel_options"] = {"BLOCK_M": blocks.blkq, "BLOCK_N": 64}
    # Past its limit of shapes, torch.compile would fall back to a slow path.
    torch._dynamo.config.cache_size_limit = 256
    compiled = torch.compile(flex.flex_attention, dynamic=False, fullgraph=True)
    return lambda: compiled(q, k, v, score_mod, block_mask=mask, **options)


def backward_of(forward: Call, qkv: Sequence[Tensor]) -> Call:
    """Runs `forward` once. The call gives the gradients of `qkv`, for the same random dO."""
    torch._functorch.config.donated_buffer = False  # Or a compiled graph would run only once.
    out: Any = forward()
    generator = torch.Generator(out.device).manual_seed(0)
    d_out = torch.empty_like(out).normal_(generator=generator)
    return partial(torch.autograd.grad, out, qkv, d_out, retain_graph=True)


def _causal(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return key <= query


def _index_lists(kept: Tensor) -> tuple[Tensor, Tensor]:
    order = kept.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
    return kept.sum(-1, dtype=torch.int32), order.int()


def _accepts(call: Call) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each kernel that does not fit.
        try:
            call()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return False
    return True
