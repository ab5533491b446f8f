"""One call to torch's `flex_attention`: whether sparge supports it, and its form for a router."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention as flex_operator

from sparge._core.derivatives import is_differentiated
from sparge._core.shapes import broadcasts
from sparge._core.torch_modes import is_in_graph
from sparge._dropin.call import LACKS_GRADIENT, NO_TOKEN_MASKS, SdpaCall
from sparge._dropin.devices import lacks
from sparge._dropin.mask_cache import MaskCache
from sparge._masks.dense import PAIRS, ParsedMask
from sparge._score_mod import ScoreMod, trace_mask_mod

HAS_SCORE_MOD = "it has a score_mod, which needs blocks to be None or a BlockMap"
NO_MASK_BLOCK_SIZE = 2**30  # That of the `BlockMask` that torch makes where none is given
_LISTED_BLOCKS = MaskCache()


class FlexCall(NamedTuple):
    """The arguments of torch's operator. Tracing turns each function into a graph and buffers."""

    query: Tensor
    key: Tensor
    value: Tensor
    score_mod: Any
    block_mask: tuple[Any, ...]  # `BlockMask.as_tuple()`
    scale: float
    kernel_options: dict[str, Any]
    score_mod_other_buffers: tuple[Any, ...] = ()
    mask_mod_other_buffers: tuple[Any, ...] = ()

    def run_torch(self) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the LSE and the rows' largest scores."""
        has_buffers = self.score_mod_other_buffers or self.mask_mod_other_buffers
        return flex_operator(*(self if has_buffers else self[:-2]))


class Mods(NamedTuple):
    """What a traced call adds to plain attention."""

    score_mod: Any  # A graph, or None if it returns the score
    score_buffers: Sequence[Any]  # The tensors and numbers that follow the graph's own arguments
    mask_mod: Any  # A graph, or None if there is no mask
    mask_buffers: Sequence[Any]
    lists: Sequence[Any]  # The counts and indices of the partial K blocks, and of the full ones
    block_size: Sequence[int]

    @classmethod
    def of(cls, call: FlexCall) -> "Mods":
        nodes, mask = list(call.score_mod.graph.nodes), call.block_mask
        score_mod = None if nodes[-1].all_input_nodes == nodes[:1] else call.score_mod
        mask_mod = None if mask[-3] == mask[-2] == NO_MASK_BLOCK_SIZE else mask[-1]
        for_score, for_mask = call.score_mod_other_buffers, call.mask_mod_other_buffers
        return cls(score_mod, for_score, mask_mod, for_mask, mask[2:6], mask[-3:-1])

    def fallback_reason(self, q: Tensor, takes_score_mod: bool) -> str | None:
        """It reads no values, so it serves while torch traces too."""
        buffers = *self.score_buffers, *self.mask_buffers
        if is_differentiated([x for x in buffers if isinstance(x, Tensor)]):
            return LACKS_GRADIENT
        if not all([isinstance(x, (Tensor, int, torch.SymInt)) for x in buffers]):
            return "its score_mod or mask_mod captures a float that varies. Put it into a tensor"
        if self.score_mod is not None and not takes_score_mod:
            return HAS_SCORE_MOD
        if self.score_mod is not None and lacks(q.device, "score_mod"):
            return "this GPU's main loop takes no score_mod. See sparge-doctor"
        if self.mask_mod is not None and lacks(q.device, "token masks"):
            return NO_TOKEN_MASKS
        if not broadcasts(self.lists[0].shape[-3:-1], q.shape[:2]):
            return "its BlockMask is for another batch or other heads. Create it for these"
        score_mod, mask_mod = self.functions(q)
        try:
            if score_mod is not None:
                ScoreMod(score_mod)
            if mask_mod is not None:
                trace_mask_mod(mask_mod)
        except (AttributeError, TypeError, ValueError) as error:
            return f"its {str(error).rstrip('.')}"
        return None

    def functions(self, q: Tensor) -> tuple[Callable[..., Any] | None, Callable[..., Any] | None]:
        """The `score_mod` and the `mask_mod`, as FlexAttention's user wrote them."""
        for_score = [_as_operand(x, q) for x in self.score_buffers]
        for_mask = [_as_operand(x, q) for x in self.mask_buffers]

        def score_mod(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
            return self.score_mod.forward(score, batch, head, query, key, *for_score)

        def mask_mod(batch: Any, head: Any, query: Any, key: Any) -> Any:
            return self.mask_mod.forward(batch, head, query, key, *for_mask)

        return self.score_mod and score_mod, self.mask_mod and mask_mod

    def parse(self, q: Tensor, sk: int) -> ParsedMask:
        from torch.nn.attention.flex_attention import BlockMask  # It loads torch.compile.

        score_mod, mask_mod = self.functions(q)
        if mask_mod is None:
            return ParsedMask({"score_mod": score_mod})
        rows, columns = self.block_size
        lists = *self.lists, None, None, None, None  # The others serve the backward pass.
        mask = BlockMask((q.shape[2], sk), *lists, (rows, columns), mask_mod)
        options = {"score_mod": score_mod, "attn_mask": mask}
        if not is_in_graph(q):
            listed = _LISTED_BLOCKS.get(self.lists[0], None, lambda _: self._count_listed())
            options[PAIRS] = min(round(listed * rows * columns), q.shape[2] * sk)
        return ParsedMask(options)

    def _count_listed(self) -> float:
        """The blocks of one head, on average. It waits for the device."""
        partial, _, full, _ = self.lists
        counts = partial if full is None else partial + full
        return counts.sum().item() * counts.shape[-1] / counts.numel()


def _as_operand(buffer: Any, q: Tensor) -> Any:
    """Whether a function can be traced does not depend on the value of a symbolic integer."""
    if isinstance(buffer, Tensor):
        return buffer if buffer.ndim else buffer.to(q.device)
    return 1 if isinstance(buffer, torch.SymInt) else buffer


class RoutedFlex(SdpaCall):
    """A call as a router takes it. Its caller has applied autocast, and falls back by itself."""

    _mods: Mods | str

    @classmethod
    def of(cls, qkv: Sequence[Tensor], scale: float | None, mods: Mods | str) -> "RoutedFlex":
        """`mods` may be the reason why the call must fall back."""
        call = cls(qkv[0], qkv[1], qkv[2], scale=scale, enable_gqa=True)
        call._mods = mods
        return call

    def after_autocast(self) -> SdpaCall:
        return self

    def has_backward(self) -> bool:
        return False

    def fallback_reason(self, must_be_ours: bool = False, trains: bool = False) -> str | None:
        if isinstance(self._mods, str):
            return self._mods
        return super().fallback_reason(must_be_ours, trains=True)

    def parse_mask(self) -> ParsedMask | str:
        mods = self._mods
        return mods if isinstance(mods, str) else mods.parse(self.query, self.key.shape[2])
