"""The total effect of all the parameters that a screening would fix, as one group: 2n runs."""

import numpy as np

from gsadist.errors import InputError, listing
from gsadist.methods.base import Arrays, Method, Terms, Tile, moments, variance
from gsadist.methods.options import Analysis
from gsadist.priors.factors import Factor, Factors


class Confirm(Method):
    design = "confirm"
    options = ("fixed",)
    runs = {"a": (), "ab": ("parameter",)}
    draws = ("a",)
    reported = converging = ("total",)

    def __init__(self, factors: Factors, analysis: Analysis):
        super().__init__(factors, analysis)
        names = factors.joint.names
        if not analysis.fixed or not set(analysis.fixed) <= set(names):
            raise InputError(f"analysis.fixed must list some of {listing(names)}.")
        members = tuple(names.index(name) for name in analysis.fixed)
        # Fixing a correlated parameter also cuts it off from what it shares with the others.
        self.redrawn = factors.owns[[bool({*f.members} & {*members}) for f in factors.list]].any(0)
        self.labels = {"parameter": ["fixed"]}
        self.judged = [Factor("fixed", "group", (), members)]

    def rows(self, tile: Tile, attempt: int = 0) -> Arrays:
        a, b = self.matrices(tile, 2)
        mixed = np.where(self.redrawn, b, a)[:, None]
        return {"a": self.factors.values(a), "ab": self.factors.values(mixed)}

    def terms(self, y: Arrays, tile: Tile) -> Terms:
        yield from moments(y["a"], y["ab"][:, 0])
        yield "change²", (y["ab"] - y["a"][:, None]) ** 2

    def estimate(self, mean: Arrays, count: np.ndarray) -> Arrays:
        return {"total": mean["change²"] / (2 * variance(mean))}
