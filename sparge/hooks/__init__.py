"""Logits hooks: a `score_mod` is traced into a program, which NumPy or a kernel then runs."""

from sparge.hooks.program import MAX_TABLES, Hook
from sparge.hooks.score_mod import ScoreMod

__all__ = ["MAX_TABLES", "Hook", "ScoreMod"]
