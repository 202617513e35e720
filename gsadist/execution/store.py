"""The store of one sensitivity analysis: its study, its pilot and its runs.

One task owns whole chunks, and writes statuses after values, so a status vouches for its data.
"""

import json
import re
import uuid
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import zarr

from gsadist.errors import DamagedStoreError, InputError
from gsadist.execution import contents
from gsadist.execution.location import Location, StorePath, versions
from gsadist.execution.pilot import Pilot
from gsadist.execution.tolerances import Tolerances
from gsadist.methods.base import Arrays, Tile
from gsadist.models.batch import FAILED, Status
from gsadist.study import Study
from gsadist.study.outputs import Section


@dataclass(frozen=True)
class Handle:
    """All that a task needs to find a store. `revision` changes whenever arrays are resized."""

    url: str
    revision: str

    @lru_cache(maxsize=16)  # noqa: B019
    def open(self) -> "Store":
        return Store(self.url)


class ChunkFile(NamedTuple):
    array: str
    position: tuple[int, ...]


class Store:
    def __init__(self, store: StorePath):
        self.location = Location(store)
        self.attributes = attributes = self.location.open("sensitivity")
        self._arrays: dict[str, zarr.Array] = {}
        self.study = _parse_study(attributes["study"])
        self.method, self.layout = self.study.method, self.study.layout
        self.chunk: int = attributes["chunk"]

    @classmethod
    def create(cls, location: Location, study: Study, pilot: Pilot | None, chunk: int) -> "Store":
        """Without a pilot, the store waits for an outside simulator's results."""
        slab = contents.slab_width(study)
        location.begin()
        with location.guard("write to"):
            contents.create_outputs(location, study, chunk, slab)
        attributes = {
            "kind": "sensitivity",
            "study": json.dumps(study.record()),
            "versions": versions(),
            "revision": uuid.uuid4().hex,
            "chunk": chunk,
            "slab": slab,
            "planned": 0,
            "finished": 0,
            "solver_seconds": 0.0,
            "solved": 0,
            "messages": {},
            "groups": ["outputs"],
        }
        if pilot is not None:
            attributes |= contents.write_pilot(location, study, pilot)
            attributes["groups"] = ["outputs", "pilot"]
        location.commit(attributes)
        return cls(location.url)

    def update(self, **changes: Any) -> None:
        self.attributes = self.location.commit(self.attributes | changes)

    def adopt(self, study: Study) -> None:
        """Take on a study's reading settings and notes, if it is the same study."""
        self.require_same(study)
        self.study, self.method = study, study.method
        if (record := json.dumps(study.record())) != self.attributes["study"]:
            self.update(study=record)

    def require_same(self, study: Study, *, design: bool = True) -> None:
        parts = [p for p, value in study.identity.items() if self.study.identity[p] != value]
        if parts := [part for part in parts if design or not part.startswith("design")]:
            raise InputError(
                f"{self.location} holds another study, which differs in its {' and '.join(parts)}. "
                "Choose another store, or restore the study that made this one."
            )

    @property
    def handle(self) -> Handle:
        return Handle(self.location.url, self.attributes["revision"])

    @property
    def tolerances(self) -> Tolerances | None:
        stored = self.attributes.get("tolerances")
        return stored and Tolerances(**stored)

    def add_pilot(self, pilot: Pilot) -> None:
        changes = contents.write_pilot(self.location, self.study, pilot)
        groups = list(dict.fromkeys([*self.attributes["groups"], "pilot"]))
        self.update(**changes, groups=groups, revision=uuid.uuid4().hex)
        self.__dict__.pop("pilot", None)

    @cached_property
    def pilot(self) -> Pilot:
        nominal, values, check, reference = contents.read_pilot(self.location, self.attributes)
        return Pilot(nominal, values, check, reference, self.tolerances, self.attributes["used"])

    def labels_are_intact(self) -> bool:
        try:
            return all(
                self.location.read(self.array(dim)).tolist() == x
                for dim, x in contents.labels_of(self.study).items()
            )
        except DamagedStoreError:
            return False

    def write_labels(self) -> None:
        self.location.write_arrays("outputs", {}, contents.labels_of(self.study))

    def array(self, name: str) -> zarr.Array:
        if name not in self._arrays:
            self._arrays[name] = self.location.array(f"outputs/{name}")
        return self._arrays[name]

    def variables(self, name: str) -> list[str]:
        """The arrays of one set of runs, statuses last."""
        values = [section.prefix + name for section in self.layout.sections]
        return [*values, *([f"{name}_inputs"] * (name in self.method.draws)), f"{name}_status"]

    def plan(self, count: int) -> None:
        """Make room for `count` units. A store never shrinks."""
        if count > self.attributes["planned"]:
            with self.location.guard("write to"):
                for key in (key for name in self.method.runs for key in self.variables(name)):
                    array = self.array(key)
                    array.resize((max(count, array.shape[0]), *array.shape[1:]))
            self._arrays.clear()
            self.update(planned=count, revision=uuid.uuid4().hex)

    def tiles(self, count: int) -> list[Tile]:
        split = self.method.split
        parts = range(self.method.size(split)) if split else [None]
        starts = range(0, count, self.chunk)
        return [Tile(i, min(i + self.chunk, count), part) for i in starts for part in parts]

    def slabs(self) -> list[tuple[Section, slice]]:
        """The ranges of columns that are chunked together."""
        width = self.attributes["slab"]
        return [
            (section, slice(first, min(first + width, section.columns.stop)))
            for section in self.layout.sections
            for first in range(section.columns.start, section.columns.stop, width)
        ]

    def regions(self, tile: Tile) -> Iterator[tuple[str, tuple[slice, ...]]]:
        """The sets of runs in a tile, and its place in each. Sets not split are in part 0."""
        part = slice(None) if tile.part is None else slice(tile.part, tile.part + 1)
        for name, dims in self.method.runs.items():
            if not tile.part or self.method.split in dims:
                inner = (part if dim == self.method.split else slice(None) for dim in dims)
                yield name, (slice(tile.start, tile.stop), *inner)

    def runs_in(self, tile: Tile) -> int:
        method = self.method
        sizes = [
            np.prod([method.size(dim) for dim in method.runs[name] if dim != method.split])
            for name, _ in self.regions(tile)
        ]
        return int(sum(sizes)) * (tile.stop - tile.start)

    def write(self, tile: Tile, values: Arrays, status: Arrays, inputs: Arrays) -> None:
        regions = dict(self.regions(tile))
        parts = [(f"{name}_inputs", name, inputs[name]) for name in self.method.draws]
        for name in regions:
            parts += [(key, name, x) for key, _, x in self.layout.split(name, values[name])]
        for batch in parts, [(f"{name}_status", name, status[name]) for name in regions]:
            jobs = [(self.array(key), regions[name], x) for key, name, x in batch]
            self.location.each(self.location.write, jobs)

    def is_begun(self, tile: Tile) -> bool:
        """False if no unit of the tile can be done, which is quicker to tell than its statuses."""
        with self.location.guard("read"):
            return bool(self.location.fs.exists(self.path(next(self.files(tile)))))

    def status(self, tile: Tile, sets: Container[str] | None = None) -> Arrays:
        regions = {name: at for name, at in self.regions(tile) if sets is None or name in sets}
        places = ((self.array(f"{name}_status"), at) for name, at in regions.items())
        return dict(zip(regions, self.location.each(self.location.read, places), strict=True))

    def inputs(self, name: str, tile: Tile) -> np.ndarray:
        x = self.location.read(self.array(f"{name}_inputs"), slice(tile.start, tile.stop))
        if np.isnan(x).any():
            raise self.missing(tile)
        return x

    def read(self, tile: Tile, section: Section, columns: slice, status: Arrays) -> Arrays:
        """Values (unit, ..., scenario, compound, column) of one slab, for the sets in `status`."""
        first = section.columns.start
        inside = (..., slice(columns.start - first, columns.stop - first)) if section.dim else ()
        regions = {name: (*at, *inside) for name, at in self.regions(tile) if name in status}
        places = ((self.array(section.prefix + name), at) for name, at in regions.items())
        values = {}
        for name, part in zip(regions, self.location.each(self.location.read, places), strict=True):
            values[name] = self.layout.restore(part, section)
            solved = (status[name] != Status.PENDING) & (status[name] < FAILED)
            if (np.isnan(values[name][..., 0, 0, 0]) & solved).any():
                raise self.missing(tile)
        return values

    def read_all(self, tile: Tile, status: Arrays) -> Arrays:
        slabs = [self.read(tile, *slab, status) for slab in self.slabs()]
        return {name: np.concatenate([slab[name] for slab in slabs], axis=-1) for name in status}

    def missing(self, tile: Tile) -> DamagedStoreError:
        return self.location.damaged(
            f"runs of {self.method.axis}s {tile.start} to {tile.stop - 1} are missing. "
            "Run `gsadist verify --repair`."
        )

    def files(self, tile: Tile) -> Iterator[ChunkFile]:
        """Those that a finished tile has, statuses first."""
        keys = [key for name, _ in self.regions(tile) for key in self.variables(name)]
        for key in sorted(keys, key=lambda key: not key.endswith("_status")):
            array = self.array(key)
            dims = array.metadata.dimension_names[1:]  # type: ignore[union-attr,index]
            counts = zip(dims, array.cdata_shape[1:], strict=True)
            ranges = [
                [tile.part or 0] if dim == self.method.split else range(n) for dim, n in counts
            ]
            for position in product([tile.start // self.chunk], *ranges):
                yield ChunkFile(key, position)

    def present_files(self) -> set[ChunkFile]:
        with self.location.guard("read"):
            self.location.fs.invalidate_cache()
            paths = self.location.fs.find(f"{self.location.path}/outputs/")
        matches = filter(None, map(re.compile(r"([^/]+)/c\.(\d+(\.\d+)*)$").search, paths))
        return {ChunkFile(match[1], tuple(map(int, match[2].split(".")))) for match in matches}

    def path(self, file: ChunkFile) -> str:
        return f"{self.location.path}/outputs/{file.array}/c.{'.'.join(map(str, file.position))}"


@lru_cache(maxsize=4)
def _parse_study(text: str) -> Study:
    """A run opens its store several times, and a large model takes a while to check."""
    return Study.from_record(json.loads(text))
