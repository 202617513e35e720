"""`run`, in one stage or two, and the confirmation of a screening."""

import logging
import warnings
from typing import Any

from distributed import Client

from gsadist.analysis import screening
from gsadist.errors import ConvergenceWarning, InputError
from gsadist.execution import cluster
from gsadist.execution.location import Location, StorePath
from gsadist.execution.simulator import simulator
from gsadist.execution.store import Store
from gsadist.methods.options import Rule
from gsadist.models.function import OutsideModel
from gsadist.schema import digest
from gsadist.study import Study, StudySource, load_study
from gsadist.workflow.budget import Budget
from gsadist.workflow.results import Results, open_results
from gsadist.workflow.runner import Runner

log = logging.getLogger("gsadist")

#: Morris's first stage is rough, so it sets aside only what is well below its usual cut-off.
PRESCREEN_CUTOFF = 0.05
SET_ASIDE = "set_aside"


def run(
    study: StudySource,
    store: StorePath,
    *,
    client: Client | str | None = None,
    workers: int | None = None,
    max_runs: int | None = None,
    max_seconds: float | None = None,
    progress: bool = True,
    chunk: int | None = None,
    **analysis: Any,
) -> Results:
    """Run or resume a study. Further keywords override its [analysis] table.

    `client` is a Dask client or a scheduler's address. Without one, the current client is used,
    or else a local cluster of `workers` threads. `max_runs` and `max_seconds` limit this call; if
    they or `max_samples` end it early, it warns and `results.shortfall` says why. `chunk` sets
    the base samples, or replicates, per chunk of a new store.
    """
    study = load_study(study).with_analysis(**analysis)
    if isinstance(study.model, OutsideModel):
        simulator(study, ())
    if chunk is not None and chunk < 1:
        raise InputError("`chunk` must be at least 1.")
    location = Location(store)
    if location.attributes():
        Store(store).require_same(study, design=not study.analysis.prescreen)
    _ = study.method
    with Budget(max_runs, max_seconds) as budget, cluster.connect(client, workers) as connected:
        runner = Runner(connected, budget, progress)
        cluster.check_workers(connected, location.url)
        if study.analysis.prescreen:
            first = runner.run(_first_stage(study), Location(location.sibling("morris")), None)
            results = (
                first
                if first.shortfall
                else runner.run(_second_stage(study, first), location, chunk)
            )
        else:
            results = runner.run(study, location, chunk)
    if results.shortfall:
        warnings.warn(results.shortfall, ConvergenceWarning, stacklevel=2)
    return results


def _first_stage(study: Study) -> Study:
    analysis = study.analysis
    treatment = analysis.correlated if analysis.correlated == "independent" else "grouped"
    changes = {"method": "morris", "samples": analysis.prescreen, "correlated": treatment}
    return study.replace(analysis=analysis.replace(**changes, prescreen=None, second_order=False))


def _second_stage(study: Study, first: Results) -> Study:
    """What Morris finds negligible still varies, as one group, whose total effect checks it."""
    table = first.screening(cutoff=PRESCREEN_CUTOFF, rule="total")
    correlated = {study.joint.names[i] for block in study.method.factors.blocks for i in block}
    taken = correlated.union(*study.groups.values())
    negligible = set(table.index[table.verdict == screening.NEGLIGIBLE]) - taken
    names = [name for name in study.parameters if name in negligible]
    log.info("Morris sets aside %d of %d parameters as one group.", len(names), len(table))
    groups = study.groups | ({SET_ASIDE: names} if len(names) > 1 else {})
    return study.replace(groups=groups, analysis=study.analysis.replace(prescreen=None))


def confirm(
    screened: Results | StorePath,
    *,
    cutoff: float | None = None,
    rule: Rule | None = None,
    samples: int | None = None,
    study: StudySource | None = None,
    store: StorePath | None = None,
    **options: Any,
) -> Results:
    """How much variance is lost by fixing every negligible parameter at once.

    The result has one factor, `fixed`, and by default lies beside the screened store. A Python
    model needs its `study` again. Further keywords are those of `run`.
    """
    results = open_results(screened)
    source = results.study if study is None else load_study(study)
    table, used = results.screening(cutoff, rule), results.store.attributes["used"]
    negligible = [n for n in source.parameters if table.verdict[n] == screening.NEGLIGIBLE]
    if not negligible:
        raise InputError(
            "The screening finds no parameter negligible, so there is nothing to confirm."
        )
    # An unused parameter is harmless, but redrawing it would move those correlated with it.
    fixed = [
        n for n, is_used in zip(source.parameters, used, strict=True) if is_used and n in negligible
    ]
    analysis = results.study.analysis
    changes = {"method": "confirm", "fixed": fixed or negligible, "second_order": False}
    changes["correlated"] = (
        "grouped" if analysis.correlated == "kucherenko" else analysis.correlated
    )
    if not fixed:
        changes["correlated"] = "independent"
    size = samples or (
        max(results.samples, 1024) if results.store.method.axis == "sample" else 4096
    )
    check = results.study.replace(
        model=source.model, groups={}, analysis=analysis.replace(**changes, samples=size)
    )
    results.store.require_same(results.study.replace(model=source.model))
    return run(
        check, store or results.store.location.sibling(f"confirm-{digest(fixed)[:6]}"), **options
    )
