"""SBML's mathematics as text in gsadist's expression language."""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import libsbml

from gsadist.errors import InputError, UnsupportedError
from gsadist.models.expressions import MAX_LENGTH

AVOGADRO = 6.02214179e23


_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")


def _types(prefix: str, **table: Any) -> dict[int, Any]:
    return {getattr(libsbml, f"AST_{prefix}{name}"): value for name, value in table.items()}


_TEMPLATES = {
    **_types("CONSTANT_", E=repr(math.e), PI=repr(math.pi), TRUE="1", FALSE="0"),
    **_types("", NAME_AVOGADRO=repr(AVOGADRO), DIVIDE="({0} / {1})", POWER="pow({0}, {1})"),
    **_types("LOGICAL_", NOT="(not {0})", IMPLIES="(not {0} or {1})"),
    **_types(
        "FUNCTION_",
        **{name.upper(): f"{name}({{0}})" for name in ("abs", "exp", "floor", *_TRIGONOMETRIC)},
        **{f"ARC{name.upper()}": f"a{name}({{0}})" for name in _TRIGONOMETRIC},
        SEC="(1 / cos({0}))", CSC="(1 / sin({0}))", COT="(1 / tan({0}))",
        SECH="(1 / cosh({0}))", CSCH="(1 / sinh({0}))", COTH="(1 / tanh({0}))",
        ARCSEC="acos(1 / {0})", ARCCSC="asin(1 / {0})", ARCCOT="atan(1 / {0})",
        ARCSECH="acosh(1 / {0})", ARCCSCH="asinh(1 / {0})", ARCCOTH="atanh(1 / {0})",
        LN="log({0})", CEILING="ceil({0})", FACTORIAL="gamma({0} + 1)", POWER="pow({0}, {1})",
        QUOTIENT="trunc({0} / {1})", REM="fmod({0}, {1})", ROOT="pow({1}, 1 / {0})",
        LOG="(log10({1}) / log10({0}))",
    ),
}  # fmt: skip
#: Operators of any number of arguments, and their value for none.
_JOINED = _types(
    "", PLUS=("+", "0"), TIMES=("*", "1"), LOGICAL_AND=("and", "1"), LOGICAL_OR=("or", "0")
)
_RELATIONS = _types("RELATIONAL_", EQ="==", NEQ="!=", LT="<", LEQ="<=", GT=">", GEQ=">=")
_EXTREMES = _types("FUNCTION_", MIN="min", MAX="max")


def number(value: float) -> str:
    if math.isfinite(value):
        return repr(float(value)) if value >= 0 else f"({value!r})"
    return "(0 / 0)" if math.isnan(value) else "1e999" if value > 0 else "(-1e999)"


class MathML:
    """`symbol` gives the text for an id, and `rate_of` for its rate. `time` is time's text."""

    def __init__(
        self, model: Any, symbol: Callable[[str], str], rate_of: Callable[[str], str], time: str
    ):
        self.model, self.symbol, self.rate_of, self.time = model, symbol, rate_of, time

    def __call__(self, node: Any, local: Mapping[str, str] | None = None) -> str:
        """The text needs no further brackets. `local` names hide the model's."""
        local, kind = local or {}, node.getType()
        if node.isNumber():
            return number(node.getValue())
        if kind == libsbml.AST_NAME:
            return local.get(node.getName()) or self.symbol(node.getName())
        if kind == libsbml.AST_NAME_TIME:
            return self.time
        if kind == libsbml.AST_FUNCTION_DELAY:
            raise UnsupportedError("gsadist does not support delays (the delay function).")
        if kind == libsbml.AST_FUNCTION_RATE_OF:
            name = node.getChild(0).getName()
            return "0" if name in local else self.rate_of(name)
        text = self._operation(node, [self(child, local) for child in _operands(node)])
        if len(text) > MAX_LENGTH:
            raise InputError("an expression is too long once its functions are expanded.")
        return text

    def _operation(self, node: Any, args: list[str]) -> str:
        kind = node.getType()
        if kind in _JOINED:
            operator, empty = _JOINED[kind]
            return f"({f' {operator} '.join(args)})" if args else empty
        if kind in _RELATIONS:
            return (
                f"({' and '.join(f'{a} {_RELATIONS[kind]} {b}' for a, b in pairwise(args)) or 1})"
            )
        if kind in _EXTREMES and args:
            return f"{_EXTREMES[kind]}({', '.join(args)})" if len(args) > 1 else args[0]
        if kind == libsbml.AST_MINUS and args:
            return f"({' - '.join(args)})" if len(args) > 1 else f"(-{args[0]})"
        if kind == libsbml.AST_LOGICAL_XOR:
            return f"mod({' + '.join(f'({x} != 0)' for x in args) or 0}, 2)"
        if kind == libsbml.AST_FUNCTION_PIECEWISE:
            pieces = "".join(
                f"{x} if {test} else " for x, test in zip(args[::2], args[1::2], strict=False)
            )
            return f"({pieces}{args[-1] if len(args) % 2 else number(math.nan)})"
        if kind == libsbml.AST_FUNCTION:
            return self._expand(node.getName(), args)
        if kind not in _TEMPLATES:
            raise UnsupportedError(f"gsadist does not support the function {node.getName()}.")
        if not node.hasCorrectNumberArguments():
            raise InputError(
                f"{node.getName() or 'an operator'} has the wrong number of arguments."
            )
        if len(args) == 1 and kind in (libsbml.AST_FUNCTION_ROOT, libsbml.AST_FUNCTION_LOG):
            args = ["2" if kind == libsbml.AST_FUNCTION_ROOT else "10", *args]
        return _TEMPLATES[kind].format(*args)

    def _expand(self, name: str, args: list[str]) -> str:
        function = self.model.getFunctionDefinition(name)
        if (
            function is None
            or function.getBody() is None
            or function.getNumArguments() != len(args)
        ):
            raise InputError(f"there is no function {name} of {len(args)} argument(s).")
        if "distribution" in function.getAnnotationString():
            raise UnsupportedError(f"gsadist does not support random draws ({name}).")
        names = [function.getArgument(i).getName() for i in range(len(args))]

        def hidden_rate(_: str) -> str:
            raise UnsupportedError("gsadist does not support rateOf inside a function definition.")

        inner = MathML(self.model, self.symbol, hidden_rate, self.time)
        return inner(function.getBody(), dict(zip(names, args, strict=True)))


def _operands(node: Any) -> list[Any]:
    """libSBML nests a long sum or product to the left; this flattens it."""
    operands = [node.getChild(i) for i in range(node.getNumChildren())]
    while node.getType() in _JOINED and operands and operands[0].getType() == node.getType():
        operands[:1] = [operands[0].getChild(i) for i in range(operands[0].getNumChildren())]
    return operands
