"""A model, its doses and a request, as the graphs that the solver compiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from gsadist.errors import InputError, UnsupportedError
from gsadist.models.batch import Request
from gsadist.models.doses import Dose
from gsadist.models.graph import Graph, Node, Tier, leaves_of, rewrite, substitute, walk
from gsadist.models.ode import AFTER, TIME, Event, OdeModel, Scope
from gsadist.solver.calculus import gradients
from gsadist.solver.hoisting import factor_out, hoist, separate
from gsadist.solver.switches import Switches

#: Instants closer than this share of the simulated span are the same instant.
RESOLUTION = 1e-13
#: An infusion shorter than this many resolutions is a bolus.
_SHORTEST_INFUSION = 1e3
#: How many resolutions after its time a strict trigger fires.
_JUST_AFTER = 8
#: A root's argument may undershoot 0 by this many absolute tolerances and count as 0.
_UNDERSHOOT = 1e3


@dataclass
class Jump:
    """When `counter` rises above `seen`, the states in `assign` take new values."""

    counter: Node
    seen: Node
    assign: dict[Node, Node]
    at_start: bool = True
    in_turn: bool = True


@dataclass(frozen=True)
class Track:
    """One compound over one window of time. Metrics that differ only in kind share it."""

    compound: int
    start: float
    end: float
    threshold: float


class System:
    """Only what the requested outputs depend on, with switches frozen and constants hoisted.

    `states` are integrated; `held` states change only at jumps.
    """

    def __init__(self, model: OdeModel, doses: Sequence[Dose], request: Request):
        self.graph = graph = Graph()
        self.request = request
        self.start = model.start
        self.end = max([self.start, *request.times, *(w.end for w in request.windows)])
        self.resolution = RESOLUTION * (max(abs(self.start), abs(self.end)) or 1)
        self.inputs = [graph.leaf(name, Tier.SAMPLE) for name in request.varied]
        self.time = graph.leaf(TIME, Tier.TIME)
        self.probe = graph.leaf(("probe",), Tier.SEGMENT)

        scope = Scope(model, request.varied, graph=graph, states=self._leaves(model, doses))
        initial = Scope(model, request.varied, graph=graph, initial=True)
        self.initial = {scope[name]: initial[name] for name in model.states}
        self.rates = {scope[name]: scope.build(text) for name, text in model.rates.items()}
        self.outputs = [scope.build(model.outputs.get(name, name)) for name in request.compounds]
        self.jumps: list[Jump] = []
        self.valid = graph.number(1)
        for dose in doses:
            self._add_dose(dose, scope)
        for event in model.events:
            self._add_event(event, scope)
        self.tracks = self._add_tracks(request)
        self._drop_unneeded()
        self._prepare(scope[AFTER])

    def used_inputs(self) -> list[bool]:
        """Whether each varied parameter can reach an output at all."""
        roots = [*self.outputs, *self.rates.values(), *self.initial.values(), self.valid]
        roots += [node for jump in self.jumps for node in (jump.counter, *jump.assign.values())]
        used = leaves_of(roots)
        return [leaf in used for leaf in self.inputs]

    def tolerance(self, state: Node) -> Node:
        return self.graph.leaf(("atol", state.value), Tier.SAMPLE)

    def _leaves(self, model: OdeModel, doses: Sequence[Dose]) -> dict[str, Node]:
        dosed = {dose.into for dose in doses}
        held = {name for name, text in model.rates.items() if text in ("0", "0.0")} - dosed
        return {
            name: self.graph.leaf(name, Tier.SEGMENT if name in held else Tier.STATE)
            for name in model.states
        }

    def _new_seen(self) -> Node:
        return self.graph.leaf(("seen", len(self.jumps)), Tier.SEGMENT)

    def _add_dose(self, dose: Dose, scope: Scope) -> None:
        texts = (dose.amount, dose.time, dose.duration, dose.every or "1")
        amount, first, duration, every = map(scope.build, texts)
        apply, state = self.graph.apply, scope[dose.into]

        def begun(since: Node) -> Node:
            if dose.count is None or dose.count == 1:
                return self.time >= since
            periods = apply("min", apply("max", (self.time - since) / every, 0), dose.count - 1)
            return (self.time >= since).select(apply("floor", periods) + 1, 0)

        self.valid &= (first >= self.start) & (duration >= 0) & (every > self.resolution)
        instant = duration < _SHORTEST_INFUSION * self.resolution
        running = begun(first) - begun(first + duration)
        self.rates[state] += instant.select(0, amount / duration * running)
        if not instant.equals(0):
            seen, counter = self._new_seen(), instant.select(begun(first), 0)
            self.jumps.append(Jump(counter, seen, {state: state + amount * (counter - seen)}))

    def _add_event(self, event: Event, scope: Scope) -> None:
        assign = {scope[name]: scope.build(text) for name, text in event.set.items()}
        (when,) = substitute([scope.build(event.when)], {scope[AFTER]: self.time})
        (counter,) = rewrite([when], self._honour_strictness, Tier.TIME)
        self.jumps.append(Jump(counter, self._new_seen(), assign, event.at_start, event.in_turn))

    def _honour_strictness(self, node: Node) -> Node:
        """An event on t > 5 fires just after 5, and one on t == 5 at 5."""
        if node.tier != Tier.TIME or node.op not in ("lt", "le", "eq"):
            return node
        gap = node.args[1] - node.args[0]
        slope = gradients([gap], [self.time])[0].get(self.time)
        if slope is None or slope.tier > Tier.SEGMENT:
            return node
        earlier = gap - slope * (_JUST_AFTER * self.resolution)
        if node.op == "eq":
            return (gap * slope >= 0) & (earlier * slope < 0)
        if node.op == "lt":
            return (slope > 0).select(earlier, gap) > 0
        return (slope < 0).select(earlier, gap) >= 0

    def _add_tracks(self, request: Request) -> dict[Track, Node]:
        """Integrate each tracked compound, which also makes steps follow its shape."""
        tracks = {}
        for compound, output in enumerate(self.outputs):
            for _, start, end, threshold in request.windows:
                name = f"auc({request.compounds[compound]}, {start!r}, {end!r})"
                area = self.graph.leaf(name, Tier.STATE)
                self.initial[area] = self.graph.number(0)
                self.rates[area] = ((self.time >= start) & (self.time < end)).select(output, 0)
                tracks[Track(compound, start, end, threshold)] = area
        return tracks

    def _drop_unneeded(self) -> None:
        causes = {state: [rate] for state, rate in self.rates.items()}
        for jump in self.jumps:
            for state, value in jump.assign.items():
                causes[state] += [jump.counter, value]
        needed: set[Node] = set()
        frontier = [*self.outputs, *self.tracks.values()]
        while frontier:
            fresh = [node for node in walk(frontier, needed.__contains__) if node not in needed]
            needed.update(fresh)
            frontier = [cause for node in fresh for cause in causes.get(node, ())]
        self.initial = {state: x for state, x in self.initial.items() if state in needed}
        self.states = [state for state in self.initial if state.tier == Tier.STATE]
        self.held = [state for state in self.initial if state.tier == Tier.SEGMENT]
        self.rates = {state: self.rates[state] for state in self.states}
        for jump in self.jumps:
            jump.assign = {state: x for state, x in jump.assign.items() if state in needed}
        self.jumps = [jump for jump in self.jumps if jump.assign]

    def _prepare(self, after: Node) -> None:
        just_after = {after: self.time + self.resolution}
        self.outputs = rewrite(substitute(self.outputs, just_after), self._forgive, Tier.STATE)
        switches = Switches(self.time, self.probe, self.resolution)
        for jump in self.jumps:
            (counter,) = switches.freeze([jump.counter])
            if counter.tier > Tier.SEGMENT:
                raise UnsupportedError(
                    "An event is triggered by a state, or by a condition that is not linear in "
                    "time. Only events triggered by time are supported."
                )
            values = substitute(jump.assign.values(), {jump.counter: counter} | just_after)
            jump.counter, jump.assign = counter, dict(zip(jump.assign, values, strict=True))
        rates = hoist(switches.freeze(substitute(self.rates.values(), {after: self.time})))
        self.rates = dict(zip(self.states, rewrite(rates, self._forgive, Tier.STATE), strict=True))
        parts = dict(zip(self.states, separate(list(self.rates.values())), strict=True))
        #: A rate is its `linear` part plus its `shares` of the nonlinear `terms`.
        self.linear = {state: linear for state, (linear, _) in parts.items()}
        self.terms, shares = factor_out([rest for _, rest in parts.values()])
        self.shares = dict(zip(self.states, shares, strict=True))
        read = leaves_of(self.terms)
        #: The states that enter some rate other than linearly. They come first.
        self.curved = [state for state in self.states if state in read]
        self.states.sort(key=lambda state: state not in read)
        self.rates = {state: self.rates[state] for state in self.states}
        self.next_stop = switches.next_stop()
        # Where no stop announces a pulse, only short steps can find it.
        forced = any(map(self._may_pulse, walk(self.rates.values())))
        steps = 5000 if switches.unlocated else 100 if forced else 0
        self.longest_step = (self.end - self.start) / steps if steps else math.inf
        if self.valid.equals(0):
            raise InputError(
                f"A dose has a time before {self.start:g}, a negative duration, or an interval "
                "`every` that is not positive."
            )

    def _may_pulse(self, node: Node) -> bool:
        """Polynomials and plain exponentials of time cannot hide a pulse between two steps."""
        if node.tier != Tier.TIME or node.op in ("leaf", "add", "sub", "neg", "mul", "select"):
            return False
        slope = gradients(node.args[:1], [self.time])[0].get(self.time)
        return node.op != "exp" or slope is None or slope.tier > Tier.SEGMENT

    def _forgive(self, node: Node) -> Node:
        """Take solver noise below 0 for 0, in powers.

        It would turn a root into NaN, and in A² / (K² + A²) it would grow as if it were drug.
        """
        is_square = node.op == "mul" and node.args[0] is node.args[1] and node.args[0].op == "leaf"
        if not (is_square or node.op in ("sqrt", "pow")) or node.args[0].tier != Tier.STATE:
            return node
        base = node.args[0]
        slopes = gradients([base], leaves_of([base]) & self.rates.keys())[0]
        parts = [abs(slope) * self.tolerance(state) for state, slope in slopes.items()]
        noise = _UNDERSHOOT * reduce(Node.__add__, parts, self.graph.number(0))
        clamped = (base < 0).select((base + noise >= 0).select(0, base), base)
        if is_square:
            return clamped * clamped
        return self.graph.apply(node.op, clamped, *node.args[1:])
