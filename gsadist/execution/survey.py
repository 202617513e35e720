"""Which of a store's runs are done, failed, still to do or damaged."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from gsadist.errors import DamagedStoreError
from gsadist.execution.store import Store
from gsadist.methods.base import Arrays, Tile
from gsadist.models.batch import Status, count_statuses, units_with

#: Statuses are read this many tiles at a time.
_AT_ONCE = 64


@dataclass
class Survey:
    #: The units still to solve. A tile that is partly done starts where its runs end.
    todo: list[Tile] = field(default_factory=list)
    #: Tiles whose statuses cannot be read, or say "done" of data that are missing.
    damaged: list[Tile] = field(default_factory=list)
    statuses: Counter[int] = field(default_factory=Counter)
    #: How many units are complete, counting from the first without a gap.
    prefix: int = 0


def first_pending(tile: Tile, status: Arrays) -> int:
    """The tile's first unit with a run that is not done, or its end."""
    pending = units_with(s == Status.PENDING for s in status.values())
    return tile.start + int(pending.argmax()) if pending.any() else tile.stop


def survey(store: Store, count: int) -> Survey:
    """From statuses and a listing of files; no outputs are read."""
    found, present = Survey(prefix=count), store.present_files()
    begun = {file.position[0] for file in present if file.array.endswith("_status")}
    tiles = store.tiles(count)
    started = [tile for tile in tiles if tile.start // store.chunk in begun]
    found.todo = [tile for tile in tiles if tile.start // store.chunk not in begun]
    for tile, status in _statuses(store, started):
        done = tile.start if status is None else first_pending(tile, status)
        if status is None or (done > tile.start and not present.issuperset(store.files(tile))):
            found.damaged.append(tile)
            continue
        if done < tile.stop:
            found.todo.append(tile._replace(start=done))
        found.statuses += count_statuses(status.values())
    del found.statuses[Status.PENDING]
    found.todo.sort(key=lambda tile: (tile.start, tile.part))
    found.prefix = min((tile.start for tile in found.todo + found.damaged), default=count)
    return found


def _statuses(store: Store, tiles: list[Tile]) -> Iterator[tuple[Tile, Arrays | None]]:
    span = 0 if store.method.split else _AT_ONCE * store.chunk
    for _, neighbours in groupby(tiles, lambda tile: tile.start // span if span else tile):
        group = list(neighbours)
        first = group[0].start
        try:
            status = store.status(group[0]._replace(stop=group[-1].stop))
        except DamagedStoreError:
            if len(group) == 1:
                yield group[0], None
            else:
                yield from (pair for tile in group for pair in _statuses(store, [tile]))
            continue
        for tile in group:
            yield (
                tile,
                {name: s[tile.start - first : tile.stop - first] for name, s in status.items()},
            )


def unreadable(store: Store, tiles: list[Tile]) -> list[Tile]:
    """Those of `tiles` in which some chunk fails its checksum or is missing."""
    bad = []
    for tile in tiles:
        try:
            status = store.status(tile)
            store.read_all(tile, status)
            for name in store.method.draws:
                store.location.read(store.array(f"{name}_inputs"), slice(tile.start, tile.stop))
        except DamagedStoreError:
            bad.append(tile)
    return bad


def discard(store: Store, tiles: list[Tile]) -> None:
    """Delete damaged tiles, so that they count as still to do. Statuses go first."""
    location = store.location
    with location.guard("write to"):
        for tile in tiles:
            for file in store.files(tile):
                with contextlib.suppress(FileNotFoundError):
                    location.fs.rm_file(store.path(file))
