"""Indices, functions, tables and calibration: small and large, both ways, beside a peer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import emcee
import numpy as np
import pandas as pd
from SALib.analyze import sobol as salib_analyse
from SALib.sample import sobol as salib_sample

import gsadist as gs
from bench import peers, workloads
from bench.runs import Rows, command
from bench.solves import seconds

_analyse = partial(salib_analyse.analyze, calc_second_order=False, seed=1)


def _row(
    task: str, call: Callable[[], Any], arguments: list[Any], peer: str, theirs: float
) -> dict[str, Any]:
    own = seconds(call)
    times = {"Python, s": own, "command line, s": command(*arguments)["s"]}
    return {"task": task} | times | {"peer": peer, "its s": theirs, "ratio": theirs / own}


def indices() -> Rows:
    for samples in (256, 8192):
        store = f"indices-{samples}.zarr"
        runs = gs.run("acetaminophen", store, samples=samples, progress=False).outputs
        runs = runs.isel(compound=0, time=0).compute()
        y = np.log(np.maximum(np.column_stack([runs.a, runs.ab, runs.b]), 1e-9)).ravel()
        problem = {"num_vars": 58, "names": list(runs.parameter.values)}
        # Another setting than the saved indices have, so that they are computed again.
        yield _row(
            f"Indices of acetaminophen's 24 outputs, {samples:,} samples",
            partial(gs.open_results(store).table, accept_failures=True),
            ["indices", store, "--accept-failures"],
            "SALib, one output × 24",
            24 * seconds(partial(_analyse, problem, y, num_resamples=1000)),
        )


def function() -> Rows:
    problem = {"num_vars": 8, "names": [f"x{i}" for i in range(8)], "bounds": [[0, 1]] * 8}

    def with_salib(samples: int) -> None:
        x = salib_sample.sample(problem, samples, calc_second_order=False, seed=1)
        _analyse(problem, workloads.g_function(x), num_resamples=100)

    path = workloads.function_file(vectorized=True)
    gs.run(path, "warm-function.zarr", samples=64, progress=False)
    for samples in (2**10, 2**17):
        yield _row(
            f"{10 * samples:,} runs of a vectorised function, with indices",
            partial(gs.run, path, f"g{samples}.zarr", samples=samples, progress=False),
            ["run", path, "--samples", samples, "--store", f"g{samples}-shell.zarr"],
            "SALib, with a tenth of the resamples",
            seconds(partial(with_salib, samples)),
        )


def tables() -> Rows:
    study = workloads.organs(1, 7)
    path = workloads.study_file(study, "tables")
    outside = study.replace(model={"outside": "other"}, doses=(), outputs={"compounds": "y"})
    for count in (1000, 200_000):
        table = workloads.draws(study, count)
        table.to_csv("rows.csv", index=False)
        gs.simulate(study, table[:1])
        yield _row(
            f"Simulate a CSV file of {count:,} rows",
            partial(gs.simulate, study, "rows.csv"),
            ["simulate", path, "--table", "rows.csv"],
            "The same after pandas.read_csv",
            seconds(lambda: gs.simulate(study, pd.read_csv("rows.csv")), 2),
        )
        stores = f"outside-{count}.zarr", f"outside-{count}-shell.zarr"
        design, _ = (gs.design(outside, store, samples=count // 9) for store in stores)
        design.assign(y=design.ka * design.V)[["run", "y"]].to_csv("back.csv", index=False)

        def by_hand() -> None:
            y = pd.read_csv("back.csv").sort_values("run").y.to_numpy()
            _analyse({"num_vars": 7, "names": list(study.parameters)}, y, num_resamples=100)

        yield _row(
            f"Ingest {len(design):,} runs, with indices",
            partial(gs.ingest, stores[0], "back.csv"),
            ["ingest", stores[1], "back.csv"],
            "pandas and SALib, with a tenth of the resamples",
            seconds(by_hand),
        )


def _calibration(task: str, study: gs.Study, data: str, draws: int, *peer: Any) -> dict[str, Any]:
    """On one core, with as many draws of warm-up as are kept."""
    name, sizes = "".join(filter(str.isalnum, task)), {"warmup": draws, "draws": draws}
    gs.calibrate(study, data, f"{name}-warm.zarr", warmup=20, draws=10, progress=False, workers=1)
    options = [word for key, x in (sizes | {"workers": 1}).items() for word in (f"--{key}", x)]
    path = workloads.study_file(study, name)
    return _row(
        task,
        partial(gs.calibrate, study, data, f"{name}.zarr", **sizes, progress=False, workers=1),
        ["calibrate", path, "--data", data, "--store", f"{name}-shell.zarr", *options],
        *peer,
    )


def _emcee_step(study: gs.Study, observed: np.ndarray, walkers: int) -> float:
    """Seconds for one step of an ensemble that calls libRoadRunner for each walker."""
    solve = peers.RoadRunner(study)
    centre = np.log([prior.median for prior in study.parameters.values()])

    def density(x: np.ndarray) -> np.ndarray:
        table = pd.DataFrame(np.exp(centre + np.log(1.4) * x), columns=list(study.parameters))
        misfit = np.log(solve(table, 1e-6, 1e-9)[:, 0] / observed) / 0.1
        return -((misfit**2).sum(axis=1) + (x * x).sum(axis=1)) / 2

    start = 0.1 * np.random.default_rng(0).standard_normal((walkers, len(centre)))
    sampler = emcee.EnsembleSampler(*start.shape, density, vectorize=True)
    return seconds(partial(sampler.run_mcmc, start, 50)) / 50


def calibration() -> Rows:
    """Peers make as many evaluations, and are scaled from a shorter run."""
    for organs, count, draws in ((7, 5, 60), (15, 20, 100)):
        study = workloads.organs(organs, count)
        noise = np.exp(0.1 * np.random.default_rng(0).standard_normal(len(workloads.DAY)))
        observed = gs.simulate(study).values.ravel() * noise
        pd.DataFrame({"time": workloads.DAY, "value": observed}).to_csv("data.csv", index=False)
        steps = 4 * 2 * draws * 10  # chains, draws with warm-up, and steps in a draw
        theirs = steps * _emcee_step(study, observed, max(32, 4 * (count + 1)))
        task = f"Pooled calibration of {count} parameters, {len(study.model.states)} states"
        yield _calibration(task, study, "data.csv", draws, "emcee calling libRoadRunner", theirs)

    study = gs.load_study("acetaminophen-21")
    solve = partial(peers.RoadRunner(study), workloads.draws(study, 500), 1e-6, 1e-9)
    groups = gs.calibrate(study, "acetaminophen-simulated", "prior.zarr", prior_only=True)
    # Chains, draws with warm-up, sweeps in a draw, moves in a sweep, and groups.
    solves = 8 * 2 * 100 * 10 * 7 * groups.predictions(prior=True).group.nunique()
    yield _calibration(
        "Population calibration of acetaminophen's 21 parameters",
        study,
        "acetaminophen-simulated",
        100,
        "libRoadRunner's solves alone",
        solves * seconds(solve) / 500,
    )


def everything() -> Rows:
    for part in (indices, function, tables, calibration):
        yield from part()
