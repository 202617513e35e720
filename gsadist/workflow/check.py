"""Validates a study and estimates what running it will cost."""

from typing import Any

from dask.system import CPU_COUNT

from gsadist.execution.pilot import run_pilot
from gsadist.models.function import OutsideModel
from gsadist.study import StudySource, load_study


def check(study: StudySource, **analysis: Any) -> dict[str, Any]:
    """Runs the pilot alone. If the size is left to convergence, the figures are upper limits."""
    study = load_study(study).with_analysis(**analysis)
    method, layout = study.method, study.layout
    count = method.schedule()[-1]
    runs = count * method.runs_per_unit
    inputs = count * len(method.draws) * len(study.parameters)
    report: dict[str, Any] = {
        "parameters": len(study.parameters),
        "outputs": layout.size,
        "method": study.analysis.method,
        "until_converged": method.grows,
        "samples": count,
        "runs": runs,
        "disk_megabytes": round(8 * (runs * layout.size + inputs) / 1e6, 1),
    }
    if isinstance(study.model, OutsideModel):
        return report
    pilot = run_pilot(study)
    return report | {
        "microseconds_per_run": round(pilot.seconds_per_run * 1e6, 1),
        "cores": CPU_COUNT,
        "seconds": round(runs * pilot.seconds_per_run / CPU_COUNT, 1),
        "rtol": pilot.tolerances and pilot.tolerances.rtol,
        "trial_runs_failed": pilot.failed,
        "unused_parameters": [
            n for n, used in zip(study.parameters, pilot.used, strict=True) if not used
        ],
    }
