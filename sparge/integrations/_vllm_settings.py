"""The settings of vLLM's plugin. They are variables, which all its processes inherit."""

import ast
import os
from typing import Any, NamedTuple

from sparge._select.selectors import Budget, MeanSim, Within

SELECTOR, MIN_TOKENS = "SPARGE_VLLM", "SPARGE_VLLM_MIN_TOKENS"
_SELECTORS = {x.__name__: x for x in (Budget, Within, MeanSim)}


class Settings(NamedTuple):
    blocks: Any
    min_tokens: int

    @classmethod
    def read(cls) -> "Settings":
        text = os.environ.get(MIN_TOKENS) or "8192"
        if not text.strip().isdecimal():
            raise ValueError(f"{MIN_TOKENS} is {text!r}, but must be a count, such as 8192.")
        return cls(_parse_selector(os.environ.get(SELECTOR, "")), int(text))

    def is_long(self, queries: int, keys: int) -> bool:
        """Few queries do not repay the choice of their keys."""
        is_large = keys >= self.min_tokens and queries >= max(self.min_tokens // 8, 128)
        return is_large and self.blocks is not None


def _parse_selector(text: str) -> Any:
    """It is read as a call with constants for arguments, and never run."""
    if text.strip() == "None":
        return None
    try:
        call = ast.parse(text.strip(), mode="eval").body
        if not isinstance(call, ast.Call) or ast.unparse(call.func) not in _SELECTORS:
            raise ValueError("it names no selector")
        named = {str(x.arg): ast.literal_eval(x.value) for x in call.keywords}
        return _SELECTORS[ast.unparse(call.func)](*map(ast.literal_eval, call.args), **named)
    except (SyntaxError, TypeError, ValueError) as error:
        raise ValueError(
            f"{SELECTOR} is {text!r}: {str(error).rstrip('.')}. It must be like Budget(0.125), "
            "Within(0.05) or MeanSim(topk=0.25), or None for exact attention."
        ) from error
