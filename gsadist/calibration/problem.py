"""What both samplers share: the priors, the predictions and the likelihood."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_ndtr, ndtr

from gsadist.calibration.observations import Observations
from gsadist.calibration.predictor import Predictor
from gsadist.errors import InputError, listing, suggest
from gsadist.priors.joint import Correlation, Joint
from gsadist.study import Study

#: The log-likelihood of an observation whose solve failed.
IMPOSSIBLE = -1e100


class Problem:
    """Observations are lognormal about predictions, with one variance for each compound."""

    def __init__(self, study: Study, data: Observations, names: Sequence[str]):
        self.study, self.data, self.names = study, data, list(names)
        self.options, priors = study.calibration, study.calibration_priors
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

        self.predict = Predictor(study, data, self.names)
        self.groups, self.compounds = data.groups, data.compounds
        self.group = np.array([self.groups.index(name) for name in data.group])
        self.compound = np.array([self.compounds.index(name) for name in data.compound])
        self.logs, self.censored = np.log(data.value), np.flatnonzero(data.censored)
        #: (observation, group) and (observation, compound), for sums.
        self.by_group = np.eye(len(self.groups))[self.group]
        self.by_compound = np.eye(len(self.compounds))[self.compound]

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
