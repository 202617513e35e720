"""Generates the kernels that keep PK metrics: `sample` a step, `follow` it, `conclude` a run.

An AUC is a state. The other metrics need a look inside each step, which all lanes take at once.
"""

import math
from typing import NamedTuple

from gsadist.models.graph import COMPARISONS, Node, Tier, walk
from gsadist.solver import slots
from gsadist.solver.emit import Function, Module
from gsadist.solver.memory import Memory, Targets
from gsadist.solver.quartic import FRACTIONS, Quartic, root
from gsadist.solver.routine import Routine
from gsadist.solver.step import Step
from gsadist.solver.system import System, Track
from gsadist.solver.vectormath import vectorise

#: Peaks closer than this many relative tolerances are equally high.
_TIE = 3
#: The metrics that need samples, as a run begins.
_BLANK = {"cmax": -math.inf, "tmax": 0, "cmin": math.inf, "trough": 0, "time_above": 0}


class _Record(NamedTuple):
    """What a lane keeps of one track."""

    start: Node
    end: Node
    threshold: Node
    cmax: Node
    tmax: Node
    cmin: Node
    trough: Node
    time_above: Node
    #: The output's `_branch` at the last sample, and whether it was the same all through the step.
    branch: Node
    is_smooth: Node


class Metrics:
    def __init__(self, system: System, memory: Memory, module: Module):
        self.system, self.memory, self.module = system, memory, module
        self.wanted = [
            (Track(compound, *window), metric)
            for compound in range(len(system.outputs))
            for metric, *window in system.request.windows
        ]
        tracks = dict.fromkeys(track for track, metric in self.wanted if metric != "auc")
        #: Each field of the records, and the samples at each fraction, for every sampled track.
        self.fields = [memory.fresh(len(tracks)) for _ in _Record._fields]
        self.samples = [memory.fresh(len(tracks)) for _ in FRACTIONS]
        self.sampled = dict(zip(tracks, map(_Record, *self.fields), strict=True))
        self.fractions = memory.constants(FRACTIONS if tracks else ())
        for track, record in self.sampled.items():
            memory.fix(record.start, track.start)
            memory.fix(record.end, track.end)
            memory.fix(record.threshold, track.threshold)

    def emit(self, step: Step) -> None:
        self._conclude()
        if self.sampled:
            self._sample(step)
            self._follow(step)

    def clear(self, start: Function) -> None:
        if self.sampled:
            with self.memory.rows(start, *self.fields) as row:
                record = _Record(*row)
                self.memory.set(start, [(getattr(record, name), x) for name, x in _BLANK.items()])

    def _conclude(self) -> None:
        """Write one lane's metrics after the times in `%out`, which is (compound, column)."""
        code = Routine(self.memory, self.module.function("conclude", "%out", lanes=1))
        times = len(self.system.request.times)
        for i, (track, metric) in enumerate(self.wanted):
            is_area = metric == "auc"
            value = self.system.tracks[track] if is_area else getattr(self.sampled[track], metric)
            code.set((code.entry("%out", i + times * (track.compound + 1)), value))

    def _sample(self, step: Step) -> None:
        """Every track at the fraction numbered `%count`. They are taken in order."""
        memory, apply, tiny = self.memory, self.system.graph.apply, self.system.resolution
        function = self.module.function("sample", "%count")
        fraction = memory.pick(function, self.fractions, "%count")
        before, h = memory.at(slots.T_BEFORE), memory.at(slots.H_TAKEN)
        time = (fraction < 1).select(before + fraction * h, memory.at(slots.T))
        # Just inside the step, so that a switch in time at either end is not seen.
        inside = apply("min", apply("max", time, before + 2 * tiny), before + h - 2 * tiny)
        outputs = vectorise(step.within(self.system.outputs, time, inside))
        branches = vectorise(step.within(list(map(_branch, self.system.outputs)), time, inside))
        row, targets = function.pointer(("%work", "%count"), len(self.sampled)), Targets()
        for (track, record), first in zip(self.sampled.items(), self.samples[0], strict=True):
            targets.append(((row, memory.slot(first)), outputs[track.compound]))
            if (branch := branches[track.compound]).equals(0):
                memory.fix(record.is_smooth, 1)
            else:
                is_smooth = ~fraction | (record.is_smooth & ~branch.differs(record.branch))
                targets.append((memory.slot(record.is_smooth), is_smooth))
                targets.append((memory.slot(record.branch), branch))
        memory.assign(function, targets, Tier.STATE)

    def _follow(self, step: Step) -> None:
        """Visit each track's samples, and any turning point between two, in the order of time."""
        memory, at, system = self.memory, self.memory.at, self.system
        code = Routine(memory, self.module.function("follow"))
        tie = _TIE * at(slots.RTOL)
        middle = at(slots.T_BEFORE) + at(slots.H_TAKEN) / 2
        closes = step.is_at_stop | (at(slots.T) + system.resolution >= system.end)
        has_threshold = any(metric == "time_above" for _, metric in self.wanted)
        with memory.rows(code.function, *self.samples, *self.fields) as row:
            record = _Record(*row[len(FRACTIONS) :])
            is_inside = (record.start <= middle) & (middle < record.end)
            lanes = code.variable(step.has_moved & is_inside)
            with code.when(lanes):
                samples = code.variables(row[: len(FRACTIONS)])
                walker = _Walker(code, Quartic(code, samples), record, has_threshold)
                # A curve may peak where a jump has raised it, where it turns, or at a stop.
                is_raised = samples[0] - record.trough > tie * abs(samples[0])
                walker.compare(lanes, 0, samples[0], is_raised)
                with code.function.loop(len(FRACTIONS) - 1) as i:
                    x, y = (memory.pick(code.function, a[1:], i) for a in (self.fractions, samples))
                    # Across a jump or a kink, the quartic swings beyond the output.
                    walker.visit_turn(lanes & record.is_smooth, x)
                    walker.visit(lanes, x, y, closes & (x >= 1))
                code.set((record.trough, lanes.select(samples[-1], record.trough)))


