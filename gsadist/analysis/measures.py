"""More from the runs already stored: bands, time-weighted indices, PRCC, PAWN and delta."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from gsadist.analysis import failures
from gsadist.analysis.reading import Reading
from gsadist.errors import InputError, quiet, suggest
from gsadist.methods.base import Method
from gsadist.models.batch import FAILED
from gsadist.study.outputs import Layout

if TYPE_CHECKING:
    import xarray as xr

Measure = Literal["prcc", "pawn", "delta"]
#: These need their sample in memory, so they take at most this many runs and values.
MOST_RUNS, _MOST_VALUES = 65_536, 20_000_000
#: One value may repeat in this share of the runs before delta treats an output as discrete.
_MOST_TIED = 0.05


def weighted(indices: xr.Dataset, method: Method) -> xr.Dataset:
    """∫ V(t) S(t) dt / ∫ V(t) dt (Alexanderian, Gremaud & Smith 2020), by the trapezoid rule."""
    if method.dimensional or indices.sizes.get("time", 0) < 2:
        raise InputError("Variance-weighted indices need a variance method and two or more times.")
    sd = indices.sd.where(indices[method.reported[0]].notnull().any("parameter"), 0)
    weight = (sd / sd.max("time")) ** 2
    shares = indices[list(method.reported)].fillna(0) * weight
    return shares.integrate("time") / weight.integrate("time")


def base_runs(reading: Reading) -> tuple[np.ndarray, np.ndarray]:
    """Parameters (run, parameter) and raw outputs of the runs that are plain prior draws."""
    store = reading.open().store
    method = store.method
    if not method.draws:
        raise InputError(
            f'The runs of {method.design} are no sample of the priors. Use method = "sobol".'
        )
    most = min(MOST_RUNS, _MOST_VALUES // store.layout.size) // len(method.draws)
    count, inputs, outputs = min(reading.count, most), [], []
    for tile in store.tiles(count):
        status = store.status(tile, method.draws)
        values = store.read_all(tile, status)
        for name in method.draws:
            good = status[name] < FAILED
            inputs.append(store.inputs(name, tile)[good])
            outputs.append(values[name][good])
    x, y = np.concatenate(inputs), np.concatenate(outputs)
    lost = 1 - len(x) / (count * len(method.draws))
    if lost == 1 or (lost > failures.MOST_DROPPED and not reading.accept_failures):
        raise InputError(f"{lost:.1%} of the base runs failed, too many to leave out.")
    return x, y


def _dataset(
    layout: Layout, name: str, dim: str, labels: Sequence[object], x: np.ndarray
) -> xr.Dataset:
    import xarray as xr

    variables = {key: ((dim, *dims), part) for key, dims, part in layout.split(name, x)}
    return xr.Dataset(variables, {dim: list(labels)} | layout.coords)


def bands(reading: Reading, quantiles: Sequence[float]) -> xr.Dataset:
    quantiles = np.atleast_1d(quantiles).tolist()
    if not all(0 <= q <= 1 for q in quantiles):
        raise InputError(f"Quantiles lie between 0 and 1, such as 0.95, unlike {quantiles}.")
    view, y = reading.open().view, base_runs(reading)[1]
    with np.errstate(all="ignore"):
        y = np.concatenate([y, *(y[:, [a]] / y[:, [b]] for a, b in view.ratios)], axis=1)
        return _dataset(
            view.layout, "value", "quantile", quantiles, np.quantile(y, quantiles, axis=0)
        )


def prcc(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Partial rank correlations (parameter, output), from the regression of ranks on ranks."""
    from scipy.stats import rankdata

    x, y = (ranks - ranks.mean(axis=0) for ranks in (rankdata(x, axis=0), rankdata(y, axis=0)))
    precision = np.linalg.pinv(x.T @ x, hermitian=True)
    slopes = precision @ (x.T @ y)
    residual = np.square(y - x @ slopes).sum(axis=0)
    return slopes / np.sqrt(slopes**2 + np.diag(precision)[:, None] * residual)


def _problem(x: np.ndarray) -> dict[str, object]:
    return {"num_vars": x.shape[1], "names": [f"x{i}" for i in range(x.shape[1])]}


def _untied_ranks(x: np.ndarray) -> np.ndarray:
    """Runs are sliced by quantile, so ties in a discrete parameter are broken first."""
    return x.argsort(axis=0, kind="stable").argsort(axis=0)


def pawn(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The median Kolmogorov-Smirnov distance over ten slices (Pianosi & Wagener 2018)."""
    from SALib.analyze.pawn import analyze

    ranks = _untied_ranks(x).astype(float)
    return np.column_stack([analyze(_problem(x), ranks, column)["median"] for column in y.T])


def delta(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Borgonovo's (2007) moment-independent measure, as Plischke et al. (2013) estimate it."""
    from SALib.analyze.delta import calc_delta

    classes = min(int(np.ceil(len(x) ** (2 / (7 + np.tanh((1500 - len(x)) / 500))))), 48)
    edges = np.linspace(0, len(x), classes + 1)
    ranks = _untied_ranks(x)

    def of(column: np.ndarray) -> list[float]:
        if np.unique(column, return_counts=True)[1].max() > _MOST_TIED * len(column):
            return [_tied_delta(column, rank * classes // len(x)) for rank in ranks.T]
        grid = np.linspace(column.min(), column.max(), 100)
        return [calc_delta(column, grid, xi, edges) for xi in x.T]

    return np.column_stack([of(column) for column in y.T])


def _tied_delta(y: np.ndarray, classes: np.ndarray) -> float:
    """From a table of counts, since a density cannot describe values that repeat."""
    edges = np.unique(np.quantile(y, np.linspace(0, 1, 11), method="nearest"))
    joint = np.zeros((classes.max() + 1, 2 * len(edges) + 1))
    np.add.at(joint, (classes, edges.searchsorted(y) + edges.searchsorted(y, "right")), 1 / len(y))
    return abs(joint - np.outer(joint.sum(axis=1), joint.sum(axis=0))).sum() / 2


_MEASURES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "prcc": prcc, "pawn": pawn, "delta": delta
}  # fmt: skip


def given_data(reading: Reading, name: Measure) -> xr.Dataset:
    if name not in _MEASURES:
        raise InputError(f"There is no measure {name!r}. {suggest(name, _MEASURES)}")
    context, (x, raw) = reading.open(), base_runs(reading)
    if len(x) < max(2 * x.shape[1], 64):
        raise InputError(f"{len(x)} base runs are too few for {name}. Run more samples.")
    view, accuracy = context.view, context.accuracy
    view.refuse_negative(raw.min(axis=0))
    with quiet():
        y = view.apply(raw)
        y = ((y - accuracy.centre) / accuracy.scale).reshape(len(y), -1)
        defined = accuracy.is_real(
            *(f(y, axis=0) * accuracy.scale.ravel() for f in (np.ptp, np.std))
        )
        values = np.full((x.shape[1], y.shape[1]), np.nan)
        if defined.any():
            values[:, defined] = _MEASURES[name](x, y[:, defined])
    names = list(context.study.parameters)
    return _dataset(view.layout, name, "parameter", names, values.reshape(-1, *view.layout.shape))
