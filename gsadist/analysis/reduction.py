"""From stored runs to indices, as a lazy graph: sum each tile's terms, add them up, estimate.

Blocks depend on the sample size alone, so chunks and workers change nothing but rounding.
"""

import uuid
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
from dask.delayed import Delayed, delayed

from gsadist.analysis import failures
from gsadist.errors import InputError
from gsadist.execution.pilot import Accuracy
from gsadist.execution.store import Handle, Store
from gsadist.execution.survey import first_pending
from gsadist.execution.view import View
from gsadist.methods.base import Arrays, Method, Tile
from gsadist.models.batch import FAILED
from gsadist.study import Study
from gsadist.study.outputs import Section, Transform

#: A slab has one task a tile up to the first count, then one for several up to the second.
_FEW_TASKS, _MOST_TASKS, _TILES_PER_TASK = 64, 2048, 32
#: The numbers that one term holds at a time.
_PIECE = 300_000
#: Beyond this multiple of the pilot's range, an output's squares overflow.
_VASTEST = 1e140


@dataclass(frozen=True)
class Reading:
    """One way to read a store: how many units, and with what settings."""

    handle: Handle
    count: int
    transform: Transform
    floor: float | None
    estimator: str
    accept_failures: bool
    ratios: tuple[str, ...]

    @property
    def key(self) -> list[Any]:
        return [
            self.count,
            self.transform,
            self.floor,
            self.estimator,
            self.accept_failures,
            *self.ratios,
        ]

    @classmethod
    def from_key(cls, handle: Handle, key: list[Any]) -> "Reading":
        count, transform, floor, estimator, accept_failures, *ratios = key
        return cls(handle, count, transform, floor, estimator, accept_failures, tuple(ratios))

    @lru_cache(maxsize=16)  # noqa: B019
    def open(self) -> "Context":
        store = self.handle.open()
        outputs = store.study.outputs.replace(
            transform=self.transform, floor=self.floor, ratios=self.ratios
        )
        study = store.study.replace(outputs=outputs).with_analysis(method=self.estimator)
        if study.method.design != store.method.design:
            raise InputError(
                f"The {self.estimator!r} estimator cannot read runs of {store.method.design!r}."
            )
        view = View(study, store.pilot.nominal)
        store.pilot.require_accuracy(view)
        return Context(store, study, study.method, view, store.pilot.accuracy(view), self.count)


@dataclass(frozen=True)
class Context:
    store: Store
    study: Study
    method: Method
    view: View
    accuracy: Accuracy
    count: int


@dataclass
class Indices:
    """Arrays are ([factor,] scenario, compound, column), with `mean`, `sd` and `floored` too."""

    arrays: Arrays
    #: Units left out for a failed run.
    dropped: int = 0
    #: The parameters that predict failure.
    suspects: list[str] = field(default_factory=list)
    #: How many runs have each status, by its number.
    statuses: dict[str, int] = field(default_factory=dict)


@dataclass
class _Sums:
    """What some tiles contribute to one slab. Blocks are counted from `first`."""

    first: int
    blocks: int
    terms: Arrays = field(default_factory=dict)
    totals: Arrays = field(default_factory=dict)
    extremes: Arrays = field(default_factory=dict)
    statuses: Counter[int] = field(default_factory=Counter)
    failed_rows: list[np.ndarray] = field(default_factory=list)

    def add_term(self, name: str, block: int, sums: np.ndarray) -> None:
        if name not in self.terms:
            self.terms[name] = np.zeros((self.blocks, *sums.shape[1:]))
        self.terms[name][block - self.first :][: len(sums)] += sums

    def add_total(self, name: str, value: Any) -> None:
        self.totals[name] = self.totals.get(name, 0) + value

    def add_largest(self, name: str, value: np.ndarray) -> None:
        self.extremes[name] = np.maximum(self.extremes.get(name, -np.inf), value)


