"""The population model's prior, on the log scale.

    group value      ~ Normal(typical, between variance), truncated to the prior's bounds
    typical          ~ the parameter's prior
    between variance ~ inverse gamma

A typical value is held as its prior's normal score, and a group's value also as its own.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from gsadist.calibration.problem import Problem

#: Quantiles are interpolated from a table over these scores, since samplers ask very often.
_REACH, _POINTS = 8.0, 16_385


class Hierarchy:
    """Typical scores and log variances are (chain, parameter); groups (chain, group, parameter)."""

    def __init__(self, problem: Problem):
        problem.require_positive()
        k, priors = len(problem.names), problem.joint.priors
        grid = np.repeat(np.linspace(-_REACH, _REACH, _POINTS)[:, None], k, axis=1)
        self._table, self._offsets = np.log(problem.values(grid)).T.ravel(), np.arange(k) * _POINTS
        self.low = np.array([np.log(p.low) if p.low and p.low > 0 else -np.inf for p in priors])
        self.high = np.log([p.high or np.inf for p in priors])
        self.shape, self.scale = problem.options.between_variance
        self.cholesky = np.linalg.cholesky(problem.joint.matrix)
        self.precision = np.linalg.inv(problem.joint.matrix)

    def typical(self, scores: np.ndarray) -> np.ndarray:
        position = (np.clip(scores, -_REACH, _REACH - 1e-9) + _REACH) * (
            (_POINTS - 1) / (2 * _REACH)
        )
        index = position.astype(int)
        below, above = self._table[index + self._offsets], self._table[index + self._offsets + 1]
        return below + (position - index) * (above - below)

    def spread(self, scores: np.ndarray, log_variance: np.ndarray) -> np.ndarray:
        """Stacked, with an axis for groups: mean, sd, the probability below and within bounds."""
        mean, sd = self.typical(scores), np.exp(log_variance / 2)
        below = ndtr((self.low - mean) / sd)
        return np.array([mean, sd, below, ndtr((self.high - mean) / sd) - below])[:, :, None]

    @staticmethod
    def group_values(spread: np.ndarray, scores: np.ndarray) -> np.ndarray:
        mean, sd, below, within = spread
        return mean + sd * ndtri(np.clip(below + within * ndtr(scores), 1e-300, 1 - 1e-16))

    @staticmethod
    def group_scores(spread: np.ndarray, values: np.ndarray) -> np.ndarray:
        mean, sd, below, within = spread
        return ndtri(np.clip((ndtr((values - mean) / sd) - below) / within, 1e-300, 1 - 1e-16))

    @staticmethod
    def log_density(spread: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Of all groups' values. The truncation's constant depends on mean and sd, so it stays."""
        mean, sd, _, within = spread
        return -(((values - mean) / sd) ** 2 / 2 + np.log(sd * within)).sum(axis=1)

    def log_variance_prior(self, log_variance: np.ndarray) -> np.ndarray:
        return -self.shape * log_variance - self.scale * np.exp(-log_variance)

    def log_prior(self, scores: np.ndarray, log_variance: np.ndarray) -> np.ndarray:
        return (self.log_variance_prior(log_variance) - (scores @ self.precision) * scores / 2).sum(
            1
        )

    def draw(self, rng: np.random.Generator, count: int, groups: int) -> list[np.ndarray]:
        """Typical scores, log variances and group scores from the prior."""
        size = count, len(self.low)
        log_variance = np.log(self.scale / rng.gamma(self.shape, size=size))
        return [
            rng.standard_normal(size) @ self.cholesky.T,
            log_variance,
            rng.standard_normal((count, groups, size[1])),
        ]
