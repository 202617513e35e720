"""For simulators that gsadist cannot call: `design` writes the runs, `ingest` reads them back.

A run's id is its position in the design, from 1. Ids stay the same when a study is extended.
"""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from gsadist.analysis import saved
from gsadist.errors import InputError
from gsadist.execution.contents import chunk_length
from gsadist.execution.lease import Lease
from gsadist.execution.location import Location, StorePath
from gsadist.execution.pilot import Pilot
from gsadist.execution.store import Store
from gsadist.execution.survey import survey
from gsadist.methods.base import Arrays, Tile
from gsadist.models.batch import FAILED, Status
from gsadist.models.function import OutsideModel
from gsadist.study import StudySource, load_study
from gsadist.workflow.results import Results
from gsadist.workflow.returned import RUN, Returned, read_returned

log = logging.getLogger("gsadist")

_PILOT_RUNS = 256
#: How far a simulator may round the parameter values that it echoes.
_ECHO = 0.01


def run_ids(store: Store, tile: Tile) -> Arrays:
    """The id of each run in a tile, shaped like its status."""
    method, ids, offset = store.method, {}, 1
    regions, units = dict(store.regions(tile)), np.arange(tile.start, tile.stop)
    for name, dims in method.runs.items():
        shape = [method.size(dim) for dim in dims]
        count = int(np.prod(shape))
        if name in regions:
            within = offset + np.arange(count).reshape(shape)[regions[name][1:]]
            ids[name] = np.add.outer(units * method.runs_per_unit, within)
        offset += count
    return ids


def design_parts(study: StudySource, store: StorePath, **analysis: Any) -> Iterator[pd.DataFrame]:
    """`design`, a chunk at a time."""
    study, location = load_study(study).with_analysis(**analysis), Location(store)
    if not isinstance(study.model, OutsideModel):
        raise InputError(
            'design is for a study whose [model] has outside = "name of the simulator and model". '
            "gsadist can run this one itself."
        )
    if study.method.grows or study.analysis.prescreen:
        raise InputError("An outside simulator's design needs `samples`, and has a single stage.")
    if RUN in study.parameters or study.scenarios:
        raise InputError(f"An outside study cannot have scenarios, or a parameter named {RUN!r}.")
    count = study.method.schedule()[-1]
    location.attributes()
    with Lease(location):
        if location.attributes() is None:
            Store.create(location, study, None, min(chunk_length(study, 0), 1024))
        opened = Store(store)
        opened.adopt(study)
        opened.plan(count)
        count = count if analysis.get("samples") else opened.attributes["planned"]
    for tile in opened.tiles(count):
        ids, status = run_ids(opened, tile), opened.status(tile)
        rows = opened.method.rows(tile)
        wanted = {name: codes == Status.PENDING for name, codes in status.items()}
        frame = pd.DataFrame(
            np.concatenate([rows[name][wanted[name]] for name in ids]),
            columns=list(study.parameters),
        )
        frame.insert(0, RUN, np.concatenate([ids[name][wanted[name]] for name in ids]))
        yield frame.sort_values(RUN)


def design(study: StudySource, store: StorePath, **analysis: Any) -> pd.DataFrame:
    """The runs that the store still lacks: a `run` id and each parameter's value."""
    return pd.concat(design_parts(study, store, **analysis), ignore_index=True)


def ingest(store: StorePath, *tables: Any, finish: bool = False) -> Results:
    """Add an outside simulator's outputs, in any order and any number of batches.

    Each table has the column `run`, and either `compound` and `value` or one column for each
    compound, with `time` if the study has times. An empty value is a failed run. With `finish`,
    so is every run that has not come back.
    """
    opened = Store(store)
    if not isinstance(opened.study.model, OutsideModel):
        raise InputError(f"gsadist itself runs the study in {opened.location}. Use `run`.")
    with Lease(opened.location):
        opened = Store(store)
        count = opened.attributes["planned"]
        returned = read_returned(opened, tables)
        # Everything is checked before anything is written.
        changed = [tile for tile in opened.tiles(count) if _merge(opened, tile, returned, finish)]
        if changed and opened.attributes.get("indices"):
            opened.update(indices=None)
        for tile in changed:
            if merged := _merge(opened, tile, returned, finish):
                opened.write(tile, *merged, opened.method.rows(tile))
        found = survey(opened, count)
        missing = count * opened.method.runs_per_unit - found.statuses.total()
        if found.prefix and (changed or "pilot" not in opened.attributes["groups"]):
            _add_pilot(opened, found.prefix)
        if missing:
            log.warning("%s runs have not come back. `design` lists them.", f"{missing:,}")
        else:
            opened.update(finished=count)
            results = Results(store)
            saved.save(opened, results.reading(), results.computed()[1])
    return Results(store)


def _merge(
    store: Store, tile: Tile, returned: Returned, finish: bool
) -> tuple[Arrays, Arrays] | None:
    """The tile's values and statuses with the returned runs in them, or None if nothing changes."""
    ids = run_ids(store, tile)
    places = {name: returned.find(x) for name, x in ids.items()}
    if not finish and not any((place >= 0).any() for place in places.values()):
        return None
    status = store.status(tile)
    values, rows, changed = store.read_all(tile, status), store.method.rows(tile), False
    for name, place in places.items():
        here, before = place >= 0, status[name].copy()
        echoed, designed = returned.inputs[place[here]], rows[name][here]
        if (
            wrong := abs(echoed - designed)
            > _ECHO * abs(rows[name]).mean(axis=tuple(range(place.ndim))) + _ECHO * abs(designed)
        ).any():
            run, i = divmod(int(wrong.argmax()), wrong.shape[1])
            raise InputError(
                f"Run {ids[name][here][run]} came back with {list(store.study.parameters)[i]} = "
                f"{echoed[run, i]:.6g}, but the design has {designed[run, i]:.6g}. Are these the "
                "results of another design, or are the ids shifted?"
            )
        new, old = returned.values[place[here]], values[name][here]
        good, known = np.isfinite(new).all(axis=(1, 2, 3)), before[here] == Status.OK
        clash = known & good & ~np.isclose(new, old, rtol=1e-5, atol=0).all(axis=(1, 2, 3))
        if clash.any():
            raise InputError(
                f"Run {ids[name][here][clash][0]} is already stored with other values. "
                "Are these the results of another design or model?"
            )
        new[~good] = np.nan
        values[name][here] = np.where(known[:, None, None, None], old, new)
        status[name][here] = np.where(known | good, Status.OK, Status.NOT_FINITE)
        if finish:
            status[name][status[name] == Status.PENDING] = Status.NOT_RETURNED
        changed |= bool((status[name] != before).any())
    return (values, status) if changed else None


def _add_pilot(store: Store, complete: int) -> None:
    """There is no solver to check, so the first runs only give each output its size."""
    runs: list[np.ndarray] = []
    for tile in store.tiles(complete):
        status = store.status(tile)
        name = next(iter(status))
        runs += list(store.read_all(tile, status)[name][status[name] < FAILED][:_PILOT_RUNS])
        if len(runs) >= _PILOT_RUNS:
            break
    if runs:
        values, used = np.array(runs[:_PILOT_RUNS]), [True] * len(store.study.parameters)
        store.add_pilot(Pilot(np.median(values, axis=0), values, values, values, None, used))
