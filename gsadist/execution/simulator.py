"""A study's batch function: every scenario of any kind of model, behind one call."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gsadist.errors import InputError
from gsadist.models import isolation
from gsadist.models.batch import Batch, Status
from gsadist.models.function import FunctionModel, OutsideModel
from gsadist.models.ode import OdeModel
from gsadist.study import Study
from gsadist.study.study import Solver

#: Those of `simulate`. The absolute one is a share of each state's nominal peak.
DEFAULT_RTOL, DEFAULT_ATOL = 1e-5, 1e-13
_KEPT = 32


class Tolerances(NamedTuple):
    """A state's absolute tolerance is `atol` times its entry in `scales`, or `atol` itself."""

    rtol: float
    atol: float
    scales: dict[str, float]

    def tightened(self, steps: int) -> "Tolerances":
        return self._replace(
            rtol=max(self.rtol * 0.1**steps, min(self.rtol, 1e-12)), atol=self.atol * 0.01**steps
        )


class Simulator:
    """Rows hold the values of `varied`. Results are (row, scenario, compound, column)."""

    study: Study
    varied: tuple[str, ...]
    #: Whether results depend on tolerances.
    integrates = False

    def __call__(self, rows: np.ndarray, tolerances: Tolerances, *, fallback: bool = True) -> Batch:
        """With `fallback`, runs that the fast solver cannot finish go to SciPy."""
        count = len(self.study.variants)
        batches = [self._variant(i, rows, tolerances, fallback) for i in range(count)]
        if count == 1:
            batch = Batch(batches[0].values[:, None], batches[0].status, batches[0].messages)
        else:
            batch = Batch(
                np.stack([batch.values for batch in batches], axis=1),
                np.max([batch.status for batch in batches], axis=0),
                {status: text for batch in batches for status, text in batch.messages.items()},
            )
        if (spoilt := batch.status == Status.NOT_FINITE.value).any():
            finite = np.isfinite(batch.values[spoilt.argmax()])
            first = self.study.layout.describe(int(finite.argmin()))
            batch.messages[int(Status.NOT_FINITE)] = (
                f"first in {first}"
                if finite.any()
                else "in every output; is something divided by 0?"
            )
        return batch

    def _variant(self, i: int, rows: np.ndarray, tolerances: Tolerances, fallback: bool) -> Batch:
        raise NotImplementedError

    def tolerances(
        self, solver: Solver, rtol: float = DEFAULT_RTOL, share: float = DEFAULT_ATOL
    ) -> Tolerances:
        """Those that `solver` gives, else `rtol` and a `share` of each state's peak."""
        if solver.atol is not None:
            return Tolerances(solver.rtol or rtol, solver.atol, {})
        return Tolerances(solver.rtol or rtol, share, self.scales)

    @property
    def scales(self) -> dict[str, float]:
        return {}

    @property
    def used(self) -> list[bool]:
        """Whether each varied parameter can affect an output, as far as can be told."""
        return [True] * len(self.varied)

    @property
    def nominal(self) -> np.ndarray:
        return np.array([[self.study.nominal[name] for name in self.varied]])


