"""Block-sparse attention: predict the blocks that matter, and compute only those."""

from importlib import import_module
from typing import Any

from sparge import mla, patterns
from sparge._attention.api import AttentionStats, attention
from sparge._classify.api import token_mask
from sparge._classify.token_mask import TokenMask
from sparge._core.errors import OutOfMemoryError, SlowPathWarning, UnsupportedError
from sparge._core.stored import publish
from sparge._dropin.capture import capture, save_capture
from sparge._dropin.router import Report, Router
from sparge._dropin.sdpa import patch, scaled_dot_product_attention
from sparge._gemm.api import SegmentGEMMWrapper, segment_gemm
from sparge._score_mod import ScoreMod
from sparge._select.api import blockmap
from sparge._select.order import TokenOrder
from sparge._select.results import BlockMap, KeySelection, Selection
from sparge._select.selectors import Budget, MeanSim, Within

__version__ = "0.2.0"
__all__ = [
    "AttentionStats",
    "BlockMap",
    "Budget",
    "KeySelection",
    "MeanSim",
    "OutOfMemoryError",
    "Report",
    "Router",
    "ScoreMod",
    "SegmentGEMMWrapper",
    "Selection",
    "SlowPathWarning",
    "TokenMask",
    "TokenOrder",
    "UnsupportedError",
    "Within",
    "attention",
    "blockmap",
    "capture",
    "mla",
    "patch",
    "patterns",
    "save_capture",
    "scaled_dot_product_attention",
    "segment_gemm",
    "token_mask",
]
publish(__name__)


def __getattr__(name: str) -> Any:
    """These import torch, so they are loaded when they are first named."""
    if name not in ("compat", "integrations"):
        raise AttributeError(f"module 'sparge' has no attribute {name!r}")
    return import_module(f"sparge.{name}")
