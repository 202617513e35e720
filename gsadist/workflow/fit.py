"""A calibration's results."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from gsadist.calibration.checkpoint import FitStore
from gsadist.calibration.summaries import QUANTILES, diagnose
from gsadist.errors import InputError, listing
from gsadist.execution import lease
from gsadist.execution.location import StorePath
from gsadist.models.function import FunctionModel
from gsadist.study import Study
from gsadist.study.display import html

#: A posterior becomes a prior of this many quantiles, with correlations this strong.
_POINTS, _WEAKEST = 200, 0.3


class Fit:
    def __init__(self, store: StorePath, shortfall: str | None = None):
        self.store = FitStore(store)
        #: Why the calibration that returned this stopped short, if it did.
        self.shortfall = shortfall
        self.parameters: list[str] = self.store.attributes["parameters"]

    @cached_property
    def study(self) -> Study:
        return self.store.study

    @property
    def has_draws(self) -> bool:
        return "posterior" in self.store.attributes["groups"]

    @property
    def converged(self) -> bool:
        return self.has_draws and self.store.attributes["convergence"]["converged"]

    def group(self, name: str) -> xr.Dataset:
        if name not in self.store.attributes["groups"]:
            raise InputError(f"{self.store.location} has no draws yet. Run its calibration again.")
        return self.store.location.load_dataset(name)

    @cached_property
    def posterior(self) -> xr.Dataset:
        """`typical` and the other quantities, as (chain, draw, ...), in natural units."""
        return self.group("posterior")

    def summary(self) -> pd.DataFrame:
        """Each population-level quantity's mean, SD, quantiles, R-hat and bulk ESS."""
        frames = []
        for quantity, draws in self.posterior.items():
            if draws.ndim == 3:
                x, names = draws.values, draws[draws.dims[2]].values.tolist()
                columns = {
                    "quantity": quantity,
                    "name": names,
                    "mean": x.mean((0, 1)),
                    "sd": x.std((0, 1)),
                }
                columns |= zip(
                    ("low", "median", "high"), np.quantile(x, QUANTILES, (0, 1)), strict=True
                )
                frames.append(
                    pd.DataFrame(columns | dict(zip(("rhat", "ess"), diagnose(x), strict=True)))
                )
        return pd.concat(
            sorted(frames, key=lambda frame: frame.quantity[0] != "typical"), ignore_index=True
        )

    def predictions(self, prior: bool = False) -> pd.DataFrame:
        """Each observation beside the median prediction and its 95 % interval.

        `new_low` and `new_high` add the residual error; `residual` is log observed over predicted.
        """
        data, stored = self.store.data, self.group("prior_predictions" if prior else "predictions")
        frame = pd.DataFrame(
            {n: getattr(data, n) for n in ("group", "compound", "time", "value", "censored")}
        )
        frame["low"], frame["predicted"], frame["high"] = stored.prediction.values
        if prior:
            return frame
        frame["new_low"], _, frame["new_high"] = stored.new_observation.values
        frame["residual"] = np.log(frame.value / frame.predicted).mask(frame.censored)
        return frame.assign(log_likelihood=stored.log_likelihood.values)

    def goodness(self) -> pd.DataFrame:
        """For each group: R² of the logarithms, and the posterior mean log-likelihood."""
        frame = self.predictions()
        logs = np.log(frame.value.mask(frame.censored))
        spread = logs - logs.groupby(frame.group).transform("mean")
        parts = {
            "left": frame.residual**2,
            "spread": spread**2,
            "log_likelihood": frame.log_likelihood,
        }
        sums = pd.DataFrame(parts | {"observations": 1}).groupby(frame.group, sort=False).sum()
        r2 = 1 - sums.left / sums.spread.where(sums.spread > 0)
        return sums[["observations", "log_likelihood"]].assign(r2=r2)

    def as_study(self, study: Study | None = None) -> Study:
        """The study with the typical values' posterior as priors and its medians as nominal.

        Marginals are kept as 200 quantiles. Parameters linked by a correlation of normal scores of
        0.3 or more form a block. A Python model needs its `study` again.
        """
        from scipy.sparse.csgraph import connected_components
        from scipy.special import ndtri
        from scipy.stats import rankdata

        study = study or self.study
        names = np.array([name for name in study.calibration_priors if name in self.parameters])
        by_position = isinstance(study.model, FunctionModel) and study.model.arguments is None
        if by_position and len(names) < len(study.calibration_priors):
            raise InputError(
                "The function takes its parameters as one array, so none can be left out of its "
                "study. Calibrate them all, or give it named arguments."
            )
        draws = self.posterior.typical.sel(parameter=names).values.reshape(-1, len(names))
        points = np.quantile(draws, (np.arange(_POINTS) + 0.5) / _POINTS, axis=0)
        priors = {
            name: {"distribution": "empirical", "values": values, "source": "posterior"}
            for name, values in zip(names.tolist(), points.T.tolist(), strict=True)
        }
        scores = ndtri((rankdata(draws, axis=0) - 0.5) / len(draws))
        matrix = np.atleast_2d(np.corrcoef(scores.T)).round(9)
        count, block = connected_components(abs(matrix) >= _WEAKEST)
        correlations = [
            {"between": names[inside].tolist(), "matrix": matrix[np.ix_(inside, inside)].tolist()}
            for inside in (block == i for i in range(count))
            if inside.sum() > 1
        ]
        fixed = study.defaults | dict(zip(priors, np.median(draws, axis=0).tolist(), strict=True))
        model = study.model.replace(parameters=study.model.parameters | fixed)
        return study.replace(
            model=model, parameters=priors, correlations=correlations, groups={}, calibration={}
        )

    def notes(self) -> list[str]:
        """What a reader of the posterior should know, in sentences."""
        found, attributes = self.store.attributes["convergence"], self.store.attributes
        lines = [
            f"It has {'not ' * (not self.converged)}converged: R-hat is at most "
            f"{found['rhat']:.3f} and the bulk effective sample size at least "
            f"{found['ess']:.0f}.",
            f"{attributes['failed_solves']:,} solves failed, and their proposals were rejected.",
        ]
        low, high = self.study.calibration.residual_variance
        variance = self.posterior.residual_variance.median(("chain", "draw")).to_series()
        if pressed := list(variance.index[variance > max(0.7 * high, 2 * low)]):
            lines.append(
                f"The residual variance of {listing(pressed)} presses on its upper bound, so the "
                "model does not fit those data. Check the units, the doses and any outlier."
            )
        return lines

    def status(self) -> dict[str, Any]:
        attributes = FitStore(self.store.location.url).attributes
        state = "finished" if attributes.get("complete") else "unfinished"
        return {
            "state": "running" if lease.holder(self.store.location) else state,
            "level": self.study.calibration.level,
            "parameters": len(self.parameters),
            "rounds": attributes["rounds"],
            "draws_per_chain": attributes.get("draws"),
            "failed_solves": attributes.get("failed_solves"),
            "seconds": round(attributes["seconds"], 1),
        } | attributes.get("convergence", {"converged": False})

    def __repr__(self) -> str:
        state = "converged" if self.converged else "not converged"
        return f"<Fit of {len(self.parameters)} parameters, {state}, in {self.store.location}>"

    def _repr_html_(self) -> str | None:
        return html(self, self.summary(), self.notes()) if self.has_draws else None


def open_fit(store: Fit | StorePath) -> Fit:
    """Open a calibration store. This runs no code from it."""
    return store if isinstance(store, Fit) else Fit(store)
