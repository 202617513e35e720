"""Priors from a CSV or xlsx table, or from a SALib problem."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gsadist.errors import InputError, suggest
from gsadist.priors.distributions import NOTES, Prior
from gsadist.schema import located
from gsadist.tables import Table

_NAME_COLUMNS = ("name", "parameter")


def expand(source: Any, folder: Path) -> tuple[Any, dict[str, list[str]]]:
    """A [parameters] table from any form of it, and the groups that it declares."""
    if isinstance(source, Mapping) and isinstance(source.get("table"), str | os.PathLike):
        own = {name: prior for name, prior in source.items() if name != "table"}
        return read_table(folder / source["table"]) | own, {}
    if isinstance(source, str | os.PathLike):
        return read_table(folder / source), {}
    if hasattr(source, "columns"):
        return read_table(source), {}
    if (
        isinstance(source, Mapping)
        and "bounds" in source
        and not isinstance(source["bounds"], Mapping | Prior)
    ):
        with located("parameters (a SALib problem)"):
            return _from_salib(source)
    return source, {}


def read_table(source: Any) -> dict[str, Prior]:
    """One row for each parameter, with a prior's keys as columns. Other columns are refused."""
    known = [*_NAME_COLUMNS, *Prior.model_fields]
    table = Table(
        source,
        known,
        lambda names: len(names & set(known)) > 1,
        "the columns name and distribution",
    )
    table.only(known)
    key = "parameter" if "parameter" in table.columns else "name"
    table.need(key, "distribution")
    cells = {column: table.texts(column) for column in table.columns}
    priors: dict[str, Prior] = {}
    for i, name in enumerate(cells.pop(key)):
        keys: dict[str, Any] = {}
        for column, text in ((column, texts[i]) for column, texts in cells.items() if texts[i]):
            if column in (*NOTES, "distribution"):
                keys[column] = text
            elif column in ("values", "probabilities"):
                keys[column] = [table.number(i, column, x) for x in re.split(r"[\s|;]+", text)]
            elif column == "cv" and text.endswith("%"):
                keys[column] = table.number(i, column, text[:-1]) / 100
            elif not math.isnan(number := table.number(i, column, text)):
                keys[column] = number
        if not name or name in priors:
            raise table.error(i, f"{name!r} appears twice." if name else "the name is empty.")
        try:
            priors[name] = Prior(**keys)
        except InputError as error:
            raise table.error(i, f"{name}: {error}") from None
    return priors


#: SALib's distributions: ours, and the meaning of its bounds.
_SALIB = {
    "unif": ("uniform", "low", "high"),
    "logunif": ("loguniform", "low", "high"),
    "triang": ("triangular", "low", "high", "peak"),
    "norm": ("normal", "mean", "sd"),
    "truncnorm": ("normal", "low", "high", "mean", "sd"),
    "lognorm": ("lognormal", "meanlog", "sdlog"),
}


def _from_salib(problem: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    bounds = list(problem["bounds"])
    names = list(problem.get("names", [f"x{i + 1}" for i in range(len(bounds))]))
    kinds = ["unif"] * len(names) if problem.get("dists") is None else list(problem["dists"])
    labels = names if problem.get("groups") is None else list(problem["groups"])
    if {len(bounds), len(kinds), len(labels), len(set(names))} != {
        problem.get("num_vars", len(names))
    }:
        raise InputError(
            "`names`, `bounds`, `dists` and `groups` need one entry for each variable."
        )
    priors, groups = {}, dict[str, list[str]]()
    for name, numbers, kind, label in zip(names, bounds, kinds, labels, strict=True):
        if kind not in _SALIB:
            raise InputError(f"{name} has the distribution {kind!r}. {suggest(kind, _SALIB)}")
        distribution, *meanings = _SALIB[kind]
        if len(numbers) != len(meanings):
            raise InputError(f"{name} is {kind!r}, whose bounds are [{', '.join(meanings)}].")
        keys = dict(zip(meanings, map(float, numbers), strict=True))
        if "peak" in keys:
            keys["mode"] = keys["low"] + keys.pop("peak") * (keys["high"] - keys["low"])
        priors[name] = {"distribution": distribution, **keys}
        groups.setdefault(str(label), []).append(name)
    return priors, {label: members for label, members in groups.items() if members != [label]}
