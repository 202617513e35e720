"""Sobol' indices from matrices A, B and A_B, which is A with one factor from B: n(k + 2) runs.

Three estimators read the same runs: Saltelli et al. (2010), Jansen (1999), and Homma & Saltelli
(1996). Second-order indices (Saltelli 2002) need B_A too.
"""

import numpy as np

from gsadist.errors import InputError
from gsadist.methods.base import Arrays, Method, Terms, Tile, moments, variance
from gsadist.methods.options import Analysis
from gsadist.priors.factors import Factors

ESTIMATORS = ("sobol", "jansen", "homma-saltelli")
_MOST_PAIRED = 200


class Sobol(Method):
    design = "sobol"
    options = ("second_order",)
    runs = {"a": (), "b": (), "ab": ("parameter",)}
    draws = ("a", "b")

    def __init__(self, factors: Factors, analysis: Analysis):
        super().__init__(factors, analysis)
        if analysis.second_order:
            names = factors.labels
            if not 2 <= len(names) <= _MOST_PAIRED:
                raise InputError(
                    f"Second-order indices need 2 to {_MOST_PAIRED} factors, not {len(names)}."
                )
            self.pairs = np.triu_indices(len(names), 1)
            self.labels["pair"] = [
                f"{names[i]}:{names[j]}" for i, j in zip(*self.pairs, strict=True)
            ]
            self.runs = self.runs | {"ba": ("parameter",)}
            self.extras = {"second": "pair"}

    def rows(self, tile: Tile, attempt: int = 0) -> Arrays:
        a, b = self.matrices(tile, 2)
        rows = {"a": self.factors.values(a), "b": self.factors.values(b), "ab": self.swap(a, b)}
        return rows | ({"ba": self.swap(b, a)} if "ba" in self.runs else {})

    def terms(self, y: Arrays, tile: Tile) -> Terms:
        a, b = y["a"][:, None], y["b"][:, None]
        change = y["ab"] - a
        yield from moments(y["a"], y["b"])
        yield "change", change
        yield "b change", b, change
        yield "change²", change, change
        if self.analysis.method != "sobol":
            yield from (("a", a), ("b", b), ("aa", a * a), ("bb", b * b), ("ab", a * b))
            yield "a change", a, change
        if "ba" in y:
            # Products of differences, so that a factor without effect has no interaction at all.
            i, j = self.pairs
            back = y["ba"] - b
            yield "pair", (back[:, i] * change[:, j] + back[:, j] * change[:, i]) / 2

    def estimate(self, mean: Arrays, count: np.ndarray) -> Arrays:
        v, centre, change = variance(mean), mean["y"], mean["change"]
        main, total = mean["b change"] - centre * change, mean["change²"] / 2
        if self.analysis.method == "jansen":
            # V - mean (B - A_B)² / 2, with A_B = A + change.
            apart = mean["aa"] - 2 * mean["ab"] + mean["bb"]
            main = v - apart / 2 + mean["b change"] - mean["a change"] - total
        elif self.analysis.method == "homma-saltelli":
            main = main + mean["ab"] - centre * (mean["a"] + mean["b"] - centre)
            own = mean["aa"] - centre * (2 * mean["a"] - centre)
            total = v - own - (mean["a change"] - centre * change)
        indices = {"main": main / v, "total": total / v}
        return indices | ({"second": mean["pair"] / v} if "pair" in mean else {})
