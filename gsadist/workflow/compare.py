"""Sets analyses or fits side by side: do they agree, and at what cost?"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import PurePath, PurePosixPath
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from gsadist.analysis.screening import INFLUENTIAL
from gsadist.errors import InputError
from gsadist.execution.location import StorePath
from gsadist.methods.options import Rule
from gsadist.workflow.fit import Fit, open_fit
from gsadist.workflow.results import Results, open_results

Source = Results | StorePath
Opened = TypeVar("Opened", Results, Fit)


@dataclass(frozen=True)
class Comparison:
    results: dict[str, Results]
    #: (parameter, analysis): the maximum over outputs of the index that screening uses.
    maxima: pd.DataFrame
    verdicts: pd.DataFrame
    #: For each pair of analyses: correlations of the maxima, and overlap of the influential sets.
    pairs: pd.DataFrame

    def convergence(self) -> pd.DataFrame:
        """The widest interval against runs and solver time."""
        frames = {name: results.convergence() for name, results in self.results.items()}
        return pd.concat(frames, names=["analysis"])


def _named(stores: Any, open_one: Callable[[Any], Opened]) -> dict[str, Opened]:
    if isinstance(stores, Mapping):
        return {name: open_one(source) for name, source in stores.items()}
    is_one = isinstance(stores, str | PurePath | Results | Fit)
    opened = [open_one(source) for source in ([stores] if is_one else stores)]
    urls = [x.store.location.url for x in opened]
    for names in [PurePosixPath(url).stem for url in urls], urls:
        if len(set(names)) == len(names):
            return dict(zip(names, opened, strict=True))
    raise InputError("A store is given twice. To compare two readings of it, name them in a dict.")


def compare(
    stores: Sequence[Source] | Mapping[str, Source],
    cutoff: float | None = None,
    rule: Rule | None = None,
) -> Comparison:
    """Analyses are named by their keys, or else by their stores. Shared parameters are compared."""
    named = _named(stores, open_results)
    if len(named) < 2:
        raise InputError("A comparison needs two or more different stores.")
    tables = {name: results.screening(cutoff, rule) for name, results in named.items()}
    maxima = pd.DataFrame({n: tables[n][r.store.method.screened[0]] for n, r in named.items()})
    verdicts = pd.DataFrame({name: table.verdict for name, table in tables.items()})
    rows = []
    for a, b in combinations(named, 2):
        shared = maxima[[a, b]].dropna()
        first, second = (verdicts.loc[shared.index, name] == INFLUENTIAL for name in (a, b))
        both, either = int((first & second).sum()), int((first | second).sum())
        rows.append({
            "first": a,
            "second": b,
            "parameters": len(shared),
            **{kind: shared.corr(kind).iloc[0, 1] for kind in ("pearson", "spearman")},
            "influential_in_both": both,
            "only_first": " ".join(shared.index[first & ~second]),
            "only_second": " ".join(shared.index[second & ~first]),
            "jaccard": both / either if either else np.nan,
        })  # fmt: skip
    order = maxima.mean(axis=1).sort_values(ascending=False).index
    return Comparison(named, maxima.loc[order], verdicts.loc[order], pd.DataFrame(rows))


def compare_fits(stores: Sequence[Fit | StorePath] | Mapping[str, Fit | StorePath]) -> pd.DataFrame:
    """Fits to the same data, one a row: time, convergence, log-likelihood and each group's R²."""
    fits = _named(stores, open_fit)
    if len({_observed(fit) for fit in fits.values()}) > 1:
        raise InputError("These fits are to different values, so their likelihoods do not compare.")
    rows = []
    for fit in fits.values():
        goodness, state = fit.goodness(), fit.status()
        row = {key: state[key] for key in ("parameters", "seconds", "rhat", "ess")}
        row["log_likelihood"] = float(fit.group("sample_stats").total_log_likelihood.mean())
        rows.append(row | goodness.r2.add_prefix("r2 ").to_dict())
    return pd.DataFrame(rows, pd.Index(list(fits), name="fit"))


def _observed(fit: Fit) -> tuple[Any, ...]:
    """Times are rounded, since a trough is taken just before its dose."""
    data = fit.store.data
    times = (f"{time:.6g}" for time in data.time)
    return tuple(sorted(zip(data.value, times, data.censored, strict=True)))
