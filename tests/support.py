"""Studies and reference data that several test files share."""

import hashlib
from pathlib import Path

import pandas as pd
import pytest

import gsadist as gs

ROOT = Path(__file__).parent.parent
UNIT = {"distribution": "uniform", "low": 0, "high": 1}


def reference(name):
    return pd.read_csv(ROOT / "tests" / "data" / f"{name}.csv")


def shared(path):
    found = ROOT.parent / "shared" / path
    if not found.exists():
        pytest.skip(f"needs ../shared/{path}")
    return found


def formula(outputs, count=2, prior=UNIT, /, **keys):
    """A study of expressions in x1, x2, ..."""
    outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
    priors = {f"x{i + 1}": prior for i in range(count)}
    return gs.Study(**{"model": {"outputs": outputs}, "parameters": priors} | keys)


def oral_keys(**keys):
    return {
        "model": {
            "parameters": {"ka": 1.2, "CL": 5.0, "V": 40.0, "ke": "CL / V"},
            "states": {"gut": 0, "central": 0},
            "rates": {"gut": "-ka * gut", "central": "ka * gut - ke * central"},
            "outputs": {"drug": "central / V"},
        },
        "doses": [{"into": "gut", "amount": 100}],
        "outputs": {"times": [0.5, 1, 2, 4, 8, 12, 24]},
        "parameters": {
            "CL": {"distribution": "lognormal", "median": 5, "sdlog": 0.3},
            "V": {"distribution": "normal", "mean": 40, "sd": 6, "low": 20, "high": 60},
            "ka": {"distribution": "loguniform", "low": 0.3, "high": 3},
        },
    } | keys


def oral(**keys):
    """One compartment with first-order absorption."""
    return gs.Study(**oral_keys(**keys))


def fingerprint(folder):
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path): hashlib.md5(path.read_bytes()).hexdigest() for path in files}
