"""Fills one store: pilot, solve what is missing, reduce, and grow until converged."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from distributed import Client

from gsadist.analysis import saved, screening, sums
from gsadist.analysis.reading import Indices, Reading
from gsadist.analysis.reduction import indices_graph
from gsadist.analysis.sums import Known
from gsadist.errors import DamagedStoreError, InputError
from gsadist.execution import cluster, tasks
from gsadist.execution.contents import chunk_length
from gsadist.execution.lease import Lease
from gsadist.execution.location import Location
from gsadist.execution.pilot import Pilot, run_pilot
from gsadist.execution.store import Store
from gsadist.execution.survey import discard, survey, unreadable
from gsadist.execution.view import View
from gsadist.methods.base import Tile
from gsadist.study import Study
from gsadist.workflow.budget import Budget
from gsadist.workflow.progress import Progress
from gsadist.workflow.results import Results

log = logging.getLogger("gsadist")

#: One task for each chunk up to this many threads; beyond, several, to spare the scheduler.
_THREADS_PER_CHUNK = 25


def _pilot(packed: bytes) -> Pilot:
    return run_pilot(tasks.unpack(packed))


def _unreadable(job: tasks.Job, tiles: list[Tile]) -> list[Tile]:
    return unreadable(job.handle.open(), tiles)


def _conclude(store: Store, reading: Reading, indices: Indices) -> None:
    """Record what the run has come to, and save its indices unless the store holds more runs."""
    if (planned := store.attributes["planned"]) > max(reading.count, store.attributes["finished"]):
        # An interrupted, larger request no longer stands. Its runs stay where they are.
        complete = survey(store, planned).prefix
        store.update(planned=complete, finished=complete)
    if reading.count >= store.attributes["finished"] and not saved.is_saved(store, reading):
        saved.save(store, reading, indices)


class Runner:
    def __init__(self, client: Client, budget: Budget, progress: bool):
        self.client, self.budget, self.progress = client, budget, progress

    @contextlib.contextmanager
    def writing(
        self, study: Study, location: Location, chunk: int | None = None
    ) -> Iterator[Store]:
        """The study's store, made if need be, with this process as its only writer."""
        location.attributes()
        with Lease(location) as self.lease:
            if location.attributes() is None:
                pilot = cluster.call(self.client, _pilot, tasks.pack(study))
                length = chunk or chunk_length(study, pilot.seconds_per_run)
                store = Store.create(location, study, pilot, length)
                store.adopt(study)
                cluster.check_workers(self.client, location.url, store.attributes["revision"])
            else:
                store = self._resume(study, Store(location.url))
            yield store

    def _resume(self, study: Study, store: Store) -> Store:
        store.require_same(study)
        if study.solver != store.study.solver:
            raise InputError(
                f"The tolerances of {store.location} are frozen, and [solver] has changed since. "
                "Restore it, or choose another store."
            )
        cluster.check_workers(self.client, store.location.url, store.attributes["revision"])
        try:
            store.pilot.require_accuracy(View(study, store.pilot.nominal))
        except DamagedStoreError:
            original = study.replace(outputs=store.study.outputs)
            pilot = cluster.call(self.client, _pilot, tasks.pack(original))
            if (
                store.tolerances
                and pilot.tolerances
                and pilot.tolerances.rtol < store.tolerances.rtol
            ):
                raise
            store.add_pilot(replace(pilot, tolerances=store.tolerances))
            store.pilot.require_accuracy(View(study, store.pilot.nominal))
        self._recheck(store, study)
        store.adopt(study)
        return store

    def run(self, study: Study, location: Location, chunk: int | None) -> Results:
        method = study.method
        with self.writing(study, location, chunk) as store:
            schedule = method.schedule()
            if method.grows:
                # Never read fewer samples than are already there, unless the limit says so.
                begin = max(min(store.attributes["finished"], schedule[-1]), schedule[0])
                schedule = [begin, *(count for count in schedule if count > begin)]
            for count in schedule:
                size = f"{count:,} {method.axis}s"
                store.plan(count)
                reading = Results(location.url, count).reading()
                if not self.fill(store, count, known := Known(reading)):
                    self.budget.raise_if_terminated()
                    return Results(location.url, shortfall=(
                        f"The budget ended before {size} were complete. "
                        "Run the same command again to go on."
                    ))  # fmt: skip
                context, indices = reading.open(), self.reduce(store, reading, known)
                state = screening.convergence(context, indices)
                fields = {"event": "convergence", "samples": count, "width": min(state.width, 1e9)}
                message = f"{size}: the widest interval is {state.width:.3g}."
                log.info(message, extra={"fields": fields})
                is_settled = state.converged and screening.has_seen_enough(context, indices)
                if is_settled or self.budget.is_over():
                    break
            _conclude(store, reading, indices)
        results = Results(location.url, count)
        results.remember(indices)
        if method.grows and not state.converged:
            self.budget.raise_if_terminated()
            remedy = "Raise `max_samples`" if count == schedule[-1] else "Run it again"
            results.shortfall = (
                f"Not converged after {size}: the interval of {state.where} is "
                f"{state.width:.3g} wide, not below {screening.CONVERGED_BELOW}. {remedy} to go on."
            )
        return results

    def reduce(self, store: Store, reading: Reading, known: Known | None = None) -> Indices:
        if saved.is_saved(store, reading):
            if indices := saved.load(reading, store.attributes["indices"]):
                return indices
            store.attributes["indices"] = None
        try:
            return self.client.compute(indices_graph(reading, known)).result()
        except DamagedStoreError:
            self.repair(store, reading.count)
            return self.client.compute(indices_graph(reading)).result()

    def find_damage(self, store: Store, count: int) -> list[Tile]:
        """Read every chunk, on the workers."""
        tiles, job = store.tiles(count), tasks.Job(store.handle, None)
        batches = (tiles[i : i + 16] for i in range(0, len(tiles), 16))
        found = cluster.stream(self.client, _unreadable, job, batches)
        return [tile for _, damaged in found for tile in damaged]

    def repair(self, store: Store, count: int) -> None:
        damaged = self.find_damage(store, count)
        if damaged:
            log.warning("%d damaged chunks of runs are solved again.", len(damaged))
        discard(store, damaged)
        self.fill(store, count)

    def fill(self, store: Store, count: int, known: Known | None = None) -> bool:
        """Solve whatever the first `count` units lack; False if the budget ends first.

        `known` receives the new runs' sums.
        """
        found = survey(store, count)
        if found.damaged:
            log.warning("%d chunks of runs are missing, and are solved again.", len(found.damaged))
            discard(store, found.damaged)
            found = survey(store, count)
        todo = found.todo
        summarise = None if known is None else partial(sums.of_solved, known.reading)
        sizes = {tile: store.runs_in(tile) for tile in todo}
        total = count * store.method.runs_per_unit
        tally, label = tasks.Tally(), f"{count:,} {store.method.axis}s"
        try:
            with Progress(label, total, total - sum(sizes.values()), self.progress) as progress:
                job, batches = tasks.Job.of(store, store.study), self._batches(todo, sizes)
                solve = partial(tasks.solve_tiles, summarise=summarise)
                for tiles, part in cluster.stream(
                    self.client, solve, job, batches, self.budget.is_over
                ):
                    tally.add(part)
                    if known is not None:
                        known.offer(part.summaries)
                    progress.advance(
                        sum(sizes.get(tile, 0) or store.runs_in(tile) for tile in tiles)
                    )
                    self.lease.progress = progress.state
                    self.lease.check()
        except BaseException:
            with contextlib.suppress(Exception):
                self.lease.check()
                self._record(store, tally, 0)
            raise
        complete = progress.done >= total
        self._record(store, tally, count if complete else 0)
        return complete

    def _recheck(self, store: Store, study: Study) -> None:
        for tile in store.tiles(min(store.attributes["planned"], 8 * store.chunk))[:8]:
            # A damaged tile is found, and solved again, when the runs are read.
            with contextlib.suppress(DamagedStoreError):
                if cluster.call(self.client, tasks.recheck, tasks.Job.of(store, study), tile):
                    return

    def _batches(self, todo: list[Tile], sizes: dict[Tile, int]) -> Iterator[list[Tile]]:
        """The tiles of each task, until the budget of runs is spent."""
        threads = cluster.threads(self.client) if todo else 1
        length = max(1, min(-(-threads // _THREADS_PER_CHUNK), len(todo) // max(4 * threads, 1)))
        for i in range(0, len(todo), length):
            batch = []
            for tile in todo[i : i + length]:
                per_unit = sizes[tile] // (tile.stop - tile.start)
                units = int(min(sizes[tile], self.budget.runs_left) // per_unit)
                self.budget.runs_left -= units * per_unit
                batch += [tile._replace(stop=tile.start + units)] if units else []
                if tile.start + units < tile.stop:
                    yield from [batch] if batch else []
                    return
            yield batch

    def _record(self, store: Store, tally: tasks.Tally, finished: int) -> None:
        old = store.attributes
        if tally.runs or finished > old["finished"]:
            store.update(
                finished=max(old["finished"], finished),
                solved=old["solved"] + tally.runs,
                solver_seconds=old["solver_seconds"] + tally.seconds,
                messages={str(code): text for code, text in tally.messages.items()}
                | old["messages"],
            )
