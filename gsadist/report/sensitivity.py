"""Figures of one sensitivity analysis. Each takes results or a store, and a view's keywords."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.patches import Patch, Rectangle

from gsadist.analysis.screening import CONVERGED_BELOW
from gsadist.errors import InputError, suggest
from gsadist.execution.location import StorePath
from gsadist.report.canvas import COLOURS, GREY, Figure, panels, plain, style, time_label, with_unit
from gsadist.study.outputs import Layout
from gsadist.workflow.results import Results, open_results

Source = Results | StorePath
NAMES = {
    "main": "Main effect",
    "total": "Total effect",
    "block_total": "Total effect of its block",
    "shapley": "Shapley effect",
    "mu_star_norm": "Normalised μ*",
    "sigma_norm": "Normalised σ",
}
_SUFFIXES = {"unique": " (unique part)", "shared": " (shared part)", "group": " (group)"}
_MOST_PANELS = 9


class Shown:
    """One index of an analysis, as (factor, scenario, compound, column), largest factor first."""

    def __init__(self, source: Source, index: str | None, top: int, view: dict[str, Any]):
        self.results = open_results(source)
        context, indices = self.results.computed(**view)
        method, self.layout, self.study = context.method, context.view.layout, context.study
        choices = [name for name in method.reported if name in NAMES]
        self.index = index or ("total" if "total" in choices else choices[0])
        if self.index not in choices:
            raise InputError(f"There is no index {index!r} to plot. {suggest(self.index, choices)}")
        self.arrays, self.cutoff = indices.arrays, self.results.criterion(None, None)[0]
        flat = np.nan_to_num(
            self.arrays[self.index].reshape(method.size("parameter"), -1), nan=-np.inf
        )
        self.order = np.argsort(-flat.max(axis=1), kind="stable")[:top]
        self.peaks = flat.argmax(axis=1)[self.order]
        parts = {f.label: f.part for f in (*method.judged, *method.factors.list)}
        labels = np.array(method.labels["parameter"])[self.order]
        self.labels = [plain(label) + _SUFFIXES.get(parts[label], "") for label in labels]
        self.subset = f", the largest {top} of {len(flat)}" if top < len(flat) else ""

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name][self.order]

    def at_peak(self, name: str) -> np.ndarray:
        return self[name].reshape(len(self.order), -1)[np.arange(len(self.order)), self.peaks]


def _series(layout: Layout, compounds: Sequence[str] | None) -> list[tuple[int, int, str]]:
    """Each panel's scenario, compound and title."""
    for name in compounds or ():
        if name not in layout.compounds:
            raise InputError(f"There is no compound {name!r}. {suggest(name, layout.compounds)}")
    pairs = product(compounds or layout.compounds, enumerate(layout.scenarios or [""]))
    found = [
        (s, layout.compounds.index(c), plain(f"{c}, {name}" if name else c))
        for c, (s, name) in pairs
    ]
    return found if compounds else found[:_MOST_PANELS]


def _span(ax: Any, times: Sequence[float]) -> Any:
    """Draws an interval: a band, or a bar if there is one time."""
    if len(times) > 1:
        return partial(ax.fill_between, times)
    ax.set_xticks(times)
    return partial(ax.vlines, times, linewidth=12)


