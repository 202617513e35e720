"""Local normalised sensitivity coefficients, which reviewers expect beside a global analysis."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from gsadist.errors import InputError, listing
from gsadist.execution.simulator import simulator
from gsadist.models.expressions import names_in
from gsadist.study import StudySource, load_study
from gsadist.study.study import Solver


def local_sensitivities(
    study: StudySource, parameters: Sequence[str] | None = None, step: float = 0.01
) -> xr.Dataset:
    """(Δy / y) / (Δp / p) at nominal values, by central differences of relative size `step`.

    Undefined, and NaN, where the output or the parameter is 0, and for discrete parameters.

    >>> study = {"model": {"parameters": {"x": 3}, "outputs": {"y": "x**2"}}}
    >>> from gsadist import Study
    >>> round(local_sensitivities(Study(**study), ["x"]).coefficient.item(), 9)
    2.0
    """
    study = load_study(study)
    names = list(parameters or study.parameters)
    study.check_varied(names)
    if not names or not 1e-6 <= step <= 0.5:
        raise InputError("Local sensitivities need parameters, and a step from 1e-6 to 0.5.")
    if unknown := [name for name in names if name not in study.nominal]:
        raise InputError(f"{listing(unknown)} has no nominal value.")
    layout, nominal = study.layout, np.array([study.nominal[name] for name in names])
    # A parameter that is defined from another must follow it, so each of those is varied alone.
    texts = study.model.parameters
    derived = any(isinstance(text := texts.get(n), str) and names_in(text) for n in names)
    values = np.empty((len(names), 3, *layout.shape))
    for group in [[i] for i in range(len(names))] if derived else [list(range(len(names)))]:
        model = simulator(study, [names[i] for i in group], isolated=False)
        factors = 1 + np.eye(len(group))[:, None] * np.array([0, step, -step])[:, None]
        rows = (nominal[group] * factors).reshape(-1, len(group))
        batch = model(rows, model.tolerances(Solver(rtol=1e-10), share=1e-18))
        values[group] = batch.values.reshape(len(group), 3, *layout.shape)
    with np.errstate(all="ignore"):
        coefficient = (values[:, 1] - values[:, 2]) / (2 * step * values[:, 0])
    discrete = [name in study.parameters and study.parameters[name].is_discrete for name in names]
    coefficient[np.isinf(coefficient)] = coefficient[(nominal == 0) | discrete] = np.nan
    split = layout.split("coefficient", coefficient)
    variables = {key: (("parameter", *dims), part) for key, dims, part in split}
    return xr.Dataset(variables, {"parameter": names} | layout.coords)
