"""What both samplers share: priors, solver batches and the likelihood."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import log_ndtr, ndtr

from gsadist.calibration.observations import Observations
from gsadist.errors import InputError, listing, suggest
from gsadist.execution.simulator import Simulator, Tolerances, simulator
from gsadist.models.ode import OdeModel
from gsadist.priors.joint import Correlation, Joint
from gsadist.study import Study

_RTOL, _SHARE = 1e-4, 1e-10
#: A prediction of 0 has no logarithm, so it counts as this share of the smallest observation.
_LEAST = 1e-12
_DOSE_NUMBERS = ("amount", "time", "duration", "every")


class Problem:
    """Observations are lognormal about predictions, with one variance for each compound."""

    def __init__(self, study: Study, data: Observations, names: Sequence[str]):
        self.study, self.data, self.names = study, data, list(names)
        self.options, priors = study.calibration, study.parameters | study.calibration.priors
        for name in names:
            if name not in priors:
                raise InputError(
                    f"{name!r} has no prior to calibrate from. {suggest(name, priors)}"
                )
            if name in data.settings:
                raise InputError(f"{name!r} is a column of the data, so it cannot be calibrated.")
        if not names or len(set(names)) < len(names):
            raise InputError("Calibration needs one or more parameters, each named once.")
        low, high = self.options.residual_variance
        if not 0 < low < high or min(self.options.between_variance) <= 0:
            raise InputError(
                "calibration: The priors of variances need numbers above 0, bounds rising."
            )
        pairs = [pair for entry in study.correlations for pair in entry.pairs()]
        correlations = [
            Correlation(between=(a, b), rho=rho) for a, b, rho in pairs if {a, b} <= {*names}
        ]
        self.joint = Joint({name: priors[name] for name in names}, correlations)

        self.groups, self.compounds = data.groups, list(dict.fromkeys(data.compound))
        self.times, columns = np.unique(data.time, return_inverse=True)
        self.group = np.array([self.groups.index(name) for name in data.group])
        self.compound = np.array([self.compounds.index(name) for name in data.compound])
        self._picks = (self.group * len(self.compounds) + self.compound) * len(self.times) + columns
        self.logs, self.censored = np.log(data.value), np.flatnonzero(data.censored)
        #: (observation, group) and (observation, compound), for sums.
        self.by_group = np.eye(len(self.groups))[self.group]
        self.by_compound = np.eye(len(self.compounds))[self.compound]
        self._least = _LEAST * min(data.value)

    @cached_property
    def _solver(self) -> tuple[Simulator, Tolerances, np.ndarray]:
        """One compiled model for all groups, and each group's own values for it."""
        study, settings = self.study, dict(self.data.settings)
        changes: dict[str, Any] = {"scenarios": {}, "outputs": {"compounds": self.compounds}}
        if study.layout.times or study.windows or self.times.any():
            changes["outputs"]["times"] = self.times
        if self.data.doses is not None:
            if not isinstance(study.model, OdeModel):
                raise InputError("Doses in the data need a model given as equations.")
            changes["doses"], slots = self._dose_slots(study.model.start)
            typical = {
                name: max(values.values()) if "amount" in name else min(values.values())
                for name, values in slots.items()
            }
            changes["model"] = study.model.replace(parameters=study.model.parameters | typical)
            settings |= slots
        study = study.replace(**changes)
        study.check_varied(self.data.settings)
        model = simulator(study, [*self.names, *settings])
        fixed = np.array([[values[group] for values in settings.values()] for group in self.groups])
        return model, model.tolerances(study.solver, _RTOL, _SHARE), fixed

    def _dose_slots(self, start: float) -> tuple[list[dict[str, Any]], dict[str, dict[str, float]]]:
        """Doses whose numbers are parameters, enough of them for any group's schedule."""
        doses: dict[tuple[str, int, int], dict[str, Any]] = {}
        slots: dict[str, dict[str, float]] = {}
        unused = dict(zip(_DOSE_NUMBERS, (0.0, start, 0.0, 1.0), strict=True))
        for group in self.groups:
            seen = Counter[tuple[str, int]]()
            for dose in (self.data.doses or {}).get(group, []):
                kind = dose["into"], dose["count"]
                seen[kind] += 1
                names = {key: f"dose_{len(doses)}__{key}" for key in _DOSE_NUMBERS}
                slot = doses.setdefault((*kind, seen[kind]), dose | names)
                for key in _DOSE_NUMBERS:
                    slots.setdefault(slot[key], dict.fromkeys(self.groups, unused[key]))[group] = (
                        dose[key]
                    )
        return list(doses.values()), slots

    def predict(self, values: np.ndarray) -> tuple[np.ndarray, int]:
        """Log predictions (row, observation) from values (row, group or 1, parameter).

        They are NaN for a group whose solve failed; the number of those comes second.
        """
        model, tolerances, fixed = self._solver
        rows = np.empty((len(values), len(self.groups), len(model.varied)))
        rows[..., : len(self.names)], rows[..., len(self.names) :] = values, fixed
        batch = model(rows.reshape(-1, rows.shape[-1]), tolerances, retry=False)
        failed = batch.failed
        batch.values[failed] = np.nan
        picked = batch.values.reshape(len(values), -1)[:, self._picks]
        return np.log(np.maximum(picked, self._least)), int(np.count_nonzero(failed))

    def curves(self, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Like `predict`, but untransformed and at any times: (row, group, compound, time)."""
        model, tolerances, fixed = self._solver
        dense = simulator(
            model.study.replace(outputs=model.study.outputs.replace(times=times)), model.varied
        )
        rows = np.empty((len(values), len(self.groups), len(model.varied)))
        rows[..., : len(self.names)], rows[..., len(self.names) :] = values, fixed
        batch = dense(rows.reshape(-1, rows.shape[-1]), tolerances, retry=False)
        return batch.values.reshape(*rows.shape[:2], len(self.compounds), -1)

    def log_likelihood(self, predicted: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Of each log observation (row, observation), given variances (row, compound)."""
        variance = variances[:, self.compound]
        gap = self.logs - predicted
        terms = -0.5 * (gap * gap / variance + np.log(2 * np.pi * variances)[:, self.compound])
        if len(self.censored):
            terms[:, self.censored] = log_ndtr((gap / np.sqrt(variance))[:, self.censored])
        # Finite, so that sums by matrix product stay so.
        return np.fmax(terms, IMPOSSIBLE)

    def residual_variances(self, scores: np.ndarray) -> np.ndarray:
        low, high = self.options.residual_variance
        return low * (high / low) ** ndtr(scores)

    def values(self, scores: np.ndarray) -> np.ndarray:
        """Parameter values from their priors' normal scores (..., parameter)."""
        return np.stack([self.joint.value(i, scores[..., i]) for i in range(len(self.names))], -1)

    def require_positive(self) -> None:
        priors = zip(self.names, self.joint.priors, strict=True)
        if unfit := [name for name, p in priors if p.is_discrete or not p.quantile(1e-15) > 0]:
            raise InputError(
                f"The population model works on logarithms, so {listing(unfit)} must have a "
                "continuous prior above 0. Give it `low`, or use a lognormal."
            )


#: The log-likelihood of an observation whose solve failed.
IMPOSSIBLE = -1e100
