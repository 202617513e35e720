"""What a method supplies: its runs, the terms to average over them, and its estimator.

Shared code does the rest: solving, storing, summing terms in blocks, and resampling the blocks.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gsadist.methods import bootstrap
from gsadist.methods.options import Analysis
from gsadist.methods.sequence import sobol_points
from gsadist.priors.factors import Factor, Factors

Arrays = dict[str, np.ndarray]
#: A term is an array, or two whose product it is, which is summed without being formed.
Terms = Iterator[tuple[str, np.ndarray] | tuple[str, np.ndarray, np.ndarray]]


class Tile(NamedTuple):
    """Units `start:stop` along a method's axis and, if its units are split, one part of them."""

    start: int
    stop: int
    part: int | None = None


class Method(ABC):
    """A design and its estimator. Arrays of runs have dimensions (axis, *runs[name], ...)."""

    #: Methods with the same design can read each other's stores.
    design: str
    #: The dimension along which a store grows.
    axis = "sample"
    #: A dimension along which each unit is stored in parts, if it is large.
    split: str | None = None
    #: How many times a unit with a failed run is drawn.
    attempts = 1
    #: The options that shape the design, besides the seed.
    options: tuple[str, ...] = ()
    #: Name -> the dimensions after `axis`.
    runs: dict[str, tuple[str, ...]]
    #: The sets of runs that are plain draws from the priors.
    draws: tuple[str, ...] = ()
    #: The indices that are reported for each factor, and those whose intervals must converge.
    reported: tuple[str, ...] = ("main", "total")
    converging: tuple[str, ...] = ("main", "total")
    #: Other indices -> their dimension, or None if there is one for each output.
    extras: dict[str, str | None] = {}
    #: Indices in the output's units.
    dimensional: tuple[str, ...] = ()
    #: The indices that screening compares with the cut-off, and the default cut-off.
    screened: tuple[str, ...] = ("total",)
    cutoff = 0.05
    first_count = 256

    def __init__(self, factors: Factors, analysis: Analysis):
        self.factors, self.analysis, self.seed = factors, analysis, analysis.seed
        #: Each dimension's labels, or its length if it has none.
        self.labels: dict[str, list[str] | int] = {"parameter": factors.labels}
        #: The factors that `screened` indices belong to.
        self.judged: list[Factor] = factors.list

    @abstractmethod
    def rows(self, tile: Tile, attempt: int = 0) -> Arrays:
        """Each set's parameter values, with parameters last."""

    @abstractmethod
    def terms(self, y: Arrays, tile: Tile) -> Terms:
        """Terms (unit, factor or 1, output) from outputs `y`, which are near 0 and of size 1."""

    @abstractmethod
    def estimate(self, mean: Arrays, count: np.ndarray) -> Arrays:
        """Indices (resample, factor, output) from the terms' means over `count` units."""

    def summarise(self, sums: Arrays, counts: np.ndarray) -> Arrays:
        """Indices with `_low` and `_high`, from each block's sums of terms and count of units."""
        return bootstrap.intervals(self.estimate, sums, counts, self.seed)

    def widening(self, name: str, indices: Arrays) -> tuple[Any, Any]:
        """How far a known bias has moved an interval's ends, which more runs do not change."""
        return 0, 0

    def block_length(self, count: int) -> int:
        return bootstrap.block_length(count)

    def resolution(self, count: int) -> float:
        """The least probability of a parameter's value that `count` units are sure to try."""
        return 4 / (count * (self.size("sample") if self.split else 1))

    def schedule(self) -> list[int]:
        """The counts of units to try in turn, until the indices converge."""
        if self.analysis.samples:
            return [self.analysis.samples]
        return doubling(self.first_count, self.analysis.max_samples)

    @property
    def grows(self) -> bool:
        """Whether the count is left to convergence."""
        return self.analysis.samples is None

    def identity(self) -> dict[str, Any]:
        keys = {option: getattr(self.analysis, option) for option in self.options}
        return {"design": self.design, "seed": self.seed, "factors": self.factors.list} | keys

    def size(self, dim: str) -> int:
        labels = self.labels[dim]
        return labels if isinstance(labels, int) else len(labels)

    def dimension(self, index: str) -> str | None:
        """The dimension of an index, or of one end of its interval."""
        return self.extras.get(index_of(index), "parameter")

    @property
    def runs_per_unit(self) -> int:
        return sum(int(np.prod([self.size(dim) for dim in dims])) for dims in self.runs.values())

    @property
    def widest_term(self) -> int:
        return max(self.size(dim) for dim in ("parameter", *self.extras.values()) if dim)

    def matrices(self, tile: Tile, count: int) -> list[np.ndarray]:
        """Independent matrices of coordinates (sample, column), cut from one Sobol' sequence."""
        width = self.factors.width
        u = sobol_points(self.seed, tile.start, tile.stop, count * width)
        return list(self.factors.coordinates(u.reshape(-1, count, width)).swapaxes(0, 1))

    def swap(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Values (sample, factor, parameter): `a` with each factor in turn taken from `b`."""
        owns = self.factors.owns
        mixed = np.repeat(a[:, None], len(owns), axis=1)
        factor, column = np.nonzero(owns)
        mixed[:, factor, column] = b[:, column]
        return self.factors.values(mixed)


def index_of(name: str) -> str:
    """The index that `name` is, or is one end of the interval of."""
    return name.removesuffix("_low").removesuffix("_high")


def doubling(first: int, last: int) -> list[int]:
    return [first << i for i in range(32) if first << i < last] + [last]


def moments(*samples: np.ndarray) -> Terms:
    """The terms that `variance` reads, pooled over independent samples (unit, output)."""
    yield "y", sum(samples)[:, None] / len(samples)  # type: ignore[index]
    yield "yy", sum(y * y for y in samples)[:, None] / len(samples)  # type: ignore[index]


def variance(mean: Arrays) -> np.ndarray:
    spread = mean["yy"] - mean["y"] ** 2
    return np.where(spread > 1e-13 * mean["yy"], spread, np.nan)