def heatmap(
    source: Source,
    index: str | None = None,
    compounds: Sequence[str] | None = None,
    top: int = 60,
    **view: Any,
) -> Figure:
    """An index by parameter and time, for each compound. Cells below the cut-off are pale."""
    shown = Shown(source, index, top, view)
    layout, rows, series = shown.layout, len(shown.labels), _series(shown.layout, compounds)
    edges = [
        0,
        shown.cutoff / 5,
        shown.cutoff,
        *(x for x in (0.1, 0.2, 0.4, 0.6, 0.8) if x > shown.cutoff),
        1,
    ]
    strong = colormaps["YlGnBu"](np.linspace(0.3, 1, len(edges) - 3))
    colours = ListedColormap(["white", "#fff6c9", *strong]).with_extremes(bad="none")
    # Metrics, and a few undefined times, stay visible beside any number of others.
    times, count = len(layout.times), layout.shape[2]
    widths = np.where(np.arange(count) < times, min(1, 12 / max(times, 1)), 1.0)
    undefined = np.isnan(shown[shown.index]).any(axis=(0, 1, 2))
    widths[undefined] = widths[undefined].clip(0.5 / max(undefined.sum(), 1))
    x = np.cumsum([0, *widths])
    width = max(1.2, min(0.3 * x[-1], 5))
    figure, axes = panels(
        len(series), width + 0.2, max(0.19 * rows, 1.5) + 1.3, margin=3.4, sharey=True
    )
    ticks = [*range(0, times, -(-times // 12) or 1), *range(times, count)]
    texts = [f"{t:.4g}" for t in layout.times] + [plain(name, 18) for name in layout.metrics] or [
        ""
    ]
    for ax, (s, c, title) in zip(axes, series, strict=True):
        ax.add_patch(Rectangle((0, 0), x[-1], rows, hatch="////", fc="#dddddd", ec="#888888", lw=0))
        values = np.ma.masked_invalid(shown[shown.index][:, s, c].clip(0, 1 - 1e-9))
        mesh = ax.pcolormesh(
            x, np.arange(rows + 1), values, cmap=colours, norm=BoundaryNorm(edges, colours.N)
        )
        ax.set_xticks(((x[1:] + x[:-1]) / 2)[ticks], [texts[i] for i in ticks], rotation=90)
        ax.set_yticks(np.arange(rows) + 0.5, shown.labels)
        ax.set(title=title, xlabel=time_label(shown.study) if times else "", ylim=(rows, 0))
        ax.spines[:].set_visible(True)
        ax.axvline(x[times], color="k", linewidth=0.8)
    bar = figure.colorbar(
        mesh,
        ax=axes,
        ticks=edges,
        label=NAMES[shown.index] + shown.subset,
        shrink=min(1, 16 / rows),
        aspect=14,
        anchor=(0, 1),
    )
    bar.set_ticklabels(
        [f"{edge:g}" + " cut-off" * (edge == shown.cutoff) for edge in edges], size=9
    )
    if undefined.any():
        key = Patch(
            hatch="////", fc="#dddddd", ec="#888888", label="Undefined: the output does not vary"
        )
        figure.legend(handles=[key], loc="outside lower right", frameon=False)
    return figure


def ranking(source: Source, index: str | None = None, top: int = 25, **view: Any) -> Figure:
    """Each factor's index where it is largest, with its interval; totals split into their parts."""
    shown = Shown(source, index, top, view)
    y, value = np.arange(len(shown.labels)), shown.at_peak(shown.index)
    figure, (ax,) = panels(1, 8, 0.26 * len(y) + 1.4)
    if shown.index == "total" and "main" in shown.arrays:
        main = shown.at_peak("main")
        ax.barh(y, np.clip(main, 0, value), color=COLOURS[0], label="Main effect")
        ax.barh(
            y,
            (value - main.clip(0)).clip(0),
            left=main.clip(0),
            color=COLOURS[1],
            label="Interactions",
        )
        if (above := main > shown.at_peak("total_high") + 0.02).any():
            ax.plot(
                main[above], y[above], "D", color=COLOURS[0], label="Main effect above the total"
            )
    else:
        ax.barh(y, value, color=COLOURS[0])
    ax.hlines(
        y,
        *(shown.at_peak(f"{shown.index}_{end}") for end in ("low", "high")),
        "k",
        label="95 % interval",
    )
    ax.axvline(shown.cutoff, color=GREY, linestyle="--", label=f"Cut-off {shown.cutoff:g}")
    ax.set_xlim(right=1.04 * ax.get_xlim()[1])
    ax.set_yticks(y, shown.labels)
    ax.set(xlabel=f"{NAMES[shown.index]} at its largest{shown.subset}", ylim=(len(y) - 0.4, -0.6))
    places = [
        plain(shown.layout.describe(p), 44) if x > 0 else ""
        for p, x in zip(shown.peaks, value, strict=True)
    ]
    beside = ax.secondary_yaxis("right")
    beside.set_yticks(y, places, size=8, color=GREY)
    beside.tick_params(length=0)
    beside.spines[:].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize=9)
    return figure


def over_time(
    source: Source,
    index: str | None = None,
    compounds: Sequence[str] | None = None,
    top: int = 8,
    **view: Any,
) -> Figure:
    """The leading factors' index over time, with intervals."""
    shown = Shown(source, index, top, view)
    times, series = shown.layout.times, _series(shown.layout, compounds)
    if not times:
        raise InputError("This study has no time courses to plot.")
    figure, axes = panels(len(series), 3.1, 2.8, margin=2.2, sharey=True)
    for ax, (s, c, title) in zip(axes, series, strict=True):
        for i, label in enumerate(shown.labels):
            value, low, high = (
                shown[shown.index + end][i, s, c, : len(times)] for end in ("", "_low", "_high")
            )
            ax.plot(
                times, value, **style(i), markersize=4, markevery=-(-len(times) // 12), label=label
            )
            _span(ax, times)(low, high, color=style(i)["color"], alpha=0.2)
        ax.axhline(shown.cutoff, color=GREY, linestyle="--", linewidth=1, label="Cut-off")
        ax.set(title=title, xlabel=time_label(shown.study))
    figure.supylabel(NAMES[shown.index], size=10)
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False, fontsize=9
    )
    return figure


def morris(source: Source, top: int = 12, **view: Any) -> Figure:
    """Normalised μ* against σ, each at its largest. The `top` factors are named."""
    shown = Shown(source, "mu_star_norm", 10_000, view)
    x, y = (
        np.fmax.reduce(shown[name].reshape(len(shown.order), -1), 1)
        for name in ("mu_star_norm", "sigma_norm")
    )
    figure, (ax,) = panels(1, 7.5, 4.2)
    ax.add_patch(
        Rectangle((0, 0), shown.cutoff, shown.cutoff, color="#eeeeee", label="Below the cut-off")
    )
    for i, label in enumerate(shown.labels[:top]):
        ax.plot(
            x[i],
            np.nan_to_num(y[i]),
            linestyle="",
            **style(i),
            clip_on=False,
            label=label + " (no σ)" * bool(np.isnan(y[i])),
        )
    if len(x) > top:
        ax.plot(x[top:], y[top:], ".", color=GREY, clip_on=False, label=f"{len(x) - top} others")
    ax.set(
        xlabel="Normalised μ*: the size of the effect",
        ylabel="Normalised σ: curvature and interaction",
    )
    ax.set(xlim=(0, 1.05), ylim=(0, 1.05 * np.fmax.reduce([*y, 0.5])))
    figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    return figure


def convergence(source: Any, **view: Any) -> Figure:
    """The widest interval against the number of runs, for one analysis or a comparison."""
    named = getattr(source, "results", None) or {"": open_results(source)}
    figure, (ax,) = panels(1, 6, 3.2)
    for i, (name, results) in enumerate(named.items()):
        table = results.convergence(**view)
        ax.plot(table.runs, table.width.where(table.width < np.inf), **style(i), label=plain(name))
    ax.axhline(
        CONVERGED_BELOW, color=GREY, linestyle="--", label=f"Converged below {CONVERGED_BELOW}"
    )
    ax.set(xscale="log", xlabel="Model runs", ylabel="Widest 95 % interval", ylim=(0, None))
    ax.tick_params(axis="x", which="minor", labelbottom=False)
    ax.legend(frameon=False, fontsize=9)
    return figure


def bands(source: Source, compounds: Sequence[str] | None = None) -> Figure:
    """The median time course under the priors, with its 50 % and 95 % bands."""
    results = open_results(source)
    layout = results.layout
    if not layout.times:
        raise InputError("This study has no time courses to plot.")
    values, series = (
        results.bands().value.values.reshape(5, *layout.shape[:2], -1),
        _series(layout, compounds),
    )
    figure, axes = panels(len(series), 3.3, 2.9, margin=1.2)
    for ax, (s, c, title) in zip(axes, series, strict=True):
        q, fill = values[:, s, c], _span(ax, layout.times)
        fill(q[0], q[4], color="#c6dcec", label="95 %")
        fill(q[1], q[3], color="#7fb8d8", label="50 %")
        ax.plot(
            layout.times,
            q[2],
            color="k",
            marker="o" * (len(layout.times) < 20),
            markersize=3,
            label="Median",
        )
        is_ratio = s >= results.study.layout.shape[0]
        ax.set(
            title=title,
            xlabel=time_label(results.study),
            ylabel="Ratio" if is_ratio else with_unit(results.study, layout.compounds[c]),
        )
        if results.study.outputs.transform == "log" and (top := np.nanmax(q, initial=0)) > 0:
            ax.set(yscale="log", ylim=(max(q[q > 0].min(), top * 1e-8) / 1.5, top * 1.5))
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False, fontsize=9
    )
    return figure
