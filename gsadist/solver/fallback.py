"""Solves one run with SciPy's LSODA, which pivots, on the same equations as the fast solver."""

from typing import Any

import numpy as np

from gsadist.errors import quiet
from gsadist.models.batch import Status
from gsadist.solver import slots
from gsadist.solver.jit import MachineCode
from gsadist.solver.kernels import Kernels
from gsadist.solver.quartic import FRACTIONS
from gsadist.solver.system import RESOLUTION

_MAX_STEPS = 20_000


class Fallback:
    """Uses lane 0 of a prepared work array. `times` ends in infinity."""

    def __init__(
        self,
        kernels: Kernels,
        code: MachineCode,
        rates: MachineCode,
        work: np.ndarray,
        times: np.ndarray,
    ):
        self.system, self.sampled = kernels.system, kernels.metrics.sampled
        self.code, self.rates, self.lane, self.times = code, rates, work[:, 0], times
        self.y, self.dy, self.atol = (
            self.lane[first : first + len(self.system.states)]
            for first in (kernels.memory.states, kernels.derivatives, kernels.memory.tolerances)
        )

    def solve(self, row: np.ndarray, values: np.ndarray) -> Status:
        """Fill `values` (compound, column)."""
        # This also admits one thread at a time, which older LSODA needs for its globals.
        with quiet():
            return self._solve(row, values)

    def _rates(self, t: float, y: np.ndarray) -> np.ndarray:
        self.lane[slots.T], self.y[:] = t, y
        self.rates.call("rates", self.lane)
        return self.dy.copy()

    def _observe(self, t: float, y: np.ndarray, columns: np.ndarray) -> None:
        """Into the first of these columns of a run's values."""
        self.lane[slots.T], self.y[:] = t, y
        self.code.call("observe", self.lane, np.array(t, float), columns, 1)

    def _solve(self, row: np.ndarray, values: np.ndarray) -> Status:
        from scipy.integrate import LSODA

        system, lane, times, tiny = self.system, self.lane, self.times, self.system.resolution
        self.code.call("start", lane, row)
        t, due = system.start, 0
        while True:
            lane[slots.T] = t
            self.code.call("arrive", lane)
            if lane[slots.STATUS]:
                return Status(int(lane[slots.STATUS]))
            y = self.y.copy()
            while times[due] <= t + (tiny if t + tiny >= system.end else RESOLUTION * abs(t)):
                self._observe(times[due], y, values[:, due:])
                due += 1
            if t + tiny >= system.end:
                self.code.call("conclude", lane, values)
                return Status.OK_BY_FALLBACK
            if not (np.isfinite(y).all() and np.isfinite(self._rates(t, y)).all()):
                return Status.NOT_FINITE
            stop = min(lane[slots.STOP], system.end)
            rtol = max(lane[slots.RTOL] / 100, 1e-13)
            solver = LSODA(self._rates, t, y, stop, rtol=rtol, atol=self.atol / 100,
                           max_step=system.longest_step)  # fmt: skip
            steps = 0
            while solver.status == "running":
                solver.step()
                steps += 1
                if not np.isfinite(solver.y).all():
                    return Status.NOT_FINITE
                if solver.status == "failed" or solver.t == solver.t_old:
                    return Status.STEP_TOO_SMALL
                if steps > _MAX_STEPS:
                    return Status.STEP_LIMIT
                while times[due] < solver.t - RESOLUTION * abs(solver.t):
                    self._observe(times[due], solver.dense_output()(times[due]), values[:, due:])
                    due, steps = due + 1, 0
                if self.sampled:
                    self._follow(solver)
            t, self.y[:] = stop, solver.y

    def _follow(self, solver: Any) -> None:
        """As if this lane, the only active one, had taken LSODA's last step."""
        start, h = solver.t_old, solver.t - solver.t_old
        state, lane = solver.dense_output(), self.lane
        lane[[slots.T_BEFORE, slots.H_TAKEN, slots.ACTIVE, slots.ACCEPTED]] = start, h, 1, 1
        for i, fraction in enumerate(FRACTIONS):
            # Only a sample before `T` is interpolated; any other takes the states as they are.
            lane[slots.T] = solver.t if fraction == 1 else -np.inf
            self.y[:] = state(start + fraction * h)
            self.code.call("sample", lane, i)
        self.code.call("follow", lane)
