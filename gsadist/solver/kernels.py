"""A system's kernels: start a run, arrive at a stop, take a step, observe, keep metrics.

A step moves all lanes. Most others happen to one run at a time, and take its lane's address.
"""

from gsadist.models.batch import Status
from gsadist.models.graph import Node, Tier, substitute
from gsadist.solver import slots
from gsadist.solver.emit import Function, Module
from gsadist.solver.memory import Memory
from gsadist.solver.metrics import Metrics
from gsadist.solver.routine import Routine
from gsadist.solver.step import Step
from gsadist.solver.system import System

#: Events that may set each other off at one instant.
_MAX_CASCADE = 100
#: A run's first step, as a share of its span.
_FIRST_SHARE = 1e-5


class Kernels:
    """The IR of a system. The kernel `rates` writes to the slots from `derivatives` on."""

    def __init__(self, system: System):
        self.system, self.memory = system, Memory(system)
        self.module, self.rates_module = Module(), Module()
        self.derivatives = self.memory.allocate(len(system.states))
        self.metrics = Metrics(system, self.memory, self.module)
        (self._fired,) = self.memory.fresh(1)

        # The fastest come first, since they leave work to the slower.
        self.step = step = Step(system, self.memory, self.module, bool(self.metrics.sampled))
        rates = enumerate(system.rates.values(), self.derivatives)
        self.memory.assign(self.rates_module.function("rates", lanes=1), rates, Tier.STATE)
        self._observe(step)
        self.metrics.emit(step)
        self._jump()
        self._segment()
        self._arrive()
        self._start()

    def _start(self) -> None:
        """A run with the parameter values at `%in`. Its start is its first stop."""
        system, memory, number = self.system, self.memory, self.system.graph.number
        code = Routine(memory, self.module.function("start", "%in", lanes=1))
        if system.inputs:
            with code.function.loop(len(system.inputs)) as i:
                given = memory.at((code.function.element("%in", i), 0))
                code.set((memory.pick(code.function, system.inputs, i), given))
        first_step = number(_FIRST_SHARE * (system.end - system.start))
        targets = [(memory.places[state], value) for state, value in system.initial.items()]
        targets += [(memory.places[j.seen], number(0 if j.at_start else 1)) for j in system.jumps]
        targets += [(slot, number(system.start)) for slot in (slots.T, slots.STOP)]
        targets += [(slot, first_step) for slot in (slots.H, slots.FIRST_STEP)]
        targets += [(slots.STATUS, system.valid.select(Status.PENDING, Status.INVALID_DOSE))]
        memory.assign(code.function, targets + memory.kept[Tier.SAMPLE], Tier.SAMPLE)
        self.metrics.clear(code.function)

    def _arrive(self) -> None:
        """At a stop: jump until nothing more fires, and begin the next segment."""
        code, at = Routine(self.memory, self.module.function("arrive", lanes=1)), self.memory.at
        jumps, status, h = code.variable(0), at(slots.STATUS), at(slots.H)
        code.set((self._fired, 1))
        with code.as_long_as(self._fired & (jumps < _MAX_CASCADE)):
            code.call("jump")
            code.set((jumps, jumps + 1))
        code.call("segment")
        code.set(
            (status, (self._fired & ~status).select(Status.STEP_LIMIT, status)),
            (h, self.system.graph.apply("min", h, 2 * at(slots.FIRST_STEP))),
            (at(slots.FIRST_STEP), 0),
            (at(slots.ACCEPTED), 1),
            (at(slots.ATTEMPTS), 0),
        )

    def _segment(self) -> None:
        targets = [(slots.STOP, self.system.next_stop), *self.memory.kept[Tier.SEGMENT]]
        self.memory.assign(self._at_stop("segment"), targets, Tier.SEGMENT)

    def _at_stop(self, name: str) -> Function:
        system, places = self.system, self.memory.places
        function = self.module.function(name, lanes=1)
        function.assign([(places[system.probe], system.time + system.resolution)], places)
        return function

    def _jump(self) -> None:
        """Notes whether anything fired, which may set off more."""
        function, memory = self._at_stop("jump"), self.memory
        current: dict[Node, Node] = {}
        fired, targets = self.system.graph.number(0), []
        for jump in self.system.jumps:
            fires = jump.counter > jump.seen
            values = substitute(jump.assign.values(), current if jump.in_turn else {})
            for state, value in zip(jump.assign, values, strict=True):
                current[state] = fires.select(value, current.get(state, state))
            fired |= fires
            targets.append((memory.places[jump.seen], jump.counter))
        targets += [(memory.places[state], value) for state, value in current.items()]
        targets.append((memory.places[self._fired], fired))
        memory.assign(function, targets, Tier.SEGMENT, together=True)

    def _observe(self, step: Step) -> None:
        """Write the outputs at `%count` times from `%in` to `%out`, which is (compound, column)."""
        function = self.module.function("observe", "%in", "%out", "%count", lanes=1)
        with function.loop("%count") as i:
            time = self.memory.at((function.element("%in", i), 0), Tier.TIME)
            column, stride = function.element("%out", i), self.system.request.columns
            targets = [
                ((function.element(column, compound * stride), 0), output)
                for compound, output in enumerate(step.within(self.system.outputs, time, time))
            ]
            self.memory.assign(function, targets, Tier.STATE)
