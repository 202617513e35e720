"""Generates a system's kernels: start a run, jump, begin a segment, take a step, observe.

Each node is computed by the kernel of its own tier and kept in a slot for the faster ones.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from gsadist.models.graph import Node, Tier, substitute, walk
from gsadist.solver import lu, rodas5p, slots
from gsadist.solver.calculus import finite_or_zero, gradients
from gsadist.solver.emit import VECTOR, Function, Module, Place
from gsadist.solver.system import System
from gsadist.solver.vectormath import rough_power, rough_reciprocal, vectorise

STAGES = len(rodas5p.NODES)
#: The stages of a block read all earlier stages in one pass, since loads cost more than arithmetic.
_BLOCKS = ((0, 1), (2, 3), (4, 5), (6, 7))
#: Linear algebra beyond this many operations runs from a table, since it would compile slowly.
_MOST_UNROLLED = 12_000
_SAFETY, _LEAST_GROWTH, _MOST_GROWTH = 0.85, 0.1, 8.0
#: The weight in the error norm of the interpolant's highest term, in steps that interpolate.
_INTERPOLANT_WEIGHT = 0.02

Targets = list[tuple[Place, Node]]


class Kernels:
    """The IR of a system, and where its inputs, states and outputs lie in the work array."""

    def __init__(self, system: System):
        self.system, self.graph = system, system.graph
        self.size = slots.FIRST_FREE
        self.places: dict[Node, Place] = {system.time: slots.T}
        self.kept: dict[Tier, Targets] = {Tier.SAMPLE: [], Tier.SEGMENT: []}
        self.module, self.rates_module = Module(), Module()

        self.inputs = self._place(system.inputs)
        self.tolerances = self._place([system.tolerance(state) for state in system.states])
        self.states = self._place(system.states + system.held)
        self._place([system.probe, *(jump.seen for jump in system.jumps)])
        self.outputs = self._allocate(len(system.outputs))
        self.derivatives = self._allocate(len(system.states))
        self.observed = [x for x in walk(system.outputs) if x in system.rates]
        #: Per observed state: its value before the step, and the interpolant's coefficients.
        self.dense = {x: self._leaves(("dense", x.value), 4, Tier.STATE) for x in self.observed}

        self._step()
        rates = self.rates_module.function("rates")
        self._assign(rates, enumerate(system.rates.values(), self.derivatives), Tier.STATE)
        self._observe()
        self._jump()
        self._segment()
        self._start()

    def slot(self, node: Node) -> int:
        place = self.places[node]
        assert isinstance(place, int)
        return place

    def _allocate(self, count: int) -> int:
        self.size += count
        return self.size - count

    def _place(self, nodes: Sequence[Node]) -> int:
        first = self._allocate(len(nodes))
        self.places |= {node: first + i for i, node in enumerate(nodes)}
        return first

    def _leaves(self, name: object, count: int, tier: Tier) -> list[Node]:
        leaves = [self.graph.leaf((name, i), tier) for i in range(count)]
        self._place(leaves)
        return leaves

    def _at(self, place: Place, tier: Tier = Tier.STATE) -> Node:
        leaf = self.graph.leaf(("at", place), tier)
        self.places[leaf] = place
        return leaf

    def _keep(self, roots: Iterable[Node], tier: Tier) -> Targets:
        """Give a slot to each node below `tier` that `roots` read; return those newly placed."""
        found: Targets = []
        for node in walk(roots, lambda node: node.tier < tier or node in self.places):
            if node.tier < tier and node.op != "number" and node not in self.places:
                found.append((self._place([node]), node))
        return found

    def _assign(
        self,
        function: Function,
        targets: Iterable[tuple[Place, Node]],
        tier: Tier,
        *,
        together: bool = False,
    ) -> None:
        """Emit `targets`, leaving what is slower than `tier` to the kernels that run earlier."""
        targets = list(targets)
        lowest = min(tier, Tier.TIME)
        # What this kernel is the one to compute must not be read from its slot.
        hidden = {
            node: self.places.pop(node)
            for node in walk((root for _, root in targets), lambda node: node.tier < lowest)
            if node.args and lowest <= node.tier <= tier < Tier.STAGE and node in self.places
        }
        for place, node in self._keep((root for _, root in targets), lowest):
            self.kept[node.tier].append((place, node))
        function.assign(targets, self.places, together=together)
        self.places |= hidden

    def _start(self) -> None:
        system, number = self.system, self.graph.number
        targets = [(self.places[state], value) for state, value in system.initial.items()]
        targets += [(self.places[j.seen], number(0 if j.at_start else 1)) for j in system.jumps]
        targets += [(slots.VALID, system.valid), *self.kept[Tier.SAMPLE]]
        self._assign(self.module.function("start", mask=slots.ACTIVE), targets, Tier.SAMPLE)

    def _segment(self) -> None:
        function = self.module.function("segment", mask=slots.ACTIVE)
        self._move_probe(function)
        targets = [(slots.STOP, self.system.next_stop), *self.kept[Tier.SEGMENT]]
        self._assign(function, targets, Tier.SEGMENT)

    def _move_probe(self, function: Function) -> None:
        system = self.system
        function.assign([(self.places[system.probe], system.time + system.resolution)], self.places)

    def _jump(self) -> None:
        function = self.module.function("jump", mask=slots.ACTIVE)
        self._move_probe(function)
        current: dict[Node, Node] = {}
        fired, targets = self.graph.number(0), []
        for jump in self.system.jumps:
            fires = jump.counter > jump.seen
            values = substitute(jump.assign.values(), current if jump.in_turn else {})
            for state, value in zip(jump.assign, values, strict=True):
                current[state] = fires.select(value, current.get(state, state))
            fired |= fires
            targets.append((self.places[jump.seen], jump.counter))
        targets += [(self.places[state], value) for state, value in current.items()]
        # Segment values are stale here, so they are computed afresh.
        stale = {node: self.places.pop(node) for _, node in self.kept[Tier.SEGMENT]}
        self._assign(function, [*targets, (slots.FIRED, fired)], Tier.SEGMENT, together=True)
        self.places |= stale

    def _observe(self) -> None:
        theta = self._at(slots.THETA)
        moved = {self.system.time: self.graph.leaf(("when",), Tier.TIME)}
        self.places[moved[self.system.time]] = slots.WHEN
        for state, (before, k1, k2, k3) in self.dense.items():
            bend = (1 - theta) * (k1 + theta * (k2 + theta * k3))
            inside = (1 - theta) * before + theta * (state + bend)
            moved[state] = (theta < 1).select(inside, self._at(self.places[state]))
        # Substitution works from the leaves up, so it never enters what it has put in.
        outputs = substitute(self.system.outputs, moved)
        function = self.module.function("observe", mask=slots.ACTIVE)
        self._assign(function, enumerate(outputs, self.outputs), Tier.STATE)

    def _step(self) -> None:
        system, n = self.system, len(self.system.states)
        function = self.module.function("step")
        t, proposed, target = system.time, self._at(slots.H), self._at(slots.TARGET)
        h, left = self._at(slots.H_TAKEN), target - t
        # Two equal steps are better than a full one and a sliver.
        length = (left <= 1.05 * proposed).select(
            left, self.graph.apply("min", proposed, left * 0.5)
        )
        function.assign([(slots.H_TAKEN, length), (slots.T_BEFORE, t)], self.places)

        (inverse_h,) = self._leaves("inverse h", 1, Tier.STATE)
        function.assign([(self.places[inverse_h], 1 / h)], self.places)
        z = [self._leaves(("z", s), n, Tier.STAGE) for s in range(STAGES)]
        if n:
            self._stages(function, z, inverse_h)
        self._conclude(function, z, lands=h >= left)

    def _stages(self, function: Function, z: list[list[Node]], inverse_h: Node) -> None:
        system, h, zero = self.system, self._at(slots.H_TAKEN), self.graph.number(0)
        linear = self._leaves("linear", len(system.states), Tier.STATE)
        moves = self._leaves("move", len(system.curved), Tier.STAGE)
        stage_time, drift_weight = self._leaves("stage", 2, Tier.STAGE)
        self._stage(function, linear, moves, stage_time, drift_weight, inverse_h)
        for block in _BLOCKS:
            for s in block:
                values = system.time + rodas5p.NODES[s] * h, rodas5p.D[s] * h
                places = map(self.slot, (stage_time, drift_weight))
                function.assign(zip(places, values, strict=True), self.places)
                with self._rows(function, moves, *z[:s]) as (move, *earlier):
                    moved = _dot(rodas5p.MOVE[s][:s], earlier, zero)
                    function.assign([(self.places[move], moved)] if moves else [], self.places)
                if s == block[0]:
                    self._pull(function, z, linear, block, range(s), inverse_h)
                elif any(rodas5p.PULL[s]):
                    self._pull(function, z, z[s], [s], range(block[0], s), inverse_h)
                function.call("stage", function.pointer(self.places[z[s][0]]))

    def _pull(
        self,
        function: Function,
        z: list[list[Node]],
        start: list[Node],
        stages: Sequence[int],
        sources: range,
        inverse_h: Node,
    ) -> None:
        """Set the right-hand side of each of `stages` to `start` plus its share of `sources`."""
        weights = {s: [rodas5p.PULL[s][j] * inverse_h for j in sources] for s in stages}
        function.hold([weight for row in weights.values() for weight in row], self.places)
        with self._rows(function, start, *z) as (first, *row):
            function.hold([first, *(row[j] for j in sources)], self.places)
            sides = {s: _dot(weights[s], [row[j] for j in sources], first) for s in stages}
            function.assign([(self.places[row[s]], sides[s]) for s in stages], self.places)
        function.release()

    @contextmanager
    def _rows(self, function: Function, *columns: list[Node]) -> Iterator[list[Node]]:
        """Loop down the first column; yields each column's entry in the row."""
        if not columns[0]:
            yield [self._at(slots.ZERO)] * len(columns)
            return
        with function.loop(len(columns[0])) as i:
            row = function.pointer(("%work", i))
            yield [self._at((row, self.slot(column[0]))) for column in columns]

    def _stage(
        self,
        step: Function,
        linear: list[Node],
        moves: list[Node],
        stage_time: Node,
        drift_weight: Node,
        inverse_h: Node,
    ) -> None:
        """Emit the function that completes a stage's right-hand side and solves it in place.

        The factorisation and the linear part of the rates go into `step`.
        """
        system, zero = self.system, self.graph.number(0)
        index = {x: i for i, x in enumerate(system.states)}
        straight, rates = zip(*(system.parts[state] for state in system.states), strict=True)
        slopes = gradients(rates, [*system.curved, system.time])
        entries = iter(vectorise(_sanitise(entry) for row in slopes for entry in row.values()))
        slopes = [{x: next(entries) for x in row} for row in slopes]
        drift = [row.pop(system.time, zero) for row in slopes]
        jacobian = {
            (i, index[x]): one.get(x, zero) + other.get(x, zero)
            for i, (one, other) in enumerate(zip(gradients(straight, index), slopes, strict=True))
            for x in one | other
        }
        plan = lu.plan(len(rates), jacobian)
        cells = dict.fromkeys(plan.cells.values(), zero)
        cells |= {plan.cells[ij]: -entry for ij, entry in jacobian.items()}
        for i in range(len(rates)):
            cells[plan.cells[i, i]] += inverse_h * (1 / rodas5p.GAMMA)

        moved = {x: x + move for x, move in zip(system.curved, moves, strict=True)}
        sides = {}
        for i, rate in enumerate(vectorise(substitute(rates, moved | {system.time: stage_time}))):
            sides[i] = self._at(("%k", i), Tier.STAGE) + rate + drift_weight * drift[i]
            for x, slope in slopes[i].items():
                sides[i] -= slope * moves[index[x]]
        stage = self.module.function("stage", arguments=", ptr noalias %k")
        tabled = len(plan.factorise) + len(plan.solve) > _MOST_UNROLLED
        if tabled:
            first = self._allocate(len(sides) + len(cells))
            matrix: Targets = [(first + cell, value) for cell, value in cells.items()]
            results: Targets = [(first + i, value) for i, value in sides.items()]
        else:
            solved = _unroll(plan.solve, _unroll(plan.factorise, cells) | sides)
            matrix, results = [], [(("%k", i), solved[i]) for i in sides]
            results.sort(key=lambda target: target[1].index)
        for place, node in self._keep((root for _, root in results), Tier.STAGE):
            self.kept.get(node.tier, matrix).append((place, node))
        stage.assign(results, self.places)
        matrix += zip(map(self.slot, linear), straight, strict=True)
        self._assign(step, sorted(matrix, key=lambda target: target[1].index), Tier.STATE)
        if tabled:
            _run_table(step, "factorise", plan.factorise, first)
            _run_table(stage, "solve", plan.solve, first)
            stage.assign([(("%k", i), self._at(first + i)) for i in sides], self.places)

    def _conclude(self, function: Function, z: list[list[Node]], lands: Node) -> None:
        """Judge the step, keep it if it is good, and propose the next."""
        system, apply, zero = self.system, self.graph.apply, self.graph.number(0)
        rtol, weight = self._at(slots.RTOL), self._at(slots.INTERPOLATES) * _INTERPOLANT_WEIGHT
        targets: Targets = []
        sums = [zero] * 4  # several, so that the additions overlap
        for i, state in enumerate(system.states):
            error, new = z[-1][i] - z[-2][i], state + z[-1][i]
            if state in self.dense:
                column = [stage[i] for stage in z]
                terms = [state, *(_dot(row, column, zero) for row in rodas5p.BEND)]
                targets += zip(map(self.slot, self.dense[state]), terms, strict=True)
                error = abs(error) + weight * abs(terms[-1])
            size = (abs(new) < abs(state)).select(abs(state), abs(new))
            scaled = error * rough_reciprocal(system.tolerance(state) + rtol * size)
            sums[i % 4] += scaled * scaled
        norm = reduce(Node.__add__, sums) * (1 / max(len(z[0]), 1)) + 1e-30
        growth = norm.finite().select(_SAFETY * rough_power(norm, -0.1), 0)
        growth = apply("min", _MOST_GROWTH, apply("max", _LEAST_GROWTH, growth))
        accepted, h = norm <= 1, self._at(slots.H_TAKEN)
        # Never grow straight after a rejection, and never let a step cut short slow the next.
        proposal = h * self._at(slots.ACCEPTED).select(growth, apply("min", 1, growth))
        proposal = (growth >= 1).select(apply("max", proposal, self._at(slots.H)), proposal)
        if system.longest_step < math.inf:
            proposal = apply("min", system.longest_step, proposal)
        arrival = lands.select(self._at(slots.TARGET), system.time + h)
        control = [(slots.H, proposal), (slots.T, accepted.select(arrival, system.time))]
        function.assign(targets, self.places)
        function.assign([*control, (slots.ACCEPTED, accepted)], self.places, together=True)
        with self._rows(function, system.states, z[-1]) as (y, change):
            kept = self._at(slots.ACCEPTED).select(y + change, y)
            function.assign([(self.places[y], kept)] if z[0] else [], self.places)


