"""One way to read a store, what that gives a task to work with, and the indices that result."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from gsadist.errors import InputError
from gsadist.execution.pilot import Accuracy
from gsadist.execution.store import Handle, Store
from gsadist.execution.view import View
from gsadist.methods.base import Arrays, Method
from gsadist.study import Study
from gsadist.study.outputs import Transform


@dataclass(frozen=True)
class Reading:
    """One way to read a store: how many units, and with what settings."""

    handle: Handle
    count: int
    transform: Transform
    floor: float | None
    estimator: str
    accept_failures: bool
    ratios: tuple[str, ...]

    @property
    def key(self) -> list[Any]:
        return [
            self.count,
            self.transform,
            self.floor,
            self.estimator,
            self.accept_failures,
            *self.ratios,
        ]

    @classmethod
    def from_key(cls, handle: Handle, key: list[Any]) -> "Reading":
        count, transform, floor, estimator, accept_failures, *ratios = key
        return cls(handle, count, transform, floor, estimator, accept_failures, tuple(ratios))

    def open(self) -> "Context":
        settings = self.transform, self.floor, self.estimator, self.ratios
        return Context(*_prepare(self.handle, *settings), self.count)


@dataclass(frozen=True)
class Context:
    store: Store
    study: Study
    method: Method
    view: View
    accuracy: Accuracy
    count: int

    @property
    def block_length(self) -> int:
        return self.method.block_length(self.count)


@lru_cache(maxsize=16)
def _prepare(
    handle: Handle,
    transform: Transform,
    floor: float | None,
    estimator: str,
    ratios: tuple[str, ...],
) -> tuple[Store, Study, Method, View, Accuracy]:
    """The costly part of a `Context`, which readings of any count share."""
    store = handle.open()
    outputs = store.study.outputs.replace(transform=transform, floor=floor, ratios=ratios)
    study = store.study
    if outputs != study.outputs:
        study = study.replace(outputs=outputs)
    if estimator != study.analysis.method:
        study = study.with_analysis(method=estimator)
    if study.method.design != store.method.design:
        raise InputError(
            f"The {estimator!r} estimator cannot read runs of {store.method.design!r}."
        )
    view = View(study, store.pilot.nominal)
    store.pilot.require_accuracy(view)
    return store, study, study.method, view, store.pilot.accuracy(view)


@dataclass
class Indices:
    """Arrays are ([factor,] scenario, compound, column), with `mean`, `sd` and `floored` too."""

    arrays: Arrays
    #: Units left out for a failed run.
    dropped: int = 0
    #: The parameters that predict failure.
    suspects: list[str] = field(default_factory=list)
    #: How many runs have each status, by its number.
    statuses: dict[str, int] = field(default_factory=dict)
