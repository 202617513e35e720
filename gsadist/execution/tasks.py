"""What a worker does: make a tile's rows, solve them and write them to the store."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import cloudpickle
import numpy as np

from gsadist.errors import GsadistError, InputError
from gsadist.execution.simulator import Simulator, simulator
from gsadist.execution.store import Handle, Store
from gsadist.execution.survey import first_pending
from gsadist.methods.base import Arrays, Tile
from gsadist.models import isolation
from gsadist.models.batch import FAILED, Status, units_with
from gsadist.models.function import FunctionModel
from gsadist.study import Study
from gsadist.version import __version__

#: The base samples that a resumed run solves again, and the most runs of each set.
_RECHECKED, _MOST_RECHECKED = 4, 8
#: A tile is solved in pieces of this many parameter values and outputs, to spare memory.
_VALUES_AT_ONCE = 2_600_000


@dataclass
class Tally:
    runs: int = 0
    seconds: float = 0.0
    messages: dict[int, str] = field(default_factory=dict)
    #: What `summarise` made of each tile of one task.
    summaries: dict[Tile, Any] = field(default_factory=dict)

    def add(self, other: "Tally") -> None:
        self.runs += other.runs
        self.seconds += other.seconds
        self.messages = other.messages | self.messages


def _require_version(version: str) -> None:
    """A worker may join after the run has checked them all."""
    if version != __version__:
        raise GsadistError(f"A worker has gsadist {__version__}, but the run has {version}.")


def _keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it reuses smaller ones rather than map them anew."""
    np.empty(30 << 20, np.uint8)


def pack(study: Study) -> bytes:
    """A study for workers: its equations, never machine code, or its pickled function."""
    function = study.model.function if isinstance(study.model, FunctionModel) else None
    return isolation.pack((__version__, study.record(), function))


@lru_cache(maxsize=16)
def unpack(packed: bytes) -> Study:
    version, record, function = cloudpickle.loads(packed)
    _require_version(version)
    study = Study.from_record(record)
    return study.replace(model=study.model.replace(function=function)) if function else study


@dataclass(frozen=True)
class Job:
    """Workers read equations from the store, so only a function travels with each task."""

    handle: Handle
    packed: bytes | None
    version: str = __version__

    @classmethod
    def of(cls, store: Store, study: Study) -> "Job":
        is_function = isinstance(study.model, FunctionModel)
        return cls(store.handle, pack(study) if is_function else None)

    @lru_cache(maxsize=16)  # noqa: B019
    def open(self) -> tuple[Store, Simulator]:
        _require_version(self.version)
        _keep_freed_memory()
        store = self.handle.open()
        study = unpack(self.packed) if self.packed else store.study
        return store, simulator(study, list(study.parameters))


def _evaluate(store: Store, model: Simulator, rows: Arrays, tally: Tally) -> tuple[Arrays, Arrays]:
    values, status = {}, {}
    for name, x in rows.items():
        started = time.perf_counter()
        batch = model(x.reshape(-1, x.shape[-1]), store.tolerances)
        seconds = time.perf_counter() - started
        tally.add(Tally(len(batch.status), seconds, batch.messages))
        batch.values[batch.failed] = np.nan
        values[name] = batch.values.reshape(*x.shape[:-1], *store.layout.shape)
        status[name] = batch.status.reshape(x.shape[:-1])
    return values, status


def solve_tiles(
    job: Job, tiles: list[Tile], summarise: Callable[[Tile, Arrays, Arrays], Any] | None
) -> Tally:
    """`summarise` sees each tile's values and statuses once they are stored."""
    store, model = job.open()
    tally = Tally()
    for tile in tiles:
        # A worker may have finished this tile and died before it could say so.
        if store.is_begun(tile):
            tile = tile._replace(start=first_pending(tile, store.status(tile)))
        if tile.start == tile.stop:
            continue
        values, status, inputs = _solve_in_pieces(store, model, tile, tally)
        for name, codes in status.items() if store.method.attempts > 1 else ():
            for unit in np.flatnonzero(units_with([codes >= FAILED])).tolist():
                alone = Tile(tile.start + unit, tile.start + unit + 1, tile.part)
                values[name][unit], codes[unit] = _redraw(job, name, alone, codes[unit], tally)
        store.write(tile, values, status, inputs)
        if summarise and (summary := summarise(tile, values, status)):
            tally.summaries[tile] = summary
    return tally


