"""A store's results. Nothing is read or computed until it is asked for."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from gsadist.analysis import frames, measures, saved, screening
from gsadist.analysis.reading import Context, Indices, Reading
from gsadist.analysis.reduction import indices_graph, task
from gsadist.errors import InputError
from gsadist.execution.location import StorePath
from gsadist.execution.store import Store
from gsadist.execution.survey import survey
from gsadist.methods.base import Arrays
from gsadist.methods.options import Rule
from gsadist.schema import located
from gsadist.study import Study
from gsadist.study.outputs import Layout, Transform
from gsadist.workflow import summary

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class Results:
    """The methods that take `**view` accept the keywords of `reading`."""

    def __init__(self, store: StorePath, count: int | None = None, shortfall: str | None = None):
        self.store = Store(store)
        self._count, self._known = count, dict[Reading, Indices]()
        self._criterion: dict[str, Any] = {}
        #: Why the run that returned this stopped short, if it did.
        self.shortfall = shortfall

    @property
    def study(self) -> Study:
        return self.store.study

    @property
    def layout(self) -> Layout:
        """The outputs that have indices: those stored, and the ratios between scenarios."""
        return self.reading().open().view.layout

    @cached_property
    def available(self) -> int:
        """The complete base samples (for eFAST, replicates), counted from the first."""
        planned, finished = (self.store.attributes[key] for key in ("planned", "finished"))
        return (
            finished if finished == planned else max(finished, survey(self.store, planned).prefix)
        )

    @property
    def samples(self) -> int:
        """Those that indices use by default."""
        return self._count or self.available

    def reading(
        self,
        *,
        samples: int | None = None,
        transform: Transform | None = None,
        floor: float | None = None,
        estimator: str | None = None,
        accept_failures: bool | None = None,
    ) -> Reading:
        """How to read the runs. What is not given is as in the study."""
        count, axis = self.samples if samples is None else samples, self.store.method.axis
        if not isinstance(count, Integral):
            raise InputError(f"`samples` must be a whole number, not {count!r}.")
        least = 1 if self.store.method.split else 2
        if not least <= count <= (self._count or 0) and not least <= count <= self.available:
            advice = (
                "Run or ingest more first"
                if samples is None
                else f"Ask for {least} up to that many"
            )
            raise InputError(
                f"{self.store.location} has {self.available:,} complete {axis}s, so indices "
                f"cannot use {count:,}. {advice}."
            )
        outputs = self.study.outputs.replace(
            transform=transform or self.study.outputs.transform,
            floor=self.study.outputs.floor if floor is None else floor,
        )
        with located("estimator"):
            analysis = self.study.analysis.replace(method=estimator or self.study.analysis.method)
        accept = analysis.accept_failures if accept_failures is None else accept_failures
        settings = outputs.transform, outputs.floor, analysis.method, accept, outputs.ratios
        return Reading(self.store.handle, int(count), *settings)

    def remember(self, indices: Indices) -> None:
        self._known[self.reading()] = indices

    def computed(self, **view: Any) -> tuple[Context, Indices]:
        """The indices as plain arrays, computed once for each reading."""
        reading = self.reading(**view)
        if reading not in self._known:
            record = self.store.attributes.get("indices") or {}
            found = saved.load(reading, record) if saved.is_saved(self.store, reading) else None
            self._known[reading] = found or indices_graph(reading).compute()
        return reading.open(), self._known[reading]

    @property
    def outputs(self) -> xr.Dataset:
        """The stored runs, untransformed and lazy, with statuses and the base runs' parameters."""
        dataset = self.store.location.open_dataset("outputs")
        return dataset.isel(
            {self.store.method.axis: slice(self._count or self.store.attributes["planned"])}
        )

    def indices(self, **view: Any) -> xr.Dataset:
        """Lazy indices (parameter, compound, time); those of PK metrics are named `metric_...`."""
        reading = self.reading(**view)
        return frames.indices_dataset(reading, saved.lazy_indices(self.store, reading))

    def screen(
        self, cutoff: float | None = None, rule: Rule | None = None, **view: Any
    ) -> xr.Dataset:
        """Lazy, for each parameter: its verdict, its indices' maxima, and where they occur."""
        reading, (cutoff, rule) = self.reading(**view), self.criterion(cutoff, rule)
        columns = task(_screen, reading, cutoff, rule)(saved.lazy_indices(self.store, reading))
        return frames.screen_dataset(reading.open(), columns).assign_attrs(cutoff=cutoff, rule=rule)

    def criterion(self, cutoff: float | None, rule: Rule | None) -> tuple[float, Rule]:
        given = {key: x for key, x in (("cutoff", cutoff), ("rule", rule)) if x is not None}
        analysis = self.study.analysis.replace(**self._criterion | given)
        return analysis.cutoff or self.store.method.cutoff, analysis.rule

    def judged_by(self, cutoff: float, rule: Rule) -> Results:
        """The same results with another default criterion."""
        other = copy.copy(self)
        other._criterion = {"cutoff": cutoff, "rule": rule}
        return other

    def screening(
        self, cutoff: float | None = None, rule: Rule | None = None, **view: Any
    ) -> pd.DataFrame:
        """`screen` as a table, computed, with the most influential parameter first."""
        import pandas as pd

        return pd.DataFrame(self.ranked(cutoff, rule, **view)).set_index("parameter")

    def ranked(self, cutoff: float | None = None, rule: Rule | None = None, **view: Any) -> Arrays:
        """`screening` as plain arrays, for printing without the time that pandas takes to load."""
        context, indices = self.computed(**view)
        return frames.ranked(
            context, screening.screen(context, *self.criterion(cutoff, rule), indices)
        )

    def table(self, of: str = "parameter", **view: Any) -> pd.DataFrame:
        """`indices` as a long table, computed. `of="pair"` gives second-order indices."""
        return frames.indices_frame(*self.computed(**view), of)

    @property
    def converged(self) -> bool:
        return screening.convergence(*self.computed()).converged

    def convergence(self, **view: Any) -> pd.DataFrame:
        """The widest interval at the full size and at smaller powers of two, from 64 up."""
        import pandas as pd

        method, attributes = self.store.method, self.store.attributes
        last = self.reading(**view).count
        # Each is read anew. In a large store, one above half its size would double the time.
        most = max(last // 2, min(last - 1, 4096))
        counts = [1 << i for i in range(1 if method.split else 6, 31) if 1 << i <= most]
        rows = []
        for count in [*counts, last]:
            settings = (
                view | {"samples": count} | ({"accept_failures": True} if count < last else {})
            )
            state = screening.convergence(*self.computed(**settings))
            runs = count * method.runs_per_unit
            seconds = runs * attributes["solver_seconds"] / max(attributes["solved"], 1)
            rows.append((count, runs, seconds, *state))
        columns = ["samples", "runs", "solver_seconds", "width", "where"]
        return pd.DataFrame(rows, columns=columns).set_index("samples")

    def weighted(self, **view: Any) -> xr.Dataset:
        """Lazy indices of each whole time course: the mean over time, weighted by variance."""
        return measures.weighted(self.indices(**view), self.store.method)

    def bands(self, quantiles: Sequence[float] = (0.025, 0.25, 0.5, 0.75, 0.975)) -> xr.Dataset:
        """Quantiles of the untransformed outputs under the priors, from the base runs."""
        return measures.bands(self.reading(), quantiles)

    def measure(self, name: measures.Measure, **view: Any) -> xr.Dataset:
        """`prcc`, `pawn` or `delta` (parameter, compound, time), from the base runs."""
        return measures.given_data(self.reading(**view), name)

    def notes(self, **view: Any) -> list[str]:
        """What a reader of the indices should know, in sentences."""
        return summary.notes(self.store, self.reading(**view), self.computed(**view)[1])

    def status(self) -> dict[str, Any]:
        """Progress, failures and convergence, also while another process is running."""
        return summary.status(Store(self.store.location.url))

    def __repr__(self) -> str:
        size = f"{self.samples:,} {self.store.method.axis}s"
        return f"<Results of {self.study!r}, {size}, in {self.store.location}>"

    def _repr_html_(self) -> str | None:
        from gsadist.study.display import html

        # Showing a result must not start a long computation.
        if self.samples < 2 or not (self._known or saved.is_saved(self.store, self.reading())):
            return None
        return html(self, self.screening().drop(columns="factor").reset_index(), self.notes())


def _screen(reading: Reading, cutoff: float, rule: Rule, indices: Indices) -> dict[str, np.ndarray]:
    return screening.screen(reading.open(), cutoff, rule, indices)


def open_results(store: Results | StorePath) -> Results:
    """Open a store, finished or not. This runs no code from it and computes nothing."""
    return store if isinstance(store, Results) else Results(store)
