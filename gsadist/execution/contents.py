"""What a sensitivity store holds: its labels, its arrays and their chunks, and its pilot."""

from typing import Any

import numpy as np

from gsadist.errors import InputError
from gsadist.execution.location import Location, array_digest
from gsadist.execution.pilot import Pilot
from gsadist.models.batch import Status
from gsadist.study import Study

#: A chunk aims for this much solving, within this much memory.
_CHUNK_SECONDS, _CHUNK_BYTES = 0.8, 48e6
#: Times are chunked so that a reduction holds about this many indices at once.
_SLAB_INDICES = 10_000


def chunk_length(study: Study, seconds_per_run: float) -> int:
    """Units in a chunk."""
    method = study.method
    size = 8 * (study.layout.size + len(study.parameters))
    runs = min(_CHUNK_SECONDS / max(seconds_per_run, 1e-9), _CHUNK_BYTES / size)
    if method.split:
        return max(1, min(int(runs) // method.size("sample"), method.schedule()[0]))
    # A chunk is written whole, so a small study of a cheap model keeps its chunks small.
    units = min(runs / method.runs_per_unit, max(2048, method.schedule()[-1] / 8))
    return 1 << max(int(units).bit_length() - 1, 0)


def slab_width(study: Study) -> int:
    """Columns in a chunk."""
    scenarios, compounds, _ = study.layout.shape
    return max(1, _SLAB_INDICES // (study.method.widest_term * scenarios * compounds))


def labels_of(study: Study) -> dict[str, list[Any]]:
    method = study.method
    used = {dim for dims in method.runs.values() for dim in dims}
    labels = {dim: x for dim, x in method.labels.items() if dim in used and isinstance(x, list)}
    return (
        labels | ({"input": list(study.parameters)} if method.draws else {}) | study.layout.coords
    )


def create_outputs(location: Location, study: Study, chunk: int, slab: int) -> None:
    """The labels, and arrays with no units yet."""
    method, layout = study.method, study.layout
    sizes = {dim: method.size(dim) for dim in method.labels}
    sizes |= {dim: len(labels) for dim, labels in labels_of(study).items()}
    longest = {method.split: 1, "time": slab, "metric": slab}

    def create(name: str, dims: tuple[str, ...], dtype: Any = float, **notes: Any) -> None:
        shape = [sizes[dim] for dim in dims]
        chunks = [min(sizes[dim], longest.get(dim, sizes[dim])) for dim in dims]
        path, all_dims = f"outputs/{name}", (method.axis, *dims)
        location.create_array(path, all_dims, (0, *shape), (chunk, *chunks), dtype, **notes)

    location.write_group("outputs", {}, labels_of(study))
    meanings = " ".join(status.name.lower() for status in Status)
    for name, dims in method.runs.items():
        create(f"{name}_status", dims, np.uint8, flag_values=list(Status), flag_meanings=meanings)
        for section in layout.sections:
            create(section.prefix + name, (*dims, *layout.dims(section)))
        if name in method.draws:
            create(f"{name}_inputs", (*dims, "input"))


def write_pilot(location: Location, study: Study, pilot: Pilot) -> dict[str, Any]:
    """Returns what the root must record of it."""
    arrays = {name: getattr(pilot, name) for name in Pilot.ARRAYS}
    dims = ("row", "scenario", "compound", "column")
    variables = {name: (dims[-x.ndim :], x) for name, x in arrays.items()}
    location.write_group("pilot", variables, {"compound": list(study.layout.compounds)})
    return {
        "tolerances": pilot.tolerances and pilot.tolerances._asdict(),
        "used": pilot.used,
        "pilot_digest": array_digest(list(arrays.values())),
    }


def read_pilot(location: Location, attributes: dict[str, Any]) -> list[np.ndarray]:
    """Its `Pilot.ARRAYS`."""
    if "pilot" not in attributes["groups"]:
        raise InputError(f"{location} has no successful runs yet. Ingest some first.")
    arrays = [location.read(location.array(f"pilot/{name}")) for name in Pilot.ARRAYS]
    if array_digest(arrays) != attributes["pilot_digest"]:
        raise location.damaged("part of its pilot is missing. Run `gsadist verify --repair`.")
    return arrays
