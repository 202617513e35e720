"""Sets analyses side by side: do they rank and screen the parameters alike, and at what cost?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import PurePath, PurePosixPath

import numpy as np
import pandas as pd

from gsadist.analysis.screening import INFLUENTIAL
from gsadist.errors import InputError
from gsadist.execution.location import StorePath
from gsadist.methods.options import Rule
from gsadist.workflow.results import Results, open_results

Source = Results | StorePath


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


def compare(
    stores: Sequence[Source] | Mapping[str, Source],
    cutoff: float | None = None,
    rule: Rule | None = None,
) -> Comparison:
    """Analyses are named by their keys, or else by their stores. Shared parameters are compared."""
    if isinstance(stores, str | Results | PurePath):
        stores = [stores]
    sources = list(stores.values()) if isinstance(stores, Mapping) else list(stores)
    opened = [open_results(x) for x in sources]
    urls = [results.store.location.url for results in opened]
    names = list(stores) if isinstance(stores, Mapping) else [PurePosixPath(u).stem for u in urls]
    named = dict(zip(names if len(set(names)) == len(names) else urls, opened, strict=True))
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