def _solve_in_pieces(
    store: Store, model: Simulator, tile: Tile, tally: Tally
) -> tuple[Arrays, Arrays, Arrays]:
    """A tile's values and statuses, and the parameter values of its plain draws."""
    units, values, status, inputs = tile.stop - tile.start, Arrays(), Arrays(), Arrays()
    size = store.runs_in(tile) // units * (len(model.varied) + store.layout.size)
    step = max(1, _VALUES_AT_ONCE // size)

    def put(whole: Arrays, piece: Arrays, first: int) -> None:
        for name, x in piece.items():
            if name not in whole:
                whole[name] = np.empty((units, *x.shape[1:]), x.dtype)
            whole[name][first : first + len(x)] = x

    for first in range(0, units, step):
        start = tile.start + first
        rows = store.method.rows(Tile(start, min(start + step, tile.stop), tile.part))
        solved = _evaluate(store, model, rows, tally)
        put(values, solved[0], first)
        put(status, solved[1], first)
        put(inputs, {name: rows[name] for name in store.method.draws}, first)
        del rows, solved  # before the next are made
    return values, status, inputs


def _redraw(
    job: Job, name: str, unit: Tile, first: np.ndarray, tally: Tally
) -> tuple[np.ndarray, np.ndarray]:
    """A unit's values and statuses from new draws, marking where the `first` attempt failed."""
    store, model = job.open()
    for attempt in range(1, store.method.attempts):
        rows = {name: store.method.rows(unit, attempt)[name]}
        values, status = (x[name][0] for x in _evaluate(store, model, rows, tally))
        if (status < FAILED).all():
            break
    status[(first >= FAILED) & (status < FAILED)] = Status.OK_WHEN_REDRAWN
    return values, status


def recheck(job: Job, tile: Tile) -> bool:
    """Solve a few stored runs again, to catch a change that no hash sees. False if it has none."""
    store, model = job.open()
    tile = tile._replace(stop=min(tile.stop, tile.start + _RECHECKED))
    status = store.status(tile)
    stored, rows = store.read_all(tile, status), store.method.rows(tile)
    # Another CPU may round differently, and then take other steps.
    pilot, share = store.pilot, store.tolerances.rtol * 20 if store.tolerances else 1e-9
    errors = np.nan_to_num(abs(pilot.values - pilot.reference), posinf=0)
    compared = False
    for name, codes in status.items():
        picked = np.flatnonzero(np.isin(codes, (Status.OK, Status.OK_BY_FALLBACK)))[
            :_MOST_RECHECKED
        ]
        if not len(picked) or (codes == Status.OK_WHEN_REDRAWN).any():
            continue
        x = rows[name].reshape(codes.size, -1)[picked]
        before = stored[name].reshape(codes.size, *store.layout.shape)[picked]
        now = _evaluate(store, model, {name: x}, Tally())[0][name]
        allowed = share * abs(before) + 10 * np.quantile(errors, 0.9, axis=0)
        if (differs := ~(abs(now - before) <= allowed)).any():
            row, output = divmod(int(differs.argmax()), store.layout.size)
            raise InputError(
                f"The model no longer gives the results in {store.location}: "
                f"{store.layout.describe(output)} was {before[row].flat[output]:.9g} and is now "
                f"{now[row].flat[output]:.9g}. Code or data that it uses have changed, or it is "
                "random. Restore them, or choose another store."
            )
        compared = True
    return compared
