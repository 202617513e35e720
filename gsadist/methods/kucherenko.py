"""Indices under dependence by conditional sampling (Kucherenko, Tarantola & Annoni 2012).

Main may exceed total, and a total of 0 does not make a parameter safe to fix, so each correlated
block is also redrawn as a whole, for screening.
"""

from collections.abc import Iterable

import numpy as np

from gsadist.methods.base import Arrays, Method, Terms, Tile, moments, variance
from gsadist.methods.options import Analysis
from gsadist.priors.factors import Factor, Factors
from gsadist.priors.joint import mix


class Conditional(Method):
    """Designs that keep some factors of run A and redraw the rest, given those, from run B."""

    draws = ("a", "b")

    def __init__(self, factors: Factors, analysis: Analysis):
        super().__init__(factors, analysis)
        joint = factors.joint
        grouped = {i for factor in factors.list if factor.part == "group" for i in factor.members}
        blocks = [block for block in factors.blocks if block[0] not in grouped]
        inside = {i for block in blocks for i in block}
        #: The sets of parameters that are independent of each other, correlated blocks first.
        self.judged = [Factor(joint.label(b), "block", tuple(b), tuple(b)) for b in blocks]
        self.judged += [factor for factor in factors.list if factor.members[0] not in inside]
        self.labels["block"] = [factor.label for factor in self.judged]
        self.extras = {"block_total": "block"}
        self.screened = ("block_total",)

    def pair(self, tile: Tile) -> list[np.ndarray]:
        return [self.factors.scores(x) for x in self.matrices(tile, 2)]

    def without(self, factors: Iterable[Factor]) -> np.ndarray:
        """(factor, parameter): True but for that factor's members."""
        return np.array([~np.isin(np.arange(self.factors.width), f.members) for f in factors])

    def redraw(self, a: np.ndarray, b: np.ndarray, keep: np.ndarray) -> np.ndarray:
        """Values (sample, run, parameter), where `keep` is ([sample,] run, parameter)."""
        keep = np.broadcast_to(keep, (len(a), *keep.shape[-2:]))
        z = np.where(keep, a[:, None], b[:, None])
        for block in map(np.array, self.factors.blocks):
            r = self.factors.joint.within(list(block))
            packed = np.packbits(keep[..., block], axis=-1).reshape(-1, (len(block) + 7) // 8)
            keys = np.ascontiguousarray(packed).view(f"V{packed.shape[1]}").ravel()
            order = np.argsort(keys, kind="stable")
            ordered = keys[order]
            for same in np.split(order, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1):
                sample, run = np.divmod(same, keep.shape[1])
                kept = keep[sample[0], run[0], block]
                if kept.any() and not kept.all():
                    # Shifting B by its regression on the kept scores conditions it on A's.
                    slopes = np.linalg.solve(r[np.ix_(kept, kept)], r[np.ix_(kept, ~kept)]).T
                    gap = a[np.ix_(sample, block[kept])] - b[np.ix_(sample, block[kept])]
                    z[sample[:, None], run[:, None], block[~kept]] += mix(gap, slopes)
        return self.factors.settle(z)


class Kucherenko(Conditional):
    design = "kucherenko"
    runs = {"a": (), "b": (), "kept": ("parameter",), "redrawn": ("parameter",)}

    def __init__(self, factors: Factors, analysis: Analysis):
        super().__init__(factors, analysis)
        self.blocks = [factor for factor in self.judged if factor.part == "block"]
        self.alone = [factors.list.index(factor) for factor in self.judged[len(self.blocks) :]]
        if self.blocks:
            self.labels["correlated"] = [factor.label for factor in self.blocks]
            self.runs = self.runs | {"redrawn_block": ("correlated",)}

    def rows(self, tile: Tile, attempt: int = 0) -> Arrays:
        a, b = self.pair(tile)
        others = self.without(self.factors.list)
        rows = {"kept": self.redraw(a, b, ~others), "redrawn": self.redraw(a, b, others)}
        if self.blocks:
            rows["redrawn_block"] = self.redraw(a, b, self.without(self.blocks))
        return {"a": self.factors.settle(a), "b": self.factors.settle(b)} | rows

    def terms(self, y: Arrays, tile: Tile) -> Terms:
        a, gain = y["a"][:, None], y["kept"] - y["b"][:, None]
        whole = [y["redrawn_block"]] if self.blocks else []
        yield from moments(y["a"], y["b"])
        yield "gain", gain
        yield "a gain", a, gain
        yield "change²", (a - y["redrawn"]) ** 2
        yield "block²", (a - np.concatenate([*whole, y["redrawn"][:, self.alone]], axis=1)) ** 2

    def estimate(self, mean: Arrays, count: np.ndarray) -> Arrays:
        v = variance(mean)
        return {
            "main": (mean["a gain"] - mean["y"] * mean["gain"]) / v,
            "total": mean["change²"] / (2 * v),
            "block_total": mean["block²"] / (2 * v),
        }
