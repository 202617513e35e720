"""The pilot: a few runs, solved again far more tightly, that set the solver's tolerances.

Its three solutions are stored, so that any later transform can be judged without solving.
"""

import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gsadist.errors import InputError, listing, quiet
from gsadist.execution.simulator import Simulator, simulator
from gsadist.execution.tolerances import Tolerances
from gsadist.execution.view import View
from gsadist.methods.sequence import uniforms
from gsadist.models.batch import Batch, describe_failure
from gsadist.models.function import FunctionModel
from gsadist.models.ode import is_generated
from gsadist.study import Study

#: Root-mean-square solver error as a share of an output's standard deviation: what a run aims
#: for, and what reading with another transform accepts.
AIM, ACCEPTED = 1e-3, 3e-3
#: Where tolerances start. The absolute one is a share of each state's nominal peak.
_FIRST_RTOL, _FIRST_SHARE = 1e-4, 1e-9
#: The steps of `Tolerances.tightened` that the run, and then its reference, may take.
_TIGHTEST, _REFERENCE = 5, 2
#: The reference's quantiles move by this, which gives it rounding errors of its own.
_NUDGE = 1e-10
#: Values closer than this share of their size differ by rounding alone.
ROUNDING = 1e-13
#: An output is noise if its error is this share of its spread, or is unresolved and stays below
#: `_FAINT` of its compound's peak. It is real after all if runs find it `_ABOVE_NOISE` times
#: wider.
_ALL_ERROR, _FAINT, _ABOVE_NOISE = 0.3, 1e-9, 30
_STREAM = 4


class Accuracy(NamedTuple):
    """Per output, as (scenario, compound, column)."""

    centre: np.ndarray
    scale: np.ndarray
    #: Solver error over spread; 0 for outputs that are noise.
    error: np.ndarray
    #: The largest error in outputs that vary only by rounding or solver error, else 0.
    noise: np.ndarray
    #: Values closer than this differ by rounding alone.
    rounding: np.ndarray

    def is_real(
        self, reach: np.ndarray, sd: np.ndarray, columns: slice = slice(None)
    ) -> np.ndarray:
        """Whether outputs (flat) with this range and standard deviation truly vary."""
        noise, rounding = (x[..., columns].ravel() for x in (self.noise, self.rounding))
        return (reach > rounding) & (reach < np.inf) & ((noise == 0) | (sd > _ABOVE_NOISE * noise))


@dataclass(frozen=True)
class Pilot:
    """`values` are at the run's tolerances; `check` and then `reference` are tighter."""

    nominal: np.ndarray
    values: np.ndarray
    check: np.ndarray
    reference: np.ndarray
    tolerances: Tolerances | None = None
    used: list[bool] = field(default_factory=list)
    seconds_per_run: float = 0.0
    failed: int = 0

    ARRAYS = ("nominal", "values", "check", "reference")

    def accuracy(self, view: View) -> Accuracy:
        raw = np.array([self.values, self.check, self.reference])
        raw = raw[:, np.isfinite(raw).all(axis=(0, 2, 3, 4))]
        viewed, stored = view.apply(raw), slice(raw.shape[2])
        with np.errstate(all="ignore"), quiet():
            centre, scale, is_constant, (run, limit) = _errors(viewed, view.logged)
            is_noise = limit > _ALL_ERROR
            # A logarithm that the solver cannot resolve is too coarse, not noise.
            *_, (_, raw_limit) = _errors(raw, False)
            is_noise[stored] &= ~view.logged | (raw_limit > _ALL_ERROR)
            if self.tolerances:
                is_faint = abs(raw[2]).max(axis=0, initial=0) < _FAINT * view.peaks[:, None]
                is_noise[stored] |= is_faint & ~view.logged & (limit[stored] > AIM)
            is_noise |= is_constant
            error = np.where(is_noise | (self.tolerances is None), 0, np.nan_to_num(run))
            noise = np.where(is_noise, abs(viewed[0] - viewed[2]).max(axis=0, initial=0), 0)
        # What is exactly 0 here may still be rounding error in a rare run.
        peaks = abs(raw).max(axis=(0, 1, 2, 4), initial=0)[:, None]
        faintest = ROUNDING * np.where(peaks > 0, peaks, min(peaks.max() or 1, 1))
        rounding = ROUNDING * np.maximum(abs(centre), view.logged)
        rounding = np.where(is_constant & (rounding == 0), faintest, rounding)
        return Accuracy(centre, scale, error, noise, rounding)

    def require_accuracy(self, view: View, *, is_stored: bool = True) -> None:
        error = self.accuracy(view).error
        if error.max() > ACCEPTED:
            subject = "The stored runs are" if is_stored else "Even the tightest tolerances are"
            remedy = ", or run the study with these settings into a new store" * is_stored
            raise InputError(
                f"{subject} too coarse for this transform and floor: solver error is "
                f"{error.max():.1%} of the spread of {view.layout.describe(int(error.argmax()))}. "
                f"Raise the floor, leave that output out{remedy}."
            )


