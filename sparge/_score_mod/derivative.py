"""The derivative of a score_mod's program by the score, in forward mode, as another program."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

# An operand's text, or a tuple of an operation's name and its operands
Expression = str | tuple["Expression", ...]
ONE, ZERO, LN_2 = "1.0", "0.0", repr(math.log(2))


def _share(is_chosen: Expression, a: str, b: str) -> Expression:
    """Of an operand of a minimum or a maximum. A tie is split evenly, as in torch."""
    return "where", ("eq", a, b), "0.5", ("float", is_chosen)


def _zero_at_zero(x: str, otherwise: Expression) -> Expression:
    return "where", ("eq", x, ZERO), ZERO, otherwise


# From the result `y` and the operands to the partial derivative by each operand. All other
# operations, but `where`, have a derivative of 0.
_PARTIALS: dict[str, Callable[..., Sequence[Expression]]] = {
    "float": lambda y, x: [ONE],
    "add": lambda y, a, b: [ONE, ONE],
    "sub": lambda y, a, b: [ONE, "-1.0"],
    "mul": lambda y, a, b: [b, a],
    "div": lambda y, a, b: [("div", ONE, b), ("neg", ("div", y, b))],
    "remainder": lambda y, a, b: [ONE, ("neg", ("floor_divide", a, b))],
    "pow": lambda y, a, b: [
        _zero_at_zero(b, ("mul", b, ("pow", a, ("sub", b, ONE)))),
        _zero_at_zero(a, ("mul", y, ("log", a))),
    ],
    "neg": lambda y, x: ["-1.0"],
    "abs": lambda y, x: [_zero_at_zero(x, ("where", ("lt", x, ZERO), "-1.0", ONE))],
    "minimum": lambda y, a, b: [_share(("lt", a, b), a, b), _share(("lt", b, a), a, b)],
    "maximum": lambda y, a, b: [_share(("lt", b, a), a, b), _share(("lt", a, b), a, b)],
    "sqrt": lambda y, x: [("div", "0.5", y)],
    "exp": lambda y, x: [y],
    "exp2": lambda y, x: [("mul", y, LN_2)],
    "log": lambda y, x: [("div", ONE, x)],
    "log2": lambda y, x: [("div", ONE, ("mul", x, LN_2))],
    "log1p": lambda y, x: [("div", ONE, ("add", x, ONE))],
    "tanh": lambda y, x: [("sub", ONE, ("mul", y, y))],
    "sigmoid": lambda y, x: [("mul", y, ("sub", ONE, y))],
    "sin": lambda y, x: [("cos", x)],
    "cos": lambda y, x: [("neg", ("sin", x))],
}


def differentiate(text: str, parameters: int) -> str:
    """The same instructions, and then those of the derivative by the first parameter."""
    lines = text.split(";")
    result, tangents = f"v{parameters + len(lines) - 1}", {"v0": ONE}  # Any other tangent is 0.

    def emit(x: Expression) -> str:
        if isinstance(x, str):
            return x
        lines.append(" ".join(map(emit, x)))
        return f"v{parameters + len(lines) - 1}"

    def times(partial: Expression, tangent: str) -> Expression:
        if tangent == ONE:
            return partial
        # A part that does not depend on the score here adds nothing, even with an infinite slope.
        return tangent if partial == ONE else _zero_at_zero(tangent, ("mul", partial, tangent))

    for number, line in enumerate(tuple(lines), parameters):
        name, *operands = line.split(" ")
        if name == "load" or not any(x in tangents for x in operands):
            continue
        if name == "where":
            branches = (tangents.get(x, ZERO) for x in operands[1:])
            tangents[f"v{number}"] = emit(("where", operands[0], *branches))
        elif name in _PARTIALS:
            partials = zip(_PARTIALS[name](f"v{number}", *operands), operands, strict=True)
            terms = [times(partial, tangents[x]) for partial, x in partials if x in tangents]
            tangents[f"v{number}"] = emit(reduce(lambda a, b: ("add", a, b), terms))
    emit(("float", tangents.get(result, ZERO)))
    return ";".join(lines)
