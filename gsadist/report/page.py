"""Writes a report: one HTML file that needs no network, or a workbook of its tables."""

import base64
import json
import math
import os
from importlib.resources import files
from numbers import Real
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from gsadist import tables
from gsadist.execution.location import StorePath
from gsadist.methods.options import Rule
from gsadist.report.content import of_fit, of_results
from gsadist.workflow.fit import Fit
from gsadist.workflow.opening import open_any
from gsadist.workflow.results import Results

#: A browser slows down beyond this many rows, and a worksheet cannot hold more than the second.
_PAGE_ROWS, _SHEET_ROWS = 3000, 1_000_000


def write_report(
    store: Results | Fit | StorePath,
    out: str | os.PathLike[str],
    cutoff: float | None = None,
    rule: Rule | None = None,
) -> Path:
    """Report on an analysis or a calibration. An `out` that ends in .xlsx gets the tables."""
    tables.require_suffix(out, ".html", ".xlsx")
    opened, out = open_any(store, cutoff, rule), Path(out)
    content = of_fit(opened) if isinstance(opened, Fit) else of_results(opened)
    if out.suffix.lower() == ".xlsx":
        finding = pd.DataFrame({content.title: content.finding + content.notes})
        sheets = {"Finding": finding} | content.results | content.record
        with tables.writing(out):
            tables.write_xlsx(
                {
                    name + " (part)" * (len(x) > _SHEET_ROWS): x[:_SHEET_ROWS]
                    for name, x in sheets.items()
                },
                out,
            )
        return out
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True).render(
        title=content.title,
        finding=content.finding,
        notes=content.notes,
        figures=[
            (caption, base64.b64encode(draw()._repr_png_()).decode())
            for caption, draw in content.figures.items()
        ],
        results=dict(_table(*item) for item in content.results.items()),
        record=dict(_table(*item) for item in content.record.items()),
        study=json.dumps(opened.study.record(), indent=1, ensure_ascii=False),
    )
    with tables.writing(out):
        out.write_text(page, encoding="utf-8")
    return out


def _cell(value: Any) -> tuple[str, Any]:
    """Its text, and the number to sort it by."""
    if not isinstance(value, Real) or isinstance(value, bool):
        return str(value), None
    return (
        ("", None)
        if math.isnan(value)
        else (f"{value:,}" if isinstance(value, int) else f"{value:.4g}", value)
    )


def _table(name: str, frame: pd.DataFrame) -> tuple[str, Any]:
    if len(frame) > _PAGE_ROWS:
        name += f" (the first {_PAGE_ROWS:,} of {len(frame):,} rows; the xlsx report has the rest)"
    frame = frame[:_PAGE_ROWS]
    frame = frame.loc[:, (frame.notna() & (frame != "")).any()]
    return name, (list(frame), [list(map(_cell, row)) for row in frame.itertuples(index=False)])
