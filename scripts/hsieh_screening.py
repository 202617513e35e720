"""Repeats the comparison of methods in Hsieh et al. (2018), doi:10.3389/fphar.2018.00588.

Four methods, both parameter sets, n = 1,024 to 8,192, beside the paper's screening.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from markdown_table import show

import gsadist as gs

STUDIES = {"original": "acetaminophen-21", "full": "acetaminophen"}
_BOTH = {"SULT_VmaxC", "UGT_VmaxC", "Vmax_AG", "Vmax_AS", "kGA_syn", "kPAPS_syn"}
_BOTH |= {"CLC_APAP", "CLC_AG", "CLC_AS"}
#: What the paper's rule gave at a cut-off of 0.05, and at 0.01 for the full set.
INFLUENTIAL = {"original": _BOTH | {"Tg", "SULT_Km_apap"}, "full": _BOTH | {"BP_APAP"}}
TWENTY = INFLUENTIAL["original"] | {"UGT_Km", "Km_AG", "Km_AS", "QCC", "BP_APAP"}
TWENTY |= {f"P{tissue}_APAP" for tissue in "FLMS"}
METHODS: dict[str, dict[str, Any]] = {
    "efast": {"allow_aliasing": True},
    "jansen": {},
    "owen": {},
    "morris": {"levels": 5, "jump": 3, "grid": "bounds"},
}
CONVERGED = Path(__file__).parent.parent / "tests/data/acetaminophen_indices.csv"


def gap(table: pd.DataFrame, other: pd.DataFrame) -> float:
    both = table.merge(other, on=["parameter", "compound", "time"])
    return max(abs(both[f"{name}_x"] - both[f"{name}_y"]).max() for name in ("main", "total"))


def differences(results: gs.Results, expected: set[str]) -> str:
    """Parameters that only we (+) or only the paper (−) select; * if an interval spans 0.05."""
    verdicts, table = results.screening(rule="main-or-interaction").verdict, results.table()
    found = set(verdicts.index[verdicts == "influential"])
    if "main" not in table:
        return f"{len(found)} by the cut-off of 0.1"
    half = (table.main_high - table.main_low) / 2
    near = (abs(table.main - 0.05) < half) | (abs(table.total - table.main - 0.05) < half)
    marks = [
        "−+"[name in found] + name + "*" * bool(near[table.parameter == name].any())
        for name in sorted(found ^ expected)
    ]
    return f"{len(found)}: {' '.join(marks[:5]) or 'the same'}" + " …" * (len(marks) > 5)


def comparison(folder: str, published: Path | None) -> Iterator[dict[str, Any]]:
    converged = pd.read_csv(CONVERGED)
    for subset, study in STUDIES.items():
        for samples in (1024, 2048, 4096, 8192):
            found = {}
            for method, options in METHODS.items():
                store = f"{folder}/{subset}-{method}{samples * (method == 'efast')}.zarr"
                results = gs.run(study, store, method=method, samples=samples, **options)
                found[method], table = results, results.table()
                row = {"set": subset, "n": samples, "method": method}
                row["widest interval"] = results.convergence().width.iloc[-1]
                if method != "morris":
                    row["from converged"] = gap(table, converged[converged.set == subset])
                    if published:
                        theirs = pd.read_csv(published).query(
                            "set == @subset and method == @method"
                        )
                        row["from the paper's"] = gap(table, theirs)
                if method != "efast":
                    row["Pearson with eFAST"] = gs.compare(found).pairs.pearson[len(found) - 2]
                yield row | {"selected": differences(results, INFLUENTIAL[subset])}


def costs(folder: str) -> Iterator[dict[str, Any]]:
    """The paper's largest job, which took it 0.33 h, beside the default method."""
    for method, options in (("efast", {"replicates": 1, "dummy": False}), ("sobol", {})):
        spent = []
        for i in range(3):
            started = time.perf_counter()
            store = f"{folder}/cost-{method}-{i}.zarr"
            results = gs.run("acetaminophen", store, method=method, samples=8192, **options)
            spent.append(time.perf_counter() - started)
        runs = results.status()["runs"]
        yield {
            "method": method,
            "runs": runs,
            "s": np.min(spent),
            "µs a run": 1e6 * min(spent) / runs,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--published", type=Path, help="the authors' indices, as a CSV table")
    with tempfile.TemporaryDirectory() as folder:
        show(comparison(folder, parser.parse_args().published))
        print()
        show(costs(folder))


if __name__ == "__main__":
    main()
