"""A study's batch function: every scenario of any kind of model, behind one call."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gsadist.errors import InputError
from gsadist.execution.tolerances import DEFAULT_ATOL, DEFAULT_RTOL, Tolerances, state_scales
from gsadist.models import isolation
from gsadist.models.batch import Batch, Status
from gsadist.models.function import FunctionModel, OutsideModel
from gsadist.models.ode import OdeModel
from gsadist.study import Study
from gsadist.study.study import Solver

_KEPT = 32


class Simulator:
    """Rows hold the values of `varied`. Results are (row, scenario, compound, column)."""

    study: Study
    varied: tuple[str, ...]
    #: Whether results depend on tolerances.
    integrates = False

    def __call__(
        self, rows: np.ndarray, tolerances: Tolerances | None = None, *, fallback: bool = True
    ) -> Batch:
        """Tolerances default to the study's. With `fallback`, runs that get stuck go to SciPy."""
        count = len(self.study.scenario_models)
        given = tolerances or self.tolerances(self.study.solver)
        batches = [self._scenario(i, rows, given, fallback) for i in range(count)]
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

    def _scenario(self, i: int, rows: np.ndarray, tolerances: Tolerances, fallback: bool) -> Batch:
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
        for model, doses in study.scenario_models:
            assert isinstance(model, OdeModel)
            complete = model.replace(parameters=model.parameters | fixed) if fixed else model
            self.compiled.append(CompiledModel(complete, doses, study.request(varied)))
        self.integrates = any(model.states for model in self.compiled)

    def _scenario(self, i: int, rows: np.ndarray, tolerances: Tolerances, fallback: bool) -> Batch:
        model = self.compiled[i]
        return model.solve(rows, *tolerances.of(model.states), fallback=fallback).batch

    @cached_property
    def used(self) -> list[bool]:
        return np.any([model.system.used_inputs() for model in self.compiled], axis=0).tolist()

    @cached_property
    def scales(self) -> dict[str, float]:
        priors, nominal = self.study.parameters, self.study.nominal
        medians = [priors[n].quantile(0.5) if n in priors else nominal[n] for n in self.varied]
        return state_scales(self.compiled, np.array([self.nominal[0], medians]))


class _Function(Simulator):
    def __init__(self, study: Study, varied: tuple[str, ...], isolated: bool):
        self.study, self.varied, self.isolated = study, varied, isolated
        # The function always gets every uncertain parameter, in the study's order.
        self.names = list(dict.fromkeys([*study.parameters, *study.defaults, *varied]))
        self.callers = []
        for model, _ in study.scenario_models:
            assert isinstance(model, FunctionModel)
            self.callers.append(
                model.caller(self.names, study.layout.compounds, study.layout.times)
            )

    @cached_property
    def payloads(self) -> list[bytes]:
        return [isolation.pack(caller) for caller in self.callers]

    def _scenario(self, i: int, rows: np.ndarray, tolerances: Tolerances, fallback: bool) -> Batch:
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
