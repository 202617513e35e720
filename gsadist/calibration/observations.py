"""Reads observations from a tidy table or a NONMEM-style one."""

import logging
import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from gsadist.errors import InputError, listing, suggest
from gsadist.models.graph import leaves_of
from gsadist.models.ode import OdeModel, Scope
from gsadist.study import Study
from gsadist.tables import Table

log = logging.getLogger("gsadist")

_TIDY = ("group", "compound", "time", "value")
_NONMEM = ("id", "dv", "amt", "evid", "mdv", "cmt", "rate", "ii", "addl", "ss")
#: An observation listed before a dose of the same time is taken this share of its time earlier.
_BEFORE = 1e-9


@dataclass
class Observations:
    """Plain lists, which a store can hold. A `censored` value is a limit of quantification."""

    group: list[str] = field(default_factory=list)
    compound: list[str] = field(default_factory=list)
    time: list[float] = field(default_factory=list)
    value: list[float] = field(default_factory=list)
    censored: list[bool] = field(default_factory=list)
    #: Parameter -> group -> value.
    settings: dict[str, dict[str, float]] = field(default_factory=dict)
    #: Group -> its doses, which replace the study's. None if the table gives no doses.
    doses: dict[str, list[dict[str, Any]]] | None = None

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(self.group))

    @property
    def compounds(self) -> list[str]:
        return list(dict.fromkeys(self.compound))


def read_observations(source: Any, study: Study) -> Observations:
    own = [name for name in study.nominal if name not in (*_TIDY, *_NONMEM)]
    table = Table(
        source,
        [*_TIDY, *_NONMEM, *own],
        lambda names: bool(names & {"value", "dv"}),
        "the columns group, compound, time and value, or NONMEM's ID, TIME and DV",
    )
    is_nonmem = "dv" in table.columns
    table.only([*(("time", *_NONMEM) if is_nonmem else _TIDY), *own])
    reader = _Reader(table, study, "id" if is_nonmem else "group")
    data = reader.nonmem() if is_nonmem else reader.tidy()
    if not data.value:
        raise InputError(f"{table.name} has no observations: every value is missing.")
    for name in (name for name in table.columns if name in own):
        data.settings[name] = reader.setting(name, data.groups)
    return data


def _repeats_at(dose: dict[str, Any], time: float) -> bool:
    number = (time - dose["time"]) / dose["every"]
    return 0 < round(number) < dose["count"] and abs(number - round(number)) < _BEFORE


