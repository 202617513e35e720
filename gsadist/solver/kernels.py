"""A system's kernels: start a run, jump, begin a segment, take a step, observe.

A step moves all lanes. The others happen to one run at a time, and take its lane's address.
"""

from gsadist.models.graph import Node, Tier, substitute
from gsadist.solver import slots
from gsadist.solver.emit import Function, Module
from gsadist.solver.memory import Memory
from gsadist.solver.step import Step
from gsadist.solver.system import System


class Kernels:
    """The IR of a system. The kernel `rates` writes to the slots from `derivatives` on."""

    def __init__(self, system: System):
        self.system, self.memory = system, Memory(system)
        self.module, self.rates_module = Module(), Module()
        self.derivatives = self.memory.allocate(len(system.states))
        self._answer = self.memory.allocate(1)

        # The fastest come first, since they leave work to the slower.
        step = Step(system, self.memory, self.module)
        rates = enumerate(system.rates.values(), self.derivatives)
        self.memory.assign(self.rates_module.function("rates", lanes=1), rates, Tier.STATE)
        self._observe(step)
        self._jump()
        self._segment()
        self._start()

    def _start(self) -> None:
        """Returns whether the doses make sense."""
        system, memory, number = self.system, self.memory, self.system.graph.number
        function = self.module.function("start", lanes=1)
        targets = [(memory.places[state], value) for state, value in system.initial.items()]
        targets += [(memory.places[j.seen], number(0 if j.at_start else 1)) for j in system.jumps]
        targets += [(self._answer, system.valid), *memory.kept[Tier.SAMPLE]]
        memory.assign(function, targets, Tier.SAMPLE)
        function.answer(self._answer)

    def _segment(self) -> None:
        targets = [(slots.STOP, self.system.next_stop), *self.memory.kept[Tier.SEGMENT]]
        self.memory.assign(self._at_stop("segment"), targets, Tier.SEGMENT)

    def _at_stop(self, name: str) -> Function:
        system, places = self.system, self.memory.places
        function = self.module.function(name, lanes=1)
        function.assign([(places[system.probe], system.time + system.resolution)], places)
        return function

    def _jump(self) -> None:
        """Returns whether anything fired, which may set off more."""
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
        memory.assign(function, [*targets, (self._answer, fired)], Tier.SEGMENT, together=True)
        function.answer(self._answer)

    def _observe(self, step: Step) -> None:
        """Write the outputs at `%count` times from `%in` to the rows of `%out`, `%stride` apart."""
        memory, apply = self.memory, self.system.graph.apply
        function = self.module.function("observe", "%in", "%out", "%count", "%stride", lanes=1)
        with function.loop("%count") as i:
            time = memory.at((function.element("%in", i), 0), Tier.TIME)
            moved = step.states_at(time)
            moved[self.system.time] = apply(
                "min", apply("max", time, memory.at(slots.EARLIEST)), memory.at(slots.LATEST)
            )
            # Substitution works from the leaves up, so it never enters what it has put in.
            targets, pointer = [], function.element("%out", i)
            for output in substitute(self.system.outputs, moved):
                targets.append(((pointer, 0), output))
                pointer = function.element(pointer, "%stride")
            memory.assign(function, targets, Tier.STATE)
