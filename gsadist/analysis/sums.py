"""What runs contribute to the indices: sums of their terms, in blocks of base samples."""

import pickle
from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np

from gsadist.analysis import failures
from gsadist.analysis.reading import Context, Reading
from gsadist.execution.survey import first_pending
from gsadist.methods.base import Arrays, Tile
from gsadist.models.batch import FAILED, count_statuses, units_with
from gsadist.study.outputs import Section

#: The numbers that one term holds at a time.
_PIECE = 300_000
#: The most bytes of sums that a run keeps from its solves. Dask warns of a graph above 10 MB.
_KEPT_BYTES = 8e6


class Sums:
    """What units `start:stop` contribute to one slab. Blocks are counted from `first`."""

    def __init__(self, context: Context, start: int, stop: int):
        self.first = start // context.block_length
        self.blocks = (stop - 1) // context.block_length - self.first + 1
        self.terms, self.totals, self.extremes = Arrays(), Arrays(), Arrays()
        self.statuses = Counter[int]()
        self.failed_rows: list[np.ndarray] = []

    def add(self, other: "Sums") -> None:
        for name, x in other.terms.items():
            self.add_term(name, other.first, x)
        for name, x in other.totals.items():
            self.add_total(name, x)
        for name, x in other.extremes.items():
            self.add_largest(name, x)
        self.statuses += other.statuses
        self.failed_rows = (self.failed_rows + other.failed_rows)[: failures.MOST_ROWS]

    def add_term(self, name: str, block: int, sums: np.ndarray) -> None:
        if name not in self.terms:
            self.terms[name] = np.zeros((self.blocks, *sums.shape[1:]))
        self.terms[name][block - self.first :][: len(sums)] += sums

    def add_total(self, name: str, value: Any) -> None:
        self.totals[name] = self.totals.get(name, 0) + value

    def add_largest(self, name: str, value: np.ndarray) -> None:
        self.extremes[name] = np.maximum(self.extremes.get(name, -np.inf), value)


class Known(dict[Tile, list[Sums]]):
    """Each slab's sums in one reading, for as many tiles as travel lightly."""

    def __init__(self, reading: Reading):
        self.reading, self.size = reading, 0

    def offer(self, tiles: dict[Tile, list[Sums]]) -> None:
        self.size += len(pickle.dumps(tiles))
        if self.size <= _KEPT_BYTES:
            self.update(tiles)


def of_stored(context: Context, slab: tuple[Section, slice], tile: Tile) -> Sums:
    status = context.store.status(tile)
    if first_pending(tile, status) < tile.stop:
        raise context.store.missing(tile)
    return _of_slab(context, slab[1], tile, context.store.read(tile, *slab, status), status)


def of_solved(reading: Reading, tile: Tile, values: Arrays, status: Arrays) -> list[Sums] | None:
    """Each slab's sums from runs still in memory, which spares reading them back.

    They are the same as `of_stored`'s, to the last bit. None if they could not be kept.
    """
    context = reading.open()
    store, method = context.store, context.method
    blocks = max(tile.stop // store.chunk, tile.stop // context.block_length)
    # About what the tiles up to here take, with three wide terms of 8 bytes.
    size = 3 * 8 * blocks * method.widest_term * context.view.layout.size
    if size > _KEPT_BYTES or tile.start % store.chunk:
        return None
    slabs = []
    for _, columns in store.slabs():
        part = {name: x[..., columns] for name, x in values.items()}
        slabs.append(_of_slab(context, columns, tile, part, status))
    return slabs


def _of_slab(context: Context, columns: slice, tile: Tile, values: Arrays, status: Arrays) -> Sums:
    sums = Sums(context, tile.start, tile.stop)
    if columns.start == 0:
        sums.statuses = count_statuses(status.values())
        sums.failed_rows = failures.failed_rows(context.method, tile, status)
    lost = units_with(s >= FAILED for s in status.values())
    outputs = next(iter(values.values()))[0].size // next(iter(status.values()))[0].size
    step = max(1, _PIECE // (context.method.widest_term * outputs))
    for start in range(0, len(lost), step):
        piece = Tile(tile.start + start, min(tile.start + start + step, tile.stop), tile.part)
        part = {name: x[start : start + step] for name, x in values.items()}
        with np.errstate(all="ignore"):
            _sum_piece(context, columns, piece, part, lost[start : start + step], sums)
    return sums


def _sum_piece(
    context: Context,
    columns: slice,
    piece: Tile,
    values: Arrays,
    lost: np.ndarray,
    sums: Sums,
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
    length = context.block_length
    block = piece.start // length
    edges = np.maximum(np.arange(block * length, piece.stop, length) - piece.start, 0)
    sums.add_term("lost", block, np.add.reduceat(lost.astype(float), edges))
    ranges = list(pairwise([*edges, len(lost)]))
    for name, *factors in context.method.terms(y, piece):
        rule = ",".join(["u..."] * len(factors)) + "->..."
        blocks = [np.einsum(rule, *(x[i:j] for x in factors)) for i, j in ranges]
        sums.add_term(name, block, np.array(blocks))


def _extreme(pick: np.ufunc, x: np.ndarray) -> np.ndarray:
    """Of each column. With few columns, folding long rows first is several times faster."""
    if x.shape[1] < 32 and (fold := len(x) // 64 * 64):
        folded = pick.reduce(x[:fold].reshape(-1, 64 * x.shape[1])).reshape(64, -1)
        x = np.concatenate([folded, x[fold:]])
    return pick.reduce(x)
