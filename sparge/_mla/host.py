"""MLA on the host."""

from numpy.typing import NDArray

import host_ref.mla
from host_ref.mla import Keys
from sparge._core.arrays import to_numpy
from sparge._mla.problem import Inputs, MlaProblem


def attend(problem: MlaProblem, inputs: Inputs) -> tuple[NDArray, ...]:
    x = Inputs(*(x if x is None else to_numpy(x) for x in inputs))

    def keys(cache: NDArray, *lists: NDArray | None) -> Keys:
        return Keys((cache[None] if cache.ndim == 3 else cache)[:, :, 0], problem.form, *lists)

    caches = [keys(x.k_cache, x.indices, x.topk_length, x.block_table, x.cache_seqlens)]
    if x.extra_k_cache is not None:
        caches.append(keys(x.extra_k_cache, x.extra_indices_in_kvcache, x.extra_topk_length))
    descale_q, descale_k = (1 if y is None else y.item() for y in (x.descale_q, x.descale_k))
    return host_ref.mla.attention(
        x.q[:, None] if problem.is_prefill else x.q,
        caches,
        problem.scale * descale_q * descale_k,
        is_causal=problem.is_causal,
        sinks=x.attn_sink,
        value_scale=descale_k,
    )
