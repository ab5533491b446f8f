"""Block-sparse attention: predict the blocks that matter, and compute only those."""

from sparge.api import attention, blockmap
from sparge.block_map import AttentionStats, BlockMap, Selection
from sparge.captures import capture, save_capture
from sparge.errors import OutOfMemoryError, SlowPathWarning
from sparge.hooks import ScoreMod
from sparge.order import TokenOrder
from sparge.selectors import Budget, MeanSim, Within

__version__ = "0.1.0"
__all__ = [
    "AttentionStats",
    "BlockMap",
    "Budget",
    "MeanSim",
    "OutOfMemoryError",
    "ScoreMod",
    "Selection",
    "SlowPathWarning",
    "TokenOrder",
    "Within",
    "attention",
    "blockmap",
    "capture",
    "save_capture",
]
