"""Convergence and verdicts, from each index's maximum over all outputs."""

import math
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from gsadist.analysis.reading import Context, Indices
from gsadist.methods.base import Arrays, Method
from gsadist.methods.options import Rule
from gsadist.models.ode import OdeModel

#: The widest interval allowed in a converged analysis (Sarrazin et al. 2016).
CONVERGED_BELOW = 0.1
INFLUENTIAL, UNDECIDED, NEGLIGIBLE = "influential", "undecided", "negligible"
#: If equations use a parameter that has changed no run, runs go on until they resolve this.
_RARE = 1e-3
_PLACE = ("scenario", "compound", "time", "metric")


class Convergence(NamedTuple):
    """The widest interval, and whose it is. With no defined output its width is 0."""

    width: float
    where: str

    @property
    def converged(self) -> bool:
        return self.width < CONVERGED_BELOW


def _flat(arrays: Arrays, name: str) -> np.ndarray:
    return arrays[name].reshape(len(arrays[name]), -1)


def _bound(arrays: Arrays, name: str, end: str) -> np.ndarray:
    """One end of an interval: infinite if a defined index has none, NaN if it is undefined."""
    estimate, bound = _flat(arrays, name), _flat(arrays, f"{name}_{end}")
    unbounded = -np.inf if end == "low" else np.inf
    return np.where(np.isnan(estimate), np.nan, np.where(np.isnan(bound), unbounded, bound))


def _largest(x: np.ndarray) -> np.ndarray:
    return np.fmax.reduce(x, axis=1)


def convergence(context: Context, indices: Indices) -> Convergence:
    worst = Convergence(0.0, "")
    for name in context.method.converging:
        widths = _bound(indices.arrays, name, "high") - _bound(indices.arrays, name, "low")
        bias = sum(context.method.widening(name, indices.arrays))
        widths -= np.broadcast_to(bias, indices.arrays[name].shape).reshape(widths.shape)
        widths = np.where(np.isnan(widths), 0, widths)
        if widths.max() > worst.width:
            factor, output = np.unravel_index(widths.argmax(), widths.shape)
            label = context.method.labels["parameter"][factor]  # type: ignore[index]
            where = f"{name} of {label} on {context.view.layout.describe(int(output))}"
            worst = Convergence(float(widths.max()), where)
    return worst


def _untried(context: Context) -> list[str]:
    """Parameters with a value so rare that the runs may not have met it."""
    least = context.method.resolution(context.count)
    return [name for name, prior in context.study.parameters.items() if prior.rarest < least]


def has_seen_enough(context: Context, indices: Indices) -> bool:
    """Narrow intervals are not enough: they say nothing of what no run has met yet."""
    method, used = context.method, context.store.attributes["used"]
    if method.resolution(2 * context.count) == method.resolution(context.count):
        return True
    still = _largest(abs(_flat(indices.arrays, method.screened[0]))) == 0
    silent = any(used[i] for f in compress(method.judged, still) for i in f.members)
    if silent and isinstance(context.study.model, OdeModel):
        return method.resolution(context.count) <= _RARE and not _untried(context)
    return not _untried(context)


def factor_verdicts(method: Method, arrays: Arrays, cutoff: float, rule: Rule) -> list[str]:
    """One for each of `method.judged`."""
    if rule == "total":
        low, high = (
            np.fmax.reduce([_largest(_bound(arrays, name, end)) for name in method.screened])
            for end in ("low", "high")
        )
    else:
        scores = [_flat(arrays, name) for name in method.screened]
        with np.errstate(all="ignore"):
            if "sigma" in arrays:
                sigma = _flat(arrays, "sigma")
                scores = [scores[0], sigma / np.fmax.reduce(sigma, axis=0)]
            elif method.screened == ("total",) and "main" in arrays:
                scores = [_flat(arrays, "main"), scores[0] - _flat(arrays, "main")]
        low = np.fmax.reduce([_largest(score) for score in scores])
        high = np.nextafter(low, -np.inf)
    return np.where(
        low > cutoff, INFLUENTIAL, np.where(high < cutoff, NEGLIGIBLE, UNDECIDED)
    ).tolist()


