"""Expressions as a graph in which equal subexpressions are one node.

Sharing keeps every pass linear in the size of a model, however deeply its definitions nest.
Truth values are the numbers 0 and 1.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from enum import IntEnum
from typing import Any

import numpy as np


class Tier(IntEnum):
    """How often a value changes. A node has the highest tier among its arguments."""

    LITERAL = 0
    SAMPLE = 1  # once per run
    SEGMENT = 2  # at doses and switches in time
    TIME = 3
    STATE = 4
    STAGE = 5  # within a solver step


def _special(name: str) -> Callable[[float], float]:
    def evaluate(x: float) -> float:
        import scipy.special

        return float(getattr(scipy.special, name)(x))

    return evaluate


#: The functions of one argument, by C's names, with their values on numbers.
UNARY: dict[str, Callable[..., Any]] = {
    "abs": np.abs, "floor": np.floor, "sqrt": np.sqrt, "exp": np.exp, "expm1": np.expm1,
    "log": np.log, "log1p": np.log1p, "log2": np.log2, "log10": np.log10, "sin": np.sin,
    "cos": np.cos, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan,
    "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh, "asinh": np.arcsinh, "acosh": np.arccosh,
    "atanh": np.arctanh, "erf": _special("erf"), "erfc": _special("erfc"),
    "lgamma": _special("gammaln"), "tgamma": _special("gamma"),
}  # fmt: skip
#: Every operation but `select`.
OPERATIONS = UNARY | {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative,
    "pow": np.power, "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal,
    "min": np.minimum, "max": np.maximum, "atan2": np.arctan2,
}  # fmt: skip
COMPARISONS = ("lt", "le", "eq", "ne")


def _operator(op: str, *, reflected: bool = False) -> Callable[[Node, Node | float], Node]:
    if reflected:
        return lambda self, other: self.graph.apply(op, other, self)
    return lambda self, other: self.graph.apply(op, self, other)


class Node:
    """A number, a leaf or an operation. Arithmetic and ordering operators build new nodes."""

    __slots__ = ("args", "graph", "index", "op", "tier", "value")

    def __init__(self, graph: Graph, op: str, args: tuple[Node, ...], value: Any, tier: Tier):
        self.graph, self.op, self.args, self.value, self.tier = graph, op, args, value, tier
        self.index = len(graph.nodes)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    __pow__ = _operator("pow")

    def __neg__(self) -> Node:
        return self.graph.apply("neg", self)

    def __abs__(self) -> Node:
        return self.graph.apply("abs", self)

    def __and__(self, other: Node) -> Node:
        return self.select(other.truth(), 0)

    def __or__(self, other: Node) -> Node:
        return self.select(1, other.truth())

    def __invert__(self) -> Node:
        return self.graph.apply("eq", self, 0)

    def truth(self) -> Node:
        return self if self.op in COMPARISONS else self.graph.apply("ne", self, 0)

    def select(self, chosen: Node | float, otherwise: Node | float) -> Node:
        """`chosen` where this node is not 0, else `otherwise`."""
        return self.graph.apply("select", self.truth(), chosen, otherwise)

    def differs(self, other: Node) -> Node:
        return self.graph.apply("ne", self, other)

    def finite(self) -> Node:
        return abs(self) < np.inf

    def equals(self, number: float) -> bool:
        """Whether this node is that literal."""
        return self.op == "number" and self.value == number


class Graph:
    """Makes nodes: folds literals, drops identities and returns one node per expression."""

    def __init__(self) -> None:
        self.nodes: dict[Hashable, Node] = {}

    def number(self, value: float) -> Node:
        return self._intern(float(value).hex(), "number", (), float(value), Tier.LITERAL)

    def node(self, value: Node | float) -> Node:
        return value if isinstance(value, Node) else self.number(value)

    def leaf(self, name: Hashable, tier: Tier) -> Node:
        return self._intern(("leaf", name), "leaf", (), name, tier)

    def apply(self, op: str, *operands: Node | float) -> Node:
        args = tuple(map(self.node, operands))
        tier = max(Tier.SAMPLE, *(arg.tier for arg in args))
        if op in OPERATIONS and all(arg.op == "number" for arg in args):
            with np.errstate(all="ignore"):
                return self.number(OPERATIONS[op](*(arg.value for arg in args)))
        simpler = self._simplify(op, args)
        if simpler is not None:
            return simpler
        if op in ("add", "mul") and args[0].index > args[1].index:
            args = args[::-1]
        return self._intern((op, *(arg.index for arg in args)), op, args, None, tier)

    def _intern(
        self, key: Hashable, op: str, args: tuple[Node, ...], value: Any, tier: Tier
    ) -> Node:
        if key not in self.nodes:
            self.nodes[key] = Node(self, op, args, value, tier)
        return self.nodes[key]

    def _simplify(self, op: str, args: tuple[Node, ...]) -> Node | None:
        a, b = args[0], args[-1]
        if op == "select":
            if a.op == "number":
                return args[1] if a.value else b
            return b if args[1] is b else None
        if op == "neg" and a.op == "neg":
            return a.args[0]
        if op == "sub" and a.equals(0):
            return -b
        if op == "div" and a.equals(0) and b.tier > Tier.SAMPLE:
            return a
        if op in ("add", "sub") and b.equals(0):
            return a
        if op in ("mul", "div", "pow") and b.equals(1):
            return a
        if op == "add" and a.equals(0):
            return b
        if op == "mul":
            for x, y in ((a, b), (b, a)):
                if x.equals(0) or y.equals(1):
                    return x
                if x.equals(-1):
                    return -y
        if op == "pow" and b.op == "number":
            return self._small_power(a, b.value)
        return None

    def _small_power(self, base: Node, exponent: float) -> Node | None:
        if exponent == 0.5:
            return self.apply("sqrt", base)
        if not exponent.is_integer() or abs(exponent) > 16:
            return None
        if exponent <= 0:
            return 1 / base**-exponent if exponent else self.number(1)
        half = base ** (exponent // 2)
        return half * half * base ** (exponent % 2)


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Each node under `roots` once, arguments first, without descending where `stop` holds."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not stop(node):
                stack.extend((arg, False) for arg in reversed(node.args))
    return order


def rewrite(roots: Iterable[Node], rule: Callable[[Node], Node], lowest: Tier) -> list[Node]:
    """Rebuild `roots` from the leaves up, passing each node of tier `lowest` or above to `rule`."""
    roots = list(roots)
    new: dict[Node, Node] = {}
    for node in walk(roots, lambda node: node.tier < lowest):
        if node.tier < lowest:
            new[node] = node
        elif node.args:
            new[node] = rule(node.graph.apply(node.op, *(new[arg] for arg in node.args)))
        else:
            new[node] = rule(node)
    return [new[root] for root in roots]


def substitute(roots: Iterable[Node], leaves: Mapping[Node, Node]) -> list[Node]:
    """`roots` with some leaves replaced."""
    lowest = min((leaf.tier for leaf in leaves), default=Tier.STAGE)
    return rewrite(roots, lambda node: leaves.get(node, node), lowest)


def leaves_of(roots: Iterable[Node]) -> set[Node]:
    return {node for node in walk(roots) if node.op == "leaf"}
