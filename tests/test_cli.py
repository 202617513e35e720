import io
import json
import socket

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gsadist as gs
from gsadist import cases
from gsadist.workflow.starter import init


def frame(done):
    return pd.read_csv(io.StringIO(done.stdout))


def test_from_a_bundled_study_to_its_tables(cli, tmp_path):
    cli("init", "midazolam")
    assert "already exists" in cli("init", "midazolam", code=2).stderr
    assert (
        json.loads(cli("check", "midazolam.toml", "--samples", 256, "--format", "json").stdout)[
            "runs"
        ]
        == 2304
    )
    ranked = cli("run", "midazolam.toml", "--store", "m.zarr", "--samples", 256, "--workers", 1)
    assert ranked.stdout.splitlines()[1].split()[:2] == ["sex", "influential"]
    assert "latent factor" in ranked.stderr

    indices = frame(cli("indices", "m.zarr"))
    assert (
        ",".join(indices)
        == "parameter,compound,time,metric,main,main_low,main_high,total,total_low,total_high"
    )
    assert (indices.time.isna() != indices.metric.isna()).all()
    screen = frame(cli("screen", "m.zarr", "--format", "csv", "--cutoff", 0.9))
    assert (list(screen)[:2], len(screen), set(screen.verdict)) == (
        ["parameter", "verdict"],
        6,
        {"negligible"},
    )
    status = json.loads(cli("status", "m.zarr", "--format", "json").stdout)
    assert (status["state"], status["runs"], status["failed_runs"]) == ("finished", 2304, 0)
    assert len(frame(cli("measure", "m.zarr", "prcc"))) == 6 * 8


def test_simulate_prints_tidy_rows(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("x1,x2\n0,1\n1,0\n")
    assert cli("simulate", "ishigami").stdout == "sample,compound,time,value\n0,y,,0.0\n"
    assert_allclose(
        frame(cli("simulate", "ishigami", "--table", "rows.csv")).value, [4.956514, 0.841471], 1e-6
    )


def test_exit_three_names_the_lagging_output_in_json_logs(cli):
    done = cli(
        "run", "ishigami", "--store", "i.zarr", "--max-samples", 256, "--log-format", "json", code=3
    )
    last = [json.loads(line) for line in done.stderr.splitlines()][-1]
    assert last["event"] == "budget"
    assert " on y " in last["message"]


def test_bad_input_gives_one_line_and_exit_two(cli, tmp_path):
    (tmp_path / "bad.toml").write_text("[model]\nbuiltin = ishigami\n")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        for arguments, message in [
            (("check", "bad.toml"), "bad.toml: This is not valid TOML: Invalid value (at line 2"),
            (("check", "acetaminofen"), "Did you mean 'acetaminophen'"),
            (("indices", "none.zarr"), "There is no store"),
            (("run", "ishigami", "--store", "s.zarr", "--scheduler", address), "Cannot reach"),
        ]:
            (line,) = cli(*arguments, code=2).stderr.splitlines()
            assert message in line
    assert not (tmp_path / "s.zarr").exists()


@pytest.mark.parametrize("name", cases.NAMES)
def test_a_copied_study_is_the_same_study(name, tmp_path):
    assert (
        gs.load_study(init(name, tmp_path / "copy.toml")).identity == gs.load_study(name).identity
    )
