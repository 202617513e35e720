"""Generates `integrate`, which solves a batch and refills each lane as soon as its run ends.

A lane has its own time, step and next stop, so no result depends on its neighbours.
"""

from gsadist.models.batch import Status
from gsadist.models.graph import Node
from gsadist.solver import slots
from gsadist.solver.emit import LANES
from gsadist.solver.kernels import Kernels
from gsadist.solver.quartic import FRACTIONS
from gsadist.solver.routine import Routine
from gsadist.solver.system import RESOLUTION

#: The arrays that `integrate` takes after the work array, all of doubles. `%times` ends in two
#: infinities, and `%values` is (row, compound, column).
_ARRAYS = ("%tally", "%times", "%rows", "%values", "%status")
#: The entries of `%tally`. The caller sets the first two.
ROWS, WANTS_PEAKS, TAKEN, RUNNING, STEPS = TALLY = range(5)


def _is_due(time: Node, now: Node) -> Node:
    """Whether `time` has come, give or take rounding."""
    return time <= now + RESOLUTION * abs(now)


class Driver:
    """If asked, `integrate` keeps each state's largest magnitude in the slots from `peaks` on."""

    def __init__(self, kernels: Kernels):
        self.kernels, self.system, self.memory = kernels, kernels.system, kernels.memory
        #: A lane's row, and how many of its output times are done.
        self.row, self.done = self.memory.fresh(2)
        self.peaks = self.memory.allocate(len(self.system.states))
        self._serve()
        self._refill()
        self._attend()
        self._keep_peaks()
        self._integrate()

    def _routine(self, name: str) -> Routine:
        return Routine(self.memory, self.kernels.module.function(name, *_ARRAYS, lanes=1))

    def _integrate(self) -> None:
        code = self._routine("integrate")
        running, steps = code.entry("%tally", RUNNING), code.entry("%tally", STEPS)
        with code.function.each_lane((1 << LANES) - 1) as lane:
            code.call("refill", *_ARRAYS, work=lane)
        with code.as_long_as(running):
            waiting = code.call("step")
            code.set((steps, steps + running))
            if self.kernels.metrics.sampled:
                with code.function.loop(len(FRACTIONS)) as i:
                    code.call("sample", i)
                code.call("follow")
            with code.when(code.entry("%tally", WANTS_PEAKS)):
                code.call("keep_peaks")
            with code.function.each_lane(waiting) as lane:
                code.call("attend", *_ARRAYS, work=lane)

    def _attend(self) -> None:
        """To a lane that has reached a stop or an output time, or is stuck."""
        code, at = self._routine("attend"), self.memory.at
        status = (at(slots.H) > 0).select(Status.PENDING, Status.STEP_TOO_SMALL)
        is_spent = at(slots.ATTEMPTS) > slots.MAX_ATTEMPTS
        code.set((at(slots.STATUS), is_spent.select(Status.STEP_LIMIT, status)))
        # These times lie inside the step, before any jump at its end.
        self._report(code, ~_is_due(at(slots.T), at(slots.NEXT)))
        code.call("serve", *_ARRAYS)
        with code.when(~at(slots.ACTIVE)):
            code.call("refill", *_ARRAYS)

    def _refill(self) -> None:
        """Several runs may begin and end here, if they need no step."""
        code, at = self._routine("refill"), self.memory.at
        rows, taken, running = (code.entry("%tally", i) for i in (ROWS, TAKEN, RUNNING))
        with code.as_long_as(~at(slots.ACTIVE) & (taken < rows)):
            code.set((self.row, taken), (taken, taken + 1), (running, running + 1))
            code.set((at(slots.ACTIVE), 1), (self.done, 0))
            code.set((at(slots.NEXT), code.entry("%times", 0)))
            code.call("start", code.address("%rows", self.row * len(self.system.inputs)))
            code.call("serve", *_ARRAYS)

    def _serve(self) -> None:
        """Pass a stop, report what is due now, and end the run if nothing is left of it."""
        code, at, system = self._routine("serve"), self.memory.at, self.system
        t, status, running = at(slots.T), at(slots.STATUS), code.entry("%tally", RUNNING)
        with code.when(self.kernels.step.is_at_stop):
            code.call("arrive")
        self._report(code, _is_due(at(slots.NEXT), t))
        code.set((at(slots.BEYOND), code.entry("%times", self.done + 1)))
        is_unfinished = at(slots.NEXT).finite() | (t + system.resolution < system.end)
        with code.when(status | ~is_unfinished):
            code.call("conclude", self._place(code, 0))
            code.set((code.entry("%status", self.row), status.select(status, Status.OK)))
            code.set((at(slots.ACTIVE), 0), (running, running - 1))

    def _report(self, code: Routine, is_next_due: Node) -> None:
        """Move `NEXT` on for as long as the test holds of it, and observe the times passed."""
        at = self.memory.at
        with code.when(is_next_due):
            first = code.variable(self.done)
            code.set((at(slots.ATTEMPTS), 0))
            with code.as_long_as(is_next_due):
                code.set((self.done, self.done + 1))
                code.set((at(slots.NEXT), code.entry("%times", self.done)))
            times, count = code.address("%times", first), code.integer(self.done - first)
            code.call("observe", times, self._place(code, first), count)

    def _place(self, code: Routine, column: Node | int) -> str:
        """The address of that column of the lane's first compound."""
        size = len(self.system.outputs) * self.system.request.columns
        return code.address("%values", self.row * size + column)

    def _keep_peaks(self) -> None:
        function, memory = self.kernels.module.function("keep_peaks"), self.memory
        has_moved = self.kernels.step.has_moved
        if self.system.states:
            with memory.rows(function, self.system.states, [memory.at(self.peaks)]) as (y, peak):
                memory.set(function, [(peak, (has_moved & (abs(y) > peak)).select(abs(y), peak))])
