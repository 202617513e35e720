import itertools
import subprocess
import sys

import pytest
from hypothesis import settings

import gsadist as gs
from gsadist.execution.cluster import connect

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def client():
    with connect(workers=2) as connected:
        yield connected


@pytest.fixture
def run(client, tmp_path):
    """`gs.run` on one shared cluster, into a new store unless one is named."""
    numbers = itertools.count()

    def run(study, store=None, **options):
        path = tmp_path / f"{store or next(numbers)}.zarr"
        return gs.run(study, path, client=client, **options)

    return run


@pytest.fixture
def cli(tmp_path):
    """The command line in a process of its own, which must exit with `code`."""

    def cli(*arguments, code=0, **options):
        command = [sys.executable, "-m", "gsadist", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return cli
