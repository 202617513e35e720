"""Runs a calibration into a store: check the priors, then sample in rounds until converged."""

import json
import logging
import time
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from distributed import get_worker

from gsadist import cases
from gsadist.analysis.screening import NEGLIGIBLE
from gsadist.calibration import summaries
from gsadist.calibration.checkpoint import FitStore
from gsadist.calibration.observations import Observations, read_observations
from gsadist.calibration.pooled import Pooled
from gsadist.calibration.population import Population
from gsadist.calibration.problem import Problem
from gsadist.calibration.sampler import Sampler, State
from gsadist.errors import ConvergenceWarning, GsadistError, InputError, listing
from gsadist.execution import cluster, tasks
from gsadist.execution.lease import Lease
from gsadist.execution.location import Location, StorePath
from gsadist.models import isolation
from gsadist.models.ode import OdeModel
from gsadist.schema import located
from gsadist.study import Study, StudySource, load_study
from gsadist.workflow.budget import Budget
from gsadist.workflow.fit import Fit
from gsadist.workflow.progress import Progress
from gsadist.workflow.results import Results, open_results

log = logging.getLogger("gsadist")

#: Below this share of observations inside the priors' 95 % band, the priors are in doubt.
_COVERED = 0.8
#: Convergence is checked each time the draws have grown by this factor.
_GROWTH = 1.2


@dataclass(frozen=True)
class _Job:
    packed: bytes
    data: str
    names: tuple[str, ...]

    @lru_cache(maxsize=8)  # noqa: B019
    def open(self) -> Sampler:
        return _sampler(
            tasks.unpack(self.packed), Observations(**json.loads(self.data)), self.names
        )


def _sampler(study: Study, data: Observations, names: Sequence[str]) -> Sampler:
    kind = Population if study.calibration.level == "population" else Pooled
    return kind(Problem(study, data, names))


def _advance(job: _Job, item: tuple[int, int, State]) -> tuple[State, State]:
    sampler, (team, number, state) = job.open(), item
    rng = np.random.default_rng([sampler.problem.study.analysis.seed, team, number])
    with np.errstate(all="ignore"):
        return sampler.advance(state, rng, number)


def _advance_on_worker(job: _Job, item: tuple[int, int, State]) -> tuple[State, State]:
    """Half of a sampler's time is Python's, so a worker's threads would queue for the GIL."""
    if get_worker().state.nthreads == 1 or not isinstance(tasks.unpack(job.packed).model, OdeModel):
        return _advance(job, item)
    outcome = isolation.apply(isolation.pack(partial(_advance, job)), item)
    if isinstance(outcome, str):
        raise GsadistError("A sampler's process died. Run the same command again to resume.")
    return outcome


def _prior_predictions(job: _Job) -> Any:
    return summaries.prior_predictions(job.open())


def _posterior_predictions(job: _Job, values: np.ndarray, variances: np.ndarray) -> Any:
    return summaries.posterior_predictions(job.open().problem, values, variances)


def calibrate(
    study: StudySource,
    data: Any,
    store: StorePath,
    *,
    parameters: Sequence[str] | None = None,
    screened: Results | StorePath | None = None,
    prior_only: bool = False,
    seed: int | None = None,
    client: Any = None,
    workers: int | None = None,
    max_seconds: float | None = None,
    progress: bool = True,
    **calibration: Any,
) -> Fit:
    """Run or resume MCMC. Further keywords override the study's [calibration] table.

    `data` is a DataFrame, a CSV or xlsx file, or a bundled name. It calibrates `parameters`, or
    those that the `screened` analysis did not find negligible, or else all. With `prior_only`, it
    stops after checking that the priors' predictions cover the data.
    """
    study = load_study(study).with_analysis(seed=seed)
    with located("calibration", "."):
        options = study.calibration.replace(
            **{k: x for k, x in calibration.items() if x is not None}
        )
    study, location = study.replace(calibration=options), Location(store)
    observations = read_observations(
        cases.OBSERVATIONS.get(data, data) if isinstance(data, str) else data, study
    )
    names = _chosen(study, observations, parameters, screened)
    sampler = _sampler(study, observations, names)
    if location.attributes():
        FitStore(store).require_same(sampler.problem)
    job = _Job(tasks.pack(study), json.dumps(asdict(observations)), tuple(names))
    shortfall = None
    with (
        Budget(None, max_seconds) as budget,
        cluster.connect(client, workers) as connected,
        Lease(location) as lease,
    ):
        cluster.check_workers(connected, location.url)
        prior = cluster.call(connected, _prior_predictions, job)
        opened = (
            FitStore(store) if location.attributes() else FitStore.create(location, sampler.problem)
        )
        _check_priors(opened, sampler.problem, prior)
        if not prior_only:
            run = _Sampling(opened, sampler, job, connected)
            shortfall = run.sample(budget, lease, progress)
    if shortfall:
        warnings.warn(shortfall, ConvergenceWarning, stacklevel=2)
    return Fit(store, shortfall)


