"""An estimate of the memory that sparge adds to a ComfyUI model, made before the model has run."""

from collections.abc import Sequence
from typing import Any

from torch.nn import Module, ModuleList

from host_ref.budget.blocks import BLKK, BLKQ
from host_ref.geometry import count_blocks
from sparge._dropin.router_impl import RouterImpl
from sparge._select.keys.slabs import SLAB_BYTES
from sparge._select.selectors import Budget, MeanSim, Within
from sparge._support import missing_at
from sparge.integrations._comfyui_tokens import picture_tokens

DIM, USUAL_HEADS = 128, 40  # Few models have more.
_HEAD_COUNTS = "heads", "n_heads", "n_local_heads", "num_attention_heads", "num_heads"


def call_bytes(blocks: Any, heads: int, tokens: int, by_keys: bool, in_8_bits: bool) -> int:
    """One call's workspace. `heads` counts those of the whole batch. See docs/selectors.md."""
    rows = heads * tokens
    pairs = rows * count_blocks(tokens, BLKQ)  # Of a Q block and a key
    quantized = 3 * DIM * rows * in_8_bits
    if isinstance(blocks, MeanSim):
        return quantized + 8 * DIM * rows // BLKK + 5 * pairs // BLKK
    if not isinstance(blocks, (Budget, Within)):
        return quantized
    if by_keys:  # A score and a list's entry for each pair, the ordering, and the order
        return quantized + max(min(8 * pairs, SLAB_BYTES), 70 * rows) + 8 * rows
    sample = (16_384 + 2 * DIM) * rows // BLKK * isinstance(blocks, Within)
    return quantized + (6 * DIM + 32) * rows + 17 * pairs // BLKK + sample


class Workspace:
    """Of one sampler's run. `blocks` is the selector of its sparse calls, and `latent` a shape."""

    def __init__(
        self, router: RouterImpl, blocks: Any, network: Module, latent: Sequence[int], device: Any
    ) -> None:
        self._router, self._blocks = router, blocks
        self._samples, self._tokens = latent[0], picture_tokens(network, latent)
        counts = [getattr(x, name, None) for x in network.modules() for name in _HEAD_COUNTS]
        self._heads = max([x for x in counts if isinstance(x, int)], default=USUAL_HEADS)
        self._layers = sum(len(x) for x in network.children() if isinstance(x, ModuleList))
        self._by_keys = (
            router.precision != "int8_fp8"
            and getattr(blocks, "granularity", None) != "block"
            and _has_single_keys(device)
        )

    def bytes_at(self, batch: int) -> int:
        router, heads, tokens = self._router, batch * self._heads, self._tokens
        if 2 * tokens < router.min_tokens:  # A prompt and references may add to the tokens.
            return 0
        in_16_bits = (
            router.precision == "auto" and self._by_keys and not isinstance(self._blocks, MeanSim)
        )
        in_8_bits = router.precision is not None and not in_16_bits
        size = call_bytes(self._blocks, heads, tokens, self._by_keys, in_8_bits)
        if router.reuses_orders and isinstance(self._blocks, (Budget, Within)):
            kept = batch if router.shares_orders else 2 * self._samples  # For two branches
            size += (4 if self._by_keys else 8) * self._layers * kept * self._heads * tokens
        return size


def _has_single_keys(device: Any) -> bool:
    try:
        return "single keys" not in missing_at(device)
    except RuntimeError:  # sparge cannot use this GPU, which each call will report.
        return True
