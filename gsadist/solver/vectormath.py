"""exp, log and pow from arithmetic and bit operations, because LLVM calls C's lane by lane."""

import math
import struct
from collections.abc import Iterable

from gsadist.models.graph import Node, Tier, rewrite

_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_TWO_52 = 2.0**52


def _bits(op: str, a: Node | int, b: Node | int) -> Node:
    """An integer operation on bit patterns."""
    graph = next(x.graph for x in (a, b) if isinstance(x, Node))
    operands = [
        x if isinstance(x, Node) else struct.unpack("d", struct.pack("Q", x))[0] for x in (a, b)
    ]
    return graph.apply(f"bits_{op}", *operands)


def _polynomial(x: Node, coefficients: list[float]) -> Node:
    """Estrin's scheme, whose chain of dependent operations is short."""
    terms = [x.graph.number(c) for c in coefficients]
    while len(terms) > 1:
        pairs = [terms[i : i + 2] for i in range(0, len(terms), 2)]
        terms = [pair[0] + pair[1] * x if len(pair) == 2 else pair[0] for pair in pairs]
        x = x * x
    return terms[0]


def _power_of_two(whole: Node) -> Node:
    return _bits("shl", whole + (_TWO_52 + 1023), 52)


def _split(x: Node) -> tuple[Node, Node]:
    """The exponent of a positive normal number, and its mantissa in [1, 2)."""
    exponent = _bits("or", _bits("lshr", x, 52), 0x433 << 52) - (_TWO_52 + 1023)
    return exponent, _bits("or", _bits("and", x, (1 << 52) - 1), 0x3FF << 52)


def exp(x: Node) -> Node:
    whole = x.graph.apply("floor", x * (1 / math.log(2)) + 0.5)
    rest = x - whole * _LN2_HIGH - whole * _LN2_LOW
    value = _polynomial(rest, [1 / math.factorial(i) for i in range(14)]) * _power_of_two(whole)
    return (x < -708).select(0, (x > 709).select(math.inf, value))


def log(x: Node) -> Node:
    exponent, mantissa = _split(x)
    large = mantissa > math.sqrt(2)
    exponent, mantissa = (
        large.select(exponent + 1, exponent),
        large.select(mantissa * 0.5, mantissa),
    )
    s = (mantissa - 1) / (mantissa + 1)
    value = exponent * math.log(2) + s * _polynomial(s * s, [2 / (2 * i + 1) for i in range(11)])
    return (x > 0).select((x < math.inf).select(value, x), (x >= 0).select(-math.inf, math.nan))


def power(x: Node, y: Node) -> Node:
    apply = x.graph.apply
    size = apply("eq", y, 0).select(1, exp(y * log(abs(x))))
    parity = y - 2 * apply("floor", y * 0.5)
    sign = apply("eq", parity, 0).select(1, apply("eq", parity, 1).select(-1, math.nan))
    return (x < 0).select(sign * size, size)


def vectorise(roots: Iterable[Node]) -> list[Node]:
    """Replace exp, log and pow wherever they change within a step."""
    versions = {"exp": exp, "log": log, "pow": power, "log10": lambda x: log(x) / math.log(10)}

    def replace(node: Node) -> Node:
        return versions[node.op](*node.args) if node.op in versions else node  # type: ignore[operator]

    return rewrite(roots, replace, Tier.TIME)


def rough_reciprocal(x: Node) -> Node:
    """1 / x within 6 %, for positive x, at the cost of one subtraction."""
    return _bits("sub", 0x7FDE623822FC16E6, x)


def rough_power(x: Node) -> Node:
    """About x ** (-3/32), for positive finite x, since a double's bits are nearly its logarithm."""
    one = 0x3FF << 52
    return _bits(
        "sub", _bits("sub", one + (one >> 4) + (one >> 5), _bits("lshr", x, 4)), _bits("lshr", x, 5)
    )