class _Equations(Simulator):
    def __init__(self, study: Study, varied: tuple[str, ...]):
        from gsadist.solver.compiled import CompiledModel

        self.study, self.varied = study, varied
        fixed = {name: repr(x) for name, x in study.defaults.items() if name not in varied}
        self.compiled = []
        for model, doses in study.variants:
            assert isinstance(model, OdeModel)
            complete = model.replace(parameters=model.parameters | fixed) if fixed else model
            self.compiled.append(CompiledModel(complete, doses, study.request(varied)))
        self.integrates = any(model.states for model in self.compiled)

    def _variant(self, i: int, rows: np.ndarray, tolerances: Tolerances, fallback: bool) -> Batch:
        model = self.compiled[i]
        scales = np.array([tolerances.scales.get(state, 1.0) for state in model.states])
        return model.solve(rows, tolerances.rtol, tolerances.atol * scales, fallback=fallback).batch

    @cached_property
    def used(self) -> list[bool]:
        return np.any([model.system.used_inputs() for model in self.compiled], axis=0).tolist()

    @cached_property
    def scales(self) -> dict[str, float]:
        """Each state's peak at nominal values, which frees the defaults from the model's units."""
        priors, nominal = self.study.parameters, self.study.nominal
        medians = [priors[n].quantile(0.5) if n in priors else nominal[n] for n in self.varied]
        rows = np.array([self.nominal[0], medians])
        peaks: dict[str, float] = {}
        noisy: set[str] = set()
        for model in self.compiled:
            # A peak that shrinks with the tolerance is noise, as in a state that balances masses.
            atol, found = np.full(len(model.states), 1e-12), []
            for _ in range(3):
                solution = model.solve(rows, 1e-4, atol, fallback=False, peaks=True)
                if not solution.steps or (solution.batch.status == Status.STEP_LIMIT).all():
                    break
                found.append(solution.peaks)
                atol = np.minimum(atol, np.where(solution.peaks > 0, 1e-3 * solution.peaks, atol))
            for state, before, peak in (
                zip(model.states, *found[-2:], strict=False) if found[1:] else ()
            ):
                if 0.5 * peak <= before <= 2 * peak < np.inf:
                    peaks[state] = max(peaks.get(state, 0.0), peak)
                else:
                    noisy.add(state)
        largest = max(peaks.values(), default=0.0) or 1.0
        scales = {state: peak or largest for state, peak in peaks.items()}
        scales |= {state: max(largest, 1.0) for state in sorted(noisy) if not peaks.get(state)}
        # A model with guards such as max(A, 1e-15) chatters if it is resolved below them.
        for least in (0, 1e-6, 1e-3, 1):
            scales = {state: float(f"{max(scale, least):.1e}") for state, scale in scales.items()}
            trial = self(rows[:1], Tolerances(DEFAULT_RTOL, DEFAULT_ATOL, scales), fallback=False)
            if trial.status[0] != Status.STEP_LIMIT:
                break
        return scales


class _Function(Simulator):
    def __init__(self, study: Study, varied: tuple[str, ...], isolated: bool):
        self.study, self.varied, self.isolated = study, varied, isolated
        # The function always gets every uncertain parameter, in the study's order.
        self.names = list(dict.fromkeys([*study.parameters, *study.defaults, *varied]))
        self.callers = []
        for model, _ in study.variants:
            assert isinstance(model, FunctionModel)
            self.callers.append(
                model.caller(self.names, study.layout.compounds, study.layout.times)
            )

    @cached_property
    def payloads(self) -> list[bytes]:
        return [isolation.pack(caller) for caller in self.callers]

    def _variant(self, i: int, rows: np.ndarray, tolerances: Tolerances, fallback: bool) -> Batch:
        if list(self.varied) != self.names:
            full = np.tile([self.study.nominal[name] for name in self.names], (len(rows), 1))
            full[:, [self.names.index(name) for name in self.varied]] = rows
            rows = full
        caller, model = self.callers[i], self.study.model
        assert isinstance(model, FunctionModel)
        if not self.isolated:
            return caller(rows)
        return isolation.call(self.payloads[i], rows, caller.shape, model.timeout, model.vectorized)


_compiled: OrderedDict[Any, Simulator] = OrderedDict()
_compiling = threading.Lock()


def simulator(study: Study, varied: Sequence[str], *, isolated: bool = True) -> Simulator:
    """Equations compile once per process. Functions run in other processes if `isolated`."""
    if isinstance(study.model, OutsideModel):
        raise InputError(
            f"gsadist cannot run {study.model.name!r} itself. Write its runs with `design`, and "
            "read their results with `ingest`."
        )
    if isinstance(study.model, FunctionModel):
        return _Function(study, tuple(varied), isolated)
    key = (study.simulation_digest, tuple(varied))
    with _compiling:
        if key not in _compiled:
            _compiled[key] = _Equations(study, tuple(varied))
        _compiled.move_to_end(key)
        if len(_compiled) > _KEPT:
            _compiled.popitem(last=False)
        return _compiled[key]
