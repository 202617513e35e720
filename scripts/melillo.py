"""Redraws the ρ sweeps of Melillo & Darwich (2021), and prints their midazolam table.

The paper is doi:10.1007/s10928-021-09764-x.
"""

import argparse
import tempfile
import time

import numpy as np
import pandas as pd
from markdown_table import show

import gsadist as gs
from gsadist.cases import algebraic
from gsadist.execution.cluster import connect
from gsadist.report.canvas import Figure, panels, style

TREATMENTS = ("independent", "kucherenko", "grouped", "latent")


def sweeps(folder: str) -> Figure:
    tables = []
    with connect() as client:
        for rho in np.arange(-9, 10) / 10:
            keys = algebraic.study(1, rho)
            keys["model"]["outputs"] = {str(i): text for i, text in algebraic.FORMULAS.items()}
            for treatment in TREATMENTS:
                options = {"correlated": treatment, "samples": 10_000, "client": client}
                results = gs.run(gs.Study(**keys), f"{folder}/{treatment}{rho}.zarr", **options)
                tables.append(results.table().assign(rho=rho, treatment=treatment))
    table = pd.concat(tables)
    figure, axes = panels(12, 2.6, 2.2, across=4, margin=1.6, sharex=True, sharey=True)
    factors, handles = list(table.parameter.unique()), {}
    for (model, treatment, factor), rows in table.groupby(["compound", "treatment", "parameter"]):
        ax = axes[4 * (int(model) - 1) + TREATMENTS.index(treatment)]
        look = style(factors.index(factor)) | {"markersize": 3, "markevery": 3}
        (handles[factor],) = ax.plot(rows.rho, rows.main, **look)
        ax.plot(rows.rho, rows.total, "--", **look)
        ax.set_title(f"{algebraic.FORMULAS[int(model)]}, {treatment}", size=9)
    figure.supxlabel("ρ between X1 and X4. Under latent, these two stand for their unique parts.")
    figure.supylabel("Main (solid) and total (dashed) effect")
    figure.legend(handles.values(), handles, loc="outside right upper", frameon=False)
    return figure


def midazolam(folder: str) -> None:
    started = time.perf_counter()
    found = {
        name: gs.run("midazolam", f"{folder}/{name}.zarr", correlated=name, samples=10_000).table()
        for name in TREATMENTS
    }
    print(f"The four midazolam analyses took {time.perf_counter() - started:.1f} s.\n")
    rows: dict[str, dict[str, str]] = {}
    for treatment, table in found.items():
        for row in table[table.metric == "auc"].itertuples():
            cells = rows.setdefault(row.parameter, {"factor": row.parameter})
            cells[treatment] = f"{row.main:.3f} / {row.total:.3f}"
    show(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="sweeps.png")
    out = parser.parse_args().out
    with tempfile.TemporaryDirectory() as folder:
        midazolam(folder)
        sweeps(folder).savefig(out, dpi=90)


if __name__ == "__main__":
    main()
