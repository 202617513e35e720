"""What a sampler supplies. Chains advance in teams; a team is one task, with its own randomness."""

from abc import ABC, abstractmethod

import numpy as np

from gsadist.calibration.problem import Problem

#: Named arrays, so that a store holds a team's state without pickling it.
State = dict[str, np.ndarray]


class Sampler(ABC):
    team_size: int
    default_chains: int
    default_warmup: int
    #: Draws between checkpoints.
    round_length: int
    #: Quantity -> its dimensions after chain and draw.
    quantities: dict[str, tuple[str, ...]]

    def __init__(self, problem: Problem):
        self.problem, options = problem, problem.options
        self.teams = -(-(options.chains or self.default_chains) // self.team_size)
        self.warmup_rounds = -(-(options.warmup or self.default_warmup) // self.round_length)

    @abstractmethod
    def from_prior(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Parameter values (count, group or 1, parameter)."""

    @abstractmethod
    def advance(self, state: State, rng: np.random.Generator, number: int) -> tuple[State, State]:
        """Run round `number`, starting afresh at 0, and adapting only in warm-up.

        Returns the new state, with a running count `failed`, and each quantity's draws with
        `log_likelihood`, as (chain, walker, draw, ...).
        """