def _chosen(
    study: Study, data: Observations, parameters: Sequence[str] | None, screened: Any
) -> list[str]:
    names = [name for name in study.calibration_priors if name not in data.settings]
    if screened is None:
        return list(parameters or study.calibration.parameters or names)
    if parameters:
        raise InputError("Give either the parameters to calibrate or a screened store, not both.")
    verdicts = open_results(screened).screening().verdict
    if unknown := [name for name in verdicts.index if name not in study.calibration_priors]:
        raise InputError(f"The screened store is of another study: it varies {listing(unknown)}.")
    return [name for name in names if verdicts.get(name) != NEGLIGIBLE]


def _check_priors(store: FitStore, problem: Problem, prior: tuple[dict[str, Any], Any]) -> None:
    store.require_same(problem)
    low, median, high = prior[0]["prediction"][1]
    if "prior_predictions" not in store.attributes["groups"]:
        store.publish({"prior_predictions": prior})
    elif not np.allclose(
        store.location.read(store.location.array("prior_predictions/prediction"))[1],
        median,
        1e-3,
        0,
    ):
        raise InputError(
            f"The model no longer gives the predictions in {store.location}: code or data that it "
            "uses have changed. Restore them, or choose another store."
        )
    value, censored = np.array(problem.data.value), np.array(problem.data.censored)
    share = np.mean((low <= value) & (censored | (value <= high)))
    message = f"The priors' 95 % band covers {share:.0%} of the {len(value)} observations."
    if share < _COVERED:
        log.warning("%s Check the units, the doses and the priors.", message)
    else:
        log.info("%s", message)


class _Sampling:
    def __init__(self, store: FitStore, sampler: Sampler, job: _Job, client: Any):
        self.store, self.sampler, self.job, self.client = store, sampler, job, client
        self.states, self.rounds = store.states(sampler.teams), store.draws()

    def sample(self, budget: Budget, lease: Lease, show: bool) -> str | None:
        """Returns why it stopped short, if it did."""
        sampler, options, store = self.sampler, self.sampler.problem.options, self.store
        last = -(-(options.draws or options.max_draws) // sampler.round_length)
        checks = {last} if options.draws else {last, *(int(4 * _GROWTH**i) for i in range(99))}
        found = None
        for wanted in sorted(n for n in checks if min(len(self.rounds), last) <= n <= last):
            total, length = sampler.warmup_rounds + wanted, sampler.round_length
            with Progress(
                "Sampling", total * length, store.attributes["rounds"] * length, show, "draws"
            ) as progress:
                while store.attributes["rounds"] < total and not budget.is_over():
                    lease.check()
                    self._round()
                    progress.advance(length)
                    lease.progress = progress.state
            budget.raise_if_terminated()
            if not self.rounds:
                return "The budget ended during warm-up. Run the same command again to go on."
            chains = summaries.as_chains(self.rounds[:wanted])
            found = summaries.convergence(sampler, chains)
            message = "R-hat is at most {rhat:.3f} and bulk ESS at least {ess:.0f}.".format(**found)
            log.info(message, extra={"fields": {"event": "convergence"} | found})
            if found["converged"] or budget.is_over():
                break
        assert found is not None
        self._publish(chains, found)
        complete = found["converged"] or bool(options.draws and len(self.rounds) >= last)
        if complete != store.attributes.get("complete"):
            store.update(complete=complete)
        if complete:
            return None
        remedy = "Raise `max_draws`" if len(self.rounds) >= last else "Run it again"
        return (
            f"Not converged: R-hat is up to {found['rhat']:.3f} and bulk ESS down to "
            f"{found['ess']:.0f}; {found['lagging']} lags most. {remedy} to go on."
        )

    def _round(self) -> None:
        number, started = self.store.attributes["rounds"], time.monotonic()
        items = [(team, number, state) for team, state in enumerate(self.states)]
        done = {
            item[0]: result
            for item, result in cluster.stream(self.client, _advance_on_worker, self.job, items)
        }
        self.states, parts = (
            list(x) for x in zip(*(done[team] for team in sorted(done)), strict=True)
        )
        draws = None
        if number >= self.sampler.warmup_rounds:
            draws = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            self.rounds.append(draws)
        self.store.save(self.states, draws, time.monotonic() - started)

    def _publish(self, chains: State, convergence: dict[str, Any]) -> None:
        problem, (count, length) = self.sampler.problem, chains["log_likelihood"].shape
        attributes = self.store.attributes
        if attributes.get("draws") == length and "posterior" in attributes["groups"]:
            return
        axes = {"chain": np.arange(count), "draw": np.arange(length)}
        labels = {
            "parameter": problem.names,
            "compound": problem.compounds,
            "group": problem.groups,
        }
        quantities = self.sampler.quantities
        used = {dim: labels[dim] for dims in quantities.values() for dim in dims}
        some = summaries.some_draws(chains, problem.study.analysis.seed)
        groups = {
            "posterior": (
                {name: ((*axes, *dims), chains[name]) for name, dims in quantities.items()},
                axes | used,
            ),
            "sample_stats": (
                {"total_log_likelihood": (tuple(axes), chains["log_likelihood"])},
                axes,
            ),
            "predictions": cluster.call(self.client, _posterior_predictions, self.job, *some),
        }
        failed = int(sum(state["failed"].item() for state in self.states))
        self.store.publish(groups, convergence=convergence, draws=length, failed_solves=failed)
