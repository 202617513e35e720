"""From stored runs to indices, as a lazy graph: sum each tile's terms, add them up, estimate.

Blocks depend on the sample size alone, so chunks and workers change nothing but rounding.
"""

import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from dask.delayed import Delayed, delayed

from gsadist.analysis import failures
from gsadist.analysis.reading import Context, Indices, Reading
from gsadist.analysis.sums import Sums, of_stored
from gsadist.errors import InputError
from gsadist.execution.store import Store
from gsadist.methods.base import Arrays, Tile, index_of
from gsadist.study.outputs import Section

#: A slab has one task a tile up to the first count, then one for several up to the second.
_FEW_TASKS, _MOST_TASKS, _TILES_PER_TASK = 64, 2048, 32
#: Beyond this multiple of the pilot's range, an output's squares overflow.
_VASTEST = 1e140


def indices_graph(reading: Reading, known: Mapping[Tile, list[Sums]] | None = None) -> Delayed:
    """A lazy `Indices`."""
    store, known = reading.open().store, known or {}
    tiles = store.tiles(reading.count)
    size = -(-len(tiles) // min(max(len(tiles) // _TILES_PER_TASK, _FEW_TASKS), _MOST_TASKS))
    groups = [tiles[i : i + size] for i in range(0, len(tiles), size)]
    slabs = []
    for i, slab in enumerate(store.slabs()):
        parts = []
        for group in groups:
            ready = {tile: known[tile][i] for tile in group if tile in known}
            if len(ready) < len(group):  # Only reading is worth a task.
                parts.append(task(_sum_tiles, reading, slab, group, ready)())
            else:
                parts.append(_sum_tiles(reading, slab, group, ready))
        slabs.append(task(_estimate, reading, slab)(parts))
    return task(_assemble, reading)(slabs)


def task(function: Any, *fixed: Any) -> Any:
    """`function` as a Dask task, with its first arguments hidden from Dask's inspection."""
    name = f"{function.__name__.strip('_')}-{uuid.uuid4().hex}"
    return partial(delayed(partial(function, *fixed), name=f"{name}-code"), dask_key_name=name)


def _sum_tiles(
    reading: Reading, slab: tuple[Section, slice], tiles: list[Tile], ready: dict[Tile, Sums]
) -> Sums:
    context = reading.open()
    sums = Sums(context, tiles[0].start, tiles[-1].stop)
    for tile in tiles:
        sums.add(ready.get(tile) or of_stored(context, slab, tile))
    return sums


def _estimate(
    reading: Reading, slab: tuple[Section, slice], parts: list[Sums]
) -> tuple[Arrays, Sums]:
    context, columns = reading.open(), slab[1]
    method, accuracy = context.method, context.accuracy
    sums, length = Sums(context, 0, reading.count), context.block_length
    for part in parts:
        sums.add(part)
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
            base = index_of(name)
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


def _assemble(reading: Reading, slabs: list[tuple[Arrays, Sums]]) -> Indices:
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
