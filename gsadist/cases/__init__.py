"""Bundled studies, as the same keys that a study file has."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gsadist.cases import acetaminophen, algebraic, midazolam
from gsadist.errors import InputError, suggest

NAMES: dict[str, Callable[[], dict[str, Any]]] = {
    "acetaminophen": acetaminophen.study,
    "acetaminophen-21": partial(acetaminophen.study, original_only=True),
    "midazolam": midazolam.study,
    **{f"algebraic-{number}": partial(algebraic.study, number) for number in (1, 2, 3)},
    "ishigami": algebraic.ishigami,
}


#: Bundled tables of observations.
OBSERVATIONS = {
    "acetaminophen-simulated": Path(__file__).parent / "data/acetaminophen-simulated.csv"
}


def study(name: str) -> dict[str, Any]:
    if name not in NAMES:
        raise InputError(f"There is no bundled study {name!r}. {suggest(name, NAMES)}")
    return {"title": name} | NAMES[name]()
