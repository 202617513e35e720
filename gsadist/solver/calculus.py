"""Sparse forward differentiation of expression graphs."""

import math
from collections.abc import Iterable, Sequence

from gsadist.models.graph import COMPARISONS, Node, walk

Gradient = dict[Node, Node]


def gradients(roots: Sequence[Node], leaves: Iterable[Node]) -> list[Gradient]:
    """For each root, its derivatives by those of `leaves` that it depends on."""
    found: dict[Node, Gradient] = {leaf: {leaf: leaf.graph.number(1)} for leaf in leaves}
    if not found:
        return [{} for _ in roots]
    lowest = min(leaf.tier for leaf in found)
    for node in walk(roots, lambda node: node.tier < lowest):
        inner = [found.get(arg, {}) for arg in node.args]
        if any(inner) and node.op not in (*COMPARISONS, "floor"):
            found[node] = _chain(node, inner)
    return [found.get(root, {}) for root in roots]


def _chain(node: Node, inner: list[Gradient]) -> Gradient:
    zero = node.graph.number(0)
    if node.op in ("select", "min", "max"):
        # Selecting, rather than multiplying by 0 or 1, keeps the unused branch's NaN out.
        a, b = node.args[-2:]
        test = node.args[0] if node.op == "select" else a < b if node.op == "min" else a > b
        da, db = inner[-2:]
        return {x: test.select(da.get(x, zero), db.get(x, zero)) for x in da | db}
    result: Gradient = {}
    for position, gradient in enumerate(inner):
        if gradient:
            partial = _partial(node, position)
            for x, derivative in gradient.items():
                term = derivative if partial.equals(1) else partial * derivative
                result[x] = result[x] + term if x in result else term
    return result


def finite_or_zero(node: Node) -> Node:
    return node.finite().select(node, 0)


def _partial(node: Node, position: int) -> Node:
    """The derivative of `node` by one of its arguments."""
    f, x, y = node.graph.apply, node.args[0], node.args[-1]
    one = node.graph.number(1)
    rules = {
        "add": lambda: one,
        "sub": lambda: -one if position else one,
        "neg": lambda: -one,
        "mul": lambda: x if position else y,
        "div": lambda: -node * (1 / y) if position else 1 / y,
        # Roots have no finite slope at 0, where many states start.
        "pow": lambda: finite_or_zero(node * f("log", x) if position else y * node / x),
        "sqrt": lambda: finite_or_zero(0.5 / node),
        "abs": lambda: (x < 0).select(-1, 1),
        "exp": lambda: node,
        "expm1": lambda: node + 1,
        "log": lambda: 1 / x,
        "log1p": lambda: 1 / (1 + x),
        "log2": lambda: 1 / (x * math.log(2)),
        "log10": lambda: 1 / (x * math.log(10)),
        "sin": lambda: f("cos", x),
        "cos": lambda: -f("sin", x),
        "tan": lambda: 1 + node * node,
        "asin": lambda: (1 - x * x) ** -0.5,
        "acos": lambda: -((1 - x * x) ** -0.5),
        "atan": lambda: 1 / (1 + x * x),
        "atan2": lambda: (-x if position else y) / (x * x + y * y),
        "sinh": lambda: f("cosh", x),
        "cosh": lambda: f("sinh", x),
        "tanh": lambda: 1 - node * node,
        "asinh": lambda: (x * x + 1) ** -0.5,
        "acosh": lambda: (x * x - 1) ** -0.5,
        "atanh": lambda: 1 / (1 - x * x),
        "erf": lambda: 2 / math.sqrt(math.pi) * f("exp", -x * x),
        "erfc": lambda: -2 / math.sqrt(math.pi) * f("exp", -x * x),
        "lgamma": lambda: _digamma(x),
        "tgamma": lambda: node * _digamma(x),
    }
    if node.op == "pow" and not position and y.op != "number":
        # x ** n with a sampled n of exactly 1 has slope 1 at 0.
        return f("eq", y, 1).select(1, rules["pow"]())
    return rules[node.op]()


def _digamma(x: Node, step: float = 1e-5) -> Node:
    """By a central difference, since C's library has none."""
    return (x.graph.apply("lgamma", x + step) - x.graph.apply("lgamma", x - step)) / (2 * step)