def indices_graph(reading: Reading) -> Delayed:
    """A lazy `Indices`."""
    store = reading.open().store
    tiles = store.tiles(reading.count)
    size = -(-len(tiles) // min(max(len(tiles) // _TILES_PER_TASK, _FEW_TASKS), _MOST_TASKS))
    slabs = []
    for slab in store.slabs():
        parts = [
            task(_sum_tiles, reading, slab, tiles[i : i + size])()
            for i in range(0, len(tiles), size)
        ]
        slabs.append(task(_estimate, reading, slab)(parts))
    return task(_assemble, reading)(slabs)


def task(function: Any, *fixed: Any) -> Any:
    """`function` as a Dask task, with its first arguments hidden from Dask's inspection."""
    name = f"{function.__name__.strip('_')}-{uuid.uuid4().hex}"
    return partial(delayed(partial(function, *fixed), name=f"{name}-code"), dask_key_name=name)


def _sum_tiles(reading: Reading, slab: tuple[Section, slice], tiles: list[Tile]) -> _Sums:
    context = reading.open()
    store, method = context.store, context.method
    length = method.block_length(reading.count)
    first = tiles[0].start // length
    sums = _Sums(first, (tiles[-1].stop - 1) // length - first + 1)
    for tile in tiles:
        status = store.status(tile)
        if first_pending(tile, status) < tile.stop:
            raise store.missing(tile)
        values = store.read(tile, *slab, status)
        if slab[1].start == 0:
            for codes in status.values():
                sums.statuses.update(dict(enumerate(np.bincount(codes.ravel()).tolist())))
            if len(sums.failed_rows) < failures.MOST_ROWS:
                sums.failed_rows += failures.failed_rows(method, tile, status)
        lost = np.any([(s >= FAILED).reshape(len(s), -1).any(axis=1) for s in status.values()], 0)
        outputs = next(iter(values.values()))[0].size // next(iter(status.values()))[0].size
        step = max(1, _PIECE // (method.widest_term * outputs))
        for start in range(0, len(lost), step):
            piece = Tile(tile.start + start, min(tile.start + start + step, tile.stop), tile.part)
            part = {name: x[start : start + step] for name, x in values.items()}
            with np.errstate(all="ignore"):
                _sum_piece(context, slab[1], piece, part, lost[start : start + step], length, sums)
    return sums


def _sum_piece(
    context: Context,
    columns: slice,
    piece: Tile,
    values: Arrays,
    lost: np.ndarray,
    length: int,
    sums: _Sums,
) -> None:
    view, accuracy = context.view, context.accuracy
    centre, scale = (x[..., columns].ravel() for x in (accuracy.centre, accuracy.scale))
    kept = ~lost if lost.any() else slice(None)
    y = {}
    for name, raw in values.items():
        z = view.apply(raw, columns).reshape(*raw.shape[:-3], -1)
        z -= centre
        z *= 1 / scale
        # Outputs of 0 add nothing to any sum.
        z[lost] = 0
        y[name] = z
        if lost.all():
            continue
        flat = z[kept].reshape(-1, z.shape[-1])
        sums.add_largest("above", _extreme(np.maximum, flat))
        sums.add_largest("below", -_extreme(np.minimum, flat))
        if view.ratios:
            sums.add_largest("finite", np.isfinite(flat).any(axis=0))
        if view.is_log:
            sums.add_largest("negative", -_extreme(np.minimum, raw[kept].reshape(len(flat), -1)))
        if len(y) == 1:
            sums.add_total("runs", len(flat))
            sums.add_total("y", flat.sum(axis=0))
            sums.add_total("yy", np.square(flat).sum(axis=0))
            floored = raw[kept].reshape(-1, *raw.shape[-3:]) <= view.floors[:, None]
            sums.add_total("floored", floored.sum(axis=0) * view.logged[columns])
    block = piece.start // length
    edges = np.maximum(np.arange(block * length, piece.stop, length) - piece.start, 0)
    sums.add_term("lost", block, np.add.reduceat(lost.astype(float), edges))
    for name, term in context.method.terms(y, piece):
        blocks = np.array([part.sum(axis=0) for part in np.split(term, edges[1:])])
        sums.add_term(name, block, blocks)


def _extreme(pick: np.ufunc, x: np.ndarray) -> np.ndarray:
    """Of each column. With few columns, folding long rows first is several times faster."""
    if x.shape[1] < 32 and (fold := len(x) // 64 * 64):
        folded = pick.reduce(x[:fold].reshape(-1, 64 * x.shape[1])).reshape(64, -1)
        x = np.concatenate([folded, x[fold:]])
    return pick.reduce(x)


def _estimate(
    reading: Reading, slab: tuple[Section, slice], parts: list[_Sums]
) -> tuple[Arrays, _Sums]:
    context, columns = reading.open(), slab[1]
    method, accuracy = context.method, context.accuracy
    length = method.block_length(reading.count)
    sums = _Sums(0, -(-reading.count // length))
    for part in parts:
        for name, x in part.terms.items():
            sums.add_term(name, part.first, x)
        for name, x in part.totals.items():
            sums.add_total(name, x)
        for name, x in part.extremes.items():
            sums.add_largest(name, x)
        sums.statuses += part.statuses
        sums.failed_rows += part.failed_rows
    sizes = np.diff(np.minimum(np.arange(sums.blocks + 1) * length, reading.count))
    counts = np.maximum(sizes - sums.terms.pop("lost"), 0)
    terms, sums.terms = sums.terms, {}
    sums.totals["dropped"] = reading.count - counts.sum()
    if not counts.any():
        return {}, sums

    centre, scale = (x[..., columns].ravel() for x in (accuracy.centre, accuracy.scale))
    shape = accuracy.centre[..., columns].shape
    with np.errstate(all="ignore"):
        mean, square = (sums.totals[name] / sums.totals["runs"] for name in ("y", "yy"))
        sd = np.sqrt(np.maximum(square - mean**2, 0)) * scale
        reach = (sums.extremes["above"] + sums.extremes["below"]) * scale
        defined = accuracy.is_real(reach, sd, columns)
        _refuse_unbounded(context, columns, reach, sums.extremes.get("finite", 1) > 0)
        arrays = {}
        for name, index in method.summarise(terms, counts).items():
            base = name.removesuffix("_low").removesuffix("_high")
            index = np.where(defined & np.isfinite(index), index, np.nan)
            index = index * scale if base in method.dimensional else index
            arrays[name] = (
                index.reshape(-1, *shape) if method.dimension(name) else index.reshape(shape)
            )
    floored = np.zeros(shape)
    floored[: len(sums.totals["floored"])] = sums.totals["floored"] / sums.totals["runs"]
    summary = {"mean": (centre + mean * scale).reshape(shape), "sd": sd.reshape(shape)}
    return arrays | summary | {"floored": floored}, sums


def _refuse_unbounded(context: Context, columns: slice, reach: np.ndarray, finite: Any) -> None:
    """An output that is finite in some runs has a variance only if it is moderate in all."""
    layout, scale = context.view.layout, context.accuracy.scale[..., columns].ravel()
    if not (unbounded := ~(reach <= _VASTEST * scale) & finite).any():
        return
    output = np.arange(layout.size).reshape(layout.shape)[..., columns].ravel()[unbounded][0]
    if output >= context.view.stored.size:
        raise InputError(
            f"The ratio for {layout.describe(output)} divides by 0 in some runs. Leave that output "
            'out, or use transform = "log", which has a floor. The runs are kept.'
        )
    raise InputError(
        f"A few runs make {layout.describe(output)} vastly larger than the rest, up to "
        f"{reach[unbounded][0]:.1e}. Narrow the priors, correct the model, or use "
        'transform = "log".'
    )


def _assemble(reading: Reading, slabs: list[tuple[Arrays, _Sums]]) -> Indices:
    context, first = reading.open(), slabs[0][1]
    suspects = failures.suspects(
        context.method, first.failed_rows, context.store.attributes["used"]
    )
    statuses = {str(code): count for code, count in sorted(first.statuses.items()) if count}
    indices = Indices({}, int(first.totals["dropped"]), suspects, statuses)
    share = indices.dropped / reading.count
    if share == 1 or (share > failures.MOST_DROPPED and not reading.accept_failures):
        messages = Store(reading.handle.url).attributes["messages"]
        way_out = (
            "; or accept indices of the remaining samples with `gsadist screen --accept-failures`, "
            "or accept_failures = true"
        )
        raise InputError(
            f"{indices.dropped:,} of {reading.count:,} {context.method.axis}s ({share:.1%}) have a "
            f"failed run, too many to leave out. {failures.describe(statuses, messages, suspects)} "
            f"The runs are kept. Narrow the priors or correct the model{way_out * (share < 1)}."
        )
    if context.view.is_log:
        stored = context.view.stored.shape
        lowest = [-sums.extremes["negative"].reshape(*stored[:2], -1) for _, sums in slabs]
        context.view.refuse_negative(np.concatenate(lowest, axis=-1))
    for name in slabs[0][0]:
        indices.arrays[name] = np.concatenate([arrays[name] for arrays, _ in slabs], axis=-1)
    return indices
