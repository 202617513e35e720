"""How often each method's 95 % intervals hold the exact index, over many seeds."""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
from markdown_table import show

import gsadist as gs
from gsadist.execution.cluster import connect

#: Sobol's g-function: the product of (|4x − 2| + a) / (1 + a).
WEIGHTS = np.array([0, 0.5, 1, 3, 9, 9, 20, 99])


def study(**analysis: Any) -> gs.Study:
    terms = [f"(abs(4 * x{i} - 2) + {a}) / {1 + a}" for i, a in enumerate(WEIGHTS)]
    unit = {"distribution": "uniform", "low": 0, "high": 1}
    return gs.Study(
        model={"outputs": {"y": " * ".join(terms)}},
        parameters={f"x{i}": unit for i in range(len(WEIGHTS))},
        analysis=analysis,
    )


def exact() -> dict[str, np.ndarray]:
    parts, k = 1 / (3 * (1 + WEIGHTS) ** 2), len(WEIGHTS)
    variance, shapley = np.prod(1 + parts) - 1, np.zeros(k)
    for size in range(1, k + 1):
        for subset in map(list, combinations(range(k), size)):
            shapley[subset] += parts[subset].prod() / size
    # On Morris's default grid of 16 levels, with jumps of 7.
    g = (abs(4 * (np.arange(16)[:, None] + 0.5) / 16 - 2) + WEIGHTS) / (1 + WEIGHTS)
    means = (g[:9] + g[7:]).mean(axis=0) / 2
    return {
        "main": parts / variance,
        "total": parts * np.prod(1 + parts) / (1 + parts) / variance,
        "shapley": shapley / variance,
        "mu_star": abs(g[7:] - g[:9]).mean(axis=0) * 16 / 7 * means.prod() / means,
    }


def coverage(seeds: int) -> Iterator[dict[str, Any]]:
    truth = exact()
    with connect() as client, tempfile.TemporaryDirectory() as folder:
        for method in ("sobol", "jansen", "owen", "shapley", "efast", "morris"):
            for samples in (512, 4096):
                tables = []
                for seed in range(seeds):
                    chosen = study(method=method, samples=samples, seed=seed)
                    tables.append(gs.run(chosen, f"{folder}/s.zarr", client=client).table())
                    shutil.rmtree(f"{folder}/s.zarr")
                row: dict[str, Any] = {"method": method, "n": samples}
                for name in (name for name in truth if name in tables[0]):
                    low, high = (
                        np.array([t[name + end] for t in tables]) for end in ("_low", "_high")
                    )
                    inside = (low <= truth[name]) & (truth[name] <= high)
                    row[name] = f"{inside.mean():.1%} ({inside.mean(axis=0).min():.0%})"
                yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    show(coverage(parser.parse_args().seeds))
