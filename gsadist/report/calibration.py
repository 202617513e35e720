"""Figures of a calibration. Each takes a fit or its store."""

from collections.abc import Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator

from gsadist.errors import InputError
from gsadist.execution.location import StorePath
from gsadist.report.canvas import COLOURS, GREY, Figure, panels, plain, style, time_label, with_unit
from gsadist.workflow.fit import Fit, open_fit

Source = Fit | StorePath
_MOST_GROUPS, _MOST_PARAMETERS = 24, 60


def _by_group(fit: Fit, prior: bool) -> Figure:
    table, stored = (
        fit.predictions(prior),
        fit.group("prior_predictions" if prior else "predictions"),
    )
    groups, compounds = table.group.unique()[:_MOST_GROUPS], list(table.compound.unique())
    figure, axes = panels(
        len(groups), 2.5, 2.3, across=4, margin=0.8 + 2.2 * (len(groups) < 3), sharey=True
    )
    handles = {}
    for ax, group in zip(axes, groups, strict=True):
        own = table[table.group == group]
        for compound, rows in own.groupby("compound", sort=False):
            look = style(compounds.index(compound))
            if "curve" in stored:
                curve = stored.curve.sel(
                    group=group, compound=compound, time=slice(None, own.time.max())
                )
                ax.fill_between(
                    curve.time, curve[0], curve[2], color=look["color"], alpha=0.12, linewidth=0
                )
                for row, line in zip(curve, (":", "-", ":"), strict=True):
                    ax.plot(curve.time, row, line, color=look["color"], linewidth=1)
            else:
                ax.vlines(rows.time, rows.low, rows.high, look["color"], alpha=0.3, linewidth=8)
            seen, below = rows[~rows.censored], rows[rows.censored]
            (handles[with_unit(fit.study, compound)],) = ax.plot(
                seen.time, seen.value, linestyle="", markersize=3.5, **look
            )
            if len(below):
                (handles["Below this limit"],) = ax.plot(
                    below.time, below.value, "v", mfc="none", color=look["color"]
                )
        ax.set_title(plain(group, 26), size=10)
        margin = 100 if prior else 3
        ax.set(yscale="log", ylim=(table.value.min() / margin, table.value.max() * margin))
    figure.supxlabel(time_label(fit.study), size=10)
    figure.supylabel(f"{'Prior' if prior else 'Posterior'} median, 95 % band", size=10)
    figure.legend(
        handles.values(), handles, loc="outside upper center", ncols=4, frameon=False, fontsize=9
    )
    return figure


def prior_check(source: Source) -> Figure:
    """Observations against the predictions of the priors alone."""
    return _by_group(open_fit(source), prior=True)


def fits(source: Source) -> Figure:
    """Observations against the posterior's predictions, for each group."""
    return _by_group(open_fit(source), prior=False)


def observed_predicted(source: Source) -> Figure:
    """Observed against predicted, and the residuals over time."""
    fit = open_fit(source)
    table = fit.predictions().query("not censored")
    if table.empty:
        raise InputError("Every observation is below its limit, so there are no residuals.")
    figure, (left, right) = panels(2, 3.8, 3.6, margin=1.4)
    for i, (compound, rows) in enumerate(table.groupby("compound", sort=False)):
        left.hlines(rows.value, rows.low, rows.high, style(i)["color"], alpha=0.3)
        left.plot(
            rows.predicted,
            rows.value,
            linestyle="",
            markersize=3.5,
            **style(i),
            label=with_unit(fit.study, compound),
        )
        right.plot(rows.time, rows.residual, linestyle="", markersize=3.5, **style(i))
    span = [table.value.min() / 2, table.value.max() * 2]
    left.plot(span, span, color=GREY, linewidth=0.8)
    left.set(xscale="log", yscale="log", xlabel="Predicted, with 95 % interval", ylabel="Observed")
    right.axhline(0, color=GREY, linewidth=0.8)
    right.set(xlabel=time_label(fit.study), ylabel="ln (observed / predicted)")
    figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    return figure


def _scaled(fit: Fit, parameters: Sequence[str] | None) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Each parameter's label, prior quantiles and draws, as powers of ten if it is log-scaled."""
    priors, scaled = fit.study.calibration_priors, []
    for name in parameters or fit.parameters[:_MOST_PARAMETERS]:
        if name not in fit.parameters:
            raise InputError(f"{name!r} was not calibrated.")
        prior, draws = (
            priors[name].quantile(np.linspace(0.001, 0.999, 20_000)),
            fit.posterior.typical.sel(parameter=name).values,
        )
        label = with_unit(fit.study, name).replace(" (", "\n(", 1)
        scaled.append(
            (f"log₁₀ {label}", np.log10(prior), np.log10(draws))
            if priors[name].is_log
            else (label, prior, draws)
        )
    return scaled


def posteriors(source: Source, parameters: Sequence[str] | None = None) -> Figure:
    """Each typical value's posterior against its prior."""
    scaled = _scaled(open_fit(source), parameters)
    figure, axes = panels(len(scaled), 2, 1.6, across=5, margin=0.8)
    for ax, (label, prior, draws) in zip(axes, scaled, strict=True):
        ax.hist(prior, 40, density=True, color="#cccccc", histtype="stepfilled", label="Prior")
        ax.hist(
            draws.ravel(),
            30,
            density=True,
            color=COLOURS[0],
            histtype="step",
            linewidth=1.3,
            label="Posterior",
        )
        ax.set_xlabel(label, size=9)
        ax.set_yticks([])
        ax.xaxis.set_major_locator(MaxNLocator(3))
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False
    )
    return figure


def traces(source: Source, parameters: Sequence[str] | None = None) -> Figure:
    """Each chain's draws of the typical values."""
    scaled = _scaled(open_fit(source), parameters)
    figure, axes = panels(len(scaled), 2.6, 1.5, across=4, margin=0.4)
    for ax, (label, _, draws) in zip(axes, scaled, strict=True):
        kept = np.arange(0, draws.shape[1], max(1, draws.shape[1] // 250))
        for i, chain in enumerate(draws):
            ax.plot(kept, chain[kept], color=style(i)["color"], linewidth=0.4, alpha=0.7)
        ax.set_title(label.replace("\n", " "), size=8)
        ax.xaxis.set_major_locator(MaxNLocator(3))
    figure.supxlabel("Draw", size=10)
    return figure
