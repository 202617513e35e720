"""What a study reports, and how those values are laid out in arrays."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_validator, model_validator

from gsadist.errors import InputError, listing
from gsadist.models.batch import MetricKind, Window
from gsadist.schema import Record

MAX_TIMES = 100_000
Transform = Literal["none", "log"]
#: Metrics that are times, which no transform touches.
DURATIONS = ("tmax", "time_above")


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return [value]
    return value.tolist() if hasattr(value, "tolist") else value


class Metric(Record):
    """A PK metric over a window, by default from the start to the last output time."""

    metric: MetricKind
    start: float | None = None
    end: float | None = None
    threshold: float | None = None
    name: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.metric == "time_above") != (self.threshold is not None):
            raise InputError(
                "time_above, and only it, needs a threshold: "
                '{ metric = "time_above", threshold = 2 }.'
            )
        return self


class Outputs(Record):
    compounds: Annotated[tuple[str, ...] | None, BeforeValidator(_listed)] = Field(
        None, min_length=1
    )
    times: Annotated[tuple[float, ...], BeforeValidator(_listed)] = Field((), max_length=MAX_TIMES)
    metrics: tuple[Metric, ...] = ()
    #: Quotients of two scenarios, as "inhibited / control".
    ratios: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    transform: Transform = "none"
    floor: float | None = Field(None, gt=0)

    @field_validator("metrics", mode="before")
    @classmethod
    def _named(cls, metrics: Any) -> Any:
        if not isinstance(metrics := _listed(metrics), list | tuple):
            return metrics
        return [{"metric": m.lower()} if isinstance(m, str) else m for m in metrics]

    @field_validator("times")
    @classmethod
    def _ordered(cls, times: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(set(times)))

    @field_validator("compounds")
    @classmethod
    def _once(cls, compounds: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return compounds and tuple(dict.fromkeys(compounds))

    def windows(self, start: float) -> dict[str, Window]:
        """Each metric by its label: its name, its kind, or its kind and window if that repeats."""
        kinds = Counter(m.metric for m in self.metrics if m.name is None)
        windows: dict[str, Window] = {}
        for m in self.metrics:
            first = start if m.start is None else m.start
            last = max(self.times, default=None) if m.end is None else m.end
            if last is None or not start <= first < last:
                raise InputError(
                    f"outputs.metrics: {m.metric} needs a window that starts at or after "
                    f"{start:g} and ends later. Give `times`, or the metric's `start` and `end`."
                )
            given = [x for x in (m.threshold, first, last) if x is not None]
            long = "_".join([m.metric, *(f"{x:g}" for x in given)])
            label = m.name or (long if kinds[m.metric] > 1 else m.metric)
            if label in windows:
                raise InputError(f"outputs.metrics has {label!r} twice: {listing(windows)}.")
            windows[label] = Window(m.metric, first, last, m.threshold or 0.0)
        return windows


class Section(NamedTuple):
    """The time courses or the metrics: a range of columns that is stored as its own array."""

    prefix: str
    dim: str | None
    columns: slice


@dataclass(frozen=True)
class Layout:
    """Values in memory end in (scenario, compound, column), with times before metrics.

    Labelled arrays leave out `scenario` if there are none, and `time` for an algebraic model.
    """

    scenarios: tuple[str, ...]
    compounds: tuple[str, ...]
    times: tuple[float, ...]
    metrics: tuple[str, ...]

    @property
    def shape(self) -> tuple[int, int, int]:
        return (
            len(self.scenarios) or 1,
            len(self.compounds),
            len(self.times) + len(self.metrics) or 1,
        )

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def sections(self) -> list[Section]:
        count = len(self.times)
        sections = [Section("", "time", slice(0, count))] if self.times else []
        if self.metrics:
            sections.append(Section("metric_", "metric", slice(count, self.shape[2])))
        return sections or [Section("", None, slice(0, 1))]

    @property
    def coords(self) -> dict[str, list[Any]]:
        labels = (self.scenarios, self.compounds, self.times, self.metrics)
        dims = ("scenario", "compound", "time", "metric")
        return {dim: list(values) for dim, values in zip(dims, labels, strict=True) if values}

    def dims(self, section: Section) -> tuple[str, ...]:
        return tuple(d for d in ("scenario", "compound", section.dim) if d and d in self.coords)

    def split(self, name: str, values: Any) -> Iterator[tuple[str, tuple[str, ...], Any]]:
        """Each section's name, trailing dimensions and values."""
        for section in self.sections:
            scenario = slice(None) if self.scenarios else 0
            part = values[..., scenario, :, section.columns if section.dim else 0]
            yield section.prefix + name, self.dims(section), part

    def restore(self, part: np.ndarray, section: Section) -> np.ndarray:
        """The inverse of `split`, for one section."""
        part = part if section.dim else part[..., None]
        return part if self.scenarios else part[..., None, :, :]

    def locate(self, output: int) -> dict[str, Any]:
        """The labels of an output, given its flat position."""
        s, c, column = np.unravel_index(output, self.shape)
        count = len(self.times)
        return {
            "scenario": self.scenarios[s] if self.scenarios else "",
            "compound": self.compounds[c],
            "time": self.times[column] if column < count else np.nan,
            "metric": self.metrics[column - count] if self.metrics and column >= count else "",
        }

    def describe(self, output: int) -> str:
        at = self.locate(output)
        text = f"{at['metric']} of {at['compound']}" if at["metric"] else at["compound"]
        text += "" if np.isnan(at["time"]) else f" at t = {at['time']:g}"
        return text + (f" in {at['scenario']}" if at["scenario"] else "")
