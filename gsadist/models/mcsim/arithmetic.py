"""MCSim's expressions, which follow C, as text in gsadist's expression language."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from lark import Token, Tree

from gsadist.errors import InputError, UnsupportedError
from gsadist.models.expressions import FUNCTIONS, build
from gsadist.models.graph import Graph

_TEMPLATES = {
    "fabs": "abs({0})",
    "fmin": "min({0}, {1})",
    "fmax": "max({0}, {1})",
    "lnGamma": "lgamma({0})",
    "and": "({0} and {1})",
    "CDFNormal": f"(0.5 * erfc(-{{0}} / {math.sqrt(2)!r}))",
    "lnDFNormal": f"(-{math.log(2 * math.pi) / 2!r}"
    " - log({2}) - 0.5 * (({0} - {1}) / {2})**2)",
}


class Value(NamedTuple):
    """`text` needs no further brackets. C divides two integers without a remainder."""

    text: str
    is_integer: bool = False


class Arithmetic:
    """`read` gives the text for a name, and `derivative` for dt() of one."""

    def __init__(
        self, read: Callable[[str], str], derivative: Callable[[str], str], index: int | None = None
    ):
        self.read, self.derivative, self.index = read, derivative, index

    def __call__(self, tree: Any) -> Value:
        return getattr(self, f"_{tree.data}")(*tree.children)

    def name_of(self, tree: Tree[Token]) -> str:
        """x[i + 1] is x_3 when i is 2."""
        if tree.data != "name":
            raise InputError("expected the name of a state.")
        name, subscript = [*tree.children, None][:2]
        if subscript is None:
            return str(name)

        def counter(symbol: str) -> str:
            if symbol != "i" or self.index is None:
                raise InputError(
                    f"an index may use only numbers, and i after a range, not {symbol}."
                )
            return str(self.index)

        text = _Index(counter, counter, self.index)(subscript).text
        value = build(text, Graph(), counter).value  # type: ignore[arg-type]
        if not (value >= 0 and float(value).is_integer()):
            raise InputError(f"the index of {name} is {value:g}, not a whole number from 0 up.")
        return f"{name}_{int(value)}"

    def _number(self, token: Token) -> Value:
        if not token.isdigit() or len(token) > 18:
            return Value(repr(float(token)).replace("inf", "1e999"))
        is_octal = token.startswith("0") and not set(token) & set("89")
        return Value(str(int(token, 8 if is_octal else 10)), True)

    def _name(self, *children: Any) -> Value:
        return Value(self.read(self.name_of(Tree("name", list(children)))))

    def _derivative(self, state: Tree[Token]) -> Value:
        return Value(self.derivative(self.name_of(state)))

    def _unary(self, sign: Token, operand: Tree[Token]) -> Value:
        value = self(operand)
        return value if sign == "+" else value._replace(text=f"(-{value.text})")

    def _ternary(self, *parts: Tree[Token]) -> Value:
        test, a, b = map(self, parts)
        # A chain of alternatives needs no brackets, and Python's parser allows only so many.
        otherwise = b.text[1:-1] if parts[2].data == "ternary" else b.text
        return Value(f"({a.text} if {test.text} else {otherwise})", a.is_integer and b.is_integer)

    def _comparison(self, first: Tree[Token], *rest: Any) -> Value:
        # In C, == and != bind less tightly than < and >, and comparisons do not chain.
        sides, equalities = [self(first).text], []
        for operator, operand in zip(rest[::2], rest[1::2], strict=True):
            if operator in ("==", "!="):
                sides.append(self(operand).text)
                equalities.append(operator)
            else:
                sides[-1] = f"({sides[-1]} {operator} {self(operand).text})"
        text = sides[0]
        for operator, side in zip(equalities, sides[1:], strict=True):
            text = f"({text} {operator} {side})"
        return Value(text, True)

    def _sum(self, first: Tree[Token], *rest: Any) -> Value:
        text, is_integer = self(first)
        for operator, operand in zip(rest[::2], map(self, rest[1::2]), strict=True):
            text, is_integer = (
                f"{text} {operator} {operand.text}",
                is_integer and operand.is_integer,
            )
            if is_integer and operator == "/":
                text = f"trunc({text})"
        return Value(f"({text})", is_integer)

    _product = _sum

    def _call(self, name: Token, *arguments: Any) -> Value:
        texts = [self(argument).text for argument in arguments]
        if name in _TEMPLATES:
            count = sum(f"{{{i}}}" in _TEMPLATES[name] for i in range(3))
            template = _TEMPLATES[name]
        elif name in FUNCTIONS:
            count = FUNCTIONS[name][0] or 2
            template = f"{name}({', '.join(['{}'] * count)})"
        else:
            raise UnsupportedError(f"gsadist does not support the function {name} here.")
        if len(texts) != count:
            raise InputError(f"{name} takes {count} argument(s), not {len(texts)}.")
        return Value(template.format(*texts), name == "and")


class _Index(Arithmetic):
    def _name(self, *children: Any) -> Value:
        return super()._name(*children)._replace(is_integer=True)
