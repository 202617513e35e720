"""Test functions whose indices are known exactly."""

import math
from typing import Any

#: From Melillo & Darwich (2021), doi:10.1007/s10928-021-09764-x.
FORMULAS = {1: "X1 + X2 + X2 * X3", 2: "X1 + X2 + X1 * X3", 3: "X1 + X2 + X3 + X4"}


def study(number: int, rho: float = 0.7) -> dict[str, Any]:
    names = ("X1", "X2", "X3", "X4")
    return {
        "model": {"parameters": dict.fromkeys(names, 0), "outputs": {"Y": FORMULAS[number]}},
        "parameters": {name: {"distribution": "normal", "mean": 0, "sd": 1} for name in names},
        "correlations": [{"between": ["X1", "X4"], "rho": rho}],
    }


def ishigami() -> dict[str, Any]:
    prior = {"distribution": "uniform", "low": -math.pi, "high": math.pi}
    return {
        "model": {
            "parameters": {"a": 7, "b": 0.1},
            "outputs": {"y": "sin(x1) + a * sin(x2)**2 + b * x3**4 * sin(x1)"},
        },
        "parameters": dict.fromkeys(("x1", "x2", "x3"), prior),
    }
