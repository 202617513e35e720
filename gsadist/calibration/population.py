"""The hierarchical population sampler: which moves make a draw, and how warm-up tunes them.

Moves that hold the groups' values and moves that hold their quantiles alternate, since each mixes
well where the other does not (Yu & Meng 2011).
"""

import numpy as np

from gsadist.calibration.hierarchy import Hierarchy
from gsadist.calibration.moves import Team
from gsadist.calibration.problem import Problem
from gsadist.calibration.sampler import Sampler, State

#: In one sweep: moves of the groups, and shifts along single population coordinates.
_GROUP_MOVES, _SHIFTS = 3, 3
_ACCEPTANCE = 0.25
#: The likelihood's power rises from `_FIRST_HEAT` to 1 over this share of warm-up.
_ANNEALING, _FIRST_HEAT = 0.25, 0.003
_HISTORY = 400


class Population(Sampler):
    team_size, default_chains, default_warmup, round_length = 4, 8, 500, 50
    quantities = {
        "typical": ("parameter",),
        "between_variance": ("parameter",),
        "residual_variance": ("compound",),
        "group_value": ("group", "parameter"),
    }

    def __init__(self, problem: Problem):
        super().__init__(problem)
        self.hierarchy, self.k = Hierarchy(problem), len(problem.names)
        #: Sweeps in one kept draw.
        self.sweeps = max(1, self.k // 2)

    def from_prior(self, rng: np.random.Generator, count: int) -> np.ndarray:
        typical, log_variance, groups = self.hierarchy.draw(rng, count, len(self.problem.groups))
        return np.exp(
            self.hierarchy.group_values(self.hierarchy.spread(typical, log_variance), groups)
        )

    def _first_state(self, rng: np.random.Generator) -> State:
        groups, k = len(self.problem.groups), self.k
        drawn = self.hierarchy.draw(rng, self.team_size, groups)
        return dict(zip(("typical_scores", "log_variance", "group_scores"), drawn, strict=True)) | {
            "residual_scores": rng.standard_normal((self.team_size, len(self.problem.compounds))),
            "failed": np.zeros(1),
            # The last of these belongs to the typical values, the others to the groups.
            "information": np.zeros((groups + 1, k, k)),
            "reach": np.full(groups + 1, 0.5),
            # For each population coordinate: how often to shift it, and by what vector.
            "weights": np.full(2 * k, 1 / (2 * k)),
            "directions": np.eye(2 * k),
            "ridges": np.zeros((2 * k, k)),
            "slopes": np.ones(k),
            "history": np.empty((0, self.team_size, 2 * k)),
        }

    def advance(self, state: State, rng: np.random.Generator, number: int) -> tuple[State, State]:
        state = {name: x.copy() for name, x in (state or self._first_state(rng)).items()}
        team, draws = Team(self.problem, self.hierarchy, state, rng), []
        warming = number < self.warmup_rounds
        for draw in range(self.round_length):
            if warming:
                self._adapt(
                    team, state, draw, (number + draw / self.round_length) / self.warmup_rounds
                )
            if draw == 0 or (warming and draw % 2 == 0):
                sizes, axes = np.linalg.eigh(state["information"])
            reach = state["reach"][:, None]
            steps = reach / np.sqrt(reach**2 + np.maximum(sizes, 0))
            rates = np.mean(
                [self._sweep(team, state, axes, steps) for _ in range(self.sweeps)], axis=0
            )
            if warming:
                state["reach"] = np.clip(
                    state["reach"] * np.exp(0.5 * (rates - _ACCEPTANCE)), 1e-3, 30
                )
                position = np.hstack([team.typical_scores, team.log_variance])
                state["history"] = np.concatenate([state["history"][-_HISTORY:], position[None]])
            values = (team.spread[0, :, 0], team.log_variance, np.log(team.variances), team.values)
            draws.append([*map(np.exp, values), team.fit.sum(axis=1)])
        names = (*self.quantities, "log_likelihood")
        stacked = [np.stack(x, axis=1)[:, None] for x in zip(*draws, strict=True)]
        return state | team.state(), dict(zip(names, stacked, strict=True))

    def _sweep(self, team: Team, state: State, axes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Returns the acceptance rate of each group's moves, and of the typical values'."""
        rng, size = team.rng, (_SHIFTS, self.team_size)
        taken = [team.move_groups(axes[:-1], steps[:-1]) for _ in range(_GROUP_MOVES)]
        team.update_population(state["slopes"])
        carried = team.move_typical(axes[-1], steps[-1])
        # A coordinate moves alone, or takes along those that warm-up found to move with it.
        picks = np.searchsorted(np.cumsum(state["weights"][:-1]), rng.random(size))
        alone = np.arange(2 * self.k) == picks[..., None]
        style = rng.random((*size, 1))
        directions = state["directions"][picks] * (alone | (style < 0.75))
        ridges = state["ridges"][picks] * (style < 0.5)
        lengths = 2 * rng.standard_normal(size) * np.exp(-1.2 * rng.random(size))
        for move in zip(directions * lengths[..., None], picks % self.k, ridges, strict=True):
            team.shift(*move)
        team.update_residuals()
        return np.append(np.mean(taken, axis=(0, 1)), carried.mean())

    def _adapt(self, team: Team, state: State, draw: int, progress: float) -> None:
        team.heat = _FIRST_HEAT ** max(1 - progress / _ANNEALING, 0)
        if draw % 2 == 0:
            own, shared = team.information()
            memory = 0.7 if progress < 1.5 * _ANNEALING else 0.97
            state["information"] = memory * state["information"] + (1 - memory) * np.array(
                [*own, shared]
            )
        if draw == 0 and 0 < progress <= 0.6:
            self._recall_stragglers(team)
        history = state["history"][len(state["history"]) // 3 :]
        if draw % 10 == 0 and len(history) >= 10:
            self._learn_shifts(state, history)

    def _recall_stragglers(self, team: Team) -> None:
        """A chain that fits far worse than its team's best starts again from there."""
        fit = team.heat * team.fit.sum(axis=1)
        lost = fit < fit.max() - 20 - 2 * np.sqrt(team.values[0].size)
        if lost.any():
            for x in (
                team.typical_scores,
                team.log_variance,
                team.group_scores,
                team.residual_scores,
            ):
                x[lost] = x[fit.argmax()]
            team.refresh()

    def _learn_shifts(self, state: State, history: np.ndarray) -> None:
        flat = history.reshape(-1, 2 * self.k)
        sd = flat.std(axis=0) + 1e-6
        correlation = np.cov(flat.T) / np.outer(sd, sd)
        state["directions"] = np.where(abs(correlation) > 0.25, correlation, np.eye(len(sd))) * sd
        # Coordinates that change little from draw to draw get more of the shifts.
        slowness = 2 * sd**2 / (np.square(history[2:] - history[:-2]).mean(axis=(0, 1)) + 1e-12)
        wanted = state["weights"] ** 0.5 * np.maximum(np.minimum(slowness, 50) - 0.9, 0.1)
        state["weights"] = 0.85 * wanted / wanted.sum() + 0.15 / len(sd)
        k, logs = self.k, self.hierarchy.typical(flat[:, : self.k])
        state["slopes"] = logs.std(axis=0) / sd[:k]
        regression = np.atleast_2d(np.cov(logs.T)) / (logs.var(axis=0)[:, None] + 1e-12)
        state["ridges"][:k] = regression * (state["directions"][:k, :k] != 0) * (1 - np.eye(k))
