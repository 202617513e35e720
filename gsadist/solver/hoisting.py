"""Regroups rates so that as much as possible is computed once per run, not once per stage.

PBPK rates are mostly linear: Q * (A / V - B / (W * P)) becomes c1 * A + c2 * B.
"""

from collections import Counter
from collections.abc import Sequence

from gsadist.models.graph import Node, Tier, walk

#: A sum of changing terms, each with its constant coefficient. The term 1 holds the offset.
Linear = dict[Node, Node]

#: A longer sum that is used twice is computed once rather than copied into both uses.
_LONGEST_COPIED = 2


def hoist(roots: Sequence[Node]) -> list[Node]:
    return [_total(form) for form in _forms(roots)]


def _forms(roots: Sequence[Node]) -> list[Linear]:
    if not roots:
        return []
    one = roots[0].graph.number(1)
    nodes = walk(roots, _constant)
    uses = Counter(arg for node in nodes if not _constant(node) for arg in node.args)
    forms: dict[Node, Linear] = {}
    for node in nodes:
        if _constant(node):
            form = {one: node}
        else:
            form = _combine(node, [forms[arg] for arg in node.args], one)
        if len(form) > _LONGEST_COPIED and uses[node] > 1:
            form = {_total(form): one}
        forms[node] = form
    return [forms[root] for root in roots]


def separate(roots: Sequence[Node]) -> list[tuple[Node, Node]]:
    """Each root as the sum of a part that is linear in the states, and the rest."""
    parts: dict[Node, tuple[Node, Node]] = {}
    for node in walk(roots, _constant):
        apply, zero, first = node.graph.apply, node.graph.number(0), node.args[:1]
        if _constant(node) or (node.op == "leaf" and node.tier == Tier.STATE):
            parts[node] = node, zero
        elif node.op in ("add", "sub", "neg"):
            linear, rest = zip(*(parts[arg] for arg in node.args), strict=True)
            parts[node] = apply(node.op, *linear), apply(node.op, *rest)
        elif node.op == "select" and _constant(first[0]):
            linear, rest = zip(*(parts[arg] for arg in node.args[1:]), strict=True)
            parts[node] = first[0].select(*linear), first[0].select(*rest)
        elif node.op == "mul" and any(map(_constant, node.args)):
            factor, term = sorted(node.args, key=lambda arg: arg.tier)
            parts[node] = factor * parts[term][0], factor * parts[term][1]
        else:
            parts[node] = zero, node
    return [parts[root] for root in roots]


def factor_out(roots: Sequence[Node]) -> tuple[list[Node], list[dict[int, Node]]]:
    """Few terms, and each root's constant share of each. A flux that links states is one term."""
    forms = [{x: c for x, c in form.items() if not c.equals(0)} for form in _forms(roots)]
    if len({term for form in forms for term in form}) > sum(map(bool, forms)):
        forms = [
            {_total(form): root.graph.number(1)} if form else {}
            for root, form in zip(roots, forms, strict=True)
        ]
    terms: dict[Node, int] = {}
    shares = [{terms.setdefault(x, len(terms)): c for x, c in form.items()} for form in forms]
    return list(terms), shares


def _constant(node: Node) -> bool:
    return node.tier <= Tier.SEGMENT


def _total(form: Linear) -> Node:
    # Terms without a coefficient come first, so that each of the others is one fused multiply-add.
    terms = sorted(form.items(), key=lambda item: not (item[1].equals(1) or _constant(item[0])))
    total = terms[0][0] * terms[0][1]
    for term, coefficient in terms[1:]:
        total = total - term if coefficient.equals(-1) else total + coefficient * term
    return total


def _combine(node: Node, args: list[Linear], one: Node) -> Linear:
    if node.op == "leaf":
        return {node: one}
    a, b = args[0], args[-1]
    if node.op == "neg":
        return {term: -coefficient for term, coefficient in a.items()}
    if node.op in ("add", "sub"):
        total, zero = dict(a), one.graph.number(0)
        for term, coefficient in b.items():
            total[term] = one.graph.apply(node.op, total.get(term, zero), coefficient)
        return total
    if node.op not in ("mul", "div"):
        return {one.graph.apply(node.op, *map(_total, args)): one}
    if node.op == "mul" and _constant(node.args[0]):
        return {term: node.args[0] * coefficient for term, coefficient in b.items()}
    if _constant(node.args[1]):
        return {term: one.graph.apply(node.op, c, node.args[1]) for term, c in a.items()}
    (x, cx), (y, cy) = (next(iter(f.items())) if len(f) == 1 else (_total(f), one) for f in args)
    if node.op == "mul":
        return {x * y: cx * cy}
    # Through the reciprocal, which other quotients and the Jacobian share.
    return {x * (1 / (cy * y)): cx}
