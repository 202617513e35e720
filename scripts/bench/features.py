"""Each feature through Python and the command line, beside its peer or its solves alone."""

from functools import partial
from pathlib import Path
from typing import Any

import emcee
import numpy as np
import pandas as pd
from SALib.analyze import sobol as salib_analyse
from SALib.sample import sobol as salib_sample

import gsadist as gs
from bench import peers, workloads
from bench.runs import Rows, bare_seconds, command
from bench.solves import seconds
from gsadist.workflow.starter import as_toml

UNIT = {"distribution": "uniform", "low": 0, "high": 1}


def _file(study: gs.Study, name: str) -> str:
    record = study.record()
    del record["model"]["kind"]
    Path(f"{name}.toml").write_text(as_toml(record), encoding="utf-8")
    return f"{name}.toml"


def _both_ways(label: str, study: gs.Study, path: str | None = None) -> dict[str, Any]:
    name = "".join(filter(str.isalnum, label))
    python = seconds(partial(gs.run, study, f"{name}.zarr", progress=False))
    shell = command("run", path or _file(study, name), "--store", f"{name}-shell.zarr")
    results = gs.open_results(f"{name}.zarr")
    return {
        "study": label,
        "runs": results.status()["runs"],
        "solves alone, s": bare_seconds(f"{name}.zarr", study),
        "Python, s": python,
        "command line, s": shell["s"],
        "peak MB": shell["peak MB"],
        "reduction alone, s": seconds(partial(results.table, accept_failures=True)),
        "report, s": seconds(partial(gs.write_report, results, f"{name}.html")),
    }


