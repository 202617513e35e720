"""Finds the times at which equations switch, so that the solver stops there.

A comparison or `floor` that is linear in time is constant between two known instants. It is
evaluated once per segment, just after the segment's start, and no step ever sees both sides.
Doses, lags and daily schedules all reduce to this.
"""

import math
from collections.abc import Iterable
from functools import reduce

from gsadist.models.graph import COMPARISONS, Node, Tier, rewrite, substitute, walk
from gsadist.solver.calculus import gradients


class Switches:
    """`probe` is the instant just after a segment's start, later by `resolution`."""

    def __init__(self, time: Node, probe: Node, resolution: float):
        self.time, self.probe, self.resolution = time, probe, resolution
        self.candidates: dict[Node, None] = {}
        #: Whether some switch in time, such as sin(t) > 0, could not be located.
        self.unlocated = False

    def freeze(self, roots: Iterable[Node]) -> list[Node]:
        """`roots` with each switch in time replaced by its value over the segment."""
        return rewrite(roots, self._freeze, Tier.TIME)

    def next_stop(self) -> Node:
        """The first switch after the segment's start, or infinity."""
        graph, earliest = self.time.graph, self.probe - self.resolution / 2
        ahead = [(when > earliest).select(when, math.inf) for when in self.candidates]
        return reduce(lambda a, b: (a < b).select(a, b), ahead, graph.number(math.inf))

    def _freeze(self, node: Node) -> Node:
        if node.tier != Tier.TIME:
            return node
        if node.op in ("abs", "min", "max"):
            a, b = node.args if node.op != "abs" else (node.args[0], -node.args[0])
            return self._freeze(a < b if node.op == "min" else a > b).select(a, b)
        if node.op not in (*COMPARISONS, "floor"):
            return node
        line = node.args[0] if node.op == "floor" else node.args[0] - node.args[1]
        slope = gradients([line], [self.time])[0].get(self.time)
        if slope is None or slope.tier > Tier.SEGMENT or self._holds_unlocated(line):
            self.unlocated = True
            return node
        (frozen,) = substitute([node], {self.time: self.probe})
        (intercept,) = substitute([line], {self.time: node.graph.number(0)})
        level = frozen + (slope > 0) if node.op == "floor" else 0
        self.candidates[(level - intercept) / slope] = None
        return frozen

    def _holds_unlocated(self, line: Node) -> bool:
        return self.unlocated and any(
            node.tier == Tier.TIME and node.op in (*COMPARISONS, "floor") for node in walk([line])
        )
