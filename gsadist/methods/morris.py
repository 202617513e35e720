"""Morris's elementary effects along trajectories (Campolongo et al. 2007): n(k + 1) runs."""

from functools import cached_property
from typing import Any

import numpy as np

from gsadist.errors import InputError, listing
from gsadist.methods.base import Arrays, Method, Terms, Tile
from gsadist.methods.options import Analysis
from gsadist.methods.sequence import uniforms
from gsadist.priors.factors import Factors

#: A jump of half the grid would miss any response whose period is a half, a quarter and so on.
DEFAULT_LEVELS, DEFAULT_JUMP = 16, 7
_STREAM = 3


class Morris(Method):
    design = "morris"
    options = ("levels", "jump", "grid", "candidates")
    #: `moved` is the run just after that factor's move.
    runs = {"start": (), "moved": ("parameter",)}
    reported = ("mu", "mu_star", "sigma", "mu_star_norm", "sigma_norm")
    converging = screened = ("mu_star_norm", "sigma_norm")
    dimensional = ("mu", "mu_star", "sigma")
    cutoff = 0.1
    first_count = 64

    def __init__(self, factors: Factors, analysis: Analysis):
        super().__init__(factors, analysis)
        self.levels = analysis.levels or DEFAULT_LEVELS
        self.jump = analysis.jump or (self.levels // 2 if analysis.levels else DEFAULT_JUMP)
        self.on_bounds = analysis.grid == "bounds"
        self.step = self.jump / (self.levels - self.on_bounds)
        self.single = factors.owns.sum(axis=1) == 1
        if self.jump >= self.levels:
            raise InputError(f"analysis.jump must be below `levels`, which is {self.levels}.")
        if analysis.candidates and not (analysis.samples or 1e9) < analysis.candidates:
            raise InputError("analysis.candidates needs `samples`, the fewer trajectories to keep.")
        if self.on_bounds:
            joint = factors.joint
            unfit = [
                name
                for name, prior in zip(joint.names, joint.priors, strict=True)
                if prior.high is None or prior.is_discrete or prior.low is None or
                (prior.is_log and prior.low <= 0)
            ] + [joint.label(block) for block in factors.blocks]  # fmt: skip
            if unfit:
                raise InputError(
                    'grid = "bounds" needs independent, continuous priors with `low` and `high`, '
                    f"unlike {listing(unfit)}. Use the default grid of quantiles."
                )

    def identity(self) -> dict[str, Any]:
        # Trajectories chosen for their spread cannot be extended.
        chosen = {"samples": self.analysis.samples} if self.analysis.candidates else {}
        return super().identity() | chosen

    def resolution(self, count: int) -> float:
        return max(1 / self.levels, super().resolution(count))

    def _plan(self, start: int, stop: int) -> list[np.ndarray]:
        """Each column's level before and after its move, and each factor's place in the order."""
        width = self.factors.width
        u = uniforms(self.seed, _STREAM, start, stop, 2 * width + len(self.single))
        lower = (u[:, :width] * (self.levels - self.jump)).astype(int)
        down = u[:, width : 2 * width] < 0.5
        ranks = u[:, 2 * width :].argsort().argsort()
        return [lower + self.jump * down, lower + self.jump * ~down, ranks]

    def _path(self, before: np.ndarray, after: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """(sample, factor, column): the point just after each factor's move."""
        moved = ranks[:, None, self.factors.owns.argmax(axis=0)] <= ranks[:, :, None]
        return np.where(moved, after[:, None], before[:, None])

    @cached_property
    def _most_spread(self) -> list[np.ndarray]:
        from SALib.sample.morris.local import LocalOptimisation

        count, k = self.analysis.candidates or 0, len(self.single)
        plan = before, _, ranks = self._plan(0, count)
        path = np.take_along_axis(self._path(*plan), ranks.argsort()[..., None], axis=1)
        points = np.concatenate([before[:, None], path], axis=1).reshape(count * (k + 1), -1)
        chosen = LocalOptimisation().find_local_maximum(
            points / self.levels, count, self.factors.width, self.analysis.samples, k
        )
        return [part[chosen] for part in plan]

    def _trajectories(self, tile: Tile) -> list[np.ndarray]:
        if self.analysis.candidates:
            return [part[tile.start : tile.stop] for part in self._most_spread]
        return self._plan(tile.start, tile.stop)

    @cached_property
    def _grid(self) -> np.ndarray:
        """Coordinates (level, column). Quantiles are the middles of equal slices, never 0 or 1."""
        if self.on_bounds:
            return np.column_stack([
                (np.geomspace if p.is_log else np.linspace)(p.low or 0, p.high or 0, self.levels)
                for p in self.factors.joint.priors
            ])  # fmt: skip
        u = (np.arange(self.levels) + 0.5) / self.levels
        return self.factors.coordinates(np.repeat(u[:, None], self.factors.width, axis=1))

    def rows(self, tile: Tile, attempt: int = 0) -> Arrays:
        *levels, ranks = self._trajectories(tile)
        before, after = (np.take_along_axis(self._grid, level, axis=0) for level in levels)
        values = self.factors.values
        return {"start": values(before), "moved": values(self._path(before, after, ranks))}

    def terms(self, y: Arrays, tile: Tile) -> Terms:
        before, after, ranks = self._trajectories(tile)
        chain = np.take_along_axis(y["moved"], ranks.argsort()[..., None], axis=1)
        steps = np.diff(chain, axis=1, prepend=y["start"][:, None])
        sign = np.sign(after - before)[:, self.factors.owns.argmax(axis=1), None]
        effect = np.take_along_axis(steps, ranks[..., None], axis=1) * (sign / self.step)
        yield from (("effect", effect), ("size", abs(effect)), ("square", effect, effect))

    def estimate(self, mean: Arrays, count: np.ndarray) -> Arrays:
        # A group's members move in different directions, so its effects have no sign.
        mu = np.where(self.single[:, None], mean["effect"], np.nan)
        sigma = np.sqrt(np.maximum(mean["square"] - mu**2, 0) * count / (count - 1))
        largest = mean["size"].max(axis=1, keepdims=True)
        return {
            "mu": mu,
            "mu_star": mean["size"],
            "sigma": sigma,
            "mu_star_norm": mean["size"] / largest,
            "sigma_norm": sigma / largest,
        }
