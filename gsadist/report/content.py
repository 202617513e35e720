"""What a report says: the finding, its figures and tables, and how to repeat it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pandas as pd

from gsadist.analysis.screening import INFLUENTIAL, NEGLIGIBLE, UNDECIDED
from gsadist.errors import listing
from gsadist.models.ode import OdeModel
from gsadist.report import plot
from gsadist.report.canvas import Figure
from gsadist.study import Study
from gsadist.study.display import priors_frame
from gsadist.workflow.fit import Fit
from gsadist.workflow.results import Results


class Content:
    """`figures` maps captions to what draws them. The model and versions complete the `record`."""

    def __init__(
        self,
        kind: str,
        source: Results | Fit,
        finding: list[str],
        notes: list[str],
        figures: Mapping[str, Callable[[Any], Figure]],
        results: dict[str, pd.DataFrame],
        record: dict[str, pd.DataFrame],
    ):
        study, versions = source.study, source.store.attributes["versions"]
        self.title = f"{kind}: {study.title}" if study.title else kind
        self.finding, self.notes, self.results = finding, notes, results
        self.figures = {caption: partial(draw, source) for caption, draw in figures.items()}
        self.record = record | _model(study) | {"Versions": _facts(versions)}


def _facts(facts: dict[str, Any]) -> pd.DataFrame:
    rows = [
        (key.replace("_", " "), str(value))
        for key, value in facts.items()
        if value not in (None, "", [], {}, ())
    ]
    return pd.DataFrame(rows, columns=["item", "value"])


def _model(study: Study) -> dict[str, pd.DataFrame]:
    model = study.model
    if not isinstance(model, OdeModel):
        return {"Model": _facts(model.model_dump())}
    parts = ("parameters", "states", "definitions", "rates", "outputs")
    rows = [(part, name, text) for part in parts for name, text in getattr(model, part).items()]
    tables = {
        "Model": pd.DataFrame(rows, columns=["part", "name", "expression"]),
        "Doses": pd.DataFrame([dose.model_dump(exclude_none=True) for dose in study.doses]),
        "Correlations": pd.DataFrame(
            [pair for entry in study.correlations for pair in entry.pairs()],
            columns=["first", "second", "rho"],
        ),
    }
    return {name: table for name, table in tables.items() if len(table)}


def _count(names: Any) -> str:
    return f"{len(names)} parameter{'s' * (len(names) != 1)}"


def of_results(results: Results) -> Content:
    study, store = results.study, results.store
    cutoff, rule = results.criterion(None, None)
    table, (context, indices), notes = results.screening(), results.computed(), results.notes()
    found = {
        verdict: list(table.index[table.verdict == verdict])
        for verdict in (INFLUENTIAL, UNDECIDED, NEGLIGIBLE)
    }
    leads = {
        INFLUENTIAL: "Influential, the strongest first",
        UNDECIDED: "Undecided, and so best kept",
        NEGLIGIBLE: "Negligible for every output, and so each safe to fix",
    }
    finding = [
        f"{leads[verdict]} ({_count(names)}): {listing(names, 60)}."
        if names
        else f"No parameter is {verdict}."
        for verdict, names in found.items()
    ]
    state = "has converged" if results.converged else "has not converged, so its indices are rough"
    finding.append(
        f"The analysis {state}. Verdicts use a cut-off of {cutoff:g} and the rule “{rule}”."
    )
    if store.method.design == "confirm":
        finding, notes = notes[:1], notes[1:]
    elif len(found[NEGLIGIBLE]) > 1:
        notes.append(
            "Small effects can add up: gsadist confirm measures what fixing them all loses."
        )

    figures: dict[str, Callable[[Results], Figure]] = {
        "Each factor's largest index, and the output where it occurs.": plot.ranking,
        "Indices by output.": plot.heatmap,
    }
    if store.method.design == "morris":
        figures["Factors far from the origin matter; those high up act non-linearly."] = plot.morris
    if len(study.layout.times) > 1:
        figures["The leading factors over time, with 95 % intervals."] = plot.over_time
    if study.layout.times and store.method.draws:
        figures["The outputs under the priors."] = plot.bands
    figures["Convergence."] = plot.convergence
    tables = {"Screening": table.reset_index(), "Indices": results.table()}
    if store.method.design == "confirm":
        del tables["Screening"]
    if "pair" in store.method.labels:
        tables["Second-order indices"] = results.table("pair")
    tolerances, status = store.tolerances, results.status()
    design = study.analysis.model_dump(include={"method", "seed", *store.method.options}) | {
        "correlated": study.correlations and (study.analysis.correlated or "default"),
        f"{store.method.axis}s": results.samples,
        "runs": results.samples * store.method.runs_per_unit,
        "transform": study.outputs.transform,
        "floors": (
            context.view.is_log
            and listing(map("{} {:.3g}".format, study.layout.compounds, context.view.floors), 99)
        )
        or None,
        "failed_runs": status["failed_runs"],
        "samples_left_out": indices.dropped,
    }
    if tolerances:
        design["solver"] = (
            f"Rodas5P, rtol {tolerances.rtol:.3g}, atol {tolerances.atol:.3g}"
            + " of each state's nominal peak" * bool(tolerances.scales)
        )
        design["solver_check"] = (
            f"In {len(store.pilot.values)} runs solved again more tightly, error is at most "
            f"{context.accuracy.error.max():.2g} of an output's standard deviation"
        )
    record = {"Design": _facts(design), "Priors": priors_frame(study.nominal, study.parameters)}
    return Content("Sensitivity analysis", results, finding, notes, figures, tables, record)


def of_fit(fit: Fit) -> Content:
    study, status, data = fit.study, fit.status(), fit.store.data
    size = f"{len(data.value)} observations in {len(data.groups)} group(s)"
    finding = [f"A {status['level']} calibration of {_count(fit.parameters)} to {size}."]
    figures, tables = {"Do the priors cover the data?": plot.prior_check}, {}
    if fit.has_draws:
        goodness = fit.goodness()
        finding += [*fit.notes(), f"The log-likelihood is {goodness.log_likelihood.sum():.1f}."]
        if goodness.r2.notna().any():
            finding[-1] += (
                f" R² of the logarithms is {goodness.r2.min():.2f} in the worst group and "
                f"{goodness.r2.max():.2f} in the best."
            )
        figures = {
            "The fit to each group.": plot.fits,
            "Observed against predicted, and residuals.": plot.observed_predicted,
            "Priors and posteriors of the typical values.": plot.posteriors,
            "Traces.": plot.traces,
        } | figures
        if all(data.censored):
            figures = {k: draw for k, draw in figures.items() if draw != plot.observed_predicted}
        tables = {"Posterior": fit.summary(), "Groups": goodness.reset_index()}
    else:
        finding.append("It has no draws yet.")
    tables["Predictions"] = fit.predictions(prior=not fit.has_draws)
    priors = study.calibration_priors
    settings = study.calibration.model_dump(exclude={"priors", "parameters"}) | {
        "seed": study.analysis.seed
    }
    record = {
        "Sampling": _facts(settings | status),
        "Priors": priors_frame(study.nominal, {n: priors[n] for n in fit.parameters}),
    }
    notes = ["Parameters that were not calibrated stay at their nominal values."]
    return Content("Calibration", fit, finding, notes, figures, tables, record)
