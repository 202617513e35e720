"""The solver's tolerances, scaled to each state so that they suit a model in any units."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gsadist.models.batch import Status

if TYPE_CHECKING:
    from gsadist.solver.compiled import CompiledModel

#: Those of `simulate`. The absolute one is a share of each state's nominal peak.
DEFAULT_RTOL, DEFAULT_ATOL = 1e-5, 1e-13


class Tolerances(NamedTuple):
    """A state's absolute tolerance is `atol` times its entry in `scales`, or `atol` itself."""

    rtol: float
    atol: float
    scales: dict[str, float]

    def tightened(self, steps: int) -> "Tolerances":
        return self._replace(
            rtol=max(self.rtol * 0.1**steps, min(self.rtol, 1e-12)), atol=self.atol * 0.01**steps
        )

    def of(self, states: list[str]) -> tuple[float, np.ndarray]:
        """The relative tolerance, and each state's absolute one."""
        return self.rtol, self.atol * np.array([self.scales.get(state, 1.0) for state in states])


def state_scales(models: list["CompiledModel"], rows: np.ndarray) -> dict[str, float]:
    """Each state's peak over some typical `rows`, the nominal one first, in any of the models."""
    peaks: dict[str, float] = {}
    noisy: set[str] = set()
    for model in models:
        for state, peak in _peaks(model, rows).items():
            if peak is None:
                noisy.add(state)
            else:
                peaks[state] = max(peaks.get(state, 0.0), peak)
    largest = max(peaks.values(), default=0.0) or 1.0
    scales = {state: peak or largest for state, peak in peaks.items()}
    scales |= {state: max(largest, 1.0) for state in sorted(noisy) if not peaks.get(state)}
    # A model with guards such as max(A, 1e-15) chatters if it is resolved below them.
    for least in (0, 1e-6, 1e-3, 1):
        scales = {state: float(f"{max(scale, least):.1e}") for state, scale in scales.items()}
        trial = Tolerances(DEFAULT_RTOL, DEFAULT_ATOL, scales)
        solutions = (
            model.solve(rows[:1], *trial.of(model.states), fallback=False) for model in models
        )
        if all(solution.batch.status[0] != Status.STEP_LIMIT for solution in solutions):
            break
    return scales


def _peaks(model: "CompiledModel", rows: np.ndarray) -> dict[str, float | None]:
    """None for a peak that shrinks with the tolerance: noise, as in a balance of masses."""
    atol, found = np.full(len(model.states), 1e-12), []
    for _ in range(3):
        solution = model.solve(rows, 1e-4, atol, fallback=False, peaks=True)
        if not solution.steps or (solution.batch.status == Status.STEP_LIMIT).all():
            break
        found.append(solution.peaks)
        atol = np.minimum(atol, np.where(solution.peaks > 0, 1e-3 * solution.peaks, atol))
    if len(found) < 2:
        return {}
    return {
        state: peak if 0.5 * peak <= before <= 2 * peak < np.inf else None
        for state, before, peak in zip(model.states, found[-2], found[-1], strict=True)
    }
