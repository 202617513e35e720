"""Reads the tables that an outside simulator returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gsadist.errors import InputError, listing, suggest
from gsadist.execution.store import Store
from gsadist.tables import Table

RUN = "run"
#: Simulators print times with few digits.
_TIME_TOLERANCE = 1e-5


class Returned(NamedTuple):
    """Sorted run ids, and their values (run, scenario, compound, column)."""

    ids: np.ndarray
    values: np.ndarray
    #: Parameter values that came back with them, as (run, parameter), or NaN.
    inputs: np.ndarray

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Each id's position, or -1."""
        places = np.searchsorted(self.ids, ids)
        found = places < len(self.ids)
        found[found] = self.ids[places[found]] == ids[found]
        return np.where(found, places, -1)


def read_returned(store: Store, sources: Sequence[Any]) -> Returned:
    layout = store.layout
    names = list(store.study.parameters)
    known = [RUN, "time", "compound", "value", *layout.compounds, *names]
    numeric, expected = set(known) - {"compound"}, f"the column {RUN}"
    tables = [Table(x, known, lambda found: RUN in found, expected, numeric) for x in sources]
    cells = [np.empty((3, 0)), *(part for table in tables for part in _cells(store, table))]
    runs, outputs, numbers = np.concatenate(cells, axis=1)
    ids, position = np.unique(runs.astype(np.int64), return_inverse=True)
    flat = position * layout.size + outputs.astype(np.int64)
    values, seen = np.full((len(ids), layout.size), np.nan), np.zeros((len(ids), layout.size), bool)
    values.ravel()[flat], seen.ravel()[flat] = numbers, True
    kept = values.ravel()[flat]
    if (clash := (kept != numbers) & ~(np.isnan(numbers) & np.isnan(kept))).any():
        i = int(clash.argmax())
        raise InputError(
            f"Run {int(runs[i])} has two values for {layout.describe(int(outputs[i]))}."
        )
    failed = (seen & ~np.isfinite(values)).any(axis=1)
    if (gaps := ~seen & ~failed[:, None]).any():
        run, output = divmod(int(gaps.argmax()), layout.size)
        raise InputError(
            f"Run {ids[run]} lacks {layout.describe(output)}. Ingest all of a run's outputs "
            "together, or give it an empty value if it failed."
        )
    returned = Returned(
        ids, values.reshape(len(ids), *layout.shape), np.full((len(ids), len(names)), np.nan)
    )
    for table in tables:
        places = returned.find(table.numbers(RUN))
        for name in set(names) & set(table.columns) - set(layout.compounds):
            returned.inputs[places[places >= 0], names.index(name)] = table.numbers(name)[
                places >= 0
            ]
    return returned


def _cells(store: Store, table: Table) -> list[np.ndarray]:
    """Arrays of three rows: run id, flat output, value."""
    layout = store.layout
    table.need(RUN, *["time"] * bool(layout.times))
    runs = table.numbers(RUN, required=True)
    last = store.attributes["planned"] * store.method.runs_per_unit
    if (bad := (runs % 1 != 0) | (runs < 1) | (runs > last)).any():
        i = int(bad.argmax())
        raise table.error(i, f"there is no run {runs[i]:g}. This design's ids are 1 to {last}.")
    column, wanted = np.zeros(len(runs), int), np.ones(len(runs), bool)
    if layout.times:
        # Simulators report more times than a study asks for; those are passed over.
        times, given = np.array(layout.times), table.numbers("time", required=True)
        column = np.searchsorted((times[1:] + times[:-1]) / 2, given)
        wanted = np.isclose(given, times[column], rtol=_TIME_TOLERANCE, atol=0)
        if not wanted.any():
            raise InputError(f"{table.name} has none of the study's times: {listing(times, 8)}.")
    if "value" in table.columns and "value" not in layout.compounds:
        compound = np.zeros(len(runs), int)
        if len(layout.compounds) > 1 or "compound" in table.columns:
            table.need("compound")
            codes, labels = pd.factorize(np.array(table.labels("compound", layout.compounds)))
            for code, label in enumerate(labels):
                if label not in layout.compounds:
                    message = f"there is no compound {label!r}. {suggest(label, layout.compounds)}"
                    raise table.error(int((codes == code).argmax()), message)
            compound = np.array([layout.compounds.index(label) for label in labels])[codes]
        parts = [(compound, table.numbers("value"))]
    else:
        present = [name for name in layout.compounds if name in table.columns]
        table.need(*present or layout.compounds[:1])
        parts = [(np.array(layout.compounds.index(n)), table.numbers(n)) for n in present]
    return [np.array([runs, c * layout.shape[2] + column, x])[:, wanted] for c, x in parts]
