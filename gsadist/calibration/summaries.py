"""From draws to chains, diagnostics and predictions."""

from typing import Any

import numpy as np

from gsadist.calibration.problem import Problem
from gsadist.calibration.sampler import Sampler, State
from gsadist.errors import InputError, listing, quiet

MOST_RHAT, LEAST_ESS = 1.01, 400
QUANTILES = (0.025, 0.5, 0.975)
_PREDICTED_DRAWS, _CURVE_DRAWS, _CURVE_POINTS = 1000, 200, 100


def as_chains(rounds: list[State]) -> State:
    """(chain, draw, ...) from rounds of (chain, walker, draw, ...).

    An ensemble's walkers follow one another within each half of the run, so that split R-hat still
    compares early with late, and the ESS still sees each walker's autocorrelation.
    """
    chains = {}
    for name in rounds[0]:
        halves = np.array_split(np.concatenate([part[name] for part in rounds], axis=2), 2, axis=2)
        chains[name] = np.concatenate([x.reshape(len(x), -1, *x.shape[3:]) for x in halves], axis=1)
    return chains


def diagnose(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """ArviZ's rank-normalised split R-hat and bulk ESS of (chain, draw, quantity)."""
    with quiet():
        import arviz
        import xarray as xr

        dataset = xr.Dataset({"x": (("chain", "draw", "quantity"), draws)})
        return arviz.rhat(dataset)["x"].values, arviz.ess(dataset, method="bulk")["x"].values


def convergence(sampler: Sampler, chains: State) -> dict[str, Any]:
    """The worst R-hat and ESS over population-level quantities, and which lags most."""
    labels = {"parameter": sampler.problem.names, "compound": sampler.problem.compounds}
    levels = {name: dims[0] for name, dims in sampler.quantities.items() if len(dims) == 1}
    names = [f"{name} of {label}" for name, dim in levels.items() for label in labels[dim]]
    rhat, ess = diagnose(np.concatenate([chains[name] for name in levels], axis=2))
    # A quantity that never moved has neither.
    rhat, ess = np.nan_to_num(rhat, nan=99, posinf=99), np.nan_to_num(ess)
    return {
        "converged": bool(rhat.max() <= MOST_RHAT and ess.min() >= LEAST_ESS),
        "rhat": float(rhat.max()),
        "ess": float(ess.min()),
        "lagging": names[rhat.argmax() if rhat.max() > MOST_RHAT else ess.argmin()],
    }


def _quantiles(x: np.ndarray) -> np.ndarray:
    with quiet():
        return np.nanquantile(x, QUANTILES, axis=0)


def _curves(problem: Problem, values: np.ndarray) -> tuple[dict[str, Any], dict[str, Any]]:
    predictor, start = problem.predict, problem.study.model.start
    if not predictor.is_continuous or predictor.times[-1] == start:
        return {}, {}
    times = np.union1d(np.linspace(start, predictor.times[-1], _CURVE_POINTS), predictor.times)
    curves = _quantiles(predictor.curves(values[:_CURVE_DRAWS], times))
    coords = {"group": problem.groups, "compound": predictor.compounds, "time": times}
    return {"curve": (("quantile", *coords), curves)}, coords


def _refuse_unreachable(problem: Problem, predicted: np.ndarray) -> None:
    """One value that no parameters can explain would pass for a vast residual error."""
    data = problem.data
    lost = ~(predicted > np.log(2 * problem.predict.least)).any(axis=0) & ~np.array(data.censored)
    if lost.any():
        places = [
            f"{data.compound[i]} at t = {data.time[i]:g} in the group {data.group[i]!r}"
            for i in np.flatnonzero(lost)
        ]
        raise InputError(
            f"Whatever its parameters, the model predicts 0 for {listing(places, 5)}. Is a dose "
            "missing? Otherwise remove those values, or write them as below a limit, as <0.05."
        )


def prior_predictions(sampler: Sampler) -> tuple[dict[str, Any], dict[str, Any]]:
    """Variables and coordinates: quantiles of the predictions under the priors."""
    problem = sampler.problem
    values = sampler.from_prior(
        np.random.default_rng(problem.study.analysis.seed), _PREDICTED_DRAWS
    )
    predicted = problem.predict(values)[0]
    if np.isnan(predicted).all(axis=0).any():
        raise InputError("Every solve failed under the priors. Try the model with `simulate`.")
    _refuse_unreachable(problem, predicted)
    curves, coords = _curves(problem, values)
    variables = {"prediction": (("quantile", "observation"), np.exp(_quantiles(predicted)))}
    return variables | curves, coords | {"quantile": QUANTILES}


def some_draws(chains: State, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Values (draw, group or 1, parameter) and residual variances, at random from the posterior."""
    rng = np.random.default_rng(seed)
    picks = tuple(rng.integers(size, size=_PREDICTED_DRAWS) for size in chains["typical"].shape[:2])
    values = (
        chains["group_value"][picks]
        if "group_value" in chains
        else chains["typical"][picks][:, None]
    )
    return values, chains["residual_variance"][picks]


def posterior_predictions(
    problem: Problem, values: np.ndarray, variances: np.ndarray
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Quantiles of the predictions, and of new observations, which add the residual error."""
    rng, predicted = (
        np.random.default_rng([problem.study.analysis.seed, 1]),
        problem.predict(values)[0],
    )
    noise = np.sqrt(variances[:, problem.compound]) * rng.standard_normal(predicted.shape)
    curves, coords = _curves(problem, values)
    variables = {
        "prediction": (("quantile", "observation"), np.exp(_quantiles(predicted))),
        "new_observation": (("quantile", "observation"), np.exp(_quantiles(predicted + noise))),
        "log_likelihood": (
            ("observation",),
            problem.log_likelihood(predicted, variances).mean(axis=0),
        ),
    }
    return variables | curves, coords | {"quantile": QUANTILES}
