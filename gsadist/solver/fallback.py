"""Solves one run with SciPy's LSODA, which pivots, on the same equations as the fast solver."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from gsadist.errors import quiet
from gsadist.models.batch import Status
from gsadist.solver import slots
from gsadist.solver.driver import AUC, FRACTIONS, MAX_CASCADE, Job, follow
from gsadist.solver.system import RESOLUTION

_MAX_STEPS = 20_000


class Fallback:
    """Uses lane 0 of a prepared work array. `derivatives` is the slot that `rates` writes."""

    def __init__(
        self,
        job: Job,
        work: np.ndarray,
        addresses: Mapping[str, int],
        derivatives: int,
        atol: np.ndarray,
    ):
        self.job, self.work, self.lane, self.atol = job, work, work[:, 0], atol
        self.addresses = addresses
        self.y = self.lane[job.states : job.states + len(atol)]
        self.dy = self.lane[derivatives : derivatives + len(atol)]

    def solve(self, row: np.ndarray, values: np.ndarray, statistics: np.ndarray) -> Status:
        """Fill `values` (compound, time) and `statistics` (track, statistic)."""
        # This also admits one thread at a time, which older LSODA needs for its globals.
        with quiet():
            return self._solve(row, values, statistics)

    def _run(self, kernel: str, *arguments: int) -> int:
        kind = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * (1 + len(arguments)))
        return kind(self.addresses[kernel])(self.work.ctypes.data, *arguments)

    def _rates(self, t: float, y: np.ndarray) -> np.ndarray:
        self.lane[slots.T], self.y[:] = t, y
        self._run("rates")
        return self.dy.copy()

    def _observe(self, t: float, y: np.ndarray, count: int) -> np.ndarray:
        self.lane[slots.T], self.y[:], when, out = t, y, np.array(t, float), np.empty(count)
        self._run("observe", when.ctypes.data, out.ctypes.data, 1, 1)
        return out

    def _solve(self, row: np.ndarray, values: np.ndarray, statistics: np.ndarray) -> Status:
        from scipy.integrate import LSODA

        job, lane, tiny, count = self.job, self.lane, self.job.resolution, len(values)
        lane[job.inputs : job.inputs + len(row)] = row
        self._run("start")
        t, due, times = job.start, 0, [*job.times, np.inf]
        while True:
            lane[slots.T] = t
            if all(self._run("jump") for _ in range(MAX_CASCADE)):
                return Status.STEP_LIMIT
            self._run("segment")
            y = self.y.copy()
            while times[due] <= t + (tiny if t + tiny >= job.end else RESOLUTION * abs(t)):
                values[:, due], due = self._observe(times[due], y, count), due + 1
            if t + tiny >= job.end:
                statistics[:, AUC] = lane[job.tracks["area"]]
                return Status.OK_BY_FALLBACK
            if not (np.isfinite(y).all() and np.isfinite(self._rates(t, y)).all()):
                return Status.NOT_FINITE
            stop = min(lane[slots.STOP], job.end)
            rtol = max(lane[slots.RTOL] / 100, 1e-13)
            solver = LSODA(self._rates, t, y, stop, rtol=rtol, atol=self.atol / 100,
                           max_step=job.longest_step)  # fmt: skip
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
                    state = solver.dense_output()(times[due])
                    values[:, due], due, steps = self._observe(times[due], state, count), due + 1, 0
                if job.tracks["is_sampled"].any():
                    self._follow(solver, count, statistics)
            t, self.y[:] = stop, solver.y

    def _follow(self, solver: Any, count: int, statistics: np.ndarray) -> None:
        start, end, state = solver.t_old, solver.t, solver.dense_output()
        h, margin = end - start, 2 * self.job.resolution
        step = start, h, solver.status == "finished", self.lane[slots.RTOL]
        instants = start + FRACTIONS * h
        inside = np.clip(instants, start + margin, end - margin)
        samples = np.array(
            [self._observe(when, state(t), count) for when, t in zip(inside, instants, strict=True)]
        )
        for kept, (compound, first, last, threshold, _, _) in zip(
            statistics, self.job.tracks, strict=True
        ):
            if first <= start + h / 2 < last:
                follow(tuple(samples[:, compound]), *step, threshold, kept, 0)
