"""A compiled model: the batch function of a system of equations."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gsadist.models.batch import Batch, Request, Status
from gsadist.models.doses import Dose
from gsadist.models.ode import OdeModel
from gsadist.solver import driver, slots
from gsadist.solver.emit import LANES
from gsadist.solver.fallback import Fallback
from gsadist.solver.jit import MachineCode
from gsadist.solver.kernels import Kernels
from gsadist.solver.system import System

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
        self._kernels = Kernels(system)
        self._peaks = driver.Driver(self._kernels).peaks
        self._code = MachineCode(self._kernels.module)
        # An algebraic model is observed once, at its start.
        times = request.times if request.times or request.windows else (model.start,)
        self._times = np.array([*times, np.inf, np.inf])

    @cached_property
    def _rates(self) -> MachineCode:
        return MachineCode(self._kernels.rates_module)

    def workspace(self, rtol: float, atol: float | np.ndarray) -> np.ndarray:
        memory = self._kernels.memory
        work = _aligned(memory.size)
        work[slots.RTOL] = rtol
        for slot, value in memory.fixed.items():
            work[slot] = value
        work[memory.tolerances :][: len(self.states)] = np.reshape(atol, (-1, 1))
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
        """Solve (row, parameter) values. `atol` is one number or one for each of `states`.

        Unless `fast`, every run counts as stuck, and so goes to the fallback.
        """
        rows, work = np.ascontiguousarray(rows, float), self.workspace(rtol, atol)
        if rows.shape[1:] != (len(self.request.varied),):
            raise ValueError(f"Rows of {len(self.request.varied)} values have shape {rows.shape}.")
        values = np.empty((len(rows), len(self.request.compounds), self.request.columns))
        status, tally = np.full(len(rows), float(Status.STEP_LIMIT)), np.zeros(len(driver.TALLY))
        tally[driver.ROWS], tally[driver.WANTS_PEAKS] = len(rows), peaks
        if fast:
            self._code.call("integrate", work, tally, self._times, rows, values, status)
        batch = Batch(values, status.astype(np.uint8))
        if fallback and self.states and batch.failed.any():
            for i in np.flatnonzero(np.isin(batch.status, _RETRIED)):
                slow = Fallback(self._kernels, self._code, self._rates, work, self._times)
                batch.status[i] = slow.solve(rows[i], values[i])
                if batch.status[i] == Status.NOT_FINITE:
                    values[i] = np.nan
        largest = work[self._peaks :][: len(self.states) if peaks else 0].max(axis=1)
        return Solution(batch.settle(), int(tally[driver.STEPS]), largest)


def _aligned(size: int) -> np.ndarray:
    """Zeros of shape (size, LANES) that start on a cache line."""
    raw = np.zeros((size + 1) * LANES)
    skip = -raw.ctypes.data % 64 // 8
    return raw[skip : skip + size * LANES].reshape(size, LANES)
