"""The joint distribution: marginal priors tied by a Gaussian copula."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from gsadist.errors import InputError, listing, suggest
from gsadist.priors.distributions import Prior
from gsadist.schema import Record

_EDGE = 2.0**-53


class Correlation(Record):
    """Of the normal scores: one `rho` for every pair in `between`, or a whole `matrix`."""

    between: tuple[str, ...] = Field(min_length=2)
    rho: float | None = None
    matrix: tuple[tuple[float, ...], ...] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        names, size = listing(self.between), len(self.between)
        if len(set(self.between)) < size:
            raise InputError(f"`between` names a parameter twice: {names}. Remove one.")
        if (self.rho is None) == (self.matrix is None):
            raise InputError(f"The correlation of {names} needs either `rho` or `matrix`.")
        if self.matrix is not None:
            if len(self.matrix) != size or any(len(row) != size for row in self.matrix):
                raise InputError(f"The matrix of {names} needs {size} rows of {size} numbers.")
            matrix = np.array(self.matrix)
            if not np.allclose(matrix, matrix.T) or not np.allclose(np.diag(matrix), 1):
                raise InputError(
                    f"The matrix of {names} must be symmetric, with 1 on its diagonal. "
                    "Give correlations, not covariances."
                )
        for a, b, rho in self.pairs():
            if abs(rho) >= 1:
                raise InputError(
                    f"The correlation of {a} and {b} is {rho:g}, but must lie strictly between "
                    "-1 and 1. If one fixes the other, define it so in the model."
                )
        return self

    def pairs(self) -> list[tuple[str, str, float]]:
        return [
            (a, b, self.matrix[i][j] if self.matrix else self.rho or 0.0)
            for (i, a), (j, b) in combinations(enumerate(self.between), 2)
        ]


class Joint:
    """`blocks` lists the sets of parameters, by position, that correlations connect."""

    def __init__(self, priors: Mapping[str, Prior], correlations: Sequence[Correlation] = ()):
        self.names, self.priors = list(priors), list(priors.values())
        self.matrix = np.eye(len(priors))
        position = {name: i for i, name in enumerate(priors)}
        seen: set[frozenset[str]] = set()
        linked = {i: {i} for i in range(len(priors))}
        for a, b, rho in (pair for entry in correlations for pair in entry.pairs()):
            for name in (a, b):
                if name not in position:
                    raise InputError(
                        f"correlations: {name!r} has no prior in [parameters]. "
                        f"{suggest(name, priors)}"
                    )
            if frozenset((a, b)) in seen:
                raise InputError(f"correlations: {a} and {b} are given twice. Keep one.")
            seen.add(frozenset((a, b)))
            i, j = position[a], position[b]
            self.matrix[i, j] = self.matrix[j, i] = rho
            if rho and linked[i] is not linked[j]:
                merged = linked[i] | linked[j]
                linked |= dict.fromkeys(merged, merged)
        for entry in correlations:
            # A pair declared with 0 stays a block, so that a sweep over rho keeps its labels.
            pair = {position[name] for name in entry.between}
            if len(pair) == 2 and all(len(linked[i]) == 1 for i in pair):
                linked |= dict.fromkeys(pair, pair)
        self.blocks = [sorted(b) for i, b in linked.items() if len(b) > 1 and i == min(b)]
        for block in self.blocks:
            smallest = np.linalg.eigvalsh(self.within(block))[0]
            if smallest < 1e-10:
                raise InputError(
                    f"correlations: those among {listing(self.names[i] for i in block)} "
                    "contradict each other: their matrix is not positive definite (smallest "
                    f"eigenvalue {smallest:.2g}). Pairs left out count as 0; give them, or "
                    "weaken the strongest."
                )

    def within(self, block: Sequence[int]) -> np.ndarray:
        return self.matrix[np.ix_(block, block)]

    def label(self, block: Sequence[int]) -> str:
        return "+".join(self.names[i] for i in block)

    def value(self, parameter: int, score: np.ndarray) -> np.ndarray:
        """A parameter's values at normal scores."""
        from scipy.special import ndtr

        return self.priors[parameter].quantile(np.clip(ndtr(score), _EDGE, 1 - _EDGE))

    def loadings(self, block: Sequence[int]) -> np.ndarray | None:
        """The loadings of one latent factor that reproduces a block, or None if there is none."""
        r = self.within(block)
        if len(block) == 2:
            squares = np.full(2, abs(r[0, 1]))
        elif (r == 0).any():
            return None
        else:
            i = np.arange(len(block))
            j, k = (i + 1) % len(i), (i + 2) % len(i)
            squares = r[i, j] * r[i, k] / r[j, k]
        if (squares < 0).any() or (squares > 1 + 1e-12).any():
            return None
        loadings = np.sqrt(np.minimum(squares, 1)) * np.sign(r[0])
        implied = np.outer(loadings, loadings)
        np.fill_diagonal(implied, 1)
        return loadings if np.allclose(implied, r, rtol=0, atol=1e-6) else None


def mix(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`scores @ weights.T`, rounded the same way whatever the number of rows, unlike BLAS."""
    total = np.zeros((*scores.shape[:-1], len(weights)))
    for j in range(weights.shape[1]):
        total += scores[..., j, None] * weights[:, j]
    return total
