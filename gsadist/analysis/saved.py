"""Finished indices, kept in the store so that it opens at once."""

import contextlib
from typing import Any

import numpy as np
from dask.delayed import Delayed

from gsadist.analysis.reading import Context, Indices, Reading
from gsadist.analysis.reduction import indices_graph, task
from gsadist.errors import DamagedStoreError
from gsadist.execution.location import array_digest
from gsadist.execution.store import Store

_SUMMARIES = ("mean", "sd", "floored")


def index_dims(context: Context) -> dict[str, tuple[str, ...]]:
    """Every array of an `Indices`, and its dimension before those of the outputs."""
    method = context.method
    names = [
        name + end for name in (*method.reported, *method.extras) for end in ("", "_low", "_high")
    ]
    dims = {name: (dim,) if (dim := method.dimension(name)) else () for name in names}
    return dims | dict.fromkeys(_SUMMARIES, ())


def labelled(context: Context, arrays: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The variables and coordinates of a Dataset of indices."""
    layout, dims = context.view.layout, index_dims(context)
    variables = {
        key: ((*leading, *trailing), part)
        for name, leading in dims.items()
        for key, trailing, part in layout.split(name, arrays[name])
    }
    coords = {dim: context.method.labels[dim] for leading in dims.values() for dim in leading}
    return variables, coords | layout.coords


def is_saved(store: Store, reading: Reading) -> bool:
    return (store.attributes.get("indices") or {}).get("key") == reading.key


def save(store: Store, reading: Reading, indices: Indices) -> None:
    context = reading.open()
    others = [group for group in store.attributes["groups"] if group != "indices"]
    if "indices" in store.attributes["groups"]:
        store.update(indices=None, groups=others)
    settings: dict[str, Any] = {
        "samples": reading.count,
        "transform": reading.transform,
        "method": reading.estimator,
    }
    store.location.write_group("indices", *labelled(context, indices.arrays), **settings)
    record = {
        "key": reading.key,
        "digest": array_digest([indices.arrays[name] for name in index_dims(context)]),
        "facts": [indices.dropped, indices.suspects, indices.statuses],
    }
    store.update(indices=record, groups=[*others, "indices"])


def lazy_indices(store: Store, reading: Reading) -> Delayed:
    """The saved indices if they are for this reading, else the reduction of the runs."""
    if is_saved(store, reading):
        return task(_load_or_reduce, reading, store.attributes["indices"])()
    return indices_graph(reading)


def load(reading: Reading, record: dict[str, Any]) -> Indices | None:
    """None if what is saved is damaged, or has since been replaced."""
    context = reading.open()
    location, layout = context.store.location, context.view.layout
    with contextlib.suppress(DamagedStoreError, ValueError):
        arrays = {
            name: np.concatenate(
                [
                    layout.restore(location.read(location.array(f"indices/{s.prefix}{name}")), s)
                    for s in layout.sections
                ],
                axis=-1,
            )
            for name in index_dims(context)
        }
        if array_digest(list(arrays.values())) == record["digest"]:
            return Indices(arrays, *record["facts"])
    return None


def _load_or_reduce(reading: Reading, record: dict[str, Any]) -> Indices:
    return load(reading, record) or indices_graph(reading).compute(scheduler="threads")
