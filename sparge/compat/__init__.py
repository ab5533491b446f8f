"""SpargeAttn's interface: import from here what you imported from `spas_sage_attn`."""

import sys

from sparge._core.extras import from_extra

with from_extra("torch"):
    from sparge.compat import autotune, core, utils
    from sparge.compat.autotune import (
        SparseAttentionMeansim,
        extract_sparse_attention_state_dict,
        load_sparse_attention_state_dict,
        load_thresholds,
    )
    from sparge.compat.core import (
        block_sparse_sage2_attn_cuda,
        spas_sage2_attn_meansim_cuda,
        spas_sage2_attn_meansim_topk_cuda,
        spas_sage_attn_meansim_cuda,
        spas_sage_attn_meansim_topk_cuda,
    )
    from sparge.compat.utils import get_block_map_meansim, precision_metric

__all__ = [
    "SparseAttentionMeansim",
    "block_sparse_sage2_attn_cuda",
    "extract_sparse_attention_state_dict",
    "get_block_map_meansim",
    "install",
    "load_sparse_attention_state_dict",
    "load_thresholds",
    "precision_metric",
    "spas_sage2_attn_meansim_cuda",
    "spas_sage2_attn_meansim_topk_cuda",
    "spas_sage_attn_meansim_cuda",
    "spas_sage_attn_meansim_topk_cuda",
]
_NAME = "spas_sage_attn"


def install() -> None:
    """Makes this process's imports of `spas_sage_attn`, and of its modules, find these."""
    ours = sys.modules[__name__]
    if sys.modules.get(_NAME, ours) is not ours:
        raise RuntimeError(
            f"{_NAME} is already imported, so some code would go on using it. Call "
            "sparge.compat.install() before the packages that import it."
        )
    sys.modules[_NAME] = ours
    for module in (autotune, core, utils):
        sys.modules[module.__name__.replace(__name__, _NAME)] = module
