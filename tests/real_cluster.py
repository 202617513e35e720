"""A scheduler and workers as separate processes on loopback, and runs that get killed."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import xarray as xr

import gsadist as gs

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Cluster(contextlib.ExitStack):
    def __init__(self, workers=2, protocol="tcp", env=None):
        super().__init__()
        self.env, self.protocol, port = os.environ | (env or {}), protocol, free_port()
        self.address = f"{protocol}://127.0.0.1:{port}"
        self.scheduler = self.start("scheduler", "--port", str(port))
        self.workers = [self.add_worker() for _ in range(workers)]
        wait_until(lambda: is_listening(port))

    def start(self, *arguments):
        local = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
        command = [sys.executable, "-m", "dask", *arguments, *local, "--protocol", self.protocol]
        process = subprocess.Popen(command, env=self.env, **QUIET)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def add_worker(self):
        return self.start("worker", self.address, "--nthreads", "1", "--no-nanny")


def start_run(store, samples, *options, env=None):
    command = [sys.executable, "-m", "gsadist", "run", "acetaminophen-21", "--store", str(store)]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, "--samples", str(samples), *options], env=env, **pipes)


def finished_chunks(store):
    """When each finished chunk's outputs were written."""
    done = [path.name for path in Path(store).glob("outputs/ab_status/c.*.0")]
    return {name: Path(store, f"outputs/ab/{name}.0.0").stat().st_mtime_ns for name in done}


def kill_and_resume(victim, store, expected, share, delay=0.0):
    """Kill -9 the victim once that share of chunks is done; then finish, and compare."""
    samples = expected.sizes["sample"]
    with Cluster() as cluster:
        client = start_run(store, samples, "--scheduler", cluster.address)

        def due():
            assert client.poll() is None or finished_chunks(store), client.stderr.read()
            with contextlib.suppress(OSError, KeyError):
                chunk = json.loads(Path(store, "zarr.json").read_text())["attributes"]["chunk"]
                return len(finished_chunks(store)) >= int(share * samples / chunk)

        wait_until(due)
        time.sleep(delay)
        before = finished_chunks(store)
        {"worker": cluster.workers[0], "client": client, "scheduler": cluster.scheduler}[
            victim
        ].kill()
        log = client.communicate(timeout=180)[1]
        assert "Traceback" not in log, log
        if victim == "worker":
            assert client.returncode == 0, log
        where = [] if victim == "scheduler" else ["--scheduler", cluster.address]
        resumed = start_run(store, samples, *where)
        log = resumed.communicate(timeout=180)[1]
        assert resumed.returncode == 0, log
    assert before.items() <= finished_chunks(store).items(), "a finished chunk was solved twice"
    xr.testing.assert_equal(gs.open_results(store).outputs, expected)
    return len(before)
