"""Metropolis-within-Gibbs moves on a team of population chains. Each solves one batch at most."""

import numpy as np

from gsadist.calibration.hierarchy import Hierarchy
from gsadist.calibration.problem import Problem
from gsadist.calibration.sampler import State


class Team:
    """Chains as arrays. Scores are normal scores under the prior; `values` are logarithms."""

    def __init__(
        self, problem: Problem, hierarchy: Hierarchy, state: State, rng: np.random.Generator
    ):
        self.problem, self.hierarchy, self.rng, self.heat = problem, hierarchy, rng, 1.0
        self.failed = state["failed"].copy()
        self.typical_scores, self.log_variance, self.group_scores, self.residual_scores = (
            state[name].copy()
            for name in ("typical_scores", "log_variance", "group_scores", "residual_scores")
        )
        self.refresh()

    def refresh(self) -> None:
        """Recompute all that follows from the state."""
        self.spread = self.hierarchy.spread(self.typical_scores, self.log_variance)
        self.variances = self.problem.residual_variances(self.residual_scores)
        self.values, self.predicted, self.fit = self._try(self.spread, self.group_scores)

    def state(self) -> State:
        names = ("typical_scores", "log_variance", "group_scores", "residual_scores", "failed")
        return {name: getattr(self, name) for name in names}

    def _try(self, spread: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, ...]:
        """Log values, log predictions, and each group's log-likelihood."""
        values = self.hierarchy.group_values(spread, groups)
        predicted, failed = self.problem.predict(np.exp(values))
        self.failed += failed
        fit = self.problem.log_likelihood(predicted, self.variances) @ self.problem.by_group
        return values, predicted, fit

    def _accepts(self, log_ratio: np.ndarray) -> np.ndarray:
        return -self.rng.standard_exponential(log_ratio.shape) < log_ratio

    def _informed(self, x: np.ndarray, axes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """A step that leaves a standard normal as it is, with its own length along each axis.

        Directions that the data do not constrain are drawn afresh (Cui, Law & Marzouk 2016).
        """
        along = (x[..., None, :] @ axes)[..., 0, :]
        along = np.sqrt(1 - steps**2) * along + steps * self.rng.standard_normal(x.shape)
        return (axes @ along[..., None])[..., 0]

    def move_groups(self, axes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Each group's whole vector; groups are independent given the population values."""
        groups = self._informed(self.group_scores, axes, steps)
        values, predicted, fit = self._try(self.spread, groups)
        taken = self._accepts(self.heat * (fit - self.fit))
        self.group_scores[taken], self.values[taken], self.fit[taken] = (
            groups[taken],
            values[taken],
            fit[taken],
        )
        np.copyto(self.predicted, predicted, where=taken[:, self.problem.group])
        return taken

    def move_typical(self, axes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """All typical values, with every group keeping its quantile."""
        cholesky = self.hierarchy.cholesky
        white = self.typical_scores @ self.hierarchy.precision @ cholesky
        typical = self._informed(white, axes, steps) @ cholesky.T
        spread = self.hierarchy.spread(typical, self.log_variance)
        return self._carry(typical, self.log_variance, spread, self.group_scores, 0)

    def shift(self, change: np.ndarray, lead: np.ndarray, ridge: np.ndarray) -> np.ndarray:
        """Typical scores and log variances by a symmetric `change`, groups keeping their quantiles.

        Where `ridge` is not 0, a group's value instead moves by that multiple of its move in the
        parameter `lead`, as Vmax must follow Km. That shear preserves volume.
        """
        hierarchy, k = self.hierarchy, self.typical_scores.shape[1]
        typical, log_variance = (
            self.typical_scores + change[:, :k],
            self.log_variance + change[:, k:],
        )
        prior = hierarchy.log_prior(typical, log_variance)
        prior -= hierarchy.log_prior(self.typical_scores, self.log_variance)
        spread, groups = hierarchy.spread(typical, log_variance), self.group_scores
        if (sheared := ridge != 0).any():
            moved = hierarchy.group_values(spread, groups) - self.values
            values = self.values + ridge[:, None] * moved[np.arange(len(lead)), :, lead][..., None]
            gain = hierarchy.log_density(spread, values) - hierarchy.log_density(
                self.spread, self.values
            )
            gain[((values <= hierarchy.low) | (values >= hierarchy.high)).any(axis=1)] = -np.inf
            prior += np.where(sheared, gain, 0).sum(axis=1)
            groups = np.where(sheared[:, None], hierarchy.group_scores(spread, values), groups)
        return self._carry(typical, log_variance, spread, groups, prior)

    def _carry(
        self,
        typical: np.ndarray,
        log_variance: np.ndarray,
        spread: np.ndarray,
        groups: np.ndarray,
        prior: np.ndarray | int,
    ) -> np.ndarray:
        values, predicted, fit = self._try(spread, groups)
        taken = self._accepts(self.heat * (fit - self.fit).sum(axis=1) + prior)
        if taken.any():
            self.typical_scores[taken], self.log_variance[taken] = (
                typical[taken],
                log_variance[taken],
            )
            self.values[taken], self.predicted[taken] = values[taken], predicted[taken]
            self.fit[taken], self.spread[:, taken] = fit[taken], spread[:, taken]
            self.group_scores[taken] = groups[taken]
        return taken

    def update_population(self, slopes: np.ndarray) -> None:
        """Typical values and variances given the groups, which needs no solve.

        `slopes` is roughly each log value's change with its score, and only sizes the steps.
        """
        hierarchy, rng, size = self.hierarchy, self.rng, self.typical_scores.shape
        count = len(self.problem.groups)
        # Correlated typical values depend on each other, so one of each block moves at a time.
        free = np.ones(size[1], bool)
        for block in self.problem.joint.blocks:
            free[block] = np.arange(len(block)) == rng.integers(len(block))
        density = hierarchy.log_density(self.spread, self.values)
        for moves_typical in (True, False):
            typical, log_variance = self.typical_scores, self.log_variance
            if moves_typical:
                step = 2.4 / np.sqrt(1 + count * slopes**2 * np.exp(-log_variance))
                change = free * step * rng.standard_normal(size)
                pull = typical @ hierarchy.precision + np.diag(hierarchy.precision) * change / 2
                typical, prior = typical + change, -change * pull
            else:
                step = 2.4 / np.sqrt(hierarchy.shape + count / 2)
                log_variance = log_variance + step * rng.standard_normal(size)
                prior = hierarchy.log_variance_prior(log_variance) - hierarchy.log_variance_prior(
                    self.log_variance
                )
            spread = hierarchy.spread(typical, log_variance)
            proposed = hierarchy.log_density(spread, self.values)
            taken = self._accepts(proposed - density + prior)
            self.typical_scores[taken], self.log_variance[taken] = (
                typical[taken],
                log_variance[taken],
            )
            density[taken] = proposed[taken]
            np.copyto(self.spread, spread, where=taken[:, None])
        self.group_scores = hierarchy.group_scores(self.spread, self.values)

    def update_residuals(self) -> None:
        problem, (low, high) = self.problem, self.problem.options.residual_variance
        step = 2.4 / np.sqrt(
            1 + problem.by_compound.sum(axis=0) / 2 * (0.3 * np.log(high / low)) ** 2
        )
        residual = self.residual_scores + step * self.rng.standard_normal(
            self.residual_scores.shape
        )
        variances = problem.residual_variances(residual)
        new, old = (problem.log_likelihood(self.predicted, x) for x in (variances, self.variances))
        gain = self.heat * (new - old) @ problem.by_compound
        taken = self._accepts(gain - (residual**2 - self.residual_scores**2) / 2)
        self.residual_scores[taken], self.variances[taken] = residual[taken], variances[taken]
        self.fit = np.where(taken[:, problem.compound], new, old) @ problem.by_group

    def information(self) -> tuple[np.ndarray, np.ndarray]:
        """Gauss-Newton matrices, averaged over chains: for each group's scores, and the typical."""
        hierarchy, problem, (chains, groups, k), h = (
            self.hierarchy,
            self.problem,
            self.values.shape,
            0.01,
        )
        nudged = np.exp(self.values[:, None] + h * np.eye(k)[:, None]).reshape(-1, groups, k)
        change = problem.predict(nudged)[0].reshape(chains, k, -1) - self.predicted[:, None]
        weights = np.sqrt(self.heat / self.variances[:, None, problem.compound])
        jacobian = np.nan_to_num(change / h) * weights
        # A value far below its limit of quantification constrains nothing.
        censored = problem.censored
        jacobian[..., censored] *= (self.predicted[:, censored] > problem.logs[censored] - 1)[
            :, None
        ]
        by_value = np.stack(
            [
                x @ x.swapaxes(1, 2)
                for x in (jacobian[..., problem.group == g] for g in range(groups))
            ],
            1,
        )
        moved = hierarchy.spread(self.typical_scores + h, self.log_variance)
        own, shared = (
            (hierarchy.group_values(*args) - self.values) / h
            for args in ((self.spread, self.group_scores + h), (moved, self.group_scores))
        )
        own, shared = (
            (by_value * x[..., None] * x[..., None, :]).mean(axis=0) for x in (own, shared)
        )
        return own, hierarchy.cholesky.T @ shared.sum(axis=0) @ hierarchy.cholesky
