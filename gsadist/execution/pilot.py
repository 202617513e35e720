"""The pilot: a few runs, solved again far more tightly, that set the solver's tolerances.

Its three solutions are stored, so that any later transform can be judged without solving.
"""

import time
import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gsadist.errors import InputError
from gsadist.execution.simulator import Simulator, Tolerances, simulator
from gsadist.execution.view import View
from gsadist.methods.sequence import uniforms
from gsadist.models.batch import describe_failure
from gsadist.models.function import FunctionModel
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
_STREAM = 4


class Accuracy(NamedTuple):
    """Per output, as (scenario, compound, column)."""

    centre: np.ndarray
    scale: np.ndarray
    #: Solver error over spread; 0 for outputs that are noise.
    error: np.ndarray
    #: The largest error in outputs that vary only by rounding or solver error, else 0.
    noise: np.ndarray


@dataclass
class Pilot:
    """`values` are at the run's tolerances, `check` at tighter ones, `reference` at the tightest."""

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
        stacked = np.array([self.values, self.check, self.reference])
        values, check, reference = view.apply(
            stacked[:, np.isfinite(stacked).all(axis=(0, 2, 3, 4))]
        )
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            centre = np.nan_to_num(np.median(reference, axis=0), posinf=0, neginf=0)
            reach = np.nan_to_num(abs(reference - centre).max(axis=0, initial=0), posinf=0)
            rounding = ROUNDING * np.maximum(abs(centre), view.logged)
            scale = np.where(reach > rounding, reach, np.where(centre != 0, abs(centre), 1))
            spread = ((reference - centre) / scale).std(axis=0)
            run, limit = (
                np.sqrt((((x - reference) / scale) ** 2).mean(axis=0)) for x in (values, check)
            )
            # Without a solver, only an output that is all rounding error is noise.
            is_noise = (reach <= rounding) | (limit > (AIM if self.tolerances else 0.3) * spread)
            error = np.where(is_noise | (self.tolerances is None), 0, np.nan_to_num(run / spread))
            largest = abs(values - reference).max(axis=0, initial=0)
        return Accuracy(centre, scale, error, np.where(is_noise, largest, 0))

    def require_accuracy(self, view: View) -> None:
        error = self.accuracy(view).error
        if error.max() > ACCEPTED:
            raise InputError(
                f"The stored runs are too coarse for this transform and floor: solver error is "
                f"{error.max():.1%} of the spread of {view.layout.describe(int(error.argmax()))}. "
                "Raise the floor, or run the study with these settings into a new store."
            )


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
    if batch.failed.all():
        reason = describe_failure(int(batch.status[0]), batch.messages)
        raise InputError(
            f"All {count} trial runs failed: {reason}. Check the model and its priors."
        )
    if model.integrates:
        good = ~batch.failed
        pilot = _tighten(model, view, nominal, rows[good], nudged[good], first)
        rows = rows[good]
    else:
        started = time.perf_counter()
        reference = model(nudged, first).values
        seconds = min(seconds, (time.perf_counter() - started) / count)
        pilot = Pilot(nominal, batch.values, batch.values, reference)
    view.refuse_negative(np.fmin.reduce(pilot.reference, axis=0))
    pilot.used, pilot.seconds_per_run, pilot.failed = model.used, seconds, int(batch.failed.sum())
    if pilot.tolerances not in (None, first):
        started = time.perf_counter()
        model(rows, pilot.tolerances or first, retry=False)
        pilot.seconds_per_run = (time.perf_counter() - started) / len(rows)
    return pilot


def _tighten(
    model: Simulator,
    view: View,
    nominal: np.ndarray,
    rows: np.ndarray,
    nudged: np.ndarray,
    first: Tolerances,
) -> Pilot:
    solved: dict[tuple[int, bool], np.ndarray] = {}

    def solve(steps: int, is_reference: bool = False) -> np.ndarray:
        if (steps, is_reference) not in solved:
            x, tolerances = nudged if is_reference else rows, first.tightened(steps)
            batch = model(x, tolerances, retry=False)
            if batch.failed.mean() > 0.5 and steps <= _REFERENCE + 1:
                batch = model(x, tolerances)
            solved[steps, is_reference] = batch.values
        return solved[steps, is_reference]

    def compare(steps: int, limit: int) -> Pilot:
        tight = solve(limit), solve(limit + _REFERENCE, True)
        return Pilot(nominal, solve(steps), *tight, first.tightened(steps))

    # Every output is settled by a nearby reference, or else the search goes to the limit.
    pilot = compare(0, 1)
    accuracy = pilot.accuracy(view)
    rounding = ROUNDING * np.maximum(abs(accuracy.centre), view.logged)
    if accuracy.error.max() <= AIM and (accuracy.noise <= rounding).all():
        return pilot
    limit = _TIGHTEST
    while limit > 1 and np.isnan(solve(limit + _REFERENCE, True)).mean() > 0.5:
        limit -= 1
    candidates = (compare(steps, limit) for steps in range(limit + 1))
    return next(pilot for pilot in candidates if pilot.accuracy(view).error.max() <= AIM)
