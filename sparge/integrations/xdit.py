"""An attention function for xDiT, which exchanges the tokens between the GPUs itself."""

from collections.abc import Callable
from typing import Any

from sparge._core.extras import from_extra

with from_extra("xdit"):
    import torch
    from torch import Tensor

from sparge._dropin.arbiter import Arbiter
from sparge._dropin.call import Call
from sparge._dropin.router import Router
from sparge._dropin.steps import check_model, pass_watcher

__all__ = ["AttentionFunction", "register"]

_Function = Callable[..., tuple[Tensor, Tensor | None]]


def register(
    blocks: Any, model: Any = None, *, backend: str = "SDPA_FLASH", **settings: Any
) -> Router:
    """Takes the place of one of xDiT's back ends, whose list is closed. Then choose that one.

    What sparge does not serve goes to the function that was there.

    Args:
        blocks, model, settings: As for `sparge.patch`. A function for `blocks` needs the model.
        backend: The name of an `AttentionBackendType` that computes in 16 bits.
    """
    with from_extra("xdit"):
        from xfuser.core.distributed import attention_backend as xdit

    names = xdit.AttentionBackendType.__members__
    if backend not in names:
        raise ValueError(f"backend is {backend!r}, but xDiT has only {', '.join(names)}.")
    previous = xdit.ATTENTION_FUNCTION_REGISTRY[names[backend]]
    original = previous._previous if isinstance(previous, AttentionFunction) else previous
    function = AttentionFunction(blocks, model, original, **settings)
    if isinstance(previous, AttentionFunction):
        previous.close()
    xdit.register_attention_function(names[backend])(function)
    return function.router


class AttentionFunction:
    """What xDiT's `register_attention_function` takes: BHSD tensors in, the output and LSE out.

    Calls that are not served go to `previous`, or else to torch's SDPA, which has no LSE.
    """

    def __init__(
        self, blocks: Any, model: Any = None, previous: _Function | None = None, **settings: Any
    ) -> None:
        self._arbiter, self._previous, self._program = Arbiter(blocks, **settings), previous, None
        self.router = Router(self._arbiter)
        check_model(model)
        if self._arbiter.needs_clock:
            if model is None:
                raise ValueError("A function for blocks, and reuse_steps, need the model. Pass it.")
            watch = pass_watcher(self._arbiter.clock, model)
            self._program = model.register_forward_pre_hook(watch, with_kwargs=True)

    def close(self) -> None:
        """Takes its hook off the model."""
        if self._program is not None:
            self._program.remove()

    @torch.compiler.disable
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        mask = _mask(key, attention_kwargs or {})
        call = Call(query, key, value, mask, dropout_p or 0.0, bool(is_causal), None, True)
        if (served := self._arbiter.attend(call, want_lse=True)) is not None:
            return served.out, served.lse
        if self._previous is None or mask is not None:  # Most of xDiT's functions drop a mask.
            return call.in_torch(), None
        return self._previous(query, key, value, dropout_p, is_causal, attention_kwargs)


def _mask(key: Tensor, given: dict[str, Any]) -> Tensor | None:
    if given.get("attn_mask") is not None or given.get("indices_k") is None:
        return given.get("attn_mask")
    batch, _, sk, _ = key.shape
    kept = key.new_zeros(batch * sk, dtype=torch.bool)
    return kept.index_fill_(0, given["indices_k"].long(), True).view(batch, 1, 1, sk)
