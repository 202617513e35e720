"""Indices and verdicts as labelled Datasets and long tables."""

from __future__ import annotations

from operator import getitem
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.delayed import Delayed, delayed

from gsadist.analysis import saved, screening
from gsadist.analysis.reading import Context, Indices, Reading
from gsadist.errors import InputError
from gsadist.methods.base import Arrays
from gsadist.study.outputs import Layout

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


def _lazy(arrays: Delayed, name: str, shape: tuple[int, ...], dtype: Any = float) -> Any:
    import dask.array as da

    return da.from_delayed(
        delayed(getitem)(arrays, name), shape, meta=np.empty((0,) * len(shape), dtype)
    )


def indices_dataset(reading: Reading, indices: Delayed) -> xr.Dataset:
    import xarray as xr

    context, arrays = reading.open(), indices.arrays
    method, shape = context.method, context.view.layout.shape
    lazy = {
        name: _lazy(arrays, name, (*map(method.size, dims), *shape))
        for name, dims in saved.index_dims(context).items()
    }
    variables, coords = saved.labelled(context, lazy)
    parts = {factor.label: factor.part for factor in (*method.judged, *method.factors.list)}
    coords["part"] = ("parameter", [parts[label] for label in coords["parameter"]])
    attributes = {
        "method": reading.estimator,
        "samples": reading.count,
        "transform": reading.transform,
    }
    return xr.Dataset(variables, coords, attributes)


def screen_dataset(context: Context, columns: Delayed) -> xr.Dataset:
    import xarray as xr

    names = list(context.study.parameters)
    variables = {
        key: ("parameter", _lazy(columns, key, (len(names),), kind))
        for key, kind in screening.columns(context).items()
    }
    return xr.Dataset(variables, {"parameter": names})


def ranked(context: Context, columns: Arrays) -> Arrays:
    """The screening's columns after one of names, with the most influential parameter first."""
    verdicts = [screening.INFLUENTIAL, screening.UNDECIDED, screening.NEGLIGIBLE]
    ranks = np.array([verdicts.index(verdict) for verdict in columns["verdict"]])
    order = np.lexsort((-columns[context.method.screened[0]], ranks))
    named = {"parameter": np.array(list(context.study.parameters), object)} | columns
    return {key: x[order] for key, x in named.items()}


def long_frame(layout: Layout, dim: str, labels: Any, arrays: Arrays) -> pd.DataFrame:
    """One row for each label and output, from arrays (label, scenario, compound, column)."""
    import pandas as pd

    places = pd.DataFrame([layout.locate(output) for output in range(layout.size)])
    frame = places.iloc[np.tile(np.arange(layout.size), len(labels))].reset_index(drop=True)
    scenario = frame.pop("scenario")
    frame.insert(0, dim, np.repeat(np.array(labels), layout.size))
    frame = frame.assign(**{name: x.ravel() for name, x in arrays.items()})
    # Last, so that the other columns are where they always are.
    return frame.assign(scenario=scenario) if layout.scenarios else frame


def indices_frame(context: Context, indices: Indices, dim: str) -> pd.DataFrame:
    dims = saved.index_dims(context)
    arrays = {name: indices.arrays[name] for name in dims if dims[name] == (dim,)}
    if not arrays:
        hint = " Run the study with second_order = true." if dim == "pair" else ""
        raise InputError(f"This analysis has no indices by {dim}.{hint}")
    return long_frame(context.view.layout, dim, context.method.labels[dim], arrays)


def dataset_frame(dataset: xr.Dataset) -> pd.DataFrame:
    """Any Dataset over outputs as one long table, in which a row has a time or a metric."""
    import pandas as pd

    metrics = {
        str(name): str(name).removeprefix("metric_")
        for name in dataset
        if "metric" in dataset[name].dims
    }
    parts = [dataset.drop_vars(metrics), dataset[list(metrics)].rename(metrics)]
    frames = [part[list(part)].reset_coords(drop=True) for part in parts if len(part)]
    frame = pd.concat(
        [part.to_dataframe(next(iter(part.values())).dims).reset_index() for part in frames]
    )
    first = [key for key in ("parameter", "quantile", "compound", "time", "metric") if key in frame]
    return frame[[*first, *(key for key in frame if key not in first)]]
