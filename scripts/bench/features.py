"""Each method and model through Python and the command line, beside its solves alone."""

from functools import partial
from pathlib import Path
from typing import Any

import gsadist as gs
from bench import workloads
from bench.runs import Rows, Solves, command
from bench.solves import seconds


def _both_ways(label: str, study: gs.Study, path: str | None = None) -> dict[str, Any]:
    name = "".join(filter(str.isalnum, label))
    python = seconds(partial(gs.run, study, f"{name}.zarr", progress=False))
    shell = command(
        "run", path or workloads.study_file(study, name), "--store", f"{name}-shell.zarr"
    )
    results = gs.open_results(f"{name}.zarr")
    runs, solves = results.status()["runs"], Solves(f"{name}.zarr", study)
    return {
        "study": label,
        "runs": runs,
        "solves alone, s": runs / max(solves.rate() for _ in range(3)),
        "Python, s": python,
        "command line, s": shell["s"],
        "peak MB": shell["peak MB"],
        "reduction alone, s": seconds(partial(results.table, accept_failures=True)),
        "report, s": seconds(partial(gs.write_report, results, f"{name}.html")),
        "by command, s": command("report", f"{name}.zarr", "--out", f"{name}.html")["s"],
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
    """Each kind of model, with 64 samples and with about five seconds of solving."""
    studies = workloads.equations(folder)
    outputs = studies["acetaminophen"].outputs.replace(metrics=["auc", "cmax", "tmax"])
    studies["acetaminophen with AUC, Cmax, Tmax"] = studies["acetaminophen"].replace(
        outputs=outputs
    )
    for name, study in studies.items():
        table = workloads.draws(study, 1000)
        each = seconds(partial(gs.simulate, study, table), 2) / len(table)
        samples = int(min(12 / each, 2e8 / study.layout.size) / study.method.runs_per_unit)
        for size in 64, min(max(samples, 128), 100_000):
            yield _both_ways(f"{name}, {size:,}", study.with_analysis(samples=size))
    for vectorized, samples in ((False, 4096), (True, 100_000)):
        path = workloads.function_file(vectorized=vectorized, samples=samples)
        label = "a vectorised function" if vectorized else "a function of one row"
        yield _both_ways(label, gs.load_study(path), path)