class _Reader:
    def __init__(self, table: Table, study: Study, key: str):
        self.table, self.study, self.data = table, study, Observations()
        self.groups = table.texts(key) if key in table.columns else ["all"] * len(table)
        if "" in self.groups:
            raise table.error(self.groups.index(""), f"{key} is empty.")
        model, self.start = study.model, study.model.start
        self.compounds = (
            model.reportable() if isinstance(model, OdeModel) else list(study.layout.compounds)
        )
        self.times = np.full(len(table), self.start)
        if study.layout.times or study.windows or "time" in table.columns:
            table.need("time")
            self.times = table.numbers("time", required=True)

    def _sole_compound(self, column: str) -> str:
        if len(self.study.layout.compounds) > 1:
            self.table.need(column)
        return self.study.layout.compounds[0]

    def _observe(self, row: int, column: str, text: str, compound: str, time: float) -> None:
        censored = text.startswith("<")
        if text.upper() in ("BLQ", "BQL", "<LOQ", "<LLOQ"):
            raise self.table.error(row, f"{column} is {text}. Give the limit itself, as <0.05.")
        value = self.table.number(row, column, text.removeprefix("<").removeprefix("=").strip())
        if math.isnan(value):
            return
        if not 0 < value < math.inf:
            raise self.table.error(
                row,
                f"{column} is {text}, but a lognormal error needs values above 0. Leave a missing "
                "value empty (MCSim writes -1), and write one below a limit as <0.05.",
            )
        if time < self.start:
            raise self.table.error(row, f"time is before the start, {self.start:g}.")
        if compound not in self.compounds:
            known = self.study.layout.compounds
            raise self.table.error(
                row, f"the model has no compound {compound!r}. {suggest(compound, known)}"
            )
        for name, entry in zip(
            _TIDY, (self.groups[row], compound, float(time), value), strict=True
        ):
            getattr(self.data, name).append(entry)
        self.data.censored.append(censored)

    def tidy(self) -> Observations:
        table, compounds = self.table, [self._sole_compound("compound")] * len(self.table)
        if "compound" in table.columns:
            compounds = table.labels("compound", self.study.layout.compounds)
        for row, text in enumerate(table.texts("value")):
            self._observe(row, "value", text, compounds[row], self.times[row])
        return self.data

    def nonmem(self) -> Observations:
        table = self.table
        amt, evid, mdv, rate, ii, addl, ss = (
            np.nan_to_num(table.numbers(name)) if name in table.columns else np.zeros(len(table))
            for name in ("amt", "evid", "mdv", "rate", "ii", "addl", "ss")
        )
        places = table.texts("cmt") if "cmt" in table.columns else [""] * len(table)
        is_dose = (evid == 1) | ((amt != 0) & (evid == 0))
        stays = np.array([False, *(a == b for a, b in pairwise(self.groups))])
        is_first = np.isin(np.arange(len(table)), np.unique(self.groups, return_index=True)[1])
        for wrong, message in (
            (~stays & ~is_first, "this ID comes back after another. Give each subject its own."),
            (
                stays & (np.diff(self.times, prepend=0) < 0),
                "TIME goes back. Sort the rows, and give each occasion its own ID.",
            ),
            (is_dose & (self.times < self.start), f"the dose is before the start, {self.start:g}."),
            (is_dose & (not self.study.model.states), "doses need a model given as equations."),
            (~np.isin(evid, (0, 1, 2)), "EVID must be 0, 1 or 2. Give each occasion its own ID."),
            (ss != 0, "steady-state doses (SS) are not supported. Use II and ADDL."),
            ((rate < 0) | (amt < 0), "AMT and RATE cannot be negative."),
            (
                (addl < 0) | (addl % 1 != 0) | ((addl > 0) & (ii <= 0)),
                "ADDL needs a count, and II.",
            ),
        ):
            if wrong.any():
                raise table.error(int(wrong.argmax()), message)
        doses: dict[str, list[dict[str, Any]]] = {}
        later: dict[tuple[str, float], int] = {}
        for row in np.flatnonzero(is_dose).tolist():
            later.setdefault((self.groups[row], self.times[row]), row)
            doses.setdefault(self.groups[row], []).append({
                "into": self._dosed_state(row, places[row]),
                "count": int(addl[row]) + 1,
                "amount": float(amt[row]),
                "time": float(self.times[row]),
                "duration": float(amt[row] / rate[row]) if rate[row] else 0.0,
                "every": float(ii[row]) or 1.0,
            })  # fmt: skip
        repeated = {group: [d for d in own if d["count"] > 1] for group, own in doses.items()}
        before_any_dose = 0
        for row, text in enumerate(table.texts("dv")):
            if is_dose[row] or evid[row] or mdv[row]:
                continue
            time = self.times[row]
            is_trough = any(_repeats_at(dose, time) for dose in repeated.get(self.groups[row], []))
            if later.get((self.groups[row], time), -1) > row or is_trough:
                if time == self.start:
                    before_any_dose += 1
                    continue
                time -= _BEFORE * (time - self.start)
            self._observe(row, "DV", text, self._observed(row, places[row]), time)
        if before_any_dose:
            log.info("%d observations before the dose at the start are left out.", before_any_dose)
        self.data.doses = doses or None
        return self.data

    def _state(self, row: int, place: str) -> str:
        states = list(self.study.model.states)
        number = place.removesuffix(".0")
        if number.isdecimal() and 1 <= int(number) <= len(states):
            return states[int(number) - 1]
        if place not in states:
            raise self.table.error(
                row,
                f"CMT is {place!r}. Give a state's name, or its number among {listing(states)}.",
            )
        return place

    def _dosed_state(self, row: int, place: str) -> str:
        if place in ("", ".", "0"):
            return self.study.doses[0].into if self.study.doses else self._state(row, "1")
        return self._state(row, place)

    def _observed(self, row: int, place: str) -> str:
        """The compound that CMT names, or the only one that is computed from that state."""
        compounds, model = self.study.layout.compounds, self.study.model
        if place in compounds:
            return place
        if place in ("", ".", "0") or not isinstance(model, OdeModel):
            if len(compounds) > 1:
                raise self.table.error(row, f"CMT must say which of {listing(compounds)} this is.")
            return compounds[0]
        state = self._state(row, place)
        readers = [name for name in compounds if state in self._sources[name]]
        if len(readers) != 1:
            raise self.table.error(
                row, f"CMT {place} is the state {state}, which {len(readers)} of the study's "
                f"compounds are computed from. Give one of {listing(compounds)} by name."
            )  # fmt: skip
        return readers[0]

    @cached_property
    def _sources(self) -> dict[str, set[str]]:
        model = self.study.model
        assert isinstance(model, OdeModel)
        scope = Scope(model, self.study.defaults)
        nodes = {
            name: scope.build(model.outputs.get(name, name)) for name in self.study.layout.compounds
        }
        return {name: {leaf.value for leaf in leaves_of([node])} for name, node in nodes.items()}

    def setting(self, name: str, groups: list[str]) -> dict[str, float]:
        values: dict[str, float] = {}
        for row, value in enumerate(self.table.numbers(name).tolist()):
            if not math.isnan(value) and values.setdefault(self.groups[row], value) != value:
                raise self.table.error(
                    row, f"{name} changes within the group {self.groups[row]!r}. Split the group."
                )
        if missing := [group for group in groups if group not in values]:
            raise InputError(
                f"{self.table.name}: the column {name} is empty for {listing(missing)}."
            )
        return {group: values[group] for group in groups}
