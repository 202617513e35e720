"""One parameter set for all groups, by emcee on the priors' normal scores.

Walkers are not independent chains, so a chain here is a whole ensemble.
"""

import numpy as np

from gsadist.calibration.problem import IMPOSSIBLE, Problem
from gsadist.calibration.sampler import Sampler, State

#: Steps of the ensemble between two kept draws.
_THIN = 10
#: The first warm-up rounds flatten the likelihood, so that walkers gather before they settle.
_HEATS = (0.003, 0.03, 0.3)


class Pooled(Sampler):
    team_size, default_chains, default_warmup, round_length = 1, 4, 100, 10
    quantities = {"typical": ("parameter",), "residual_variance": ("compound",)}

    def __init__(self, problem: Problem):
        super().__init__(problem)
        self.k = len(problem.names)
        self.dimensions = self.k + len(problem.compounds)
        self.walkers = max(32, 4 * self.dimensions)
        self.cholesky = np.linalg.cholesky(problem.joint.matrix)
        self.warmup_rounds = max(self.warmup_rounds, 2 * len(_HEATS))
        if not problem.options.warmup:
            self.warmup_rounds = max(self.warmup_rounds, 3 * self.dimensions)

    def _values(self, x: np.ndarray) -> np.ndarray:
        return self.problem.values(x[..., : self.k] @ self.cholesky.T)

    def from_prior(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self._values(rng.standard_normal((count, 1, self.k)))

    def advance(self, state: State, rng: np.random.Generator, number: int) -> tuple[State, State]:
        import emcee

        problem, failed = self.problem, state.get("failed", np.zeros(1)).copy()
        heat = _HEATS[number] if number < len(_HEATS) else 1

        def log_probability(x: np.ndarray) -> np.ndarray:
            predicted, lost = problem.predict(self._values(x)[:, None])
            failed[0] += lost
            variances = problem.residual_variances(x[:, self.k :])
            return (
                heat * problem.log_likelihood(predicted, variances).sum(axis=1)
                - (x * x).sum(axis=1) / 2
            )

        x = state["x"] if state else rng.standard_normal((self.walkers, self.dimensions))
        if number <= self.warmup_rounds // 2:
            x = self._recall_stragglers(x, log_probability(x), rng)
        # emcee's snooker move samples the wrong distribution; these two are right.
        moves = [(emcee.moves.DEMove(), 0.7), (emcee.moves.StretchMove(), 0.3)]
        ensemble = emcee.EnsembleSampler(*x.shape, log_probability, moves=moves, vectorize=True)
        start = emcee.State(x, random_state=np.random.RandomState(rng.integers(2**32)).get_state())
        ensemble.run_mcmc(start, self.round_length, thin_by=_THIN, skip_initial_state_check=True)
        trace, density = ensemble.get_chain().swapaxes(0, 1)[None], ensemble.get_log_prob().T[None]
        return {"x": trace[0, :, -1], "failed": failed}, {
            "typical": self._values(trace),
            "residual_variance": problem.residual_variances(trace[..., self.k :]),
            "log_likelihood": density + (trace * trace).sum(axis=-1) / 2,
        }

    def _recall_stragglers(
        self, x: np.ndarray, density: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """A walker far below the rest would take longer to return than any run lasts."""
        lost = density < max(
            np.quantile(density, 0.75) - 15 - 2 * self.dimensions, IMPOSSIBLE * 1e-9
        )
        if lost.all():
            return rng.standard_normal(x.shape)
        picks = x[~lost][rng.integers(np.count_nonzero(~lost), size=len(x))]
        jitter = 0.1 * (x[~lost].std(axis=0) + 1e-3) * rng.standard_normal(x.shape)
        return np.where(lost[:, None], picks + jitter, x)
