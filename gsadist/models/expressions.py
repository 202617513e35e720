"""The expression language of study files, read against a whitelist and never executed."""

import ast
import math
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any

from gsadist.errors import InputError, quiet, suggest
from gsadist.models.graph import UNARY, Graph, Node

MAX_LENGTH = 100_000
KEYWORDS = ("and", "or", "not", "if", "else")
CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}
_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")

_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_COMPARISONS: dict[type, Callable[[Node, Node], Node]] = {
    ast.Lt: lambda a, b: a < b,
    ast.LtE: lambda a, b: a <= b,
    ast.Gt: lambda a, b: a > b,
    ast.GtE: lambda a, b: a >= b,
    ast.Eq: lambda a, b: a.graph.apply("eq", a, b),
    ast.NotEq: lambda a, b: a.graph.apply("ne", a, b),
}


def _primitive(op: str) -> Callable[..., Node]:
    return lambda *args: args[0].graph.apply(op, *args)


_floor = _primitive("floor")


def _trunc(x: Node) -> Node:
    return (x < 0).select(-_floor(-x), _floor(x))


def _mod(a: Node, b: Node) -> Node:
    return a - b * _floor(a / b)


#: Name -> (number of arguments, or None for two and more; builder).
FUNCTIONS: dict[str, tuple[int | None, Callable[..., Node]]] = {
    **{op: (1, _primitive(op)) for op in UNARY},
    "atan2": (2, _primitive("atan2")),
    "pow": (2, _primitive("pow")),
    "ln": (1, _primitive("log")),
    "gamma": (1, _primitive("tgamma")),
    "min": (None, lambda *args: reduce(_primitive("min"), args)),
    "max": (None, lambda *args: reduce(_primitive("max"), args)),
    "ceil": (1, lambda x: -_floor(-x)),
    "trunc": (1, _trunc),
    "sign": (1, lambda x: (x > 0) - (x < 0)),
    "mod": (2, _mod),
    "fmod": (2, lambda a, b: a - b * _trunc(a / b)),
}


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and text.isidentifier() and text not in KEYWORDS


def names_in(text: str) -> list[str]:
    """The names that an expression reads, in order. Raises InputError if it is malformed."""
    graph, names = Graph(), dict[str, None]()

    def record(name: str) -> Node:
        names[name] = None
        return graph.number(1)

    build(text, graph, record)
    return list(names)


def rename(text: str, names: Mapping[str, str]) -> str:
    """Replace names, but not functions that are spelt like them."""

    def replace(match: re.Match[str]) -> str:
        return match[0] if text.startswith("(", match.end()) else names.get(match[0], match[0])

    return _NAME.sub(replace, text)


def build(text: str, graph: Graph, lookup: Callable[[str], Node]) -> Node:
    """Add an expression to `graph`, with `lookup` giving the node of each name."""
    try:
        tree, names = _parse(text)
        return _Builder(graph, lookup, names).visit(tree)
    except (RecursionError, MemoryError):
        raise InputError(
            f"{_quote(text)} is too long or nests too deeply. Split it into definitions."
        ) from None
    except SyntaxError as error:
        raise InputError(f"Cannot read {_quote(text)}: {error.msg}.") from None


