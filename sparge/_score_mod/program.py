"""A score_mod's program: its text, and the C++ and the NumPy function that are made from it.

The text lists SSA instructions: `load 0 float32 v2;sub v4 v3;float v7;mul v6 v8;add v0 v9`.
v0 to v5 are the parameters, each instruction defines the next value, and the last is the result.
A stored `ScoreMod` holds this text, so an operation's name and meaning never change.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparge._score_mod.derivative import differentiate
from sparge._score_mod.operations import KINDS, OPERATIONS, TABLE_TYPES, Overload

MAX_TABLES, MAX_AXES = 8, 4
PARAMETERS = {"score": "float"} | dict.fromkeys(("batch", "head", "query", "key", "kv_head"), "int")

Operand = Any  # The number of a value as an int, or a constant as a NumPy scalar


class Instruction(NamedTuple):
    overload: Overload
    operands: tuple[Operand, ...]
    table: int | None = None  # For a load: the table's number, which precedes the operands


@dataclass(frozen=True)
class ScoreModProgram:
    """Two are equal if they compute the same from tables of the same dtypes and ranks."""

    text: str
    instructions: tuple[Instruction, ...] = field(init=False, compare=False, repr=False)
    table_types: tuple[tuple[str, int], ...] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        try:
            instructions, table_types = _parse(self.text)
        except (LookupError, OverflowError, ValueError):
            raise ValueError(f"This is not the text of a ScoreMod: {self.text!r}") from None
        object.__setattr__(self, "instructions", instructions)
        object.__setattr__(self, "table_types", table_types)

    def reads(self, parameter: str) -> bool:
        number = list(PARAMETERS).index(parameter)
        return any(type(x) is int and x == number for op in self.instructions for x in op.operands)

    def derivative(self) -> "ScoreModProgram":
        """By the score. It takes the same tables."""
        return ScoreModProgram(differentiate(self.text, len(PARAMETERS)))

    def source(self, struct: str = "ScoreMod") -> str:
        names, lines = list(PARAMETERS), []
        for overload, operands, table in self.instructions:
            args = [names[x] if type(x) is int else _literal(x) for x in operands]
            code = overload.code.format(*([] if table is None else [table]), *args)
            names.append(f"v{len(names)}")
            lines.append(f"    [[maybe_unused]] {overload.result} {names[-1]} = {code};\n")
        parameters = ", ".join(f"{kind} {name}" for name, kind in PARAMETERS.items())
        return (
            f'#include "attention/score_mod.h"\nnamespace sparge {{\nstruct {struct} {{\n'
            f"  DEVICE static float apply(const Table* tables, {parameters}) {{\n"
            f"    using namespace score_mod;\n{''.join(lines)}    return {names[-1]};\n"
            "  }\n};\n}\n"
        )

    def evaluator(self, tables: Sequence[NDArray]) -> Callable[..., NDArray]:
        """`f(score, batch, head, q_idx, kv_idx, kv_head)`, on arrays that broadcast."""

        def evaluate(*arguments: Any) -> NDArray:
            pairs = zip(arguments, PARAMETERS.values(), strict=True)
            values: list[NDArray] = [np.asarray(x, KINDS[kind]) for x, kind in pairs]
            shape = np.broadcast_shapes(*(x.shape for x in values))
            with np.errstate(all="ignore"):
                for overload, operands, table in self.instructions:
                    inputs = [values[x] if type(x) is int else x for x in operands]
                    inputs[:0] = [] if table is None else [tables[table]]
                    values.append(np.asarray(overload.compute(*inputs)))
            result = values[-1]
            return result if result.shape == shape else np.broadcast_to(result, shape).copy()

        return evaluate


@lru_cache(maxsize=256)
def _parse(text: str) -> tuple[tuple[Instruction, ...], tuple[tuple[str, int], ...]]:
    """Only numbers and known operations are kept, so stored text cannot inject C++."""
    kinds, instructions = list(PARAMETERS.values()), []
    table_types: dict[int, tuple[str, int]] = {}
    for line in text.split(";"):
        name, *args = line.split(" ")
        table = None
        if name == "load":
            number, dtype, *args = args
            table, table_type = int(number), (dtype, len(args))
            if table_types.setdefault(table, table_type) != table_type or len(args) > MAX_AXES:
                raise ValueError
        operands, given = [], []
        for arg in args:
            operand, kind = _operand(arg, kinds)
            operands.append(operand)
            given.append(kind)
        overload = OPERATIONS[name][given[-1]] if table is None else _load(dtype, len(args))
        if overload.operands != tuple(given):
            raise ValueError
        instructions.append(Instruction(overload, tuple(operands), table))
        kinds.append(overload.result)
    if kinds[-1] != "float" or len(table_types) > MAX_TABLES:
        raise ValueError
    return tuple(instructions), tuple(table_types[i] for i in range(len(table_types)))


def _operand(arg: str, kinds: list[str]) -> tuple[Operand, str]:
    if re.fullmatch(r"v\d+", arg):
        return int(arg[1:]), kinds[int(arg[1:])]
    if arg in ("True", "False"):
        return np.bool_(arg == "True"), "bool"
    if re.fullmatch(r"-?\d+", arg):
        return np.int64(arg).astype(np.int32), "int"
    with np.errstate(over="ignore"):
        return np.float32(float(arg)), "float"


def _literal(x: Operand) -> str:
    if isinstance(x, np.bool_):
        return "true" if x else "false"
    return f"{'int' if isinstance(x, np.int32) else 'bits_to_float'}({int(x.view(np.uint32)):#x}u)"


def _load(dtype: str, rank: int) -> Overload:
    kind, stored = TABLE_TYPES[dtype]

    def compute(table: NDArray, *indices: NDArray) -> NDArray:
        pairs = zip(indices, table.shape, strict=True)
        place = tuple(np.clip(i, -size, size - 1) for i, size in pairs)
        return np.asarray(table[place]).astype(KINDS[kind])

    code = f"{kind}(look_up<{stored}>(tables[{{}}]{', {}' * rank}))"
    return Overload(("int",) * rank, kind, compute, code)
