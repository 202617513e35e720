"""Prints rows as a Markdown table, for the other scripts."""

import sys
from collections.abc import Iterable
from typing import Any


def show(rows: Iterable[dict[str, Any]]) -> None:
    table = []
    for row in rows:
        table.append(row)
        print(*map(cell, row.values()), file=sys.stderr)  # to show progress
    columns = list(dict.fromkeys(key for row in table for key in row))
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for row in table:
        print("| " + " | ".join(cell(row.get(key, "")) for key in columns) + " |", flush=True)


def cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.01 else f"{value:.2g}"
