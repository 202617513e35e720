"""Simulates given parameter values, without a design or a store."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from gsadist.errors import InputError
from gsadist.execution.simulator import simulator
from gsadist.models.batch import Batch, describe_failure
from gsadist.schema import located
from gsadist.study import Study, StudySource, load_study
from gsadist.tables import Table

log = logging.getLogger("gsadist")

_ROWS_PER_TASK = 50_000


def simulate(
    study: StudySource,
    table: Any = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    metrics: bool = False,
    client: Any = None,
) -> xr.DataArray:
    """Untransformed outputs (sample, compound, time) for each row of `table`.

    `table` is a DataFrame, a dict of columns, or a CSV or xlsx file; parameters that it lacks
    stay nominal, and without it there is one nominal run. With `metrics`, the study's PK metrics
    take the place of times. A failed run is NaN, with a warning and a `status`.

    >>> float(simulate("ishigami", {"x2": [np.pi / 2]}).squeeze())
    7.0
    """
    study = load_study(study)
    if metrics and not study.windows:
        raise InputError("The study has no metrics. Add some to [outputs].")
    solver = study.solver.replace(
        **{k: x for k, x in (("rtol", rtol), ("atol", atol)) if x is not None}
    )
    if solver != study.solver and client is not None:
        study = study.replace(solver=solver)
    names, rows = _read(study, table)
    if client is None:
        model = simulator(study, names, isolated=False)
        batch = model(rows, model.tolerances(solver))
    else:
        batch = _distribute(study, names, rows, client)
    if batch.failed.any():
        first = int(batch.failed.argmax())
        reason = describe_failure(int(batch.status[first]), batch.messages)
        log.warning(
            "%d of %d runs failed. In sample %d, %s.", batch.failed.sum(), len(rows), first, reason
        )
    _, dims, values = list(study.layout.split("", batch.values))[-1 if metrics else 0]
    coords = {dim: study.layout.coords[dim] for dim in dims}
    coords |= {"sample": pd.RangeIndex(len(rows)), "status": ("sample", batch.status)}  # type: ignore[dict-item]
    return xr.DataArray(values, coords, ("sample", *dims), name="value")


def _read(study: Study, source: Any) -> tuple[list[str], np.ndarray]:
    if source is None:
        return [], np.empty((1, 0))
    if isinstance(source, Mapping | pd.Series):
        try:
            columns = np.broadcast_arrays(*map(np.atleast_1d, dict(source).values()))
        except ValueError:
            raise InputError("The table's columns differ in length.") from None
        source = pd.DataFrame(dict(zip(source.keys(), columns, strict=True)))
    if not isinstance(source, pd.DataFrame | str | os.PathLike):
        raise InputError("The table needs named columns: give a DataFrame, a dict or a file.")
    table = Table(source, [*study.nominal, "sample"], numeric=study.nominal)
    # A column that numbers the rows, as `simulate` itself writes, is not a parameter.
    names = [name for name in table.columns if name != "sample" or name in study.nominal]
    with located(table.name):
        study.check_varied(names)
    if unknown := [name for name in names if name not in study.nominal]:
        table.only(set(table.columns) - set(unknown) | set(study.nominal))
    return names, table.matrix(names)


def _solve(shared: tuple[bytes, list[str]], item: tuple[int, np.ndarray]) -> Batch:
    from gsadist.execution.tasks import unpack

    study = unpack(shared[0])
    return simulator(study, shared[1])(item[1])


def _distribute(study: Study, names: list[str], rows: np.ndarray, client: Any) -> Batch:
    from gsadist.execution import cluster, tasks

    batch = Batch(np.empty((len(rows), *study.layout.shape)), np.zeros(len(rows), np.uint8))
    with cluster.connect(client) as connected:
        size = min(_ROWS_PER_TASK, -(-len(rows) // (4 * max(cluster.threads(connected), 1))))
        items = ((i, rows[i : i + size]) for i in range(0, len(rows), size))
        for (i, _), part in cluster.stream(connected, _solve, (tasks.pack(study), names), items):
            batch.values[i : i + size], batch.status[i : i + size] = part.values, part.status
            batch.messages |= part.messages
    return batch