class _Walker:
    """Updates a record along a step. `x` and `y` are the last point visited."""

    def __init__(self, code: Routine, curve: Quartic, record: _Record, has_threshold: bool):
        self.code, self.curve, self.record, self.has_threshold = code, curve, record, has_threshold
        self.h = code.memory.at(slots.H_TAKEN)
        self.x, self.y = code.variables([0, curve.first])

    def visit_turn(self, lanes: Node, end: Node) -> None:
        rises = self.curve.slope(end - FRACTIONS[1]) > 0
        turns = self.code.variable(lanes & rises.differs(self.curve.slope(end) > 0))
        with self.code.when(turns):
            x = root(self.code, self.curve.slope, end - FRACTIONS[1], end)
            self.visit(turns, x, self.code.variable(self.curve.value(x)), rises)

    def visit(self, lanes: Node, x: Node, y: Node, may_peak: Node) -> None:
        self.compare(lanes, x, y, may_peak)
        if self.has_threshold:
            self._cross(lanes, x, y)
            self.code.set((self.x, lanes.select(x, self.x)), (self.y, lanes.select(y, self.y)))

    def compare(self, lanes: Node, x: Node | float, y: Node, may_peak: Node) -> None:
        """Of peaks that only solver error tells apart, Tmax is the last, as accumulation has it."""
        record, at = self.record, self.code.memory.at
        is_highest, is_lowest = lanes & (y >= record.cmax), lanes & (y < record.cmin)
        is_tied = lanes & may_peak & (y + _TIE * at(slots.RTOL) * abs(y) >= record.cmax)
        time = at(slots.T_BEFORE) + x * self.h
        self.code.set(
            (record.cmax, is_highest.select(y, record.cmax)),
            (record.tmax, (is_highest | is_tied).select(time, record.tmax)),
            (record.cmin, is_lowest.select(y, record.cmin)),
        )

    def _cross(self, lanes: Node, x: Node, y: Node) -> None:
        code, total, threshold = self.code, self.record.time_above, self.record.threshold
        was_above, is_above = self.y > threshold, y > threshold
        with code.when(crosses := lanes & was_above.differs(is_above)):
            where = root(code, lambda x: self.curve.value(x) - threshold, self.x, x)
            share = was_above.select(where - self.x, x - where)
            code.set((total, crosses.select(total + self.h * share, total)))
        stays = lanes & was_above & is_above
        code.set((total, stays.select(total + self.h * (x - self.x), total)))


def _branch(output: Node) -> Node:
    """A number that changes wherever the output has a jump or a kink; 0 if it has none."""
    total = output.graph.number(0)
    for i, node in enumerate(walk([output], lambda node: node.tier < Tier.TIME)):
        if node.tier < Tier.TIME:
            continue
        if node.op in ("abs", "min", "max"):
            node = node.args[0] < (0 if node.op == "abs" else node.args[1])
        if node.op in (*COMPARISONS, "floor"):
            # Irrational weights, so that no two changes cancel.
            total += math.log(i + math.pi) * node
    return total
