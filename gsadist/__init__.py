"""Global sensitivity analysis and calibration of PBPK models, on Dask."""

from importlib import import_module
from typing import Any

from gsadist.errors import ConvergenceWarning, GsadistError, InputError
from gsadist.version import __version__

# Imported on first use, so that the command line and workers start quickly.
_HOMES = {
    "Dose": "models.doses",
    "OdeModel": "models.ode",
    "Prior": "priors.distributions",
    "Results": "workflow.results",
    "Study": "study",
    "Fit": "workflow.fit",
    "calibrate": "workflow.calibrate",
    "compare_fits": "workflow.compare",
    "open_fit": "workflow.fit",
    "check": "workflow.check",
    "compare": "workflow.compare",
    "confirm": "workflow.run",
    "design": "workflow.outside",
    "ingest": "workflow.outside",
    "load_study": "study",
    "local_sensitivities": "workflow.local",
    "open_results": "workflow.results",
    "write_report": "report.page",
    "run": "workflow.run",
    "simulate": "workflow.simulate",
    "verify": "workflow.verify",
}

__all__ = ["ConvergenceWarning", "GsadistError", "InputError", "__version__", "plot", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("gsadist.report.plot")
    if name not in _HOMES:
        raise AttributeError(f"module 'gsadist' has no attribute {name!r}")
    return getattr(import_module(f"gsadist.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
