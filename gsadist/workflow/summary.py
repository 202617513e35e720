"""What to tell a user about a store: its state, and what qualifies its indices."""

from typing import Any

import numpy as np

from gsadist.analysis import failures, saved, screening
from gsadist.analysis.reading import Context, Indices, Reading
from gsadist.errors import listing
from gsadist.execution import lease
from gsadist.execution.store import Store
from gsadist.execution.survey import survey
from gsadist.models.batch import FAILED, Status


def notes(store: Store, reading: Reading, indices: Indices) -> list[str]:
    context = reading.open()
    method, layout, arrays = context.method, context.view.layout, indices.arrays
    state, planned = screening.convergence(context, indices), store.attributes["planned"]
    size = f"{reading.count:,} {method.axis}s ({reading.count * method.runs_per_unit:,} runs)"
    verdict = "Converged" if state.converged else "Not converged"
    lines = [f"Method {reading.estimator}, {size}."]
    if state.where:
        lines[0] += f" {verdict}: the widest interval is {state.width:.3g}, for {state.where}."
    if method.design == "confirm" and not np.isnan(arrays["total"]).all():
        lines.insert(
            0,
            f"Fixing {listing(context.study.analysis.fixed, 60)} loses at most "
            f"{np.nanmax(arrays['total']):.1%} of any output's variance (95 % interval up to "
            f"{np.fmax.reduce(arrays['total_high'], None):.1%}), for "
            f"{layout.describe(int(np.nanargmax(arrays['total'])))}.",
        )
    if store.attributes["finished"] < planned and reading.count < planned:
        lines.append(
            f"The run is unfinished: these indices use {method.axis}s 0 to {reading.count - 1:,} "
            f"of {planned:,}."
        )
    if state.width > 2 and reading.count >= 256:
        lines.append('A few extreme runs dominate. Narrow the priors, or use transform = "log".')
    lines += _dependence(context)
    if context.view.logged.any():
        shares = arrays["floored"][: context.view.stored.shape[0]][..., context.view.logged].mean(
            axis=(0, 2)
        )
        floors = zip(layout.compounds, context.view.floors, shares, strict=True)
        texts = [f"{name} {floor:.3g} ({share:.2%} of values)" for name, floor, share in floors]
        lines.append(f"Outputs are logarithms, floored at: {listing(texts, 8)}.")
    undefined = np.flatnonzero(np.isnan(arrays[method.screened[0]]).all(axis=0)).tolist()
    if undefined:
        lines.append(
            "No indices, since they are constant or vary only by rounding or solver error"
            f"{', or always divide by 0' * bool(context.view.ratios)}: "
            f"{listing(map(layout.describe, undefined), 6)}."
        )
    if "dummy_total" in arrays and len(undefined) < layout.size:
        lines.append(
            f"eFAST gives a dummy parameter a total of up to "
            f"{np.nanmax(arrays['dummy_total']):.3f}; the intervals are widened by "
            "that bias, and convergence is judged without it."
        )
    causes = failures.describe(indices.statuses, store.attributes["messages"], indices.suspects)
    if indices.dropped:
        share = indices.dropped / reading.count
        lines.append(
            f"{indices.dropped:,} {method.axis}s ({share:.2%}) are left out for a failed run. "
            f"{causes}"
        )
    if redrawn := indices.statuses.get(str(Status.OK_WHEN_REDRAWN.value)):
        lines.append(f"{redrawn:,} runs failed, and their curves were drawn again. {causes}")
    return lines


def _dependence(context: Context) -> list[str]:
    factors, lines = context.method.factors, []
    if factors.joint.blocks and not factors.blocks:
        lines.append('The declared correlations are ignored, as correlated = "independent" asks.')
    for name, loadings in factors.loadings.items():
        texts = listing(f"{parameter} {x:.3f}" for parameter, x in loadings.items())
        extracted = np.mean(np.square(list(loadings.values())))
        lines.append(
            f"Correlation by a latent factor: {name} is what {listing(loadings)} share (loadings "
            f"{texts}; average variance extracted {extracted:.3f}). Their own indices are of their "
            "unique parts, not of the whole parameters."
        )
    for factor in context.method.judged:
        if factor.part == "block" and factor in factors.list:
            lines.append(f"Correlation by grouping: {factor.label} vary as one factor.")
        elif factor.part == "block":
            lines.append(
                f"Correlation by conditioning: verdicts on {factor.label} come from their joint "
                "total effect, since a small index of one does not make it safe to fix."
            )
    return lines


def status(store: Store) -> dict[str, Any]:
    attributes, method = store.attributes, store.method
    found, writer = survey(store, attributes["planned"]), lease.holder(store.location)
    state = "finished" if 0 < found.prefix == attributes["planned"] else "unfinished"
    if found.damaged or found.prefix < attributes["finished"]:
        state = "damaged"
    tolerances = store.tolerances
    report = {
        "state": "running" if writer else state,
        "title": store.study.title,
        "method": store.study.analysis.method,
        "unit": method.axis,
        "samples": found.prefix,
        "samples_planned": attributes["planned"],
        "runs": found.statuses.total(),
        "runs_planned": attributes["planned"] * method.runs_per_unit,
        "seconds_left": writer and writer.get("progress", {}).get("seconds_left"),
        "failed_runs": sum(n for code, n in found.statuses.items() if code >= FAILED),
        "statuses": {Status(code).name.lower(): n for code, n in sorted(found.statuses.items())},
        "failure_examples": list(attributes["messages"].values()),
        "rtol": tolerances and tolerances.rtol,
        "solver_seconds": round(attributes["solver_seconds"], 3),
    }
    # Only saved indices are read, so that asking costs little.
    report |= dict.fromkeys(("converged", "convergence_index", "convergence_samples", "lagging"))
    if record := attributes.get("indices"):
        reading = Reading.from_key(store.handle, record["key"])
        if indices := saved.load(reading, record):
            widest = screening.convergence(reading.open(), indices)
            report |= {
                "converged": widest.converged,
                "convergence_index": widest.width if np.isfinite(widest.width) else None,
                "convergence_samples": reading.count,
                "convergence_transform": reading.transform,
                "lagging": widest.where,
                "samples_left_out": indices.dropped,
                "predict_failure": indices.suspects,
            }
    return report