def methods() -> Rows:
    """About 20,000 runs and a million, of a model with 32 states and 20 parameters."""
    study = workloads.organs(15, 20)
    gs.write_report(gs.run(study, "warm-up.zarr", samples=64, progress=False), "warm-up.html")
    pairs = [{"between": [f"Q{i}", f"W{i}"], "rho": 0.6} for i in range(3)]
    variants = {
        name: study.with_analysis(method=name)
        for name in ("sobol", "owen", "efast", "morris", "shapley")
    }
    variants |= {"second order": study.with_analysis(second_order=True)}
    for name in ("latent", "grouped", "kucherenko"):
        variants[name] = study.replace(correlations=pairs).with_analysis(correlated=name)
    for name, variant in variants.items():
        for runs in (20_000, 1_000_000):
            units = max(2, runs // variant.method.runs_per_unit)
            size = {"replicates" if name == "efast" else "samples": units}
            yield _both_ways(f"{name}, {runs:,}", variant.with_analysis(**size))


def models(folder: Path | None) -> Rows:
    """Each kind of model, with about five seconds of solving."""
    for name, study in workloads.equations(folder).items():
        table = workloads.draws(study, 1000)
        each = seconds(partial(gs.simulate, study, table), 2) / len(table)
        samples = int(min(12 / each, 2e8 / study.layout.size) / study.method.runs_per_unit)
        yield _both_ways(name, study.with_analysis(samples=min(max(samples, 64), 100_000)))
    for vectorized, samples in ((False, 4096), (True, 100_000)):
        call = "g_function(x)" if vectorized else "g_function(x[None])[0]"
        module = f"vectorized_{vectorized}"
        source = Path(workloads.__file__).read_text(encoding="utf-8").split("\n\n\n")[-1]
        Path(f"{module}.py").write_text(f"import numpy as np\n{source}\ndef f(x): return {call}\n")
        keys = {
            "model": {"python": f"{module}.py:f", "vectorized": vectorized},
            "parameters": {f"x{i}": UNIT for i in range(8)},
            "analysis": {"samples": samples},
        }
        Path(f"{module}.toml").write_text(as_toml(keys))
        label = "a vectorised function" if vectorized else "a function of one row"
        yield _both_ways(label, gs.load_study(f"{module}.toml"), f"{module}.toml")


def _row(task: str, own: float, peer: str, theirs: float) -> dict[str, Any]:
    return {"task": task, "s": own, "peer": peer, "its s": theirs, "ratio": theirs / own}


def salib() -> Rows:
    results = gs.run("acetaminophen", "salib.zarr", samples=8192, progress=False)
    runs = results.outputs.isel(compound=0, time=0).compute()
    y = np.log(np.maximum(np.column_stack([runs.a, runs.ab, runs.b]), 1e-9)).ravel()
    analyse = partial(salib_analyse.analyze, calc_second_order=False, num_resamples=1000, seed=1)
    theirs = seconds(partial(analyse, {"num_vars": 58, "names": list(runs.parameter.values)}, y))
    own = seconds(lambda: gs.open_results("salib.zarr").table(accept_failures=True), 3)
    yield _row("Indices of acetaminophen's 24 outputs", own, "SALib, one output × 24", 24 * theirs)

    problem = {"num_vars": 8, "names": [f"x{i}" for i in range(8)], "bounds": [[0, 1]] * 8}

    def with_salib(resamples: int) -> None:
        x = salib_sample.sample(problem, 2**17, calc_second_order=False, seed=1)
        analyse(problem, workloads.g_function(x), num_resamples=resamples)

    study = gs.Study(model={"python": workloads.g_function, "vectorized": True}, parameters=problem)
    own = min(
        seconds(partial(gs.run, study, f"g{i}.zarr", samples=2**17, progress=False)) for i in (0, 1)
    )
    for resamples in (1000, 100):
        peer = f"SALib, {resamples:,} resamples"
        yield _row(
            "1.3 million runs of a function", own, peer, seconds(partial(with_salib, resamples))
        )


def tables() -> Rows:
    study = workloads.organs(1, 7)
    for count in (1000, 200_000):
        workloads.draws(study, count).to_csv("rows.csv", index=False)
        own = seconds(partial(gs.simulate, study, "rows.csv"), 2)
        theirs = seconds(lambda: gs.simulate(study, pd.read_csv("rows.csv")), 2)
        yield _row(f"Simulate a CSV file of {count:,} rows", own, "read by pandas", theirs)
        outside = study.replace(model={"outside": "other"}, doses=(), outputs={"compounds": "y"})
        design = gs.design(outside, f"outside-{count}.zarr", samples=count // 9)
        design.assign(y=design.ka * design.V)[["run", "y"]].to_csv("back.csv", index=False)
        own = seconds(partial(gs.ingest, f"outside-{count}.zarr", "back.csv"))
        theirs = seconds(partial(pd.read_csv, "back.csv"))
        yield _row(f"Ingest {len(design):,} runs, and reduce", own, "pandas, reading alone", theirs)


def calibration() -> Rows:
    """The same number of evaluations as emcee makes when it calls libRoadRunner for each walker."""
    study = workloads.organs(7, 5)
    noise = np.exp(0.1 * np.random.default_rng(0).standard_normal(len(workloads.DAY)))
    data = pd.DataFrame({"time": workloads.DAY, "value": gs.simulate(study).squeeze() * noise})
    solve = peers.RoadRunner(study)
    centre = np.log([prior.median for prior in study.parameters.values()])

    def density(x: np.ndarray) -> np.ndarray:
        table = pd.DataFrame(np.exp(centre + np.log(1.4) * x), columns=list(study.parameters))
        misfit = np.log(solve(table, 1e-6, 1e-9)[:, 0] / data.value.values) / 0.1
        return -((misfit**2).sum(axis=1) + (x * x).sum(axis=1)) / 2

    start = 0.1 * np.random.default_rng(0).standard_normal((32, 5))
    sampler = emcee.EnsembleSampler(*start.shape, density, vectorize=True)
    step = seconds(partial(sampler.run_mcmc, start, 200)) / 200
    options = {"warmup": 200, "draws": 200, "progress": False, "workers": 1}
    gs.calibrate(study, data, "warm-fit.zarr", **options | {"warmup": 20, "draws": 10})
    own = seconds(partial(gs.calibrate, study, data, "fit.zarr", **options))
    steps = 4 * 400 * 10  # chains, draws, and steps in a draw
    yield _row("Pooled calibration on one core", own, "emcee and libRoadRunner", steps * step)
