"""What the model predicts for each observation, with all groups solved in one batch."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gsadist.calibration.observations import Observations
from gsadist.errors import InputError, listing
from gsadist.execution.simulator import Simulator, simulator
from gsadist.execution.tolerances import Tolerances
from gsadist.models.batch import Batch
from gsadist.models.ode import OdeModel
from gsadist.study import Study

_RTOL, _SHARE = 1e-4, 1e-10
#: A prediction of 0 has no logarithm, so it counts as this share of the smallest observation.
_LEAST = 1e-12


class Predictor:
    """Values are (row, group or 1, parameter), for the parameters in `names`."""

    def __init__(self, study: Study, data: Observations, names: Sequence[str]):
        self.names, self.groups, self.least = names, data.groups, _LEAST * min(data.value)
        model, layout = study.model, study.layout
        is_equations = isinstance(model, OdeModel)
        #: Whether the model can be asked for any times.
        self.is_continuous = is_equations or bool(getattr(model, "time_argument", None))
        # A function's results may be known only by their position, so its layout must stay.
        self.compounds = data.compounds if is_equations else list(layout.compounds)
        self.times = sorted(set(data.time)) if self.is_continuous else [*layout.times] or [0.0]
        if other := sorted(set(data.time) - set(self.times)):
            raise InputError(
                f"The function takes no argument `t`, so it has no values at {listing(other)}. "
                "Give it one, or observe only at the study's times."
            )
        places = (
            [self.groups.index(name) for name in data.group],
            [self.compounds.index(name) for name in data.compound],
            np.searchsorted(self.times, data.time),
        )
        shape = len(self.groups), len(self.compounds), len(self.times)
        self._picks = np.ravel_multi_index(places, shape)

        times = self.times if self.is_continuous else layout.times
        outputs = {"compounds": self.compounds, "times": times}
        self.study, self.settings = study.replace(scenarios={}, outputs=outputs), data.settings
        self.study.check_varied(data.settings)
        if data.doses is not None:
            assert isinstance(model, OdeModel)
            doses, slots, nominal = _dose_slots(data.doses, self.groups, model.start)
            model = model.replace(parameters=model.parameters | nominal)
            self.study = self.study.replace(model=model, doses=doses)
            self.settings = self.settings | slots

    @cached_property
    def _solver(self) -> tuple[Simulator, Tolerances, np.ndarray]:
        """One compiled model for all groups, and each group's own values for it."""
        model = simulator(self.study, [*self.names, *self.settings])
        own = [[values[group] for values in self.settings.values()] for group in self.groups]
        return model, model.tolerances(self.study.solver, _RTOL, _SHARE), np.array(own)

    def _solve(self, model: Simulator, values: np.ndarray) -> Batch:
        _, tolerances, own = self._solver
        rows = np.empty((len(values), len(self.groups), len(model.varied)))
        rows[..., : len(self.names)], rows[..., len(self.names) :] = values, own
        batch = model(rows.reshape(-1, rows.shape[-1]), tolerances, fallback=False)
        batch.values[batch.failed] = np.nan
        return batch

    def __call__(self, values: np.ndarray) -> tuple[np.ndarray, int]:
        """Log predictions (row, observation), NaN for a failed solve, and how many failed."""
        batch = self._solve(self._solver[0], values)
        picked = batch.values.reshape(len(values), -1)[:, self._picks]
        return np.log(np.maximum(picked, self.least)), int(np.count_nonzero(batch.failed))

    def curves(self, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Untransformed predictions at any times: (row, group, compound, time)."""
        dense = self.study.replace(outputs=self.study.outputs.replace(times=times))
        batch = self._solve(simulator(dense, self._solver[0].varied), values)
        return batch.values.reshape(len(values), len(self.groups), len(self.compounds), -1)


def _dose_slots(
    given: dict[str, list[dict[str, Any]]], groups: list[str], start: float
) -> tuple[list[dict[str, Any]], dict[str, dict[str, float]], dict[str, float]]:
    """Doses whose numbers are parameters, enough of them for any group's schedule.

    With them come each of those parameters' value in each group, and its nominal value.
    """
    doses: dict[tuple[str, int, int], dict[str, Any]] = {}
    slots: dict[str, dict[str, float]] = {}
    nominal: dict[str, float] = {}
    unused = {"amount": 0.0, "time": start, "duration": 0.0, "every": 1.0}
    for group in groups:
        seen = Counter[tuple[str, int]]()
        for dose in given.get(group, []):
            kind = dose["into"], dose["count"]
            seen[kind] += 1
            names = {key: f"dose_{len(doses)}__{key}" for key in unused}
            slot = doses.setdefault((*kind, seen[kind]), dose | names)
            for key, idle in unused.items():
                slots.setdefault(slot[key], dict.fromkeys(groups, idle))[group] = dose[key]
                nominal.setdefault(slot[key], dose[key])
    return list(doses.values()), slots, nominal
