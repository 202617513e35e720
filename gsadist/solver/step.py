"""Generates the kernel that tries one step in every lane: aim, solve the stages, judge.

It returns the lanes that need the driver, as bits.
"""

import math

from gsadist.models.graph import Node, leaves_of, substitute, walk
from gsadist.solver import rodas5p, slots
from gsadist.solver.emit import Module
from gsadist.solver.memory import Memory
from gsadist.solver.stages import Stages
from gsadist.solver.system import RESOLUTION, System
from gsadist.solver.vectormath import rough_power, rough_reciprocal

_SAFETY, _LEAST_GROWTH, _MOST_GROWTH = 0.82, 0.1, 8.0
#: A step stretches by this much to land on its target.
_STRETCH = 1.05
#: The weight in the error norm of the interpolant's highest term, in steps that interpolate.
_INTERPOLANT_WEIGHT = 0.02
#: For `_overshoot`: how many absolute tolerances below 0 are still noise, and the error beyond.
_NOISE, _OVERSHOOT_ERROR = 10, 1e4


class Step:
    """If it `is_followed`, every step is sampled inside, so its interpolant must be good."""

    def __init__(self, system: System, memory: Memory, module: Module, is_followed: bool):
        self.system, self.memory, self.is_followed = system, memory, is_followed
        self.function, self.h = module.function("step"), memory.at(slots.H_TAKEN)
        self.target, self.interpolates, gamma_h = memory.fresh(3)
        #: Per observed state: its value before the step, and the interpolant's coefficients.
        self.dense = {x: memory.fresh(4) for x in walk(system.outputs) if x in system.rates}
        #: Of a lane after the step: whether its run has moved on, and whether it is at a stop.
        self.has_moved = memory.at(slots.ACTIVE) & memory.at(slots.ACCEPTED)
        self.is_at_stop = system.time + system.resolution / 4 >= memory.at(slots.STOP)
        self._aim(gamma_h)
        stages = Stages(system, memory, self.function, gamma_h)
        #: The new states, which overwrite a stage to keep the work array within the CPU's cache.
        self.new = stages.u[1]
        self._control(self._combine(stages))

    def within(self, outputs: list[Node], time: Node, seen: Node) -> list[Node]:
        """Outputs at a time inside the last step, or else as they are, with `seen` for `t`."""
        at = self.memory.at
        theta = (time - at(slots.T_BEFORE)) * (1 / self.h)
        is_past = at(slots.T) > time + RESOLUTION * abs(time)
        found = {self.system.time: seen}
        for state, (before, k1, k2, k3) in self.dense.items():
            bend = (1 - theta) * (k1 + theta * (k2 + theta * k3))
            inside = (1 - theta) * before + theta * (state + bend)
            found[state] = is_past.select(inside, at(self.memory.slot(state)))
        # Substitution works from the leaves up, so it never enters what it has put in.
        return substitute(outputs, found)

    def _set(self, *pairs: tuple[Node, Node]) -> None:
        self.memory.set(self.function, pairs)

    def _aim(self, gamma_h: Node) -> None:
        """Land on the next stop or output time, or interpolate if several are within reach."""
        at, t = self.memory.at, self.system.time
        proposed, due = at(slots.H), at(slots.NEXT)
        limit = _lesser(at(slots.STOP), self.system.end)
        passes = (due < limit) & (_lesser(limit, at(slots.BEYOND)) <= t + _STRETCH * proposed)
        target = passes.select(limit, _lesser(limit, due))
        left = target - t
        # Two equal steps are better than a full one and a sliver.
        short = passes.select(proposed, _lesser(proposed, left * 0.5))
        h = (left <= _STRETCH * proposed).select(left, short)
        self._set(
            (self.target, target),
            (self.interpolates, passes.select(1, self.is_followed)),
            (self.h, h),
            (gamma_h, rodas5p.GAMMA * h),
            (at(slots.T_BEFORE), t),
        )

    def _combine(self, stages: Stages) -> Node:
        """Emit the interpolant and the new states; returns the mean square of the scaled errors."""
        system, (total,), later = self.system, self.memory.fresh(1), stages.u[1:]
        weight, squares = self.interpolates * _INTERPOLANT_WEIGHT, system.graph.number(0)
        for state, kept in self.dense.items():
            column = [stage[system.states.index(state)] for stage in later]
            terms = [stages.combine(row, column) for row in rodas5p.BEND]
            self._set(*zip(kept, [state, *terms], strict=True))
            new = state + stages.combine(rodas5p.NEW, column)
            squares += self._scaled(weight * kept[-1], state, new, system.tolerance(state)) ** 2
        self._set((total, squares))
        if system.states:
            columns = system.states, list(map(system.tolerance, system.states)), self.new, *later
            with self.memory.rows(self.function, *columns) as (state, atol, result, *row):
                new = state + stages.combine(rodas5p.NEW, row)
                error = self._scaled(stages.combine(rodas5p.ERROR, row), state, new, atol)
                self._set((result, new), (total, total + error**2))
        return total * (1 / max(len(system.states), 1)) + self._overshoot() + 1e-30

    def _overshoot(self) -> Node:
        """A large error if a state in a denominator falls through 0, unless the step is tiny.

        Saturated elimination is as steady below 0 as above, so the error estimate would let a long
        step pass the point where the drug runs out.
        """
        system, error = self.system, self.system.graph.number(0)
        divided_by = leaves_of(node.args[1] for node in walk(system.terms) if node.op == "div")
        for state, new in zip(system.states, self.new, strict=True):
            if state in divided_by:
                is_below = new < -_NOISE * system.tolerance(state)
                error = is_below.select((state > 0).select(_OVERSHOOT_ERROR, error), error)
        return (self.h > system.resolution).select(error, 0)

    def _scaled(self, error: Node, before: Node, after: Node, atol: Node) -> Node:
        size = (abs(after) < abs(before)).select(abs(before), abs(after))
        return error * rough_reciprocal(atol + self.memory.at(slots.RTOL) * size)

    def _control(self, norm: Node) -> None:
        """Keep the step if it is good, and propose the next."""
        system, at, h, t = self.system, self.memory.at, self.h, self.system.time
        apply, accepted = system.graph.apply, norm <= 1
        growth = norm.finite().select(_SAFETY * rough_power(norm), 0)
        growth = apply("min", _MOST_GROWTH, apply("max", _LEAST_GROWTH, growth))
        # Never grow straight after a rejection, and never let a step cut short slow the next.
        proposal = h * at(slots.ACCEPTED).select(growth, apply("min", 1, growth))
        proposal = (growth >= 1).select(apply("max", proposal, at(slots.H)), proposal)
        if system.longest_step < math.inf:
            proposal = apply("min", system.longest_step, proposal)
        now = accepted.select((h >= self.target - t).select(self.target, t + h), t)
        attempts, first = at(slots.ATTEMPTS) + 1, at(slots.FIRST_STEP)
        # A step that would vanish in rounding becomes 0, which ends the run.
        is_long = proposal > 4e-16 * abs(now) + 1e-20 * system.resolution
        is_stuck = (attempts > slots.MAX_ATTEMPTS) | ~is_long
        due = _lesser(self.target, at(slots.NEXT))
        is_wanted = accepted & (now + system.resolution >= due)
        (flags,) = self.memory.fresh(1)
        self._set(
            (at(slots.ACCEPTED), accepted),
            (t, now),
            (at(slots.H), is_long.select(proposal, 0)),
            (at(slots.ATTEMPTS), attempts),
            (first, (accepted & ~first).select(apply("max", h, proposal * 0.5), first)),
            (flags, at(slots.ACTIVE) & (is_wanted | is_stuck)),
        )
        if system.states:
            with self.memory.rows(self.function, system.states, self.new) as (state, new):
                self._set((state, at(slots.ACCEPTED).select(new, state)))
        self.function.answer(flags, self.memory.places)


def _lesser(a: Node, b: Node | float) -> Node:
    """Cheaper than `min`, which minds NaN."""
    return (a < b).select(a, b)
