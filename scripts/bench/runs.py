"""Whole runs from the command line, beside the time that their solves alone take."""

import contextlib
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
_TURN = 0.5
#: Prints a line once it has imported and compiled all that it needs.
_SESSION = """
import os, sys, gsadist as gs
gs.run("acetaminophen", "memory://warm.zarr", samples=64, progress=False)
print(flush=True)
gs.run("acetaminophen", sys.argv[1], samples=int(sys.argv[2]), progress=False)
os._exit(0)
"""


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


class Solves:
    """A store's model on the design's own rows, on every core, with nothing else to do."""

    def __init__(self, store: Path | str, study: gs.Study | None = None, length: float = 1.0):
        """Each core's rows take about `length` seconds."""
        results = gs.open_results(store)
        study, method = study or results.study, results.store.method
        model = simulator(study, list(study.parameters), isolated=False)
        self.solve = partial(model, tolerances=results.store.tolerances)
        each = seconds(partial(self.solve, workloads.draws(study, 16).values), 2) / 16
        wanted = int(min(max(length / each, 16), 100_000))
        tile = results.store.tiles(max(wanted // method.runs_per_unit, 1))[0]
        sets = method.rows(tile).values()
        self.rows = np.concatenate([x.reshape(-1, x.shape[-1]) for x in sets])[-wanted:]

    def rate(self) -> float:
        """Solves a second. Each core warms up and times itself, so that none waits for another."""

        def timed(rows: np.ndarray) -> float:
            self.solve(rows[: len(rows) // 4 + 1])
            return len(rows) / seconds(partial(self.solve, rows))

        with ThreadPoolExecutor(CPU_COUNT) as pool:
            return sum(pool.map(timed, [self.rows] * CPU_COUNT))


def _in_turns(process: psutil.Popen, solves: Solves, runs: int) -> dict[str, float]:
    """Time a process, and pause it every `_TURN` seconds to time solves alone.

    A shared machine's speed drifts by a fifth within a minute, which would swamp the ratio.
    """
    turns, rates, peak = [], [], 0
    while process.poll() is None:
        started = time.perf_counter()
        while process.poll() is None and time.perf_counter() - started < _TURN:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()
        turns.append(time.perf_counter() - started)
        rates.append(solves.rate())
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
    if process.returncode:
        raise RuntimeError(f"{process.args} ended with {process.returncode}.")
    bare = runs / np.average(rates, weights=turns)
    return {
        "s": sum(turns),
        "peak MB": peak / 1e6,
        "solves alone, s": bare,
        "ratio": sum(turns) / bare,
    }


def _whole_run(samples: int, store: str) -> dict[str, float]:
    """Medians of three rounds, through the command line and through Python."""
    solves, rounds = Solves("rows.zarr", length=_TURN / 2), []
    shell = [*_COMMAND, "run", "acetaminophen", "--samples", str(samples), "--store", store]
    python = [sys.executable, "-c", _SESSION, store, str(samples)]
    for _ in range(3):
        found = []
        for arguments in python, shell:
            shutil.rmtree(store, ignore_errors=True)
            # Memory that a deleted store has just freed is quicker to write to.
            time.sleep(5)
            with psutil.Popen(
                arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            ) as process:
                if arguments is python:
                    process.stdout.readline()
                found.append(_in_turns(process, solves, 60 * samples))
        rounds.append(found[1] | {"Python, s": found[0]["s"], "its ratio": found[0]["ratio"]})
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
