"""What every model is to the rest of gsadist: parameter rows in, outputs and statuses out."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np

MetricKind = Literal["auc", "cmax", "tmax", "cmin", "trough", "time_above"]


class Status(IntEnum):
    """How a run ended. The numbers are part of the store format."""

    PENDING = 0
    OK = 1
    OK_BY_FALLBACK = 2
    OK_WHEN_REDRAWN = 3
    STEP_LIMIT = 10
    STEP_TOO_SMALL = 11
    NOT_FINITE = 12
    INVALID_DOSE = 13
    EXCEPTION = 14
    WRONG_SHAPE = 15
    TIMED_OUT = 16
    CRASHED = 17
    NOT_RETURNED = 18


#: Statuses from here up are failures.
FAILED = int(Status.STEP_LIMIT)

REASONS = {
    Status.STEP_LIMIT: "the solver reached its step limit",
    Status.STEP_TOO_SMALL: "the solver's step vanished, as when a state grows without bound",
    Status.NOT_FINITE: "a value was infinite or not a number",
    Status.INVALID_DOSE: "a dose had a time before the start, a negative duration or no interval",
    Status.EXCEPTION: "the function raised an exception",
    Status.WRONG_SHAPE: "the function returned the wrong shape",
    Status.TIMED_OUT: "the function did not return in time",
    Status.CRASHED: "the function's process died",
    Status.NOT_RETURNED: "the outside simulator returned nothing",
}


class Window(NamedTuple):
    """A PK metric over the times from `start` up to `end`."""

    metric: MetricKind
    start: float
    end: float
    threshold: float = 0.0


class Request(NamedTuple):
    """Which parameters the rows hold, and what to report. No `times` means an algebraic model."""

    varied: tuple[str, ...]
    compounds: tuple[str, ...]
    times: tuple[float, ...]
    windows: tuple[Window, ...] = ()

    @property
    def columns(self) -> int:
        return len(self.times) + len(self.windows) or 1


@dataclass
class Batch:
    """`values` is (row, ..., compound, column), with times before metrics."""

    values: np.ndarray
    status: np.ndarray
    #: One example of each kind of failure, where there is more to say than its status.
    messages: dict[int, str] = field(default_factory=dict)

    @property
    def failed(self) -> np.ndarray:
        return self.status >= FAILED

    def settle(self) -> "Batch":
        """Blank the rows that did not finish, and fail those with a value that is not finite."""
        if (failed := self.failed).any():
            self.values[failed & (self.status != Status.NOT_FINITE)] = np.nan
        if not (finite := np.isfinite(self.values)).all():
            self.status[~finite.reshape(len(failed), -1).all(axis=1) & ~failed] = Status.NOT_FINITE
        return self


def units_with(flags: Iterable[np.ndarray]) -> np.ndarray:
    """Along the first axis: whether any run is flagged, in any of the arrays."""
    return np.logical_or.reduce([x.reshape(len(x), -1).any(axis=1) for x in flags])


def count_statuses(statuses: Iterable[np.ndarray]) -> Counter[int]:
    counts = np.bincount(np.concatenate([x.ravel() for x in statuses]))
    return +Counter(dict(enumerate(counts.tolist())))


def describe_failure(status: int, messages: dict[int, str]) -> str:
    detail = f" ({messages[status]})" if status in messages else ""
    return REASONS[Status(status)] + detail
