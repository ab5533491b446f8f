"""The tracer: it turns a `score_mod` or a `mask_mod` into a program for NumPy or a kernel."""

from sparge._score_mod.mask_mod import trace_mask_mod
from sparge._score_mod.program import MAX_TABLES, ScoreModProgram
from sparge._score_mod.score_mod import ScoreMod, rebuild

__all__ = ["MAX_TABLES", "ScoreMod", "ScoreModProgram", "rebuild", "trace_mask_mod"]
