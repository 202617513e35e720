"""Real processes, real signals and a real S3 server, all on loopback."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import xarray as xr
import yaml
from real_cluster import (
    QUIET,
    Cluster,
    finished_chunks,
    free_port,
    is_listening,
    kill_and_resume,
    start_run,
    wait_until,
)
from support import ROOT, oral

import gsadist as gs
from gsadist.execution import lease
from gsadist.execution.location import Location

SAMPLES = 8192


@pytest.fixture(scope="module")
def expected(client, tmp_path_factory):
    store = tmp_path_factory.mktemp("undisturbed") / "s.zarr"
    return gs.run("acetaminophen-21", store, client=client, samples=SAMPLES).outputs.compute()


@pytest.mark.parametrize("victim", ["worker", "client", "scheduler"])
def test_a_killed_run_resumes_to_identical_outputs(victim, expected, tmp_path):
    assert kill_and_resume(victim, tmp_path / "s.zarr", expected, share=0.3) > 0


def test_a_live_run_has_one_writer_shows_its_status_and_stops_on_sigterm(run, tmp_path):
    store = tmp_path / "s.zarr"
    process = start_run(store, 2**22, "--workers", "1")
    try:
        wait_until(lambda: finished_chunks(store))
        assert gs.open_results(store).status()["state"] == "running"
        with pytest.raises(gs.InputError, match=f"being written by process {process.pid}"):
            run("acetaminophen-21", "s", samples=64)
        sockets = psutil.Process(process.pid).net_connections()
        assert {connection.laddr.ip for connection in sockets} <= {"127.0.0.1"}
        process.send_signal(signal.SIGTERM)
        assert "Stopped by SIGTERM" in process.communicate(timeout=60)[1]
    finally:
        process.kill()
    results = gs.open_results(store)
    assert (process.returncode, results.status()["state"]) == (1, "unfinished")
    assert f"use samples 0 to {results.samples - 1:,}" in " ".join(results.notes())


def test_another_machines_lease_is_respected_until_it_falls_silent(run, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 1.5)
    location = Location(tmp_path / "s.zarr")
    held = {"machine": "elsewhere", "pid": 1, "born": 0, "beat": 0, "token": "theirs"}
    location.write_json("writer.json", held)
    with ThreadPoolExecutor() as pool:
        attempt = pool.submit(run, "ishigami", "s", samples=64)
        while not attempt.done():
            location.write_json("writer.json", held | {"beat": time.time()})
            time.sleep(0.1)
    assert "on elsewhere" in str(attempt.exception())
    assert run("ishigami", "s", samples=64).status()["state"] == "finished"


def test_a_disk_that_refuses_writes_is_a_clear_error_and_resumes(cli):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))

    command = ("run", "acetaminophen-21", "--store", "s.zarr", "--samples", 1024)
    cli("simulate", "ishigami")  # so that no cache needs writing
    assert "Cannot write to" in cli(*command, code=1, preexec_fn=limit).stderr
    cli("indices", "s.zarr", code=2)
    assert "CLC_APAP" in cli(*command).stdout


def test_several_studies_share_a_tls_cluster_that_workers_join(cli, tmp_path):
    from distributed import Security

    security, env = Security.temporary(), {"DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True"}
    (tmp_path / "cert.pem").write_text(security.tls_ca_file)
    (tmp_path / "key.pem").write_text(security.tls_client_key)
    env["DASK_DISTRIBUTED__COMM__TLS__CA_FILE"] = str(tmp_path / "cert.pem")
    for role in ("CLIENT", "SCHEDULER", "WORKER"):
        for kind in ("cert", "key"):
            env[f"DASK_DISTRIBUTED__COMM__TLS__{role}__{kind.upper()}"] = str(
                tmp_path / f"{kind}.pem"
            )
    (tmp_path / "f.py").write_text("def f(x):\n    return x * x\n")
    (tmp_path / "f.toml").write_text(
        'model.python = "f.py:f"\nparameters.x = {distribution = "bernoulli", p = 0.5}'
    )
    with Cluster(0, "tls", env) as cluster, ThreadPoolExecutor() as pool:
        where = ("--scheduler", cluster.address, "--samples", 512)
        runs = [
            pool.submit(cli, "run", study, "--store", f"{study}.zarr", *where, env=cluster.env)
            for study in ("midazolam", "f.toml")
        ]
        cluster.add_worker()
        assert all("influential" in future.result().stdout for future in runs)
        assert "Cannot reach" in cli("run", "ishigami", "--store", "x.zarr", *where, code=2).stderr
        assert (
            "does not see the store"
            in cli(
                "run", "ishigami", "--store", "memory://x", *where, env=cluster.env, code=2
            ).stderr
        )


@pytest.fixture
def s3():
    import boto3

    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    keys = {
        "AWS_ACCESS_KEY_ID": "trial",
        "AWS_SECRET_ACCESS_KEY": "very-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    endpoint = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, **QUIET) as server, contextlib.ExitStack() as stack:
        stack.callback(server.kill)
        wait_until(lambda: is_listening(port))
        bucket = boto3.Session("trial", "very-secret", region_name="us-east-1").resource(
            "s3", endpoint_url=endpoint
        )
        settings = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
        }
        yield server, bucket.create_bucket(Bucket="studies"), os.environ | keys | settings


def test_a_run_resumes_on_s3_and_an_outage_is_a_clear_error(s3, cli):
    server, bucket, env = s3
    store, command = "s3://studies/m.zarr", ("run", "midazolam", "--samples", 4096, "--store")
    log = cli(*command, store, "--max-runs", 20_000, env=env, code=3).stderr
    log += cli(*command, store, env=env).stderr
    assert json.loads(cli("status", store, "--format", "json", env=env).stdout)["runs"] == 9 * 4096
    assert cli("screen", store, env=env).stdout == cli(*command, "local.zarr").stdout
    assert "very-secret" not in log
    assert not any(b"very-secret" in item.get()["Body"].read() for item in bucket.objects.all())
    server.kill()
    assert "Cannot read" in cli("indices", store, env=env, code=1).stderr


def test_simulate_gives_the_same_on_a_client(client):
    table = {"CL": [float(i) for i in range(1, 30)]}
    xr.testing.assert_identical(
        gs.simulate(oral(), table, client=client), gs.simulate(oral(), table)
    )


def test_the_dask_job_fits_the_operators_schema():
    import importlib.metadata

    import jsonschema

    files = importlib.metadata.files("dask-kubernetes")
    definition = yaml.safe_load(next(f for f in files if f.match("crds/daskjob.yaml")).read_text())
    *_, job = yaml.safe_load_all((ROOT / "deploy/daskjob.yaml").read_text())
    (version,) = definition["spec"]["versions"]
    assert job["apiVersion"] == f"{definition['spec']['group']}/{version['name']}"
    jsonschema.validate(job, version["schema"]["openAPIV3Schema"])
