"""A hook's program: its text, and the C++ and the NumPy function that are made from it.

The text is a list of steps, such as `load 0 float32 v2;sub v4 v3;float v7;mul v6 v8;add v0 v9`.
v0 to v5 are the hook's parameters, each step defines the next value, and the last is the result.
A stored `ScoreMod` holds this text, so an operation's name and meaning never change.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparge._score_mod.operations import KINDS, OPERATIONS, TABLE_TYPES, Form

MAX_TABLES, MAX_AXES = 8, 4
PARAMETERS = {"score": "float"} | dict.fromkeys(("batch", "head", "query", "key", "kv_head"), "int")

Operand = Any  # The number of a value as an int, or a constant as a NumPy scalar


class Step(NamedTuple):
    form: Form
    operands: tuple[Operand, ...]
    table: int | None = None  # Comes before the operands


@dataclass(frozen=True)
class ScoreModProgram:
    """Two are equal if they compute the same from tables of the same dtypes and ranks."""

    text: str
    steps: tuple[Step, ...] = field(init=False, compare=False, repr=False)
    table_types: tuple[tuple[str, int], ...] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        try:
            steps, table_types = _parse(self.text)
        except (LookupError, OverflowError, ValueError):
            raise ValueError(f"This is not the text of a ScoreMod: {self.text!r}") from None
        object.__setattr__(self, "steps", steps)
        object.__setattr__(self, "table_types", table_types)

    def source(self) -> str:
        names, lines = list(PARAMETERS), []
        for form, operands, table in self.steps:
            words = [names[x] if type(x) is int else _literal(x) for x in operands]
            code = form.code.format(*([] if table is None else [table]), *words)
            names.append(f"v{len(names)}")
            lines.append(f"    [[maybe_unused]] {form.result} {names[-1]} = {code};\n")
        parameters = ", ".join(f"{kind} {name}" for name, kind in PARAMETERS.items())
        return (
            '#include "attention/score_mod.h"\nnamespace sparge {\nstruct ScoreMod {\n'
            f"  DEVICE static float apply(const Table* tables, {parameters}) {{\n"
            f"    using namespace score_mod;\n{''.join(lines)}    return {names[-1]};\n  }}\n}};\n}}\n"
        )

    def evaluator(self, tables: Sequence[NDArray]) -> Callable[..., NDArray]:
        """`f(score, batch, head, q_idx, kv_idx, kv_head)`, on arrays that broadcast."""

        def evaluate(*arguments: Any) -> NDArray:
            pairs = zip(arguments, PARAMETERS.values(), strict=True)
            values: list[NDArray] = [np.asarray(x, KINDS[kind]) for x, kind in pairs]
            shape = np.broadcast_shapes(*(x.shape for x in values))
            with np.errstate(all="ignore"):
                for form, operands, table in self.steps:
                    inputs = [values[x] if type(x) is int else x for x in operands]
                    inputs[:0] = [] if table is None else [tables[table]]
                    values.append(np.asarray(form.compute(*inputs)))
            result = values[-1]
            return result if result.shape == shape else np.broadcast_to(result, shape).copy()

        return evaluate


@lru_cache(maxsize=256)
def _parse(text: str) -> tuple[tuple[Step, ...], tuple[tuple[str, int], ...]]:
    """Keeps nothing of the text but numbers and entries of our own tables."""
    kinds, steps = list(PARAMETERS.values()), []
    table_types: dict[int, tuple[str, int]] = {}
    for line in text.split(";"):
        name, *words = line.split(" ")
        table = None
        if name == "load":
            number, dtype, *words = words
            table, table_type = int(number), (dtype, len(words))
            if table_types.setdefault(table, table_type) != table_type or len(words) > MAX_AXES:
                raise ValueError
        operands, given = [], []
        for word in words:
            operand, kind = _operand(word, kinds)
            operands.append(operand)
            given.append(kind)
        form = OPERATIONS[name][given[-1]] if table is None else _load(dtype, len(words))
        if form.operands != tuple(given):
            raise ValueError
        steps.append(Step(form, tuple(operands), table))
        kinds.append(form.result)
    if kinds[-1] != "float" or len(table_types) > MAX_TABLES:
        raise ValueError
    return tuple(steps), tuple(table_types[i] for i in range(len(table_types)))


def _operand(word: str, kinds: list[str]) -> tuple[Operand, str]:
    if re.fullmatch(r"v\d+", word):
        return int(word[1:]), kinds[int(word[1:])]
    if word in ("True", "False"):
        return np.bool_(word == "True"), "bool"
    if re.fullmatch(r"-?\d+", word):
        return np.int64(word).astype(np.int32), "int"
    with np.errstate(over="ignore"):
        return np.float32(float(word)), "float"


def _literal(x: Operand) -> str:
    if isinstance(x, np.bool_):
        return "true" if x else "false"
    return f"{'int' if isinstance(x, np.int32) else 'bits_to_float'}({int(x.view(np.uint32)):#x}u)"


def _load(dtype: str, rank: int) -> Form:
    kind, stored = TABLE_TYPES[dtype]

    def compute(table: NDArray, *indices: NDArray) -> NDArray:
        pairs = zip(indices, table.shape, strict=True)
        place = tuple(np.clip(i, -size, size - 1) for i, size in pairs)
        return np.asarray(table[place]).astype(KINDS[kind])

    code = f"{kind}(look_up<{stored}>(tables[{{}}]{', {}' * rank}))"
    return Form(("int",) * rank, kind, compute, code)
