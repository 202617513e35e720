"""A compiled model: the batch function of a system of equations."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gsadist.models.batch import FAILED, Batch, Request, Status
from gsadist.models.doses import Dose
from gsadist.models.ode import OdeModel
from gsadist.solver import driver, slots
from gsadist.solver.emit import LANES
from gsadist.solver.fallback import Fallback
from gsadist.solver.jit import MachineCode
from gsadist.solver.kernels import Kernels
from gsadist.solver.system import System, Track

_RETRIED = (Status.STEP_LIMIT, Status.STEP_TOO_SMALL)


class Solution(NamedTuple):
    batch: Batch
    steps: int
    #: Each state's largest magnitude, if asked for.
    peaks: np.ndarray


class CompiledModel:
    """Safe to call from several threads at once; solving releases the GIL."""

    def __init__(self, model: OdeModel, doses: Sequence[Dose], request: Request):
        self.request = request
        self.system = system = System(model, doses, request)
        self.states: list[str] = [state.value for state in system.states]
        self._kernels = kernels = Kernels(system)
        self._code = MachineCode(kernels.module)

        order = list(system.tracks)
        tracks = np.zeros(len(order), driver.TRACK)
        self._picks = np.zeros((2, len(request.compounds), len(request.windows)), int)
        for c in range(len(request.compounds)):
            for m, (statistic, *window) in enumerate(request.windows):
                track = Track(c, *window)
                i = order.index(track)
                is_sampled = tracks[i]["is_sampled"] or statistic != "auc"
                tracks[i] = c, *window, kernels.memory.slot(system.tracks[track]), is_sampled
                self._picks[:, c, m] = i, driver.STATISTICS.index(statistic)
        # An algebraic model is observed once, at its start.
        times = request.times if request.times or request.windows else (model.start,)
        self._job = driver.Job(
            kernels=np.array([self._code.addresses[name] for name in slots.KERNELS], np.uint64),
            inputs=kernels.memory.inputs,
            states=kernels.memory.states,
            times=np.array(times, float),
            start=float(system.start),
            end=float(system.end),
            resolution=system.resolution,
            longest_step=system.longest_step,
            tracks=tracks,
        )

    @cached_property
    def _rates(self) -> MachineCode:
        return MachineCode(self._kernels.rates_module)

    def workspace(self, rtol: float, atol: float | np.ndarray) -> np.ndarray:
        work = _aligned(self._kernels.memory.size)
        work[slots.RTOL], work[slots.EARLIEST], work[slots.LATEST] = rtol, -np.inf, np.inf
        work[self._kernels.memory.tolerances :][: len(self.states)] = np.asarray(atol).reshape(
            -1, 1
        )
        return work

    def solve(
        self,
        rows: np.ndarray,
        rtol: float,
        atol: float | np.ndarray,
        *,
        fallback: bool = True,
        fast: bool = True,
        peaks: bool = False,
    ) -> Solution:
        """Solve (row, parameter) values. `atol` is one number or one for each of `states`."""
        job, count = self._job, len(rows)
        rows = np.require(rows, float, ["C", "W"])
        atol = np.full(len(self.states), atol)
        work = self.workspace(rtol, atol)
        values = np.empty((count, len(self.request.compounds), len(job.times)))
        statistics = _blank_statistics(count, len(job.tracks))
        status = np.full(count, Status.PENDING if fast else Status.STEP_LIMIT, np.uint8)
        largest = np.zeros(len(self.states) if peaks else 0)
        steps = 0
        if fast:
            steps = driver.integrate(job, work, rows, values, statistics.ravel(), status, largest)
        if fallback and self.states and status.max(initial=0) >= FAILED:
            self._retry(work, atol, rows, values, statistics, status)
        if self.request.windows:
            values = np.concatenate([values, statistics[:, *self._picks]], axis=2)
        return Solution(Batch(values, status).settle(), steps, largest)

    def _retry(
        self,
        work: np.ndarray,
        atol: np.ndarray,
        rows: np.ndarray,
        values: np.ndarray,
        statistics: np.ndarray,
        status: np.ndarray,
    ) -> None:
        """Solve with SciPy, in place, the runs that the steps could not finish."""
        addresses = self._code.addresses | self._rates.addresses
        slow = Fallback(self._job, work, addresses, self._kernels.derivatives, atol)
        for i in np.flatnonzero(np.isin(status, _RETRIED)):
            statistics[i] = _blank_statistics(1, len(self._job.tracks))
            status[i] = slow.solve(rows[i], values[i], statistics[i])
            if status[i] == Status.NOT_FINITE:
                values[i] = statistics[i] = np.nan


def _blank_statistics(rows: int, tracks: int) -> np.ndarray:
    statistics = np.zeros((rows, tracks, len(driver.STATISTICS)))
    statistics[..., driver.CMAX], statistics[..., driver.CMIN] = -np.inf, np.inf
    return statistics


def _aligned(size: int) -> np.ndarray:
    """Zeros of shape (size, LANES) that start on a cache line."""
    raw = np.zeros((size + 1) * LANES)
    skip = -raw.ctypes.data % 64 // 8
    return raw[skip : skip + size * LANES].reshape(size, LANES)
