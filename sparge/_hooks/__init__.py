"""Logits hooks: a `score_mod` is traced into a program, which NumPy or a kernel then runs."""

from sparge._hooks.program import MAX_TABLES, Hook
from sparge._hooks.score_mod import ScoreMod, rebuild

__all__ = ["MAX_TABLES", "Hook", "ScoreMod", "rebuild"]
