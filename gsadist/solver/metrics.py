"""Generates the kernels that keep PK metrics: `sample` a step, `follow` it, `conclude` a run.

An AUC is a state. The other metrics need a look inside each step, which all lanes take at once.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gsadist.models.graph import Node, Tier
from gsadist.solver import slots
from gsadist.solver.emit import Module
from gsadist.solver.memory import Memory, Targets
from gsadist.solver.routine import Routine
from gsadist.solver.step import Step
from gsadist.solver.system import System, Track
from gsadist.solver.vectormath import vectorise

#: Each step is sampled at these fractions, which fix the solver's quartic interpolant.
FRACTIONS = np.linspace(0, 1, 5)
_TO_POWERS = np.linalg.inv(np.vander(FRACTIONS, increasing=True))
#: Peaks closer than this many relative tolerances are equally high.
_TIE = 3
#: Halvings of a bracket, after which a chord finds a root to about 1e-8 of a step.
_BISECTIONS = 10


class _Record(NamedTuple):
    """A sampled track's slots, which follow those of its samples."""

    start: Node
    end: Node
    threshold: Node
    cmax: Node
    tmax: Node
    cmin: Node
    trough: Node
    time_above: Node


_WIDTH = len(FRACTIONS) + len(_Record._fields)


class Metrics:
    def __init__(self, system: System, memory: Memory, module: Module):
        self.system, self.memory, self.module = system, memory, module
        #: Each compound's metrics, as they are reported.
        self.wanted = [
            [(Track(compound, *window), metric) for metric, *window in system.request.windows]
            for compound in range(len(system.outputs))
        ]
        tracks = {track: None for row in self.wanted for track, metric in row if metric != "auc"}
        #: The first slot of each track that is sampled.
        self.sampled = {track: memory.allocate(_WIDTH) for track in tracks}

    def blanks(self) -> Targets:
        """What a run starts with."""
        return [
            (first + len(FRACTIONS) + i, self.system.graph.number(value))
            for track, first in self.sampled.items()
            for i, value in enumerate(
                [track.start, track.end, track.threshold, -math.inf, 0, math.inf, 0, 0]
            )
        ]

    def emit(self, step: Step) -> None:
        self._conclude()
        if self.sampled:
            self._sample(step)
            self._follow_track()
            function = self.module.function("follow")
            for first in self.sampled.values():
                function.call("follow_track", function.pointer(first))

    def _conclude(self) -> None:
        """Write one lane's metrics after the times in `%out`, which is (compound, column)."""
        code = Routine(self.memory, self.module.function("conclude", "%out", lanes=1))
        request = self.system.request
        for compound, row in enumerate(self.wanted):
            for i, (track, metric) in enumerate(
                row, compound * request.columns + len(request.times)
            ):
                value = self.system.tracks[track]
                if metric != "auc":
                    field = len(FRACTIONS) + _Record._fields.index(metric)
                    value = self.memory.at(self.sampled[track] + field)
                code.set((code.entry("%out", i), value))

    def _sample(self, step: Step) -> None:
        memory, apply, tiny = self.memory, self.system.graph.apply, self.system.resolution
        function, (fraction,) = self.module.function("sample"), memory.fresh(1)
        before, h = memory.at(slots.T_BEFORE), memory.at(slots.H_TAKEN)
        time = (fraction < 1).select(before + fraction * h, memory.at(slots.T))
        # Just inside the step, so that a switch at either end is not seen.
        inside = apply("min", apply("max", time, before + 2 * tiny), before + h - 2 * tiny)
        outputs = vectorise(step.outputs_at(time, inside))
        memory.set(function, [(fraction, 0)])
        with function.loop(len(FRACTIONS)) as i:
            row = function.pointer(("%work", i))
            targets = [((row, first), outputs[x.compound]) for x, first in self.sampled.items()]
            memory.assign(function, targets, Tier.STATE)
            memory.set(function, [(fraction, fraction + FRACTIONS[1])])

    def _follow_track(self) -> None:
        """Take in one step of the track at `%in`: its samples, and turning points between them."""
        memory, at, system = self.memory, self.memory.at, self.system
        code = Routine(memory, self.module.function("follow_track", "%in"))
        leaves = [at(("%in", i)) for i in range(_WIDTH)]
        samples, record = leaves[: len(FRACTIONS)], _Record(*leaves[len(FRACTIONS) :])
        curve = _Curve(code, samples, record, any(m == "time_above" for _, m in self.wanted[0]))
        t, tiny, tie = at(slots.T), system.resolution, _TIE * at(slots.RTOL)
        closes = (t + tiny / 4 >= at(slots.STOP)) | (t + tiny >= system.end)
        with code.when(curve.counts):
            # The curve may peak where a jump has raised it, where it turns, or at a stop.
            curve.begin(may_peak=samples[0] - record.trough > tie * abs(samples[0]))
            for i in range(1, len(FRACTIONS)):
                curve.turn(FRACTIONS[i - 1], FRACTIONS[i])
                curve.visit(curve.counts, FRACTIONS[i], samples[i], closes * (FRACTIONS[i] == 1))
            code.set((record.trough, curve.counts.select(samples[-1], record.trough)))


