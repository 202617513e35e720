"""Shapley effects (Owen 2014; Song, Nelson & Staum 2016), which sum to 1 under any dependence.

With Y_u a run that keeps the factors u of run A, Var(E[Y | u]) = V - mean (Y - Y_u)² / 2. Few
factors use every subset; more use one random order of the factors for each base sample.
"""

from math import comb

import numpy as np

from gsadist.methods.base import Arrays, Terms, Tile, moments, variance
from gsadist.methods.kucherenko import Conditional
from gsadist.methods.options import Analysis
from gsadist.methods.sequence import uniforms
from gsadist.priors.factors import Factors

MOST_FOR_ALL_SUBSETS = 6
_STREAM = 2


class Shapley(Conditional):
    design = "shapley"
    reported = converging = ("shapley",)

    def __init__(self, factors: Factors, analysis: Analysis):
        super().__init__(factors, analysis)
        self.k = k = len(factors.list)
        self.exact = 1 < k <= MOST_FOR_ALL_SUBSETS
        self.runs = {"a": (), "b": (), "kept": ("subset" if self.exact else "parameter",)}
        if self.exact:
            self.subsets = (np.arange(2**k)[:, None] >> np.arange(k) & 1).astype(bool)
            names = np.array(factors.labels)
            self.labels["subset"] = ["+".join(names[subset]) for subset in self.subsets[1:-1]]
        else:
            self.runs["redrawn_block"] = ("block",)

    def _ranks(self, tile: Tile) -> np.ndarray:
        """(sample, factor): each factor's place in that sample's order."""
        return uniforms(self.seed, _STREAM, tile.start, tile.stop, self.k).argsort().argsort()

    def rows(self, tile: Tile, attempt: int = 0) -> Arrays:
        a, b = self.pair(tile)
        owner = self.factors.owns.argmax(axis=0)
        if self.exact:
            rows = {"kept": self.redraw(a, b, self.subsets[1:-1, owner])}
        else:
            ranks = self._ranks(tile)
            rows = {
                "kept": self.redraw(a, b, ranks[:, None, owner] <= ranks[:, :, None]),
                "redrawn_block": self.redraw(a, b, self.without(self.judged)),
            }
        return {"a": self.factors.settle(a), "b": self.factors.settle(b)} | rows

    def terms(self, y: Arrays, tile: Tile) -> Terms:
        a, b, k = y["a"][:, None], y["b"][:, None], self.k
        yield from moments(y["a"], y["b"])
        if self.exact:
            lost = (a - np.concatenate([b, y["kept"], a], axis=1)) ** 2
            sizes = self.subsets.sum(axis=1)
            shares = [
                sum(
                    (lost[:, u] - lost[:, u | 1 << i]) / (k * comb(k - 1, sizes[u]))
                    for u in np.flatnonzero(~self.subsets[:, i])
                )
                for i in range(k)
            ]
            yield "share", np.stack(shares, axis=1)
            others = self.without(self.judged)[:, [f.members[0] for f in self.factors.list]]
            yield "block²", lost[:, others @ (1 << np.arange(k))]
        else:
            ranks = self._ranks(tile)[..., None]
            chain = np.take_along_axis(y["kept"], ranks.argsort(axis=1), axis=1)
            lost = (a - np.concatenate([b, chain], axis=1)) ** 2
            yield "share", np.take_along_axis(-np.diff(lost, axis=1), ranks, axis=1)
            yield "block²", (a - y["redrawn_block"]) ** 2

    def estimate(self, mean: Arrays, count: np.ndarray) -> Arrays:
        return {
            "shapley": mean["share"] / mean["share"].sum(axis=1, keepdims=True),
            "block_total": mean["block²"] / (2 * variance(mean)),
        }
