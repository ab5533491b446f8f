"""Block-sparse attention: predict the blocks that matter, and compute only those."""

from importlib import import_module
from typing import Any

from sparge import mla
from sparge.api import attention, blockmap
from sparge.block_map import AttentionStats, BlockMap, Selection
from sparge.captures import capture, save_capture
from sparge.errors import OutOfMemoryError, SlowPathWarning
from sparge.gemm.api import SegmentGEMMWrapper, segment_gemm
from sparge.hooks import ScoreMod
from sparge.order import TokenOrder
from sparge.report import Report
from sparge.sdpa import patch, scaled_dot_product_attention
from sparge.selectors import Budget, MeanSim, Within

__version__ = "0.1.0"
__all__ = [
    "AttentionStats",
    "BlockMap",
    "Budget",
    "MeanSim",
    "OutOfMemoryError",
    "Report",
    "ScoreMod",
    "SegmentGEMMWrapper",
    "Selection",
    "SlowPathWarning",
    "TokenOrder",
    "Within",
    "attention",
    "blockmap",
    "capture",
    "mla",
    "patch",
    "save_capture",
    "scaled_dot_product_attention",
    "segment_gemm",
]


def __getattr__(name: str) -> Any:
    """These import torch, so they are loaded when they are first named."""
    if name not in ("compat", "integrations"):
        raise AttributeError(f"module 'sparge' has no attribute {name!r}")
    return import_module(f"sparge.{name}")
