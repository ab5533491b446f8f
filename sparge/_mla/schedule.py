"""The object in which a server keeps MLA's schedule from one layer to the next."""

import sys
from dataclasses import dataclass, field
from typing import Any

from sparge._core.arrays import Array, check_strided, has_values, is_array, place_of, zeros_beside
from sparge._core.torch_modes import is_traced
from sparge._mla import forward
from sparge._mla.problem import Inputs, Settings

FLASH_MLA_FIELDS = 8  # The columns of FlashMLA's own schedule


@dataclass(eq=False)
class FlashMLASchedMeta:
    """How the keys are split among workgroups. The first call that is given it fills it in.

    Set `have_initialized` to False, and the next call fills it in again.
    """

    @dataclass
    class Config:
        """The call that filled it in."""

        b: int
        s_q: int
        h_q: int
        page_block_size: int
        h_k: int
        causal: bool
        is_fp8_kvcache: bool
        topk: int | None
        extra_page_block_size: int | None
        extra_topk: int | None

    have_initialized: bool = False
    config: Config | None = None
    tile_scheduler_metadata: Array | None = None  # int32 [partitions + 1, 6]
    num_splits: Array | None = None  # int32 [batch + 1]: the splits of the sequences before each
    # Kernels read only a schedule that sparge made, for calls of this kind.
    _partitions: Array | None = field(default=None, init=False, repr=False)
    _made_for: tuple[Any, ...] | None = field(default=None, init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is empty, since a schedule fits only the GPU that made it."""
        return type(self), ()


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """An empty schedule. As in FlashMLA, the arguments of its older versions are not needed."""
    return FlashMLASchedMeta(), None


def get_mla_decoding_metadata(
    cache_seqlens: Array, *args: Any, **kwargs: Any
) -> tuple[Array, Array]:
    """For a server that keeps the schedule in tensors: two that stand in for it.

    They hold zeros. Each call that is given them makes its own schedule.
    """
    check_strided("cache_seqlens", cache_seqlens)
    partitions = zeros_beside(cache_seqlens, (2, FLASH_MLA_FIELDS), "int32")
    return partitions, zeros_beside(cache_seqlens, (len(cache_seqlens) + 1,), "int32")


def as_metadata(given: Any, num_splits: Any) -> FlashMLASchedMeta:
    if isinstance(given, FlashMLASchedMeta) and num_splits is None:
        return given
    if is_array(given) and is_array(num_splits):
        return FlashMLASchedMeta(tile_scheduler_metadata=given, num_splits=num_splits)
    raise TypeError(
        f"tile_scheduler_metadata is {type(given).__name__} and num_splits is "
        f"{type(num_splits).__name__}. Pass the two results of sparge.mla.get_mla_metadata()."
    )


def find_partitions(
    meta: FlashMLASchedMeta, operations: Any, inputs: Inputs, settings: Settings
) -> Array | None:
    """The schedule for this call, or None if no sequence may be split."""
    theirs = meta.tile_scheduler_metadata
    if theirs is not None and len(theirs) == 1:  # One partition is how vLLM asks for that.
        return None
    if operations is not forward and not _can_keep_results(inputs.q):
        meta = FlashMLASchedMeta()
    call = _kind_of_call(inputs, settings)
    if not meta.have_initialized or meta._made_for is None:
        meta._partitions, meta.num_splits = operations.schedule(inputs, settings)
        meta.tile_scheduler_metadata, meta.config = meta._partitions, _config(inputs, settings)
        meta.have_initialized, meta._made_for = True, call
    elif meta._made_for != call:
        raise ValueError(
            f"tile_scheduler_metadata was made for {meta._made_for}, but this call has {call}: "
            "q's shape, both top-k, the device and the back end. Call get_mla_metadata() again."
        )
    return meta._partitions


def _kind_of_call(inputs: Inputs, settings: Settings) -> tuple[Any, ...]:
    place, lists = place_of("q", inputs.q), []
    for name in ("indices", "extra_indices_in_kvcache"):
        if (indices := getattr(inputs, name)) is not None:
            place_of(name, indices)
        lists.append(None if indices is None else tuple(indices.shape[2:]))
    return tuple(inputs.q.shape), *lists, place, settings.backend


def _config(inputs: Inputs, settings: Settings) -> FlashMLASchedMeta.Config:
    def size(x: Array | None, axis: int) -> Any:
        return None if x is None else x.shape[axis]

    batch, sq, heads = inputs.q.shape[:3]
    return FlashMLASchedMeta.Config(
        batch,
        sq,
        heads,
        size(inputs.k_cache, 1),
        size(inputs.k_cache, 2),
        settings.is_causal,
        settings.is_fp8,
        size(inputs.indices, -1),
        size(inputs.extra_k_cache, 1),
        size(inputs.extra_indices_in_kvcache, -1),
    )


def _can_keep_results(q: Array) -> bool:
    """torch.compile stores real tensors later. Other tracers would leave their own in an object."""
    is_dynamo = sys.modules["torch"].compiler.is_dynamo_compiling()
    return is_dynamo or (not is_traced() and has_values(q))
