"""Reads every chunk of a store against its checksum, and solves damaged ones again."""

from typing import Any

from gsadist.analysis import saved
from gsadist.analysis.reading import Reading
from gsadist.errors import DamagedStoreError
from gsadist.execution import cluster
from gsadist.execution.location import StorePath
from gsadist.execution.store import Store
from gsadist.execution.survey import discard, survey
from gsadist.models.function import OutsideModel
from gsadist.study import StudySource, load_study
from gsadist.workflow.budget import Budget
from gsadist.workflow.results import Results
from gsadist.workflow.runner import Runner


def verify(
    store: StorePath,
    *,
    repair: bool = False,
    study: StudySource | None = None,
    client: Any = None,
    workers: int | None = None,
) -> list[str]:
    """What is damaged, or with `repair` what was. A Python model's repair needs its `study`."""
    opened = Store(store)
    with Budget() as budget, cluster.connect(client, workers) as connected:
        runner = Runner(connected, budget, progress=True)
        cluster.check_workers(connected, opened.location.url, opened.attributes["revision"])
        planned, finished = (opened.attributes[key] for key in ("planned", "finished"))
        found = survey(opened, planned)
        lost = [tile for tile in found.todo if tile.start < finished]
        tiles = sorted({*runner.find_damage(opened, planned), *found.damaged, *lost})
        axis = opened.method.axis
        problems = [f"runs of {axis}s {tile.start} to {tile.stop - 1}" for tile in tiles]
        stale = [label for label, intact in _other_parts(opened).items() if not intact]
        if repair and (tiles or stale):
            source = opened.study if study is None else load_study(study)
            if isinstance(source.model, OutsideModel):
                discard(opened, tiles)
                raise opened.location.damaged(
                    "the runs that were lost are now marked as missing. Ingest them again."
                )
            with runner.writing(source, opened.location) as writable:
                if "labels" in stale:
                    writable.write_labels()
                runner.repair(writable, max([finished, *(tile.stop for tile in tiles)]))
                budget.raise_if_terminated()
                if "saved indices" in stale:
                    writable.update(indices=None)
                    reading = Results(store).reading()
                    saved.save(writable, reading, runner.reduce(writable, reading))
    return problems + stale


def _other_parts(store: Store) -> dict[str, bool]:
    intact = {"labels": store.labels_are_intact()}
    try:
        intact["pilot"] = "pilot" not in store.attributes["groups"] or bool(store.pilot)
    except DamagedStoreError:
        return intact | {"pilot": False}
    if record := store.attributes.get("indices"):
        intact["saved indices"] = bool(
            saved.load(Reading.from_key(store.handle, record["key"]), record)
        )
    return intact
