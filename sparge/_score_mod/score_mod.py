"""A traced `score_mod`."""

import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from sparge._core.arrays import Array
from sparge._core.stored import Stored
from sparge._score_mod.numpy_tables import with_traced_arrays
from sparge._score_mod.program import ScoreModProgram
from sparge._score_mod.proxies import ArrayConversionError
from sparge._score_mod.trace import Trace, check_table, table_dtype

_SIGNATURE = "(score, batch, head, q_idx, kv_idx)"


class ScoreMod(Stored):
    """A `score_mod` that is traced here, once, and not on each call.

    `function(score, batch, head, q_idx, kv_idx)` gives the new logit, as in FlexAttention. A sixth
    parameter without a default gets the KV head. Python numbers that it uses are fixed now, but the
    tensors or arrays that it indexes are read on each call, so changes in place are seen.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        count = _count_parameters(function)
        try:
            traced = _trace(function, count)
        except ArrayConversionError:  # It may have indexed a NumPy array.
            traced = None
        text, self._tables = traced or _trace_with_arrays(function, count)
        self._program = ScoreModProgram(text)

    def __repr__(self) -> str:
        return f"ScoreMod({self._program.text!r})"

    def _state(self) -> dict[str, Any]:
        return {"text": self._program.text, "tables": self._tables}

    def _restore(self, text: str, tables: Sequence[Array]) -> None:
        self._program, self._tables = ScoreModProgram(text), tuple(tables)
        for table in tables:
            check_table(table)
        if (given := tuple((table_dtype(x), x.ndim) for x in tables)) != self._program.table_types:
            raise ValueError(
                "score_mod was traced with tables of the dtypes and ranks "
                f"{self._program.table_types}, but now they are {given}. Make a new ScoreMod."
            )


def rebuild(text: str, tables: Sequence[Array]) -> ScoreMod:
    """A `ScoreMod` from its program's text and its tables."""
    score_mod = ScoreMod.__new__(ScoreMod)
    score_mod._restore(text, tables)
    return score_mod


def _trace(function: Callable, count: int) -> tuple[str, tuple[Array, ...]]:
    trace = Trace()
    result = function(*trace.parameters()[:count])
    if result is None or isinstance(result, tuple):
        raise TypeError(f"score_mod returned {result}. It must return the new score.")
    result = trace.value(result)
    if result.kind == "bool":
        raise TypeError(
            "score_mod returned a bool, but it must return the new score. "
            'To mask, return where(keep, score, -float("inf")).'
        )
    return trace.finish(result)


def _trace_with_arrays(function: Callable, count: int) -> tuple[str, tuple[Array, ...]]:
    try:
        return _trace(with_traced_arrays(function, {}), count)
    except ArrayConversionError:
        raise TypeError(
            "score_mod indexes a NumPy array that sparge cannot reach, such as an attribute, an "
            "item of a container or one that it makes, or it converts a traced value to an array. "
            "Bind the array to a variable outside the function or to a default, as in "
            f"`def f({_SIGNATURE[1:-1]}, table=self.table)`, and cast with x.astype(dtype)."
        ) from None


def _count_parameters(function: Any) -> int:
    if type(function) is FunctionType and not function.__dict__:  # Much quicker than `inspect`
        code = function.__code__
        required = code.co_argcount - len(function.__defaults__ or ())
        if required in (5, 6) and not code.co_kwonlyargcount:
            return required
    if not callable(function):
        raise TypeError(
            f"score_mod must be a function of {_SIGNATURE}, not a {type(function).__name__}."
        )
    signature = inspect.signature(getattr(function, "forward", function))  # A torch Module's
    for count in (5, 6):
        try:
            signature.bind(*range(count))
        except TypeError:
            continue
        return count
    raise TypeError(
        f"score_mod takes ({', '.join(signature.parameters)}), but it must take {_SIGNATURE}, and "
        "may take the KV head as a sixth. Give any others defaults. Pass a mask_mod as mask_mod."
    )