class _Curve:
    """A track over the last step, as a quartic in the step's fraction, walked from 0 to 1."""

    def __init__(self, code: Routine, samples: list[Node], record: _Record, has_threshold: bool):
        self.code, self.samples, self.record = code, samples, record
        self.has_threshold, at = has_threshold, code.memory.at
        self.before, self.h = at(slots.T_BEFORE), at(slots.H_TAKEN)
        #: The lanes that took a step in the track's window, the last point visited, and a bracket.
        self.counts, self.x, self.y, self.low, self.high = code.memory.fresh(5)
        self.powers = code.memory.fresh(len(samples) - 1)
        middle = self.before + self.h / 2
        is_inside = (record.start <= middle) & (middle < record.end)
        code.set((self.counts, at(slots.ACTIVE) & at(slots.ACCEPTED) & is_inside))

    def begin(self, may_peak: Node) -> None:
        first, *later = self.samples
        for power, weights in zip(self.powers, _TO_POWERS[1:, 1:].tolist(), strict=True):
            terms = [weight * (y - first) for weight, y in zip(weights, later, strict=True)]
            self.code.set((power, sum(terms)))
        self.code.set((self.x, 0), (self.y, first))
        self.visit(self.counts, 0, first, may_peak)

    def value(self, x: Node) -> Node:
        a, b, c, d = self.powers
        return self.samples[0] + x * (a + x * (b + x * (c + x * d)))

    def slope(self, x: Node | float) -> Node:
        a, b, c, d = self.powers
        return a + x * (2 * b + x * (3 * c + x * (4 * d)))

    def turn(self, left: float, right: float) -> None:
        """Visit the turning point between two samples, if there is one."""
        rising = self.slope(left) > 0
        turns = self.counts & _differ(rising, self.slope(right) > 0)
        with self.code.when(turns):
            (x,) = self.code.memory.fresh(1)
            self.code.set((x, self._root(self.slope, left, right)))
            self.visit(turns, x, self.value(x), rising)

    def visit(self, lanes: Node, x: Node | float, y: Node, may_peak: Node) -> None:
        """Of peaks that only solver error tells apart, Tmax is the last, as accumulation has it."""
        code, record = self.code, self.record
        tie = _TIE * code.memory.at(slots.RTOL)
        is_peak = lanes & ((y > record.cmax) | (may_peak & (y + tie * abs(y) >= record.cmax)))
        code.set(
            (record.cmax, (lanes & (y > record.cmax)).select(y, record.cmax)),
            (record.tmax, is_peak.select(self.before + x * self.h, record.tmax)),
            (record.cmin, (lanes & (y < record.cmin)).select(y, record.cmin)),
        )
        if self.has_threshold:
            self._cross(lanes, x, y)

    def _cross(self, lanes: Node, x: Node | float, y: Node) -> None:
        code, total = self.code, self.record.time_above
        was_above, is_above = self.y > self.record.threshold, y > self.record.threshold
        crosses = lanes & _differ(was_above, is_above)
        with code.when(crosses):
            where = self._root(lambda x: self.value(x) - self.record.threshold, self.x, x)
            share = was_above.select(where - self.x, x - where)
            code.set((total, crosses.select(total + self.h * share, total)))
        code.set(
            (total, (lanes & was_above & is_above).select(total + self.h * (x - self.x), total)),
            (self.x, lanes.select(x, self.x)),
            (self.y, lanes.select(y, self.y)),
        )

    def _root(self, f: Callable[[Node], Node], left: Node | float, right: Node | float) -> Node:
        code, low, high = self.code, self.low, self.high
        (side,) = code.memory.fresh(1)
        code.set((low, left), (high, right))
        code.set((side, f(low) > 0))
        middle = (low + high) * 0.5
        with code.function.loop(_BISECTIONS):
            is_past = _differ(f(middle) > 0, side)
            code.set((low, is_past.select(low, middle)), (high, is_past.select(middle, high)))
        # Rounding may leave no change of sign at an end of the bracket.
        share = f(low) / (f(low) - f(high))
        return low + (high - low) * ((share >= 0) & (share <= 1)).select(share, 1)


def _differ(a: Node, b: Node) -> Node:
    return a.graph.apply("ne", a, b)
