"""Generates the kernel that tries one step in every lane: aim, solve the stages, judge.

It returns the lanes that need the driver, as bits. `rodas5p.py` explains the stages.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from gsadist.models.graph import Node, Tier, leaves_of, substitute, walk
from gsadist.solver import lu, rodas5p, slots
from gsadist.solver.calculus import finite_or_zero, gradients
from gsadist.solver.emit import Function, Module
from gsadist.solver.memory import Memory, Targets
from gsadist.solver.system import RESOLUTION, System
from gsadist.solver.vectormath import rough_power, rough_reciprocal, vectorise

#: Linear algebra beyond this many operations runs from a table, since it would compile slowly.
_MOST_UNROLLED = 12_000
_SAFETY, _LEAST_GROWTH, _MOST_GROWTH = 0.82, 0.1, 8.0
#: A step stretches by this much to land on its target.
_STRETCH = 1.05
#: The weight in the error norm of the interpolant's highest term, in steps that interpolate.
_INTERPOLANT_WEIGHT = 0.02
#: For `_overshoot`: how many absolute tolerances below 0 are still noise, and the error beyond.
_NOISE, _OVERSHOOT_ERROR = 10, 1e4


class Step:
    def __init__(self, system: System, memory: Memory, module: Module):
        self.system, self.memory, self.module = system, memory, module
        self.function, self.zero = module.function("step"), system.graph.number(0)
        self.h, stages = memory.at(slots.H_TAKEN), rodas5p.NODES
        self.target, self.interpolates, self.gamma_h = memory.fresh(3)
        #: Each stage's solution, and what it leaves over of each nonlinear term.
        self.u = [memory.fresh(len(system.curved), Tier.STAGE)]
        self.u += [memory.fresh(len(system.states), Tier.STAGE) for _ in stages[1:]]
        self.r = [[], *(memory.fresh(len(system.terms), Tier.STAGE) for _ in stages[1:])]
        #: Per observed state: its value before the step, and the interpolant's coefficients.
        self.dense = {x: memory.fresh(4) for x in walk(system.outputs) if x in system.rates}
        #: The second stage's slots hold the rates before it, and the new states after the last.
        self.rates = self.new = self.u[1]
        self._aim()
        if system.states:
            self._solve_stages()
        self._control(self._combine_stages())

    def states_at(self, time: Node) -> dict[Node, Node]:
        """The observed states at a time inside the last step, or else as they are now."""
        at = self.memory.at
        theta = (time - at(slots.T_BEFORE)) * (1 / self.h)
        is_past = at(slots.T) > time + RESOLUTION * abs(time)
        found = {}
        for state, (before, k1, k2, k3) in self.dense.items():
            bend = (1 - theta) * (k1 + theta * (k2 + theta * k3))
            inside = (1 - theta) * before + theta * (state + bend)
            found[state] = is_past.select(inside, at(self.memory.slot(state)))
        return found

    def _set(self, pairs: Iterable[tuple[Node, Node]], function: Function | None = None) -> None:
        """Give leaves new values, all computed from the old ones."""
        places = self.memory.places
        targets = [(places[leaf], value) for leaf, value in pairs]
        (function or self.function).assign(targets, places, together=True)

    @contextmanager
    def _rows(self, *columns: list[Node]) -> Iterator[list[Node]]:
        """Loop down the first column; yields the row. Each column lies in adjacent slots."""
        with self.function.loop(len(columns[0])) as i:
            row = self.function.pointer(("%work", i))
            yield [self.memory.at((row, self.memory.slot(column[0]))) for column in columns]

    def _aim(self) -> None:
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
        self._set([
            (self.target, target),
            (self.interpolates, passes.select(1, at(slots.FOLLOWED))),
            (self.h, h),
            (self.gamma_h, rodas5p.GAMMA * h),
            (at(slots.T_BEFORE), t),
        ])  # fmt: skip

    def _solve_stages(self) -> None:
        system, memory, u, r = self.system, self.memory, self.u, self.r
        moves = memory.fresh(len(system.curved), Tier.STAGE)
        feeds = memory.fresh(len(system.terms), Tier.STAGE)
        settings = memory.fresh(3, Tier.STAGE)
        self._linearise(moves, feeds, settings)

        def pointer(column: list[Node]) -> str:
            return self.function.pointer(memory.slot(column[0]))

        # The first stage serves only the arguments of the others.
        if moves:
            self.function.call("solve_first", pointer(u[0]), pointer(self.rates))
        for s in range(1, len(u)):
            if moves:
                with self._rows(moves, *u[:s]) as (move, *row):
                    self._set([(move, self._sum(rodas5p.MOVE[s], row) * self.gamma_h)])
            if feeds:
                with self._rows(feeds, *r[1:s]) as (feed, *row):
                    self._set([(feed, self._sum(rodas5p.FEED[s][1:], row))])
                time, own = system.time + rodas5p.NODES[s] * self.h, rodas5p.FEED[s][s]
                values = time, (rodas5p.D[s] - rodas5p.D[0]) * self.h, system.graph.number(own)
                self._set(zip(settings, values, strict=True))
                self.function.call("remainders", pointer(r[s]))
            self.function.call("solve", pointer(u[s]), pointer(u[s - 1] if s > 1 else self.rates))

    def _linearise(self, moves: list[Node], feeds: list[Node], settings: list[Node]) -> None:
        """Emit the rates and the factorisation, and the two functions that the stages share."""
        system, memory, zero = self.system, self.memory, self.zero
        index = {x: i for i, x in enumerate(system.states)}
        slopes = gradients(system.terms, [*system.curved, system.time])
        entries = iter(vectorise(_sanitise(entry) for row in slopes for entry in row.values()))
        slopes = [{x: next(entries) for x in row} for row in slopes]
        drifts = [row.pop(system.time, zero) for row in slopes]
        values = vectorise(system.terms)

        stage_time, drift_weight, own_weight = settings
        moved = {x: x + move for x, move in zip(system.curved, moves, strict=True)}
        shared: Targets = []
        for k, term in enumerate(
            vectorise(substitute(system.terms, moved | {system.time: stage_time}))
        ):
            tangent = values[k] - drift_weight * drifts[k]
            left = term - sum((slope * moves[index[x]] for x, slope in slopes[k].items()), tangent)
            shared += [(("%out", k), left), (memory.slot(feeds[k]), feeds[k] + own_weight * left)]
        once = memory.keep((root for _, root in shared), Tier.STAGE)
        self.module.function("remainders", "%out").assign(shared, memory.places)

        linear = [system.linear[state] for state in system.states]
        jacobian = {
            (i, index[x]): slope
            for i, row in enumerate(gradients(linear, index))
            for x, slope in row.items()
        }
        sides = [memory.at(("%in", i), Tier.STAGE) for i in index.values()]
        for i, state in enumerate(system.states):
            for k, share in system.shares[state].items():
                linear[i] += share * (values[k] + rodas5p.D[0] * self.h * drifts[k])
                sides[i] += share * feeds[k]
                for x, slope in slopes[k].items():
                    jacobian[i, index[x]] = jacobian.get((i, index[x]), zero) + share * slope
        self._factorise(
            jacobian, sides, [*once, *zip(map(memory.slot, self.rates), linear, strict=True)]
        )

    def _factorise(
        self, jacobian: dict[tuple[int, int], Node], sides: list[Node], once: Targets
    ) -> None:
        """Emit `solve`, which applies (I - γhJ)⁻¹ to `sides`, and all that is computed `once`."""
        memory, n = self.memory, len(sides)
        plan, shift = lu.plan(n, jacobian), 1 / self.gamma_h
        cells = dict.fromkeys(plan.cells.values(), self.zero) | {n: shift}
        cells |= {plan.cells[ij]: -entry for ij, entry in jacobian.items()}
        for i in range(n):
            cells[plan.cells[i, i]] += shift
        tabled = len(plan.factorise) + len(plan.solve) > _MOST_UNROLLED
        first = memory.allocate(n + len(cells) if tabled else 0)
        if tabled:
            once += [(first + cell, value) for cell, value in cells.items()]
        else:
            cells = lu.unroll(plan.factorise, cells)
        plain = [memory.at(("%in", i), Tier.STAGE) for i in range(n)]
        for name, inputs, count in ("solve", sides, n), ("solve_first", plain, len(self.u[0])):
            solve = self.module.function(name, "%out", "%in")
            if tabled:
                once += memory.keep(inputs, Tier.STAGE)
                solve.assign(enumerate(inputs, first), memory.places)
                lu.run_table(solve, "solving", plan.solve, first)
                solved = {i: memory.at(first + i, Tier.STAGE) for i in range(n)}
            else:
                solved = lu.unroll(plan.solve, cells | dict(enumerate(inputs)))
            # In this order no side is read after its slot is written, so both may be the same.
            results = _in_order([(("%out", i), solved[i]) for i in range(count)])
            once += memory.keep((root for _, root in results), Tier.STAGE)
            solve.assign(results, memory.places)
        memory.assign(self.function, _in_order(once), Tier.STATE)
        if tabled:
            lu.run_table(self.function, "factorising", plan.factorise, first)

    def _combine_stages(self) -> Node:
        """Emit the interpolant and the new states; returns the mean square of the scaled errors."""
        system, (total,) = self.system, self.memory.fresh(1)
        weight, squares = self.interpolates * _INTERPOLANT_WEIGHT, self.zero
        for state, kept in self.dense.items():
            column = [stage[system.states.index(state)] for stage in self.u[1:]]
            terms = [self._sum(row, column) * self.gamma_h for row in rodas5p.BEND]
            self._set(zip(kept, [state, *terms], strict=True))
            new = state + self.gamma_h * self._sum(rodas5p.NEW, column)
            squares += self._scaled(weight * kept[-1], state, new, system.tolerance(state)) ** 2
        self._set([(total, squares)])
        if system.states:
            tolerances = list(map(system.tolerance, system.states))
            with self._rows(system.states, tolerances, self.new, *self.u[1:]) as row:
                state, atol, result, *stages = row
                new = state + self.gamma_h * self._sum(rodas5p.NEW, stages)
                error = self.gamma_h * self._sum(rodas5p.ERROR, stages)
                self._set(
                    [(result, new), (total, total + self._scaled(error, state, new, atol) ** 2)]
                )
        return total * (1 / max(len(system.states), 1)) + self._overshoot() + 1e-30

    def _overshoot(self) -> Node:
        """A large error if a state in a denominator falls through 0, unless the step is tiny.

        Saturated elimination is as steady below 0 as above, so the error estimate would let a long
        step pass the point where the drug runs out.
        """
        system, error = self.system, self.zero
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
        is_wanted = accepted & ((now + system.resolution >= due) | at(slots.FOLLOWED))
        (flags,) = self.memory.fresh(1)
        self._set([
            (at(slots.ACCEPTED), accepted),
            (t, now),
            (at(slots.H), is_long.select(proposal, 0)),
            (at(slots.ATTEMPTS), attempts),
            (first, (accepted & ~first).select(apply("max", h, proposal * 0.5), first)),
            (flags, at(slots.ACTIVE) & (is_wanted | is_stuck)),
        ])  # fmt: skip
        if system.states:
            with self._rows(system.states, self.new) as (state, new):
                self._set([(state, at(slots.ACCEPTED).select(new, state))])
        self.function.answer(self.memory.slot(flags))

    def _sum(self, weights: Sequence[float], nodes: Sequence[Node]) -> Node:
        return sum((weight * node for weight, node in zip(weights, nodes, strict=False)), self.zero)


def _lesser(a: Node, b: Node | float) -> Node:
    """Cheaper than `min`, which minds NaN."""
    return (a < b).select(a, b)


def _in_order(targets: Targets) -> Targets:
    return sorted(targets, key=lambda target: target[1].index)


def _sanitise(entry: Node) -> Node:
    return finite_or_zero(entry) if entry.tier > Tier.SEGMENT else entry