def _errors(solutions: np.ndarray, logged: np.ndarray | bool) -> tuple[np.ndarray, ...]:
    """Centre, scale, whether constant, and the first two solutions' errors over the spread."""
    reference = solutions[2]
    centre = np.nan_to_num(np.median(reference, axis=0), posinf=0, neginf=0)
    reach = np.nan_to_num(abs(reference - centre).max(axis=0, initial=0), posinf=0)
    is_constant = reach <= ROUNDING * np.maximum(abs(centre), logged)
    scale = np.where(is_constant, np.where(centre != 0, abs(centre), 1), reach)
    errors = np.sqrt((((solutions[:2] - reference) / scale) ** 2).mean(axis=1))
    return centre, scale, is_constant, errors / ((reference - centre) / scale).std(axis=0)


def run_pilot(study: Study) -> Pilot:
    """Choose the loosest tolerances at which solver error is negligible, up to a limit."""
    model, factors = simulator(study, list(study.parameters)), study.method.factors
    count = max(32, min(256, 2_000_000 // study.layout.size))
    if isinstance(study.model, FunctionModel):
        count = 256 if study.model.vectorized else 24
    u = uniforms(study.analysis.seed, _STREAM, 0, count, factors.width)
    rows, nudged = factors.draw(u), factors.draw(u + _NUDGE * (0.5 - u))

    first = model.tolerances(study.solver, _FIRST_RTOL, _FIRST_SHARE)
    nominal = model(model.nominal, first.tightened(_REFERENCE)).values[0]
    view = View(study, nominal)
    if view.logged.any() and first.scales:
        depth = (view.floors / np.maximum(view.peaks, view.floors)).min()
        first = first._replace(atol=max(min(first.atol, depth * 1e-2), 1e-30))

    started = time.perf_counter()
    batch = model(rows, first)
    seconds = (time.perf_counter() - started) / count
    _refuse_hopeless(study, model, rows, batch)
    if model.integrates:
        good = ~batch.failed
        pilot = _tighten(model, view, nominal, rows[good], nudged[good], first, batch.values[good])
        rows = rows[good]
    else:
        started = time.perf_counter()
        reference = model(nudged, first).values
        seconds = min(seconds, (time.perf_counter() - started) / count)
        pilot = Pilot(nominal, batch.values, batch.values, reference)
    view.refuse_negative(np.fmin.reduce(pilot.reference, axis=0))
    pilot.require_accuracy(view, is_stored=False)
    if pilot.tolerances not in (None, first):
        started = time.perf_counter()
        model(rows, pilot.tolerances, fallback=False)
        seconds = (time.perf_counter() - started) / len(rows)
    return replace(pilot, used=model.used, seconds_per_run=seconds, failed=int(batch.failed.sum()))


def _refuse_hopeless(study: Study, model: Simulator, rows: np.ndarray, batch: Batch) -> None:
    zeros = [
        n
        for n, x in study.nominal.items()
        if x == 0 and n not in study.parameters and not is_generated(n)
    ]
    hint = f" These are fixed at 0: {listing(zeros, 12)}." if zeros else ""
    if batch.failed.all():
        reason = describe_failure(int(batch.status[0]), batch.messages)
        raise InputError(
            f"All {len(rows)} trial runs failed: {reason}. Check the model and its priors.{hint}"
        )
    if model.integrates and not batch.values.any():
        raise InputError(
            f"Every output is 0 in all {len(rows)} trial runs. Is a dose missing?{hint}"
        )
    if isinstance(study.model, FunctionModel):
        good = np.flatnonzero(~batch.failed)[:4]
        again, before = model(rows[good]).values, batch.values[good]
        if (abs(again - before) > 1e-9 * abs(before).max()).any():
            raise InputError(
                f"{study.model.name} gives different results for the same parameters. Fix its "
                "random seed, make its random numbers parameters, or, if it is vectorized, keep "
                "its runs from affecting each other."
            )


def _tighten(
    model: Simulator,
    view: View,
    nominal: np.ndarray,
    rows: np.ndarray,
    nudged: np.ndarray,
    first: Tolerances,
    at_first: np.ndarray,
) -> Pilot:
    solved = {(0, False): at_first}

    def solve(steps: int, is_reference: bool = False) -> np.ndarray:
        if (steps, is_reference) not in solved:
            x, tolerances = nudged if is_reference else rows, first.tightened(steps)
            # Tolerances below a model's rounding error fail slowly, so a few rows go first.
            if (
                steps > _REFERENCE + 1
                and model(x[:8], tolerances, fallback=False).failed.mean() > 0.5
            ):
                values = np.full((len(x), *nominal.shape), np.nan)
            else:
                batch = model(x, tolerances, fallback=False)
                is_retried = batch.failed.mean() > 0.5 and steps <= _REFERENCE + 1
                values = (model(x, tolerances) if is_retried else batch).values
            solved[steps, is_reference] = values
        return solved[steps, is_reference]

    def compare(steps: int, limit: int) -> Pilot:
        tight = solve(limit), solve(limit + _REFERENCE, True)
        return Pilot(nominal, solve(steps), *tight, first.tightened(steps))

    # Every output is settled by a nearby reference, or else the search goes to the limit.
    pilot = compare(0, 1)
    accuracy = pilot.accuracy(view)
    if accuracy.error.max() <= AIM and (accuracy.noise <= accuracy.rounding).all():
        return pilot
    limit = _TIGHTEST
    while limit > 1 and np.isnan(solve(limit + _REFERENCE, True)).mean() > 0.5:
        limit -= 1
    for steps in range(limit + 1):
        pilot = compare(steps, limit)
        if pilot.accuracy(view).error.max() <= AIM:
            break
    return pilot
