"""Figures of several analyses side by side. Each takes what `gs.compare` takes or returns."""

from typing import Any

import numpy as np

from gsadist.analysis.screening import INFLUENTIAL, NEGLIGIBLE, UNDECIDED
from gsadist.errors import InputError
from gsadist.report.canvas import COLOURS, GREY, Figure, panels, plain, style
from gsadist.report.sensitivity import NAMES
from gsadist.workflow.compare import Comparison, compare


def _compared(source: Any) -> Comparison:
    return source if isinstance(source, Comparison) else compare(source)


def agreement(source: Any) -> Figure:
    """Each parameter's largest index in one analysis against another, for every pair."""
    comparison = _compared(source)
    figure, axes = panels(len(comparison.pairs), 3.2, 3.1)
    for ax, pair in zip(axes, comparison.pairs.itertuples(), strict=True):
        ax.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
        ax.plot(
            comparison.maxima[pair.first],
            comparison.maxima[pair.second],
            "o",
            color=COLOURS[0],
            markersize=4,
        )
        ax.set(xlabel=plain(pair.first), ylabel=plain(pair.second))
        ax.set_title(f"Pearson {pair.pearson:.2f}, Spearman {pair.spearman:.2f}", size=10)
    return figure


def overlap(source: Any) -> Figure:
    """Each analysis's verdict on every parameter that some analysis would keep."""
    comparison = _compared(source)
    verdicts = comparison.verdicts[(comparison.verdicts != NEGLIGIBLE).any(axis=1)]
    figure, (ax,) = panels(1, 0.45 * verdicts.shape[1] + 3.6, 0.23 * len(verdicts) + 1.5)
    looks = {INFLUENTIAL: ("o", COLOURS[0]), UNDECIDED: ("D", COLOURS[1]), NEGLIGIBLE: ("_", GREY)}
    for verdict, (marker, colour) in looks.items():
        ax.plot(*np.nonzero(verdicts.values == verdict)[::-1], marker, color=colour, label=verdict)
    ax.set_xticks(range(verdicts.shape[1]), map(plain, verdicts.columns), rotation=45, ha="right")
    ax.set_yticks(range(len(verdicts)), map(plain, verdicts.index))
    ax.set(xlim=(-0.6, verdicts.shape[1] - 0.4), ylim=(len(verdicts), -1))
    figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    return figure


def treatments(
    source: Any,
    compound: str | None = None,
    time: float | None = None,
    metric: str | None = None,
) -> Figure:
    """Main and total effects on one output, by default the last, under each analysis."""
    comparison = _compared(source)
    given = {
        key: x
        for key, x in (("compound", compound), ("time", time), ("metric", metric))
        if x is not None
    }
    tables, title = {}, ""
    for name, results in comparison.results.items():
        table, layout = results.table(), results.layout
        fits = [i for i in range(layout.size) if given.items() <= layout.locate(i).items()]
        if not fits or "main" not in table:
            raise InputError(f"{name} has no {'main effects' if fits else 'such output'}.")
        unique = {
            f.label: f"{f.label} (unique part)"
            for f in results.store.method.factors.list
            if f.part == "unique"
        }
        tables[name], title = (
            table.iloc[fits[-1] :: layout.size].set_index("parameter").rename(unique),
            layout.describe(fits[-1]),
        )
    labels = list(dict.fromkeys(label for table in tables.values() for label in table.index))
    figure, axes = panels(
        2, 3.2, (0.12 * len(tables) + 0.1) * len(labels) + 1.2, margin=3, sharex=True, sharey=True
    )
    for ax, index in zip(axes, ("main", "total"), strict=True):
        for i, (name, table) in enumerate(tables.items()):
            y = np.array([labels.index(label) for label in table.index]) + 0.7 * (
                (i + 0.5) / len(tables) - 0.5
            )
            ax.hlines(y, table[f"{index}_low"], table[f"{index}_high"], style(i)["color"])
            ax.plot(table[index], y, linestyle="", markersize=5, **style(i), label=plain(name))
        for row in range(0, len(labels), 2):
            ax.axhspan(row - 0.5, row + 0.5, color="#f2f2f2", zorder=0)
        ax.set_yticks(range(len(labels)), map(plain, labels))
        ax.set(xlabel=f"{NAMES[index]} on {plain(title)}", ylim=(len(labels) - 0.5, -0.5))
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False, fontsize=9
    )
    return figure