def _quote(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")


@lru_cache(maxsize=16384)
def _parse(text: str) -> tuple[ast.expr, tuple[str, ...]]:
    if len(text) > MAX_LENGTH:
        raise MemoryError
    if stray := re.search(r"[^\w\s.,()+\-*/^%<>=!]", text):
        hint = " (write conditions as `a if c and d else b`)" if stray[0] in "?&|" else ""
        raise SyntaxError(f"the character {stray[0]!r} is not allowed{hint}")
    # Numbering the names lets `lambda` or `in` be one, and keeps Python from normalising them.
    names: list[str] = []

    def number(match: re.Match[str]) -> str:
        if match[0] in KEYWORDS:
            return match[0]
        names.append(match[0])
        return f"n{len(names) - 1}"

    source = " ".join(_NAME.sub(number, text).replace("^", "**").split())
    if not source:
        raise SyntaxError("it is empty")
    with quiet():
        return ast.parse(source, mode="eval").body, tuple(names)


class _Builder(ast.NodeVisitor):
    """The whitelist: syntax without a `visit_` method here is refused."""

    def __init__(self, graph: Graph, lookup: Callable[[str], Node], names: tuple[str, ...]):
        self.graph, self.lookup, self.names = graph, lookup, names

    def generic_visit(self, node: ast.AST) -> Any:
        raise SyntaxError(
            "use only numbers, names, + - * / ** %, comparisons, and, or, not, "
            "`a if c else b` and functions"
        )

    def name(self, node: ast.expr) -> str:
        if not (isinstance(node, ast.Name) and re.fullmatch(r"n[0-9]+", node.id)):
            self.generic_visit(node)
        assert isinstance(node, ast.Name)
        return self.names[int(node.id[1:])]

    def visit_Constant(self, node: ast.Constant) -> Node:
        if not isinstance(node.value, int | float):
            self.generic_visit(node)
        assert isinstance(node.value, int | float)
        return self.graph.number(node.value if node.value < 1.79e308 else math.inf)

    def visit_Name(self, node: ast.Name) -> Node:
        return self.lookup(self.name(node))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Node:
        operand = self.visit(node.operand)
        if isinstance(node.op, ast.Not):
            return ~operand
        return -operand if isinstance(node.op, ast.USub) else operand

    def visit_BinOp(self, node: ast.BinOp) -> Node:
        # A long sum nests to the left, deeper than recursion would go.
        spine = [node]
        while isinstance(spine[-1].left, ast.BinOp):
            spine.append(spine[-1].left)
        result = self.visit(spine[-1].left)
        for link in reversed(spine):
            if isinstance(link.op, ast.Mod):
                result = _mod(result, self.visit(link.right))
            else:
                op = _ARITHMETIC.get(type(link.op)) or self.generic_visit(link)
                result = self.graph.apply(op, result, self.visit(link.right))
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> Node:
        combine = Node.__and__ if isinstance(node.op, ast.And) else Node.__or__
        return reduce(combine, map(self.visit, node.values))

    def visit_Compare(self, node: ast.Compare) -> Node:
        values = [self.visit(value) for value in (node.left, *node.comparators)]
        tests = [
            _COMPARISONS[type(op)](a, b)
            for op, a, b in zip(node.ops, values, values[1:], strict=False)
        ]
        return reduce(Node.__and__, tests)

    def visit_IfExp(self, node: ast.IfExp) -> Node:
        return self.visit(node.test).select(self.visit(node.body), self.visit(node.orelse))

    def visit_Call(self, node: ast.Call) -> Node:
        name = self.name(node.func)
        if name not in FUNCTIONS:
            raise SyntaxError(f"there is no function {name!r}. {suggest(name, FUNCTIONS)[:-1]}")
        count, builder = FUNCTIONS[name]
        if node.keywords or (len(node.args) != count if count else len(node.args) < 2):
            raise SyntaxError(f"{name} takes {count or 'two or more'} plain argument(s)")
        return builder(*map(self.visit, node.args))


def as_text(value: object) -> str:
    """A number, an expression or a SymPy expression as text in this language."""
    if isinstance(value, str):
        return value
    if any(base.__module__.startswith("sympy.") for base in type(value).__mro__):
        return _sympy_text(value)
    if hasattr(value, "__float__"):
        return repr(float(value))
    raise InputError(f"Expected a number or an expression in quotes, not {value!r}.")


_SYMPY_INFIX = {
    "Add": "+", "Mul": "*", "Pow": "**", "And": "and", "Or": "or", "Equality": "==",
    "Unequality": "!=", "StrictLessThan": "<", "LessThan": "<=", "StrictGreaterThan": ">",
    "GreaterThan": ">=",
}  # fmt: skip
_SYMPY_NAMES = {"ceiling": "ceil", "loggamma": "lgamma"}


def _sympy_text(expr: Any) -> str:
    kind = type(expr).__name__
    if expr.is_Symbol:
        return str(expr.name)
    if kind in ("BooleanTrue", "BooleanFalse"):
        return str(int(bool(expr)))
    if expr.is_Atom:
        return f"({float(expr)!r})"
    if kind == "Heaviside":
        return _sympy_text(expr.rewrite("Piecewise"))
    if kind == "Piecewise":
        pieces = [f"{_sympy_text(value)} if {_sympy_text(test)} else " for value, test in expr.args]
        return f"({''.join(pieces)}nan)"
    args = [_sympy_text(arg) for arg in expr.args]
    if kind in _SYMPY_INFIX:
        return "(" + f" {_SYMPY_INFIX[kind]} ".join(args) + ")"
    return f"({_SYMPY_NAMES.get(kind, kind.lower())}({', '.join(args)}))"
