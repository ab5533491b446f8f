"""Block-sparse attention: predict the blocks that matter, and compute only those."""

from importlib import import_module
from typing import Any

from sparge import mla
from sparge._arguments.order import TokenOrder
from sparge._arguments.selectors import Budget, MeanSim, Within
from sparge._attention.api import attention, blockmap
from sparge._attention.block_map import AttentionStats, BlockMap, Selection
from sparge._base.errors import OutOfMemoryError, SlowPathWarning
from sparge._base.public import publish
from sparge._dropin.captures import capture, save_capture
from sparge._dropin.report import Report
from sparge._dropin.router import Router
from sparge._dropin.sdpa import patch, scaled_dot_product_attention
from sparge._gemm.api import SegmentGEMMWrapper, segment_gemm
from sparge._hooks import ScoreMod

__version__ = "0.1.0"
__all__ = [
    "AttentionStats",
    "BlockMap",
    "Budget",
    "MeanSim",
    "OutOfMemoryError",
    "Report",
    "Router",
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
publish(__name__)


def __getattr__(name: str) -> Any:
    """These import torch, so they are loaded when they are first named."""
    if name not in ("compat", "integrations"):
        raise AttributeError(f"module 'sparge' has no attribute {name!r}")
    return import_module(f"sparge.{name}")
