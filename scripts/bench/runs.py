"""Whole runs from the command line, beside the time that their solves alone take."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

import gsadist as gs
from bench import workloads
from bench.solves import seconds
from gsadist.execution.simulator import simulator

Rows = Iterator[dict[str, Any]]
_COMMAND = [sys.executable, "-m", "gsadist"]


def command(*arguments: Any) -> dict[str, float]:
    """Its wall time and peak memory."""
    with tempfile.TemporaryFile() as log:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen([*_COMMAND, *map(str, arguments)], stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
        spent = time.perf_counter() - started
        log.seek(0)
        if process.returncode not in (0, 3):
            raise RuntimeError(log.read().decode()[-2000:])
    return {"s": spent, "peak MB": peak / 1e6}


def bare_seconds(
    store: Path | str, study: gs.Study | None = None, runs: int | None = None
) -> float:
    """The store's runs, solved on every core with nothing else to do.

    They are scaled from a few seconds' worth, unless a number of `runs` is given to solve in full.
    """
    results = gs.open_results(store)
    study, tolerances = study or results.study, results.store.tolerances
    model = simulator(study, list(study.parameters), isolated=False)
    each = seconds(lambda: model(workloads.draws(study, 16).values, tolerances), 2) / 16
    # The design's own rows, since their order affects the solver.
    method, wanted = study.method, int(min(max(1 / each, 16), 100_000))
    tile = results.store.tiles(max(wanted // method.runs_per_unit, 1))[0]
    sets = method.rows(tile).values()
    rows = np.concatenate([x.reshape(-1, x.shape[-1]) for x in sets])[-wanted:]
    batches = [rows] * CPU_COUNT * (-(-runs // (len(rows) * CPU_COUNT)) if runs else 1)
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        solve = partial(pool.map, lambda x: len(model(x, tolerances).status), batches)
        spent = seconds(lambda: list(solve()), 1 if runs else 3)
    return spent * (runs or results.status()["runs"]) / (len(rows) * len(batches))


def _whole_run(samples: int, store: str) -> dict[str, float]:
    """Medians of five rounds, each of which times the three in turn."""
    rounds = []
    for _ in range(5):
        shutil.rmtree(store, ignore_errors=True)
        python = seconds(partial(gs.run, "acetaminophen", store, samples=samples, progress=False))
        shutil.rmtree(store)
        # Between the two, and long enough for the system to take back the deleted store's memory.
        bare = bare_seconds("rows.zarr", runs=60 * samples)
        shell = command("run", "acetaminophen", "--samples", samples, "--store", store)
        ratios = {"ratio": shell["s"] / bare, "Python, s": python, "its ratio": python / bare}
        rounds.append(shell | {"solves alone, s": bare} | ratios)
    print(pd.DataFrame(rounds).round(3), file=sys.stderr)  # to show their spread
    return pd.DataFrame(rounds).median().to_dict()


def scale() -> Rows:
    """Acetaminophen from half a million runs to five million."""
    yield {"command": "--help"} | min((command("--help") for _ in range(3)), key=lambda x: x["s"])
    small = ("run", "acetaminophen-21", "--samples", 256, "--store")
    command(*small, "warm.zarr")
    yield {"command": "a small study", "runs": 256 * 23} | command(*small, "small.zarr")
    gs.run("acetaminophen", "rows.zarr", samples=4096, progress=False)
    for samples in (8192, 83_334):
        yield {"command": "run", "runs": 60 * samples} | _whole_run(samples, f"{samples}.zarr")
    run = ("run", "acetaminophen", "--samples", samples, "--store", f"{samples}.zarr")
    yield {"command": "run again", "runs": 60 * samples} | command(*run)
    yield {"command": "report", "runs": 60 * samples} | command(
        "report", run[-1], "--out", "r.html"
    )
    shutil.rmtree(run[-1])

    arguments = ["run", "acetaminophen", "--samples", "833334", "--store", "vast.zarr"]
    started = time.perf_counter()
    with subprocess.Popen([*_COMMAND, *arguments], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(Path("vast.zarr").glob("outputs/ab_status/c.*")):
            time.sleep(0.05)
        spent = time.perf_counter() - started
        process.terminate()
    yield {"command": "run, until its first chunk is stored", "runs": 60 * 833_334, "s": spent}


def workers() -> Rows:
    """Two million runs on worker processes, and what a task costs the scheduler."""
    for count in (1, 2):
        where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        cluster = LocalCluster(n_workers=count, threads_per_worker=1, **where)
        with cluster, Client(cluster) as client:
            options = {"client": client, "progress": False}
            gs.run("acetaminophen", f"warm-{count}.zarr", samples=2048, **options)
            started = time.perf_counter()
            gs.run("acetaminophen", f"workers-{count}.zarr", samples=32_768, **options)
            spent = time.perf_counter() - started
            # Scheduler and client share this process, so its CPU time is their cost together.
            before, tasks = sum(os.times()[:2]), 2000
            gs.run("ishigami", f"tasks-{count}.zarr", samples=2 * tasks, chunk=2, **options)
            cost = (sum(os.times()[:2]) - before) / tasks
        yield {"workers": count, "s": spent, "scheduler and client, ms a task": 1e3 * cost}
