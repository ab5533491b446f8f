"""The tracer: it turns a `score_mod` into a program, which NumPy or a kernel then runs."""

from sparge._score_mod.program import MAX_TABLES, ScoreModProgram
from sparge._score_mod.score_mod import ScoreMod, rebuild

__all__ = ["MAX_TABLES", "ScoreMod", "ScoreModProgram", "rebuild"]
