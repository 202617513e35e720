"""Generates the stages of a step, as `rodas5p.py` explains them, and their linear algebra."""

from collections.abc import Sequence

from gsadist.models.graph import Node, Tier, substitute
from gsadist.solver import lu, rodas5p, slots
from gsadist.solver.calculus import Gradient, finite_or_zero, gradients
from gsadist.solver.emit import Function
from gsadist.solver.memory import Memory, Targets
from gsadist.solver.system import System
from gsadist.solver.vectormath import vectorise

#: Linear algebra beyond this many operations runs from a table, since it would compile slowly.
_MOST_UNROLLED = 12_000

Matrix = dict[tuple[int, int], Node]


class Stages:
    """Emits into `step`, which then calls three functions that the stages share.

    `remainders` evaluates the nonlinear terms, and `solve` applies M to the stage before plus their
    feed. `solve_first` does so for the first stage, of which only the curved states are needed.
    """

    def __init__(self, system: System, memory: Memory, step: Function, gamma_h: Node):
        self.system, self.memory, self.step, self.gamma_h = system, memory, step, gamma_h
        self.h, self.zero = memory.at(slots.H_TAKEN), system.graph.number(0)
        states, curved, terms = map(len, (system.states, system.curved, system.terms))
        later = rodas5p.NODES[1:]
        self.u = [memory.fresh(count, Tier.STAGE) for count in (curved, *(states for _ in later))]
        self.r = [memory.fresh(count, Tier.STAGE) for count in (0, *(terms for _ in later))]
        #: F waits in the slots of the second stage, which is the last to read it.
        self.rates = self.u[1]
        #: For the stage at hand: each curved state's move, each term's feed, and three numbers.
        self.moves, self.feeds, self.settings = (
            memory.fresh(count, Tier.STAGE) for count in (curved, terms, 3)
        )
        #: What is computed once a step, before the stages.
        self.once: Targets = []
        if states:
            self._prepare()
            self._run()

    def combine(self, weights: Sequence[float], stages: Sequence[Node]) -> Node:
        """A change of state, from its entries in the first few or the later stages."""
        return self.gamma_h * self._sum(weights, stages)

    def _sum(self, weights: Sequence[float], nodes: Sequence[Node]) -> Node:
        return sum((weight * node for weight, node in zip(weights, nodes, strict=True)), self.zero)

    def _run(self) -> None:
        system, memory, step, u, r = self.system, self.memory, self.step, self.u, self.r

        def call(name: str, *columns: list[Node]) -> None:
            step.call(name, *(step.pointer(memory.slot(column[0])) for column in columns))

        if self.moves:
            call("solve_first", u[0], self.rates)
        for s in range(1, len(u)):
            if self.moves:
                with memory.rows(step, self.moves, *u[:s]) as (move, *row):
                    memory.set(step, [(move, self.combine(rodas5p.MOVE[s][:s], row))])
            if self.feeds:
                with memory.rows(step, self.feeds, *r[1:s]) as (feed, *row):
                    memory.set(step, [(feed, self._sum(rodas5p.FEED[s][1:s], row))])
                time, own = system.time + rodas5p.NODES[s] * self.h, rodas5p.FEED[s][s]
                values = time, (rodas5p.D[s] - rodas5p.D[0]) * self.h, own
                memory.set(step, zip(self.settings, values, strict=True))
                call("remainders", r[s])
            call("solve", u[s], u[s - 1] if s > 1 else self.rates)

    def _prepare(self) -> None:
        """Emit the shared functions, and into `step` the rates and the factorisation."""
        system, memory = self.system, self.memory
        index = {x: i for i, x in enumerate(system.states)}
        slopes = gradients(system.terms, [*system.curved, system.time])
        entries = iter(vectorise(_sanitise(entry) for row in slopes for entry in row.values()))
        slopes = [{x: next(entries) for x in row} for row in slopes]
        drifts = [row.pop(system.time, self.zero) for row in slopes]
        values = vectorise(system.terms)
        self._emit_remainders(values, slopes, drifts)

        rates = [system.linear[state] for state in system.states]
        rows = enumerate(gradients(rates, index))
        jacobian = {(i, index[x]): slope for i, row in rows for x, slope in row.items()}
        given = [memory.at(("%in", i), Tier.STAGE) for i in index.values()]
        fed = list(given)
        for i, state in enumerate(system.states):
            for k, share in system.shares[state].items():
                rates[i] += share * (values[k] + rodas5p.D[0] * self.h * drifts[k])
                fed[i] += share * self.feeds[k]
                for x, slope in slopes[k].items():
                    jacobian[i, index[x]] = jacobian.get((i, index[x]), self.zero) + share * slope
        self.once += zip(map(memory.slot, self.rates), rates, strict=True)

        plan, cells = self._matrix(jacobian)
        solves = {"solve": (fed, len(fed)), "solve_first": (given, len(self.moves))}
        is_large = len(plan.factorise) + len(plan.solve) > _MOST_UNROLLED
        (self._emit_tabled if is_large else self._emit_unrolled)(plan, cells, solves)

    def _emit_remainders(
        self, values: list[Node], slopes: list[Gradient], drifts: list[Node]
    ) -> None:
        """Each term's r goes to `%out`, and its weighted share completes the term's feed."""
        system, memory = self.system, self.memory
        time, drift_weight, own_weight = self.settings
        moves = dict(zip(system.curved, self.moves, strict=True))
        moved = {x: x + move for x, move in moves.items()} | {system.time: time}
        targets: Targets = []
        for k, term in enumerate(vectorise(substitute(system.terms, moved))):
            tangent = values[k] - drift_weight * drifts[k]
            r = term - sum((slope * moves[x] for x, slope in slopes[k].items()), tangent)
            targets += [
                (("%out", k), r),
                (memory.slot(self.feeds[k]), self.feeds[k] + own_weight * r),
            ]
        self._emit(self.step.module.function("remainders", "%out"), targets)

    def _matrix(self, jacobian: Matrix) -> tuple[lu.Plan, dict[int, Node]]:
        """The cells of W = I / γh - J, and the factor that turns its inverse into M."""
        n, shift = len(self.system.states), 1 / self.gamma_h
        plan = lu.plan(n, jacobian)
        cells = dict.fromkeys(plan.cells.values(), self.zero) | {n: shift}
        cells |= {plan.cells[ij]: -entry for ij, entry in jacobian.items()}
        for i in range(n):
            cells[plan.cells[i, i]] += shift
        return plan, cells

    def _emit_unrolled(
        self, plan: lu.Plan, cells: dict[int, Node], solves: dict[str, tuple[list[Node], int]]
    ) -> None:
        """`solves` gives each function's right-hand side, and how many results it writes."""
        factors = lu.unroll(plan.factorise, cells)
        for name, (sides, count) in solves.items():
            solved = lu.unroll(plan.solve, factors | dict(enumerate(sides)))
            # The last row eliminated comes first, so `%in` is read before `%out` overwrites it.
            results = _in_order([(("%out", i), solved[i]) for i in range(count)])
            self._emit(self.step.module.function(name, "%out", "%in"), results)
        self.memory.assign(self.step, _in_order(self.once), Tier.STATE)

    def _emit_tabled(
        self, plan: lu.Plan, cells: dict[int, Node], solves: dict[str, tuple[list[Node], int]]
    ) -> None:
        memory = self.memory
        first = memory.allocate(len(self.system.states) + len(cells))
        for name, (sides, count) in solves.items():
            solve = self.step.module.function(name, "%out", "%in")
            self._emit(solve, list(enumerate(sides, first)))
            lu.run_table(solve, "solving", plan.solve, first)
            solve.assign([(("%out", i), memory.at(first + i)) for i in range(count)], memory.places)
        self.once += [(first + cell, value) for cell, value in cells.items()]
        memory.assign(self.step, _in_order(self.once), Tier.STATE)
        lu.run_table(self.step, "factorising", plan.factorise, first)

    def _emit(self, function: Function, targets: Targets) -> None:
        """Into a shared function, leaving to `step` what all stages have in common."""
        self.once += self.memory.keep((root for _, root in targets), Tier.STAGE)
        function.assign(targets, self.memory.places)


def _in_order(targets: Targets) -> Targets:
    """As their nodes were made."""
    return sorted(targets, key=lambda target: target[1].index)


def _sanitise(entry: Node) -> Node:
    return finite_or_zero(entry) if entry.tier > Tier.SEGMENT else entry