def columns(context: Context) -> dict[str, type]:
    """What `screen` gives for each parameter, and its type."""
    method, layout = context.method, context.view.layout
    lead = method.screened[0]
    others = [name for name in method.reported if name != lead and name not in method.dimensional]
    numbers = [lead, f"{lead}_low", f"{lead}_high", *others]
    numbers += ["interaction"] * (method.screened == ("total",) and "main" in others)
    numbers += [f"shared_{lead}"] * bool(method.factors.loadings)
    place = [key for key in _PLACE if key != "scenario" or layout.scenarios]
    keys = ("verdict", *numbers, *place, "factor", "note")
    return {key: float if key in (*numbers, "time") else object for key in keys}


def screen(context: Context, cutoff: float, rule: Rule, indices: Indices) -> Arrays:
    """Columns with one entry for each parameter of the study, in its order."""
    method, arrays = context.method, indices.arrays
    lead = method.screened[0]
    verdicts = factor_verdicts(method, arrays, cutoff, rule)
    maxima = {name: _largest(_flat(arrays, name)) for name in arrays if arrays[name].ndim == 4}
    maxima |= {f"{lead}_{end}": _largest(_bound(arrays, lead, end)) for end in ("low", "high")}
    if "main" in arrays:
        maxima["interaction"] = _largest(_flat(arrays, "total") - _flat(arrays, "main"))
    others = [key for key in (*method.reported, "interaction") if key in maxima and key != lead]
    peaks = np.nan_to_num(_flat(arrays, lead), nan=-np.inf).argmax(axis=1)
    judged = {i: j for j, f in enumerate(method.judged) if f.part != "shared" for i in f.members}
    shared = {i: j for j, f in enumerate(method.judged) if f.part == "shared" for i in f.members}
    own = {i: j for j, f in enumerate(method.factors.list) if f.part != "shared" for i in f.members}

    doubts = dict.fromkeys(_untried(context), "has a value too rare for these runs")
    doubts |= dict.fromkeys(indices.suspects, "predicts failed runs")
    rows = []
    for i, name in enumerate(context.study.parameters):
        row: dict[str, Any] = {"verdict": UNDECIDED, "note": "not tested"}
        if i in judged:
            j = judged[i]
            factor = method.judged[j]
            row = {"verdict": verdicts[j], "factor": factor.label, "note": ""}
            row |= {key: maxima[key][own[i]] for key in others}
            row |= {key: maxima[key][j] for key in (lead, f"{lead}_low", f"{lead}_high")}
            if row[lead] > 0:
                row |= context.view.layout.locate(int(peaks[j]))
            if math.isnan(row[lead]):
                row["note"] = "no output varies"
            elif factor.part == "block":
                row["note"] = f"judged with all of {factor.label}"
            elif factor.part == "group" and len(factor.members) > 1:
                row["note"] = f"judged only as part of {factor.label}"
                row["verdict"] = UNDECIDED if verdicts[j] == INFLUENTIAL else verdicts[j]
        if i in shared:
            label = method.judged[shared[i]].label
            row[f"shared_{lead}"] = maxima[lead][shared[i]]
            row["note"] = f"indices are of its unique part; it shares {label}"
            if row["verdict"] == NEGLIGIBLE and verdicts[shared[i]] != NEGLIGIBLE:
                row |= {"verdict": UNDECIDED, "note": f"matters, if at all, through {label}"}
        if name in doubts:
            row |= {"verdict": UNDECIDED} if row["verdict"] == NEGLIGIBLE else {}
            row["note"] = doubts[name]
        if not context.store.attributes["used"][i]:
            row |= {"verdict": NEGLIGIBLE, "note": "no output depends on it"}
        rows.append(row)
    return {
        key: np.array([row.get(key, np.nan if kind is float else "") for row in rows], kind)
        for key, kind in columns(context).items()
    }
