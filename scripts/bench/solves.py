"""One core's time per solve beside other solvers, each at its own loosest adequate tolerances."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import gsadist as gs
from bench import peers, workloads

Solve = Callable[[pd.DataFrame, float, float], np.ndarray]
MOST_ERROR = 1e-4
_RTOLS = [x * 10.0**-power for power in range(2, 10) for x in (1, 0.7, 0.5, 0.3, 0.2, 0.15)]


def seconds(call: Callable[[], Any], repeats: int = 1) -> float:
    """The shortest of some repeats."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def ours(study: gs.Study, table: pd.DataFrame, rtol: float, atol: float) -> np.ndarray:
    return gs.simulate(study, table, rtol=rtol, atol=atol).values


def error(values: np.ndarray, truth: np.ndarray) -> float:
    """Each run's largest relative error, at the 99th percentile of runs."""
    size = abs(truth) + 1e-6 * abs(truth).max(axis=2, keepdims=True)
    return np.quantile(np.nan_to_num(abs(values - truth) / size, nan=1).max(axis=(1, 2)), 0.99)


def tuned(solve: Solve, table: pd.DataFrame, truth: np.ndarray) -> Iterator[tuple[float, float]]:
    """For each of several absolute tolerances, the loosest relative one that is adequate."""

    def adequate(atol: float, rtol: float) -> bool:
        try:
            return error(solve(table, rtol, atol), truth) <= MOST_ERROR
        except (RuntimeError, ValueError):  # A peer gave up on some run.
            return False

    for atol in 10.0 ** -np.array([3, 4, 5, 6, 7, 9, 11, 13]):
        # By powers of ten first, since a peer may also give up at the tightest.
        works = partial(adequate, atol)
        if tenth := next((i for i in range(6, len(_RTOLS), 6) if works(_RTOLS[i])), None):
            yield _RTOLS[bisect_left(_RTOLS, True, tenth - 6, tenth, key=works)], atol


def best(solve: Solve, study: gs.Study, table: pd.DataFrame, truth: np.ndarray) -> dict[str, float]:
    each = seconds(partial(solve, table, 1e-5, 1e-11)) / len(table)
    many = workloads.draws(study, int(np.clip(0.4 / each, 20, 50_000)), seed=1)
    times = {x: seconds(partial(solve, many, *x)) for x in tuned(solve, table, truth)}
    chosen = min(times, key=times.__getitem__)
    return {
        "µs": 1e6 * seconds(partial(solve, many, *chosen), 3) / len(many),
        "rtol": chosen[0],
        "error": error(solve(table, *chosen), truth),
    }


def compare(models: Path | None, mcsim: Path | None, only: str) -> Iterator[dict[str, Any]]:
    gs.simulate(workloads.organs(2, 2))  # so that no import is timed
    for name, study in workloads.equations(models).items():
        if only not in name:
            continue
        table = workloads.draws(study, 24 if "300" in name or "year" in name else 400)
        compiling = seconds(partial(ours, study, table[:1], 1e-3, 1e-6))
        truth = ours(study, table, 1e-11, 1e-17)
        own = best(partial(ours, study), study, table, truth)
        rivals: dict[str, Solve] = {"libRoadRunner": peers.RoadRunner(study)}
        if mcsim and name == "pbpk_apap.model":
            rivals["GNU MCSim"] = peers.McSim(study, mcsim, workloads.PUBLIC[name][2])
        for peer, solve in rivals.items():
            theirs = best(solve, study, table, truth)
            yield (
                {"model": name, "compile s": compiling}
                | own
                | {"peer": peer}
                | {f"its {key}": x for key, x in theirs.items()}
                | {"ratio": theirs["µs"] / own["µs"]}
            )