def _dot(weights: Sequence[float | Node], nodes: Sequence[Node], start: Node) -> Node:
    return sum((weight * node for weight, node in zip(weights, nodes, strict=True)), start)


def _sanitise(entry: Node) -> Node:
    return finite_or_zero(entry) if entry.tier > Tier.SEGMENT else entry


def _unroll(operations: list[lu.Operation], cells: dict[int, Node]) -> dict[int, Node]:
    for kind, cell, a, b in operations:
        if kind == lu.SUBTRACT:
            cells[cell] = cells[cell] - cells[a] * cells[b]
        else:
            cells[cell] = 1 / cells[cell] if kind == lu.INVERT else cells[cell] * cells[a]
    return cells


def _run_table(function: Function, name: str, operations: list[lu.Operation], first: int) -> None:
    """Emit a loop that does what `_unroll` does, on the cells from slot `first` on."""
    table = function.module.table(name, [number for op in operations for number in op])
    base = function.pointer(first)
    with function.loop(len(operations)) as i:
        kind, *cells = (function.lookup(table, i, field, 4) for field in range(4))
        pointers = [function.pointer((base, cell)) for cell in cells]
        x, a, b = (function.value(f"load {VECTOR}, ptr {p}, align 64") for p in pointers)
        n = i[2:]
        function.lines += [
            f"switch i64 {kind}, label %subtract{n} "
            f"[i64 {lu.INVERT}, label %invert{n} i64 {lu.SCALE}, label %scale{n}]",
            f"invert{n}: %p{n} = fdiv {VECTOR} splat (double 1.0), {x}\nbr label %join{n}",
            f"scale{n}: %q{n} = fmul {VECTOR} {x}, {a}\nbr label %join{n}",
            f"subtract{n}: %m{n} = fmul contract {VECTOR} {a}, {b}",
            f"%r{n} = fsub contract {VECTOR} {x}, %m{n}\nbr label %join{n}",
            f"join{n}: %x{n} = phi {VECTOR} [%p{n}, %invert{n}], [%q{n}, %scale{n}], "
            f"[%r{n}, %subtract{n}]",
            f"store {VECTOR} %x{n}, ptr {pointers[0]}, align 64",
        ]
